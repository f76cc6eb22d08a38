"""Disruptive changes that nobody is going to roll out."""

from collections.abc import Iterator
from typing import NamedTuple

import orjson

from basics import messages
from basics.objects import Obj
from policy.cluster import diff, strategy
from policy.cluster.daemons import Change
from policy.cluster.nodes import NodeView
from policy.cluster.snapshot import POLICY
from policy.rollout import policies
from policy.upkeep import adoption, refreshable
from vendors import VENDORS
from vendors.base import Resources


class Pending(NamedTuple):
    source: Obj
    """The DaemonSet or the vendor's resource that changed."""
    target: str
    change: str


def on(node: NodeView, *, refreshing: bool = True) -> Iterator[Pending]:
    """`refreshing` is the setting `refresh.enabled`."""
    if node.skipped or node.in_flight or policies.selecting(node):
        return
    for daemon, pod in node.outdated:
        refreshed = refreshable.handles(node, daemon.operand.role, Change.DISRUPTIVE, enabled=refreshing)
        if strategy.is_on_delete(daemon.obj) and not refreshed and not adoption.wakes_upgrader(daemon, node.resources):
            yield Pending(daemon.obj, daemon.fingerprint, diff.summary(daemon.changes_since(pod.revision)))
    for vendor, module in node.modules.items():
        if module.is_outdated and not VENDORS[vendor].upgrader_off_command(module.owner, node.resources):
            yield Pending(module.owner, module.target, f"driver {module.requested or '(none)'} -> {module.target}")


def command(resources: Resources) -> str:
    """What starts the rollout. A second policy that selects every node would overlap the first."""
    if existing := resources.get(POLICY):
        return messages.offer("widen a policy's nodeSelector", f"kubectl edit gpurolloutpolicy {min(existing)}")
    return messages.offer("create a policy", f"echo '{orjson.dumps(policies.DEFAULT).decode()}' | kubectl create -f -")
