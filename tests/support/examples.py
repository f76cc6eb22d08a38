"""examples/, and its health checks as Argo CD runs them."""

from pathlib import Path

import yaml
from lupa.lua51 import LuaRuntime  # The version that Argo CD embeds.

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def health(obj):
    scripts = yaml.safe_load((EXAMPLES / "argocd" / "health.yaml").read_text())["data"]
    lua = LuaRuntime()
    lua.globals().string = None  # Argo CD leaves this library out.
    lua.globals().obj = lua.table_from(obj, recursive=True)
    result = lua.execute(scripts[f"resource.customizations.health.gpuguard.io_{obj['kind']}"])
    return result.status, result.message
