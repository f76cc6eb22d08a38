"""The stages that take a node out: from Isolate to Reboot."""

from policy import durations, readiness
from policy.daemons import Daemon
from policy.names import Task
from policy.pods import Pod
from policy.rollout import drain, health
from policy.rollout.flight import Flight, logs, workers
from policy.rollout.record import Stage
from policy.rollout.steps import Delete, Evict, Run, Step, Wait, Write
from vendors import messages
from vendors.base import Module, Role

CLEAR_FILES_SECONDS = 120  # The task is a precaution, so the node does not wait long for it.
MAX_LATECOMERS = 100  # Their UIDs have to fit in the journal.


def isolate(flight: Flight) -> Step:
    leaving = flight.departure.leaving
    return flight.enter(Stage.EVICT, f"Making room: {drain.listed(leaving)}" if leaving else "No pod has to leave")


def evict(flight: Flight) -> Step:
    departure, rules = flight.departure, flight.orders.policy.drain
    if flight.orders.hold:
        return flight.give_back(flight.orders.hold)
    done_waiting = not departure.awaited or flight.journal.evicting_since is not None
    if done_waiting and not departure.leaving:
        return flight.enter(Stage.STOP_OPERANDS, "No workload is left; stopping the operands")
    if flight.orders.window_closed:
        return flight.give_back("the maintenance window closed")
    if departure.blockers:
        return flight.give_back(departure.blockers[0])
    if flight.journal.evicting_since is None:
        return _await_jobs(flight) or Write(flight.edit.note(evicting_since=flight.now).patch())
    deadline = max(flight.journal.evicting_since, flight.orders.awake_since) + durations.seconds(rules.timeout)
    if flight.now >= deadline:
        reason = f"{drain.listed(departure.leaving)} did not leave within {rules.timeout}"
        return flight.give_back(reason, passed_over=True)
    return _emptied(flight, deadline) or Wait("evicting", deadline)


def _await_jobs(flight: Flight) -> Step | None:
    awaited, rules = flight.departure.awaited, flight.orders.policy.drain
    deadline = flight.journal.since + durations.seconds(rules.wait_timeout)
    if awaited and flight.now < deadline:
        return Wait(f"waiting for {drain.listed(awaited)} to finish", deadline)
    if not awaited or rules.on_timeout == "Evict":
        return None
    reason = f"{drain.listed(awaited)} did not finish within {rules.wait_timeout}"
    return flight.fail(reason) if rules.on_timeout == "Fail" else flight.give_back(reason, passed_over=True)


def stop_operands(flight: Flight) -> Step:
    if reason := flight.orders.hold or flight.reboot_missed:
        return flight.give_back(reason)
    if remaining := _emptied(flight) or _crash_loop_ended(flight) or _operands_stopped(flight):
        return remaining
    return flight.enter(Stage.UNLOAD, "The operands are gone")


def _crash_loop_ended(flight: Flight) -> Step | None:
    """A driver that a job kept from loading would back off for minutes, and then be failed for its restarts."""
    journal = flight.journal
    if not journal.began_crashing or not journal.target or journal.stopped:
        return None
    drivers = (pod for pod in health.driver_pods(flight.node) if pod.uid in journal.drivers)
    crashing = [pod for pod in drivers if not pod.ready and not pod.terminating]
    return _replace(flight, crashing) if crashing else None


def unload(flight: Flight) -> Step:
    modules = [module for module in flight.modules if _must_unload(flight, module)]
    stale = [] if flight.will_reboot else _stale_drivers(flight)
    if modules or stale:
        if reason := flight.orders.hold or flight.reboot_missed:
            return flight.give_back(reason)
        if remaining := _emptied(flight) or _operands_stopped(flight):
            return remaining
        return _unload_module(flight, modules[0]) if modules else _replace(flight, stale)
    if busy := [m for m in flight.modules if m.label in flight.journal.labels and not m.unloaded]:
        return Wait(messages.see("waiting for the kernel module to unload", workers(busy[0])))
    if flight.will_reboot:
        return flight.enter(Stage.REBOOT, "Rebooting once no pod is starting")
    if leaving := [pod for pod in health.driver_pods(flight.node) if pod.terminating]:
        return Wait(f"waiting for {drain.listed(leaving)} to stop")
    return flight.fence_lifted() or _clear_files(flight)


def _unload_module(flight: Flight, module: Module) -> Step:
    rollout = flight.orders.rollout
    proven = rollout and module.image in rollout.status.images
    if not module.image or (module.is_outdated and flight.orders.policy.image_check and not proven):
        return Wait(f"waiting to know that the image of driver {module.target} exists")
    return Write(flight.edit.set_labels({module.label: ""}).note(stopped=True).patch(), destructive=True)


def _clear_files(flight: Flight) -> Step:
    onward = flight.enter(Stage.LOAD, "Waiting for the driver")
    drivers = health.driver_pods(flight.node)
    replaced = flight.journal.drivers and not any(pod.uid in flight.journal.drivers for pod in drivers)
    if not replaced or not flight.orders.host_tasks or not flight.orders.slot:
        return onward
    deadline = max(flight.journal.since, flight.orders.awake_since) + CLEAR_FILES_SECONDS
    task = flight.task(Task.CLEAR_FILES)
    if (task and task.finished) or flight.now >= deadline:
        return onward
    if task or not drivers or any(pod.admitted is None for pod in drivers):
        return Wait("clearing readiness files", deadline)
    if any(readiness.removable(flight.node, vendor) for vendor in flight.journal.involved):
        return Run(Task.CLEAR_FILES, otherwise=onward)
    return onward


def reboot(flight: Flight) -> Step:
    task = flight.task(Task.REBOOT)
    if not flight.rebooted and task is None:
        if reason := flight.orders.hold or flight.reboot_missed:
            return flight.give_back(reason)
        if not flight.will_reboot:
            return flight.enter(Stage.UNLOAD, "The reboot is put off until the next maintenance window")
        return _emptied(flight) or _operands_stopped(flight) or _quiet(flight) or Run(Task.REBOOT)
    if step := _task_withdrawn(flight, task):
        return step
    # No sooner, or the new driver's image would be unpacking as the node goes down, and be built twice.
    if (flight.rebooted or not flight.node.ready) and _stale_drivers(flight) and not flight.orders.hold:
        return _emptied(flight) or _replace(flight, _stale_drivers(flight))
    if flight.rebooted and flight.node.ready:
        return flight.enter(Stage.LOAD, f"Back on kernel {flight.node.kernel}; waiting for the driver")
    if task and flight.node.ready and (task.trouble or task.phase == "Failed"):
        return Wait(messages.see(f"the reboot task is {task.trouble or task.phase}", logs(task)))
    if not flight.node.ready:
        return Wait("waiting for the node to come back")
    # The task waits for these too.
    starting = [pod for pod in flight.node.workloads if pod.starting and task and not task.finished]
    return _wait_for(flight, starting, "to finish starting") if starting else Wait("waiting for the node to go down")


def _task_withdrawn(flight: Flight, task: Pod | None) -> Step | None:
    """The task does not reboot under a GPU user. It has to go before the node is emptied again, or given back."""
    if task is None or task.finished or flight.rebooted or not flight.node.ready:
        return None
    arrived = any(pod in flight.departure.gpu_users for pod in flight.departure.leaving)
    return flight.end_tasks([Task.REBOOT]) if arrived or task.terminating else None


def _quiet(flight: Flight) -> Step | None:
    if not flight.node.ready:
        return Wait("waiting for the node to be ready")
    starting = [pod for pod in flight.node.pods if pod.starting and not pod.terminating]
    return _wait_for(flight, starting, "to finish starting") if starting else None


def _wait_for(flight: Flight, pods: list[Pod], what: str) -> Wait:
    for_workloads = all(pod in flight.node.workloads for pod in pods)
    return Wait(f"waiting for {drain.listed(pods)} {what}", for_workloads=for_workloads)


def _emptied(flight: Flight, deadline: float | None = None) -> Step | None:
    """The step towards no workload being left. Each destructive step asks again: one may have slipped in."""
    departure = flight.departure
    if not departure.leaving:
        return None
    if flight.node.ready and (reason := _why_they_stay(flight)):
        return flight.give_back(reason, passed_over=True)
    if departure.evictable and not departure.blockers:
        return _latecomers_noted(flight) or Evict(tuple(departure.evictable), deadline or flight.deadline or flight.now)
    reason = next(iter(departure.blockers), f"waiting for {drain.listed(departure.leaving)} to stop")
    return Wait(reason, deadline, for_workloads=True)


def _latecomers_noted(flight: Flight) -> Step | None:
    """A scheduler may bind pods as the cordon lands, so one lot of late ones is evicted. More would be a loop."""
    departure, noted = flight.departure, flight.journal.latecomers or ()
    late = [pod for pod in departure.evictable if departure.came_late(pod) and pod.uid not in noted]
    if not late:
        return None
    if not noted and len(late) <= MAX_LATECOMERS:
        return Write(flight.edit.note(latecomers=tuple(pod.uid for pod in late)).patch())
    reason = f"pods keep arriving: {drain.listed(late)}"
    return flight.give_back(reason, passed_over=True) if flight.node.ready else Wait(reason)


def _why_they_stay(flight: Flight) -> str | None:
    """Set if the node is not going to be emptied. Failing it for that would let one pod halt the whole rollout."""
    departure = flight.departure
    if flight.deadline is not None and flight.now >= flight.deadline:
        return f"{drain.listed(departure.leaving)} came late, and did not leave in time"
    return next(iter(departure.blockers), None)


def _next_to_stop(flight: Flight) -> tuple[list[tuple[Daemon | None, Pod]], list[str]]:
    """The operands that still run, and the switches that are on. DRA plugins go last: claim holders need them."""
    departure, node = flight.departure, flight.node
    daemons = (*node.wanted, *(operand.daemon for operand in node.operands))
    plugins = [daemon for daemon in daemons if daemon.operand.role == Role.DRA_PLUGIN]
    switches = [label for label, value in node.labels.items() if value == "true" and departure.is_switch(label)]
    other_pods = [(daemon, pod) for daemon, pod in departure.operands if daemon not in plugins]
    other_switches = [switch for switch in switches if all(switch != each.operand.switch for each in plugins)]
    return (other_pods, other_switches) if other_pods or other_switches else (departure.operands, switches)


def _operands_stopped(flight: Flight) -> Step | None:
    """The step towards no operand being left."""
    departure, node = flight.departure, flight.node
    running, switches = _next_to_stop(flight)
    if not running and not switches:
        return None
    if switches and (node.manager_running or node.activity):
        return Wait(node.activity or "waiting for the driver manager to finish")
    edit = flight.edit.set_labels(dict.fromkeys(switches, "false")).note(stopped=True)
    unswitched = [(daemon, pod) for daemon, pod in running if daemon and not departure.is_switched(pod)]
    for daemon, _ in unswitched:
        edit = edit.taint(departure.fence(daemon))
    if edit != flight.edit:
        return Write(edit.patch(), destructive=True)
    if doomed := tuple(pod for _, pod in unswitched if not pod.terminating):
        return Delete(doomed, "operands stop before the driver does")
    return _wait_for(flight, [pod for _, pod in running], "to stop")


def _replace(flight: Flight, drivers: list[Pod]) -> Delete:
    return Delete(tuple(drivers), f"the node moves to driver {flight.journal.target}")


def _must_unload(flight: Flight, module: Module) -> bool:
    rollout = flight.orders.rollout
    outdated = module.is_outdated and rollout is not None and flight.node.modules.get(rollout.spec.vendor) is module
    return module.label not in flight.journal.labels and (outdated or (flight.journal.attempt > 1 and not module.ready))


def _stale_drivers(flight: Flight) -> list[Pod]:
    """Outdated driver pods, and on a retry the one that failed."""
    rollout, retrying = flight.orders.rollout, flight.journal.attempt > 1 and not flight.rebooted
    vendor = rollout.spec.vendor if rollout else None
    outdated = [each.pod for each in flight.node.outdated if each.role == Role.DRIVER and each.vendor == vendor]
    broken = [
        p for p in health.driver_pods(flight.node) if retrying and p.uid in flight.journal.drivers and not p.ready
    ]
    return [pod for pod in {pod.uid: pod for pod in (*outdated, *broken)}.values() if not pod.terminating]
