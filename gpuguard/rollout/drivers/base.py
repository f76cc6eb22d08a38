"""What rollouts and reports ask of a node's driver, however it gets there."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

from gpuguard.api.model import Model
from gpuguard.api.names import Task
from gpuguard.api.record import Rollout
from gpuguard.api.spec import PolicySpec
from gpuguard.basics import objects
from gpuguard.basics.objects import Obj
from gpuguard.cluster.daemons import OperandDaemonSet
from gpuguard.cluster.nodes import NodeView
from gpuguard.cluster.pods import Pod
from gpuguard.cluster.snapshot import Snapshot
from gpuguard.rollout.state.journal import Edit, Journal
from gpuguard.rollout.state.steps import Instructions, Step, Write
from gpuguard.vendors.base import Role, Vendor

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
    daemon: OperandDaemonSet | None = None
    revision: str = ""

    @property
    def role(self) -> Role:
        return self.daemon.operand.role if self.daemon else Role.DRIVER


class Drift(NamedTuple):
    """How the node differs from what is asked of it, and the objects that ask."""

    message: str
    changes: tuple[str, ...] = ()
    sources: Sequence[Obj] = ()


class Pending(NamedTuple):
    source: Obj
    """The DaemonSet or the vendor's resource that changed."""
    target: str
    change: str


class Instance(NamedTuple):
    """A driver at one moment: a DaemonSet's pod, or a module that a vendor's resource has loaded."""

    source: Obj
    pod: Pod | None
    run: object
    """Tells one start from the next. None while it does not run."""
    loading: bool
    ready: bool
    config: Obj
    """What it was started from. Empty while that is not known."""


class Loaded(NamedTuple):
    owner: Obj
    image: str
    version: str


@dataclass(frozen=True, eq=False)
class Source(ABC):
    """What a node takes a revision of, and a policy pins."""

    vendor: Vendor
    owner: Obj
    obj: Obj
    current: str | None
    newest: str
    """The current revision, or the latest one while there is none."""
    label: str = ""
    """The node label that chooses the revision. Only by that can a driver be withheld."""
    role: Role = Role.DRIVER

    @cached_property
    def uid(self) -> str:
        return objects.uid(self.obj)

    def on(self, node: NodeView) -> str | None:
        """None while a job holds an earlier driver: what is asked for is not what runs, so the record stands."""
        return None if self.vendor.name in node.holders else self.asked_of(node)

    @abstractmethod
    def asked_of(self, node: NodeView) -> str | None: ...

    def revision_for(self, target: str | None) -> str | None:
        """The newest revision with a rollout's target."""
        return target

    def target_of(self, revision: str) -> str:
        return revision

    def version_of(self, revision: str) -> str:
        """Empty for what is no driver."""
        return revision

    def newest_like(self, revision: str) -> str | None:
        """Revisions that differ only cosmetically count as one."""
        return revision

    def is_expected_on(self, node: NodeView) -> bool:
        """Whether it belongs there even at a moment when it is not `on` the node."""
        return False

    def fits_most(self, nodes: list[NodeView]) -> bool:
        return True


class Visit(Protocol):
    """What a driver's steps need to know of a node in flight."""

    @property
    def node(self) -> NodeView: ...
    @property
    def journal(self) -> Journal: ...
    @property
    def instructions(self) -> Instructions: ...
    @property
    def now(self) -> float: ...
    @property
    def edit(self) -> Edit: ...
    @property
    def counting_from(self) -> float: ...
    @property
    def rebooted(self) -> bool: ...
    @property
    def will_reboot(self) -> bool: ...
    def task(self, task: Task) -> Pod | None: ...
    def fail(self, reason: str) -> Write: ...


class NodeDriver(ABC):
    @staticmethod
    @abstractmethod
    def targets(vendor: Vendor, owner: Obj, snapshot: Snapshot) -> dict[str, str]:
        """What a vendor's resource asks for. Empty if its driver is of another kind."""

    @staticmethod
    @abstractmethod
    def version(vendor: Vendor, owner: Obj, snapshot: Snapshot) -> str:
        """The same as a driver version."""

    @staticmethod
    @abstractmethod
    def pinnable(vendor: Vendor, owner: Obj, snapshot: Snapshot) -> Iterator[Source]:
        """A vendor's upgrader, or RollingUpdate, would delete a pinned pod for ever."""

    @abstractmethod
    def running(self) -> Iterator[Driver]: ...

    @abstractmethod
    def instance(self, vendor: Vendor) -> Instance | None: ...

    def loaded_without_a_pod(self) -> Loaded | None:
        """What runs, where no pod's times tell when it started."""
        return None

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

    @abstractmethod
    def pending(self, *, refreshing: bool) -> Iterator[Pending]:
        """The changes that nobody but a policy would roll out."""

    @abstractmethod
    def left_to_upgraders(self) -> set[str]:
        """The vendors whose own upgrader has a change to roll out here."""

    def stray_unloader(self) -> Pod | None:
        """A pod that keeps trying to unload it, though it is wanted."""
        return None

    def keeps_operands_waiting(self) -> str | None:
        """Why no operand should be replaced before it has been."""
        return None

    def is_kept_out_by_a_cordon(self) -> bool:
        """Whether it is not loaded, and cannot load while the node is cordoned."""
        return False

    def labels_settled(self, left: Sequence[Need]) -> list[str]:
        """The node labels that choose its version, unless one of the needs that are `left` is its own."""
        return []

    def obstacle(self, rollout: Rollout, *, reboot: bool) -> str | None:
        """What keeps the node from starting."""
        return None

    def lost_in_a_reboot(self, rollouts: Sequence[Rollout]) -> str | None:
        """Why it would not come back from a reboot in a visit by these rollouts."""
        return None

    def is_lost_without(self, rollout: Rollout) -> bool:
        """Whether the old driver has gone and cannot be loaded again, so that only this rollout can bring one."""
        return False

    def unproven_image(self, rollout: Rollout, policy: PolicySpec) -> str | None:
        """An image that has to be known to exist before the old driver goes."""
        return None

    # The rest is a visit's, in the order of its stages. None means that there is nothing to do.

    def is_part_of(self, journal: Journal) -> bool:
        return True

    def is_gone_for_good(self, journal: Journal) -> bool:
        """Whether the node can no longer be given back as it was."""
        return False

    def once_drained(self, visit: Visit) -> Step | None:
        return None

    @abstractmethod
    def unload(self, visit: Visit) -> Step | None:
        """The step that stops the driver. It is taken only with workloads and operands gone."""

    @abstractmethod
    def await_unloaded(self, visit: Visit) -> Step | None: ...

    def tidy_up(self, visit: Visit, onward: Write) -> Step | None:
        """What an unload with no reboot leaves to do, before the step `onward`."""
        return None

    def during_reboot(self, visit: Visit) -> Step | None:
        """The step to take once the node is down, or back."""
        return None

    @abstractmethod
    def load(self, visit: Visit) -> Step | None:
        """The step towards its being ready."""

    def lets_operands_in(self) -> bool:
        """Whether the node says yet which operands it expects."""
        return True

    def unwound(self, edit: Edit) -> Edit:
        """What lets it load again, when a visit is given up in any stage."""
        return edit
