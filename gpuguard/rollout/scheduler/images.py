"""Why a kernel module's new image is not known to exist yet, and whether time will mend that."""

import shlex

from gpuguard.api import names
from gpuguard.api.names import Task
from gpuguard.basics import messages, objects
from gpuguard.cluster.pods import Pod, describe, logs
from gpuguard.rollout.fleet import Fleet
from gpuguard.vendors.base import Module

_OPENSHIFT_REGISTRY = "image-registry.openshift-image-registry.svc:5000"
PENDING_SECONDS = 900  # Enough for a new node to join, or a builder's image to be pulled.


def why_unproven(fleet: Fleet, module: Module) -> str:
    pods = builds(fleet, module)
    if building := next((pod for pod in pods if not pod.finished), None):
        if building.trouble:
            return messages.run(f"the build of image {module.image} is in {building.trouble}", describe(building))
        if building.phase == "Pending":
            return _pending(f"image {module.image} is to be built", building)
        reason = messages.see(f"pod {building.key} is building image {module.image}", logs(building))
        return messages.typed(messages.Kind.UNDER_WAY, reason)
    unknown = f"image {module.image} is not known to exist yet"
    probe = fleet.derived(_probe, module.image or "")
    if probe and not (probe.trouble or probe.finished):
        return _pending(unknown, probe)
    if probe is None or probe.trouble not in ("ErrImagePull", "ImagePullBackOff"):
        every_probe = f"kubectl describe pods -n {fleet.snapshot.namespace} -l {names.TASK}={Task.PROBE_IMAGE}"
        return messages.run(unknown, every_probe)
    if failed := next((pod for pod in pods if pod.phase == "Failed"), None):
        return messages.see(f"{unknown}, and a build has failed", logs(failed))
    return messages.see(f"{unknown}, because its pull fails", describe(probe)) + _way_to_credentials(fleet, module)


def builds(fleet: Fleet, module: Module) -> list[Pod]:
    """The pods that build or sign a module for this kernel. They do not tell which version."""
    pods = fleet.snapshot.builds.get(objects.namespace(module.owner), {}).values()
    return [pod for pod in pods if module.build_labels.items() <= pod.labels.items() and not pod.terminating]


def is_being_checked(fleet: Fleet, module: Module) -> bool:
    return bool(fleet.derived(_probe, module.image or "") or builds(fleet, module))


def _probe(fleet: Fleet, image: str) -> Pod | None:
    nodes = (node for node in fleet.nodes if any(module.image == image for module in node.modules.values()))
    return next(
        (pod for node in nodes for pod in node.tasks if pod.task == Task.PROBE_IMAGE and not pod.terminating), None
    )


def _way_to_credentials(fleet: Fleet, module: Module) -> str:
    """A probe runs in our namespace: whoever may make pods in the operator's can borrow its accounts."""
    ours, theirs = fleet.snapshot.namespace, objects.namespace(module.owner)
    if module.pull_secret:
        secret = shlex.quote(module.pull_secret)
        copy = (
            f"kubectl get secret {secret} -n {theirs} -o jsonpath='{{.data.\\.dockerconfigjson}}' | base64 -d | "
            f"kubectl create secret docker-registry {secret} -n {ours} --from-file=.dockerconfigjson=/dev/stdin"
        )
        needed = f". If it is there, the probe needs the Secret {theirs}/{module.pull_secret} in {ours}"
        return messages.offer(f"{needed}. To copy it", copy)
    registry, _, path = (module.image or "").partition("/")
    if registry == _OPENSHIFT_REGISTRY:
        account = f"system:serviceaccount:{ours}:{fleet.snapshot.settings.install.name}-node-task"
        grant = ["oc", "policy", "add-role-to-user", "system:image-puller", account, "-n", path.partition("/")[0]]
        return messages.offer(". If it is there, let the probe pull it", shlex.join(grant))
    return ""


def _pending(what: str, pod: Pod) -> str:
    state = "has not started" if pod.bound else "is not scheduled"
    reason = messages.see(f"{what}, and pod {pod.key} {state}", describe(pod))
    return messages.typed(messages.Kind.UNDER_WAY, reason, until=pod.created + PENDING_SECONDS)
