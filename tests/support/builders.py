"""The least Kubernetes objects that the decisions can work on. `fleets` assembles them."""

from gpuguard.basics import objects
from gpuguard.cluster import diff, pods
from gpuguard.rollout.in_memory import patched
from gpuguard.vendors.amd import names as amd

DRIVER, VALIDATOR = "driver", "operator-validator"

kept = pods.read


def switch(operand):
    return f"nvidia.com/gpu.deploy.{operand}"


def owned_by(kind, name, api_version="apps/v1", uid=None):
    return [{"apiVersion": api_version, "kind": kind, "name": name, "uid": uid or f"uid-{name}", "controller": True}]


def child_of(owner):
    return {"ownerReferences": owned_by(owner["kind"], objects.name(owner), owner["apiVersion"], objects.uid(owner))}


def made(api_version, kind, name, metadata=None, **fields):
    metadata = {"name": name, "uid": f"uid-{name}"} | (metadata or {})
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}


def cluster_policy(**driver):
    return made("nvidia.com/v1", "ClusterPolicy", "cluster-policy", spec={"driver": driver})


def device_config(namespace, name, **driver):
    spec = {"driver": {"enable": True, **driver}}
    return made(amd.DEVICE_CONFIG.api_version, "DeviceConfig", name, {"namespace": namespace}, spec=spec)


def loaded_module(node, image, **entry):
    modules = [entry | {"config": {"containerImage": image}}] if image else []
    return made(amd.NODE_MODULES.api_version, amd.NODE_MODULES.kind, node, status={"modules": modules})


def policy(name="default", **spec):
    """Most tests are about what a drain does, so it evicts unless it says otherwise."""
    return made("gpuguard.io/v1alpha1", "GPURolloutPolicy", name, spec={"strategy": "Evict"} | spec)


def rollout(name, spec):
    return made("gpuguard.io/v1alpha1", "GPURollout", name, spec=spec.as_json())


def readiness(ready):
    return {"conditions": [{"type": "Ready", "status": str(ready)}]}


def node(name, model="H100", kernel="6.8", labels=None, **spec):
    own = {"nvidia.com/gpu.present": "true", "nvidia.com/gpu.product": model}
    own |= {switch(DRIVER): "true", switch(VALIDATOR): "true"}
    status = {
        **readiness(True),
        "allocatable": {"nvidia.com/gpu": "8"},
        "nodeInfo": {"bootID": "boot-1", "kernelVersion": kernel},
    }
    return made("v1", "Node", name, {"labels": own | (labels or {})}, spec=spec, status=status)


def template(operand, version):
    container = {"name": "main", "image": f"nvidia/{operand}:{version}"}
    return {"metadata": {}, "spec": {"nodeSelector": {switch(operand): "true"}, "containers": [container]}}


def daemon_set(operand, version, owner=None, namespace="op"):
    metadata = child_of(owner or cluster_policy()) | {"namespace": namespace}
    return made("apps/v1", "DaemonSet", operand, metadata, spec={"template": template(operand, version)})


def revision(operand, version, number, of=None):
    of = of or daemon_set(operand, version)
    metadata = child_of(of) | {"labels": {"controller-revision-hash": version}}
    data = {"spec": {"template": of["spec"]["template"]}}
    return made("apps/v1", "ControllerRevision", f"{operand}-{version}", metadata, data=data, revision=number)


def pod(name, node, created=0, ready=True, metadata=None, spec=None):
    at = objects.timestamp(created)
    status = {
        "phase": "Running",
        "startTime": at,
        **readiness(ready),
        "containerStatuses": [{"name": "main", "restartCount": 0, "state": {"running": {"startedAt": at}}}],
    }
    metadata = {"namespace": "jobs", "creationTimestamp": at, "ownerReferences": owned_by("Job", "job")} | (
        metadata or {}
    )
    spec = diff.merged({"nodeName": node, "containers": [{"name": "main"}]}, spec or {})
    return made("v1", "Pod", name, metadata, spec=spec, status=status)


def operand_pod(operand, node, version, created=0, ready=True, serial=0, of=None):
    of = of or daemon_set(operand, version)
    labels = objects.labels(of["spec"]["template"]) | {"controller-revision-hash": version}
    metadata = child_of(of) | {"namespace": objects.namespace(of), "labels": labels}
    return pod(f"{operand}-{node}-{serial}", node, created, ready, metadata, of["spec"]["template"]["spec"])


def asking(resource, amount=1):
    return [{"name": "main", "resources": {"limits": {resource: str(amount)}}}]


def job(name, node, gpus=1, started=0, **metadata):
    containers = asking("nvidia.com/gpu", gpus) if gpus else [{"name": "main"}]
    return pod(name, node, started, metadata=metadata, spec={"containers": containers})


def task(kind, node, finished):
    name = objects.name(node)
    metadata = child_of(node) | {"namespace": "gpuguard", "labels": {"gpuguard.io/task": str(kind)}}
    return patched(
        pod(f"task-{kind}-{name}", name, metadata=metadata), {"status": {"phase": "Succeeded"} if finished else {}}
    )
