"""How to take drivers over from a vendor's own upgrader.

An upgrader that is switched off in mid-upgrade leaves its nodes cordoned and half done, and nothing finishes them. So
the command that switches it off is given only while it has no node.
"""

from collections.abc import Iterable
from typing import NamedTuple

from gpuguard.basics import objects
from gpuguard.basics.objects import Obj
from gpuguard.rollout.fleet import Fleet
from gpuguard.vendors.base import Vendor


class Step(NamedTuple):
    commands: tuple[str, ...] = ()
    """None at all if the upgrader is off."""
    unfinished: tuple[str, ...] = ()
    """The nodes that it has to finish first."""


def next_step(fleet: Fleet, vendor: Vendor, owners: Iterable[Obj]) -> Step:
    """For these of the vendor's resources."""
    distinct = {objects.uid(owner): owner for owner in owners}.values()
    switching_off = [vendor.upgrader_off_command(owner, fleet.snapshot.resources) for owner in distinct]
    if not any(switching_off):
        return Step()
    if unfinished := tuple(node.name for node in fleet.nodes if vendor.activity(node.obj, node.resources)):
        return Step((f"gpuguard why {unfinished[0]}",), unfinished)
    return Step(tuple(dict.fromkeys(filter(None, switching_off))))
