"""Which driver each node runs, whether a DaemonSet or a node label chooses it."""

from collections.abc import Iterator

from policy.daemons import Change
from policy.model import Model
from policy.nodes import NodeView
from vendors.base import Role

NOT_LOADED = "(not loaded)"
UNMANAGED = "(not the operator's)"
UNKNOWN = "(unknown)"


class Driver(Model):
    vendor: str
    version: str
    outdated: bool = False
    """Whether the vendor's resource asks for another version, or for other settings."""
    ready: bool = True


def on(node: NodeView) -> Iterator[Driver]:
    for vendor in node.vendors:
        pods = [each for each in node.operands if (each.vendor, each.role) == (vendor.name, Role.DRIVER)]
        if module := node.modules.get(vendor.name):
            version = module.requested or NOT_LOADED
            yield Driver(vendor=vendor.name, version=version, outdated=module.is_outdated, ready=module.ready)
        elif pods:
            daemon, pod = operand = min(pods, key=lambda each: each.pod.terminating)
            known = pod.revision in daemon.revisions
            version = vendor.driver_version(daemon.template_at(pod.revision)) if known else UNKNOWN
            outdated = operand.change == Change.DISRUPTIVE
            yield Driver(vendor=vendor.name, version=version, outdated=outdated, ready=pod.ready)
        elif any((each.operand.vendor, each.operand.role) == (vendor.name, Role.DRIVER) for each in node.wanted):
            yield Driver(vendor=vendor.name, version=NOT_LOADED, ready=False)
        else:
            yield Driver(vendor=vendor.name, version=UNMANAGED)
