"""An administrator's order that a rollout, or some of its nodes, finish by a given time.

It is a cut-off: from then on no job on those nodes is waited for, whatever notice or extension it would have had. It
gives no consent that the policy withholds, and leaves budgets, windows, gates and canaries as they are.

An order names its nodes, even if it is for the whole rollout. The jobs on a node that falls due later were in no
preview and were told nothing, so a cut-off that has passed must not reach them.
"""

import functools
import math
from collections.abc import Collection, Sequence

from gpuguard.api.record import Expedite, Rollout, digest
from gpuguard.basics import objects
from gpuguard.cluster.nodes import NodeView
from gpuguard.rollout.state import pins


def cut_off(rollout: Rollout, node: NodeView) -> float:
    """The earliest of those that cover the node. Infinite if none does."""
    return min((time(each.cut_off) for each in rollout.spec.expedites if covers(each, node)), default=math.inf)


def covers(expedite: Expedite, node: NodeView) -> bool:
    has_rebooted = bool(expedite.boots) and digest(node.boot_id) not in _members(expedite.boots)
    return pins.token(node) in _members(expedite.nodes) and not has_rebooted


def covering(expedite: Expedite, rollout: Rollout, nodes: Collection[NodeView]) -> Expedite:
    """The order for just these nodes. A node can ask a rollout for several reboots, and only this one counts."""
    boots = sorted(digest(node.boot_id) for node in nodes) if rollout.spec.type == "Reboot" else []
    return expedite.but(nodes=pins.joined(nodes), boots=" ".join(boots))


def taken_over(earlier: Rollout, not_done: Sequence[NodeView]) -> tuple[Expedite, ...]:
    """The orders for the rollout that supersedes `earlier`. They cover only the nodes that it had `not_done`."""
    orders = []
    for each in earlier.spec.expedites:
        if covered := [node for node in not_done if covers(each, node)]:
            orders.append(covering(each, earlier, covered).but(taken_over_from=earlier.name))
    return tuple(orders)


@functools.lru_cache(maxsize=256)
def time(timestamp: str) -> float:
    """A time that was mistyped by hand never comes, so it evicts nothing."""
    try:
        return objects.seconds(timestamp) or math.inf
    except ValueError:
        return math.inf


@functools.lru_cache(maxsize=64)
def _members(tokens: str) -> frozenset[str]:
    return frozenset(tokens.split())
