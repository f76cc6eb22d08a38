"""The ways in which a node gets its driver, behind `base.NodeDriver`."""

from policy.cluster.nodes import NodeView
from policy.cluster.pods import Pod
from policy.rollout.drivers.base import NodeDriver
from policy.rollout.drivers.module import ModuleDriver
from policy.rollout.drivers.pod import PodDriver

KINDS: tuple[type[NodeDriver], ...] = (ModuleDriver, PodDriver)


def of(node: NodeView) -> list[NodeDriver]:
    return node.derived(_of)


def stray_unloader(node: NodeView) -> Pod | None:
    return next(filter(None, (driver.stray_unloader() for driver in of(node))), None)


def _of(node: NodeView) -> list[NodeDriver]:
    return [*(ModuleDriver(node, vendor, module) for vendor, module in node.modules.items()), PodDriver(node)]
