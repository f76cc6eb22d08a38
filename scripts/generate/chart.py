"""The chart's two versions, from the package's."""

import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
VERSION: str = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]


def render() -> dict[str, str]:
    path = "charts/gpuguard/Chart.yaml"
    return {path: re.sub(r"(?m)^(version|appVersion): .*", rf"\1: {VERSION}", (ROOT / path).read_text())}
