"""A node's journal: its stage, and every value that we overwrote. It travels in the same patch as each change."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Final, Literal, Self

import orjson
import pydantic
from pydantic import Field

from gpuguard.api import names
from gpuguard.api.model import Model
from gpuguard.api.record import Stage
from gpuguard.api.stage_table import STAGES
from gpuguard.api.with_reasons import WithReasons
from gpuguard.basics import messages, objects, words
from gpuguard.basics.objects import Obj
from gpuguard.cluster import marks
from gpuguard.cluster.nodes import NodeView
from gpuguard.vendors import VENDORS
from gpuguard.vendors.base import Vendor

VERSION: Final = 2
MAX_BYTES = 16384
MAX_REASON = 1000  # Escaped, and with its commands beside it, this still leaves room for the rest.

# Keep Cluster Autoscaler and Karpenter from removing or repairing a node that we emptied.
SHIELDS = (
    "cluster-autoscaler.kubernetes.io/scale-down-disabled",
    "karpenter.sh/do-not-disrupt",
    "karpenter.sh/do-not-repair",
)

_Time = pydantic.Field(ge=0, lt=2**34)


class Inhibitor(Model):
    """A lock on the host that keeps it from rebooting."""

    holders: str
    since: float = _Time
    task: str
    """The UID of the last reboot task that ran into it."""


class Journal(WithReasons):
    """Give a new field a default. The version has to rise only if an earlier release must not act without it."""

    version: Literal[1, 2]
    node_uid: str = Field(alias="nodeUID")
    stage: Stage
    started: float = _Time
    since: float = _Time
    """When this stage began."""
    attempt: int
    target: str = ""
    revisions: dict[str, str] | None = None
    """By the UID of a DaemonSet or of a module's owner, what this attempt brings the node to."""
    boot_id: str = Field(default="", alias="bootID")
    vendors: tuple[str, ...]
    still_open: bool = False
    """Whether its isolation is yet to come, because Kueue may be about to assign it."""
    cordoned: bool = False
    """Whether the cordon is ours."""
    taints: tuple[str, ...] = ()
    """The keys of the taints that are ours."""
    labels: dict[str, str] = {}
    annotations: dict[str, str | None] = {}
    waiting_since: float | None = None
    """When its fence went up, if it had one. The wait for its jobs counts from then."""
    evicting_since: float | None = None
    job_pods: int = 0
    """How many pods of jobs it had then. With fewer, giving the node back means that a job was evicted in vain."""
    kept_by: str = Field(default="", max_length=63)
    """The namespace of the pod that stayed, in that case."""
    newest_pod: float | None = None
    """When the node's newest pod had been created at its isolation. Like the pods' times, it is the API server's."""
    latecomers: tuple[str, ...] | None = None
    """The UIDs of the pods that came all the same, and are evicted too. If yet more come, the node is given back."""
    driver_run: str | None = None
    """The run of the driver that is being verified."""
    early_validators: tuple[str, ...] | None = None
    """The UIDs of the validators that were there when we first saw that run."""
    stopped: bool = False
    """Whether any operand was stopped. If not, giving the node back needs no checks."""
    drivers: dict[str, int] = {}
    """The restart count of each driver pod, by UID, when this attempt began."""
    driver_crashes: dict[str, int] | None = None
    """The same for the container of each that had restarted most."""
    was_ready: bool = False
    """Whether a driver pod was ready then."""
    fault: str = ""
    """What was wrong with the GPUs before we came."""
    reason: str = ""
    """Why the node failed, or is being given back."""
    passed_over: bool = False
    reason_kind: str | None = None
    """The `messages.Kind` of the reason for which it is passed over."""
    hooks_done: tuple[str, ...] = ()
    """The hooks that have succeeded since the node left service, in whichever attempt."""
    hook_pod: str | None = None
    """The UID of the pod that runs this stage's hook, once it has been seen."""
    hook_seconds: float | None = Field(default=None, ge=0, lt=2**34)
    """That hook's timeout, which has to outlast its policy."""
    verified: bool = False
    """Whether it has passed, and waits at most for the rest of its domain."""
    muted: dict[str, str | None] = Field(default={}, exclude_if=lambda labels: not labels)
    """The earlier values of the labels that keep a health system from judging the node."""
    claimed_cordon: bool = Field(default=False, exclude_if=lambda claimed: not claimed)
    """Whether we have told a driver manager that it need not wait for the cordon to go."""
    inhibitor: Inhibitor | None = None

    @property
    def failed(self) -> bool:
        return self.stage == Stage.FAILED

    @property
    def is_past_waiting(self) -> bool:
        return self.evicting_since is not None or not STAGES[self.stage].may_wait

    @property
    def given_back(self) -> bool:
        """Whether the node is returning to service as it was."""
        return bool(self.reason) and not self.failed

    @property
    def began_crashing(self) -> bool:
        """Whether the driver was in a crash loop when this attempt began."""
        return any(self.drivers.values()) and not self.was_ready

    @property
    def involved(self) -> list[Vendor]:
        return [VENDORS[name] for name in self.vendors]


class Unusable(Exception):
    """The journal is corrupt, forged, copied from another node, or from a newer gpuguard."""


def read(node: NodeView, *, any_size: bool = False) -> Journal | None:
    """`any_size` is for undoing one that an earlier gpuguard overfilled."""
    if not node.in_flight:
        return None
    return _parsed(node, any_size=True) if any_size else node.derived(_parsed)


def _parsed(node: NodeView, *, any_size: bool = False) -> Journal:
    text = objects.annotations(node.obj).get(names.JOURNAL)
    if text is None:
        raise Unusable(f"it has the label {names.STAGE} but no journal")
    if len(text) > MAX_BYTES and not any_size:
        raise Unusable(f"its journal is over {MAX_BYTES} bytes")
    try:
        journal = Journal.model_validate_json(text)
    except pydantic.ValidationError as invalid:
        field = next(iter(invalid.errors()[0]["loc"]), "syntax")
        raise Unusable(f"its journal is corrupt or from a newer gpuguard (bad {str(field)[:40]})") from None
    if journal.node_uid != node.uid:
        raise Unusable("its journal was written for another node")
    if not _could_be_ours(journal):
        raise Unusable("its journal names something that gpuguard never writes")
    return journal


def _could_be_ours(journal: Journal) -> bool:
    return (
        VENDORS.keys() >= set(journal.vendors)
        and journal.stage in STAGES
        and all(any(vendor.may_write(label) for vendor in journal.involved) for label in journal.labels)
        and {vendor.taint["key"] for vendor in journal.involved} >= set(journal.taints)
        and {label for vendor in journal.involved for label in vendor.muting_labels} >= journal.muted.keys()
        and set(SHIELDS) >= journal.annotations.keys()
    )


def peek(node: NodeView, *, any_size: bool = False) -> Journal | None:
    """The journal, if the node has a usable one."""
    try:
        return read(node, any_size=any_size)
    except Unusable:
        return None


@dataclass(frozen=True)
class Edit:
    """A change to a node, built up together with the journal entries that would undo it."""

    node: NodeView
    journal: Journal
    labels: Mapping[str, str | None]
    annotations: Mapping[str, str | None]
    taints: tuple[Obj, ...]
    cordoned: bool

    @classmethod
    def begin(cls, node: NodeView, journal: Journal) -> Self:
        return cls(node, journal, {}, {}, tuple(objects.taints(node.obj)), node.cordoned)

    def note(self, **fields: Any) -> Self:
        return replace(self, journal=self.journal.but(**fields))

    def enter(self, stage: Stage, now: float) -> Self:
        return self.note(stage=stage, since=round(now, 3))

    def set_labels(self, values: Mapping[str, str]) -> Self:
        before = {label: self.node.labels[label] for label in values} | self.journal.labels
        return replace(self, labels={**self.labels, **values}).note(labels=before)

    def settle_label(self, label: str, value: str) -> Self:
        """Give a label the value that it keeps after the rollout."""
        return replace(self, labels={**self.labels, label: value}).note(
            labels=objects.without(self.journal.labels, label)
        )

    def waking(self, mark: str) -> Self:
        """Change a label for the sake of a controller that looks only then. It lasts until the next edit."""
        return replace(self, labels={**self.labels, names.WAKE: mark})

    def restore_labels(self) -> Self:
        # A label that someone has changed since is theirs now.
        ours = {key: old for key, old in self.journal.labels.items() if self.node.labels.get(key) in ("false", "")}
        return replace(self, labels={**self.labels, **ours}).note(labels={})

    def cordon(self) -> Self:
        return replace(self, cordoned=True)

    def claim_cordon(self) -> Self:
        """The value says that the cordon was there before the manager, which should therefore leave it."""
        present = objects.annotations(self.node.obj)
        missing = {key: "true" for key in self._cordon_claims if key not in present}
        return replace(self, annotations={**self.annotations, **missing}).note(claimed_cordon=True) if missing else self

    @property
    def _cordon_claims(self) -> list[str]:
        return [vendor.cordon_claim for vendor in self.journal.involved if vendor.cordon_claim]

    def uncordon(self) -> Self:
        """Give up the cordon, if it is ours. It stays for anyone who has come to rely on it."""
        is_ours_alone = self.journal.cordoned and not self.node.cordon_kept_for
        return replace(self, cordoned=self.cordoned and not is_ours_alone).note(cordoned=False)

    def mute(self) -> Self:
        present = self.node.labels
        wanted = {key: value for key, value in self._muting_labels.items() if key not in self.journal.muted}
        changed = {key: value for key, value in wanted.items() if present.get(key) != value}
        before = {key: present.get(key) for key in changed}
        return replace(self, labels={**self.labels, **changed}).note(muted=before | self.journal.muted)

    def unmute(self) -> Self:
        muting = self._muting_labels
        ours = {key: old for key, old in self.journal.muted.items() if self.node.labels.get(key) == muting[key]}
        return replace(self, labels={**self.labels, **ours}).note(muted={})

    @property
    def _muting_labels(self) -> dict[str, str]:
        return {key: value for vendor in self.journal.involved for key, value in vendor.muting_labels.items()}

    def taint(self, taint: Obj) -> Self:
        if self.node.has_taint(taint):
            return self
        return replace(self, taints=(*self.taints, taint)).note(taints=tuple({*self.journal.taints, taint["key"]}))

    def untaint(self, *keys: str) -> Self:
        """Remove those of the taints that are ours."""
        ours = {names.STEERING_TAINT["key"], *self.journal.taints}.intersection(keys)
        taints = tuple(taint for taint in self.taints if taint["key"] not in ours)
        return replace(self, taints=taints).note(taints=tuple(key for key in self.journal.taints if key not in ours))

    def take_over_fence(self) -> Self:
        """The visit's isolation replaces the fence in one patch, so the node is never open in between."""
        node = self.node
        if not node.fenced:
            return self
        needed = {vendor.taint["key"] for vendor in self.journal.involved if not vendor.cordons}
        taints = tuple(taint for taint in self.taints if taint["key"] in needed or not node.is_fence(taint))
        annotations = {**self.annotations, names.FENCED: None, names.FENCE_MADE_WAY: None}
        return replace(self, taints=taints, annotations=annotations).note(
            waiting_since=node.fenced_since,
            taints=tuple(sorted({*self.journal.taints, *needed})),
            cordoned=self.journal.cordoned or node.cordoned_by_fence,
        )

    def shield(self) -> Self:
        present = objects.annotations(self.node.obj)
        # A longer value could not be put back.
        fitting = (key for key in SHIELDS if len(present.get(key, "")) <= words.MAX_NAME)
        before = {key: present.get(key) for key in fitting if present.get(key) != "true"}
        shielded = replace(self, annotations=dict.fromkeys(before, "true"))
        return shielded.note(annotations=before | self.journal.annotations)

    def patch(self) -> Obj:
        reason = messages.edited(self.journal.reason, words.clipped(self.journal.reason, MAX_REASON))
        text = orjson.dumps(self.journal.but(version=VERSION, reason=reason).as_json()).decode()
        return self._patch({names.STAGE: self.journal.stage.value}, {names.JOURNAL: text})

    def final_patch(self) -> Obj:
        """Undo everything that the journal records, and remove it."""
        undone = self.restore_labels().unmute().untaint(*self.journal.taints).uncordon()
        if marks.keeps_out(self.node.obj) and not self.node.gpu_users:  # A cordon can unload a driver.
            undone = undone.cordon()
        claims = dict.fromkeys(self._cordon_claims if self.journal.claimed_cordon else ())
        return undone._patch({names.STAGE: None}, {**self.journal.annotations, **claims, names.JOURNAL: None})

    def _patch(self, labels: Obj, annotations: Obj) -> Obj:
        spec: Obj = {}
        if list(self.taints) != objects.taints(self.node.obj):
            spec["taints"] = list(self.taints) or None
        if self.cordoned != self.node.cordoned:
            spec["unschedulable"] = self.cordoned or None
        spent = {names.WAKE: None} if names.WAKE in self.node.labels else {}
        metadata = {"labels": {**spent, **self.labels, **labels}, "annotations": {**self.annotations, **annotations}}
        return {"metadata": metadata, "spec": spec}
