"""What is wrong with groups of nodes, found once, so that `status`, `doctor` and `why` cannot disagree about it.

A new check is a function in `_CHECKS`. Each view has a table that says under which heading it shows a kind.
"""

from collections.abc import Iterable, Iterator
from enum import Enum, auto
from typing import NamedTuple

from gpuguard.basics import messages, objects
from gpuguard.basics.objects import Obj
from gpuguard.cluster import platforms
from gpuguard.cluster.nodes import NodeView
from gpuguard.cluster.snapshot import Snapshot
from gpuguard.rollout.fleet import Fleet
from gpuguard.vendors import VENDORS, nfd
from gpuguard.vendors.base import Role, Vendor


class Kind(Enum):
    MIXED_OS = auto()
    TWO_UPGRADERS = auto()
    NO_POLICY = auto()


class Finding(NamedTuple):
    kind: Kind
    is_problem: bool
    nodes: tuple[str, ...]
    message: str
    commands: tuple[str, ...]

    @property
    def sentence(self) -> str:
        """The message with its commands."""
        return messages.Reason(f"{self.message}. Run: {'. Then: '.join(self.commands)}", self.commands)


def gather(fleet: Fleet) -> list[Finding]:
    return [finding for check in _CHECKS for finding in check(fleet)]


def upgrader_off_commands(vendor: Vendor, owners: Iterable[Obj], snapshot: Snapshot) -> list[str]:
    distinct = {objects.uid(owner): owner for owner in owners}
    commands = (vendor.upgrader_off_command(owner, snapshot.resources) for owner in distinct.values())
    return list(dict.fromkeys(filter(None, commands)))


def _mixed_os(fleet: Fleet) -> Iterator[Finding]:
    for daemon in fleet.snapshot.daemons.values():
        if daemon.operand.os and (odd := platforms.odd_ones(daemon, fleet.nodes)):
            message = (
                f"these run another OS release than most nodes of {daemon.name}. Its one image is for "
                f"{daemon.operand.os}, and rolls to no other. Bring them in line, or give each release its own driver"
            )
            command = f"kubectl get nodes -L {nfd.OS_ID},{nfd.OS_VERSION}"
            yield Finding(Kind.MIXED_OS, True, tuple(odd), message, (command,))


def _two_upgraders(fleet: Fleet) -> Iterator[Finding]:
    governed = [node for nodes in fleet.governed.values() for node in nodes]
    for vendor in VENDORS.values():
        nodes, commands = _under_its_upgrader(fleet, vendor, governed)
        if not nodes:
            continue
        message = (
            f"a policy selects nodes on which {vendor.title}'s own upgrader is on. gpuguard stands back there, "
            "and denies a driver change, which would roll without the policy's budget and checks"
        )
        if busy := tuple(node.name for node in fleet.nodes if vendor.activity(node.obj, node.resources)):
            message += ". Switched off now, it would strand these nodes. First let the operator finish them"
            nodes, commands = busy, (f"gpuguard why {busy[0]}",)
        yield Finding(Kind.TWO_UPGRADERS, True, nodes, message, commands)


def _no_policy(fleet: Fleet) -> Iterator[Finding]:
    ungoverned = [node for node in fleet.nodes if not fleet.policy_of(node)]
    for vendor in VENDORS.values():
        nodes, _ = _under_its_upgrader(fleet, vendor, ungoverned)
        if nodes:
            message = (
                f"no policy selects these nodes, so their jobs are unprotected: {vendor.title}'s own upgrader "
                "may evict them at the next driver change"
            )
            yield Finding(Kind.NO_POLICY, False, nodes, message, ("gpuguard plan",))


_CHECKS = (_mixed_os, _two_upgraders, _no_policy)


def _under_its_upgrader(fleet: Fleet, vendor: Vendor, nodes: list[NodeView]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Those of the nodes for which the vendor's upgrader is on, and the commands that switch it off."""
    resources = fleet.snapshot.resources
    owners = (owner for owner in vendor.owners(resources) if vendor.upgrader_off_command(owner, resources))
    switched_on = set(map(objects.uid, owners))
    found = [
        (node.name, owner)
        for node in (nodes if switched_on else ())
        for owner in _driver_owners(node, vendor)
        if objects.uid(owner) in switched_on
    ]
    commands = upgrader_off_commands(vendor, (owner for _, owner in found), fleet.snapshot)
    return tuple(dict.fromkeys(name for name, _ in found)), tuple(commands)


def _driver_owners(node: NodeView, vendor: Vendor) -> Iterator[Obj]:
    if module := node.modules.get(vendor.name):
        yield module.owner
    for daemon in node.wanted:
        if daemon.operand.role == Role.DRIVER and (owner := vendor.owner_of(daemon.obj, node.resources)):
            yield owner
