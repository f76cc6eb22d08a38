"""Canaries: the first few nodes, which must stay healthy for a while before the rest follow."""

from collections.abc import Sequence

from basics import objects
from policy import durations
from policy.cluster.nodes import NodeView
from policy.rollout import capacity, health
from policy.rollout.fleet import Fleet
from policy.rollout.record import CanaryNode, Rollout
from policy.rollout.spec import Canary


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
    if len(groups) >= capacity.MAX_CANARIES:
        return []
    covered = set(groups)
    uncovered = [node for node in startable if group(node) not in covered]
    return uncovered or (list(startable) if len(groups) < wanted.nodes else [])


def is_wanted(wanted: Canary, groups: Sequence[str], unit: Sequence[NodeView], *, covering: bool) -> bool:
    """Whether candidates that start together still have a use: to cover a new group, or else to make up the number."""
    useful = any(group(node) not in groups for node in unit) if covering else len(groups) < wanted.nodes
    return useful and len(groups) < capacity.MAX_CANARIES


def joined(canaries: Sequence[CanaryNode], nodes: Sequence[NodeView]) -> tuple[CanaryNode, ...]:
    """Of more nodes than the record has room for, one of each group is sure to be watched."""
    new = list(map(chosen, nodes))
    room = max(capacity.MAX_CANARIES - len(canaries), 0)
    if len(new) > room:
        one_of_each = {each.group: each for each in new}
        new = list(dict.fromkeys([*one_of_each.values(), *new]))[:room]
    return (*canaries, *new)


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
