"""Promises 3 and 4 for a policy that waits: no job is evicted before its deadline, and few nodes are fenced."""

import json
import re
from collections.abc import Iterator

from basics import objects
from basics.objects import Obj
from sandbox.referee import budget
from sandbox.referee.record import FENCED, JOURNAL, Breach, Record, Version
from sandbox.sim.neighbours import SLURM_BUSY

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def too_many_fences(record: Record) -> Iterator[Breach]:
    fleet = budget.Fleet()
    for version in record.versions:
        was_fenced = version.name in fleet.nodes and FENCED in fleet.nodes[version.name].annotations
        fleet.advance(version)
        if version.kind == "Node" and FENCED in version.annotations and not was_fenced and record.by_gpuguard(version):
            excesses = [_excess(spec, fleet) for spec in fleet.policies_of(version)]
            if all(excesses):
                yield Breach(4, version.name, f"{version.name} was fenced, {excesses[-1]}")


def _excess(spec: Obj, fleet: budget.Fleet) -> str | None:
    selected = [node for node in fleet.gpu_nodes() if budget.selects(spec, node)]
    fenced = sorted(node.name for node in selected if FENCED in node.annotations)
    limit: int | str = spec["maxWaiting"] if "maxWaiting" in spec else spec.get("maxUnavailable", 1)
    allowed = budget.allowed(limit, len(selected))
    return f"which made {len(fenced)} ({', '.join(fenced)}) where {allowed} may wait" if len(fenced) > allowed else None


def early_evictions(record: Record) -> Iterator[Breach]:
    """Times are the controller's own, from its journals and records, since a run may move its clock."""
    visits: dict[str, Version] = {}
    for write in record.writes:
        if write.answer.get("kind") == "Node":
            visits[write.name] = Version(int(write.answer["metadata"]["resourceVersion"]), 0, write.answer)
        pod = record.pods.get(write.uid or "") if write.resource == "pods/eviction" else None
        node = visits.get(pod["spec"].get("nodeName", "")) if pod and _uses_a_gpu(pod) else None
        if pod and node and JOURNAL in node.annotations:
            journal, known = json.loads(node.annotations[JOURNAL]), _known_to(node, record)
            rollout = next((each for each in known.values() if _has_a_slot_for(node, each)), None)
            policy = known.get(("GPURolloutPolicy", rollout["spec"]["policy"])) if rollout else None
            if rollout and policy and _is_spared(pod, policy.get("spec") or {}, rollout, journal["started"]):
                yield Breach(3, node.name, f"{objects.key(pod)} was evicted before any deadline")


def _known_to(node: Version, record: Record) -> dict[tuple[str, str], Obj]:
    return {(each.kind, each.name): each.obj for each in record.versions if each.revision <= node.revision}


def _has_a_slot_for(node: Version, obj: Obj) -> bool:
    return any(slot["node"] == node.name for slot in objects.dig(obj, "status", "inFlight") or ())


def _is_spared(pod: Obj, spec: Obj, rollout: Obj, taken_at: float) -> bool:
    movable = objects.dig(spec, "drain", "evictAtOnce")
    may_move = movable is not None and budget.selects({"nodeSelector": movable}, Version(0, 0, pod))
    if spec.get("strategy") != "WhenIdle" or may_move or _is_idle_slurm_worker(pod):
        return False
    if "deadline" not in spec:
        return True
    length = sum(int(count) * _SECONDS[unit] for count, unit in re.findall(r"(\d+)([smhd])", spec["deadline"]))
    return taken_at < (objects.seconds(rollout["status"]["waitingSince"]) or 0) + length


def _is_idle_slurm_worker(pod: Obj) -> bool:
    labels = objects.labels(pod)
    return labels.get("app.kubernetes.io/name") == "slurmd" and SLURM_BUSY not in labels


def _uses_a_gpu(pod: Obj) -> bool:
    limits = (name for each in pod["spec"]["containers"] for name in objects.dig(each, "resources", "limits") or ())
    return bool(pod["spec"].get("resourceClaims")) or any(name.startswith(budget.GPU_RESOURCES) for name in limits)
