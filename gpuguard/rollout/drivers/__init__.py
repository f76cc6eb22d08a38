"""The ways in which a node gets its driver, behind `base.NodeDriver`."""

from gpuguard.api.record import Rollout
from gpuguard.cluster.nodes import NodeView
from gpuguard.cluster.pods import Pod
from gpuguard.rollout.drivers.base import NodeDriver
from gpuguard.rollout.drivers.module import ModuleDriver
from gpuguard.rollout.drivers.pod import PodDriver

KINDS: tuple[type[NodeDriver], ...] = (ModuleDriver, PodDriver)


def on_node(node: NodeView) -> list[NodeDriver]:
    return node.derived(_of)


def is_lost_without(node: NodeView, rollout: Rollout) -> bool:
    return any(driver.is_lost_without(rollout) for driver in on_node(node))


def stray_unloader(node: NodeView) -> Pod | None:
    return next(filter(None, (driver.stray_unloader() for driver in on_node(node))), None)


def _of(node: NodeView) -> list[NodeDriver]:
    return [*(ModuleDriver(node, vendor, module) for vendor, module in node.modules.items()), PodDriver(node)]
