"""Wording that reports and their views share."""

import re

from gpuguard.api import durations, names
from gpuguard.basics import messages, objects
from gpuguard.basics.objects import Obj
from gpuguard.vendors import VENDORS

LEFT_TO_THE_VENDOR = messages.offer(
    "the change is left to the vendor's own upgrader. To see what gpuguard would do", "gpuguard plan"
)


def ago(moment: float, now: float) -> str:
    return f"{durations.describe(now - moment)} ago"


def roughly(seconds: float) -> str:
    step = 5 if seconds < 120 else 60
    return durations.describe(max(round(seconds / step), 1) * step)


def purpose(kind: str, vendor: str, old: str, new: str) -> str:
    if kind == "Reboot":
        return "reboot"
    title = VENDORS[vendor].title if vendor in VENDORS else vendor
    if kind == "Toolkit":
        return f"{title} toolkit {old} -> {new}" if old != new else f"{title} toolkit {new}, new settings"
    if not new:
        return f"{title} device managers"
    return f"{title} driver {old} -> {new}" if old and old != new else f"{title} driver {new}, new settings"


def gist(message: str, node: str) -> str:
    """A message without names and numbers, to find those that say the same."""
    return " ".join(word for word in message.replace(node, "").split() if not re.search(r"[/\d]", word))


def unskip_command(node: str, label: str | None = None) -> str:
    return f"kubectl label node {node} {label or names.SKIP}-"


def opt_in_command(daemon_set: Obj) -> str:
    return f"kubectl annotate {objects.kubectl_name(daemon_set)} {names.IGNORE}-"


def pods_of(component: str, namespace: str) -> str:
    """gpuguard's own, as kubectl arguments."""
    return f"-n {namespace} -l app.kubernetes.io/component={component}"
