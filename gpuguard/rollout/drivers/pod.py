"""Drivers and device managers that are DaemonSets' pods, and change when the pod is replaced."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from gpuguard.api.names import Task
from gpuguard.api.record import OwnerRef
from gpuguard.basics import messages, objects
from gpuguard.basics.objects import Obj
from gpuguard.cluster import adoption, diff, platforms, readiness, refreshable, strategy, templates
from gpuguard.cluster.daemons import REVISION_LABEL, Change, OperandDaemonSet
from gpuguard.cluster.nodes import NodeView, OperandPod
from gpuguard.cluster.pods import Pod, describe, logs
from gpuguard.cluster.snapshot import Snapshot
from gpuguard.rollout.drain import drain
from gpuguard.rollout.drivers.base import (
    NOT_LOADED,
    UNKNOWN,
    UNMANAGED,
    Drift,
    Driver,
    Instance,
    Need,
    NodeDriver,
    Pending,
    Source,
    Visit,
)
from gpuguard.rollout.state import health, pins
from gpuguard.rollout.state.steps import Delete, Run, Step, Wait, Write
from gpuguard.vendors import VENDORS, nfd
from gpuguard.vendors.base import Resources, Role, Vendor

CLEAR_FILES_SECONDS = 120  # The task is a precaution, so the node does not wait long for it.
MAX_DRIVER_RESTARTS = 5


@dataclass(frozen=True, eq=False)
class DaemonSetSource(Source):
    daemon: OperandDaemonSet = field(kw_only=True)

    def asked_of(self, node: NodeView) -> str | None:
        pod = node.pod_of(self.daemon)
        return self.newest_like(pod.revision) if pod else None

    def revision_for(self, target: str | None) -> str | None:
        return self.daemon.newest_with(target)

    def target_of(self, revision: str) -> str:
        return self.daemon.fingerprints.get(revision, "")

    def version_of(self, revision: str) -> str:
        is_known_driver = self.role == Role.DRIVER and revision in self.daemon.fingerprints
        return self.vendor.driver_version(self.daemon.template_at(revision)) if is_known_driver else ""

    def newest_like(self, revision: str) -> str | None:
        return revision if revision in self.daemon.lost else self.revision_for(self.daemon.fingerprints.get(revision))

    def is_expected_on(self, node: NodeView) -> bool:
        return self.daemon in node.wanted or node.in_flight

    def fits_most(self, nodes: list[NodeView]) -> bool:
        return platforms.fits_most(self.daemon, nodes)


@dataclass(frozen=True)
class PodDriver(NodeDriver):
    """All such pods of a node, which may have none."""

    node: NodeView

    @staticmethod
    def targets(vendor: Vendor, owner: Obj, snapshot: Snapshot) -> dict[str, str]:
        return {daemon.key: daemon.fingerprint for daemon in daemons_of(owner, snapshot)}

    @staticmethod
    def version(vendor: Vendor, owner: Obj, snapshot: Snapshot) -> str:
        drivers = (each for each in daemons_of(owner, snapshot) if each.operand.role == Role.DRIVER)
        return next((vendor.driver_version(each.template) for each in drivers), "")

    @staticmethod
    def pinnable(vendor: Vendor, owner: Obj, snapshot: Snapshot) -> Iterator[Source]:
        for daemon in daemons_of(owner, snapshot):
            if _waits_for_us(daemon, snapshot.resources) and not daemon.ignored and daemon.revisions:
                newest = daemon.current or max(daemon.revisions, key=lambda each: daemon.revisions[each]["revision"])
                role = daemon.operand.role
                yield DaemonSetSource(vendor, owner, daemon.obj, daemon.current, newest, role=role, daemon=daemon)

    def running(self) -> Iterator[Driver]:
        node = self.node
        for vendor in (each for each in node.vendors if each.name not in node.modules):
            if pods := [each for each in self._drivers if each.vendor == vendor.name]:
                yield self._described(vendor, min(pods, key=lambda each: each.pod.terminating))
            elif orphan := node.orphans.get(vendor.name):
                yield Driver(vendor=vendor.name, version=self._version_of_orphan(vendor, orphan), ready=orphan.ready)
            elif node.drivers(vendor.name) or node.driver_missing:
                yield Driver(vendor=vendor.name, version=NOT_LOADED, ready=False)
            else:
                yield Driver(vendor=vendor.name, version=UNMANAGED)

    def instance(self, vendor: Vendor) -> Instance | None:
        for daemon, pod in self._drivers:
            if daemon.operand.vendor == vendor.name and not pod.terminating:
                loading = pod.started is not None and not pod.ready
                template = daemon.template_at(pod.revision) if pod.revision in daemon.revisions else {}
                return Instance(daemon.obj, pod, pod.started, loading, pod.ready, template)
        return None

    def sources(self) -> list[Obj]:
        return [obj for daemon in self.node.wanted if daemon.operand.is_disruptive for obj in self._sources(daemon)]

    def drift(self) -> Iterator[Drift]:
        for pod in self.node.orphans.values():
            yield Drift(f"driver pod {pod.key} has lost its DaemonSet, so nothing would recreate it")
        for driver in self._drivers:
            if held := _held_revision(self.node, driver):
                yield self._drift(driver.daemon, held, "the module was loaded")
        for daemon, pod in self.node.outdated:
            yield self._drift(daemon, pod.revision, f"pod {pod.name} was made")

    def needs(self) -> Iterator[Need]:
        node = self.node
        # A pod may be up to date, and fail because a job keeps an outdated module loaded.
        held = [(each.daemon, _held_revision(node, each)) for each in self._drivers if each.pod.restarts]
        for daemon, revision in (*held, *((daemon, pod.revision) for daemon, pod in node.outdated)):
            if revision and (owner := daemon.owner(node.resources)):
                vendor, is_driver = VENDORS[daemon.operand.vendor], daemon.operand.role == Role.DRIVER
                yield Need(vendor, owner, is_driver, daemon.fingerprints[revision], daemon, revision)

    def revisions(self, targets: Mapping[str, str]) -> dict[str, str | None]:
        """For other kernels' DaemonSets too: a reboot may move the node to one."""
        return {uid: each.newest_with(targets.get(each.key)) for uid, each in self.node.daemons.items()}

    def pending(self, *, refreshing: bool) -> Iterator[Pending]:
        for daemon, pod in self.node.outdated:
            refreshed = refreshable.handles(self.node, daemon.operand.role, Change.DISRUPTIVE, enabled=refreshing)
            if not refreshed and _waits_for_us(daemon, self.node.resources):
                yield Pending(daemon.obj, daemon.fingerprint, diff.summary(daemon.changes_since(pod.revision)))

    def left_to_upgraders(self) -> set[str]:
        return {each.vendor for each in self.node.outdated if adoption.wakes_upgrader(each.daemon, self.node.resources)}

    def once_drained(self, visit: Visit) -> Step | None:
        """A driver that a job kept from loading would back off for minutes, and then be failed for its restarts."""
        journal = visit.journal
        if not journal.began_crashing or not journal.target or journal.stopped:
            return None
        return _replaced(visit, self._broken(visit))

    def unload(self, visit: Visit) -> Step | None:
        return None if visit.will_reboot else _replaced(visit, self._stale(visit))

    def await_unloaded(self, visit: Visit) -> Step | None:
        leaving = [pod for pod in self._pods if pod.terminating]
        return Wait(f"waiting for {drain.listed(leaving)} to stop") if leaving and not visit.will_reboot else None

    def tidy_up(self, visit: Visit, onward: Write) -> Step | None:
        pods, before = self._pods, visit.journal.drivers
        was_replaced = before and not any(pod.uid in before for pod in pods)
        if not (was_replaced and visit.instructions.host_tasks and visit.instructions.slot):
            return None
        task, deadline = visit.task(Task.CLEAR_FILES), visit.counting_from + CLEAR_FILES_SECONDS
        if (task and task.finished) or visit.now >= deadline:
            return None
        if task or not pods or any(pod.admitted is None for pod in pods):
            return Wait("clearing readiness files", deadline)
        has_files = any(readiness.removable(self.node, vendor) for vendor in visit.journal.involved)
        return Run(Task.CLEAR_FILES, otherwise=onward) if has_files else None

    def during_reboot(self, visit: Visit) -> Step | None:
        """No sooner, or the new driver's image would be unpacking as the node goes down, and be built twice."""
        return _replaced(visit, self._stale(visit))

    def load(self, visit: Visit) -> Step | None:
        node, journal, pods = self.node, visit.journal, self._pods
        for pod in pods:
            if not pod.ready and _crashes(visit, pod) >= MAX_DRIVER_RESTARTS:
                return visit.fail(messages.see(f"driver pod {pod.key} keeps crashing", _where_to_look(pod)))
        if journal.drivers and (wait := self._daemon_set_awaited(visit)):
            return wait
        if node.driver_trouble and (journal.drivers or pods):
            return Wait(messages.see(node.driver_trouble, _where_to_look(pods[0])) if pods else node.driver_trouble)
        # Until the kubelet reports again, a pod that outlived the reboot still looks ready.
        outlived = journal.drivers if journal.was_ready and node.boot_id != journal.boot_id else {}
        unreported = [pod for pod in pods if outlived.get(pod.uid) == pod.restarts]
        if unreported or any(pod.terminating for pod in pods):
            return Wait(f"waiting for {drain.listed(unreported or pods)} to restart")
        return None

    def _daemon_set_awaited(self, visit: Visit) -> Wait | None:
        node, kernel = self.node, nfd.kernel_label(self.node.kernel)
        if visit.rebooted and node.labels.get(nfd.KERNEL, kernel) != kernel:
            return Wait(f"waiting for Node Feature Discovery to label kernel {kernel}")
        if any(daemon.operand.role == Role.DRIVER for daemon in node.wanted):
            return None
        return Wait(messages.see(f"waiting for a driver DaemonSet for kernel {kernel}", "kubectl get daemonsets -A"))

    @property
    def _drivers(self) -> list[OperandPod]:
        return [each for each in self.node.operands if each.role == Role.DRIVER]

    @property
    def _pods(self) -> list[Pod]:
        return health.driver_pods(self.node)

    def _broken(self, visit: Visit) -> list[Pod]:
        return [pod for pod in self._pods if pod.uid in visit.journal.drivers and not pod.ready]

    def _stale(self, visit: Visit) -> list[Pod]:
        """Outdated driver pods, and on a retry the one that failed."""
        owners = {rollout.spec.owner for rollout in visit.instructions.rollouts}
        drivers = (each for each in self.node.outdated if each.role == Role.DRIVER)
        outdated = [pod for daemon, pod in drivers if OwnerRef.naming(self._sources(daemon)[0]) in owners]
        broken = self._broken(visit) if visit.journal.attempt > 1 and not visit.rebooted else []
        return [*outdated, *(pod for pod in broken if pod not in outdated)]

    def _sources(self, daemon: OperandDaemonSet) -> list[Obj]:
        owner = daemon.owner(self.node.resources)
        return [owner, daemon.obj] if owner else [daemon.obj]

    def _drift(self, daemon: OperandDaemonSet, revision: str, since: str) -> Drift:
        changes = tuple(map(str, daemon.changes_since(revision)))
        return Drift(f"{daemon.name} has changed since {since}", changes, self._sources(daemon))

    def _described(self, vendor: Vendor, driver: OperandPod) -> Driver:
        daemon, revision = driver.daemon, _loaded_revision(self.node, driver)
        version = vendor.driver_version(daemon.template_at(revision)) if revision in daemon.fingerprints else ""
        outdated = driver.change == Change.DISRUPTIVE or _held_revision(self.node, driver) is not None
        return Driver(vendor=vendor.name, version=version or UNKNOWN, outdated=outdated, ready=driver.pod.ready)

    def _version_of_orphan(self, vendor: Vendor, pod: Pod) -> str:
        for each in self.node.resources.get("ControllerRevision", {}).values():
            if (objects.namespace(each), objects.labels(each).get(REVISION_LABEL)) == (pod.namespace, pod.revision):
                return vendor.driver_version(templates.of_revision(each))
        return UNKNOWN


def daemons_of(owner: Obj, snapshot: Snapshot) -> list[OperandDaemonSet]:
    """The owner's DaemonSets that only a drain can roll."""
    return [
        daemon
        for daemon in snapshot.daemons.values()
        if daemon.operand.is_disruptive and objects.controller_uid(daemon.obj) == objects.uid(owner)
    ]


def _waits_for_us(daemon: OperandDaemonSet, resources: Resources) -> bool:
    return strategy.is_on_delete(daemon.obj) and not adoption.wakes_upgrader(daemon, resources)


def _replaced(visit: Visit, pods: list[Pod]) -> Delete | None:
    live = tuple(pod for pod in pods if not pod.terminating)
    return Delete(live, f"the node moves to driver {visit.journal.target}") if live else None


def _crashes(visit: Visit, pod: Pod) -> int:
    """How often one of the pod's containers has restarted in this attempt. A reboot restarts each, and is no crash."""
    journal = visit.journal
    before = journal.driver_crashes or journal.drivers  # An earlier release noted only the sum, which is no less.
    has_outlived_a_reboot = pod.uid in before and visit.node.boot_id != journal.boot_id
    return pod.most_restarts - before.get(pod.uid, 0) - has_outlived_a_reboot


def _where_to_look(pod: Pod) -> str:
    """A container that cannot be pulled or created has no log."""
    cannot_start = pod.trouble not in ("", "CrashLoopBackOff")
    return describe(pod) if cannot_start else f"{logs(pod)} --all-containers"


def _loaded_revision(node: NodeView, driver: OperandPod) -> str:
    """The pod's own, unless a job keeps the module of an earlier one loaded."""
    daemon, pod = driver
    holders = node.holders.get(driver.vendor)
    if not holders:
        return pod.revision
    since = min(holder.started or holder.created for holder in holders)
    possible = {hash_: each["revision"] for hash_, each in daemon.revisions.items() if objects.created(each) <= since}
    recorded = (pins.recorded(pin, node) for pin in pins.of_policy(node) if pin.uid == objects.uid(daemon.obj))
    guesses = (*recorded, pod.revision, *sorted(possible, key=possible.__getitem__, reverse=True))
    return next((guess for guess in guesses if guess in possible), pod.revision)


def _held_revision(node: NodeView, driver: OperandPod) -> str | None:
    """The revision of a module that a job holds, if the DaemonSet now asks for another."""
    daemon, held = driver.daemon, _loaded_revision(node, driver)
    is_known = held != driver.pod.revision and daemon.current and not daemon.ignored
    return held if is_known and held not in daemon.up_to_date else None
