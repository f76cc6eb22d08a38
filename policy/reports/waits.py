"""How long nodes wait for their jobs at the most, going by what the jobs say, the deadline and the timeouts."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from basics import objects
from policy import durations
from policy.cluster.nodes import NodeView
from policy.cluster.pods import Pod
from policy.rollout import journal, spec, windows
from policy.rollout.drain import NodeDrain
from policy.rollout.fleet import Fleet
from policy.rollout.record import Rollout


class Wait(NamedTuple):
    node: NodeView
    over_at: float
    """Infinite if nothing bounds it."""
    is_known: bool
    """False if it depends on a job that does not say when it ends."""


def pods(node_drain: NodeDrain) -> list[Pod]:
    return node_drain.kept or node_drain.awaited


def is_open_ended(node: NodeView, pod: Pod) -> bool:
    return not (pod.lifetime.endless or node.end_of(pod))


def ends_unforced(node_drain: NodeDrain) -> float:
    """When its last job has ended, or has lost its mark against disruption."""
    return max((_let_go(node_drain, pod) for pod in pods(node_drain)), default=0)


def times_out(node_drain: NodeDrain) -> float:
    """Infinite while it has neither a fence nor a visit, which start the clock."""
    found = journal.peek(node_drain.node)
    since = (found.waiting_since or found.since) if found else node_drain.node.fenced_since
    return (since or math.inf) + durations.seconds(node_drain.rules.wait_timeout)


def in_its_visit(node_drain: NodeDrain, now: float) -> Wait | None:
    """A node that is out anyway waits in its slot, and so does one that a marked pod reached at the last moment."""
    found = journal.peek(node_drain.node)
    if (found and found.is_past_waiting) or not node_drain.at(now).awaited:
        return None
    return _wait(node_drain, min(times_out(node_drain), now + durations.seconds(node_drain.rules.wait_timeout)), now)


def without_a_slot(fleet: Fleet, rollout: Rollout, nodes: Iterable[NodeView], now: float) -> Iterator[Wait]:
    policy, deadline = fleet.spec_of(rollout), rollout.status.deadline
    limit = policy.max_unavailable if policy.max_waiting is None else policy.max_waiting
    fences = spec.allowance(limit, len(fleet.selected.get(rollout.spec.policy, ())))
    sparing_ends = (objects.seconds(deadline.at) or now) if deadline else math.inf
    timeout, queued = durations.seconds(policy.drain.wait_timeout), 0
    for node in sorted(nodes, key=lambda node: not node.fenced):
        node_drain = fleet.drain_of(rollout, node)
        forced_at = max(sparing_ends, now) if node_drain.spares_jobs else now
        if node_drain.awaited:  # Each needs a fence for the whole of its timeout, and they take turns.
            turns = queued // fences + 1 if fences else math.inf
            running_out = math.inf if node_drain.spares_jobs else times_out(node_drain)  # Until then fences move.
            forced_at, queued = min(running_out, forced_at + turns * timeout), queued + 1
        yield _wait(node_drain, forced_at, now)


def in_turn(
    waits: Iterable[Wait], lanes: int, free_at: float, seconds_per_node: float, allowed: Sequence[spec.Window]
) -> Iterator[tuple[float, list[NodeView]]]:
    """Those that have a bound, in waves, each with its start."""
    ordered = sorted((each for each in waits if each.over_at < math.inf), key=lambda each: each.over_at)
    for first in range(0, len(ordered), lanes):
        wave = ordered[first : first + lanes]
        start = windows.earliest(allowed, max(free_at, wave[-1].over_at))
        yield start, [each.node for each in wave]
        free_at = start + seconds_per_node


def _wait(node_drain: NodeDrain, forced_at: float, now: float) -> Wait:
    node, forced = node_drain.node, node_drain.at_deadline
    may_force = not forced.blockers and (not forced.awaited or forced.rules.on_timeout == "Evict")
    over_at = max(min(ends_unforced(node_drain), forced_at if may_force else math.inf), now)
    is_open = over_at > now and any(is_open_ended(node, pod) for pod in pods(node_drain))
    return Wait(node, over_at, over_at < math.inf and not is_open)


def _let_go(node_drain: NodeDrain, pod: Pod) -> float:
    end, unmarked_at = node_drain.node.end_of(pod) or math.inf, pod.lifetime.protected_until
    is_only_marked = unmarked_at < end and not node_drain.spares_jobs and pod not in node_drain.at(unmarked_at).awaited
    return unmarked_at if is_only_marked else end
