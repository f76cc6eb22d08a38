"""Which nodes run something other than what a vendor's resource asks for, where only a drain can change that."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from basics import objects
from basics.objects import Obj
from policy.cluster.daemons import Change, Daemon
from policy.cluster.nodes import NodeView
from policy.cluster.snapshot import Snapshot
from policy.rollout import loaded
from policy.upkeep import refreshable
from vendors import VENDORS
from vendors.base import Role, Vendor


@dataclass(frozen=True)
class Need:
    vendor: Vendor
    owner: Obj
    is_driver: bool
    runs: str
    """The fingerprint or version that the node runs now."""
    daemon: Daemon | None = None
    revision: str = ""

    @property
    def role(self) -> Role:
        return self.daemon.operand.role if self.daemon else Role.DRIVER


def of(node: NodeView, *, refreshing: bool) -> list[Need]:
    """Drivers first. While `refreshing`, other disruptive pods on an idle node are the operand refresh's."""
    return node.derived(_beyond_the_refresh if refreshing else _all)


def _beyond_the_refresh(node: NodeView) -> list[Need]:
    found = node.derived(_all)
    return [need for need in found if not refreshable.handles(node, need.role, Change.DISRUPTIVE, enabled=True)]


def _all(node: NodeView) -> list[Need]:
    needs = [
        Need(VENDORS[vendor], module.owner, True, module.requested)
        for vendor, module in node.modules.items()
        if module.is_outdated and module.requested  # An empty label is someone's request for no driver.
    ]
    for daemon, pod in node.outdated:
        vendor, is_driver = VENDORS[daemon.operand.vendor], daemon.operand.role == Role.DRIVER
        if owner := vendor.owner_of(daemon.obj, node.resources):
            needs.append(Need(vendor, owner, is_driver, daemon.fingerprints[pod.revision], daemon, pod.revision))
    # What a job holds is what the node runs, so it comes first.
    return sorted([*_held(node), *needs], key=lambda need: not need.is_driver)


def _held(node: NodeView) -> Iterator[Need]:
    """A pod or a label may be up to date, while a job keeps an outdated module loaded."""
    for vendor in (VENDORS[name] for name in node.holders):
        module = node.modules.get(vendor.name)
        if module and module.loaded_version and module.loaded_version != module.target:
            yield Need(vendor, module.owner, True, module.loaded_version)
        for driver in node.operands:
            daemon, has_failed = driver.daemon, driver.role == Role.DRIVER and driver.pod.restarts
            owner = vendor.owner_of(daemon.obj, node.resources)
            if owner and has_failed and (revision := loaded.outdated_revision(node, driver)):
                yield Need(vendor, owner, True, daemon.fingerprints[revision], daemon, revision)


def daemons_of(owner: Obj, snapshot: Snapshot) -> list[Daemon]:
    """The owner's DaemonSets that only a drain can roll."""
    return [
        daemon
        for daemon in snapshot.daemons.values()
        if daemon.operand.is_disruptive and (objects.controller(daemon.obj) or {}).get("uid") == objects.uid(owner)
    ]


def targets(vendor: Vendor, owner: Obj, snapshot: Snapshot) -> dict[str, str]:
    if version := vendor.module_version(owner, snapshot.resources):
        return {objects.key(owner): version}
    return {daemon.key: daemon.fingerprint for daemon in daemons_of(owner, snapshot)}


def version(vendor: Vendor, owner: Obj, snapshot: Snapshot) -> str:
    """The driver version that the owner asks for. Empty if it has no driver."""
    drivers = (each for each in daemons_of(owner, snapshot) if each.operand.role == Role.DRIVER)
    versions = (vendor.driver_version(each.template) for each in drivers)
    return vendor.module_version(owner, snapshot.resources) or next(versions, "")


def same_targets(one: Mapping[str, str], other: Mapping[str, str]) -> bool:
    """DaemonSets come and go with the fleet's kernels, so only those in both count."""
    shared = one.keys() & other.keys()
    return bool(shared) and all(one[key] == other[key] for key in shared)


def unsettled(owner: Obj, snapshot: Snapshot) -> str | None:
    daemons = daemons_of(owner, snapshot)
    reasons = map(snapshot.unsettled.get, (*objects.aliases(owner), *(daemon.key for daemon in daemons)))
    lagging = (f"{daemon.name} has no revision for its template yet" for daemon in daemons if daemon.current is None)
    return next(filter(None, reasons), None) or next(lagging, None)
