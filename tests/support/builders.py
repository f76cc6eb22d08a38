"""The least Kubernetes objects that the rollout's decisions can work on."""

from basics import objects
from policy.cluster import diff, pods

DRIVER, VALIDATOR = "driver", "operator-validator"

kept = pods.of


def switch(operand):
    return f"nvidia.com/gpu.deploy.{operand}"


def patched(obj, patch):
    """Apply a JSON merge patch."""
    result = dict(obj)
    for key, value in patch.items():
        if value is None:
            result.pop(key, None)
        else:
            result[key] = patched(result.get(key, {}), value) if isinstance(value, dict) else value
    return result


def owned_by(kind, name, api_version="apps/v1", uid=None):
    return [{"apiVersion": api_version, "kind": kind, "name": name, "uid": uid or f"uid-{name}", "controller": True}]


def made(api_version, kind, name, metadata=None, **fields):
    metadata = {"name": name, "uid": f"uid-{name}"} | (metadata or {})
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}


def cluster_policy(**driver):
    return made("nvidia.com/v1", "ClusterPolicy", "cluster-policy", spec={"driver": driver})


def policy(name="default", **spec):
    return made("gpuguard.io/v1alpha1", "GPURolloutPolicy", name, spec=spec)


def rollout(name, spec):
    return made("gpuguard.io/v1alpha1", "GPURollout", name, spec=spec.as_json())


def node(name, model="H100", kernel="6.8", labels=None, **spec):
    own = {"nvidia.com/gpu.present": "true", "nvidia.com/gpu.product": model}
    own |= {switch(DRIVER): "true", switch(VALIDATOR): "true"}
    status = {
        "conditions": [{"type": "Ready", "status": "True"}],
        "allocatable": {"nvidia.com/gpu": "8"},
        "nodeInfo": {"bootID": "boot-1", "kernelVersion": kernel},
    }
    return made("v1", "Node", name, {"labels": own | (labels or {})}, spec=spec, status=status)


def template(operand, version):
    container = {"name": "main", "image": f"nvidia/{operand}:{version}"}
    return {"metadata": {}, "spec": {"nodeSelector": {switch(operand): "true"}, "containers": [container]}}


def daemon_set(operand, version):
    metadata = {"namespace": "op", "ownerReferences": owned_by("ClusterPolicy", "cluster-policy", "nvidia.com/v1")}
    return made("apps/v1", "DaemonSet", operand, metadata, spec={"template": template(operand, version)})


def revision(operand, version, number):
    metadata = {"labels": {"controller-revision-hash": version}, "ownerReferences": owned_by("DaemonSet", operand)}
    data = {"spec": {"template": template(operand, version)}}
    return made("apps/v1", "ControllerRevision", f"{operand}-{version}", metadata, data=data, revision=number)


def pod(name, node, created=0, ready=True, metadata=None, spec=None):
    at = objects.timestamp(created)
    status = {
        "phase": "Running",
        "startTime": at,
        "conditions": [{"type": "Ready", "status": str(ready)}],
        "containerStatuses": [{"name": "main", "restartCount": 0, "state": {"running": {"startedAt": at}}}],
    }
    metadata = {"namespace": "jobs", "creationTimestamp": at, "ownerReferences": owned_by("Job", "job")} | (
        metadata or {}
    )
    spec = diff.merged({"nodeName": node, "containers": [{"name": "main"}]}, spec or {})
    return made("v1", "Pod", name, metadata, spec=spec, status=status)


def operand_pod(operand, node, version, created=0, ready=True, serial=0):
    metadata = {
        "namespace": "op",
        "labels": {"controller-revision-hash": version},
        "ownerReferences": owned_by("DaemonSet", operand),
    }
    return pod(f"{operand}-{node}-{serial}", node, created, ready, metadata, template(operand, version)["spec"])


def asking(resource, amount=1):
    return [{"name": "main", "resources": {"limits": {resource: str(amount)}}}]


def job(name, node, gpus=1, started=0, **metadata):
    return pod(name, node, started, metadata=metadata, spec={"containers": asking("nvidia.com/gpu", gpus)})


def task(kind, node, finished):
    name = objects.name(node)
    labels = {"gpuguard.io/task": str(kind)}
    metadata = {
        "namespace": "gpuguard",
        "labels": labels,
        "ownerReferences": owned_by("Node", name, "v1", objects.uid(node)),
    }
    return patched(
        pod(f"task-{kind}-{name}", name, metadata=metadata), {"status": {"phase": "Succeeded"} if finished else {}}
    )
