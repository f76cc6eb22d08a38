"""The evidence: each version of an object, and each of gpuguard's writes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpuguard.basics.objects import Obj

STAGE = "gpuguard.io/stage"
JOURNAL = "gpuguard.io/journal"
FENCED = "gpuguard.io/fenced"
SKIP = "gpuguard.io/skip"
FENCE_TAINT = "status-taint.cluster-autoscaler.kubernetes.io/gpuguard-fence"
KMM_VERSION = "kmm.node.kubernetes.io/version-module."
UPGRADE_TAINT = "amd-gpu-driver-upgrade"
ENDED = ("Complete", "Superseded", "Undone", "Cancelled")  # The phases of a rollout that is over.
CORDONED_BY = "cordonedBy"  # What the witness keeps of a node's managedFields.


def is_driver(pod: Obj) -> bool:
    return any(container["name"] == "nvidia-driver-ctr" for container in pod["spec"]["containers"])


def is_workload(pod: Obj) -> bool:
    owners = {owner["kind"] for owner in pod["metadata"].get("ownerReferences", [])}
    containers = pod["spec"]["containers"] + pod["spec"].get("initContainers", [])
    limits = [name for container in containers for name in container.get("resources", {}).get("limits", {})]
    if any(name.startswith(("nvidia.com/", "amd.com/")) for name in limits):
        owners.discard("DaemonSet")  # No operand asks for a GPU.
    is_task = "gpuguard.io/task" in pod["metadata"].get("labels", {})
    return owners.isdisjoint(("DaemonSet", "NodeModulesConfig")) and not is_task and not is_driver(pod)


class Breach(NamedTuple):
    promise: int
    node: str
    text: str

    def __str__(self) -> str:
        return f"promise {self.promise}: {self.text}"


class Version(NamedTuple):
    revision: int
    """etcd's revision, which orders the changes of all kinds."""
    seen: float
    """In real seconds since the epoch, as are the times of writes."""
    obj: Obj
    deleted: bool = False

    @property
    def kind(self) -> str:
        return str(self.obj["kind"])

    @property
    def name(self) -> str:
        return str(self.obj["metadata"]["name"])

    @property
    def uid(self) -> str:
        return str(self.obj["metadata"]["uid"])

    @property
    def labels(self) -> dict[str, str]:
        return self.obj["metadata"].get("labels") or {}

    @property
    def annotations(self) -> dict[str, str]:
        return self.obj["metadata"].get("annotations") or {}


def is_claimed(node: Version) -> bool:
    """Whether a health system, another upgrader or a person has said that the node is to stay out."""
    nic_upgrade = node.labels.get("nvidia.com/ofed-driver-upgrade-state") or "upgrade-done"
    return (
        "dgxc.nvidia.com/nvsentinel-state" in node.labels
        or (node.labels | node.annotations).get("gpuguard.io/keep-out", "false") != "false"
        or nic_upgrade not in ("upgrade-required", "upgrade-done")
    )


def cordon_is_wanted(node: Version) -> bool:
    """Whether someone else relies on the cordon by now, whoever made it."""
    others = set(node.obj.get(CORDONED_BY, ())) - {"gpuguard", "driver-manager"}
    return bool(node.obj["spec"].get("unschedulable") and (others or is_claimed(node)))


class Write(NamedTuple):
    """A request of gpuguard's that the API server's audit log shows to have succeeded."""

    verb: str
    resource: str
    """With its subresource, as in `pods/eviction`."""
    namespace: str
    name: str
    uid: str | None
    """The UID that a deletion or eviction was limited to."""
    answer: Obj
    at: float = 0
    grace: int | None = None
    """The grace period that a deletion or eviction asked for."""


@dataclass
class Record:
    versions: list[Version]
    """Of nodes, driver pods, DaemonSets, policies and rollouts, in the order in which they came to be."""
    writes: list[Write]
    """In the order in which they were sent."""
    pods: dict[str, Obj]
    """The last state of every pod there has been, by UID."""
    workloads: Sequence[Version] = ()
    """Of users' pods, and of the Jobs, ReplicaSets, namespaces and classes behind them, in that order too."""
    skips: Sequence[tuple[float, float]] = ()
    """When the run moved the controller's clock on, and by how many seconds."""

    def __post_init__(self) -> None:
        nodes = (write.answer for write in self.writes if write.answer.get("kind") == "Node")
        self._written = {int(node["metadata"]["resourceVersion"]) for node in nodes}

    def clock(self, real: float) -> float:
        """What the controller's clock showed at a real time."""
        return real + sum(seconds for when, seconds in self.skips if when <= real)

    def by_gpuguard(self, node: Version) -> bool:
        return node.revision in self._written

    def node_changes(self) -> Iterator[tuple[Version, Version]]:
        latest: dict[str, Version] = {}
        for version in self.versions:
            if version.kind == "Node":
                if version.uid in latest and not version.deleted:
                    yield latest[version.uid], version
                latest[version.uid] = version
