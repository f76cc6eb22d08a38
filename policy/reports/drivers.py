"""Which driver each node has loaded, whether a DaemonSet or a node label chooses it."""

from collections.abc import Iterator

from basics import objects
from policy.cluster import templates
from policy.cluster.daemons import REVISION_LABEL, Change
from policy.cluster.nodes import NodeView, OperandPod
from policy.cluster.pods import Pod
from policy.model import Model
from policy.rollout import loaded
from vendors.base import Role, Vendor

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
            version = module.loaded_version or NOT_LOADED
            outdated = module.is_outdated or module.loaded_version not in (None, module.target)
            yield Driver(vendor=vendor.name, version=version, outdated=outdated, ready=module.is_loaded)
        elif pods:
            yield _of_pod(node, vendor, min(pods, key=lambda each: each.pod.terminating))
        elif orphan := node.orphans.get(vendor.name):
            yield Driver(vendor=vendor.name, version=_version_of_orphan(node, vendor, orphan), ready=orphan.ready)
        elif node.drivers(vendor.name):
            yield Driver(vendor=vendor.name, version=NOT_LOADED, ready=False)
        else:
            yield Driver(vendor=vendor.name, version=UNMANAGED)


def _of_pod(node: NodeView, vendor: Vendor, driver: OperandPod) -> Driver:
    daemon, revision = driver.daemon, loaded.revision(node, driver)
    version = vendor.driver_version(daemon.template_at(revision)) if revision in daemon.fingerprints else UNKNOWN
    outdated = driver.change == Change.DISRUPTIVE or loaded.outdated_revision(node, driver) is not None
    return Driver(vendor=vendor.name, version=version, outdated=outdated, ready=driver.pod.ready)


def _version_of_orphan(node: NodeView, vendor: Vendor, pod: Pod) -> str:
    for revision in node.resources.get("ControllerRevision", {}).values():
        if (objects.namespace(revision), objects.labels(revision).get(REVISION_LABEL)) == (pod.namespace, pod.revision):
            return vendor.driver_version(templates.of_revision(revision))
    return UNKNOWN
