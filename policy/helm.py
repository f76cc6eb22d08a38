"""The Helm commands that gpuguard suggests."""

import json
import re
import shlex
from collections.abc import Iterator
from typing import Any

from basics import objects
from basics.objects import Obj

_CHART_LABEL = re.compile(r"(?P<name>.+?)-(?P<version>v?\d+\.\d+\.\d+.*)")


def upgrade_gpuguard(namespace: str, setting: str | None = None) -> str:
    command = f"helm upgrade gpuguard charts/gpuguard -n {namespace} --reuse-values"
    return f"{command} --set {setting}" if setting else command


def upgrade_operator(owner: Obj, values: Obj) -> str | None:
    """For the release that made a vendor's resource, if one did. A cluster does not record the chart's repository."""
    release, namespace = _release(owner)
    if not release or not namespace:
        return None
    chart = _CHART_LABEL.fullmatch(objects.labels(owner).get("helm.sh/chart", ""))
    name, version = chart.groups() if chart else ("CHART", "VERSION")
    # Without a version, Helm would upgrade the operator too. A label has `_` where the version has `+`.
    words = [release, f"REPO/{name}", "-n", namespace, "--version", version.replace("_", "+"), "--reuse-values"]
    return f"helm upgrade {shlex.join(words)} {flags(values)}"


def roll_back_operator(owner: Obj) -> str:
    release, namespace = _release(owner)
    return shlex.join(["helm", "rollback", release or "RELEASE", "-n", namespace or "NAMESPACE"])


def _release(owner: Obj) -> tuple[str | None, str | None]:
    annotations = objects.annotations(owner)
    return annotations.get("meta.helm.sh/release-name"), annotations.get("meta.helm.sh/release-namespace")


def flags(values: Obj) -> str:
    return shlex.join(_flags(values, ""))


def _flags(value: Any, path: str) -> Iterator[str]:
    if isinstance(value, dict) and value:
        for key, item in value.items():
            escaped = key.replace(".", r"\.")
            yield from _flags(item, f"{path}.{escaped}".lstrip("."))
    elif isinstance(value, str) and "," not in value:
        yield from ("--set-string", f"{path}={value}")
    else:
        yield from ("--set-json", f"{path}={json.dumps(value, separators=(',', ':'))}")
