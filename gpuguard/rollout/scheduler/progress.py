"""A rollout's slots and canaries, brought up to date with its nodes."""

from collections.abc import Mapping

from gpuguard.api.record import GIVEN_BACK, Boot, CanaryNode, Phase, Rollout, Slot, Stage, Waiting, digest
from gpuguard.api.stage_table import STAGES
from gpuguard.basics import messages, objects, words
from gpuguard.cluster.nodes import NodeView
from gpuguard.rollout import drivers
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.lifecycle import canary, changes, stop_reasons, verdicts
from gpuguard.rollout.scheduler import sharing, withheld
from gpuguard.rollout.scheduler.schedule import Choice
from gpuguard.rollout.state import health, journal

MAX_LOST = 50


def follow(fleet: Fleet, rollout: Rollout, messages: Mapping[str, str], ended: set[str], now: float) -> Rollout:
    """Take in what has happened on the nodes. `ended` are those known to have no journal and to be getting none."""
    if rollout.spec.retries > rollout.status.retries:
        rollout = _retried(fleet, rollout, now)
    if rollout.status.phase == Phase.PENDING:
        rollout = _with_lost_slots(fleet, _recalled(fleet, rollout))
    # The verdict is stored first, so a crash may have kept its halt from the status.
    if halt := next((each.reason for each in verdicts.known(fleet).evidence_from(rollout) if each.reason), None):
        rollout = rollout.with_status(halt=rollout.status.halt or halt)
    ledger = _Ledger(fleet, rollout, now)
    for slot in rollout.status.in_flight:
        node = fleet.snapshot.node(slot.node)
        if slot.node in ended or node is None or node.uid != slot.uid:
            ledger.close(slot, node if node and node.uid == slot.uid else None)
        else:
            ledger.mirror(slot, node, messages.get(slot.node, ""))
    return _halted(fleet, _with_a_canary(fleet, _soaked(fleet, ledger.rollout(), now), now))


def soaks_put_off(fleet: Fleet, rollout: Rollout, now: float) -> Rollout:
    """It has to be on record that a canary is being visited before anything is done to it."""
    visited = any(each.node in fleet.slots and not each.soaked for each in rollout.status.canaries)
    return _soaked(fleet, rollout, now) if visited else rollout


def open_slots(fleet: Fleet, rollout: Rollout, choice: Choice, now: float) -> Rollout:
    slots = [_in_its_visit(fleet, rollout, node, _new_slot(fleet, rollout, node, now)) for node in choice.start]
    status, starting = rollout.status, {digest(node.name) for node in choice.start}
    return rollout.with_status(
        in_flight=(*status.in_flight, *slots),
        canaries=canary.joined(status.canaries, choice.start if choice.canaries else ()),
        passed_over=tuple(each for each in status.passed_over if digest(each.node) not in starting),
        passed_over_digests=tuple(each for each in status.passed_over_digests if each not in starting),
        started_at=status.started_at or (objects.timestamp(now) if slots or status.in_flight else ""),
    )


class _Ledger:
    """A status while its slots are gone through. Its lists are kept by node, so that each slot takes the same time."""

    def __init__(self, fleet: Fleet, rollout: Rollout, now: float) -> None:
        self._fleet, self._rollout, self._now = fleet, rollout, now
        status = rollout.status
        self._slots = {slot.node: slot for slot in status.in_flight}
        self._canaries = {each.node: each for each in status.canaries}
        self._owed = {each.node: each for each in status.owed_reboots}
        self._passed_over = list(status.passed_over)
        self._lost = list(status.lost)
        own = fleet.governed.get(rollout.spec.policy, ()) if status.relapsed else ()
        self._relapsed = {node.name for node in own if node.name in status.relapsed and not node.skipped}
        self._halt = status.halt
        self._restarted: list[NodeView] = []
        self._durations: list[float] = []
        self._stands_still = stop_reasons.find(fleet, rollout) is not None

    def mirror(self, slot: Slot, node: NodeView, message: str) -> None:
        found = journal.peek(node)
        if found is None and node.in_flight:
            slot = slot.but(stage=Stage.FAILED, message=message)
        elif found and found.attempt >= slot.attempt:
            is_still_inherited = slot.inherited and not (found.failed and self._was_trying_our_driver(slot, node))
            slot = slot.but(
                inherited=is_still_inherited or (found.failed and self._was_left_unrepaired(slot, node)),
                stage=found.stage,
                since=objects.timestamp(found.since),
                message=found.reason if found.failed else message or found.reason,
                given_back=found.given_back,
            )
            if found.passed_over and not self._rollout.why_passed_over(slot.node):
                kind = found.reason_kind if found.reason else messages.Kind.UNKNOWN.value
                self._passed_over.append(
                    Waiting(node=slot.node, reason=found.reason or GIVEN_BACK, kind=kind, kept_by=found.kept_by)
                )
        elif found:  # The earlier attempt has a task to see through first.
            slot = slot.but(message=message)
        starts_over = slot.inherited or self._has_no_way_back(slot, node)
        if starts_over and found and slot.stage != Stage.RELEASE and not self._stands_still:
            slot = _renewed(self._fleet, self._rollout, slot, node, found.stopped, self._now)
            self._restarted.append(node)
        self._slots[slot.node] = slot

    def close(self, slot: Slot, node: NodeView | None) -> None:
        """Give up a slot. `node` is None if it was deleted."""
        del self._slots[slot.node]
        # The new driver starts as soon as the old one has gone, and may be why the node was then removed.
        was_at_risk = slot.stage in STAGES and STAGES[slot.stage].risks_new_driver
        if node is None and was_at_risk and not (slot.given_back or slot.inherited):
            self._count_as_lost(slot)
        was_released_by_hand = slot.begun and slot.stage != Stage.RELEASE
        if node and was_released_by_hand and not self._fleet.need_for(self._rollout, node):
            self._passed_over.append(
                Waiting(node=slot.node, reason="it was released before it had finished", kind=messages.Kind.OTHER.value)
            )
        ran_its_course = slot.stage == Stage.RELEASE and not slot.given_back
        if node and ran_its_course and not self._fleet.need_for(self._rollout, node):
            if not slot.reboot or slot.boot_id != node.boot_id:
                self._count_as_done(slot, node)
                return
            if self._rollout.spec.type == "Driver":  # Its window closed first.
                self._owed[slot.node] = Boot(node=slot.node, boot_id=slot.boot_id)
        if slot.node in self._canaries and not self._canaries[slot.node].finished_at:
            del self._canaries[slot.node]

    def rollout(self) -> Rollout:
        status, canaries = self._rollout.status, tuple(self._canaries.values())
        if canary.rules(self._fleet, self._rollout) and not any(each.soaked for each in canaries):
            canaries = canary.joined(canaries, [node for node in self._restarted if node.name not in self._canaries])
        updated = status.updated + len(self._durations)
        seconds = status.seconds_per_node * status.updated + sum(self._durations)
        return self._rollout.with_status(
            in_flight=tuple(self._slots.values()),
            canaries=canaries,
            owed_reboots=tuple(self._owed.values()),
            passed_over=tuple(self._passed_over),
            lost=tuple(self._lost[-MAX_LOST:]),
            relapsed=tuple(sorted(self._relapsed)),
            halt=self._halt,
            updated=updated,
            seconds_per_node=round(seconds / updated) if self._durations else status.seconds_per_node,
        )

    def _has_no_way_back(self, slot: Slot, node: NodeView) -> bool:
        """A node that is being given back can lose its old driver on the way. It starts over once, never in circles."""
        is_returning = slot.given_back and slot.attempt == 1 and not self._rollout.why_passed_over(slot.node)
        return is_returning and drivers.is_lost_without(node, self._rollout)

    def _was_trying_our_driver(self, slot: Slot, node: NodeView) -> bool:
        """KMM can load only the newest driver, so a node that was taken for an earlier one may get it unapproved."""
        is_at_risk = not slot.failed and slot.stage in STAGES and STAGES[slot.stage].risks_new_driver
        return is_at_risk and self._stands_still and changes.is_met_on(node, self._rollout.spec)

    def _was_left_unrepaired(self, slot: Slot, node: NodeView) -> bool:
        """A node that is given back to a driver that had failed on it fails again, which says nothing of ours."""
        was_called_off = slot.attempt > 1 and slot.given_back and not self._rollout.why_passed_over(slot.node)
        return was_called_off and not changes.is_met_on(node, self._rollout.spec)

    def _count_as_lost(self, slot: Slot) -> None:
        """Node repair deletes a node that a driver has killed, sooner than any stage times out."""
        reason = slot.message if slot.failed else f"the node was deleted in stage {slot.stage}"
        self._lost.append(Waiting(node=slot.node, reason=reason))
        if slot.node in self._canaries and not self._halt:
            self._halt = f"canary {slot.node} failed: " + reason

    def _count_as_done(self, slot: Slot, node: NodeView) -> None:
        self._durations.append(max(self._now - (objects.seconds(slot.started_at) or self._now), 0))
        self._owed.pop(slot.node, None)
        self._relapsed.discard(slot.node)
        if slot.node in self._canaries:
            self._canaries[slot.node] = self._canaries[slot.node].but(**_release_of(node, self._now))


def _new_slot(fleet: Fleet, rollout: Rollout, node: NodeView, now: float) -> Slot:
    earlier, timestamp = journal.peek(node), objects.timestamp(now)
    tries = earlier.attempt if earlier else int(node.name in rollout.status.relapsed)
    return Slot(
        node=node.name,
        uid=node.uid,
        attempt=tries + 1,
        reboot=fleet.reboots(rollout, node),
        boot_id=node.boot_id,
        gpus=withheld.installed(node, fleet.slots[node.name][1] if node.name in fleet.slots else None),
        started_at=timestamp,
        since=timestamp,
    )


def _in_its_visit(fleet: Fleet, rollout: Rollout, node: NodeView, slot: Slot) -> Slot:
    """A slot that joins a visit is part of the same attempt."""
    there = max((slot for _, slot in sharing.others(fleet, rollout, node)), key=lambda each: each.attempt, default=None)
    return there.but(reboot=slot.reboot, inherited=False) if there else slot


def _renewed(fleet: Fleet, rollout: Rollout, slot: Slot, node: NodeView, stopped: bool, now: float) -> Slot:
    """A new attempt on a node that is already out, and so needs no room in the budget."""
    fresh = _new_slot(fleet, rollout, node, now)
    unfinished_reboot = stopped and slot.reboot and slot.boot_id == node.boot_id
    return fresh.but(attempt=max(slot.attempt + 1, fresh.attempt), reboot=fresh.reboot or unfinished_reboot)


def _recalled(fleet: Fleet, rollout: Rollout) -> Rollout:
    """A record that comes back from a backup has no status. The verdict has kept what cannot be seen on the nodes."""
    evidence = verdicts.known(fleet).evidence_from(rollout)
    if not evidence:
        return rollout
    latest, slots = evidence[-1], {slot.node: slot for slot in rollout.status.in_flight}
    for slot in (slot for each in evidence for slot in each.failed):
        node = fleet.snapshot.node(slot.node)
        if node and node.uid == slot.uid and (found := journal.peek(node)) and found.failed:
            slots.setdefault(slot.node, slot)
    in_service = (node for node in fleet.governed.get(rollout.spec.policy, ()) if not node.in_flight)
    return rollout.with_status(
        canaries=latest.canaries,
        in_flight=tuple(slots.values()),
        updated=sum(changes.is_met_on(node, rollout.spec) for node in in_service),
    )


def _with_lost_slots(fleet: Fleet, rollout: Rollout) -> Rollout:
    """Take up the nodes that had got its driver when the record of them was deleted, or restored without its status.

    If one fails, that has to halt the rollout. A node at an earlier stage is given back, and taken again later.
    """
    slots, nodes = list(rollout.status.in_flight), []
    for node in fleet.governed.get(rollout.spec.policy, ()) if rollout.spec.to_version else ():
        found = journal.peek(node) if node.name not in fleet.slots else None
        if not found or found.given_back or found.target != rollout.spec.to_version or fleet.need_for(rollout, node):
            continue
        if STAGES[found.stage].risks_new_driver:
            slot = _new_slot(fleet, rollout, node, found.started)
            slots.append(slot.but(attempt=found.attempt, stage=found.stage, reboot=False))
            nodes.append(node)
    canaries = rollout.status.canaries
    if canary.rules(fleet, rollout) and not any(each.soaked for each in canaries):
        canaries = canary.joined(canaries, [node for node in nodes if all(node.name != each.node for each in canaries)])
    return rollout.with_status(in_flight=tuple(slots), canaries=canaries)


def _retried(fleet: Fleet, rollout: Rollout, now: float) -> Rollout:
    # A node that is not yet retried is treated like one from an earlier target: it starts over when it may.
    slots = (slot.but(inherited=slot.inherited or slot.failed) for slot in rollout.status.in_flight)
    canaries, relapsed = [], []
    for each in rollout.status.canaries:
        node = canary.node_of(fleet, each)
        if node and each.finished_at and not each.soaked:
            each = each.but(**_release_of(node, now))
            # A visit cannot cure a node that is not ready, so that one halts the rollout again.
            if node.ready and not node.in_flight and canary.relapse(each, node):
                relapsed.append(each.node)
                continue
        canaries.append(each)
    return rollout.with_status(
        relapsed=(*rollout.status.relapsed, *relapsed),
        updated=max(rollout.status.updated - len(relapsed), 0),
        retries=rollout.spec.retries,
        halt="",
        lost=(),
        lost_canaries=(),
        passed_over=(),
        passed_over_digests=(),
        in_flight=tuple(slots),
        canaries=tuple(canaries),
    )


def _release_of(node: NodeView, now: float) -> dict[str, str]:
    return {"finished_at": objects.timestamp(now + 0.999), "driver": health.driver_run(node)}  # Never a short soak.


def _soaked(fleet: Fleet, rollout: Rollout, now: float) -> Rollout:
    wanted, halt, canaries = canary.rules(fleet, rollout), rollout.status.halt, []
    jobs, lost = canary.jobs_seen(fleet, rollout), list(rollout.status.lost_canaries)
    for each in rollout.status.canaries:
        node = canary.node_of(fleet, each)
        if not each.soaked and node is None and each.node not in fleet.slots:
            lost += [each.node] if wanted and not halt else []
            continue  # That proves nothing, so another has to be tried.
        if node and wanted and not each.soaked:
            if each.finished_at and not halt and not node.in_flight:
                if relapse := canary.relapse(each, node):
                    halt = f"canary {each.node} did not stay healthy: " + relapse
                elif now >= (canary.soak_ends(wanted, each) or now) and len(jobs) >= wanted.jobs:
                    each = each.but(soaked=True)
            each = each if each.soaked else _around_visits(fleet, rollout, each, node, now)
        canaries.append(each)
    # An autoscaler may well remove one idle node. A second is a pattern.
    if len(lost) > 1 and not halt:
        halt = f"canaries {words.some(lost)} were deleted during their soak"
    return rollout.with_status(canaries=tuple(canaries), halt=halt, canary_jobs=jobs, lost_canaries=tuple(lost))


def _with_a_canary(fleet: Fleet, rollout: Rollout, now: float) -> Rollout:
    """With no node left to take as a canary, one that has the change already must sit out the soak."""
    wanted, status = canary.rules(fleet, rollout), rollout.status
    if wanted is None or status.canaries or status.in_flight or status.halt or stop_reasons.find(fleet, rollout):
        return rollout
    if canary.eligible(wanted, fleet.pending(rollout)):
        return rollout
    if nodes := canary.already_changed(fleet, rollout):
        watched = {node.name: node for node in nodes}
        adopted = (each.but(**_release_of(watched[each.node], now)) for each in canary.joined((), nodes))
        return rollout.with_status(canaries=tuple(adopted))
    if status.lost_canaries:
        lost = status.lost_canaries[0]
        return rollout.with_status(halt=f"canary {lost} was deleted during its soak, and no node can take its place")
    return rollout


def _around_visits(fleet: Fleet, rollout: Rollout, each: CanaryNode, node: NodeView, now: float) -> CanaryNode:
    """What gpuguard does to a canary never counts against it. Its soak stops for the visit, and then starts over."""
    is_visited = any(node.in_flight or not slot.begun for _, slot in sharing.others(fleet, rollout, node))
    if is_visited or any(slot.node == node.name for slot in rollout.status.in_flight):
        return each.but(finished_at="")
    return each if each.finished_at else each.but(**_release_of(node, now))


def _halted(fleet: Fleet, rollout: Rollout) -> Rollout:
    status = rollout.status
    failed = [slot for slot in status.in_flight if slot.failed and not slot.inherited]
    watched = {each.node for each in status.canaries}
    canaries = [slot for slot in failed if slot.node in watched]
    is_over_the_limit = len(failed) + len(status.lost) >= fleet.spec_of(rollout).failures.limit
    if status.halt or not (canaries or is_over_the_limit or len(status.lost) >= MAX_LOST):
        return rollout
    if canaries:
        return rollout.with_status(halt="canary " + failure(canaries[0]))
    lost = (f"{each.node} failed: " + each.reason for each in reversed(status.lost))
    return rollout.with_status(halt=failure(failed[-1]) if failed else next(lost))


def failure(slot: Slot) -> str:
    return f"{slot.node} failed: " + slot.message
