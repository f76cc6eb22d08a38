"""How long a rollout takes."""

import math
from collections import Counter

from policy import durations
from policy.rollout import canary, spec
from policy.rollout.fleet import Fleet
from policy.rollout.record import Rollout, Stage
from vendors import objects


def measured(fleet: Fleet, rollout: Rollout) -> Rollout | None:
    """The rollout whose time a node is the best guide: this one, or else the latest of its kind."""
    kind = (rollout.spec.type, rollout.spec.vendor)
    alike = [each for each in fleet.rollouts if (each.spec.type, each.spec.vendor) == kind]
    alike.sort(key=lambda each: (each.name == rollout.name, each.spec.policy == rollout.spec.policy))
    return next((each for each in reversed(alike) if each.status.updated), None)


def remaining(fleet: Fleet, rollout: Rollout, now: float) -> int | None:
    """Seconds of work left on the nodes that are not blocked. Time outside windows is not counted."""
    status, policy, guide = rollout.status, fleet.spec_of(rollout), measured(fleet, rollout)
    working = [slot for slot in status.in_flight if slot.stage != Stage.FAILED]
    to_come = max(status.total - status.updated - len(status.in_flight) - status.blocked_count, 0)
    if guide is None or not (working or to_come):
        return None
    each = guide.status.seconds_per_node
    left = [max(each - (now - (objects.seconds(slot.started_at) or now)), 0) for slot in working]
    lanes = _lanes(fleet, rollout)
    # Each node to come takes the lane that is free first.
    ends = sorted([*left, *[0.0] * (lanes - len(left))])[-lanes:]
    rounds = math.ceil(to_come / lanes)
    work = max(*left, 0, ends[(to_come - 1) % lanes] + rounds * each if to_come else 0)
    return round(work + (_soak_left(policy, rollout, now) if to_come and canary.rules(fleet, rollout) else 0))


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


def _soak_left(policy: spec.PolicySpec, rollout: Rollout, now: float) -> float:
    assert policy.canary
    soak, canaries = durations.seconds(policy.canary.soak), rollout.status.canaries
    ends = [canary.soak_ends(policy.canary, each) or now + soak for each in canaries if not each.soaked]
    return max([now, *ends]) - now if canaries else soak
