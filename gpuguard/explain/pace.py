"""How long a rollout takes."""

import math
from collections import Counter
from collections.abc import Sequence

from gpuguard.api import durations, spec
from gpuguard.api.record import Rollout, Stage
from gpuguard.basics import objects
from gpuguard.explain import waits
from gpuguard.explain.bills import Finish
from gpuguard.explain.waits import Wait
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.lifecycle import canary

# Until a rollout has been timed: a drain, a driver build and validation; and a GPU server's boot.
ASSUMED_SECONDS = 600
ASSUMED_REBOOT_SECONDS = 600


def measured(fleet: Fleet, rollout: Rollout) -> Rollout | None:
    """The rollout whose time a node is the best guide: this one, or else the latest of its kind."""
    kind = (rollout.spec.type, rollout.spec.vendor)
    alike = [each for each in fleet.rollouts if (each.spec.type, each.spec.vendor) == kind]
    alike.sort(key=lambda each: (each.name == rollout.name, each.spec.policy == rollout.spec.policy))
    return next((each for each in reversed(alike) if each.status.updated), None)


def seconds_per_node(fleet: Fleet, rollout: Rollout) -> int:
    if guide := measured(fleet, rollout):
        return guide.status.seconds_per_node
    reboots = any(fleet.reboots(rollout, node) for node in fleet.pending(rollout))
    return ASSUMED_SECONDS + (ASSUMED_REBOOT_SECONDS if reboots else 0)


def finish(fleet: Fleet, rollout: Rollout, waiting: Sequence[Wait], now: float) -> Finish:
    """The work that is left, and the wait for jobs."""
    work = remaining(fleet, rollout, now)
    if not waiting:
        return Finish(work, None)
    per_node, allowed = seconds_per_node(fleet, rollout), fleet.spec_of(rollout).windows
    starts = (start for start, _ in waits.in_turn(waiting, lanes(fleet, rollout), now, per_node, allowed))
    last_start = max([*starts, *(each.over_at for each in waiting)])
    seconds = max(last_start - now + per_node + _soak_left(fleet, rollout, now), work or 0)
    return Finish.after(seconds, is_known=all(each.is_known for each in waiting))


def remaining(fleet: Fleet, rollout: Rollout, now: float) -> int | None:
    """Seconds of work left on the nodes that are not blocked. Closed windows and waits for jobs are not counted."""
    status, guide = rollout.status, measured(fleet, rollout)
    working = [slot for slot in status.in_flight if not slot.failed]
    to_come = max(status.total - status.updated - len(status.in_flight) - status.blocked_count - status.ahead, 0)
    if guide is None or not (working or to_come):
        return None
    nodes = (fleet.snapshot.node(slot.node) for slot in working if slot.stage != Stage.REBOOT)
    if any(node and not node.ready for node in nodes):  # Nobody knows when it will be back.
        return None
    per_node, width = guide.status.seconds_per_node, lanes(fleet, rollout)
    spent = (now - (objects.seconds(slot.started_at) or now) for slot in working)
    busy_for = [max(per_node - seconds, 0) for seconds in spent]
    if not to_come:
        return round(max(busy_for))
    # Each node to come takes the lane that is free first.
    free_in = sorted([*busy_for, *[0.0] * (width - len(busy_for))])[-width:]
    last_ends = free_in[(to_come - 1) % width] + math.ceil(to_come / width) * per_node
    return round(max([last_ends, *busy_for]) + _soak_left(fleet, rollout, now))


def lanes(fleet: Fleet, rollout: Rollout) -> int:
    """How many nodes can be worked on at once."""
    policy, nodes = fleet.spec_of(rollout), fleet.selected.get(rollout.spec.policy, [])
    limits = [spec.allowance(policy.max_unavailable, len(nodes))]
    for topology in policy.topology:
        if topology.max_unavailable is not None:
            sizes = Counter(node.labels.get(topology.key) for node in nodes).values()
            limits.append(sum(spec.allowance(topology.max_unavailable, size) for size in sizes))
    counted = (node for node in nodes if not (node.in_flight or (node.skipped and node.name in rollout.spec.skipped)))
    down = sum(bool(node.outage) for node in counted) + rollout.status.failed
    return max(min(limits[0] - down, *limits), 1)


def _soak_left(fleet: Fleet, rollout: Rollout, now: float) -> float:
    rules, canaries = canary.rules(fleet, rollout), rollout.status.canaries
    if not rules:
        return 0
    soak = durations.seconds(rules.soak)
    ends = [canary.soak_ends(rules, each) or now + soak for each in canaries if not each.soaked]
    return max([now, *ends]) - now if canaries else soak
