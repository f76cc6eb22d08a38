"""An administrator's order that a rollout, or some of its nodes, finish by a given time.

It is a cut-off: from then on no job on those nodes is waited for, whatever notice or extension it would have had. It
gives no consent that the policy withholds, and leaves budgets, windows, gates and canaries as they are.
"""

import functools
import math
from collections.abc import Sequence

from gpuguard.api.record import Expedite, Rollout
from gpuguard.basics import objects
from gpuguard.cluster.nodes import NodeView
from gpuguard.rollout.state import pins


def cut_off(rollout: Rollout, node: NodeView) -> float:
    """The earliest of those that cover the node. Infinite if none does."""
    return min((time(each.cut_off) for each in rollout.spec.expedites if covers(each, node)), default=math.inf)


def covers(expedite: Expedite, node: NodeView) -> bool:
    return not expedite.nodes or pins.token(node) in _members(expedite.nodes)


def taken_over(earlier: Rollout, not_done: Sequence[NodeView], pool_size: int) -> tuple[Expedite, ...]:
    """The orders for the rollout that supersedes `earlier`. They cover only the nodes that it had `not_done`.

    The jobs on its finished nodes were in no preview and were told nothing, so a cut-off that has passed must not
    reach them.
    """
    orders = []
    for each in earlier.spec.expedites:
        if covered := [node for node in not_done if covers(each, node)]:
            nodes = each.nodes if len(covered) == pool_size else pins.joined(covered)
            orders.append(each.but(nodes=nodes, taken_over_from=earlier.name))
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
