"""The task pods of a rollout."""

import copy

from gpuguard.api.names import Task
from gpuguard.api.record import Rollout
from gpuguard.api.spec import Hook, Verify
from gpuguard.basics import objects
from gpuguard.basics.objects import Obj
from gpuguard.cluster import readiness
from gpuguard.cluster.nodes import NodeView
from gpuguard.controller.cluster.context import Context
from gpuguard.controller.host import pods as host_pods
from gpuguard.rollout.drain.last_check import LastCheck
from gpuguard.vendors.base import Module

_NOBODY = 65534
_PLACEMENT = ("nodeName", "schedulerName", "topologySpreadConstraints")


def reboot(context: Context, node: NodeView, boot_id: str, check: LastCheck | None = None) -> Obj:
    return host_pods.reboot(context.settings, context.namespace, node.name, boot_id, check)


def clear_files(context: Context, node: NodeView) -> Obj:
    removal = next(filter(None, (readiness.removable(node, vendor) for vendor in node.vendors)))
    return host_pods.clear_files(context.settings, context.namespace, node.name, *removal)


def verify(context: Context, node: NodeView, test: Verify) -> Obj:
    return _from_template(context, node, Task.VERIFY, test.template)


def hook(context: Context, node: NodeView, task: Task, wanted: Hook, rollout: Rollout) -> Obj:
    environment = {
        "GPUGUARD_NODE": node.name,
        "GPUGUARD_ROLLOUT": rollout.name,
        "GPUGUARD_DRIVER": rollout.spec.to_version,
    }
    # The kubelet would expand $(NAME).
    variables = [{"name": name, "value": value.replace("$", "$$")} for name, value in environment.items()]
    pod = _from_template(context, node, task, wanted.template)
    for container in objects.containers(pod["spec"]):
        container["env"] = [*variables, *(container.get("env") or ())]
    return pod


def _from_template(context: Context, node: NodeView, task: Task, template: Obj) -> Obj:
    """The scheduler has to bind it, since nothing else allocates a DRA claim."""
    pod = host_pods.pinned(context.settings, context.namespace, node.name, task, copy.deepcopy(template["spec"]))
    pod["metadata"]["labels"] = {**objects.labels(template), **objects.labels(pod)}
    pod["metadata"]["annotations"] = objects.annotations(template)
    here = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node.name]}]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [here]}}}
    pod["spec"] = {key: value for key, value in pod["spec"].items() if key not in _PLACEMENT} | {"affinity": affinity}
    return pod


def probe_image(context: Context, node: NodeView, module: Module) -> Obj:
    """A pod that only has the kubelet pull the image. It does not matter whether the command then runs."""
    secrets = filter(None, (*context.settings.install.image_pull_secrets, module.pull_secret))
    container = {
        "name": "probe",
        "image": module.image,
        "command": ["true"],
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "runAsNonRoot": True,
            "runAsUser": _NOBODY,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    spec = {"containers": [container], "imagePullSecrets": [{"name": secret} for secret in secrets]}
    return host_pods.pinned(context.settings, context.namespace, node.name, Task.PROBE_IMAGE, spec)
