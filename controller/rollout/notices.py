"""Tells pods that a rollout waits for them and, when their deadline is near, that they may be evicted."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Generic, TypeVar

import orjson

from gpuguard.api import names
from gpuguard.api.record import Rollout
from gpuguard.basics import objects
from gpuguard.cluster.pods import Pod
from gpuguard.cluster.wait_notes import Note
from gpuguard.controller.cluster.context import Context
from gpuguard.explain import pod as wording
from gpuguard.kube import errors, resources
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.lifecycle import deadlines, owners, stop_reasons

log = logging.getLogger(__name__)

T = TypeVar("T")

NOTICES_PER_PASS = 50  # Of each kind, so that nodes in flight do not wait for thousands.
PAUSE_SECONDS = 0.5  # Before more are sent, or one is tried again.
MAX_TRIES = 5


class _Annotation(Generic[T]):
    """Which pods need a write. One that refuses or removes a value gets it only once."""

    def __init__(self, shown: Callable[[Pod], T | None]) -> None:
        self._shown = shown
        self._written: dict[str, T | None] = {}  # By UID.
        self._failures = Counter[str]()

    def due(self, pods: Sequence[Pod], wanted: Mapping[str, T], may_withdraw: bool) -> list[Pod]:
        differing = (pod for pod in pods if self._shown(pod) != wanted.get(pod.uid))
        wrong = {pod.uid: pod for pod in differing if may_withdraw or pod.uid in wanted}
        written = self._written = {uid: value for uid, value in self._written.items() if uid in wanted or uid in wrong}
        self._failures = Counter({uid: count for uid, count in self._failures.items() if uid in wrong})
        return [pod for uid, pod in wrong.items() if uid not in written or written[uid] != wanted.get(uid)]

    def is_news_to(self, pod: Pod) -> bool:
        return self._shown(pod) is None and self._written.get(pod.uid) is None

    def settle(self, pod: Pod, value: T | None, error: errors.ApiError | None) -> bool:
        """False if it is to be tried again. A team's broken webhook looks like a server error, so that has a limit."""
        if error and (error.code >= 500 or isinstance(error, errors.Throttled)):
            self._failures[pod.uid] += 1
            if self._failures[pod.uid] < MAX_TRIES:
                return False
        self._written[pod.uid] = value
        return True


class Notices:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._evictions = _Annotation[float](lambda pod: pod.notice)
        self._waits = _Annotation[Note](lambda pod: pod.lifetime.waited_for)

    def spare_the_untold(self, fleet: Fleet, rollout: Rollout) -> None:
        """Before nodes are taken. A deadline may have passed while a pod was not due to be evicted, and so not told."""
        if times := deadlines.notices(fleet, rollout):
            self._begin(pod for pod in _pods(fleet) if pod.uid in times)

    async def post(self, fleet: Fleet) -> bool:
        """Returns whether more are to come."""
        # Nothing is taken back for the moment in which a template is being rewritten, and no node looks outdated.
        may_withdraw = not any((found := stop_reasons.find(fleet, each)) and found.is_settling for each in fleet.active)
        pods, times = _pods(fleet), _eviction_times(fleet)
        to_warn = self._evictions.due(pods, times, may_withdraw)
        if self._begin(pod for pod in to_warn[:NOTICES_PER_PASS] if pod.uid in times):
            fleet = Fleet(fleet.snapshot)
            times = _eviction_times(fleet)
        notes = owners.notes(fleet)
        to_tell = self._waits.due(pods, notes, may_withdraw)

        settled = [await self._warn(pod, times.get(pod.uid)) for pod in to_warn[:NOTICES_PER_PASS]]
        settled += [await self._tell(pod, notes.get(pod.uid)) for pod in to_tell[:NOTICES_PER_PASS]]
        return sum(settled) < len(to_warn) + len(to_tell)

    def _begin(self, pods: Iterable[Pod]) -> bool:
        """A notice runs from when its pod is told, however late that is. False if these have all been told."""
        nodes = {pod.node for pod in pods if self._evictions.is_news_to(pod)}
        for node in nodes:
            self._context.snapshot.begin_notice(node, self._context.clock())
        return bool(nodes)

    async def _warn(self, pod: Pod, time: float | None) -> bool:
        at = objects.timestamp(time) if time else None
        is_settled = self._evictions.settle(pod, time, await self._annotate(pod, names.EVICTION_NOTICE, at))
        if at and is_settled:
            text = (
                f"Node {pod.node} is due for maintenance. If this pod still runs, it may be evicted from {at} on: "
                "checkpoint before then."
            )
            self._emit(pod, "EvictionNotice", text, warning=True)
        return is_settled

    async def _tell(self, pod: Pod, note: Note | None) -> bool:
        text = orjson.dumps(note.as_json()).decode() if note else None
        is_settled = self._waits.settle(pod, note, await self._annotate(pod, names.WAITED_FOR, text))
        if note and is_settled:
            parts = (f"Rollout {note.rollout} waits for this pod.", wording.outlook(note), wording.answer(note))
            reason = "EndsAfterDeadline" if note.is_cut_short else "WaitedFor"
            self._emit(pod, reason, " ".join(filter(None, parts)), warning=note.is_cut_short or note.is_refused)
        return is_settled

    async def _annotate(self, pod: Pod, key: str, value: str | None) -> errors.ApiError | None:
        patch = {"metadata": {"uid": pod.uid, "annotations": {key: value}}}
        try:
            await self._context.patch(resources.PODS, pod.name, patch, pod.namespace)
        except errors.ApiError as error:  # One team's admission policy must not stop the pass.
            log.warning("cannot annotate pod %s: %s", pod.key, error)
            return error
        return None

    def _emit(self, pod: Pod, reason: str, text: str, *, warning: bool) -> None:
        metadata = {"name": pod.name, "namespace": pod.namespace, "uid": pod.uid}
        about = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata}
        self._context.events.emit(about, reason, f"{text} See: {wording.command(pod)}", warning=warning)


def _pods(fleet: Fleet) -> list[Pod]:
    return [pod for node in fleet.nodes if not node.in_flight for pod in node.workloads if not pod.terminating]


def _eviction_times(fleet: Fleet) -> dict[str, float]:
    times: dict[str, float] = {}
    for rollout in fleet.active:
        times |= {uid: min(at, times.get(uid, at)) for uid, at in deadlines.notices(fleet, rollout).items()}
    return times
