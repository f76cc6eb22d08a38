"""What we keep of each object. Leaving out heartbeats and counters also keeps them from waking anything."""

import sys
from collections.abc import Callable

import orjson

from gpuguard.basics import objects
from gpuguard.basics.objects import Obj
from gpuguard.cluster import batch_jobs, cordons, kueue, pauses, pods
from gpuguard.cluster.pods import Pod
from gpuguard.vendors import VENDORS

LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
MAX_UNTRUSTED_BYTES = 65536  # Several times the largest operand.
_NODE_INFO = ("bootID", "kernelVersion", "kubeletVersion", "osImage")
_OF_MOVES = {"Namespace", *(kind.kind for kind in pauses.CUSTOM_KINDS)}
_VENDOR_OF = {kind.kind: vendor for vendor in VENDORS.values() for kind in (*vendor.owner_kinds, *vendor.support_kinds)}


def kept(obj: Obj) -> Obj | Pod:
    return pods.read(obj) if obj["kind"] == "Pod" else trimmed(obj)


def unless_huge(daemon_set: Obj, is_trusted: Callable[[Obj], bool]) -> Obj | None:
    """One that is not trusted yet may be an operand, whose operator has still to be heard from. A huge one is not."""
    return daemon_set if len(orjson.dumps(daemon_set)) <= MAX_UNTRUSTED_BYTES or is_trusted(daemon_set) else None


def trimmed(obj: Obj) -> Obj:
    if obj["kind"] == "Job":
        return batch_jobs.outline(obj)
    if obj["kind"] in _OF_MOVES:
        return pauses.trimmed(obj)
    metadata = objects.without(obj["metadata"], "managedFields")
    if LAST_APPLIED in objects.annotations(obj):
        metadata["annotations"] = objects.without(metadata["annotations"], LAST_APPLIED)
    cordon_writers = cordons.managed_fields(obj)
    obj = obj | {"metadata": metadata}
    match obj["kind"]:
        case "Node":
            return _node(obj, cordon_writers)
        case "DaemonSet":
            return _unversioned(obj, spec=obj["spec"])
        case "RuntimeClass" | "PriorityClass":
            return {"kind": obj["kind"], "metadata": {"name": metadata["name"]}}
        case kueue.KIND:
            return kueue.trimmed(obj)
        case "ResourceSlice":
            spec = obj["spec"]
            summary = {"driver": spec["driver"], "nodeName": spec.get("nodeName"), "any": bool(spec.get("devices"))}
            return _unversioned(obj, spec=summary)
        case "ResourceClaim":
            results = objects.dig(obj, "status", "allocation", "devices", "results", default=[])
            devices = [{"driver": result["driver"], "pool": result["pool"]} for result in results]
            return _unversioned(obj, status={"allocation": {"devices": {"results": devices}}})
        case kind if kind in _VENDOR_OF:
            return _unversioned(obj, spec=obj.get("spec", {}), status=_VENDOR_OF[kind].relevant_status(obj))
    return obj


def _node(node: Obj, cordon_writers: list[Obj]) -> Obj:
    if cordon_writers:
        node["metadata"]["managedFields"] = cordon_writers
    status = node.get("status", {})
    info = status.get("nodeInfo", {})
    node["metadata"]["labels"] = {sys.intern(key): sys.intern(value) for key, value in objects.labels(node).items()}
    node["metadata"]["annotations"] = {key: sys.intern(value) for key, value in objects.annotations(node).items()}
    return _unversioned(
        node,
        spec=node.get("spec", {}),
        status={
            "allocatable": {name: amount for name, amount in status.get("allocatable", {}).items() if "/" in name},
            "conditions": [{"type": "Ready", "status": str(objects.is_ready(node))}],
            "nodeInfo": {field: info.get(field, "") for field in _NODE_INFO},
        },
    )


def _unversioned(obj: Obj, **fields: Obj) -> Obj:
    metadata = objects.without(obj["metadata"], "resourceVersion")
    return {"apiVersion": obj["apiVersion"], "kind": obj["kind"], "metadata": metadata, **fields}
