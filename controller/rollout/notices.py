"""Tells pods that a rollout waits for them and, when their deadline is near, that they may be evicted."""

import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Generic, TypeVar

import orjson

from gpuguard.api import names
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


class _Annotation(Generic[T]):
    """Which pods need a write. One that refuses or removes a value gets it only once."""

    def __init__(self, shown: Callable[[Pod], T | None]) -> None:
        self._shown = shown
        self.written: dict[str, T | None] = {}  # By UID.

    def due(self, pods: Sequence[Pod], wanted: Mapping[str, T], may_withdraw: bool) -> Iterator[Pod]:
        differing = (pod for pod in pods if self._shown(pod) != wanted.get(pod.uid))
        wrong = {pod.uid: pod for pod in differing if may_withdraw or pod.uid in wanted}
        written = self.written = {uid: value for uid, value in self.written.items() if uid in wanted or uid in wrong}
        return (pod for uid, pod in wrong.items() if uid not in written or written[uid] != wanted.get(uid))


class Notices:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._evictions = _Annotation[float](lambda pod: pod.notice)
        self._waits = _Annotation[Note](lambda pod: pod.lifetime.waited_for)

    async def post(self, fleet: Fleet) -> bool:
        """Returns whether more are to come."""
        times: dict[str, float] = {}
        for rollout in fleet.active:
            times |= {uid: min(at, times.get(uid, at)) for uid, at in deadlines.notices(fleet, rollout).items()}
        notes = owners.notes(fleet)
        # Nothing is taken back for the moment in which a template is being rewritten, and no node looks outdated.
        may_withdraw = not any((found := stop_reasons.find(fleet, each)) and found.is_settling for each in fleet.active)
        pods = [pod for node in fleet.nodes if not node.in_flight for pod in node.workloads if not pod.terminating]

        to_warn = self._evictions.due(pods, times, may_withdraw)
        for pod in itertools.islice(to_warn, NOTICES_PER_PASS):
            self._evictions.written[pod.uid] = at = times.get(pod.uid)
            await self._warn(pod, objects.timestamp(at) if at else None)
        to_tell = self._waits.due(pods, notes, may_withdraw)
        for pod in itertools.islice(to_tell, NOTICES_PER_PASS):
            self._waits.written[pod.uid] = note = notes.get(pod.uid)
            await self._tell(pod, note)
        return next(itertools.chain(to_warn, to_tell), None) is not None

    async def _warn(self, pod: Pod, at: str | None) -> None:
        await self._annotate(pod, names.EVICTION_NOTICE, at)
        if at:
            text = (
                f"Node {pod.node} is due for maintenance. If this pod still runs, it may be evicted from {at} on: "
                "checkpoint before then."
            )
            self._emit(pod, "EvictionNotice", text, warning=True)

    async def _tell(self, pod: Pod, note: Note | None) -> None:
        await self._annotate(pod, names.WAITED_FOR, orjson.dumps(note.as_json()).decode() if note else None)
        if note:
            parts = (f"Rollout {note.rollout} waits for this pod.", wording.outlook(note), wording.answer(note))
            reason = "EndsAfterDeadline" if note.is_cut_short else "WaitedFor"
            self._emit(pod, reason, " ".join(filter(None, parts)), warning=note.is_cut_short or note.is_refused)

    async def _annotate(self, pod: Pod, key: str, value: str | None) -> None:
        patch = {"metadata": {"uid": pod.uid, "annotations": {key: value}}}
        try:
            await self._context.patch(resources.PODS, pod.name, patch, pod.namespace)
        except errors.ApiError as error:  # One team's admission policy must not stop the pass.
            log.warning("cannot annotate pod %s: %s", pod.key, error)

    def _emit(self, pod: Pod, reason: str, text: str, *, warning: bool) -> None:
        metadata = {"name": pod.name, "namespace": pod.namespace, "uid": pod.uid}
        about = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata}
        self._context.events.emit(about, reason, f"{text} See: {wording.command(pod)}", warning=warning)
