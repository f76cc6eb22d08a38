"""Users' GPU workloads."""

from basics.objects import Kind, Obj
from kube.resources import JOBS, PODS, REPLICA_SETS
from sandbox.sim import objects

NAMESPACE = "jobs"
OWNER_LABEL = "sandbox.gpuguard.io/job"


def pod_spec(*, resource: str, gpus: int, claim: str | None, empty_dir: str | None) -> Obj:
    container: Obj = {"name": "main", "image": "registry.example/train:1"}
    spec: Obj = {"containers": [container]}
    if claim:
        spec["resourceClaims"] = [{"name": "gpu", "resourceClaimTemplateName": claim}]
        container["resources"] = {"claims": [{"name": "gpu"}]}
    elif gpus:
        container["resources"] = {"limits": {resource: str(gpus)}}
    if empty_dir:
        spec["volumes"] = [{"name": "scratch", "emptyDir": {"disk": {}, "memory": {"medium": "Memory"}}[empty_dir]}]
    return spec


def manifests(kind: str | None, name: str, count: int, template: Obj) -> list[tuple[Kind, Obj]]:
    """What to create for `count` pods under an owner of this kind, or under none."""
    selector = {OWNER_LABEL: name}
    template = objects.merge(template, {"metadata": {"labels": selector}})
    metadata = {"name": name, "namespace": NAMESPACE}
    if kind == "ReplicaSet":
        spec = {"replicas": count, "selector": {"matchLabels": selector}, "template": template}
        return [(REPLICA_SETS, {"metadata": metadata, "spec": spec})]
    if kind == "Job":
        template = objects.merge({"spec": {"restartPolicy": "Never"}}, template)
        return [(JOBS, {"metadata": metadata, "spec": {"parallelism": count, "template": template}})]
    names = [name] if count == 1 else [f"{name}-{index}" for index in range(count)]
    return [(PODS, objects.merge(template, {"metadata": {**metadata, "name": each}})) for each in names]
