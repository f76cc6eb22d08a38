"""GPUDriverVerdict, what the whole fleet knows of one change. It is all spec, because backups leave a status out."""

from enum import StrEnum
from typing import Any

from gpuguard.api.model import Model
from gpuguard.api.record import CanaryNode, OwnerRef, Slot
from gpuguard.api.with_reasons import WithReasons


class State(StrEnum):
    UNPROVEN = "Unproven"
    PROVEN = "Proven"
    FAILED = "Failed"


class Result(StrEnum):
    PROVEN = "Proven"
    HALTED = "Halted"
    UNDONE = "Undone"


class Evidence(WithReasons):
    """What one attempt of one rollout showed."""

    result: Result
    rollout: str
    attempt: int = 0
    """How often the rollout had been retried."""
    policy: str
    reason: str = ""
    overruled: bool = False
    """Whether a person has since retried the rollout, or approved a repeat of it."""
    canaries: tuple[CanaryNode, ...] = ()
    """The rollout's canaries. They are kept while it is open, for a restore from a backup."""
    failed: tuple[Slot, ...] = ()
    """Its failed nodes, likewise."""
    brought: tuple[str, ...] = ()
    """Of an undo: the fingerprints or versions that nodes are taken back from."""
    returned: bool = False
    """Of an undo: whether it has taken its last node back. It then moves none again."""
    previous_targets: dict[str, str] = {}
    """What most nodes ran before the rollout."""
    previous_settings: dict[str, Any] | None = None
    """Of an undo: the driver settings that it wrote back. Secret-looking values are masked."""

    @property
    def is_failure(self) -> bool:
        return self.result != Result.PROVEN

    @property
    def fate(self) -> str:
        return "was undone" if self.result == Result.UNDONE else "failed"


class VerdictSpec(Model):
    state: State = State.UNPROVEN
    """What follows from the evidence that is not overruled."""
    vendor: str
    owner: OwnerRef
    """The vendor's resource that asked for the change."""
    targets: dict[str, str]
    """A fingerprint of each DaemonSet's template, or the version of a kernel module."""
    from_version: str = ""
    to_version: str = ""
    changes: tuple[str, ...] = ()
    """What differs from what most nodes ran. Secret-looking values are masked."""
    evidence: tuple[Evidence, ...] = ()
    """Oldest first."""
    returns_to: dict[str, str] = {}
    """While an undo is under way: by DaemonSet, the template that nodes get even if this change is written back."""
