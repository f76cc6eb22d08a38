"""The little we need to know about a pod, small enough to keep for every pod in a large cluster."""

import contextlib
import functools
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gpuguard.api import names
from gpuguard.basics import objects, words
from gpuguard.basics.objects import Obj
from gpuguard.cluster import batch_jobs, lifetimes, pauses, ranks, reboot_locks, scratch, selectors
from gpuguard.cluster.lifetimes import DO_NOT_DISRUPT, Lifetime
from gpuguard.vendors import VENDORS

_SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
_ISOLATION = (objects.CORDON, *(vendor.taint for vendor in VENDORS.values()))
_REPLICA_SET = "ReplicaSet.apps"
_DEFAULT_GRACE_SECONDS = 30
_STARTING_REASONS = ("ContainerCreating", "PodInitializing")


class Owner(NamedTuple):
    kind: str
    name: str
    uid: str


@dataclass(frozen=True, slots=True)
class Pod:
    namespace: str
    name: str
    uid: str
    node: str
    """Where it runs, or for a DaemonSet's pod or a task where it is about to. Empty while unscheduled."""
    bound: bool
    labels: Mapping[str, str]
    owner: Owner | None
    phase: str
    ready: bool
    terminating: bool
    starting: bool
    """Whether the kubelet may be pulling or unpacking an image for it. Backing off is not starting."""
    trouble: str
    """Why a container is not running, such as CrashLoopBackOff."""
    running_init: str
    """The init container that is running or about to."""
    created: float
    admitted: float | None
    """When the kubelet took it on, by the node's clock."""
    started: float | None
    """When its first main container last started, by the node's clock. None unless it is running."""
    ran: bool
    """Whether its first main container has been created."""
    restarts: int
    gpu_vendors: tuple[str, ...]
    """The vendors whose GPUs it uses other than through a claim."""
    gpus: int
    claims: tuple[str, ...]
    switches: tuple[str, ...]
    """The vendors' node labels that keep a DaemonSet's pod on its node."""
    gang: str
    """The job that dies if this pod does, when that job has ranks."""
    protected: bool
    """Whether it is marked not to be disrupted."""
    disk_scratch: bool
    mirror: bool
    unreadable: bool = False
    """Whether all that we know of it is its name and its node."""
    tolerated: tuple[str, ...] = ()
    """The keys of the taints that it tolerates, of those with which a rollout isolates a node."""
    names_its_node: bool = False
    """Whether it was created with a `nodeName`, and so went past the scheduler and every taint."""
    lifetime: Lifetime = lifetimes.UNKNOWN
    notice: float | None = None
    """The time from which we have said that it may be evicted. 0 if someone has written something else there."""
    peers: str = ""
    """Tells the pods of one Job, or the replicas of one Deployment that may use a GPU, from all others."""
    placed: float = 0
    """When the scheduler gave it its node."""
    grace: float = 0
    """How many seconds it may take to stop."""
    stop_by: float = 0
    """When those are over, once it has been asked to."""
    runtime_class: str = ""
    index_failures: int = 0
    """How often its index of an Indexed Job has failed before."""
    other_resources: tuple[str, ...] = ()
    """The extended resources that it asks for and no vendor knows. Some may stand for a GPU."""
    owner_group_kind: str = ""
    most_restarts: int = 0
    """Of any one container. `restarts` is their sum, to which a reboot adds one for each."""
    lock_holders: str = ""
    """For a reboot task that ended on an inhibitor lock, who holds that."""
    mounts_host: bool = False
    queued_as: str = ""
    """The Workload under which Kueue admitted it, as `namespace/name`."""
    restartable: bool | None = None
    """What its own mark says, if it has one."""
    priority_class: str = ""
    """Empty for the two that Kubernetes brings, which cannot be deleted."""
    runs_once: bool = False
    """Whether its `restartPolicy` is `Never`."""
    is_uncounted_failure: bool = False

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    @property
    def is_daemon(self) -> bool:
        return self.owner is not None and self.owner.kind == "DaemonSet"

    @property
    def is_replica(self) -> bool:
        return self.owner_group_kind == _REPLICA_SET

    @property
    def is_of_a_job(self) -> bool:
        return self.owner_group_kind == batch_jobs.GROUP_KIND

    @property
    def revision(self) -> str:
        return self.labels.get("controller-revision-hash", "")

    @property
    def task(self) -> str:
        return self.labels.get(names.TASK, "")


def logs(pod: Pod) -> str:
    return f"kubectl logs -n {pod.namespace} {pod.name}"


def describe(pod: Pod) -> str:
    return f"kubectl describe pod -n {pod.namespace} {pod.name}"


def read(pod: Obj) -> Pod:
    metadata, spec, status = pod["metadata"], pod["spec"], pod.get("status", {})
    labels, annotations = objects.labels(pod), objects.annotations(pod)
    owner, owner_group_kind = _owner(pod)
    inits, mains = status.get("initContainerStatuses", ()), status.get("containerStatuses", ())
    waiting = [objects.dig(state, "state", "waiting", "reason") for state in (*inits, *mains)]
    trouble = next((reason for reason in waiting if reason and reason not in _STARTING_REASONS), "")
    phase, priority_class = status.get("phase", "Pending"), spec.get("priorityClassName", "")
    restarts = [state.get("restartCount", 0) for state in (*inits, *mains)]
    first = next((state for state in mains if state["name"] == spec["containers"][0]["name"]), None)
    gpu_vendors, gpus, other_resources = _gpu_use(pod)
    claims, created = _claims(spec, status), objects.seconds(metadata.get("creationTimestamp")) or 0
    tolerated = tuple(taint["key"] for taint in _ISOLATION if objects.tolerates(spec.get("tolerations", ()), taint))
    return Pod(
        namespace=sys.intern(metadata["namespace"]),
        name=metadata["name"],
        uid=metadata["uid"],
        node=sys.intern(spec.get("nodeName") or _pinned_node(spec, owner)),
        bound=bool(spec.get("nodeName")),
        labels=_shared_labels(tuple(labels.items())),
        owner=owner,
        owner_group_kind=owner_group_kind,
        phase=sys.intern(phase),
        ready=objects.is_ready(pod),
        terminating=objects.is_deleting(pod),
        starting=bool(spec.get("nodeName"))
        and not trouble
        and (phase == "Pending" or (phase == "Running" and any(waiting))),
        trouble=sys.intern(trouble),
        running_init=sys.intern(_running_init(spec, inits)),
        created=created,
        placed=_placed(status, created),
        grace=spec.get("terminationGracePeriodSeconds", _DEFAULT_GRACE_SECONDS),
        stop_by=_time(metadata.get("deletionTimestamp")),
        runtime_class=sys.intern(spec.get("runtimeClassName", "")),
        priority_class="" if priority_class.startswith("system-") else sys.intern(priority_class),
        runs_once=spec.get("restartPolicy") == "Never",
        is_uncounted_failure=batch_jobs.is_yet_to_be_counted(pod),
        index_failures=_count(annotations.get(batch_jobs.INDEX_FAILURES, "")),
        admitted=objects.seconds(status.get("startTime")),
        started=objects.seconds(objects.dig(first, "state", "running", "startedAt")),
        ran=any(objects.dig(first, "state", state) is not None for state in ("running", "terminated")),
        restarts=sum(restarts),
        most_restarts=max(restarts, default=0),
        lock_holders=reboot_locks.holders(first) if labels.get(names.TASK) == names.Task.REBOOT else "",
        gpu_vendors=gpu_vendors,
        gpus=gpus,
        other_resources=other_resources,
        claims=claims,
        switches=_switches(spec) if owner_group_kind == "DaemonSet.apps" else (),
        gang=ranks.job_name(pod),
        peers=_peers(
            metadata["namespace"], labels, owner, owner_group_kind, bool(gpu_vendors or other_resources or claims)
        ),
        protected=annotations.get(DO_NOT_DISRUPT, "false") != "false" or annotations.get(_SAFE_TO_EVICT) == "false",
        tolerated=tolerated,
        lifetime=lifetimes.of_pod(pod),
        notice=_time(annotations[names.EVICTION_NOTICE]) if names.EVICTION_NOTICE in annotations else None,
        names_its_node=_names_its_node(metadata),
        disk_scratch=scratch.is_on_disk(pod),
        mounts_host=bool(objects.host_paths(spec)),
        queued_as=_queued_as(metadata["namespace"], annotations),
        restartable=pauses.mark(pod),
        mirror="kubernetes.io/config.mirror" in annotations,
    )


@functools.lru_cache(maxsize=4096)
def _shared_owner(kind: str, name: str, uid: str, group_kind: str) -> tuple[Owner, str]:
    return Owner(kind, name, uid), group_kind


def _owner(pod: Obj) -> tuple[Owner | None, str]:
    if not (reference := objects.controller(pod)):
        return None, ""
    # The API server limits none of these.
    fields = (reference["kind"], reference["name"], reference["uid"], objects.group_kind(reference))
    return _shared_owner(*map(words.token, fields))


def _queued_as(namespace: str, annotations: Mapping[str, str]) -> str:
    name = annotations.get("kueue.x-k8s.io/workload")
    return sys.intern(f"{namespace}/{words.token(name)}") if name else ""


def _switches(spec: Obj) -> tuple[str, ...]:
    selected = (label for label, value in spec.get("nodeSelector", {}).items() if value == "true")
    return tuple(sys.intern(label) for label in selected if any(vendor.is_switch(label) for vendor in VENDORS.values()))


@functools.lru_cache(maxsize=4096)
def _shared_labels(items: tuple[tuple[str, str], ...]) -> Mapping[str, str]:
    """Replicas have equal labels, so they can share one copy."""
    return {sys.intern(key): sys.intern(value) for key, value in items}


def _pinned_node(spec: Obj, owner: Owner | None) -> str:
    if owner is None or owner.kind not in ("DaemonSet", "Node"):  # A node owns our task pods.
        return ""
    fields = (field for term in selectors.required_terms(spec) for field in term.get("matchFields", ()))
    return next((field["values"][0] for field in fields if field["key"] == "metadata.name"), "")


def _names_its_node(metadata: Obj) -> bool:
    """A scheduler's binding leaves the field without a manager."""
    entries = metadata.get("managedFields") or ()
    return any(objects.dig(entry, "fieldsV1", "f:spec", "f:nodeName") is not None for entry in entries)


def _running_init(spec: Obj, statuses: list[Obj]) -> str:
    done = {state["name"] for state in statuses if objects.dig(state, "state", "terminated", "exitCode") == 0}
    inits = (init["name"] for init in spec.get("initContainers", ()) if init.get("restartPolicy") != "Always")
    return next((name for name in inits if name not in done), "")


def _gpu_use(pod: Obj) -> tuple[tuple[str, ...], int, tuple[str, ...]]:
    used, count = [], 0
    asked = [
        (resource, amount)
        for container in objects.containers(pod["spec"])
        for resource, amount in (
            objects.dig(container, "resources", "requests", default={})
            | objects.dig(container, "resources", "limits", default={})
        ).items()
        if "/" in resource and str(amount) != "0"
    ]
    for vendor in VENDORS.values():
        amounts = [objects.count(amount) for resource, amount in asked if vendor.is_gpu_resource(resource)]
        if amounts or vendor.reaches_gpu(pod):
            used.append(vendor.name)
            count += sum(amounts)
    others = {name for name, _ in asked if not any(vendor.is_gpu_resource(name) for vendor in VENDORS.values())}
    return tuple(used), count, tuple(map(sys.intern, sorted(others)))


def _claims(spec: Obj, status: Obj) -> tuple[str, ...]:
    entries = (
        *spec.get("resourceClaims", ()),
        *status.get("resourceClaimStatuses", ()),
        status.get("extendedResourceClaimStatus", {}),
    )
    return tuple(sorted({entry["resourceClaimName"] for entry in entries if entry.get("resourceClaimName")}))


def _peers(namespace: str, labels: Mapping[str, str], owner: Owner | None, owner_kind: str, may_use_gpu: bool) -> str:
    """A Deployment's ReplicaSets differ only in the hash that ends their names."""
    if owner and owner_kind == batch_jobs.GROUP_KIND:
        return sys.intern(batch_jobs.peers(namespace, owner.uid))
    if owner and owner_kind == _REPLICA_SET and may_use_gpu:
        deployment = owner.name.removesuffix(f"-{labels.get('pod-template-hash')}")
        return sys.intern(f"Deployment {namespace}/{deployment}")
    return ""


def _placed(status: Obj, created: float) -> float:
    scheduled = (
        each for each in status.get("conditions", ()) if (each["type"], each["status"]) == ("PodScheduled", "True")
    )
    return max([created, *(_time(each.get("lastTransitionTime")) for each in scheduled)])


def _time(text: str | None) -> float:
    """A team decides these, and may make one up that is no date."""
    with contextlib.suppress(ValueError, OverflowError):
        return objects.seconds(text) or 0
    return 0


def _count(text: str) -> int:
    return int(text) if text.isascii() and text.isdigit() and len(text) < 10 else 0
