"""Kueue: the setting that a rollout needs, and quota for nodes that we keep out."""

from collections.abc import Iterable, Iterator, Sequence

from gpuguard.basics import objects, words
from gpuguard.basics.objects import Obj
from gpuguard.cluster.nodes import NodeView
from gpuguard.explain.findings.base import WHY, Finding, Inspection, Kind, Level
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.scheduler import waiting, withheld
from gpuguard.rollout.state import journal
from gpuguard.vendors import VENDORS

GATE_ON = Kind("KueueGateOn", Level.ADVICE, "kueue")
QUOTA_TOO_HIGH = Kind("KueueQuotaTooHigh", Level.ADVICE, "kueue")

LONG_SECONDS = 3600  # Well over a visit with a reboot, and less than most jobs' time limits.


def check(inspection: Inspection) -> Iterator[Finding]:
    yield from _gate(inspection.fleet)
    yield from _quota(inspection.fleet, inspection.flavors, inspection.quotas, inspection.now)


def _gate(fleet: Fleet) -> Iterator[Finding]:
    """It is said before any rollout begins, as the change takes a restart of Kueue."""
    waited_for = (name for name, policy in fleet.policies.items() if policy.spec.strategy != "Evict")
    nodes = [node.name for name in waited_for for node in fleet.governed[name] if waiting.needs_kueues_gate_off(node)]
    if nodes:
        message, command = waiting.kueues_gate(fleet, "these nodes")
        yield Finding(GATE_ON, message, (command,), tuple(nodes))


def _quota(fleet: Fleet, flavors: Sequence[Obj], quotas: Sequence[Obj], now: float) -> Iterator[Finding]:
    """With a topology, Kueue looks at the nodes themselves. Without one it goes by quota alone."""
    for flavor in flavors:
        labels = objects.dig(flavor, "spec", "nodeLabels", default={})
        nodes = [node for node in fleet.nodes if labels.items() <= node.labels.items()]
        kept_out = [node for node in nodes if _is_out_for_long(node, now)]
        if objects.dig(flavor, "spec", "topologyName") or not kept_out:
            continue
        usable = sum(node.gpus_offered for node in nodes) - sum(map(withheld.free, kept_out))
        shares = [(each, gpus) for each in quotas if (gpus := sum(_gpu_quotas(each, objects.name(flavor))))]
        if (quota := sum(gpus for _, gpus in shares)) > usable:
            message = (
                f"flavor {objects.name(flavor)} has quota for {words.counted(quota, 'GPU')}, and only {usable:,} can "
                "be used. Kueue admits jobs that then stay Pending, and use up their time limit. "
                "Lower the quota for as long as gpuguard keeps these out"
            )
            largest, _ = max(shares, key=lambda share: share[1])
            commands = (f"kubectl edit {objects.kubectl_name(largest)}", WHY)
            yield Finding(QUOTA_TOO_HIGH, message, commands, tuple(node.name for node in kept_out))


def _is_out_for_long(node: NodeView, now: float) -> bool:
    if found := journal.peek(node):
        return found.failed or now - found.started > LONG_SECONDS
    has_long_fence = node.fenced_since is not None and now - node.fenced_since > LONG_SECONDS
    return has_long_fence and withheld.free(node) > 0


def _gpu_quotas(holder: Obj, flavor: str) -> Iterable[int]:
    for group in objects.dig(holder, "spec", "resourceGroups", default=[]):
        for each in (each for each in group["flavors"] if each["name"] == flavor):
            for resource in each["resources"]:
                if any(vendor.is_gpu_resource(resource["name"]) for vendor in VENDORS.values()):
                    yield objects.count(resource["nominalQuota"])
