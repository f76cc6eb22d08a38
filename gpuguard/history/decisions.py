"""Who approved, retried, expedited or undid a rollout, skipped a node, or asked for a reboot.

Only admission learns who made a write. It signs each decision into an annotation, and puts back that annotation if
a write changes it. The controller copies it into the history.
"""

from enum import StrEnum
from typing import NamedTuple

import pydantic
from pydantic import Field

from gpuguard.api.model import Model
from gpuguard.api.record import digest
from gpuguard.basics import objects, words
from gpuguard.basics.objects import Obj
from gpuguard.cluster import patches

ANNOTATION = "gpuguard.io/decisions"  # Public: never rename it.
MAX_SIGNED = 20


class Action(StrEnum):
    REQUESTED = "Requested"
    APPROVED = "Approved"
    RETRIED = "Retried"
    UNDONE = "Undone"
    EXPEDITED = "Expedited"
    EXPEDITE_CANCELLED = "ExpediteCancelled"
    SKIPPED = "Skipped"


class Decision(Model):
    action: Action
    occasion: str = ""
    """Tells it from others of its kind in the same rollout."""
    detail: str = ""
    """The node that was skipped, or the time by which an expedited rollout was to finish."""
    at: str
    by: str = ""
    """The user, as the API server authenticated them. Empty if the webhook did not see the write."""
    rollout: str = ""
    rollout_uid: str = Field(default="", alias="rolloutUID")

    @property
    def id(self) -> tuple[str, Action, str]:
        return self.rollout_uid, self.action, self.occasion


class _Shown(NamedTuple):
    """A decision, as far as a rollout's spec tells of it."""

    action: Action
    occasion: str = ""
    detail: str = ""

    def made(self, now: float, user: str = "") -> Decision:
        at = objects.timestamp(now)
        return _bounded(Decision(action=self.action, occasion=self.occasion, detail=self.detail, at=at, by=user))


_SIGNED = pydantic.TypeAdapter(list[Decision], config={"defer_build": True})


def signed(new: Obj, old: Obj, user: str, now: float) -> Obj:
    """A write to a GPURollout, with its decisions added to those of the stored object. `old` is empty at creation."""
    before = set(_shown(old))
    made = [each.made(now, user) for each in _shown(new) if each not in before]
    every = [*_signatures(old), *made][-MAX_SIGNED:]
    text = _SIGNED.dump_json(every, by_alias=True, exclude_defaults=True).decode() if every else None
    if text == objects.annotations(new).get(ANNOTATION):
        return new
    return patches.with_entries(new, "annotations", {ANNOTATION: text})


def made_on(rollout: Obj, now: float) -> list[Decision]:
    """Those that were signed, and those that only the spec shows."""
    unsigned = (each.made(now) for each in _shown(rollout))
    found = {each.id: each for each in (*unsigned, *_signatures(rollout))}
    return [each.but(rollout=objects.name(rollout), rollout_uid=objects.uid(rollout)) for each in found.values()]


def _shown(rollout: Obj) -> list[_Shown]:
    spec = rollout.get("spec", {})
    retries = str(spec.get("retries", 0))
    given_here = (each for each in spec.get("expedites") or () if not each.get("takenOverFrom"))
    expedites = {each["requestedAt"]: each.get("by", "") for each in given_here if "requestedAt" in each}
    candidates = (
        (spec.get("reboots"), Action.REQUESTED, ""),  # One without them is the controller's, for annotated nodes.
        (spec.get("approved"), Action.APPROVED, words.token(spec.get("repeats", ""))),
        (spec.get("retries"), Action.RETRIED, retries),
        (spec.get("undo"), Action.UNDONE, retries),  # A retry takes an undo back, so it can be made again.
        (spec.get("expeditesCancelled"), Action.EXPEDITE_CANCELLED, str(spec.get("expeditesCancelled"))),
    )
    return [
        *(_Shown(action, occasion) for holds, action, occasion in candidates if holds),
        *(_Shown(Action.EXPEDITED, digest(at), by) for at, by in sorted(expedites.items())),
        *(_Shown(Action.SKIPPED, digest(node), node) for node in spec.get("skipped") or ()),
    ]


def _signatures(rollout: Obj) -> list[Decision]:
    """While the webhook is down, whoever may edit the rollout can write anything here."""
    try:
        found = _SIGNED.validate_json(objects.dig(rollout, "metadata", "annotations", ANNOTATION, default="[]"))
        return [_bounded(each) for each in found[-MAX_SIGNED:]]
    except ValueError:
        return []


def _bounded(decision: Decision) -> Decision:
    return Decision(
        action=decision.action,
        occasion=words.token(decision.occasion),
        detail=words.clipped(decision.detail, words.MAX_NAME),
        at=objects.timestamp(objects.seconds(decision.at) or 0),
        by=words.clipped(decision.by, words.MAX_NAME),
    )
