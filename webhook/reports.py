"""Telling people what admission did, in the log and in Events, without repeating ourselves."""

import logging
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from gpuguard.basics import objects
from gpuguard.basics.objects import Obj
from gpuguard.kube import events
from gpuguard.webhook.reviews import Review

log = logging.getLogger(__name__)

CREATION_SECONDS = 30  # Longer than a new kind of custom resource takes to reach the cache.
MAX_REMEMBERED = 4096


class Report(NamedTuple):
    reason: str
    note: str
    warning: bool = False


class Reporter:
    def __init__(self, recorder: events.Recorder | None, clock: Callable[[], float] = time.monotonic) -> None:
        self._recorder = recorder
        self._clock = clock
        self._awaited: dict[tuple[str, str], tuple[float, str, list[Report]]] = {}
        self._reported: dict[int, None] = {}

    def report(self, review: Review, reports: list[Report], *, denied: bool = False) -> bool:
        """Returns whether the reports went out now."""
        if review.dry_run or not reports:
            return False
        subject = review.subject
        if review.operation == "CREATE" and self._recorder and not denied:
            # `kubectl describe` finds Events by UID, and there is none yet. Some operators also try to create
            # what exists on every reconcile. So wait for an object to come of it.
            key = (review.kind, objects.key(subject))
            self._awaited.pop(key, None)
            self._awaited[key] = (self._clock() + CREATION_SECONDS, review.username, reports)
            _trim(self._awaited)
            return False
        if not denied:  # Other operators repeat a write on every reconcile. Each denial counts, in one merged Event.
            version = subject["metadata"].get("generation") or subject["metadata"].get("resourceVersion")
            write = hash((review.kind, objects.key(subject), objects.uid(subject), str(version), *reports))
            if write in self._reported:
                return False
            self._reported[write] = None
            _trim(self._reported)
        self._report(subject, review.username, reports)
        return True

    def mutation(self, review: Review, reason: str, note: str, *, enforcing: bool) -> bool:
        """Report a change, or in audit mode that none is made. Returns whether it is made, and is news."""
        if enforcing:
            return self.report(review, [Report(reason, note[0].upper() + note[1:])])
        self.report(review, [Report("WouldMutate", f"In audit mode. Otherwise would have {note}")])
        return False

    def created(self, obj: Obj) -> None:
        """The cache has seen this object for the first time."""
        if awaited := self._awaited.pop((obj["kind"], objects.key(obj)), None):
            deadline, username, reports = awaited
            if self._clock() < deadline:
                self._report(obj, username, reports)

    def _report(self, subject: Obj, username: str, reports: list[Report]) -> None:
        for reason, note, warning in reports:
            details = {"reason": reason, "object": objects.kubectl_name(subject), "user": username}
            log.log(logging.WARNING if warning else logging.INFO, "%s", note, extra=details)
            if self._recorder and objects.name(subject):
                self._recorder.emit(subject, reason, note, warning=warning, action="Admit")


def _trim(remembered: dict[Any, Any]) -> None:
    if len(remembered) > MAX_REMEMBERED:
        del remembered[next(iter(remembered))]
