"""The deletions that take a driver from nodes which need it: of its DaemonSet, a revision or the vendor's resource."""

from collections.abc import Mapping, Sequence

from gpuguard.admission import pinning
from gpuguard.api.settings import Settings
from gpuguard.basics import objects, words
from gpuguard.basics.objects import Obj
from gpuguard.cluster import operands, selectors, stand_ins
from gpuguard.cluster.daemons import REVISION_LABEL
from gpuguard.cluster.nodes import NodeView
from gpuguard.rollout.state import policies
from gpuguard.vendors import VENDORS, vendor_of
from gpuguard.vendors.base import Resources
from gpuguard.vendors.rules import Violation


def violation(daemon_set: Obj, cluster: Resources, settings: Settings) -> Violation | None:
    """Whether an operator is about to delete a precompiled driver that is still needed.

    The operator takes "no pod desired" for "stale", which is also true of a DaemonSet whose nodes are only tainted. A
    denial can abort its whole sync, so anything short of proof passes.
    """
    operand = operands.recognise(daemon_set, settings)
    if not operand or not operand.kernel or objects.is_deleting(daemon_set):
        return None
    vendor = VENDORS[operand.vendor]
    owner = vendor.owner_of(daemon_set, cluster)
    if not owner or not vendor.still_wants(owner, daemon_set):
        return None
    nodes = nodes_served(daemon_set, cluster)
    if not nodes:
        return None
    first = min(nodes)
    who = f"node {words.some(sorted(nodes), 1)} still {'needs' if len(nodes) == 1 else 'need'}"
    return Violation(
        ("metadata", "name"),
        objects.name(daemon_set),
        consequence=f"{who} this driver for kernel {operand.kernel}, and the operator would only create it again",
        fix=f"see what keeps the driver's pod away: kubectl describe node {first}",
    )


def nodes_served(daemon_set: Obj, cluster: Resources) -> dict[str, Obj]:
    nodes = cluster.get("Node", {}).items()
    return {name: node for name, node in nodes if selectors.daemon_set_matches(daemon_set, node)}


def pin_violation(daemon_set: Obj, newest: Sequence[Obj], cluster: Resources) -> Violation | None:
    """Whether a pin needs a revision that would go with the DaemonSet. `newest` has those that match its template.

    The operator makes the DaemonSet again with the newest template alone, so there would be nothing else to give.
    """
    holding = sorted(policy for policy, held in _held_back_on(daemon_set, newest, cluster).items() if held)
    if not holding:
        return None
    consequence = (
        f"policy {words.some(holding, 1)} keeps nodes on an earlier revision, which would go with it, "
        "so every node would get the newest at once, even if that is unapproved or has failed"
    )
    return Violation(("metadata", "name"), objects.name(daemon_set), consequence=consequence)


def revision_violation(revision: Obj, daemon_set: Obj, newest: Sequence[Obj], cluster: Resources) -> Violation | None:
    """Whether a pin needs this one revision. Kubernetes makes the newest again by itself, and no other."""
    hash_ = objects.labels(revision).get(REVISION_LABEL)
    holding = sorted(policy for policy, held in _held_back_on(daemon_set, newest, cluster).items() if hash_ in held)
    if not holding:
        return None
    consequence = (
        f"policy {words.some(holding, 1)} keeps nodes on this revision, "
        "so each new pod there would get the newest, even if that is unapproved or has failed"
    )
    return Violation(("metadata", "name"), objects.name(revision), consequence=consequence)


def _held_back_on(daemon_set: Obj, newest: Sequence[Obj], cluster: Resources) -> dict[str, set[str]]:
    """By policy, the hashes of the earlier revisions that it pins."""
    hashes, uid = {objects.labels(revision).get(REVISION_LABEL, "") for revision in newest}, objects.uid(daemon_set)
    return {policy.name: pinning.pinned_revisions([policy], uid) - hashes for policy in policies.stored(cluster)}


def nodes_on_its_driver(owner: Obj, cluster: Resources, settings: Settings) -> dict[str, Obj]:
    """The nodes whose GPUs stop working once this vendor's resource is gone."""
    vendor = vendor_of(owner)
    if vendor is None or objects.is_deleting(owner):
        return {}
    owned = (
        each for each in cluster.get("DaemonSet", {}).values() if objects.controller_uid(each) == objects.uid(owner)
    )
    drivers = [each for each in owned if (operand := operands.identify(each, settings)) and operand.is_disruptive]
    return {
        name: node
        for name, node in cluster.get("Node", {}).items()
        if vendor.is_assigned(node, owner) or any(selectors.daemon_set_matches(each, node) for each in drivers)
    }


def runs_on_its_driver(pod: Obj, owner: Obj, nodes: Mapping[str, Obj], settings: Settings) -> bool:
    """Whether a pod is a GPU workload on one of `nodes_on_its_driver`. Any DRA claim may be for a GPU."""
    node, vendor = nodes.get(objects.dig(pod, "spec", "nodeName", default="")), vendor_of(owner)
    if node is None or vendor is None:
        return False
    known = stand_ins.pod_or_gpu_user(pod)
    return not known.is_daemon and NodeView(node, (), {}, {}, neighbours=settings.neighbours).uses(known, vendor)


def owner_violation(owner: Obj, nodes: Mapping[str, Obj], workloads: Sequence[Obj] | None) -> Violation | None:
    """`owner` owns the driver's pods: it is the vendor's resource, or the DaemonSet.

    `workloads` has some of those that run on its driver. With None they are unknown, and so there may be any.
    """
    if workloads is not None and not workloads:
        return None
    if workloads:
        harmed = f"under GPU workloads such as {words.some(sorted(map(objects.key, workloads)))}"
    else:
        harmed = "and gpuguard could not rule out in time that GPU workloads run there"
    consequence = f"deleting it takes the driver from {words.counted(len(nodes), 'node')} at once, {harmed}"
    return Violation(("metadata", "name"), objects.name(owner), consequence=consequence)
