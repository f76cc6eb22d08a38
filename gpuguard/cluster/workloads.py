"""Workloads: the pods that live and die together, and what the rest of the cluster says about stopping them.

One node's pods do not tell enough. A rank dies with a rank on another node, a replica can go only while another one
serves, and a Job's pods share its retries. So the snapshot keeps an index of the pods that belong together, and a
`Survey` reads a node's workloads off it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from propcache import cached_property

from gpuguard.basics import objects
from gpuguard.basics.objects import Obj
from gpuguard.cluster import batch_jobs, kueue, pauses
from gpuguard.cluster.nodes import NodeView
from gpuguard.cluster.pods import Pod
from gpuguard.vendors.base import Resources


class StandIn(Enum):
    """Whether another replica can do a replica's work."""

    NONE = auto()
    COMING = auto()
    """There are others, but each is still starting or is on a node that is being drained."""
    READY = auto()


@dataclass(frozen=True, eq=False)
class Group:
    """The unfinished pods, on any node, of one job with ranks, one Job or one Deployment."""

    pods: tuple[Pod, ...]
    uncounted: tuple[Pod, ...] = ()
    """Those that have failed or are stopping, and that their Job has yet to count. Some have finished."""

    @cached_property
    def nodes(self) -> frozenset[str]:
        """Pods that are not scheduled yet count as being on the node with no name."""
        return frozenset(pod.node for pod in self.running)

    @cached_property
    def running(self) -> tuple[Pod, ...]:
        return tuple(pod for pod in self.pods if not pod.terminating)

    @cached_property
    def by_owner(self) -> Counter[str]:
        return Counter(pod.peers for pod in self.running)

    @cached_property
    def is_endless(self) -> bool:
        return all(pod.lifetime.endless for pod in self.pods)

    @cached_property
    def uses_gpus(self) -> bool:
        return any(pod.gpu_vendors or pod.claims for pod in self.pods)

    @cached_property
    def last_placed(self) -> float:
        return max((pod.placed for pod in self.running if pod.bound), default=0)

    @cached_property
    def protected_until(self) -> float:
        return _protected_until(self.running)


class Restart(NamedTuple):
    """How to stop a workload that is marked restartable, so that all of it comes back."""

    group: str
    """Its key in the index."""
    switches: Mapping[pauses.Switch, Sequence[Pod]]
    """What pauses it, each with the pods that this stops. With none, it is evicted."""

    @property
    def pods(self) -> list[Pod]:
        return [pod for pods in self.switches.values() for pod in pods]


class Wishes(NamedTuple):
    """What a workload's owner has asked for, and where they can ask."""

    needed_until: float = 0
    """The latest time on any of its pods or their owners."""
    job: str = ""
    """The topmost of those owners, as `kind/name`, if that can be paused."""


class Workload(NamedTuple):
    """As one node sees it."""

    name: str
    pods: tuple[Pod, ...]
    """Those on this node."""
    ranks: Group | None = None
    """All its pods, if it is a job with ranks."""
    spans_nodes: bool = False
    is_endless: bool = False
    """Whether it serves until someone removes it."""
    protected_until: float = 0
    """Until when one of its pods is marked not to be disrupted."""
    stand_in: StandIn = StandIn.NONE
    loss: str = ""
    """Why it would not come back from an eviction. Empty if it would."""
    restart: Restart | None = None
    """Set if it is marked restartable, and would come back."""
    assignment: kueue.Assignment | None = None
    """Set if it is known here only by Kueue having given it the node. Its pods are workloads of their own."""
    wishes: Wishes = Wishes()


class Index:
    """The pods that belong together, by `Pod.gang` and by `Pod.peers`."""

    def __init__(self) -> None:
        self._members: dict[str, dict[str, Pod]] = defaultdict(dict)
        self._groups: dict[str, Group] = {}
        self._survey: Survey | None = None

    def update(self, old: Pod | None, new: Pod | None) -> None:
        for key in filter(None, (old.gang, old.peers)) if old else ():
            assert old
            self._members[key].pop(old.uid, None)
            if not self._members[key]:
                del self._members[key]
            self.forget(key)
        for key in (
            filter(None, (new.gang, new.peers)) if new and (new.is_uncounted_failure or not new.finished) else ()
        ):
            assert new
            self._members[key][new.uid] = new
            self.forget(key)

    def forget(self, key: str) -> None:
        """Something has changed about this group."""
        self._groups.pop(key, None)
        self._survey = None

    def group(self, key: str) -> Group:
        if key not in self._members:
            return Group(())
        if key not in self._groups:
            members = self._members[key].values()
            unfinished = tuple(pod for pod in members if not pod.finished)
            self._groups[key] = Group(unfinished, tuple(pod for pod in members if pod.is_uncounted_failure))
        return self._groups[key]

    def survey(self, drained: frozenset[str], evicted: frozenset[str] = frozenset()) -> "Survey":
        """`drained` has the nodes that are out, or are about to be, and `evicted` the pods that a forecast evicted."""
        if self._survey is None or (self._survey.drained, self._survey.evicted) != (drained, evicted):
            self._survey = Survey(self, drained, evicted)
        self._survey.drained = drained  # Equal, and quicker to compare next time.
        return self._survey


class Survey:
    """The workloads of each node, worked out once for as long as nothing that they depend on changes."""

    def __init__(self, index: Index, drained: frozenset[str], evicted: frozenset[str]) -> None:
        self._index, self.drained, self.evicted = index, drained, evicted
        self._spare: dict[str, int] = {}
        self._restarts: dict[str, Restart | None] = {}
        self._wishes: dict[str, Wishes] = {}
        self._known: dict[tuple[str, bool], tuple[NodeView, tuple[Workload, ...]]] = {}

    def on(self, node: NodeView, *, gpu_users_only: bool) -> tuple[Workload, ...]:
        view, found = self._known.get((node.name, gpu_users_only), (None, ()))
        if view is not node:
            by_name: dict[str, list[Pod]] = defaultdict(list)
            for pod in node.gpu_users if gpu_users_only else node.workloads:
                by_name[pod.gang or pod.uid].append(pod)
            found = tuple(
                self._job(node, pods) if pods[0].gang else self._single(node, pods[0]) for pods in by_name.values()
            )
            found += tuple(Workload(f"Kueue workload {each.workload}", (), assignment=each) for each in node.assigned)
            self._known[node.name, gpu_users_only] = (node, found)
        return found

    def spare(self, node: NodeView, pod: Pod) -> int:
        """How many more of the pod's peers can be drained: all but one ready replica, or as many as a Job can retry."""
        if pod.peers not in self._spare:
            peers = self._index.group(pod.peers)
            if job := _job_of(node.resources, pod):
                going = (each for each in peers.pods if each.node in self.drained or each.uid in self.evicted)
                spare = job["retriesLeft"] - len({each.uid for each in (*going, *peers.uncounted)})
            else:
                spare = sum(each.ready and each.node not in self.drained for each in peers.running) - 1
            self._spare[pod.peers] = spare
        return self._spare[pod.peers]

    def share(self, node: NodeView, pod: Pod) -> int:
        """How much of that `spare` it takes to drain this node."""
        peers = [each for each in node.workloads if each.peers == pod.peers]
        is_job = pod.is_of_a_job
        if node.name in self.drained:  # Its pods are allowed for already, and those that are stopping by their Job too.
            return -sum(each.terminating for each in peers) if is_job else 0
        return sum(not each.terminating and (is_job or each.ready) for each in peers)

    def _job(self, node: NodeView, pods: Sequence[Pod]) -> Workload:
        ranks = self._index.group(pods[0].gang)
        if pods[0].gang not in self._wishes:
            self._wishes[pods[0].gang] = _wishes(node.resources, ranks.running)
        losses = (self._loss(node, pod, ranks) for pod in pods if not pod.terminating)
        return Workload(
            name=pods[0].gang,
            pods=tuple(pods),
            ranks=ranks,
            spans_nodes=len(ranks.nodes) > (node.name in ranks.nodes),
            is_endless=ranks.is_endless and all(pod.lifetime.endless for pod in pods),
            protected_until=max(ranks.protected_until, _protected_until(pods)),
            loss=next(filter(None, losses), ""),
            restart=self._restart(node, pods[0]),
            wishes=self._wishes[pods[0].gang],
        )

    def _single(self, node: NodeView, pod: Pod) -> Workload:
        return Workload(
            name=pod.key,
            pods=(pod,),
            is_endless=pod.lifetime.endless,
            protected_until=_protected_until([pod]) if pod.protected else 0,
            stand_in=self._stand_in(node, pod) if pod.is_replica else StandIn.NONE,
            loss=self._loss(node, pod, None),
            restart=self._restart(node, pod),
            wishes=_wishes(node.resources, [pod]),
        )

    def _restart(self, node: NodeView, pod: Pod) -> Restart | None:
        """A Job's switch stops all its pods, whether or not they are ranks."""
        key = pod.gang or (pod.peers if pod.is_of_a_job else "")
        if not key:
            return _restart(node.resources, key, [pod])
        if key not in self._restarts:
            self._restarts[key] = _restart(node.resources, key, self._index.group(key).running)
        return self._restarts[key]

    def _stand_in(self, node: NodeView, pod: Pod) -> StandIn:
        if self.share(node, pod) <= self.spare(node, pod):
            return StandIn.READY
        nodes = self._index.group(pod.peers).nodes
        return StandIn.COMING if len(nodes) > (node.name in nodes) else StandIn.NONE

    def _loss(self, node: NodeView, pod: Pod, ranks: Group | None) -> str:
        if reason := _why_it_cannot_be_made_again(node.resources, pod):
            return reason
        if not pod.is_of_a_job:
            return ""
        job = _job_of(node.resources, pod)
        if job and ranks:  # Each rank that dies with it uses a retry.
            uncounted = sum(each.node != node.name for each in self._index.group(pod.peers).uncounted)
            has_retries = max(ranks.by_owner[pod.peers], 1) + uncounted <= job["retriesLeft"]
        else:
            has_retries = job is not None and self.share(node, pod) <= self.spare(node, pod)
        return batch_jobs.loss(job, pod.index_failures, has_retries=has_retries)


def owners(resources: Resources, pod: Pod) -> list[pauses.Outline] | None:
    reference = pauses.Reference(pod.owner_group_kind, pod.owner.name, pod.owner.uid) if pod.owner else None
    return pauses.owners(resources, pod.namespace, reference)


def _restart(resources: Resources, group: str, pods: Sequence[Pod]) -> Restart | None:
    """Every pod has to be marked. Without a switch, only a pod that serves for ever is sure to be made again."""
    switches: dict[pauses.Switch, list[Pod]] = defaultdict(list)
    evicted = 0
    for pod in pods:
        chain = owners(resources, pod)
        if chain is None or not pauses.is_marked(resources, pod.namespace, pod.restartable, chain):
            return None
        if _why_it_cannot_be_made_again(resources, pod):
            return None
        if switch := pauses.switch_of(resources, chain, pod.queued_as):
            switches[switch].append(pod)
        elif pod.lifetime.endless and not chain:
            evicted += 1
        else:
            return None
    return Restart(group, dict(switches)) if bool(switches) != bool(evicted) else None


def _why_it_cannot_be_made_again(resources: Resources, pod: Pod) -> str:
    """However it is stopped, by an eviction or by its job's own switch. Empty if it can."""
    if pod.owner is None:
        return "it has no controller"
    for kind, name in (("RuntimeClass", pod.runtime_class), ("PriorityClass", pod.priority_class)):
        if name and name not in resources.get(kind, {}):
            return f"its {kind} {name} is gone"
    if (job := _job_of(resources, pod)) and job["isWindingDown"]:
        return "its Job starts no more pods now that one has succeeded"
    return ""


def _wishes(resources: Resources, pods: Sequence[Pod]) -> Wishes:
    times, jobs = [], set()
    for pod in pods:
        chain = owners(resources, pod) or []
        times += [pod.lifetime.needed_until, *(owner.needed_until for owner in chain)]
        top = chain[-1] if chain else None
        jobs.add(f"{top.switch.kind.lower()}/{top.switch.name}" if top and top.can_pause else "")
    return Wishes(max(filter(None, times), default=0), jobs.pop() if len(jobs) == 1 else "")


def _job_of(resources: Resources, pod: Pod) -> Obj | None:
    if pod.owner is None or not pod.is_of_a_job:
        return None
    job = resources.get("Job", {}).get(f"{pod.namespace}/{pod.owner.name}")
    return job if job and objects.uid(job) == pod.owner.uid else None


def _protected_until(pods: Iterable[Pod]) -> float:
    return max((pod.lifetime.protected_until for pod in pods if pod.protected and not pod.terminating), default=0)
