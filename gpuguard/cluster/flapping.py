"""Whether a DaemonSet, or a vendor's driver settings, has stayed the same for long enough to be rolled out."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from gpuguard.api import durations, names
from gpuguard.api.settings import Flapping
from gpuguard.basics import messages, objects
from gpuguard.basics.objects import Obj
from gpuguard.cluster import diff
from gpuguard.cluster.daemons import OperandDaemonSet
from gpuguard.cluster.snapshot import Snapshot
from gpuguard.vendors import VENDORS
from gpuguard.vendors.base import Role, Vendor

# A rollback is one return to an earlier form, and trying the change again is a second.
REPEATS = 3
MAX_REMEMBERED = 32


class Form(NamedTuple):
    uid: str
    content: Obj
    undo: str = ""
    """The last `rollout undo` that was written to the vendor's resource."""


@dataclass(frozen=True)
class History:
    forms: tuple[tuple[float, Form], ...]
    """Each with the time at which it appeared. The first is the one from which the recent changes began."""
    flap: str = ""
    """What keeps happening, if anything does."""

    @property
    def changed_at(self) -> float:
        return self.forms[-1][0]

    def settles_at(self, settings: Flapping) -> float:
        return self.changed_at + durations.seconds(settings.window if self.flap else settings.settle)

    def reason(self, settings: Flapping) -> str:
        if self.flap:
            text = f"it is flapping: {self.flap}; nothing rolls until it has stayed the same for {settings.window}"
            return messages.typed(messages.Kind.FLAPPING, text)
        return settling(settings)


def settling(settings: Flapping) -> str:
    return messages.typed(messages.Kind.SETTLING, f"waiting until it has stayed the same for {settings.settle}")


def subjects(
    snapshot: Snapshot, contained: Callable[[Obj], AbstractContextManager[object]] = nullcontext
) -> Iterator[tuple[Obj, Form]]:
    """Everything whose change starts a restart, in a form that cosmetic changes leave the same.

    If `contained` swallows an error in working that form out, every change to the object counts.
    """
    found = [(daemon.obj, partial(_daemon_form, daemon, snapshot)) for daemon in snapshot.daemons.values()]
    for vendor in VENDORS.values():
        found += [(owner, partial(_owner_form, owner, vendor)) for owner in vendor.owners(snapshot.resources)]
    for obj, work_out in found:
        form = Form(objects.uid(obj), obj["spec"])
        with contained(obj):
            form = work_out()
        yield obj, form


def _daemon_form(daemon: OperandDaemonSet, snapshot: Snapshot) -> Form:
    owner = daemon.owner(snapshot.resources)
    undo = _undo(owner) if owner and daemon.operand.role == Role.DRIVER else ""
    # As it is written: the earlier template that an undo holds in its place is nobody's change.
    return Form(objects.uid(daemon.obj), daemon.essence(daemon.obj["spec"]["template"]), undo)


def _owner_form(owner: Obj, vendor: Vendor) -> Form:
    return Form(objects.uid(owner), vendor.driver_settings(owner), _undo(owner))


def record(history: History | None, form: Form, now: float, settings: Flapping) -> History:
    """The history after seeing `form`. The same object, if that is no change."""
    # An undo is a deliberate return, often with a node down, so what came before must not hold it back.
    if history is None or (form.undo and all(form.undo != earlier.undo for _, earlier in history.forms)):
        return History(((now, form),))
    previous = history.forms[-1][1]
    if form == previous:
        return history
    since = now - durations.seconds(settings.window)
    recent = sum(at > since for at, _ in history.forms)
    entries = (*history.forms[-min(recent + 1, MAX_REMEMBERED) :], (now, form))
    forms = [form for _, form in entries]
    contents = [form.content for form in forms]
    returns = sum(contents[i] != contents[i - 1] and contents[i] in contents[:i] for i in range(1, len(contents)))
    flap = history.flap if recent else ""
    if not flap and len({form.uid for form in forms}) > REPEATS:
        flap = "it is deleted and created again in a loop"
    elif not flap and returns >= REPEATS:
        flap = _alternation(diff.between(previous.content, form.content))
    return History(entries, flap)


def past_flap(daemon: OperandDaemonSet) -> str:
    """What a DaemonSet's revisions tell of flapping, at a time they do not tell.

    A return to a revision gives it the next number, so alternating leaves a gap below the newest two.
    """
    newest = sorted(daemon.revisions, key=lambda revision: -daemon.revisions[revision]["revision"])
    numbers = [*(daemon.revisions[revision]["revision"] for revision in newest), 0]
    if len(newest) < 2 or numbers[1] - numbers[2] <= REPEATS:
        return ""
    changes = daemon.changes_since(newest[1])
    return _alternation(changes) if changes else ""


def writers_command(obj: Obj) -> str:
    """What shows who keeps writing a DaemonSet or a vendor's resource."""
    if obj["kind"] == "DaemonSet":
        return f"gpuguard why {objects.key(obj)}"
    return f"kubectl get {objects.kubectl_name(obj)} -o yaml --show-managed-fields"


def _undo(owner: Obj) -> str:
    return objects.annotations(owner).get(names.UNDO, "")


def _alternation(changes: list[diff.Change]) -> str:
    return f"it changes back and forth ({diff.summary(changes)})"
