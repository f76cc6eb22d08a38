"""The next step for a node in flight: a pure function of the node, its journal, its instructions and the time."""

from collections.abc import Callable
from dataclasses import replace

from gpuguard.api import names
from gpuguard.api.record import Rollout, Slot, Stage
from gpuguard.api.stage_table import STAGES
from gpuguard.basics import messages, objects
from gpuguard.cluster import kueue
from gpuguard.cluster.nodes import NodeView
from gpuguard.rollout import drivers
from gpuguard.rollout.drain import drain
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.node import bringing_back, taking_out
from gpuguard.rollout.node.visit import NOT_READY, Visit, isolated
from gpuguard.rollout.scheduler import domains, obstacles, waiting
from gpuguard.rollout.scheduler.budget import Budget
from gpuguard.rollout.state import health, steps
from gpuguard.rollout.state.journal import VERSION, Edit, Journal, read
from gpuguard.rollout.state.steps import Delete, Evict, Instructions, Step, Wait, Write
from gpuguard.vendors.base import Vendor

_STEPS: dict[Stage, Callable[[Visit], Step]] = {
    Stage.ISOLATE: taking_out.isolate,
    Stage.BEFORE_DRAIN: taking_out.before_drain,
    Stage.EVICT: taking_out.evict,
    Stage.STOP_OPERANDS: taking_out.stop_operands,
    Stage.AFTER_DRAIN: taking_out.after_drain,
    Stage.UNLOAD: taking_out.unload,
    Stage.REBOOT: taking_out.reboot,
    Stage.LOAD: bringing_back.load,
    Stage.START_OPERANDS: bringing_back.start_operands,
    Stage.VERIFY: bringing_back.verify,
    Stage.RELEASE: bringing_back.release,
    Stage.FAILED: bringing_back.stay_failed,
}


def decide(fleet: Fleet, node: NodeView, instructions: Instructions, now: float) -> Step | None:
    """None once the node has no journal and is to get none."""
    found, rollout, slot = read(node), instructions.rollout, instructions.slot
    if found and rollout and STAGES[found.stage].operands_run:
        instructions = replace(
            instructions, awaited_nodes=domains.awaited_by(fleet, rollout.spec.policy, node, found.stage)
        )
    if found:
        return next_step(node, found, instructions, now)
    if rollout is None or slot is None or slot.begun:
        return None
    if instructions.stop_reason or instructions.window_closed:
        return None
    if waiting.awaited(fleet, rollout, node, now):  # The scheduler got there first.
        return None
    if obstacles.first(fleet, rollout, node) or fleet.drain_of(rollout, node).blockers(now):
        return None
    if fleet.derived(Budget).is_overdrawn(node):
        return None
    return begin(node, None, rollout, slot, fleet.vendors(rollout, node, slot.reboot), now)


def next_step(node: NodeView, journal: Journal, instructions: Instructions, now: float) -> Step:
    visit, stage = Visit(node, journal, instructions, now), journal.stage
    rollout, slot = instructions.rollout, instructions.slot
    is_mid_task = visit.may_be_rebooting or visit.hook is not None
    if rollout and slot and slot.attempt > journal.attempt and not is_mid_task:
        return visit.end_tasks(steps.VISIT_TASKS) or begin(node, journal, rollout, slot, journal.involved, now)
    if journal.still_open and stage == Stage.ISOLATE:
        return taking_out.close_after_warning(visit)
    kept_out = isolated(visit.edit, tainted=not visit.traits.operands_run).claim_cordon()
    if kept_out != visit.edit and stage != Stage.RELEASE:  # NVIDIA's driver manager uncordons at each start.
        return Write(kept_out.patch())
    if instructions.stop_reason and now < instructions.undecided_until and visit.traits.takes_out:
        return Wait(
            instructions.stop_reason, instructions.undecided_until
        )  # Giving the node back would have it drained twice.
    return _rescoped(visit) or _within_timeout(visit, _STEPS[stage](visit))


def begin(
    node: NodeView, earlier: Journal | None, rollout: Rollout, slot: Slot, vendors: list[Vendor], now: float
) -> Write:
    """Isolate a node for a new attempt. What an earlier attempt overwrote stays on record."""
    kept = {"cordoned", "taints", "labels", "annotations", "stopped", "fault", "hooks_done", "muted", "claimed_cordon"}
    faults = (vendor.fault(node.obj) for vendor in vendors)
    journal = Journal(
        version=VERSION,
        node_uid=node.uid,
        stage=Stage.ISOLATE,
        started=round(now, 3),
        since=round(now, 3),
        newest_pod=max((pod.created for pod in node.pods), default=0),
        attempt=slot.attempt,
        target=rollout.spec.to_version,
        revisions=_revisions(node, rollout),
        boot_id=node.boot_id,
        vendors=tuple(dict.fromkeys([*(vendor.name for vendor in vendors), *(earlier.vendors if earlier else ())])),
        drivers={pod.uid: pod.restarts for pod in health.driver_pods(node)},
        driver_crashes={pod.uid: pod.most_restarts for pod in health.driver_pods(node)},
        was_ready=any(pod.ready for pod in health.driver_pods(node)),
        **(earlier.model_dump(include=kept) if earlier else {"fault": next(filter(None, faults), "")}),
    )
    is_open = not (earlier or node.cordoned or node.closed_by_fence)
    if is_open and kueue.assigns_nodes(node.resources):
        edit = Edit.begin(node, journal).note(still_open=True).shield()
    else:
        edit = isolated(Edit.begin(node, journal), tainted=True).shield().claim_cordon()
    edit = edit.take_over_fence().untaint(names.STEERING_TAINT["key"])
    if edit.cordoned and not node.cordoned and not earlier:
        edit = edit.note(cordoned=True)
    purpose = f"driver {rollout.spec.to_version}" if rollout.spec.type == "Driver" else "a reboot"
    note = f"Isolated for {purpose} by GPURollout {rollout.name}, attempt {slot.attempt}. Follow it: gpuguard status"
    return Write(edit.patch(), Stage.ISOLATE, note)


def _rescoped(visit: Visit) -> Write | None:
    """Note the work of a rollout that has joined the visit, and strike out that of one that has come to stand still."""
    node, journal, rollouts = visit.node, visit.journal, visit.instructions.rollouts
    is_older_than_pins = journal.revisions is None and len(rollouts) == 1
    if visit.instructions.stop_reason or is_older_than_pins or not visit.traits.takes_out:
        return None
    noted = journal.revisions or {}
    revisions = {uid: noted.get(uid, new) for each in rollouts for uid, new in _revisions(node, each).items()}
    wanted = [each.name for each in node.vendors] if visit.wants_reboot else [each.spec.vendor for each in rollouts]
    vendors = tuple(dict.fromkeys([*journal.vendors, *filter(None, wanted)]))
    if (revisions, vendors) == (noted, journal.vendors):
        return None
    target = next((each.spec.to_version for each in rollouts if each.spec.to_version), "")
    edit = isolated(visit.edit.note(revisions=revisions, vendors=vendors, target=target), tainted=True)
    return Write((edit.note(cordoned=True) if edit.cordoned and not node.cordoned else edit).patch())


def _revisions(node: NodeView, rollout: Rollout) -> dict[str, str]:
    found = (driver.revisions(rollout.spec.targets) for driver in drivers.on_node(node))
    return {uid: revision for each in found for uid, revision in each.items() if revision}


def _within_timeout(visit: Visit, step: Step) -> Step:
    if visit.deadline is None or isinstance(step, Write) or (isinstance(step, Wait) and step.for_other_nodes):
        return step
    cause = _unfinished(step)
    if not visit.node.ready and visit.journal.stage != Stage.REBOOT:  # What the stage awaits is only a symptom.
        limit = (
            f", and its stage times out at {objects.timestamp(visit.deadline)}" if visit.now < visit.deadline else ""
        )
        cause = messages.see(NOT_READY + limit, f"kubectl describe node {visit.node.name}")
    if visit.now < visit.deadline:
        return Wait(cause, min(step.until or visit.deadline, visit.deadline)) if isinstance(step, Wait) else step
    reason = f"{visit.journal.stage} timed out: " + cause
    if isinstance(step, Wait):
        reason = messages.typed(messages.kind_of(step.reason), reason)
    is_up_to_workloads = isinstance(step, Evict) or (isinstance(step, Wait) and step.for_workloads)
    if is_up_to_workloads and visit.node.ready:
        return visit.give_back(reason, passed_over=True)
    return visit.give_up(reason)


def _unfinished(step: Step) -> str:
    if isinstance(step, Delete):
        return f"{drain.listed(step.pods)} had still to be deleted"
    return step.reason if isinstance(step, Wait) else "the API server refuses the next step"
