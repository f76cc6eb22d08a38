"""Disruptive changes that nobody is going to roll out."""

from collections.abc import Iterator
from typing import NamedTuple

import orjson

from policy import adoption, diff, selectors, strategy
from policy.nodes import NodeView
from policy.snapshot import POLICY
from vendors import VENDORS, objects
from vendors.base import Resources, Role
from vendors.objects import Obj

_SAFE_POLICY = {"apiVersion": "gpuguard.io/v1alpha1", "kind": POLICY, "metadata": {"name": "default"}, "spec": {}}


class Pending(NamedTuple):
    source: Obj
    """The DaemonSet or the vendor's resource that changed."""
    target: str
    change: str


def policies_of(node: NodeView) -> list[Obj]:
    policies = node.resources.get(POLICY, {}).values()
    return [p for p in policies if selectors.matches(objects.dig(p, "spec", "nodeSelector", default={}), node.labels)]


def on(node: NodeView) -> Iterator[Pending]:
    if node.skipped or node.in_flight or policies_of(node):
        return
    for daemon, pod in node.outdated:
        refreshed = daemon.operand.role != Role.DRIVER and not node.gpu_users
        if strategy.is_on_delete(daemon.obj) and not refreshed and not adoption.wakes_upgrader(daemon, node.resources):
            yield Pending(daemon.obj, daemon.fingerprint, diff.summary(daemon.changes_since(pod.revision)))
    for vendor, module in node.modules.items():
        if module.is_outdated and not VENDORS[vendor].upgrader_off_command(module.owner, node.resources):
            yield Pending(module.owner, module.target, f"driver {module.requested or '(none)'} -> {module.target}")


def command(resources: Resources) -> str:
    """What starts the rollout. A second policy that selects every node would overlap the first."""
    if policies := resources.get(POLICY):
        return f"widen a policy's nodeSelector: kubectl edit gpurolloutpolicy {min(policies)}"
    return f"create a policy: echo '{orjson.dumps(_SAFE_POLICY).decode()}' | kubectl create -f -"
