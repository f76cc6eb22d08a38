"""What our marks on nodes do to other programs, where we cannot avoid it."""

import itertools
from collections.abc import Iterator, Sequence

from gpuguard.api import names
from gpuguard.basics import objects
from gpuguard.basics.objects import Obj
from gpuguard.cluster import marks
from gpuguard.cluster.pods import Pod
from gpuguard.cluster.snapshot import Snapshot
from gpuguard.explain.findings.base import WHY, Finding, Inspection, Kind, Level
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.state import cordoned, fences

AUTOSCALER = Kind("AutoscalerCopiesOurTaint", Level.ADVICE, "side-effects")
KARPENTER = Kind("KarpenterMisreadsSteering", Level.ADVICE, "side-effects")
DATABASE = Kind("DatabaseMovesAtACordon", Level.ADVICE, "side-effects")

_AUTOSCALER = "cluster-autoscaler"
_MAX_AUTOSCALERS = 4  # Any team can give a pod that name, and each is looked up.


def autoscaler_pods(snapshot: Snapshot) -> list[Pod]:
    """Cluster Autoscaler's, as its manifests and its chart name them. A cloud may run it out of sight."""
    pods = (pod for node in snapshot.nodes() for pod in node.pods if _AUTOSCALER in pod.name and not pod.finished)
    return sorted(pods, key=lambda pod: pod.namespace not in snapshot.trust.namespaces)[:_MAX_AUTOSCALERS]


def check(inspection: Inspection) -> Iterator[Finding]:
    yield from _autoscaler(inspection.fleet, inspection.autoscalers)
    yield from _karpenter(inspection.fleet)
    yield from _databases(inspection.fleet)


def _autoscaler(fleet: Fleet, autoscalers: Sequence[Obj]) -> Iterator[Finding]:
    governed = (node for nodes in fleet.governed.values() for node in nodes)
    for key in sorted({node.fence_taint["key"] for node in governed} - {names.FENCE_TAINT["key"]}):
        if unaware := [pod for pod in autoscalers if _is_autoscaler(pod) and key not in _ignored_taints(pod)]:
            message = (
                f"Cluster Autoscaler may take a node with the taint {key} as the pattern for its group, "
                f"and then adds no node to it. Give these the argument --status-taint={key}"
            )
            command = f"kubectl get deployments -n {objects.namespace(unaware[0])}"
            yield Finding(AUTOSCALER, message, (command,), objects=tuple(map(objects.key, unaware)))


def _is_autoscaler(pod: Obj) -> bool:
    """As opposed to the operator that installs it on OpenShift."""
    return "operator" not in objects.name(pod)


def _ignored_taints(pod: Obj) -> set[str]:
    containers = objects.containers(pod["spec"])
    arguments = [
        each for container in containers for each in (*container.get("command", ()), *container.get("args", ()))
    ]
    parts = " ".join(arguments).replace("=", " ").split()
    flags = ("status-taint", "startup-taint", "ignore-taint")
    return {value for flag, value in itertools.pairwise(parts) if flag.lstrip("-") in flags}


def _karpenter(fleet: Fleet) -> Iterator[Finding]:
    if not any(marks.is_karpenters(node.obj) for node in fleet.snapshot.nodes()):
        return
    for name, nodes in fleet.governed.items():
        if fleet.policies[name].spec.drain.steer and (
            steered := [n.name for n in nodes if not marks.is_karpenters(n.obj)]
        ):
            message = (
                f"policy {name} steers new pods away from these with a PreferNoSchedule taint. Karpenter takes that "
                "for NoSchedule, and may launch GPU nodes while GPUs are free. If it can launch any, turn steering off"
            )
            command = objects.patch_command(fleet.policies[name].obj, {"drain": {"steer": False}})
            yield Finding(KARPENTER, message, (command,), tuple(steered))


def _databases(fleet: Fleet) -> Iterator[Finding]:
    for name, nodes in fleet.governed.items():
        hosts = [node for node in nodes if cordoned.moves_a_database(node)]
        by_visit = [] if fleet.policies[name].spec.windows else [n for n in hosts if any(v.cordons for v in n.vendors)]
        if by_visit:
            message = (
                "CloudNativePG moves its primary off a node as soon as that is cordoned, as each of these will be in "
                f"its turn. Policy {name} has no windows, so that can happen at any hour"
            )
            edit = f"kubectl edit gpurolloutpolicy {name}"
            yield Finding(DATABASE, message, (edit,), tuple(node.name for node in by_visit))
        if by_fence := [node.name for node in hosts if fences.why_cordoned(node)]:
            message = "the fence of these has to be a cordon, so CloudNativePG may move its primary outside any window"
            yield Finding(DATABASE, message, (WHY,), tuple(by_fence))
