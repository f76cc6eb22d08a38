"""The pods that a visit evicted. Each is noted before the request is made, so that no crash can hide one."""

from collections.abc import Collection, Iterable
from enum import StrEnum

from basics import objects
from policy.cluster.nodes import NodeView
from policy.cluster.pods import Pod
from policy.model import Model
from policy.rollout.record import digest
from policy.rollout.toll import Toll

MAX_NOTED = 400  # A kubelet runs 110 pods unless told otherwise.
MAX_NAME_BYTES = 24_000  # A pod's name and its job's can take 634 together.


class Result(StrEnum):
    """In rising order of certainty."""

    ASKED = "Asked"
    STAYED = "Stayed"  # Refused to the end, or it finished by itself.
    PRESUMED = "Presumed"  # It went, but the answer was lost.
    EVICTED = "Evicted"


_CERTAINTY = {result: rank for rank, result in enumerate(Result)}


class Eviction(Model):
    id: str
    """The start of the SHA-256 of the pod's UID."""
    pod: str = ""
    """Its namespace and name. Left out once the visit's names take too much room."""
    job: str = ""
    """The job with ranks that it belonged to."""
    at: str
    gpus: int = 0
    ran_seconds: int = 0
    """Since its first container last started."""
    result: Result = Result.ASKED

    @property
    def happened(self) -> bool:
        return self.result in (Result.PRESUMED, Result.EVICTED)


def of(node: NodeView, pod: Pod, result: Result, now: float) -> Eviction:
    return Eviction(
        id=digest(pod.uid),
        pod=pod.key,
        job=pod.gang,
        at=objects.timestamp(now),
        gpus=node.gpus_held(pod),
        ran_seconds=max(round(now - pod.started), 0) if pod.started else 0,
        result=result,
    )


def merged(known: Iterable[Eviction], more: Iterable[Eviction]) -> tuple[Eviction, ...]:
    """Each pod once, with the surest result. GPU users come first, and are the last to lose their names."""
    by_id = {each.id: each for each in known}
    for each in more:
        if each.id not in by_id or _CERTAINTY[each.result] > _CERTAINTY[by_id[each.id].result]:
            by_id[each.id] = each
    kept, room = [], MAX_NAME_BYTES
    for each in sorted(by_id.values(), key=lambda each: not each.gpus)[:MAX_NOTED]:
        room -= len(each.pod) + len(each.job)
        kept.append(each if room >= 0 else each.but(pod="", job=""))
    return tuple(kept)


def settled(
    noted: tuple[Eviction, ...], pods: Iterable[Pod], refused: Collection[str], *, is_over: bool
) -> tuple[Eviction, ...]:
    """Judge those without an answer by the node's `pods`. `refused` has the ids whose last answer was no."""
    if all(each.result != Result.ASKED for each in noted):
        return noted
    staying = {digest(pod.uid): pod for pod in pods if not pod.terminating}

    def judged(each: Eviction) -> Result:
        if pod := staying.get(each.id):
            return Result.STAYED if is_over or pod.phase == "Succeeded" else Result.ASKED
        return Result.STAYED if each.id in refused else Result.PRESUMED

    return tuple(each.but(result=judged(each)) if each.result == Result.ASKED else each for each in noted)


def toll(noted: Iterable[Eviction]) -> Toll:
    gone = [each for each in noted if each.happened]
    return Toll(
        pods=len(gone),
        gpu_pods=sum(each.gpus > 0 for each in gone),
        jobs=len({each.job or each.id for each in gone if each.gpus}),
        gpu_seconds=sum(each.gpus * each.ran_seconds for each in gone),
    )
