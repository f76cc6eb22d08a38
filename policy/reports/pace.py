"""How long a rollout takes."""

import math
from collections import Counter

from basics import objects
from policy import durations
from policy.rollout import canary, spec
from policy.rollout.fleet import Fleet
from policy.rollout.record import Rollout


def measured(fleet: Fleet, rollout: Rollout) -> Rollout | None:
    """The rollout whose time a node is the best guide: this one, or else the latest of its kind."""
    kind = (rollout.spec.type, rollout.spec.vendor)
    alike = [each for each in fleet.rollouts if (each.spec.type, each.spec.vendor) == kind]
    alike.sort(key=lambda each: (each.name == rollout.name, each.spec.policy == rollout.spec.policy))
    return next((each for each in reversed(alike) if each.status.updated), None)


def remaining(fleet: Fleet, rollout: Rollout, now: float) -> int | None:
    """Seconds of work left on the nodes that are not blocked. Time outside windows is not counted."""
    status, guide = rollout.status, measured(fleet, rollout)
    working = [slot for slot in status.in_flight if not slot.failed]
    to_come = max(status.total - status.updated - len(status.in_flight) - status.blocked_count - status.ahead, 0)
    if guide is None or not (working or to_come):
        return None
    per_node, lanes = guide.status.seconds_per_node, _lanes(fleet, rollout)
    spent = (now - (objects.seconds(slot.started_at) or now) for slot in working)
    busy_for = [max(per_node - seconds, 0) for seconds in spent]
    if not to_come:
        return round(max(busy_for))
    # Each node to come takes the lane that is free first.
    free_in = sorted([*busy_for, *[0.0] * (lanes - len(busy_for))])[-lanes:]
    last_ends = free_in[(to_come - 1) % lanes] + math.ceil(to_come / lanes) * per_node
    return round(max([last_ends, *busy_for]) + _soak_left(fleet, rollout, now))


def _lanes(fleet: Fleet, rollout: Rollout) -> int:
    """How many nodes can be worked on at once."""
    policy, nodes = fleet.spec_of(rollout), fleet.selected.get(rollout.spec.policy, [])
    limits = [spec.allowance(policy.max_unavailable, len(nodes))]
    for topology in policy.topology:
        if topology.max_unavailable is not None:
            sizes = Counter(node.labels.get(topology.key) for node in nodes).values()
            limits.append(sum(spec.allowance(topology.max_unavailable, size) for size in sizes))
    down = sum(bool(node.outage) and not node.in_flight for node in nodes) + rollout.status.failed
    return max(min(limits[0] - down, *limits), 1)


def _soak_left(fleet: Fleet, rollout: Rollout, now: float) -> float:
    rules, canaries = canary.rules(fleet, rollout), rollout.status.canaries
    if not rules:
        return 0
    soak = durations.seconds(rules.soak)
    ends = [canary.soak_ends(rules, each) or now + soak for each in canaries if not each.soaked]
    return max([now, *ends]) - now if canaries else soak
