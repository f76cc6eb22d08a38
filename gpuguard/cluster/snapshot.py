"""The cluster as decisions see it. The controller keeps one current; the commands build one from lists."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from gpuguard.api.settings import Settings
from gpuguard.basics import objects
from gpuguard.basics.objects import Obj
from gpuguard.cluster import (
    batch_jobs,
    daemons,
    kueue,
    marks,
    operands,
    pauses,
    returns,
    stand_ins,
    trim,
    trust,
    workloads,
)
from gpuguard.cluster.daemons import OperandDaemonSet
from gpuguard.cluster.nodes import NodeView
from gpuguard.cluster.pods import Pod
from gpuguard.vendors import VENDORS
from gpuguard.vendors.base import Operand, Role, Vendor

POLICY = "GPURolloutPolicy"
ROLLOUT = "GPURollout"
VERDICT = "GPUDriverVerdict"

_NO_OWNER = ""
_BUILDING_KINDS = {kind.group_kind for vendor in VENDORS.values() for kind in vendor.support_kinds}
_NODE_KINDS = {"Node", *(kind.kind for vendor in VENDORS.values() for kind in vendor.node_kinds)}


@dataclass
class Changes:
    """What changed since a reconciler last looked."""

    kinds: set[str] = field(default_factory=set)
    nodes: set[str] = field(default_factory=set)
    """The GPU nodes whose view changed, or that were deleted."""
    everything: bool = False
    """Any node's view may have changed."""

    def add(self, other: Self) -> None:
        self.kinds |= other.kinds
        self.nodes |= other.nodes
        self.everything |= other.everything

    def __bool__(self) -> bool:
        return self.everything or bool(self.kinds)


class Problem(NamedTuple):
    kind: str
    message: str


class Snapshot:
    """Objects are trimmed by `trim.kept`. Views are built on demand and kept until their node changes."""

    def __init__(self, settings: Settings, namespace: str) -> None:
        self.settings = settings
        self.namespace = namespace
        self.resources: dict[str, dict[str, Obj]] = defaultdict(dict)
        self.outside: dict[str, dict[str, Obj]] = defaultdict(dict)
        """What `trust` keeps out of `resources`, because a tenant may have written it. It decides nothing."""
        self.trust = trust.work_out(settings, namespace)
        self.unsettled: dict[str, str] = {}
        """Why nothing may roll yet, by the `objects.identity` of a DaemonSet or of a vendor's resource."""
        self.crd_faults: dict[str, str] = {}
        """Why one of our own CRDs cannot be relied on, by its name. Only the controller fills this in."""
        self.problems: Mapping[str, Problem] | None = None
        """By policy, what is wrong with it or its nodes. Only the controller fills this in, once it has looked."""
        self.missed_probes = 0
        """How many of the controller's dry runs in a row the API server did not bring to the webhook."""
        self.stand_ins: dict[str, bool] = {}
        """The nodes that are set aside, each with whether its stand-in is bare."""
        self.builds: dict[str, dict[str, Pod]] = defaultdict(dict)
        """By namespace, the pods that make a kernel module's image. They run on any node."""
        self.privileged_namespaces: set[str] = set()
        """Where a pod that mounts its host has been let in. Whoever may write there can already do as a node does."""
        self.workloads = workloads.Index()
        self.moved: dict[tuple[str, str], pauses.Outline] = {}
        """By kind and key, the jobs that have the note of a move."""
        self.watched_since: float = 0
        """When the controller that keeps it began to lead."""
        self.notices_begun: dict[str, float] = {}
        """By node, when that controller last began the notice of a pod there."""
        self._assignments = kueue.Index()
        self._pods: dict[str, dict[str, Pod]] = defaultdict(dict)
        self._slices: dict[str, dict[str, Obj]] = defaultdict(dict)
        self._views: dict[str, NodeView] = {}
        self._gpu_nodes: list[NodeView] | None = None
        self._daemons: dict[str, OperandDaemonSet] | None = None
        self.supposedly_evicted: frozenset[str] = frozenset()
        """In a forecast's copy, the UIDs of Jobs' pods that it has evicted. Their Jobs have yet to count them."""
        self._updates = 0

    @classmethod
    def from_objects(cls, items: Iterable[Obj], settings: Settings | None = None, namespace: str = "gpuguard") -> Self:
        snapshot = cls(settings or Settings(), namespace)
        for item in items:
            snapshot.put(item)
        return snapshot

    @property
    def version(self) -> object:
        """Equal for as long as nothing in it has changed."""
        return self._updates, dict(self.unsettled), dict(self.crd_faults)

    @property
    def daemons(self) -> Mapping[str, OperandDaemonSet]:
        """The operand DaemonSets, by UID."""
        if self._daemons is None:
            revisions: dict[str, dict[str, Obj]] = defaultdict(dict)
            for revision in self.resources["ControllerRevision"].values():
                revisions[_owner_uid(revision)][objects.labels(revision).get(daemons.REVISION_LABEL, "")] = revision
            self._daemons = {
                objects.uid(obj): self._daemon(obj, operand, revisions)
                for _, obj in sorted(self.resources["DaemonSet"].items())
                if (operand := operands.identify(obj, self.settings))
            }
        return self._daemons

    def _daemon(self, obj: Obj, operand: Operand, revisions: Mapping[str, Mapping[str, Obj]]) -> OperandDaemonSet:
        orphaned = revisions[_NO_OWNER].items() if operand.role == Role.DRIVER else ()
        inherited = {hash_: each for hash_, each in orphaned if objects.namespace(each) == objects.namespace(obj)}
        own, keys = revisions[objects.uid(obj)], self.settings.bookkeeping_keys
        daemon = OperandDaemonSet(obj, operand, operands.is_ignored(obj), own, keys, inherited)
        daemon = replace(daemon, lost=self._lost_revisions(daemon))
        return returns.applied(daemon, self.resources[VERDICT].values())

    def _lost_revisions(self, daemon: OperandDaemonSet) -> frozenset[str]:
        """A pod's revision that we lack may only be newer than our cache. One that a pin names we have seen before."""
        if not (daemon.operand.is_disruptive and daemon.revisions):
            return frozenset()
        statuses = (policy.get("status") or {} for policy in self.resources[POLICY].values())
        own = (pin for each in statuses for pin in each.get("pins", ()) if pin.get("uid") == objects.uid(daemon.obj))
        pinned = {
            each for pin in own for each in (pin.get("proven"), pin.get("joining"), *pin.get("nodes", ())) if each
        }
        return frozenset(pinned - daemon.revisions.keys() - daemon.inherited.keys())

    def owners(self) -> list[tuple[Vendor, Obj]]:
        """The vendors' resources that operands are made from."""
        return [(vendor, owner) for vendor in VENDORS.values() for owner in vendor.owners(self.resources)]

    def node(self, name: str) -> NodeView | None:
        if name not in self._views and (obj := self.resources["Node"].get(name)):
            pods = tuple(pod for _, pod in sorted(self._pods.get(name, {}).items()))
            published = {s["spec"]["driver"] for s in self._slices.get(name, {}).values() if s["spec"]["any"]}
            assigned, neighbours = self._assignments.on(obj), self.settings.neighbours
            view = NodeView(obj, pods, self.resources, self.daemons, published, self.trust, neighbours, assigned)
            self._views[name] = stand_ins.for_node(view, bare=self.stand_ins[name]) if name in self.stand_ins else view
        return self._views.get(name)

    def copy(self) -> Self:
        """One in which to suppose things of nodes, policies and rollouts. It shares the views worked out so far."""
        other = copy.copy(self)
        other.resources = defaultdict(dict, {kind: dict(items) for kind, items in self.resources.items()})
        other._views = dict(self._views)
        return other

    def suppose(self, node: NodeView) -> None:
        self._drop_view(node.name)
        self._views[node.name] = node

    def set_aside(self, name: str) -> bool:
        """Have decisions pass a node over, or if they already do, see nothing on it. False if that is so already."""
        before = self.stand_ins.get(name)
        self.stand_ins[name] = before is not None
        self._drop_view(name)
        return not before

    def begin_notice(self, name: str, now: float) -> None:
        self.notices_begun[name] = int(now)  # Whole seconds, like a deadline, which a notice on time must not put off.
        self._updates += 1

    def take_back(self, name: str) -> None:
        self.stand_ins.pop(name, None)
        self._drop_view(name)

    @property
    def unscheduled(self) -> Iterable[Pod]:
        return self._pods.get("", {}).values()

    def nodes(self) -> list[NodeView]:
        return [view for name in self.resources["Node"] if (view := self.node(name))]

    def gpu_nodes(self) -> list[NodeView]:
        """The same list, which nobody may change, for as long as no view is replaced."""
        if self._gpu_nodes is None:
            self._gpu_nodes = [view for view in self.nodes() if view.vendors or view.in_flight]
        return self._gpu_nodes

    def changed(self, changes: Changes) -> list[NodeView]:
        """The views that a reconciler needs to look at again."""
        return self.gpu_nodes() if changes.everything else list(filter(None, map(self.node, sorted(changes.nodes))))

    def put(self, obj: Obj) -> Changes:
        """Add or replace an object as the API server returned it."""
        new = trim.kept(obj)
        return self.update(None if isinstance(new, Pod) else self.resources[new["kind"]].get(objects.key(new)), new)

    def update(self, old: Obj | Pod | None, new: Obj | Pod | None) -> Changes:
        """Take in one change to a trimmed object, in time that does not grow with the cluster."""
        item = new or old
        self._updates += 1
        if isinstance(item, Pod):
            if isinstance(old, Pod):
                self._pods[old.node].pop(old.key, None)
            if isinstance(new, Pod):
                self._pods[new.node][new.key] = new
                if new.mounts_host:
                    self.privileged_namespaces.add(new.namespace)
            before, after = (pod if isinstance(pod, Pod) else None for pod in (old, new))
            self.workloads.update(before, after)
            own_nodes = {pod.node for pod in (before, after) if pod}
            changes = self._touch("Pod", own_nodes | self._assignments.update_pod(before, after))
            changes.add(self._note_build(item, is_gone=new is None))
            return changes
        assert item is not None
        kind, key = item["kind"], objects.key(item)
        is_covered = self.trust.covers(item)
        _store((self.resources if is_covered else self.outside)[kind], key, item if new else None)
        if trust.may_change(item, self.outside) and self._weigh_trust():
            return self._changed_everything({kind, *trust.FORGEABLE_KINDS})
        if not is_covered:
            return Changes()
        versions = [obj for obj in (old, new) if isinstance(obj, dict)]
        if kind in pauses.TABLE or kind == "Namespace":
            return self._job_changed(item, versions[0] if old else None, item if new else None)
        if kind == "Node":
            self._assignments.update_node(versions[0] if old else None, item if new else None)
        if kind in _NODE_KINDS:
            self._drop_view(key)
            return Changes({kind}, {key})
        if kind == "ResourceSlice":
            _store(self._slices[item["spec"]["nodeName"]], key, item if new else None)
            return self._touch(kind, {item["spec"]["nodeName"]})
        if kind == "ResourceClaim":  # Both vendors name their pools after the node.
            results = (result for claim in versions for result in claim["status"]["allocation"]["devices"]["results"])
            return self._touch(kind, {result["pool"] for result in results})
        if kind == POLICY and any(each.lost != self._lost_revisions(each) for each in (self._daemons or {}).values()):
            return self._changed_everything({kind})
        if kind in (POLICY, ROLLOUT):
            return Changes({kind})
        if not any(self._concerns_operands(obj) for obj in versions):
            return Changes()
        return self._changed_everything({kind})

    def _job_changed(self, item: Obj, old: Obj | None, new: Obj | None) -> Changes:
        """A job, its Workload or its namespace. Any of them can say how the job's pods may be stopped."""
        kind, key, nodes = item["kind"], objects.key(item), set[str]()
        before, after = ((each or {}).get("pause") or (each or {}).get("mark") for each in (old, new))
        had_note = self.moved.pop((kind, key), None) is not None
        if isinstance(after, pauses.Outline) and after.note:
            self.moved[kind, key] = after
        if before != after:
            self.workloads.forget(key)
        if kind == kueue.KIND:
            nodes = self._assignments.update_workload(key, new)
        elif kind == "Job":
            peers = batch_jobs.peers(objects.namespace(item), objects.uid(item))
            self.workloads.forget(peers)
            nodes = set(self.workloads.group(peers).nodes)
        changes = self._touch(kind, nodes)
        if had_note or (kind, key) in self.moved or (before != after and (kind == "Namespace" or (old and new))):
            changes.kinds.add(kind)
        return changes

    def _note_build(self, pod: Pod, *, is_gone: bool) -> Changes:
        was_build = self.builds.get(pod.namespace, {}).pop(pod.name, None) is not None
        is_build = not is_gone and pod.owner_group_kind in _BUILDING_KINDS
        if is_build:
            self.builds[pod.namespace][pod.name] = pod
        return Changes({"Pod"} if (was_build or is_build) and pod.namespace in self.trust.namespaces else set())

    def _changed_everything(self, kinds: set[str]) -> Changes:
        self._views.clear()
        self._gpu_nodes = None
        self._daemons = None
        return Changes(kinds, everything=True)

    def _weigh_trust(self) -> bool:
        """Whether the trusted namespaces have changed. If so, objects are sorted anew."""
        before, self.trust = self.trust, trust.work_out(self.settings, self.namespace, self.resources, self.outside)
        if self.trust == before:
            return False
        for kind in trust.FORGEABLE_KINDS:
            items = self.resources[kind] | self.outside[kind]
            self.resources[kind] = inside = self.trust.among(items)
            self.outside[kind] = {key: obj for key, obj in items.items() if key not in inside}
        return True

    def _concerns_operands(self, obj: Obj) -> bool:
        if obj["kind"] == "ControllerRevision":
            return _owner_uid(obj) in (_NO_OWNER, *self.daemons)
        return (
            obj["kind"] != "DaemonSet"
            or bool(marks.locked_by(obj))
            or operands.identify(obj, self.settings) is not None
        )

    def _drop_view(self, name: str) -> NodeView | None:
        self._gpu_nodes = None
        self._updates += 1
        return self._views.pop(name, None)

    def _touch(self, kind: str, nodes: set[str]) -> Changes:
        relevant = set()
        for name in nodes:
            before = self._drop_view(name)
            view = before or self.node(name)
            if view and (view.vendors or view.in_flight or (self.settings.extra_operands and view.wanted)):
                relevant.add(name)
        return Changes({kind} if relevant else set(), relevant)


def _owner_uid(obj: Obj) -> str:
    return objects.controller_uid(obj) or _NO_OWNER


def _store(items: dict[str, Obj], key: str, obj: Obj | None) -> None:
    if obj:
        items[key] = obj
    else:
        items.pop(key, None)
