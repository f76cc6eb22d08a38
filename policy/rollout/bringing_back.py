"""The stages that bring a node back: from Load to Release."""

from basics import messages
from policy import durations
from policy.names import Task
from policy.rollout import drain, health, steps
from policy.rollout.journal import Edit
from policy.rollout.record import Stage
from policy.rollout.steps import Delete, Run, Step, Wait, Write
from policy.rollout.visit import Visit, isolated, logs, workers
from vendors import nfd
from vendors.base import Role

MAX_DRIVER_RESTARTS = 5


def load(visit: Visit) -> Step:
    if step := visit.end_tasks([Task.REBOOT, Task.CLEAR_FILES], finished=False) or visit.fence_lifted():
        return step
    node = visit.node
    for module in visit.modules:
        if module.label in visit.journal.labels:
            return Write(visit.edit.settle_label(module.label, module.target).patch())
        if not module.is_loaded and (visit.rebooted or not module.is_outdated):
            if node.cordoned and not visit.journal.cordoned:
                return Wait(health.cordoned_out(node))
            return Wait(messages.see(f"waiting for driver {module.requested} to load", workers(module)))
    for pod in health.driver_pods(node):
        if not pod.ready and pod.restarts - visit.journal.drivers.get(pod.uid, 0) >= MAX_DRIVER_RESTARTS:
            return visit.fail(messages.see(f"driver pod {pod.key} keeps crashing", f"{logs(pod)} --all-containers"))
    return _driver_awaited(visit) or visit.enter(Stage.START_OPERANDS, "The driver is ready")


def _driver_awaited(visit: Visit) -> Step | None:
    node, drivers = visit.node, health.driver_pods(visit.node)
    if visit.rebooted and node.labels.get(nfd.KERNEL, node.kernel) != node.kernel and visit.journal.drivers:
        return Wait(f"waiting for Node Feature Discovery to label kernel {node.kernel}")
    if visit.journal.drivers and not any(daemon.operand.role == Role.DRIVER for daemon in node.wanted):
        return Wait(
            messages.see(f"waiting for a driver DaemonSet for kernel {node.kernel}", "kubectl get daemonsets -A")
        )
    if node.driver_trouble and (visit.journal.drivers or drivers):
        return Wait(node.driver_trouble + (messages.see("", f"{logs(drivers[0])} --all-containers") if drivers else ""))
    # Until the kubelet reports again, a pod that outlived the reboot still looks ready.
    outlived = visit.journal.drivers if visit.journal.was_ready and node.boot_id != visit.journal.boot_id else {}
    unreported = [pod for pod in drivers if outlived.get(pod.uid) == pod.restarts]
    if unreported or any(pod.terminating for pod in drivers):
        return Wait(f"waiting for {drain.listed(unreported or drivers)} to restart")
    return None


def start_operands(visit: Visit) -> Step:
    if visit.node.manager_running and visit.journal.labels:
        return Wait("waiting for the driver manager to finish")
    edit = _run_noted(visit).restore_labels().untaint(*visit.journal.taints)
    return visit.enter(Stage.VERIFY, "The operands are starting; checking the GPUs", edit)


def verify(visit: Visit) -> Step:
    if visit.orders.slot and (step := _validated_afresh(visit)):
        return step
    if trouble := health.trouble(visit.node, visit.journal.involved, visit.journal.fault) or visit.node.activity:
        return Wait(trouble)
    if visit.orders.policy.verify and not visit.journal.reason:
        task = visit.task(Task.VERIFY)
        kept_out = isolated(visit.edit, tainted=True)  # Keep jobs off until the test has passed.
        if task is None:
            return Run(Task.VERIFY) if kept_out == visit.edit else Write(kept_out.patch())
        if task.phase == "Failed":
            return visit.fail(messages.see("the verify pod failed", logs(task)))
        if not task.finished:
            return Wait(messages.see(f"the verify pod is {task.trouble or task.phase}", logs(task)))
    return visit.enter(Stage.RELEASE)


def _validated_afresh(visit: Visit) -> Step | None:
    run = visit.journal.driver_run
    if run and run != health.driver_run(visit.node):
        return Write(_run_noted(visit).patch())
    early = health.early_validators(visit.node, visit.journal.early_validators)
    return Delete(tuple(early), "it validated an earlier driver") if early else None


def _run_noted(visit: Visit) -> Edit:
    present = tuple(pod.uid for pod in health.validators(visit.node))
    return visit.edit.note(driver_run=health.driver_run(visit.node), early_validators=present)


def release(visit: Visit) -> Step:
    if step := visit.end_tasks(steps.VISIT_TASKS):
        return step
    # The journal goes only once the record has the outcome, so that a crash cannot lose it.
    if visit.orders.slot and visit.orders.slot.stage != Stage.RELEASE:
        return Wait("recording the outcome")
    took = durations.describe(visit.now - visit.journal.started)
    note = f"Given back: {visit.journal.reason}" if visit.journal.reason else f"Back in service after {took}"
    return Write(visit.edit.final_patch(), Stage.RELEASE, note)


def stay_failed(visit: Visit) -> Step:
    return visit.end_tasks(steps.VISIT_TASKS, finished=False) or Wait(visit.journal.reason)
