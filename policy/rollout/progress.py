"""A rollout's slots and canaries, brought up to date with its nodes."""

from collections.abc import Mapping

from policy.nodes import NodeView
from policy.rollout import canary, health, journal
from policy.rollout.fleet import Fleet
from policy.rollout.record import Boot, Rollout, Slot, Stage, Waiting
from policy.rollout.schedule import Choice
from vendors import objects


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
    canaries = [canary.chosen(node) for node in choice.start if choice.canaries]
    status, starting = rollout.status, {node.name for node in choice.start}
    return rollout.with_status(
        in_flight=(*status.in_flight, *slots),
        canaries=(*status.canaries, *canaries),
        passed_over=tuple(each for each in status.passed_over if each.node not in starting),
        started_at=status.started_at or (objects.timestamp(now) if slots or status.in_flight else ""),
    )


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
        node = canary.node_of(fleet, each)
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
            rollout = rollout.with_status(canaries=(*canaries, canary.chosen(node)))
    slots = tuple(slot if each.node == slot.node else each for each in rollout.status.in_flight)
    return rollout.with_status(in_flight=slots)


def _closed(fleet: Fleet, rollout: Rollout, slot: Slot, node: NodeView | None, now: float) -> Rollout:
    """Give up a slot. `node` is None if it was deleted."""
    status = rollout.status
    rollout = rollout.with_status(in_flight=tuple(each for each in status.in_flight if each.node != slot.node))
    unfinished = rollout.with_status(canaries=tuple(c for c in status.canaries if c.node != slot.node or c.finished_at))
    if node is None or slot.stage != Stage.RELEASE or slot.given_back or fleet.need_for(rollout, node):
        return unfinished
    if slot.reboot and slot.boot_id == node.boot_id:  # Its window closed first.
        if rollout.owed_boots.get(slot.node) == slot.boot_id:
            return unfinished
        return unfinished.with_status(owed_reboots=(*status.owed_reboots, Boot(node=slot.node, boot_id=slot.boot_id)))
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
        node = canary.node_of(fleet, each)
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
    return rollout.with_status(halt=f"canary {failure(canaries[0])}" if canaries else failure(failed[-1]))


def failure(slot: Slot) -> str:
    return f"{slot.node} failed: {slot.message}"
