"""Nodes whose GPUs do not work, or whose driver is at risk."""

from collections.abc import Iterator

from gpuguard.admission import holds, pinning
from gpuguard.basics import objects
from gpuguard.cluster import platforms
from gpuguard.cluster.nodes import NodeView
from gpuguard.explain import unsupported
from gpuguard.explain.findings.base import ANY_NODE, Finding, Inspection, Kind, Level, on
from gpuguard.rollout.drivers import stray_unloader
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.state import health
from gpuguard.vendors import nfd

OLD_MODULE_IN_USE = Kind("OldModuleInUse", Level.PROBLEM, "drivers", is_state=True)
NO_DRIVER = Kind("NoDriver", Level.PROBLEM, "drivers", is_state=True)
NO_WORKING_GPU = Kind("NoWorkingGPU", Level.PROBLEM, "drivers", is_state=True)
STARTING = Kind("Starting", Level.ADVICE, "drivers", is_state=True)
NODE_NOT_READY = Kind("NodeNotReady", Level.ADVICE, "drivers", is_state=True)
NODE_DOWN = Kind("NodeDown", Level.PROBLEM, "drivers", is_state=True)
ORPHANED_DRIVER = Kind("OrphanedDriver", Level.PROBLEM, "drivers", "Pending")
UNLOADING = Kind("Unloading", Level.PROBLEM, "drivers", topic="Unloading")
MIXED_OS = Kind("MixedOS", Level.PROBLEM, "drivers", "Unsupported", "Unsupported")
UNSUPPORTED_GPU = Kind("UnsupportedGPU", Level.ADVICE, "drivers", "Unsupported", "Unsupported")
FAILED_DRIVER_KEPT_OFF = Kind("FailedDriverKeptOff", Level.ADVICE, "drivers", "Pending", "Pending")
LABELS_HELD = Kind("LabelsHeld", Level.ADVICE, "drivers", "Held", "Held")

START_SECONDS = 1260  # What NVIDIA's startup probe allows a driver, its build included.
REBOOT_SECONDS = 1800  # What a policy allows a reboot by default.
_NOT_READY_TAINTS = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")


def check(inspection: Inspection) -> Iterator[Finding]:
    fleet = inspection.fleet
    for node in fleet.nodes:
        if not node.in_flight:  # A rollout stops the driver on purpose, and reports its own failures.
            yield from _without_gpus(node, inspection.now)
            yield from _at_risk(node)
        yield from _kept_back(fleet, node)
    yield from _mixed_os(fleet)


def _without_gpus(node: NodeView, now: float) -> Iterator[Finding]:
    if not node.ready:
        text = "the node is not ready, so it runs no job and counts against its policy's budget"
        kind = NODE_DOWN if _is_down_unattended(node, now) else NODE_NOT_READY
        yield on(node, kind, text, f"kubectl describe node {ANY_NODE}")
    elif node.holders:
        yield on(node, OLD_MODULE_IN_USE, "a job holds the old module, so the node's driver cannot load")
    elif node.driver_missing:
        yield on(node, NO_DRIVER, "the node has no allocatable GPU, and no driver of the operator's")
    elif node.activity or not (node.driver_trouble or node.gpus_missing):
        return  # Whoever is at work on it is named by `upgraders`.
    elif _is_starting(node, now):
        yield on(node, STARTING, "the node offers no GPU yet, as its driver or operands are still starting")
    else:
        yield on(node, NO_WORKING_GPU, "the node has no working driver, or no allocatable GPU")


def _is_down_unattended(node: NodeView, now: float) -> bool:
    """For longer than a reboot takes, with no cordon or mark to show that someone knows."""
    if node.taken or node.has_skip_taint or (node.cordoned and not node.cordoned_by_fence):
        return False
    added = (each.get("timeAdded") for each in objects.taints(node.obj) if each["key"] in _NOT_READY_TAINTS)
    return now - min(filter(None, map(objects.seconds, added)), default=now) > REBOOT_SECONDS


def _is_starting(node: NodeView, now: float) -> bool:
    """As a node that has just joined is. A pod that crashes, or cannot pull its image, is not starting."""
    unready = [pod for _, pod in node.operands if not pod.ready]
    are_new = all(not (pod.trouble or pod.restarts) and now < pod.created + START_SECONDS for pod in unready)
    return bool(unready) and are_new and not _has_lost_a_validated_driver(node)


def _has_lost_a_validated_driver(node: NodeView) -> bool:
    """A validator's main container starts only once the driver works, so that driver had finished starting."""
    validated_at = max((pod.started or 0 for pod in health.validators(node) if pod.ready), default=0)
    return any(not pod.ready and pod.started and pod.started <= validated_at for pod in health.driver_pods(node))


def _at_risk(node: NodeView) -> Iterator[Finding]:
    if node.orphans:
        yield on(node, ORPHANED_DRIVER, "the node's driver pod is orphaned, so nothing would recreate it")
    if pod := stray_unloader(node):
        text = (
            f"pod {pod.key} keeps trying to unload the node's driver, as after a cordon, and will as soon as its "
            "jobs end. Deleting that pod calls this off"
        )
        yield on(node, UNLOADING, text, f"kubectl delete pod -n {pod.namespace} {pod.name}")


def _kept_back(fleet: Fleet, node: NodeView) -> Iterator[Finding]:
    for state in unsupported.states(fleet, node):
        text = f"{state}. Give such nodes a driver of their own. If its GPU can run this one after all, say so"
        yield on(node, UNSUPPORTED_GPU, text, unsupported.override_command(ANY_NODE))
    if pinning.is_withheld(node):
        text = "a driver that has failed is kept off the node, until that change is undone, replaced or retried"
        yield on(node, FAILED_DRIVER_KEPT_OFF, text, "gpuguard status")
    if held := holds.held(node.obj):
        text = (
            f"Node Feature Discovery dropped {holds.listed(sorted(held))}. Losing that would stop the driver, so "
            f"gpuguard keeps it for {fleet.snapshot.settings.label_hold.grace}, and after that while a GPU workload "
            "runs. Look for NFD's worker"
        )
        its_pods = f"kubectl get pods -A --field-selector spec.nodeName={ANY_NODE}"
        yield on(node, LABELS_HELD, text, its_pods, since=min(held.values()))


def _mixed_os(fleet: Fleet) -> Iterator[Finding]:
    for daemon in fleet.snapshot.daemons.values():
        if daemon.operand.os and (odd := platforms.odd_ones(daemon, fleet.nodes)):
            text = (
                f"the node runs another OS release than most nodes of {daemon.name}, whose one image is for "
                f"{daemon.operand.os} and rolls to no other. Bring it in line, or give each release its own driver"
            )
            yield Finding(MIXED_OS, text, (f"kubectl get nodes -L {nfd.OS_ID},{nfd.OS_VERSION}",), tuple(odd))
