"""What `why` answers with, and what it has to fetch beyond the snapshot."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from pydantic import Field

from gpuguard.api.model import Model
from gpuguard.api.with_reasons import WithReasons
from gpuguard.basics import messages, objects
from gpuguard.basics.objects import Obj
from gpuguard.cluster import diff
from gpuguard.cluster.authors import Author
from gpuguard.cluster.daemons import OperandDaemonSet
from gpuguard.explain.activity import Event, in_order
from gpuguard.rollout.fleet import Fleet
from gpuguard.vendors import VENDORS

Topic = Literal[
    "Controller",
    "InFlight",
    "Failed",
    "Blocked",
    "Budget",
    "Queued",
    "Waiting",
    "Fenced",
    "Pending",
    "Skipped",
    "Unsupported",
    "Unavailable",
    "Unloading",
    "Ahead",
    "Outdated",
    "Flapping",
    "Handover",
    "Held",
    "Operands",
    "Restart",
    "Unprotected",
    "LastChange",
    "Unneeded",
    "Eviction",
    "MoreTime",
    "Restartable",
    "Problem",
]


class Writer(Model):
    object: str
    manager: str
    at: str


class Answer(WithReasons):
    topic: Topic
    message: str
    changes: tuple[str, ...] = ()
    writers: tuple[Writer, ...] = ()
    """Who last wrote the vendor's resource, and who the DaemonSet's template."""


class Why(Model):
    time: str
    kind: Literal["Node", "DaemonSet", "Pod"]
    name: str
    summary: str
    reasons: tuple[Answer, ...]
    journal: Obj | None = None
    wait: Obj | None = Field(default=None, exclude_if=lambda wait: wait is None)
    """The note on a pod that a rollout waits for."""
    events: tuple[Event, ...] | None
    """Oldest first. None if they may not be read."""


@dataclass(frozen=True)
class Evidence:
    events: Sequence[Obj] | None = ()
    authors: Mapping[str, Author] = field(default_factory=dict)
    """By the UID of a DaemonSet or of a vendor's resource."""
    refusal: str | None = None
    """Why a dry run of the node's evictions failed just now."""
    budgets: Sequence[Obj] = ()
    ready_since: float | None = None

    @property
    def history(self) -> tuple[Event, ...] | None:
        return None if self.events is None else tuple(in_order(self.events))


def with_command(topic: Topic, text: str, command: str, lead: str = "Run") -> Answer:
    return Answer(topic=topic, message=messages.offer(text + f". {lead}", command))


def sources(fleet: Fleet, daemon: OperandDaemonSet) -> list[Obj]:
    """The vendor's resource, if there is one, and the DaemonSet that its operator makes of it."""
    vendor = VENDORS.get(daemon.operand.vendor)
    owner = vendor.owner_of(daemon.obj, fleet.snapshot.resources) if vendor else None
    return [owner, daemon.obj] if owner else [daemon.obj]


def writers(written: Iterable[Obj], evidence: Evidence) -> tuple[Writer, ...]:
    return tuple(
        Writer(object=f"{obj['kind']} {objects.name(obj)}", manager=author.manager, at=objects.timestamp(author.at))
        for obj in written
        if (author := evidence.authors.get(objects.uid(obj)))
    )


def changes_since(daemon: OperandDaemonSet, revision: str) -> tuple[str, ...]:
    return tuple(map(str, daemon.changes_since(revision)))


def last_change(daemon: OperandDaemonSet) -> tuple[str, ...]:
    return tuple(map(str, last_differences(daemon)))


def last_differences(daemon: OperandDaemonSet) -> list[diff.Change]:
    """The difference from the newest revision that is not merely cosmetically different."""
    others = [revision for revision in daemon.revisions if daemon.fingerprints[revision] != daemon.fingerprint]
    return daemon.changes_since(max(others, key=lambda each: daemon.revisions[each]["revision"])) if others else []
