"""Canaries: the first few nodes, which must stay healthy for a while before the rest follow."""

from collections.abc import Sequence

from policy import durations
from policy.nodes import NodeView
from policy.rollout import health
from policy.rollout.fleet import Fleet
from policy.rollout.record import CanaryNode, Rollout
from policy.rollout.spec import Canary
from vendors import objects


def rules(fleet: Fleet, rollout: Rollout) -> Canary | None:
    """An undo returns to what is known to work, so it has no canaries."""
    return None if rollout.spec.undoes else fleet.spec_of(rollout).canary


def group(node: NodeView) -> str:
    models = "+".join(filter(None, (vendor.model(node.obj) for vendor in node.vendors)))
    return f"{models or 'unknown GPU'} on {node.kernel}"


def chosen(node: NodeView) -> CanaryNode:
    return CanaryNode(node=node.name, uid=node.uid, group=group(node))


def node_of(fleet: Fleet, canary: CanaryNode) -> NodeView | None:
    """None once it is gone, even if another node has taken its name."""
    node = fleet.snapshot.node(canary.node)
    return node if node and node.uid == canary.uid else None


def candidates(wanted: Canary, groups: Sequence[str], startable: Sequence[NodeView]) -> list[NodeView]:
    """The nodes of which one must be the next canary, given the groups of the canaries so far."""
    uncovered = [node for node in startable if group(node) not in groups]
    return uncovered or (list(startable) if len(groups) < wanted.nodes else [])


def soak_ends(wanted: Canary, canary: CanaryNode) -> float | None:
    finished = objects.seconds(canary.finished_at)
    return None if finished is None else finished + durations.seconds(wanted.soak)


def relapse(canary: CanaryNode, node: NodeView) -> str | None:
    """What has gone wrong on a canary since its release."""
    if not node.ready:
        return "it is not ready"
    if trouble := node.driver_trouble:
        return trouble
    if health.driver_run(node) != canary.driver:
        return "its driver restarted"
    return next(filter(None, (vendor.fault(node.obj) for vendor in node.vendors)), None)
