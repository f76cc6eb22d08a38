"""What the snapshot shows of a pin that is not being applied."""

from collections.abc import Iterator

from gpuguard.admission import backstop
from gpuguard.basics import objects
from gpuguard.basics.objects import Obj
from gpuguard.cluster import daemons
from gpuguard.cluster.daemons import OperandDaemonSet
from gpuguard.cluster.nodes import NodeView
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.state import pins

WHY_REFUSED = "The API server refuses a driver that is being held back, and only the webhook can give the earlier one"


def pinned(fleet: Fleet) -> Iterator[tuple[OperandDaemonSet, list[NodeView]]]:
    """Each DaemonSet that a policy pins, with its nodes under those policies."""
    for daemon in fleet.snapshot.daemons.values():
        governed = (node for policy in backstop.pins_on(fleet, daemon) for node in fleet.governed[policy])
        if nodes := [node for node in governed if daemon in node.wanted]:
            yield daemon, nodes


def refused_nodes(fleet: Fleet) -> list[NodeView]:
    """The nodes that lack a driver pod, and get none without the webhook."""
    rules = backstop.wanted(fleet)
    return [
        node for node in fleet.nodes if any(rules.refuses(node, each) for each in node.derived(backstop.missing_on))
    ]


def without_their_revision(fleet: Fleet) -> list[NodeView]:
    """The nodes that are pinned to a revision that Kubernetes no longer has."""
    return [
        node
        for daemon, nodes in pinned(fleet)
        for node in nodes
        if (revision := pins.for_new_pod(node, objects.uid(daemon.obj)))
        and (revision in daemon.lost or revision not in daemon.fingerprints)
    ]


def next_pod(daemon: OperandDaemonSet, node: NodeView) -> Obj:
    """The pod that Kubernetes would make for the node now."""
    daemon = backstop.as_stored(daemon)
    template, generation = daemon.template, daemon.obj["metadata"].get("generation", 1)
    labels = {daemons.REVISION_LABEL: daemon.current or "", "pod-template-generation": str(generation)}
    owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": daemon.name, "uid": objects.uid(daemon.obj)}
    metadata = {
        "generateName": f"{daemon.name}-",
        "namespace": daemon.namespace,
        "labels": {**objects.labels(template), **labels},
        "annotations": objects.annotations(template),
        "ownerReferences": [owner | {"controller": True}],
    }
    this_node = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node.name]}]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [this_node]}}}
    return {"metadata": metadata, "spec": template["spec"] | {"affinity": affinity}}
