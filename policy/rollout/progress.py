"""A rollout's status, brought up to date with its nodes."""

from collections.abc import Iterable, Mapping, Sequence

from policy.nodes import NodeView
from policy.rollout import canary, health, journal
from policy.rollout.fleet import Fleet, Hold
from policy.rollout.record import Boot, CanaryNode, Condition, Phase, Rollout, Slot, Stage, Waiting
from policy.rollout.schedule import Choice
from vendors import objects, words

MAX_LISTED = 50  # Keeps the record of a large fleet far below the API server's size limit.


def follow(fleet: Fleet, rollout: Rollout, messages: Mapping[str, str], ended: set[str], now: float) -> Rollout:
    """Take in what has happened on the nodes. `ended` are those known to have no journal and to be getting none."""
    if rollout.spec.retries > rollout.status.retries:
        rollout = _retried(fleet, rollout, now)
    for slot in rollout.status.in_flight:
        node = fleet.snapshot.node(slot.node)
        if slot.node in ended or node is None or node.uid != slot.uid:
            rollout = _closed(fleet, rollout, slot, node if node and node.uid == slot.uid else None, now)
        else:
            rollout = _mirrored(fleet, rollout, slot, node, messages.get(slot.node, ""), now)
    return _halted(fleet, _soaked(fleet, rollout, now))


def open_slots(fleet: Fleet, rollout: Rollout, choice: Choice, now: float) -> Rollout:
    slots = [_new_slot(fleet, rollout, node, now) for node in choice.start]
    canaries = [CanaryNode(node=node.name, group=canary.group(node)) for node in choice.start if choice.canaries]
    status, starting = rollout.status, {node.name for node in choice.start}
    return rollout.with_status(
        in_flight=(*status.in_flight, *slots),
        canaries=(*status.canaries, *canaries),
        passed_over=tuple(each for each in status.passed_over if each.node not in starting),
        started_at=status.started_at or (objects.timestamp(now) if slots or status.in_flight else ""),
    )


def summarised(fleet: Fleet, rollout: Rollout, choice: Choice, now: float) -> Rollout:
    status = rollout.status
    failed = sum(slot.stage == Stage.FAILED for slot in status.in_flight)
    to_come = len(choice.pending) - len(choice.start)
    total = status.updated + len(status.in_flight) + to_come
    rollout = rollout.with_status(
        total=total,
        failed=failed,
        progress=f"{status.updated}/{total}",
        blocked=tuple(Waiting(node=n, reason=reason) for n, reason in sorted(choice.blocked.items())[:MAX_LISTED]),
        blocked_count=len(choice.blocked),
    )
    outcome = _outcome(fleet, rollout, choice, to_come)
    return concluded(rollout, outcome.phase, outcome.reason, now)


def concluded(rollout: Rollout, phase: Phase, message: str, now: float) -> Rollout:
    generation = rollout.obj["metadata"].get("generation", 0)
    facts = {
        "Ready": phase.is_final,
        "Complete": phase == Phase.COMPLETE,
        "Progressing": phase in (Phase.PROGRESSING, Phase.WAITING),
        "Stalled": phase in (Phase.HALTED, Phase.BLOCKED),
        "Halted": phase == Phase.HALTED,
    }
    stated = ((kind, holds, phase.value, message if holds else "") for kind, holds in facts.items())
    rollout = rollout.with_status(
        phase=phase,
        message=message,
        observed_generation=generation,
        conditions=conditions(rollout.status.conditions, stated, generation, now),
    )
    return rollout.with_status(finished_at=objects.timestamp(now), in_flight=()) if phase.is_final else rollout


def conditions(
    before: Sequence[Condition], stated: Iterable[tuple[str, bool, str, str]], generation: int, now: float
) -> tuple[Condition, ...]:
    """Conditions from (type, whether it holds, reason, message). One keeps its time until its status changes."""
    since = {(each.type, each.status == "True"): each.last_transition_time for each in before}
    return tuple(
        Condition(
            type=kind,
            status="True" if holds else "False",
            reason=reason,
            message=message,
            last_transition_time=since.get((kind, holds), objects.timestamp(now)),
            observed_generation=generation,
        )
        for kind, holds, reason, message in stated
    )


def _outcome(fleet: Fleet, rollout: Rollout, choice: Choice, to_come: int) -> Hold:
    status, hold = rollout.status, fleet.hold(rollout)
    working = [slot for slot in status.in_flight if slot.stage != Stage.FAILED]
    orphaned = rollout.spec.policy not in fleet.policies or (rollout.spec.owner and not fleet.owner_of(rollout))
    if hold and orphaned and not working:
        return Hold(Phase.CANCELLED, hold.reason)
    if hold and (to_come or status.in_flight or hold.phase in (Phase.WAITING, Phase.HALTED)):
        return hold
    if working:
        return Hold(Phase.PROGRESSING, words.some([f"{slot.node}: {slot.stage}" for slot in working], 3))
    if hold is None and choice.hold and to_come > len(choice.blocked):
        return choice.hold
    if choice.blocked:
        first = status.blocked[0]
        more = f" (and {len(choice.blocked) - 1} more)" if len(choice.blocked) > 1 else ""
        return Hold(Phase.BLOCKED, f"{first.node}{more}: {first.reason}")
    if status.in_flight:
        return Hold(Phase.BLOCKED, f"{_failure(status.in_flight[0])}. Run: gpuguard rollout retry {rollout.name}")
    done = "rebooted" if rollout.spec.type == "Reboot" else "updated"
    return Hold(Phase.COMPLETE, f"{words.counted(status.updated, 'node')} {done}")


def _new_slot(fleet: Fleet, rollout: Rollout, node: NodeView, now: float) -> Slot:
    earlier = journal.peek(node)
    return Slot(
        node=node.name,
        uid=node.uid,
        attempt=earlier.attempt + 1 if earlier else 1,
        reboot=fleet.reboots(rollout, node),
        boot_id=node.boot_id,
        started_at=objects.timestamp(now),
        since=objects.timestamp(now),
    )


def _renewed(fleet: Fleet, rollout: Rollout, slot: Slot, node: NodeView, stopped: bool, now: float) -> Slot:
    """A new attempt on a node that is already out, and so needs no room in the budget."""
    fresh = _new_slot(fleet, rollout, node, now)
    unfinished_reboot = stopped and slot.reboot and slot.boot_id == node.boot_id
    return fresh.but(attempt=max(slot.attempt + 1, fresh.attempt), reboot=fresh.reboot or unfinished_reboot)


def _retried(fleet: Fleet, rollout: Rollout, now: float) -> Rollout:
    # A node that is not yet retried is treated like one from an earlier target: it starts over when it may.
    slots = (slot.but(inherited=slot.inherited or slot.stage == Stage.FAILED) for slot in rollout.status.in_flight)
    canaries = []
    for each in rollout.status.canaries:
        node = fleet.snapshot.node(each.node)
        soaks_again = node and each.finished_at and not each.soaked
        canaries.append(each.but(**_release_of(node, now)) if node and soaks_again else each)
    return rollout.with_status(
        retries=rollout.spec.retries, halt="", passed_over=(), in_flight=tuple(slots), canaries=tuple(canaries)
    )


def _mirrored(fleet: Fleet, rollout: Rollout, slot: Slot, node: NodeView, message: str, now: float) -> Rollout:
    found = journal.peek(node)
    if found is None and node.in_flight:
        slot = slot.but(stage=Stage.FAILED, message=message)
    elif found and found.attempt >= slot.attempt:
        slot = slot.but(stage=found.stage, since=objects.timestamp(found.since), message=message or found.reason)
        slot = slot.but(given_back=bool(found.reason) and found.stage != Stage.FAILED)
        if found.passed_over and slot.node not in rollout.passed_over:
            entry = Waiting(node=slot.node, reason=found.reason)
            rollout = rollout.with_status(passed_over=(*rollout.status.passed_over, entry))
    if slot.inherited and found and slot.stage != Stage.RELEASE and not fleet.hold(rollout):
        slot = _renewed(fleet, rollout, slot, node, found.stopped, now)
        canaries = rollout.status.canaries
        if canary.rules(fleet, rollout) and not any(each.soaked or each.node == node.name for each in canaries):
            rollout = rollout.with_status(canaries=(*canaries, CanaryNode(node=node.name, group=canary.group(node))))
    slots = tuple(slot if each.node == slot.node else each for each in rollout.status.in_flight)
    return rollout.with_status(in_flight=slots)


def _closed(fleet: Fleet, rollout: Rollout, slot: Slot, node: NodeView | None, now: float) -> Rollout:
    status = rollout.status
    rollout = rollout.with_status(in_flight=tuple(each for each in status.in_flight if each.node != slot.node))
    changed = node and slot.stage == Stage.RELEASE and not slot.given_back and not fleet.need_for(rollout, node)
    unrebooted = node and slot.reboot and slot.boot_id == node.boot_id
    if node and changed and unrebooted and rollout.owed_boots.get(slot.node) != slot.boot_id:
        rollout = rollout.with_status(owed_reboots=(*status.owed_reboots, Boot(node=slot.node, boot_id=slot.boot_id)))
    if not node or not changed or unrebooted:
        return rollout.with_status(canaries=tuple(c for c in status.canaries if c.node != slot.node or c.finished_at))
    took = now - (objects.seconds(slot.started_at) or now)
    return rollout.with_status(
        updated=status.updated + 1,
        seconds_per_node=round((status.seconds_per_node * status.updated + took) / (status.updated + 1)),
        owed_reboots=tuple(each for each in status.owed_reboots if each.node != slot.node),
        canaries=tuple(c.but(**_release_of(node, now)) if c.node == slot.node else c for c in status.canaries),
    )


def _release_of(node: NodeView, now: float) -> dict[str, str]:
    return {"finished_at": objects.timestamp(now + 0.999), "driver": health.driver_run(node)}  # Never a short soak.


def _soaked(fleet: Fleet, rollout: Rollout, now: float) -> Rollout:
    wanted, halt, canaries = canary.rules(fleet, rollout), rollout.status.halt, []
    for each in rollout.status.canaries:
        node = fleet.snapshot.node(each.node)
        if wanted and each.finished_at and not each.soaked and not halt:
            if node is None:
                continue  # It was removed, so another has to be tried.
            if relapse := canary.relapse(each, node):
                halt = f"canary {each.node} did not stay healthy: {relapse}"
            elif now >= (canary.soak_ends(wanted, each) or now):
                each = each.but(soaked=True)
        canaries.append(each)
    return rollout.with_status(canaries=tuple(canaries), halt=halt)


def _halted(fleet: Fleet, rollout: Rollout) -> Rollout:
    status = rollout.status
    failed = [slot for slot in status.in_flight if slot.stage == Stage.FAILED and not slot.inherited]
    canaries = [slot for slot in failed if any(each.node == slot.node for each in status.canaries)]
    if status.halt or not (canaries or len(failed) >= fleet.spec_of(rollout).failures.limit):
        return rollout
    return rollout.with_status(halt=f"canary {_failure(canaries[0])}" if canaries else _failure(failed[-1]))


def _failure(slot: Slot) -> str:
    return f"{slot.node} failed: {slot.message}"
