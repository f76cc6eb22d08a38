"""GPURollout, the controller's record of one rollout, and the status of a policy."""

import hashlib
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any, Literal, Self

from pydantic import Field

from gpuguard.api.cost import EvictionCost, Meter
from gpuguard.api.model import Model
from gpuguard.api.with_reasons import WithReasons
from gpuguard.basics import messages, objects
from gpuguard.basics.messages import Kind
from gpuguard.basics.objects import Obj

GIVEN_BACK = messages.typed(Kind.UNKNOWN, "its pods did not leave, so it was given back")


class Stage(StrEnum):
    PREFLIGHT = "Preflight"
    ISOLATE = "Isolate"
    BEFORE_DRAIN = "BeforeDrain"
    EVICT = "Evict"
    STOP_OPERANDS = "StopOperands"
    AFTER_DRAIN = "AfterDrain"
    UNLOAD = "Unload"
    REBOOT = "Reboot"
    LOAD = "Load"
    START_OPERANDS = "StartOperands"
    VERIFY = "Verify"
    RELEASE = "Release"
    FAILED = "Failed"


class Phase(StrEnum):
    PENDING = "Pending"
    AWAITING_APPROVAL = "AwaitingApproval"
    PROGRESSING = "Progressing"
    WAITING = "Waiting"  # For something that comes by itself: a window, a gate, a soak.
    BLOCKED = "Blocked"  # By something that a person may have to remove.
    PAUSED = "Paused"
    HALTED = "Halted"
    COMPLETE = "Complete"
    SUPERSEDED = "Superseded"
    UNDONE = "Undone"
    CANCELLED = "Cancelled"

    @property
    def is_final(self) -> bool:
        return self in (Phase.COMPLETE, Phase.SUPERSEDED, Phase.UNDONE, Phase.CANCELLED)


class Condition(Model):
    type: str
    status: Literal["True", "False", "Unknown"]
    reason: str
    message: str = ""
    last_transition_time: str
    observed_generation: int = 0


class OwnerRef(Model):
    api_version: str
    kind: str
    name: str
    namespace: str = ""

    @classmethod
    def naming(cls, owner: Obj) -> Self:
        identity = {"name": objects.name(owner), "namespace": objects.namespace(owner)}
        return cls(api_version=owner["apiVersion"], kind=owner["kind"], **identity)

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}" if self.namespace else self.name


class Boot(Model):
    """A node that is to reboot, unless it has since this boot."""

    node: str
    boot_id: str = Field(alias="bootID")


class Failure(WithReasons):
    """Why a toolkit has failed. It is in the spec, so that a backup keeps it."""

    node: str
    reason: str
    retries: int
    """It stands until the rollout's `retries` differs from this."""
    containers: str = ""
    """A digest of the toolkit's containers, if they had changed. Every template that has them has failed too."""


class Outcome(Model):
    """How a rollout ended."""

    phase: Phase
    message: str = ""
    progress: str = ""
    total: int = 0
    updated: int = 0
    evicted: EvictionCost = EvictionCost()
    halt: str = ""
    retries: int = 0
    opened_at: str = ""
    started_at: str = ""
    finished_at: str = ""


class Expedite(Model):
    by: str
    """When its nodes are to be finished."""
    cut_off: str
    """From then on their jobs are no longer waited for."""
    requested_at: str
    nodes: str = ""
    """The first twelve digits of the SHA-256 of each one's UID, with spaces between."""
    boots: str = ""
    """For a Reboot, a digest of each one's boot ID. A node that has rebooted since is no longer covered."""
    is_for_all: bool = False
    """Whether these were all the nodes that the rollout had left, and not a selection."""
    taken_over_from: str = ""
    """The superseded rollout that had this order."""


class RolloutSpec(Model):
    type: Literal["Driver", "Reboot", "Toolkit"] = "Driver"
    policy: str
    """The GPURolloutPolicy under which it runs."""
    vendor: str = ""
    owner: OwnerRef | None = None
    """The vendor's resource whose change is being rolled out."""
    targets: dict[str, str] = {}
    """A fingerprint of each DaemonSet's template, or the version of a kernel module."""
    from_version: str = ""
    to_version: str = ""
    changes: tuple[str, ...] = ()
    """What differs from what most nodes ran. Secret-looking values are masked."""
    previous_target: str = ""
    """The fingerprint or version that most nodes ran."""
    previous_targets: dict[str, str] = {}
    """The same for each DaemonSet that changes."""
    previous_settings: dict[str, Any] | None = None
    """The driver settings that an undo writes back. Secret-looking values are masked."""
    reboots: tuple[Boot, ...] = ()
    """The nodes of a Reboot. With none, it takes those that have the annotation gpuguard.io/reboot-requested."""
    previous_operator: str = ""
    """The operator release that made their pod templates, where that is known."""
    supersedes: str = ""
    undoes: str = ""
    undone_targets: tuple[str, ...] | None = None
    """What the undone rollout brought. An undo takes only the nodes that run one of these."""
    left_by: str = ""
    """An undo that spared these nodes. Changing them after all needs approval."""
    repeats: str = ""
    """A rollout of this same change that failed or was undone. Such a repeat always needs approval."""
    approved: bool = False
    """Set by `gpuguard rollout approve`."""
    retries: int = 0
    """Raised by `gpuguard rollout retry`."""
    expedites: tuple[Expedite, ...] = ()
    """Added by `gpuguard rollout expedite`."""
    expedites_cancelled: int = 0
    """Raised by `gpuguard rollout expedite --cancel`."""
    skipped: tuple[str, ...] = ()
    """The failed nodes that `gpuguard rollout skip` has handed over. They do not count against the budget."""
    failure: Failure | None = None
    undo: bool = False
    """Set by `gpuguard rollout undo`."""
    undo_patch: str = ""
    """The merge patch that the undo made to the vendor's spec, as JSON. Secret-looking values are masked."""
    undo_from: str = ""
    """The UID and generation of the vendor's resource before that patch. The controller writes it to no other."""
    undo_retries: int | None = None
    """What `retries` was then."""
    outcome: Outcome | None = None
    """Set once it has ended, so that a backup without a status keeps that."""


class Slot(WithReasons):
    """A node's place in the budget, and the authority for what is done to it.

    A node can write its own annotations, so its journal alone never justifies an eviction or a reboot.
    """

    node: str
    uid: str
    attempt: int = 1
    reboot: bool = False
    boot_id: str = Field(default="", alias="bootID")
    gpus: int = 0
    """How many the node advertised when it was chosen."""
    inherited: bool = False
    """Begun for an earlier target, or before a retry. It starts over as soon as the rollout may."""
    given_back: bool = False
    """Being returned to service as it was."""
    started_at: str
    stage: Stage = Stage.PREFLIGHT
    since: str = ""
    message: str = ""

    @property
    def begun(self) -> bool:
        return self.stage != Stage.PREFLIGHT

    @property
    def failed(self) -> bool:
        return self.stage == Stage.FAILED


class Waiting(WithReasons):
    node: str
    reason: str
    kept_by: str = Field(default="", exclude_if=lambda namespace: not namespace)
    """If a job was evicted there in vain, the namespace of the pod that stayed."""
    kind: str | None = None
    """For a node that was passed over, the kind of its reason: HookRefused, Unknown or Other."""

    @property
    def typed_reason(self) -> str:
        if self.kind is None:  # Release 0.2.0 stored only the words.
            kind = Kind.HOOK_REFUSED if "the before-drain hook" in self.reason else Kind.OTHER
            return messages.typed(Kind.UNKNOWN if self.reason == GIVEN_BACK else kind, self.reason)
        return messages.typed(next((kind for kind in Kind if kind == self.kind), Kind.UNKNOWN), self.reason)


class CanaryNode(Model):
    node: str
    uid: str
    group: str
    finished_at: str = ""
    driver: str = ""
    """Identifies the driver's run, so that a restart during the soak shows."""
    soaked: bool = False


class Deadline(Model):
    setting: str
    at: str
    """The earliest time at which a job is evicted."""
    announced: bool = False
    """Whether jobs are being told. The time then comes no sooner."""
    passed: bool = False
    since: str = ""
    """When its nodes fell due."""
    announced_at: str = ""
    nodes: str = ""
    """The first twelve digits of the SHA-256 of each one's UID, with spaces between."""


class RolloutStatus(WithReasons):
    phase: Phase = Phase.PENDING
    message: str = ""
    """What it is doing or waiting for, and the command to run."""
    progress: str = ""
    total: int = 0
    updated: int = 0
    failed: int = 0
    ahead: int = 0
    """The nodes that got the change by themselves, and not from this rollout."""
    started_at: str = ""
    finished_at: str = ""
    seconds_per_node: int = 0
    """The mean time for which finished nodes were out."""
    evicted: EvictionCost = EvictionCost()
    """What its evictions have cost so far. `gpuguard history` has each of them."""
    evicted_in_flight: EvictionCost = EvictionCost()
    """The part of that which is from nodes still in flight."""
    withheld: Meter = Meter()
    """The free GPUs on its nodes while those were fenced or in flight."""
    in_flight: tuple[Slot, ...] = ()
    blocked: tuple[Waiting, ...] = ()
    """Some of the nodes that cannot start. They are tried again."""
    blocked_count: int = 0
    passed_over: tuple[Waiting, ...] = ()
    """The first of the nodes whose pods did not leave. They are tried again once idle, or on a retry."""
    passed_over_digests: tuple[str, ...] = ()
    """The others, each as the start of its name's SHA-256."""
    canaries: tuple[CanaryNode, ...] = ()
    canary_jobs: tuple[str, ...] = ()
    """The GPU workloads that have run on the canaries, each as the start of a SHA-256."""
    relapsed: tuple[str, ...] = ()
    """Canaries that fell ill in their soak, and were still ill at a retry. They are visited again."""
    lost_canaries: tuple[str, ...] = ()
    """Canaries that were deleted during their soak. The second halts the rollout."""
    lost: tuple[Waiting, ...] = ()
    """Nodes that were deleted after their driver had been stopped. They count as failed."""
    held_by_workloads: bool = False
    """Whether all that is left is nodes that a team's pods hold up."""
    owed_reboots: tuple[Boot, ...] = ()
    """Nodes that got the new driver but whose window closed before the reboot."""
    images: tuple[str, ...] = ()
    """Kernel module images that are known to exist."""
    waiting: int = 0
    """The nodes whose jobs are being waited for."""
    waiting_since: str = ""
    """When it was first free to begin."""
    deadline: Deadline | None = None
    """The earliest of its nodes' deadlines."""
    deadlines: tuple[Deadline, ...] = ()
    """One for each set of nodes that fell due together."""
    hindrance: str = ""
    """What may keep it from ever ending, and the command that would let it."""
    killed_jobs: dict[str, str] = {}
    """When each job was killed whose other ranks still linger, so that it is on the bill only once."""
    halt: str = ""
    retries: int = 0
    observed_generation: int = 0
    conditions: tuple[Condition, ...] = ()


class KnownSettings(Model):
    """Driver settings and what they produced, kept so that a later rollout can be undone."""

    owner: OwnerRef
    targets: dict[str, str]
    settings: dict[str, Any]
    operator: str = ""
    """The operator's release, where the resource tells it."""


class Origin(Model):
    """What an open rollout set out from. Its nodes stop showing that as they change, and its record may be deleted."""

    rollout: str
    owner: OwnerRef
    targets: dict[str, str]
    from_version: str = ""
    to_version: str = ""
    changes: tuple[str, ...] = ()
    previous_target: str = ""
    previous_targets: dict[str, str] = {}
    previous_settings: dict[str, Any] | None = None
    previous_operator: str = ""


class Pin(Model):
    """The revisions of one DaemonSet, or the versions of one kernel module, that a policy's nodes should run.

    A list of nodes has the first twelve digits of the SHA-256 of each one's UID, with spaces between.
    """

    source: str
    uid: str
    proven: str
    """The last revision that no open rollout has yet to prove."""
    joining: str
    """What every node that is not listed gets."""
    nodes: dict[str, str] = {}
    """By revision, the nodes that stay on another."""
    ahead: str = ""
    """The nodes that got the newest revision without a rollout."""
    label: str = ""
    """The node label that chooses a kernel module's version."""
    withheld: str = ""
    """A module version that has failed, and is kept off joining nodes."""


class PolicyStatus(Model):
    nodes: int = 0
    """The GPU nodes that it selects."""
    outdated: int = 0
    message: str = ""
    history: tuple[KnownSettings, ...] = ()
    origins: tuple[Origin, ...] = ()
    pins: tuple[Pin, ...] = ()
    failed_toolkits: dict[str, Any] = {}
    """By name, the spec of each rollout whose toolkit has failed. One that is deleted is made again from this."""
    observed_generation: int = 0
    conditions: tuple[Condition, ...] = ()


def digest(node: str) -> str:
    return hashlib.sha256(node.encode()).hexdigest()[:12]


@dataclass(frozen=True)
class Rollout:
    obj: Obj
    spec: RolloutSpec
    status: RolloutStatus

    @classmethod
    def read(cls, obj: Obj) -> Self:
        spec, status = RolloutSpec.model_validate(obj["spec"]), RolloutStatus.model_validate(obj.get("status", {}))
        if spec.outcome and not status.phase.is_final:  # It came back from a backup.
            status = RolloutStatus.model_validate(spec.outcome.as_json())
        return cls(obj, spec, status)

    @cached_property
    def name(self) -> str:
        return objects.name(self.obj)

    @property
    def is_active(self) -> bool:
        return not self.status.phase.is_final

    @property
    def answers_requests(self) -> bool:
        return self.spec.type == "Reboot" and not self.spec.reboots

    @cached_property
    def owed_boots(self) -> dict[str, str]:
        """By node, the boot that has to end."""
        return {each.node: each.boot_id for each in (*self.spec.reboots, *self.status.owed_reboots)}

    @cached_property
    def blocked(self) -> dict[str, str]:
        return {each.node: each.reason for each in self.status.blocked}

    @cached_property
    def passed_over(self) -> dict[str, str]:
        return {each.node: each.typed_reason for each in self.status.passed_over}

    def why_passed_over(self, node: str) -> str | None:
        unlisted = self._unlisted and digest(node) in self._unlisted
        return self.passed_over.get(node) or (GIVEN_BACK if unlisted else None)

    @cached_property
    def _unlisted(self) -> frozenset[str]:
        return frozenset(self.status.passed_over_digests)

    @cached_property
    def wasted(self) -> list[Waiting]:
        """The nodes on which a job was evicted in vain."""
        return [each for each in self.status.passed_over if each.kept_by]

    def deadline_of(self, token: str) -> Deadline | None:
        return self._deadlines.get(token)

    @cached_property
    def _deadlines(self) -> dict[str, Deadline]:
        return {token: each for each in self.status.deadlines for token in each.nodes.split()}

    def with_status(self, **fields: Any) -> Self:
        return type(self)(self.obj, self.spec, self.status.but(**fields))
