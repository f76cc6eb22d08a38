"""The stages that bring a node back: from Load to Release."""

from policy import durations
from policy.names import Task
from policy.rollout import drain, health, steps
from policy.rollout.flight import Flight, isolated, logs, workers
from policy.rollout.journal import Edit
from policy.rollout.record import Stage
from policy.rollout.steps import Delete, Run, Step, Wait, Write
from vendors import messages, nfd
from vendors.base import Role

MAX_DRIVER_RESTARTS = 5


def load(flight: Flight) -> Step:
    if step := flight.end_tasks([Task.REBOOT, Task.CLEAR_FILES], finished=False) or flight.fence_lifted():
        return step
    node = flight.node
    for module in flight.modules:
        if module.label in flight.journal.labels:
            return Write(flight.edit.settle_label(module.label, module.target).patch())
        if not module.is_loaded and (flight.rebooted or not module.is_outdated):
            if node.cordoned and not flight.journal.cordoned:
                return Wait(health.cordoned_out(node))
            return Wait(messages.see(f"waiting for driver {module.requested} to load", workers(module)))
    for pod in health.driver_pods(node):
        if not pod.ready and pod.restarts - flight.journal.drivers.get(pod.uid, 0) >= MAX_DRIVER_RESTARTS:
            return flight.fail(messages.see(f"driver pod {pod.key} keeps crashing", f"{logs(pod)} --all-containers"))
    return _driver_awaited(flight) or flight.enter(Stage.START_OPERANDS, "The driver is ready")


def _driver_awaited(flight: Flight) -> Step | None:
    node, drivers = flight.node, health.driver_pods(flight.node)
    if flight.rebooted and node.labels.get(nfd.KERNEL, node.kernel) != node.kernel and flight.journal.drivers:
        return Wait(f"waiting for Node Feature Discovery to label kernel {node.kernel}")
    if flight.journal.drivers and not any(daemon.operand.role == Role.DRIVER for daemon in node.wanted):
        return Wait(
            messages.see(f"waiting for a driver DaemonSet for kernel {node.kernel}", "kubectl get daemonsets -A")
        )
    if node.driver_trouble and (flight.journal.drivers or drivers):
        return Wait(node.driver_trouble + (messages.see("", f"{logs(drivers[0])} --all-containers") if drivers else ""))
    # Until the kubelet reports again, a pod that outlived the reboot still looks ready.
    outlived = flight.journal.drivers if flight.journal.was_ready and node.boot_id != flight.journal.boot_id else {}
    unreported = [pod for pod in drivers if outlived.get(pod.uid) == pod.restarts]
    if unreported or any(pod.terminating for pod in drivers):
        return Wait(f"waiting for {drain.listed(unreported or drivers)} to restart")
    return None


def start_operands(flight: Flight) -> Step:
    if flight.node.manager_running and flight.journal.labels:
        return Wait("waiting for the driver manager to finish")
    edit = _run_noted(flight).restore_labels().untaint(*flight.journal.taints)
    return flight.enter(Stage.VERIFY, "The operands are starting; checking the GPUs", edit)


def verify(flight: Flight) -> Step:
    if flight.orders.slot and (step := _validated_afresh(flight)):
        return step
    if trouble := health.trouble(flight.node, flight.journal.involved, flight.journal.fault) or flight.node.activity:
        return Wait(trouble)
    if flight.orders.policy.verify and not flight.journal.reason:
        task = flight.task(Task.VERIFY)
        kept_out = isolated(flight.edit, tainted=True)  # Keep jobs off until the test has passed.
        if task is None:
            return Run(Task.VERIFY) if kept_out == flight.edit else Write(kept_out.patch())
        if task.phase == "Failed":
            return flight.fail(messages.see("the verify pod failed", logs(task)))
        if not task.finished:
            return Wait(messages.see(f"the verify pod is {task.trouble or task.phase}", logs(task)))
    return flight.enter(Stage.RELEASE)


def _validated_afresh(flight: Flight) -> Step | None:
    run = flight.journal.driver_run
    if run and run != health.driver_run(flight.node):
        return Write(_run_noted(flight).patch())
    early = health.early_validators(flight.node, flight.journal.early_validators)
    return Delete(tuple(early), "it validated an earlier driver") if early else None


def _run_noted(flight: Flight) -> Edit:
    present = tuple(pod.uid for pod in health.validators(flight.node))
    return flight.edit.note(driver_run=health.driver_run(flight.node), early_validators=present)


def release(flight: Flight) -> Step:
    if step := flight.end_tasks(steps.FLIGHT_TASKS):
        return step
    # The journal goes only once the record has the outcome, so that a crash cannot lose it.
    if flight.orders.slot and flight.orders.slot.stage != Stage.RELEASE:
        return Wait("recording the outcome")
    took = durations.describe(flight.now - flight.journal.started)
    note = f"Given back: {flight.journal.reason}" if flight.journal.reason else f"Back in service after {took}"
    return Write(flight.edit.final_patch(), Stage.RELEASE, note)


def stay_failed(flight: Flight) -> Step:
    return flight.end_tasks(steps.FLIGHT_TASKS, finished=False) or Wait(flight.journal.reason)
