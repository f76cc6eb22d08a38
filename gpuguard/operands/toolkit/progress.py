"""One pass over a toolkit's rollout: follow its slots and canaries, open more slots, and say where it stands.

A slot goes through three stages. In Preflight the node still has its earlier pod, in Load it awaits the new one, and
in Verify the policy's test runs. Each is read off the node's pods, so a controller that restarts loses nothing.
"""

from collections.abc import Iterator, Mapping

from gpuguard.api import durations
from gpuguard.api.record import CanaryNode, Failure, Phase, Rollout, Slot, Stage
from gpuguard.basics import messages, objects, words
from gpuguard.cluster.daemons import OperandDaemonSet
from gpuguard.cluster.nodes import NodeView
from gpuguard.cluster.pods import describe, logs
from gpuguard.operands import stops, toolkit_records
from gpuguard.operands.toolkit import choice, lifecycle, verifying
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.lifecycle import canary, phases, stop_reasons
from gpuguard.rollout.lifecycle.stop_reasons import StopReason
from gpuguard.rollout.state import health, steps, windows

# A pod comes back as it was if admission had yet to see the new pin. Each try restarts the container runtime.
MAX_ATTEMPTS = 3


def advanced(
    fleet: Fleet, rollout: Rollout, now: float, gate: str | None = None, refusals: Mapping[str, str] | None = None
) -> Rollout:
    """`gate` says why a gate is closed, and `refusals` why the cluster will not have a node's verify pod."""
    if ending := lifecycle.ending(fleet, rollout):
        return phases.concluded(rollout, ending.phase, ending.reason, now)
    toolkit = toolkit_records.toolkit_of(fleet, rollout)
    assert toolkit, "a rollout without its toolkit has ended"
    if not (toolkit.current and toolkit_records.is_for_template(rollout, toolkit)):
        waiting = toolkit_records.unsettled(toolkit, fleet.snapshot) or "the target has changed"
        return phases.concluded(rollout, Phase.WAITING, waiting, now)

    rollout = _Follower(fleet, rollout, toolkit, now, refusals or {}).followed()
    fleet = Fleet(fleet.snapshot, rollout)  # Which knows of a new failure.
    stop_reason = toolkit_records.stop_reason(fleet, rollout, toolkit)
    obstacle = choice.Chooser(fleet, rollout, toolkit, now).obstacle
    given_back = {node.name for node in _untouched(fleet, rollout, toolkit) if stop_reason or obstacle(node)}
    rollout = _without(rollout, given_back)

    behind, updated = _behind_and_updated(fleet, rollout, toolkit)
    # Even when every node has the toolkit, it is proven only by a canary that has sat out its soak.
    has_work = bool(behind) or (bool(updated) and not toolkit_records.is_proven(rollout))
    chosen = choice.Choice()
    if has_work and not stop_reason:
        chosen = choice.Chooser(fleet, rollout, toolkit, now).choose(behind)
    if chosen.start and gate:
        chosen = choice.Choice(stop_reason=StopReason(Phase.WAITING, gate))
    rollout = _counted(_with_slots(rollout, chosen, now), behind, updated)

    if stop_reason and (has_work or rollout.status.in_flight or stop_reason.phase == Phase.HALTED):
        outcome = stop_reason
    else:
        outcome = _outcome(fleet, rollout, chosen, refusals or {}, now, has_work=has_work)
    return phases.concluded(rollout, outcome.phase, outcome.reason, now)


def tests_due(fleet: Fleet, rollout: Rollout) -> Iterator[tuple[NodeView, Slot]]:
    """The nodes whose verify pod has to be started."""
    for slot in rollout.status.in_flight:
        node = fleet.snapshot.node(slot.node)
        if slot.stage == Stage.VERIFY and node and not verifying.pod_for(rollout, slot, node):
            yield node, slot


def next_look(fleet: Fleet, rollout: Rollout, now: float) -> float | None:
    """When time alone may change the rollout."""
    rules, unproven = choice.canary_rules(fleet, rollout), [each for each in rollout.status.canaries if not each.soaked]
    ends = [end for each in unproven if (end := canary.soak_ends(rules, each))]
    times = [windows.next_change(fleet.spec_of(rollout).windows, now), *(end for end in ends if end > now)]
    awaits_health = any(end <= now for end in ends) and len(rollout.status.canary_jobs) >= rules.jobs
    if awaits_health or any(not slot.failed for slot in rollout.status.in_flight):
        shortest = min(_load_seconds(fleet), _verify_seconds(fleet, rollout), verifying.SCHEDULING_SECONDS)
        times.append(now + max(shortest / 4, 0.5))  # So a timeout is noticed at most a quarter late.
    return min(filter(None, times), default=None)


class _Follower:
    """Takes in what has happened on the nodes that have a slot, and on the canaries."""

    def __init__(
        self, fleet: Fleet, rollout: Rollout, toolkit: OperandDaemonSet, now: float, refusals: Mapping[str, str]
    ) -> None:
        self._fleet, self._rollout, self._toolkit, self._now, self._refusals = fleet, rollout, toolkit, now, refusals
        self._policy = fleet.policies[rollout.spec.policy]
        self._canaries = {each.node: each for each in rollout.status.canaries}
        self._jobs = canary.jobs_seen(fleet, rollout)
        self._failure: Failure | None = None

    def followed(self) -> Rollout:
        rollout = self._rollout
        slots = tuple(filter(None, map(self._moved, rollout.status.in_flight)))
        taken = {slot.node for slot in slots}
        watched = (
            each if each.soaked or each.node in taken else self._watched(each) for each in self._canaries.values()
        )
        rollout = rollout.with_status(in_flight=slots, canaries=tuple(filter(None, watched)), canary_jobs=self._jobs)
        self._note_failed_visits()
        if self._failure and not toolkit_records.has_failed(rollout):
            return Rollout(rollout.obj, rollout.spec.but(failure=self._failure), rollout.status)
        return rollout

    def _note_failed_visits(self) -> None:
        """A driver's visit may have brought the toolkit along. Taking that driver back must not set it free."""
        for name, (_, slot) in self._fleet.slots.items() if not toolkit_records.is_return(self._rollout) else ():
            node = self._node(name, slot.uid) if slot.failed else None
            if node and node.ready and not node.driver_trouble and toolkit_records.is_updated(node, self._toolkit):
                is_ours = self._fleet.policy_of(node) is self._policy
                if is_ours and (trouble := self._trouble(node, gpus=0)):
                    self._note_failure(name, trouble)

    def _moved(self, slot: Slot) -> Slot | None:
        """None once the node needs its slot no more."""
        node = self._node(slot.node, slot.uid)
        if node is None and slot.begun and slot.node in self._canaries:
            self._note_failure(slot.node, "it was deleted before its new toolkit had passed")
        if node is None or not self._is_ours(node):
            return None
        if slot.failed and toolkit_records.has_failed(self._rollout):
            return slot
        if slot.failed:  # It was retried.
            slot = self._entered(slot, Stage.PREFLIGHT).but(attempt=1, started_at=objects.timestamp(self._now))

        pod = node.pod_of(self._toolkit)
        if pod and not self._toolkit.is_met_by(pod):
            if slot.begun and slot.attempt >= MAX_ATTEMPTS:
                return self._failed(slot, messages.see("its new pods keep getting the earlier toolkit", describe(pod)))
            return self._entered(slot, Stage.PREFLIGHT).but(attempt=slot.attempt + 1) if slot.begun else slot
        if trouble := self._trouble(node, slot.gpus):
            slot = slot if slot.stage == Stage.LOAD else self._entered(slot, Stage.LOAD)
            is_overdue = self._now >= (objects.seconds(slot.since) or 0) + _load_seconds(self._fleet)
            return self._failed(slot, trouble) if is_overdue else slot.but(message=trouble)
        return self._tested(slot, node)

    def _tested(self, slot: Slot, node: NodeView) -> Slot | None:
        """Jobs are not moved for the test, and one that is in its way is no fault of the toolkit.

        A node that has no room for the test goes without. It then proves nothing, so another canary is tried.
        """
        test, pod = self._policy.spec.verify, verifying.pod_for(self._rollout, slot, node)
        if test is None or (pod and pod.phase == "Succeeded"):
            self._passed(node)
            return None
        if not (pod and pod.bound) and not verifying.has_room(test, node):
            return None
        slot = slot if slot.stage == Stage.VERIFY else self._entered(slot, Stage.VERIFY)
        if pod is None:
            return slot.but(message=self._refusals.get(slot.node, "the verify pod is starting"))
        if pod.phase == "Failed":
            return self._failed(slot, messages.see("the verify pod failed", logs(pod)))
        if verifying.is_unschedulable(pod, self._now) and slot.node not in self._canaries:
            return None
        waiting = steps.task_awaited("the verify pod", pod).reason
        began = max(pod.created, pod.admitted or self._now)
        if self._now >= began + _verify_seconds(self._fleet, self._rollout):
            return self._failed(slot, "Verify timed out: " + waiting)
        return slot.but(message=waiting)

    def _passed(self, node: NodeView) -> None:
        if node.name in self._canaries:
            finished = {"finished_at": objects.timestamp(self._now), "driver": self._run_on(node)}
            self._canaries[node.name] = self._canaries[node.name].but(**finished)

    def _watched(self, each: CanaryNode) -> CanaryNode | None:
        """None if it can prove nothing, so that another has to be tried."""
        node = self._node(each.node, each.uid)
        pod = node.pod_of(self._toolkit) if node else None
        if node is None or not self._is_ours(node) or not each.finished_at:
            return None
        if node.ready and (pod is None or not each.driver.startswith(f"{node.boot_id} {pod.uid} ")):
            return None  # A reboot, or someone else, restarted the toolkit.
        restarted = "its toolkit restarted" if self._run_on(node) != each.driver else None
        relapse = self._trouble(node, gpus=0) or restarted
        rules = choice.canary_rules(self._fleet, self._rollout)
        end = canary.soak_ends(rules, each) or self._now
        if relapse is None:
            if self._now < end or len(self._jobs) < rules.jobs or toolkit_records.has_failed(self._rollout):
                return each
            # The other operands may be replaced during the soak, so only at its end do they all have to work.
            relapse = health.trouble(node, node.vendors)
            if relapse is None:
                return each.but(soaked=True)
            if self._now < end + _verify_seconds(self._fleet, self._rollout):
                return each
        self._note_failure(each.node, "it did not stay healthy: " + relapse)
        return None

    def _trouble(self, node: NodeView, gpus: int) -> str | None:
        pod = node.pod_of(self._toolkit)
        if not node.ready:
            return "the node is not ready"
        if pod is None:
            return f"{self._toolkit.name} has no pod there"
        if not pod.ready:
            state = f" ({pod.trouble})" if pod.trouble else ""
            return messages.see(f"pod {pod.key} is not ready{state}", describe(pod))
        return f"it offers {node.gpus_offered} of its {gpus} GPUs" if node.gpus_offered < gpus else None

    def _run_on(self, node: NodeView) -> str:
        pod = node.pod_of(self._toolkit)
        return f"{node.boot_id} {pod.uid} {pod.restarts}" if pod else ""

    def _node(self, name: str, uid: str) -> NodeView | None:
        node = self._fleet.snapshot.node(name)
        return node if node and node.uid == uid else None

    def _is_ours(self, node: NodeView) -> bool:
        """A visit checks the node itself, and stops the toolkit meanwhile."""
        is_governed = (policy := self._fleet.policy_of(node)) is not None and policy.name == self._policy.name
        return is_governed and not node.skipped and not node.in_flight and self._toolkit in node.wanted

    def _entered(self, slot: Slot, stage: Stage) -> Slot:
        return slot.but(stage=stage, since=objects.timestamp(self._now), message="")

    def _failed(self, slot: Slot, reason: str) -> Slot:
        self._note_failure(slot.node, reason)
        return self._entered(slot, Stage.FAILED).but(message=reason)

    def _note_failure(self, node: str, reason: str) -> None:
        toolkit, spec = self._toolkit, self._rollout.spec
        proven, containers = (
            toolkit.newest_with(spec.previous_target),
            toolkit_records.containers_digest(toolkit.template),
        )
        is_as_proven = (
            proven is not None and toolkit_records.containers_digest(toolkit.template_at(proven)) == containers
        )
        who = f"canary {node}" if node in self._canaries and self._policy.spec.canary else node
        self._failure = self._failure or Failure(
            node=node,
            reason=f"{who} failed: " + reason,
            retries=spec.retries,
            containers="" if is_as_proven else containers,
        )


def _behind_and_updated(
    fleet: Fleet, rollout: Rollout, toolkit: OperandDaemonSet
) -> tuple[list[NodeView], list[NodeView]]:
    """Of the nodes with no slot. Whichever toolkit a visit brings back, its node is behind until it is in service."""
    taken = {slot.node for slot in rollout.status.in_flight}
    behind, updated = [], []
    for node in fleet.governed[rollout.spec.policy]:
        if node.name in taken or node.skipped:
            continue
        is_visited = node.in_flight and any(each.name == toolkit.operand.vendor for each in node.vendors)
        if is_visited or toolkit_records.is_behind(node, toolkit):
            behind.append(node)
        elif toolkit_records.is_updated(node, toolkit):
            updated.append(node)
    return behind, updated


def _counted(rollout: Rollout, behind: list[NodeView], updated: list[NodeView]) -> Rollout:
    """Some of these nodes may just have been given a slot."""
    slots, failure = rollout.status.in_flight, rollout.spec.failure
    taken = {slot.node for slot in slots}
    done, to_come = (sum(node.name not in taken for node in nodes) for nodes in (updated, behind))
    total = done + len(slots) + to_come
    return rollout.with_status(
        total=total,
        updated=done,
        failed=sum(slot.failed for slot in slots),
        progress=f"{done}/{total}",
        halt=failure.reason if failure and toolkit_records.has_failed(rollout) else "",
        retries=rollout.spec.retries,
    )


def _untouched(fleet: Fleet, rollout: Rollout, toolkit: OperandDaemonSet) -> list[NodeView]:
    """The nodes that have a slot and still their earlier pod, so that they can be given back as they are."""
    nodes = (fleet.snapshot.node(slot.node) for slot in rollout.status.in_flight if not slot.begun)
    return [node for node in nodes if node and not toolkit_records.is_updated(node, toolkit)]


def _without(rollout: Rollout, nodes: set[str]) -> Rollout:
    return rollout.with_status(
        in_flight=tuple(slot for slot in rollout.status.in_flight if slot.node not in nodes),
        canaries=tuple(each for each in rollout.status.canaries if each.node not in nodes),
    )


def _with_slots(rollout: Rollout, chosen: choice.Choice, now: float) -> Rollout:
    status, timestamp = rollout.status, objects.timestamp(now)
    slots = [
        Slot(node=node.name, uid=node.uid, gpus=node.gpus_offered, started_at=timestamp, since=timestamp)
        for node in chosen.start
    ]
    return rollout.with_status(
        in_flight=(*status.in_flight, *slots),
        canaries=(*status.canaries, *map(canary.chosen, chosen.start if chosen.are_canaries else ())),
        started_at=status.started_at or (timestamp if slots else ""),
    )


def _outcome(
    fleet: Fleet, rollout: Rollout, chosen: choice.Choice, refusals: Mapping[str, str], now: float, *, has_work: bool
) -> StopReason:
    slots = rollout.status.in_flight
    for slot in (each for each in slots if each.stage == Stage.VERIFY):
        node = fleet.snapshot.node(slot.node)
        pod = verifying.pod_for(rollout, slot, node) if node else None
        if verifying.is_unschedulable(pod, now) if pod else slot.node in refusals:
            return StopReason(Phase.BLOCKED, f"{slot.node}: " + slot.message)
    stop = stops.noted(fleet.snapshot).get(rollout.spec.vendor)
    if stop and slots and not any(slot.begun for slot in slots):
        return StopReason(Phase.BLOCKED, stop.message)
    if slots:
        return StopReason(Phase.PROGRESSING, words.some([f"{slot.node}: {slot.stage}" for slot in slots], 3))
    if waiting := choice.soaking(fleet, rollout, now) or chosen.stop_reason:
        return waiting
    if has_work:
        return StopReason(Phase.WAITING, messages.run("its next node has yet to be chosen", "gpuguard plan"))
    if not toolkit_records.is_return(rollout) and (driver := toolkit_records.driver_rollout(fleet, rollout)):
        cause = f"it came with the driver of {driver.name}, which is not done"
        return StopReason(Phase.WAITING, messages.run(cause, f"kubectl get gpurollout {driver.name}"))
    if not rollout.status.updated and (later := _later_pool(fleet, rollout)):
        return stop_reasons.no_node_to_try(later)
    return StopReason(Phase.COMPLETE, f"{words.counted(rollout.status.updated, 'node')} updated")


def _later_pool(fleet: Fleet, rollout: Rollout) -> str | None:
    """A policy whose toolkit waits for this rollout to end."""
    unstarted = (each for each in toolkit_records.active(fleet) if not each.status.started_at)
    waiting = (each.spec.policy for each in unstarted if not toolkit_records.is_return(each))
    return next((name for name in waiting if rollout.spec.policy in fleet.earlier_pools(name)), None)


def _load_seconds(fleet: Fleet) -> float:
    return durations.seconds(fleet.snapshot.settings.refresh.timeout)


def _verify_seconds(fleet: Fleet, rollout: Rollout) -> float:
    return durations.seconds(fleet.spec_of(rollout).failures.timeouts.verify)
