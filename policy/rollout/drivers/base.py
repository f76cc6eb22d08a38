"""What rollouts and reports ask of a node's driver, however it gets there."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from basics.objects import Obj
from policy.cluster.daemons import Daemon
from policy.cluster.snapshot import Snapshot
from policy.model import Model
from policy.rollout.journal import Journal
from policy.rollout.record import Rollout
from policy.rollout.spec import PolicySpec
from policy.rollout.steps import Step, Write
from vendors.base import Role, Vendor

if TYPE_CHECKING:
    from policy.rollout.visit import Visit

NOT_LOADED = "(not loaded)"
UNMANAGED = "(not the operator's)"
UNKNOWN = "(unknown)"


class Driver(Model):
    vendor: str
    version: str
    outdated: bool = False
    """Whether the vendor's resource asks for another version, or for other settings."""
    ready: bool = True


@dataclass(frozen=True)
class Need:
    vendor: Vendor
    owner: Obj
    is_driver: bool
    runs: str
    """The fingerprint or version that the node runs now."""
    daemon: Daemon | None = None
    revision: str = ""

    @property
    def role(self) -> Role:
        return self.daemon.operand.role if self.daemon else Role.DRIVER


class Drift(NamedTuple):
    """How the node differs from what is asked of it, and the objects that ask."""

    message: str
    changes: tuple[str, ...] = ()
    sources: Sequence[Obj] = ()


class NodeDriver(ABC):
    @staticmethod
    @abstractmethod
    def targets(vendor: Vendor, owner: Obj, snapshot: Snapshot) -> dict[str, str]:
        """What a vendor's resource asks for. Empty if its driver is of another kind."""

    @staticmethod
    @abstractmethod
    def version(vendor: Vendor, owner: Obj, snapshot: Snapshot) -> str:
        """The same as a driver version."""

    @abstractmethod
    def running(self) -> Iterator[Driver]: ...

    @abstractmethod
    def sources(self) -> list[Obj]:
        """The objects whose change would outdate it."""

    @abstractmethod
    def drift(self) -> Iterator[Drift]: ...

    @abstractmethod
    def needs(self) -> Iterator[Need]:
        """What a job holds is what the node runs, so it comes first."""

    @abstractmethod
    def revisions(self, targets: Mapping[str, str]) -> dict[str, str | None]:
        """By the UID of their source, the revisions that meet a rollout's targets."""

    def obstacle(self, rollout: Rollout, *, reboot: bool) -> str | None:
        """What keeps the node from starting."""
        return None

    def lost_in_a_reboot(self, rollouts: Sequence[Rollout]) -> str | None:
        """Why it would not come back from a reboot in a visit by these rollouts."""
        return None

    def unproven_image(self, rollout: Rollout, policy: PolicySpec) -> str | None:
        """An image that has to be known to exist before the old driver goes."""
        return None

    # The rest is a visit's, in the order of its stages. None means that there is nothing to do.

    def is_part_of(self, journal: Journal) -> bool:
        return True

    def is_gone_for_good(self, journal: Journal) -> bool:
        """Whether the node can no longer be given back as it was."""
        return False

    def once_drained(self, visit: "Visit") -> Step | None:
        return None

    @abstractmethod
    def unload(self, visit: "Visit") -> Step | None:
        """The step that stops the driver. It is taken only with workloads and operands gone."""

    @abstractmethod
    def await_unloaded(self, visit: "Visit") -> Step | None: ...

    def tidy_up(self, visit: "Visit", onward: Write) -> Step | None:
        """What an unload with no reboot leaves to do, before the step `onward`."""
        return None

    def during_reboot(self, visit: "Visit") -> Step | None:
        """The step to take once the node is down, or back."""
        return None

    @abstractmethod
    def load(self, visit: "Visit") -> Step | None:
        """The step towards its being ready."""
