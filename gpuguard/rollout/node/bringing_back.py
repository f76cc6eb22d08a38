"""The stages that bring a node back: from Load to Release."""

from gpuguard.api import durations
from gpuguard.api.names import Task
from gpuguard.api.record import Stage
from gpuguard.basics import messages, words
from gpuguard.cluster.pods import describe, logs
from gpuguard.rollout import drivers
from gpuguard.rollout.node.visit import Visit, isolated
from gpuguard.rollout.scheduler import domains
from gpuguard.rollout.state import health, steps
from gpuguard.rollout.state.journal import Edit
from gpuguard.rollout.state.steps import Delete, Run, Step, Wait, Write, task_awaited


def load(visit: Visit) -> Step:
    if step := visit.end_tasks([Task.REBOOT, Task.CLEAR_FILES], finished=False) or visit.step_to_let_operands_in():
        return step
    step = _step_to_uncordon_for_its_module(visit) or visit.driver_step(lambda driver: driver.load(visit))
    return step or visit.enter(Stage.START_OPERANDS, "The driver is ready")


def _step_to_uncordon_for_its_module(visit: Visit) -> Step | None:
    """Where a taint isolates the node, a cordon was only for the drain, and keeps the module from loading."""
    is_in_the_way = visit.journal.cordoned and not any(vendor.cordons for vendor in visit.journal.involved)
    return Write(visit.edit.uncordon().patch()) if is_in_the_way else None


def start_operands(visit: Visit) -> Step:
    lets_jobs_in = not all(vendor.cordons for vendor in visit.journal.involved)  # With the taint that it lifts.
    if lets_jobs_in and visit.instructions.awaited_nodes and not visit.journal.given_back:
        return _wait_for_its_domain(visit, "its driver is ready")
    if visit.node.manager_running and visit.journal.labels:
        return Wait("waiting for the driver manager to finish")
    edit = _run_noted(visit).restore_labels().untaint(*visit.journal.taints)
    is_rack = lets_jobs_in and domains.together_keys(visit.instructions.policy) and not visit.journal.given_back
    if is_rack and visit.node.tolerates_cordon and not visit.node.cordoned:  # Unlike the taint, it lets operands in.
        edit = edit.cordon().note(cordoned=True)
    return visit.enter(Stage.VERIFY, "The operands are starting; checking the GPUs", edit)


def verify(visit: Visit) -> Step:
    journal = visit.journal
    if step := _step_to_check_gpus(visit):
        if journal.verified:  # It fell ill while it waited for its domain.
            return visit.enter(Stage.VERIFY, edit=visit.edit.note(verified=False))
        return (_step_to_adjust_taint(visit) or step) if isinstance(step, Wait) else step
    if not visit.instructions.awaited_nodes or journal.given_back:
        return visit.enter(Stage.RELEASE, edit=visit.edit.note(verified=True))
    kept_out = isolated(visit.edit, tainted=True).note(verified=True)
    if kept_out != visit.edit:
        return Write(kept_out.patch())
    return _wait_for_its_domain(visit, "it is verified")


def _wait_for_its_domain(visit: Visit, state: str) -> Wait:
    others = visit.instructions.awaited_nodes
    waiting = f"{state}, and it returns to service together with {words.some(others)}"
    return Wait(messages.see(waiting, f"gpuguard why {others[0]}"), for_other_nodes=True)


def _step_to_adjust_taint(visit: Visit) -> Step | None:
    """A taint keeps operands off as well as jobs, so it is there only while every operand has its pod."""
    node, edit = visit.node, visit.edit
    expected = health.expected_operands(node, visit.journal.involved)
    keeps_jobs_off = domains.together_keys(visit.instructions.policy) or visit.task(Task.VERIFY)
    are_placed = all((pod := node.pod_of(daemon)) and pod.bound for daemon in expected)
    if not (are_placed and all(driver.lets_operands_in() for driver in visit.drivers)):
        edit = edit.untaint(*visit.journal.taints)
    elif keeps_jobs_off and not visit.journal.given_back:
        edit = isolated(edit, tainted=True)
    return Write(edit.patch()) if edit != visit.edit else None


def _step_to_check_gpus(visit: Visit) -> Step | None:
    """The step towards knowing that the GPUs work."""
    if visit.instructions.slot and (step := _step_to_validate_afresh(visit)):
        return step
    if not visit.journal.cordoned and any(driver.is_kept_out_by_a_cordon() for driver in drivers.on_node(visit.node)):
        return Wait(health.cordoned_out(visit.node))
    if trouble := health.trouble(visit.node, visit.journal.involved, visit.journal.fault) or visit.node.activity:
        return Wait(trouble)
    if visit.node.gpus_offered < (expected := _gpus_expected(visit)):
        return Wait(health.fewer_gpus(visit.node, expected))
    if pod := drivers.stray_unloader(visit.node):
        is_between_tries = pod.trouble and not pod.terminating
        if is_between_tries:
            return Delete((pod,), "it would unload a driver that is wanted again")
        return Wait(messages.see(f"waiting for {pod.key} to end", describe(pod)))
    if visit.instructions.policy.verify and not visit.journal.reason:
        task = visit.task(Task.VERIFY)
        kept_out = isolated(visit.edit, tainted=True)  # Keep jobs off until the test has passed.
        if task is None:
            return Run(Task.VERIFY) if kept_out == visit.edit else Write(kept_out.patch())
        if task.phase == "Failed":
            return visit.fail(messages.see("the verify pod failed", logs(task)))
        if not task.finished:
            return task_awaited("the verify pod", task)
    return None


def _gpus_expected(visit: Visit) -> int:
    """As many as the node offered before. A device manager's change is there to divide them anew."""
    slot, rollouts = visit.instructions.slot, visit.instructions.rollouts
    divides_anew = any(each.spec.type == "Driver" and not each.spec.to_version for each in rollouts)
    return 0 if slot is None or divides_anew or visit.journal.given_back else slot.gpus


def _step_to_validate_afresh(visit: Visit) -> Step | None:
    run = visit.journal.driver_run
    if run and run != health.driver_run(visit.node):
        return Write(_run_noted(visit).patch())
    early = health.early_validators(visit.node, visit.journal.early_validators)
    return Delete(tuple(early), "it validated an earlier driver") if early else None


def _run_noted(visit: Visit) -> Edit:
    present = tuple(pod.uid for pod in health.validators(visit.node))
    return visit.edit.note(driver_run=health.driver_run(visit.node), early_validators=present)


def release(visit: Visit) -> Step:
    # The pod of a hook that turned the node down, or of a reboot that a lock outlasted, stays until the next visit.
    is_kept = {
        Task.BEFORE_DRAIN: any(pod.task == Task.BEFORE_DRAIN and pod.phase == "Failed" for pod in visit.node.tasks),
        Task.REBOOT: visit.journal.passed_over and bool(visit.node.lock_holders),
    }
    if step := visit.end_tasks([task for task in steps.VISIT_TASKS if not is_kept.get(task)]):
        return step
    # The journal goes only once the record has the outcome, so that a crash cannot lose it.
    if visit.instructions.slot and visit.instructions.slot.stage != Stage.RELEASE:
        return Wait("recording the outcome")
    took = durations.describe(visit.now - visit.journal.started)
    note = f"Returned to service: {visit.journal.reason}" if visit.journal.reason else f"Back in service after {took}"
    if visit.node.cordoned and (owner := visit.node.cordon_kept_for):
        note = f"Left cordoned for {owner}: " + (visit.journal.reason or f"done after {took}")
    return Write(visit.edit.final_patch(), Stage.RELEASE, note)


def stay_failed(visit: Visit) -> Step:
    step = visit.end_tasks(steps.VISIT_TASKS, finished=False) or _step_to_uncordon_for_its_module(visit)
    return step or Wait(visit.journal.reason)
