"""What gpuguard and a job's owner write to each other on a pod: that it is waited for, and how long it is needed.

An owner may read nothing outside their namespace, so the note on the pod holds all that `gpuguard why pod/NAME` says.
It holds dates and never an age, so it is written again only when the answer changes. A team can edit it, and therefore
no decision reads it.
"""

import contextlib
import functools
import math
import re
from datetime import datetime
from enum import StrEnum
from typing import NamedTuple

import orjson

from gpuguard.api import names
from gpuguard.basics import objects
from gpuguard.basics.objects import Obj

NOT_A_TIME = -1.0
_MAX_NOTE_LENGTH = 1024
_LAST_MOMENT = 2**34  # Later times cannot be written as dates in every time zone.
_NAME = "[a-z0-9][a-z0-9.-]{0,252}"


class Limit(StrEnum):
    """What ends the wait, or why nothing does."""

    DEADLINE = "Deadline"
    TIMEOUT = "Timeout"
    """It is protected, but only for `drain.waitTimeout` from when its node is fenced."""
    NO_DEADLINE = "NoDeadline"
    PROTECTED = "Protected"
    NO_CONSENT = "NoConsent"


class Note(NamedTuple):
    """Of several for one pod, the lowest counts. A time that does not apply is 0, except for `until`."""

    until: float
    """From when it may be evicted. Infinite if no time is set."""
    limit: Limit
    rollout: str
    ends_by: float = 0
    """When the job itself says that it ends."""
    needed_until: float = 0
    """What its owner has asked for, or NOT_A_TIME."""
    extendable_to: float = 0
    """The most that its owner can ask for."""
    job: str = ""
    """What to mark as restartable, as `kind/name`, if it has a switch."""
    is_expedited: bool = False
    """Whether it is an expedite, and not the policy, that limits the time which its owner can have."""

    @property
    def is_refused(self) -> bool:
        """Whether its owner has asked for time that it does not get."""
        return self.needed_until == NOT_A_TIME or self.needed_until > self.until

    @property
    def is_cut_short(self) -> bool:
        """Whether the job says that it runs for longer than it will be let."""
        return self.ends_by > self.until

    def as_json(self) -> Obj:
        times = {"until": self.until, "endsBy": self.ends_by, "extendableTo": self.extendable_to}
        fields: Obj = {"rollout": self.rollout, "limit": self.limit.value, "job": self.job}
        fields["expedited"] = self.is_expedited
        fields |= {name: objects.timestamp(at) for name, at in times.items() if 0 < at < math.inf}
        if self.needed_until:
            fields["neededUntil"] = objects.timestamp(self.needed_until) if self.needed_until > 0 else "unreadable"
        return {name: value for name, value in fields.items() if value}


UNREADABLE = Note(math.inf, Limit.NO_DEADLINE, rollout="")


def on_pod(pod: Obj) -> Note | None:
    text = objects.annotations(pod).get(names.WAITED_FOR)
    return None if text is None else _parsed(text[:_MAX_NOTE_LENGTH])


def needed_until(obj: Obj) -> float:
    """The time that a pod or a job asks for: 0 if it does not ask, or NOT_A_TIME."""
    return _time(objects.annotations(obj).get(names.NEEDED_UNTIL))


@functools.lru_cache(maxsize=4096)
def _parsed(text: str) -> Note:
    with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):
        fields = orjson.loads(text)
        until, ends_by, extendable_to = (_time(fields.get(name)) for name in ("until", "endsBy", "extendableTo"))
        rollout, job = fields["rollout"], fields.get("job", "")
        are_names = re.fullmatch(_NAME, rollout) and re.fullmatch(f"([a-z]+/{_NAME})?", job)  # They go into commands.
        is_dated_rightly = bool(until) == (fields["limit"] == Limit.DEADLINE)
        if are_names and is_dated_rightly and NOT_A_TIME not in (until, ends_by, extendable_to):
            limit, asked = Limit(fields["limit"]), _time(fields.get("neededUntil"))
            is_expedited = fields.get("expedited") is True
            return Note(until or math.inf, limit, rollout, ends_by, asked, extendable_to, job, is_expedited)
    return UNREADABLE


def _time(text: str | None) -> float:
    """Without a zone, a time would mean one thing to its writer and another to the controller."""
    if not text:
        return 0
    with contextlib.suppress(ValueError, OverflowError):
        moment = datetime.fromisoformat(text)
        if moment.tzinfo and moment.timestamp() > 0:
            return min(math.ceil(moment.timestamp()), _LAST_MOMENT)
    return NOT_A_TIME
