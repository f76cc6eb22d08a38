"""Promise 3: gpuguard destroys no running work that nobody agreed to lose.

An eviction needs two kinds of consent from the node's policy. The first is to stop the pod now, rather than wait for
it. The second is to each thing that is lost for good: a pod that would not come back, the other ranks of its job, or
its scratch data.
"""

import re
from collections.abc import Iterator

from gpuguard.basics import objects
from gpuguard.basics.objects import Obj
from gpuguard.sandbox.referee import budget
from gpuguard.sandbox.referee.record import STAGE, Breach, Record, Version, Write
from gpuguard.sandbox.referee.scene import Scene, is_leaving, is_serving, node_of, runs_to_completion
from gpuguard.sandbox.sim import jobs
from gpuguard.sandbox.sim.neighbours import SLURM_BUSY
from gpuguard.sandbox.sim.objects import has_finished

EVICTION_AFTER = "gpuguard.io/eviction-after"
# Timestamps count whole seconds, and the controller reads its clock a moment before its request arrives.
SLACK_SECONDS = 2.0

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_DO_NOT_DISRUPT = {("karpenter.sh/do-not-disrupt", "true"), ("cluster-autoscaler.kubernetes.io/safe-to-evict", "false")}
_SLURM_AT_WORK = ("SlurmNodeStateAllocated", "SlurmNodeStateMixed", "SlurmNodeStateCompleting")
_RANK_LABELS = (
    "training.kubeflow.org/job-name",
    "jobset.sigs.k8s.io/jobset-name",
    "leaderworkerset.sigs.k8s.io/group-key",
    "ray.io/cluster",
    "volcano.sh/job-name",
    "kueue.x-k8s.io/pod-group-name",
)
_ARGOS_OWN_VOLUME = "var-run-argo"


def breaches(record: Record) -> Iterator[Breach]:
    scene = Scene(record)
    for version, eviction in scene.play():
        if eviction and not has_finished((pod := scene.pods[version.uid]).obj):
            node = node_of(pod.obj)
            objections = [list(_objections(scene, spec, pod, eviction)) for spec in scene.policies(node) or [{}]]
            if all(objections):
                yield from (Breach(3, node, f"{objects.key(pod.obj)} was evicted {why}") for why in objections[0])


def _objections(scene: Scene, spec: Obj, pod: Version, eviction: Write) -> Iterator[str]:
    drain = spec.get("drain") or {}
    if too_soon := _why_it_is_waited_for(scene, spec, pod, eviction):
        yield too_soon
    if not drain.get("evictOwnerless") and (reason := _why_it_would_not_come_back(scene, pod)):
        yield f"without drain.evictOwnerless, though {reason}"
    may_restart = drain.get("evictMultiNodeJobs") or scene.is_restartable(pod.obj)
    if not may_restart and (others := _nodes_of_other_ranks(scene, pod)):
        yield f"without drain.evictMultiNodeJobs, though its job also runs on {', '.join(others)}"
    if not drain.get("deleteEmptyDirData") and _has_scratch_data(pod):
        yield "without drain.deleteEmptyDirData, though it has an emptyDir on disk"


def _why_it_is_waited_for(scene: Scene, spec: Obj, pod: Version, eviction: Write) -> str | None:
    drain, strategy = spec.get("drain") or {}, spec.get("strategy", "Auto")
    is_protected = _matches(drain.get("waitFor"), pod) or not _DO_NOT_DISRUPT.isdisjoint(pod.annotations.items())
    uses_a_gpu = jobs.uses_a_gpu(pod.obj) and not _matches(drain.get("ignore"), pod)
    is_work = (uses_a_gpu or runs_to_completion(pod.obj)) and not _is_idle_slurm_worker(pod)
    has_started = objects.dig(pod.obj, "status", "phase") == "Running"
    if not is_work or not has_started or _matches(drain.get("evictAtOnce"), pod):
        return None
    may_move = scene.is_restartable(pod.obj) or (strategy == "Auto" and _has_a_stand_in(scene, pod))
    if not is_protected and (strategy == "Evict" or may_move):
        return None

    now, due = scene.record.clock(eviction.at) + SLACK_SECONDS, scene.due_since(node_of(pod.obj))
    waited = 0 if due is None else now - due
    if drain.get("onTimeout") == "Evict" and waited >= seconds(drain.get("waitTimeout", "24h")):
        return None
    if not is_protected and now >= scene.cut_off(node_of(pod.obj)):  # It overrules the notice, too.
        return None
    if "deadline" not in spec:
        return "though it is protected" if is_protected else f"under {strategy}, with no deadline"
    if waited < seconds(spec["deadline"]):
        return "before its node's deadline"
    if now < (objects.seconds(pod.annotations.get(EVICTION_AFTER)) or 0):
        return "before the time that it was told"
    told = _told_at(scene.record, pod)
    notice = seconds(drain.get("notice", "24h"))
    if notice and (told is None or now - told < notice):
        return "without the whole of its notice"
    return None


def _told_at(record: Record, pod: Version) -> float | None:
    for write in record.writes:
        if objects.uid(write.answer) == pod.uid and EVICTION_AFTER in objects.annotations(write.answer):
            return record.clock(write.at)
    return None


def _has_a_stand_in(scene: Scene, pod: Version) -> bool:
    """One that failed a moment ago still counts, unless gpuguard itself stopped it."""

    def stands_in(other: Version) -> bool:
        just_failed = scene.now - scene.last_ready.get(other.uid, -budget.NOTICE_SECONDS) < budget.NOTICE_SECONDS
        node = scene.nodes.get(node_of(other.obj))
        is_left_alone = node is not None and STAGE not in node.labels and other.uid not in scene.evicted
        return is_left_alone and (is_serving(other) or just_failed)

    service = _service(scene, pod)
    others = (other for other in scene.pods.values() if other.uid != pod.uid and _service(scene, other) == service)
    return service is not None and any(map(stands_in, others))


def _service(scene: Scene, pod: Version) -> str | None:
    """The UID of a replica's Deployment, or of its ReplicaSet if that has none."""
    owner = objects.controller(pod.obj) or {}
    if owner.get("kind") != "ReplicaSet":
        return None
    return objects.controller_uid(scene.owners.get(owner["uid"], {})) or str(owner["uid"])


def _why_it_would_not_come_back(scene: Scene, pod: Version) -> str | None:
    if not objects.controller(pod.obj):
        return "it has no owner"
    for kind, field in (("RuntimeClass", "runtimeClassName"), ("PriorityClass", "priorityClassName")):
        removed = scene.classes.get((kind, pod.obj["spec"].get(field, "")))
        if removed is not None and scene.now - removed > budget.NOTICE_SECONDS:
            return f"its {kind} is gone"
    if not (job := _job(scene, pod)):
        return None
    if job["spec"].get("completions") is None and objects.dig(job, "status", "succeeded"):
        return "its Job works off a queue, and starts no pod once one has succeeded"
    if "podFailurePolicy" in job["spec"] or job["spec"].get("podReplacementPolicy") == "Failed":
        return "its Job would read as complete if it exits with 0"
    return None if _has_a_retry_left(scene, job, pod) else "its Job has no retry left"


def _has_a_retry_left(scene: Scene, job: Obj, pod: Version) -> bool:
    if (per_index := job["spec"].get("backoffLimitPerIndex")) is not None:
        return int(pod.annotations.get("batch.kubernetes.io/job-index-failure-count", 0)) < int(per_index)
    # The Job's status lags behind gpuguard's own evictions of its other pods.
    evicted = sum(objects.controller_uid(scene.pods[uid].obj) == objects.uid(job) for uid in scene.evicted)
    return bool(max(objects.dig(job, "status", "failed", default=0), evicted) < job["spec"].get("backoffLimit", 6))


def _job(scene: Scene, pod: Version) -> Obj | None:
    owner = scene.owners.get(objects.controller_uid(pod.obj) or "")
    return owner if owner and owner["kind"] == "Job" else None


def _nodes_of_other_ranks(scene: Scene, pod: Version) -> list[str]:
    def gangs(rank: Version) -> set[tuple[str, ...]]:
        found = {(objects.namespace(rank.obj), key, rank.labels[key]) for key in _RANK_LABELS if key in rank.labels}
        job = _job(scene, rank) or {}
        return found | ({(objects.uid(job),)} if objects.dig(job, "spec", "completionMode") == "Indexed" else set())

    own = gangs(pod)
    running = (other for other in scene.pods.values() if not is_leaving(other) and not has_finished(other.obj))
    return sorted({node_of(other.obj) for other in running if own & gangs(other)} - {node_of(pod.obj), ""})


def _has_scratch_data(pod: Version) -> bool:
    volumes = (each for each in pod.obj["spec"].get("volumes", ()) if each["name"] != _ARGOS_OWN_VOLUME)
    return any("emptyDir" in volume and not volume["emptyDir"].get("medium") for volume in volumes)


def _is_idle_slurm_worker(pod: Version) -> bool:
    conditions = objects.dig(pod.obj, "status", "conditions", default=())
    is_busy = SLURM_BUSY in pod.labels or any(c["type"] in _SLURM_AT_WORK and c["status"] == "True" for c in conditions)
    return pod.labels.get("app.kubernetes.io/name") == "slurmd" and not is_busy


def _matches(selector: Obj | None, pod: Version) -> bool:
    return selector is not None and budget.selects({"nodeSelector": selector}, pod)


def seconds(duration: str) -> int:
    return sum(int(count) * _UNITS[unit] for count, unit in re.findall(r"(\d+)([smhd])", duration))
