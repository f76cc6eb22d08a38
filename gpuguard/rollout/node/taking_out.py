"""The stages that take a node out: from Isolate to Reboot."""

from gpuguard.api import durations
from gpuguard.api.names import Task
from gpuguard.api.record import Stage
from gpuguard.basics import messages
from gpuguard.cluster import kueue
from gpuguard.cluster.daemons import OperandDaemonSet
from gpuguard.cluster.eviction_order import Turn
from gpuguard.cluster.pods import Pod, logs
from gpuguard.rollout.drain import drain
from gpuguard.rollout.node import hooks, inhibitors
from gpuguard.rollout.node.visit import Visit, isolated
from gpuguard.rollout.state import cordoned, steps
from gpuguard.rollout.state.steps import Delete, Evict, Run, Step, Wait, Write
from gpuguard.vendors.base import Role

MAX_LATECOMERS = 100  # Their UIDs have to fit in the journal.
KUBELET_SECONDS = 60  # For the kubelet to kill a pod whose grace period is over, and to say so.

_UNREACHABLE = {"key": "node.kubernetes.io/unreachable", "effect": "NoSchedule"}
_STOPPING_OPERANDS = "No workload is left; stopping the operands"
_OPERANDS_GONE = "The operands are gone"


def close_after_warning(visit: Visit) -> Step:
    """From the visit's first mark on, the webhook lets no assignment through. One may have been on its way."""
    if step := _left_to_kueue(visit):
        return step
    node, edit = visit.node, isolated(visit.edit, tainted=True).claim_cordon()
    newest_pod = max((pod.created for pod in node.pods), default=0)
    edit = edit.note(still_open=False, cordoned=edit.cordoned and not node.cordoned, newest_pod=newest_pod)
    return visit.enter(Stage.ISOLATE, edit=edit)


def isolate(visit: Visit) -> Step:
    if leftovers := visit.end_tasks([*steps.HOOKS, Task.REBOOT]):
        return leftovers
    if step := _left_to_kueue(visit):
        return step
    if hook := hooks.due(visit, Task.BEFORE_DRAIN):
        return hooks.enter(visit, Stage.BEFORE_DRAIN, hook)
    return visit.enter(Stage.EVICT, _making_room(visit))


def _left_to_kueue(visit: Visit) -> Step | None:
    """Watch for a late assignment: before the node is closed and, in case the webhook is down, again after that."""
    if any(each.workload.assignment for each in visit.drain.treatments):
        return visit.give_back(_came_first(visit))
    settled_at = visit.journal.since + kueue.SETTLE_SECONDS
    if visit.now < settled_at and kueue.assigns_nodes(visit.node.resources):
        return Wait("making sure that Kueue has not just assigned it", settled_at)
    return None


def before_drain(visit: Visit) -> Step:
    step = hooks.follow(visit, Task.BEFORE_DRAIN, Stage.EVICT, _making_room(visit))
    return step or hooks.start(visit, Task.BEFORE_DRAIN)


def _making_room(visit: Visit) -> str:
    leaving = visit.drain.leaving
    return f"Making room: {drain.listed(leaving)}" if leaving else "No pod has to leave"


def evict(visit: Visit) -> Step:
    node_drain, journal, now = visit.drain, visit.journal, visit.now
    stopping = [pod for pod in node_drain.leaving if pod.terminating]
    grace_ends = _end_of_grace(visit, stopping)
    if visit.instructions.stop_reason:
        if now < grace_ends:  # The rollout may go on by then, and these pods are lost either way.
            return Wait(f"waiting for {drain.listed(stopping)} to stop", grace_ends)
        return visit.give_back(visit.instructions.stop_reason)
    if step := _step_to_spare_jobs(visit):
        return step
    if not node_drain.leaving:
        hook = hooks.due(visit, Task.AFTER_DRAIN)
        if hook and hooks.needs_operands(hook):
            return hooks.enter(visit, Stage.AFTER_DRAIN, hook)
        return visit.enter(Stage.STOP_OPERANDS, _STOPPING_OPERANDS)
    if visit.instructions.window_closed and not _has_evicted_a_job(visit):
        return visit.give_back("the maintenance window closed")
    if blockers := node_drain.blockers(now):
        return _left_undrained(visit, blockers[0], passed_over=False)
    if not visit.node.cordoned and cordoned.hides_jobs(visit.node) and visit.node.tolerates_cordon:
        return Write(visit.edit.cordon().note(cordoned=True).patch())
    if journal.evicting_since is None:
        begun = visit.edit.note(evicting_since=now, job_pods=len(_running_job_pods(visit)))
        return _await_hidden_jobs(visit) or Write(begun.patch())
    timeout = durations.seconds(node_drain.rules.timeout)
    asked_until = max(journal.evicting_since, visit.instructions.awake_since) + timeout
    deadline = max(asked_until, grace_ends + min(timeout, KUBELET_SECONDS))
    if now >= deadline:
        allowed = (
            node_drain.rules.timeout if deadline == asked_until else durations.describe(now - journal.evicting_since)
        )
        return _left_undrained(visit, f"{drain.listed(node_drain.leaving)} did not leave within {allowed}")
    return _step_to_evict(visit, deadline)


def _end_of_grace(visit: Visit, stopping: list[Pod]) -> float:
    """A team chooses its pods' grace period, and the node holds a place in the budget meanwhile. So it has a cap."""
    since = visit.journal.evicting_since
    if since is None or not stopping:
        return 0
    return min(max(pod.stop_by for pod in stopping), since + durations.seconds(visit.drain.rules.wait_timeout))


def _step_to_spare_jobs(visit: Visit) -> Step | None:
    """A node waits for jobs behind a fence, and never in a visit, where it would hold a place in the budget."""
    awaited, rules = visit.drain.awaited(visit.now), visit.drain.rules
    if not awaited:
        return None
    if any(visit.now < each.gives_up_at for each in awaited):
        return _left_undrained(visit, _came_first(visit), passed_over=False)
    reason = f"{drain.named(awaited)} did not finish within {rules.wait_timeout}"
    return visit.fail(reason) if rules.on_timeout == "Fail" else _left_undrained(visit, reason)


def _await_hidden_jobs(visit: Visit) -> Step | None:
    """A pod that runs jobs of its own is let go by its disruption budget once they have finished."""
    node_drain = visit.drain
    earlier = (pod for pod in node_drain.evictable(visit.now) if not node_drain.came_late(pod))
    hosts = tuple(pod for pod in earlier if node_drain.turn(pod) == Turn.AFTER_ITS_JOBS)
    deadline = visit.journal.since + durations.seconds(node_drain.rules.wait_timeout)
    return Evict(hosts, deadline) if hosts and visit.now < deadline else None


def _running_job_pods(visit: Visit) -> list[Pod]:
    jobs = (each for each in visit.drain.treatments if not each.is_move)
    return [pod for each in jobs for pod in each.evicts if not visit.drain.came_late(pod)]


def _has_evicted_a_job(visit: Visit) -> bool:
    return len(_running_job_pods(visit)) < visit.journal.job_pods


def _left_undrained(visit: Visit, reason: str, *, passed_over: bool = True) -> Step:
    """Give the node back. If that has cost a job, it is not tried again while busy, and counts towards a halt."""
    if not _has_evicted_a_job(visit):
        return visit.give_back(reason, passed_over=passed_over)
    node_drain = visit.drain
    staying = [pod for each in node_drain.awaited(visit.now) for pod in each.workload.pods] or node_drain.leaving
    return visit.give_back(reason, passed_over=True, kept_by=staying[0].namespace if staying else "")


def stop_operands(visit: Visit) -> Step:
    if reason := visit.reason_to_stop:
        return visit.give_back(reason)
    step = (
        _step_to_empty_it(visit)
        or visit.driver_step(lambda driver: driver.once_drained(visit))
        or _step_to_stop_operands(visit)
    )
    if step:
        return step
    hook = hooks.due(visit, Task.AFTER_DRAIN)
    return hooks.enter(visit, Stage.AFTER_DRAIN, hook) if hook else visit.enter(Stage.UNLOAD, _OPERANDS_GONE)


def after_drain(visit: Visit) -> Step:
    """It follows StopOperands, unless the hook needs the operands for its GPU."""
    operands_left = any(_next_to_stop(visit)) or not visit.journal.stopped
    onward, note = (Stage.STOP_OPERANDS, _STOPPING_OPERANDS) if operands_left else (Stage.UNLOAD, _OPERANDS_GONE)
    if step := hooks.follow(visit, Task.AFTER_DRAIN, onward, note):
        return step
    step = hooks.start(visit, Task.AFTER_DRAIN)
    return (_step_to_empty_it(visit) or step) if isinstance(step, Run) else step


def unload(visit: Visit) -> Step:
    if step := visit.driver_step(lambda driver: driver.unload(visit)):
        if reason := visit.reason_to_stop:
            return visit.give_back(reason)
        return _step_to_empty_it(visit) or _step_to_stop_operands(visit) or step
    if step := visit.driver_step(lambda driver: driver.await_unloaded(visit)):
        return step
    if visit.will_reboot:
        return visit.enter(Stage.REBOOT, "Rebooting once no pod is starting")
    onward = visit.enter(Stage.LOAD, "Waiting for the driver")
    return visit.step_to_let_operands_in() or visit.driver_step(lambda driver: driver.tidy_up(visit, onward)) or onward


def reboot(visit: Visit) -> Step:
    task = visit.task(Task.REBOOT)
    if not visit.rebooted and task is None:
        return _step_to_begin_reboot(visit)
    if step := _step_to_withdraw_task(visit, task):
        return step
    if task and task.lock_holders and not visit.rebooted and (step := inhibitors.held_off(visit, task)):
        return step
    # A kubelet that shuts down gracefully says that the node is not ready minutes before it stops.
    went_down = visit.rebooted or (not visit.node.ready and visit.node.has_taint(_UNREACHABLE))
    step = visit.driver_step(lambda driver: driver.during_reboot(visit))
    if step and went_down and not visit.instructions.stop_reason:
        return _step_to_empty_it(visit) or step
    if not visit.node.ready:
        return Wait("waiting for the node to come back" if went_down else "it is not ready; waiting for it to go down")
    if visit.rebooted:
        return visit.enter(Stage.LOAD, f"Back on kernel {visit.node.kernel}; waiting for the driver")
    if task and (task.trouble or task.phase == "Failed"):
        return Wait(messages.see(f"the reboot task is {task.trouble or task.phase}", logs(task)))
    # The task waits for these too.
    starting = [pod for pod in visit.node.workloads if pod.starting and task and not task.finished]
    if starting:
        return _wait_for(visit, starting, "to finish starting")
    if lock := visit.journal.inhibitor:
        return Wait(f"waiting for the node to go down; at the last try, an inhibitor lock blocked that: {lock.holders}")
    return Wait("waiting for the node to go down")


def _step_to_begin_reboot(visit: Visit) -> Step:
    if reason := visit.reason_to_stop:
        return visit.give_back(reason)
    if not visit.will_reboot:
        return visit.enter(Stage.UNLOAD, "The reboot is put off until the next maintenance window")
    return (
        _step_to_empty_it(visit)
        or _step_to_stop_operands(visit)
        or _step_to_cordon(visit)
        or _wait_for_quiet(visit)
        or Run(Task.REBOOT)
    )


def _step_to_cordon(visit: Visit) -> Step | None:
    """Only now can it do the driver no harm. Load lifts it again."""
    edit = visit.edit.cordon().note(cordoned=True, stopped=True)
    return Write(edit.patch(), destructive=True) if visit.drain.awaiting_cordon else None


def _step_to_withdraw_task(visit: Visit, task: Pod | None) -> Step | None:
    """A task that has yet to reboot has to go before the node is emptied again, or given back."""
    if task is None or visit.rebooted or not visit.node.ready:
        return None
    may_have_asked = task.finished and not task.lock_holders
    if may_have_asked:
        return None
    has_gpu_user = any(pod in visit.drain.gpu_users for pod in visit.drain.leaving)
    is_called_off = visit.reason_to_stop or not visit.will_reboot
    return visit.end_tasks([Task.REBOOT]) if has_gpu_user or is_called_off or task.terminating else None


def _wait_for_quiet(visit: Visit) -> Step | None:
    if not visit.node.ready:
        return Wait("waiting for the node to be ready")
    starting = [pod for pod in visit.node.pods if pod.starting and not pod.terminating]
    return _wait_for(visit, starting, "to finish starting") if starting else None


def _wait_for(visit: Visit, pods: list[Pod], what: str) -> Wait:
    for_workloads = all(pod in visit.node.workloads for pod in pods)
    return Wait(f"waiting for {drain.listed(pods)} {what}", for_workloads=for_workloads)


def _step_to_empty_it(visit: Visit) -> Step | None:
    """The step towards no workload being left. Each destructive step asks again: one may have slipped in."""
    node_drain = visit.drain
    if not node_drain.leaving:
        return None
    if visit.node.ready and _has_jobs_to_spare(visit):
        return _left_undrained(visit, _came_first(visit), passed_over=False)
    if visit.node.ready and (reason := _why_they_stay(visit)):
        return _left_undrained(visit, reason)
    return _step_to_evict(visit)


def _has_jobs_to_spare(visit: Visit) -> bool:
    """Once the drain is over, a pod that need not leave is no reason to turn back."""
    return any(each.evicts for each in visit.drain.awaited(visit.now))


def _step_to_evict(visit: Visit, deadline: float | None = None) -> Step:
    node_drain = visit.drain
    due, blockers = node_drain.due(visit.now), node_drain.blockers(visit.now)
    if due and not blockers:
        return _step_to_note_latecomers(visit) or Evict(tuple(due), deadline or visit.deadline or visit.now)
    reason = next(iter(blockers), f"waiting for {drain.listed(node_drain.leaving)} to stop")
    return Wait(reason, deadline, for_workloads=True)


def _came_first(visit: Visit) -> str:
    return f"it has to wait for {drain.named(visit.drain.awaited(visit.now))} after all"


def _step_to_note_latecomers(visit: Visit) -> Step | None:
    """A scheduler may bind pods as the cordon lands, so one lot of late ones is evicted. More would be a loop."""
    node_drain, noted = visit.drain, visit.journal.latecomers or ()
    late = [pod for pod in node_drain.evictable(visit.now) if node_drain.came_late(pod) and pod.uid not in noted]
    if not late:
        return None
    if not noted and len(late) <= MAX_LATECOMERS:
        return Write(visit.edit.note(latecomers=tuple(pod.uid for pod in late)).patch())
    reason = f"pods keep arriving: {drain.listed(late)}"
    return _left_undrained(visit, reason) if visit.node.ready else Wait(reason)


def _why_they_stay(visit: Visit) -> str | None:
    """Set if the node is not going to be emptied. Failing it for that would let one pod halt the whole rollout."""
    node_drain = visit.drain
    if visit.deadline is not None and visit.now >= visit.deadline:
        return f"{drain.listed(node_drain.leaving)} came late, and did not leave in time"
    return next(iter(node_drain.blockers(visit.now)), None)


def _next_to_stop(visit: Visit) -> tuple[list[tuple[OperandDaemonSet | None, Pod]], list[str]]:
    """The operands that still run, and the switches that are on. DRA plugins go last: claim holders need them."""
    node_drain, node = visit.drain, visit.node
    daemons = (*node.wanted, *(operand.daemon for operand in node.operands))
    plugins = [daemon for daemon in daemons if daemon.operand.role == Role.DRA_PLUGIN]
    switches = [label for label, value in node.labels.items() if value == "true" and node_drain.is_switch(label)]
    other_pods = [(daemon, pod) for daemon, pod in node_drain.operands if daemon not in plugins]
    other_switches = [switch for switch in switches if all(switch != each.operand.switch for each in plugins)]
    return (other_pods, other_switches) if other_pods or other_switches else (node_drain.operands, switches)


def _step_to_stop_operands(visit: Visit) -> Step | None:
    """The step towards no operand being left."""
    node_drain, node = visit.drain, visit.node
    running, switches = _next_to_stop(visit)
    if not running and not switches:
        return None
    if switches and (node.manager_running or node.activity):
        return Wait(node.activity or "waiting for the driver manager to finish")
    edit = visit.edit.set_labels(dict.fromkeys(switches, "false")).mute().note(stopped=True)
    unswitched = [(daemon, pod) for daemon, pod in running if daemon and not node_drain.is_switched(pod)]
    for daemon, _ in unswitched:
        edit = edit.taint(node_drain.operand_taint(daemon))
    if edit != visit.edit:
        return Write(edit.patch(), destructive=True)
    if doomed := tuple(pod for _, pod in unswitched if not pod.terminating):
        return Delete(doomed, "operands stop before the driver does")
    return _wait_for(visit, [pod for _, pod in running], "to stop")
