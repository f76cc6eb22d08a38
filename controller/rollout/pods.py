"""The task pods of a rollout."""

from basics import objects
from basics.objects import Obj
from controller.cluster.context import Context
from controller.host import pods as host_pods
from policy.cluster.nodes import NodeView
from policy.names import Task
from policy.rollout.last_check import LastCheck
from policy.rollout.spec import Verify
from policy.upkeep import readiness
from vendors.base import Module

_NOBODY = 65534


def reboot(context: Context, node: NodeView, boot_id: str, check: LastCheck | None = None) -> Obj:
    return host_pods.reboot(context.settings, context.namespace, node.name, boot_id, check)


def clear_files(context: Context, node: NodeView) -> Obj:
    removal = next(filter(None, (readiness.removable(node, vendor) for vendor in node.vendors)))
    return host_pods.clear_files(context.settings, context.namespace, node.name, *removal)


def verify(context: Context, node: NodeView, test: Verify) -> Obj:
    pod = host_pods.pinned(context.settings, context.namespace, node.name, Task.VERIFY, test.template["spec"])
    pod["metadata"]["labels"] = {**objects.labels(test.template), **objects.labels(pod)}
    pod["metadata"]["annotations"] = objects.annotations(test.template)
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
