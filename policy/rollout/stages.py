"""The next step for a node in flight: a pure function of the node, its journal, its orders and the time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from policy import durations, names, readiness
from policy.nodes import NodeView
from policy.pods import Pod
from policy.rollout import drain, health, schedule, steps
from policy.rollout.fleet import Fleet
from policy.rollout.journal import Edit, Journal, read
from policy.rollout.record import Rollout, Slot, Stage
from policy.rollout.steps import Delete, Evict, Orders, Run, Step, Wait, Write
from vendors import nfd
from vendors.base import Module, Role, Vendor

MAX_DRIVER_RESTARTS = 5
CLEAR_FILES_SECONDS = 120  # The task is a precaution, so the node does not wait long for it.

_OUR_TASKS = (steps.REBOOT_TASK, steps.CLEAR_FILES_TASK, steps.VERIFY_TASK)
_OPERANDS_STARTED = (Stage.START_OPERANDS, Stage.VERIFY, Stage.RELEASE)
_TIMEOUTS = {
    Stage.STOP_OPERANDS: "stop_operands",
    Stage.UNLOAD: "unload",
    Stage.REBOOT: "reboot",
    Stage.LOAD: "load",
    Stage.START_OPERANDS: "verify",
    Stage.VERIFY: "verify",
}


def decide(fleet: Fleet, node: NodeView, orders: Orders, now: float) -> Step | None:
    """None once the node has no journal and is to get none."""
    found, rollout, slot = read(node), orders.rollout, orders.slot
    if found:
        return next_step(node, found, orders, now)
    if rollout is None or slot is None or slot.stage != Stage.PREFLIGHT or orders.hold or orders.window_closed:
        return None
    if schedule.obstacle(fleet, rollout, node):
        return None
    return begin(node, None, rollout, slot, fleet.vendors(rollout, node, slot.reboot), now)


def begin(
    node: NodeView, earlier: Journal | None, rollout: Rollout, slot: Slot, vendors: list[Vendor], now: float
) -> Write:
    """Isolate a node for a new attempt. What an earlier attempt overwrote stays on record."""
    kept = {"cordoned", "taints", "labels", "annotations", "stopped", "fault"}
    faults = (vendor.fault(node.obj) for vendor in vendors)
    journal = Journal(
        version=1,
        node_uid=node.uid,
        stage=Stage.ISOLATE,
        started=round(now, 3),
        since=round(now, 3),
        attempt=slot.attempt,
        target=rollout.spec.to_version,
        boot_id=slot.boot_id,
        vendors=tuple(dict.fromkeys([*(vendor.name for vendor in vendors), *(earlier.vendors if earlier else ())])),
        drivers={pod.uid: pod.restarts for pod in health.driver_pods(node)},
        **(earlier.model_dump(include=kept) if earlier else {"fault": next(filter(None, faults), "")}),
    )
    edit = _isolated(Edit.of(node, journal), tainted=True).shield().untaint(names.STEERING_TAINT["key"])
    if edit.cordoned and not node.cordoned and not earlier:
        edit = edit.note(cordoned=True)
    purpose = f"driver {rollout.spec.to_version}" if rollout.spec.type == "Driver" else "a reboot"
    note = f"Isolated for {purpose} by GPURollout {rollout.name}, attempt {slot.attempt}. Follow it: gpuguard status"
    return Write(edit.patch(), Stage.ISOLATE, note)


def next_step(node: NodeView, journal: Journal, orders: Orders, now: float) -> Step:
    return _Flight(node, journal, orders, now).step()


def _isolated(edit: Edit, *, tainted: bool) -> Edit:
    for vendor in edit.journal.involved:
        edit = edit.cordon() if vendor.cordons else edit.taint(vendor.taint) if tainted else edit
    return edit


@dataclass(frozen=True)
class _Flight:
    node: NodeView
    journal: Journal
    orders: Orders
    now: float

    def step(self) -> Step:
        node, journal, stage = self.node, self.journal, self.journal.stage
        rollout, slot = self.orders.rollout, self.orders.slot
        if rollout and slot and slot.attempt > journal.attempt and not self._may_be_rebooting:
            return self._end_tasks(_OUR_TASKS) or begin(node, journal, rollout, slot, journal.involved, self.now)
        isolated = _isolated(self._edit, tainted=stage not in _OPERANDS_STARTED)
        if isolated != self._edit and stage != Stage.RELEASE:  # NVIDIA's driver manager uncordons at each start.
            return Write(isolated.patch())
        handlers: dict[Stage, Callable[[], Step]] = {
            Stage.ISOLATE: self._isolate,
            Stage.EVICT: self._evict,
            Stage.STOP_OPERANDS: self._stop_operands,
            Stage.UNLOAD: self._unload,
            Stage.REBOOT: self._reboot,
            Stage.LOAD: self._load,
            Stage.START_OPERANDS: self._start_operands,
            Stage.VERIFY: self._verify,
            Stage.RELEASE: self._release,
            Stage.FAILED: self._stay_failed,
        }
        return self._within_timeout(handlers[stage]())

    def _isolate(self) -> Step:
        leaving = self._departure.leaving
        return self._enter(Stage.EVICT, f"Making room: {drain.listed(leaving)}" if leaving else "No pod has to leave")

    def _evict(self) -> Step:
        departure, rules = self._departure, self.orders.policy.drain
        if self.orders.hold:
            return self._give_back(self.orders.hold)
        if not departure.leaving and not departure.awaited:
            return self._enter(Stage.STOP_OPERANDS, "No workload is left; stopping the operands")
        if self.orders.window_closed:
            return self._give_back("the maintenance window closed")
        if departure.blockers:
            return self._give_back(departure.blockers[0])
        if self.journal.evicting_since is None:
            return self._await_jobs() or Write(self._edit.note(evicting_since=self.now).patch())
        deadline = max(self.journal.evicting_since, self.orders.awake_since) + durations.seconds(rules.timeout)
        if not departure.leaving:
            return self._enter(Stage.STOP_OPERANDS, "No workload is left; stopping the operands")
        if self.now >= deadline:
            reason = f"{drain.listed(departure.leaving)} did not leave within {rules.timeout}"
            return self._give_back(reason, passed_over=True)
        return self._emptied(deadline) or Wait("evicting", deadline)

    def _await_jobs(self) -> Step | None:
        awaited, rules = self._departure.awaited, self.orders.policy.drain
        deadline = self.journal.since + durations.seconds(rules.wait_timeout)
        if awaited and self.now < deadline:
            return Wait(f"waiting for {drain.listed(awaited)} to finish", deadline)
        if not awaited or rules.on_timeout == "Evict":
            return None
        reason = f"{drain.listed(awaited)} did not finish within {rules.wait_timeout}"
        return self._fail(reason) if rules.on_timeout == "Fail" else self._give_back(reason, passed_over=True)

    def _stop_operands(self) -> Step:
        if reason := self.orders.hold or self._reboot_missed:
            return self._give_back(reason)
        if remaining := self._emptied() or self._operands_stopped():
            return remaining
        return self._enter(Stage.UNLOAD, "The operands are gone")

    def _unload(self) -> Step:
        modules = [module for module in self._modules if self._must_unload(module)]
        stale = [] if self._will_reboot else self._stale_drivers
        if modules or stale:
            if reason := self.orders.hold or self._reboot_missed:
                return self._give_back(reason)
            if remaining := self._emptied() or self._operands_stopped():
                return remaining
            return self._unload_module(modules[0]) if modules else self._replace(stale)
        if busy := [m for m in self._modules if m.label in self.journal.labels and not m.unloaded]:
            return Wait(f"waiting for the kernel module to unload; see kubectl get events -n {_namespace(busy[0])}")
        if self._will_reboot:
            return self._enter(Stage.REBOOT, "Rebooting once no pod is starting")
        if leaving := [pod for pod in health.driver_pods(self.node) if pod.terminating]:
            return Wait(f"waiting for {drain.listed(leaving)} to stop")
        return self._fence_lifted() or self._clear_files()

    def _unload_module(self, module: Module) -> Step:
        assert self.orders.rollout
        if not module.image or (
            self.orders.policy.image_check and module.image not in self.orders.rollout.status.images
        ):
            return Wait(f"waiting to know that the image of driver {module.target} exists")
        return Write(self._edit.set_labels({module.label: ""}).note(stopped=True).patch(), destructive=True)

    def _clear_files(self) -> Step:
        onward = self._enter(Stage.LOAD, "Waiting for the driver")
        drivers = health.driver_pods(self.node)
        replaced = self.journal.drivers and not any(pod.uid in self.journal.drivers for pod in drivers)
        if not replaced or not self.orders.host_tasks or not self.orders.slot:
            return onward
        deadline = max(self.journal.since, self.orders.awake_since) + CLEAR_FILES_SECONDS
        task = self._task(steps.CLEAR_FILES_TASK)
        if (task and task.finished) or self.now >= deadline:
            return onward
        if task or not drivers or any(pod.admitted is None for pod in drivers):
            return Wait("clearing readiness files", deadline)
        if any(readiness.removable(self.node, vendor) for vendor in self.journal.involved):
            return Run(steps.CLEAR_FILES_TASK, otherwise=onward)
        return onward

    def _reboot(self) -> Step:
        task = self._task(steps.REBOOT_TASK)
        if not self._rebooted and task is None:
            if reason := self.orders.hold or self._reboot_missed:
                return self._give_back(reason)
            if not self._will_reboot:
                return self._enter(Stage.UNLOAD, "The reboot is put off until the next maintenance window")
            return self._emptied() or self._operands_stopped() or self._quiet() or Run(steps.REBOOT_TASK)
        # No sooner, or the new driver's image would be unpacking as the node goes down, and be built twice.
        if (self._rebooted or not self.node.ready) and self._stale_drivers and not self.orders.hold:
            return self._emptied() or self._replace(self._stale_drivers)
        if self._rebooted and self.node.ready:
            return self._enter(Stage.LOAD, f"Back on kernel {self.node.kernel}; waiting for the driver")
        if task and self.node.ready and (task.trouble or task.phase == "Failed"):
            return Wait(f"the reboot task is {task.trouble or task.phase}; see {_logs(task)}")
        return Wait("waiting for the node to come back" if not self.node.ready else "waiting for the node to go down")

    def _quiet(self) -> Step | None:
        if not self.node.ready:
            return Wait("waiting for the node to be ready")
        starting = [pod for pod in self.node.pods if pod.starting and not pod.terminating]
        return Wait(f"waiting for {drain.listed(starting)} to finish starting") if starting else None

    def _load(self) -> Step:
        if step := self._end_tasks([steps.REBOOT_TASK, steps.CLEAR_FILES_TASK], finished=False) or self._fence_lifted():
            return step
        for module in self._modules:
            if module.label in self.journal.labels:
                return Write(self._edit.settle_label(module.label, module.target).patch())
            if not module.is_loaded and (self._rebooted or not module.is_outdated):
                return Wait(
                    f"waiting for driver {module.requested} to load; see kubectl get pods -n {_namespace(module)}"
                )
        for pod in health.driver_pods(self.node):
            if not pod.ready and pod.restarts - self.journal.drivers.get(pod.uid, 0) >= MAX_DRIVER_RESTARTS:
                return self._fail(f"driver pod {pod.key} keeps crashing; see {_logs(pod)} --all-containers")
        return self._driver_awaited() or self._enter(Stage.START_OPERANDS, "The driver is ready")

    def _driver_awaited(self) -> Step | None:
        node, drivers = self.node, health.driver_pods(self.node)
        if self._rebooted and node.labels.get(nfd.KERNEL, node.kernel) != node.kernel and self.journal.drivers:
            return Wait(f"waiting for Node Feature Discovery to label kernel {node.kernel}")
        if self.journal.drivers and not any(daemon.operand.role == Role.DRIVER for daemon in node.wanted):
            return Wait(f"waiting for a driver DaemonSet for kernel {node.kernel}; see kubectl get daemonsets -A")
        if node.driver_trouble and (self.journal.drivers or drivers):
            return Wait(node.driver_trouble + (f"; see {_logs(drivers[0])} --all-containers" if drivers else ""))
        # Until the kubelet reports again, a pod that outlived the reboot still looks ready.
        unreported = [pod for pod in drivers if self._rebooted and self.journal.drivers.get(pod.uid) == pod.restarts]
        if unreported or any(pod.terminating for pod in drivers):
            return Wait(f"waiting for {drain.listed(unreported or drivers)} to restart")
        return None

    def _start_operands(self) -> Step:
        if self.node.manager_running and self.journal.labels:
            return Wait("waiting for the driver manager to finish")
        edit = self._edit.restore_labels().untaint(*self.journal.taints)
        return self._enter(Stage.VERIFY, "The operands are starting; checking the GPUs", edit)

    def _verify(self) -> Step:
        if self.orders.slot and (early := health.early_validators(self.node)):
            return Delete(tuple(early), "it validated an earlier driver")
        if trouble := health.trouble(self.node, self.journal.involved, self.journal.fault) or self.node.activity:
            return Wait(trouble)
        if self.orders.policy.verify and not self.journal.reason:
            task = self._task(steps.VERIFY_TASK)
            isolated = _isolated(self._edit, tainted=True)  # Keep jobs off until the test has passed.
            if task is None:
                return Run(steps.VERIFY_TASK) if isolated == self._edit else Write(isolated.patch())
            if task.phase == "Failed":
                return self._fail(f"the verify pod failed; see {_logs(task)}")
            if not task.finished:
                return Wait(f"the verify pod is {task.trouble or task.phase}; see {_logs(task)}")
        return self._enter(Stage.RELEASE)

    def _release(self) -> Step:
        if step := self._end_tasks(_OUR_TASKS):
            return step
        # The journal goes only once the record has the outcome, so that a crash cannot lose it.
        if self.orders.slot and self.orders.slot.stage != Stage.RELEASE:
            return Wait("recording the outcome")
        took = durations.describe(self.now - self.journal.started)
        note = f"Given back: {self.journal.reason}" if self.journal.reason else f"Back in service after {took}"
        return Write(self._edit.final_patch(), Stage.RELEASE, note)

    def _stay_failed(self) -> Step:
        return self._end_tasks(_OUR_TASKS, finished=False) or Wait(self.journal.reason)

    def _emptied(self, deadline: float | None = None) -> Step | None:
        """The step towards no workload being left. Each destructive step asks again: one may have slipped in."""
        departure = self._departure
        if not departure.leaving:
            return None
        if departure.evictable and not departure.blockers:
            return Evict(tuple(departure.evictable), deadline or self._deadline or self.now)
        return Wait(next(iter(departure.blockers), f"waiting for {drain.listed(departure.leaving)} to stop"), deadline)

    def _operands_stopped(self) -> Step | None:
        """The step towards no operand being left. DRA plugins go last: claim holders cannot stop without them."""
        departure, node = self._departure, self.node
        plugins = [d for d in (*node.wanted, *(d for d, _ in node.operands)) if d.operand.role == Role.DRA_PLUGIN]
        last = {daemon.operand.switch for daemon in plugins}
        switches = [k for k, v in node.labels.items() if v == "true" and any(x.is_switch(k) for x in departure.vendors)]
        first_pods = [(daemon, pod) for daemon, pod in departure.operands if daemon not in plugins]
        first_switches = [switch for switch in switches if switch not in last]
        running, switches = (
            (first_pods, first_switches) if first_pods or first_switches else (departure.operands, switches)
        )
        if not running and not switches:
            return None
        if switches and (node.manager_running or node.activity):
            return Wait(node.activity or "waiting for the driver manager to finish")
        edit = self._edit.set_labels(dict.fromkeys(switches, "false")).note(stopped=True)
        unswitched = [(daemon, pod) for daemon, pod in running if daemon and not departure.is_switched(pod)]
        for daemon, _ in unswitched:
            edit = edit.taint(departure.fence(daemon))
        if edit != self._edit:
            return Write(edit.patch(), destructive=True)
        if doomed := tuple(pod for _, pod in unswitched if not pod.terminating):
            return Delete(doomed, "operands stop before the driver does")
        return Wait(f"waiting for {drain.listed([pod for _, pod in running])} to stop")

    def _fence_lifted(self) -> Step | None:
        """Where the driver is a pod, the taint that kept operands off would keep it off too."""
        edit = self._edit.untaint(*(vendor.taint["key"] for vendor in self.journal.involved if vendor.cordons))
        return Write(edit.patch()) if edit != self._edit else None

    def _end_tasks(self, kinds: tuple[str, ...] | list[str], *, finished: bool = True) -> Step | None:
        tasks = [pod for pod in self.node.tasks if pod.task in kinds and (finished or not pod.finished)]
        if live := tuple(pod for pod in tasks if not pod.terminating):
            return Delete(live, "its work is over")
        # One that may still run could reboot the node, or remove a live readiness file.
        running = [pod for pod in tasks if not pod.finished and self.journal.stage != Stage.FAILED]
        return Wait(f"waiting for {drain.listed(running)} to stop") if running else None

    def _within_timeout(self, step: Step) -> Step:
        if self._deadline is None or isinstance(step, Write | Delete):
            return step
        if self.now >= self._deadline:
            doing = step.reason if isinstance(step, Wait) else "the API server refuses the next step"
            return self._fail(f"{self.journal.stage} timed out: {doing}")
        return Wait(step.reason, min(step.until or self._deadline, self._deadline)) if isinstance(step, Wait) else step

    def _give_back(self, reason: str, *, passed_over: bool = False) -> Write:
        if self._unloaded:  # There is no way back to the old module.
            return self._enter(Stage.LOAD, f"Loading the driver at once: {reason}")
        edit = self._edit.note(reason=reason, passed_over=passed_over)
        return self._enter(Stage.LOAD if self.journal.stopped else Stage.RELEASE, f"Standing down: {reason}", edit)

    def _fail(self, reason: str) -> Write:
        edit = _isolated(self._edit, tainted=True).note(reason=reason, passed_over=False).enter(Stage.FAILED, self.now)
        note = f"{reason}. The node stays isolated. Next: gpuguard rollout retry, or gpuguard rollout undo"
        return Write(edit.patch(), Stage.FAILED, note)

    def _enter(self, stage: Stage, note: str = "", edit: Edit | None = None) -> Write:
        reason = stage if note and stage != Stage.RELEASE else ""
        return Write((edit or self._edit).enter(stage, self.now).patch(), reason, note)

    def _replace(self, drivers: list[Pod]) -> Delete:
        return Delete(tuple(drivers), f"the node moves to driver {self.journal.target}")

    def _task(self, task: str) -> Pod | None:
        return next((pod for pod in self.node.tasks if pod.task == task), None)

    def _must_unload(self, module: Module) -> bool:
        rollout = self.orders.rollout
        outdated = module.is_outdated and rollout is not None and self.node.modules.get(rollout.spec.vendor) is module
        return module.label not in self.journal.labels and (outdated or (self.journal.attempt > 1 and not module.ready))

    @property
    def _stale_drivers(self) -> list[Pod]:
        """Outdated driver pods, and on a retry the one that failed."""
        rollout, retrying = self.orders.rollout, self.journal.attempt > 1 and not self._rebooted
        vendor = rollout.spec.vendor if rollout else None
        outdated = [each.pod for each in self.node.outdated if each.role == Role.DRIVER and each.vendor == vendor]
        broken = [
            p for p in health.driver_pods(self.node) if retrying and p.uid in self.journal.drivers and not p.ready
        ]
        return [pod for pod in {pod.uid: pod for pod in (*outdated, *broken)}.values() if not pod.terminating]

    @property
    def _modules(self) -> list[Module]:
        return [module for vendor, module in self.node.modules.items() if vendor in self.journal.vendors]

    @property
    def _unloaded(self) -> bool:
        return any(module.label in self.journal.labels for module in self._modules)

    @property
    def _rebooted(self) -> bool:
        return self.node.boot_id != (self.orders.slot or self.journal).boot_id

    @property
    def _may_be_rebooting(self) -> bool:
        in_stage = self.journal.stage == Stage.REBOOT and self._task(steps.REBOOT_TASK) is not None
        return in_stage and not (self._rebooted and self.node.ready)

    @property
    def _wants_reboot(self) -> bool:
        return self.orders.slot is not None and self.orders.slot.reboot and not self._rebooted

    @property
    def _will_reboot(self) -> bool:
        return self._wants_reboot and not self.orders.window_closed

    @property
    def _reboot_missed(self) -> str | None:
        """Set when the node should go back as it was. One whose old driver is gone goes on, and reboots later."""
        intact = self.journal.attempt == 1 and not self._unloaded
        return "the maintenance window closed" if self._wants_reboot and self.orders.window_closed and intact else None

    @cached_property
    def _deadline(self) -> float | None:
        field = _TIMEOUTS.get(self.journal.stage)
        if field is None:
            return None
        allowed = durations.seconds(getattr(self.orders.policy.failures.timeouts, field))
        return max(self.journal.since, self.orders.awake_since) + allowed

    @cached_property
    def _departure(self) -> drain.Departure:
        journal, orders = self.journal, self.orders
        rules = orders.policy.drain
        return drain.Departure(self.node, journal.involved, self._wants_reboot, rules, orders.site, journal.started)

    @cached_property
    def _edit(self) -> Edit:
        return Edit.of(self.node, self.journal)


def _namespace(module: Module) -> str:
    return str(module.owner["metadata"]["namespace"])


def _logs(pod: Pod) -> str:
    return f"kubectl logs -n {pod.namespace} {pod.name}"
