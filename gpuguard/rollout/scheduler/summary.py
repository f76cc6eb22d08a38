"""What a rollout's status says of the whole: its counts, phase, message and conditions."""

from gpuguard.api.record import Phase, Rollout, Waiting
from gpuguard.basics import messages, words
from gpuguard.cluster.nodes import NodeView
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.lifecycle import canary, changes, containment, deadlines, phases, stop_reasons
from gpuguard.rollout.lifecycle.stop_reasons import StopReason
from gpuguard.rollout.scheduler import domains, progress, withheld
from gpuguard.rollout.scheduler.schedule import Choice
from gpuguard.rollout.state import pins
from gpuguard.rollout.state.capacity import MAX_LISTED


def summarised(fleet: Fleet, rollout: Rollout, choice: Choice, now: float) -> Rollout:
    status = rollout.status
    failed = sum(slot.failed for slot in status.in_flight)
    to_come = len(choice.pending) - len(choice.start) + len(_between_pods(fleet, rollout))
    got_ahead = containment.ahead_of(fleet, rollout)
    ahead = len(got_ahead)
    not_done = len(status.in_flight) + to_come + ahead + len(_left_unfinished(fleet, rollout) - got_ahead)
    # A node that was done may have left the pool, or be in flight again. One that only looks due still counts.
    pool = len(fleet.governed.get(rollout.spec.policy, ()))
    is_outdated = bool(rollout.spec.owner) and not changes.is_wanted(fleet, rollout)
    if pool and status.updated and not is_outdated:
        status = status.but(updated=max(min(status.updated, pool - len(status.in_flight)), 1))
    total = min(status.updated + not_done, max(pool, not_done)) if pool else status.updated + not_done
    if is_outdated:  # Its finished nodes are outdated once more.
        total = max(status.total, status.updated + len(status.in_flight))
    rollout = rollout.with_status(
        held_by_workloads=_is_held_by_workloads(fleet, rollout, choice),
        updated=status.updated,
        total=total,
        failed=failed,
        ahead=ahead,
        waiting=len(choice.waiting),
        hindrance=choice.hindrance,
        withheld=status.withheld.running_at(withheld.gpus(fleet, rollout), now),
        progress=f"{status.updated}/{total}",
        blocked=tuple(Waiting(node=n, reason=reason) for n, reason in sorted(choice.blocked.items())[:MAX_LISTED]),
        blocked_count=len(choice.blocked),
    )
    outcome = _outcome(fleet, rollout, choice, to_come, now)
    is_brief = bool(choice.stop_reason and (choice.stop_reason.is_brief or choice.stop_reason.is_settling))
    is_soaking = outcome.phase == Phase.WAITING and canary.why_soaking(fleet, rollout, now)
    held_up_by = "" if outcome.phase == Phase.PROGRESSING or is_brief or is_soaking else outcome.reason
    risk = deadlines.risk(fleet, rollout) or deadlines.lateness(fleet, rollout, now, held_up_by)
    return phases.concluded(rollout, outcome.phase, outcome.reason, now, risk)


def _left_unfinished(fleet: Fleet, rollout: Rollout) -> set[str]:
    """The nodes that were released with the change on them but unverified. They are neither done nor to come."""
    nodes = filter(None, (fleet.snapshot.node(each.node) for each in rollout.status.passed_over))
    return {
        node.name
        for node in nodes
        if not (node.in_flight or node.skipped)
        and changes.is_met_on(node, rollout.spec)
        and not fleet.has_work_on(rollout, node)
    }


def _between_pods(fleet: Fleet, rollout: Rollout) -> list[str]:
    """The nodes that look done only because an outdated pod is gone. It will come back pinned."""
    daemons = [each for each in fleet.snapshot.daemons.values() if each.key in rollout.spec.targets]
    nodes = (node for node in fleet.governed.get(rollout.spec.policy, ()) if not (node.skipped or node.in_flight))
    return [
        node.name
        for node in nodes
        if any(not node.pod_of(each) and node.would_get_back(each) and pins.keeps_back(node, each) for each in daemons)
        and not fleet.need_for(rollout, node)
    ]


def _is_held_by_workloads(fleet: Fleet, rollout: Rollout, choice: Choice) -> bool:
    """Whether each node that is left waits for a team's pod, or cannot be drained of one."""
    goes_together = bool(domains.together_keys(fleet.spec_of(rollout)))

    def is_held(node: NodeView) -> bool:
        has_pods = goes_together or any(not pod.is_daemon for pod in node.workloads)
        return node.name in choice.waiting or (node.name in choice.blocked and has_pods and not node.outage)

    return bool(choice.pending) and not rollout.status.in_flight and all(map(is_held, choice.pending))


def _canary_failed_elsewhere(fleet: Fleet, rollout: Rollout) -> str | None:
    """That is no verdict on this rollout, but its soak cannot go on."""
    for each in (each for each in rollout.status.canaries if not each.soaked):
        for other, slot in fleet.visitors.get(each.node, ()):
            if slot.failed and other.name != rollout.name:
                return messages.run(
                    f"canary {each.node} failed in GPURollout {other.name}", f"gpuguard why {each.node}"
                )
    return None


def _outcome(fleet: Fleet, rollout: Rollout, choice: Choice, to_come: int, now: float) -> StopReason:
    status, stop_reason = rollout.status, stop_reasons.find(fleet, rollout)
    working = [slot for slot in status.in_flight if not slot.failed]
    orphaned = rollout.spec.policy not in fleet.policies or (rollout.spec.owner and not fleet.owner_of(rollout))
    if stop_reason and orphaned and not working:
        return StopReason(Phase.CANCELLED, stop_reason.reason)
    policy = fleet.policies.get(rollout.spec.policy)
    soaking = canary.why_soaking(fleet, rollout, now)
    may_have_nodes = soaking or to_come or status.in_flight or (policy and policy.problem)
    if stop_reason and (may_have_nodes or stop_reason.phase in (Phase.WAITING, Phase.HALTED)):
        return stop_reason
    if working:
        return StopReason(Phase.PROGRESSING, words.some([f"{slot.node}: {slot.stage}" for slot in working], 3))
    if stuck := _canary_failed_elsewhere(fleet, rollout):
        return StopReason(Phase.BLOCKED, stuck)
    if choice.halt:
        return StopReason(Phase.HALTED, choice.halt)
    if stop_reason is None and choice.stop_reason and to_come > len(choice.blocked):
        return choice.stop_reason
    if choice.waiting:
        node, reason = min(choice.waiting.items())
        waits = f"jobs still run on {words.counted(len(choice.waiting), 'node')}; {node}: {reason}"
        return StopReason(Phase.WAITING, messages.run(waits, "gpuguard status"))
    passing = (each for each in choice.blocked.values() if messages.is_under_way(each, now))
    if under_way := next(passing, None):
        return StopReason(Phase.WAITING, under_way)
    if choice.blocked:
        first = status.blocked[0]
        more = f" (and {len(choice.blocked) - 1} more)" if len(choice.blocked) > 1 else ""
        return StopReason(Phase.BLOCKED, f"{first.node}{more}: " + first.reason)
    if status.in_flight:
        return StopReason(
            Phase.BLOCKED, messages.run(progress.failure(status.in_flight[0]), f"gpuguard rollout retry {rollout.name}")
        )
    if to_come:
        recreated = words.some(_between_pods(fleet, rollout))
        return StopReason(
            Phase.WAITING, messages.run(f"a driver pod is being recreated on {recreated}", "gpuguard status")
        )
    if soaking:
        return StopReason(Phase.WAITING, messages.run(soaking, "gpuguard status"))
    if untried := stop_reasons.without_nodes(fleet, rollout):
        return untried
    done = "rebooted" if rollout.spec.type == "Reboot" else "updated"
    ahead = f", and {status.ahead:,} got ahead of it" if status.ahead else ""
    return StopReason(Phase.COMPLETE, f"{words.counted(status.updated, 'node')} {done}{ahead}")
