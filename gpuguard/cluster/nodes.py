"""One node at one moment: its operands, its GPU users, and whether it is in service."""

import contextlib
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from propcache import cached_property  # The standard one takes a lock in Python 3.11: a tenth of a cold pass.

from gpuguard.api import names
from gpuguard.api.settings import Neighbours
from gpuguard.basics import at_hand, objects, words
from gpuguard.basics.objects import Obj
from gpuguard.cluster import cordons, gpu_support, kueue, marks, selectors
from gpuguard.cluster.daemons import Change, OperandDaemonSet
from gpuguard.cluster.pods import Pod
from gpuguard.cluster.trust import Trust
from gpuguard.vendors import VENDORS
from gpuguard.vendors.base import Module, Resources, Role, Vendor

T = TypeVar("T")

# What sharing layers offer in place of the vendors' own resources.
_SHARED_GPUS = ("volcano.sh/vgpu-*", "volcano.sh/gpu-*", "aliyun.com/gpu-*", "koordinator.sh/gpu*")
_FIRST_WITH_STABLE_DRA = 34  # An API server is never older than its kubelets.
_PLUGINS = (Role.DEVICE_PLUGIN, Role.DRA_PLUGIN)
_FENCE_KEYS = {names.FENCE_TAINT["key"], *(each.taint["key"] for each in VENDORS.values() if not each.cordons)}
_OWNER_KINDS = {kind.group_kind for each in VENDORS.values() for kind in (*each.owner_kinds, *each.node_kinds)}


class OperandPod(NamedTuple):
    daemon: OperandDaemonSet
    pod: Pod

    @property
    def role(self) -> Role:
        return self.daemon.operand.role

    @property
    def vendor(self) -> str:
        return self.daemon.operand.vendor

    @property
    def change(self) -> Change:
        return self.daemon.change_for(self.pod)


@dataclass(frozen=True, eq=False)
class NodeView:
    obj: Obj
    """The Node, as far as `trim` keeps it. Most of its status is gone, and so is every condition but Ready."""
    pods: tuple[Pod, ...]
    resources: Resources
    daemons: Mapping[str, OperandDaemonSet]
    """Every operand DaemonSet in the cluster, by UID."""
    published: Collection[str] = ()
    """The DRA drivers that publish devices for this node."""
    trust: Trust = field(default_factory=Trust)
    neighbours: Neighbours = field(default_factory=Neighbours)
    assigned: tuple[kueue.Assignment, ...] = ()
    """The workloads to which Kueue has given the node, with or without a pod here."""

    @cached_property
    def name(self) -> str:
        return objects.name(self.obj)

    @at_hand.node_property
    def uid(self) -> str:
        return objects.uid(self.obj)

    @at_hand.node_property
    def labels(self) -> Mapping[str, str]:
        return objects.labels(self.obj)

    @at_hand.node_property
    def ready(self) -> bool:
        return objects.is_ready(self.obj)

    @at_hand.node_property
    def cordoned(self) -> bool:
        return cordons.is_cordoned(self.obj)

    @at_hand.node_property
    def boot_id(self) -> str:
        return str(objects.dig(self.obj, "status", "nodeInfo", "bootID", default=""))

    @property
    def kernel(self) -> str:
        return str(objects.dig(self.obj, "status", "nodeInfo", "kernelVersion", default=""))

    @at_hand.node_property
    def in_flight(self) -> bool:
        """Whether one of our rollouts holds the node, or failed on it."""
        return names.STAGE in self.labels or names.JOURNAL in objects.annotations(self.obj)

    @at_hand.node_property
    def fenced(self) -> bool:
        """Whether we keep new work off it while its jobs finish. It still counts as in service."""
        return names.FENCED in objects.annotations(self.obj)

    @at_hand.node_property
    def fenced_since(self) -> float | None:
        with contextlib.suppress(ValueError):
            return objects.seconds(objects.annotations(self.obj).get(names.FENCED))
        return None

    @at_hand.node_property
    def fence_taint(self) -> Obj:
        """What would fence it: our own taint, unless any but the vendor's would unload its driver."""
        return next((vendor.taint for vendor in self.vendors if not vendor.cordons), names.FENCE_TAINT)

    def is_fence(self, taint: Obj) -> bool:
        """Whether one of its taints is its fence."""
        return self.fenced and taint["key"] in _FENCE_KEYS

    @property
    def cordoned_by_fence(self) -> bool:
        if not (self.fenced and self.cordoned):
            return False
        # A cordon whose writer is not on record is ours only if nothing else closes the node.
        stands_in_for_the_taint = cordons.is_unsigned(self.obj) and not self.has_taint(self.fence_taint)
        return cordons.is_ours(self.obj) or stands_in_for_the_taint

    @property
    def closed_by_fence(self) -> bool:
        """A fence may stand open: for a DaemonSet's pod, or for a workload that is `exposed`."""
        return self.cordoned_by_fence or any(map(self.is_fence, objects.taints(self.obj)))

    @at_hand.node_property
    def exposed(self) -> list[kueue.Assignment]:
        """The workloads that Kueue could evict, or whose pods it could fail, if a fence closed the node."""
        if not self.assigned:
            return []
        return kueue.at_risk(self.assigned, self.pods, fails_closed_nodes=self.neighbours.kueue_fails_closed_nodes)

    @property
    def tolerates_cordon(self) -> bool:
        """Whether its drivers stay loaded under one."""
        known = (self.modules.get(vendor.name) for vendor in self.vendors if not vendor.cordons)
        return all(module is None or module.tolerates_cordon for module in known)

    @at_hand.node_property
    def skipped(self) -> bool:
        return self.skip_label is not None

    @at_hand.node_property
    def has_skip_taint(self) -> bool:
        return names.SKIP_TAINT in objects.taints(self.obj)

    @at_hand.node_property
    def skip_label(self) -> str | None:
        """Ours or a vendor's, if it has one."""
        labels = (names.SKIP, *(vendor.skip_label for vendor in VENDORS.values() if vendor.skip_label))
        return next((label for label in labels if self.labels.get(label) == "true"), None)

    @at_hand.node_property
    def marks(self) -> tuple[marks.Found, ...]:
        """Who else has the node out of service."""
        return tuple(marks.on(self.obj, self.neighbours.marks, self.resources.get("DaemonSet", {}).values()))

    @at_hand.node_property
    def taken(self) -> str | None:
        return str(self.marks[0]) if self.marks else None

    @at_hand.node_property
    def cordon_kept_for(self) -> str | None:
        """Who else relies on the node's cordon, so that it has to stay even if we made it."""
        owners = (*(mark.owner for mark in self.marks if mark.cordons), *cordons.others(self.obj))
        return next(iter(owners), None)

    @at_hand.node_property
    def vendors(self) -> tuple[Vendor, ...]:
        running = {operand.vendor for operand in self.operands}
        return tuple(vendor for vendor in VENDORS.values() if vendor.name in running or self._is_labelled_for(vendor))

    def _is_labelled_for(self, vendor: Vendor) -> bool:
        owners = vendor.owners(self.resources)
        return vendor.is_present(self.obj) or any(vendor.is_assigned(self.obj, owner) for owner in owners)

    @at_hand.node_property
    def wanted(self) -> tuple[OperandDaemonSet, ...]:
        """The operand DaemonSets that select this node."""
        return tuple(daemon for daemon in self.daemons.values() if selectors.daemon_set_matches(daemon.obj, self.obj))

    @at_hand.node_property
    def operands(self) -> tuple[OperandPod, ...]:
        """The operand pods here, terminating ones included. An orphan stands in for the pod that awaits its place."""
        heirs = [OperandPod(daemon, pod) for vendor, pod in self.orphans.items() for daemon in self.drivers(vendor)[:1]]
        waiting = [each for each in self._owned if each.role == Role.DRIVER and not each.pod.bound] if heirs else []
        return (*heirs, *(each for each in self._owned if each not in waiting))

    @at_hand.node_property
    def _owned(self) -> list[OperandPod]:
        owned = ((self.daemons.get(pod.owner.uid), pod) for pod in self.pods if pod.owner and not pod.finished)
        return [OperandPod(daemon, pod) for daemon, pod in owned if daemon and daemon.owns(pod)]

    @at_hand.node_property
    def orphans(self) -> Mapping[str, Pod]:
        """By vendor, a driver pod whose DaemonSet was deleted without it."""
        ownerless = [pod for pod in self.pods if pod.revision and not pod.owner and not pod.finished]
        trusted = [pod for pod in ownerless if pod.namespace in self.trust.namespaces]
        return {vendor.name: pod for pod in trusted for vendor in VENDORS.values() if vendor.is_driver_pod(pod.labels)}

    def drivers(self, vendor: str) -> list[OperandDaemonSet]:
        """The vendor's driver DaemonSets that select this node."""
        return [each for each in self.wanted if (each.operand.vendor, each.operand.role) == (vendor, Role.DRIVER)]

    def pod_of(self, daemon: OperandDaemonSet) -> Pod | None:
        """The DaemonSet's pod here, unless it is on its way out."""
        return next((pod for owner, pod in self.operands if owner is daemon and not pod.terminating), None)

    def taints_against(self, daemon: OperandDaemonSet) -> list[str]:
        """The keys of the taints that keep the DaemonSet from making a pod here. Our own fence would make way."""
        barring = (taint["key"] for taint in objects.barring_taints(self.obj) if not daemon.tolerates(taint))
        return [key for key in barring if key != names.FENCE_TAINT["key"]]

    def would_get_back(self, daemon: OperandDaemonSet) -> bool:
        """Whether the DaemonSet would put a new pod in place of a deleted one."""
        return daemon in self.wanted and not self.taints_against(daemon)

    @at_hand.node_property
    def workloads(self) -> tuple[Pod, ...]:
        """Live pods that are neither operands, nor the operators' helpers, nor our tasks."""
        others = {pod.key for pod in (*(operand.pod for operand in self._owned), *self.orphans.values(), *self.tasks)}
        return tuple(pod for pod in self.pods if not (pod.finished or pod.key in others or self._is_helper(pod)))

    def _is_helper(self, pod: Pod) -> bool:
        return pod.owner_group_kind in _OWNER_KINDS and pod.namespace in self.trust.namespaces

    @at_hand.node_property
    def tasks(self) -> tuple[Pod, ...]:
        """Our task pods, finished ones included."""
        ours = (pod for pod in self.pods if pod.task and pod.namespace == self.trust.own_namespace)
        return tuple(pod for pod in ours if pod.owner and pod.owner.uid == self.uid)

    @property
    def lock_holders(self) -> str | None:
        """Who held the inhibitor lock on which the node's reboot task ended, while that pod is there."""
        return next((pod.lock_holders for pod in self.tasks if pod.lock_holders), None)

    @at_hand.node_property
    def gpu_users(self) -> tuple[Pod, ...]:
        return tuple(pod for pod in self.workloads if any(self.uses(pod, vendor) for vendor in self.vendors))

    @at_hand.node_property
    def gangs(self) -> tuple[str, ...]:
        """The jobs that have a rank here."""
        return tuple({pod.gang: None for pod in self.workloads if pod.gang and not pod.terminating})

    def uses(self, pod: Pod, vendor: Vendor) -> bool:
        if vendor.name in pod.gpu_vendors or self._shared_gpus(pod.other_resources):
            return True
        return bool(pod.claims) and self._claimed(pod, vendor.dra_driver, vendor.fabric_driver) > 0

    def _shared_gpus(self, resources: Collection[str]) -> list[str]:
        patterns = (*_SHARED_GPUS, *self.neighbours.gpu_resources) if resources else ()
        return [name for pattern in patterns for name in marks.keys_like(pattern, resources)]

    def claimed(self, pod: Pod, vendor: Vendor) -> int:
        """How many of the vendor's GPUs the pod holds through DRA."""
        return self._claimed(pod, vendor.dra_driver)

    def _claimed(self, pod: Pod, *drivers: str | None) -> int:
        """A claim we cannot read counts as one device."""
        known = self.resources.get("ResourceClaim", {})
        claims = [known.get(f"{pod.namespace}/{name}") for name in pod.claims]
        return claims.count(None) + sum(
            result["driver"] in drivers
            for claim in claims
            for result in objects.dig(claim, "status", "allocation", "devices", "results", default=[])
        )

    def end_of(self, pod: Pod) -> float | None:
        """The time by which the pod, its Job or its queue says that it ends."""
        job = self.resources.get("Job", {}).get(f"{pod.namespace}/{pod.owner.name}") if pod.owner else None
        of_job = job["endsBy"] if job and pod.owner and objects.uid(job) == pod.owner.uid else None
        of_queue = self.resources.get(kueue.KIND, {}).get(pod.queued_as, {}).get("endsBy")
        return min(filter(None, (pod.lifetime.ends_by, of_job, of_queue)), default=None)

    def gpus_held(self, pod: Pod) -> int:
        return pod.gpus + sum(self.claimed(pod, vendor) for vendor in self.vendors)

    def allocatable(self, vendor: Vendor) -> int:
        amounts = objects.dig(self.obj, "status", "allocatable", default={})
        return sum(objects.count(amount) for resource, amount in amounts.items() if vendor.is_gpu_resource(resource))

    @property
    def gpus_offered(self) -> int:
        """By device plugins. Those that DRA alone offers are not counted."""
        return sum(map(self.allocatable, self.vendors))

    @at_hand.node_property
    def modules(self) -> Mapping[str, Module]:
        """By vendor, the drivers whose version a node label chooses."""
        found = ((vendor.name, vendor.module(self.obj, self.resources)) for vendor in self.vendors)
        return {vendor: module for vendor, module in found if module}

    @at_hand.node_property
    def unsupported(self) -> Mapping[OperandDaemonSet, str]:
        """The DaemonSets whose newest driver is known not to run on this node's GPU, each with the reason."""
        found = ((daemon, gpu_support.objection(self.obj, daemon, daemon.template)) for daemon in self.wanted)
        return {daemon: reason for daemon, reason in found if reason}

    @at_hand.node_property
    def outdated(self) -> tuple[OperandPod, ...]:
        """The pods that only a disruptive restart brings up to date. A driver that cannot be replaced is not one."""
        return tuple(
            operand
            for operand in self.operands
            if operand.change == Change.DISRUPTIVE and not operand.pod.terminating and operand.daemon in self.wanted
            if operand.daemon not in self.unsupported
        )

    @at_hand.node_property
    def activity(self) -> str | None:
        """What other machinery is doing here. While it does, the node is not ours to touch."""
        if self.taken and not self.in_flight:  # A visit that is past turning back has to be finished.
            return self.taken
        for vendor in self.vendors:
            if activity := vendor.activity(self.obj, self.resources):
                return activity
            if not (self.in_flight or self.fenced) and self.has_taint(vendor.taint):
                return f"another upgrader tainted it {vendor.taint['key']}"
        return None

    @at_hand.node_property
    def manager_running(self) -> bool:
        """Whether a driver manager runs or is about to. It writes back the labels that it saw at its start."""
        managers = {vendor.manager_container for vendor in self.vendors}
        return any(pod.running_init in managers and not pod.terminating for _, pod in self.operands)

    @at_hand.node_property
    def holders(self) -> Mapping[str, list[Pod]]:
        """By vendor, the workloads that still run on an earlier driver's module, and so keep the next from loading."""
        found = {vendor.name: self._holders(vendor) for vendor in self.vendors}
        return {vendor: pods for vendor, pods in found.items() if pods}

    def _holders(self, vendor: Vendor) -> list[Pod]:
        if module := self.modules.get(vendor.name):
            is_replacing = module.requested and module.loaded_version not in (None, module.requested)
            replaced_at = math.inf if is_replacing else None
        else:
            drivers = (each.pod for each in self.operands if each.role == Role.DRIVER and not each.pod.terminating)
            replaced_at = next((pod.created for pod in drivers if pod.running_init == vendor.manager_container), None)
        if replaced_at is None:
            return []
        return [pod for pod in self.gpu_users if self.uses(pod, vendor) and pod.started and pod.started <= replaced_at]

    @at_hand.node_property
    def driver_trouble(self) -> str | None:
        """Why a driver that should run here does not."""
        for pods in self.holders.values():
            return f"its driver cannot load while {words.some([pod.key for pod in pods])} holds the old module"
        for daemon in self.wanted:
            if daemon.operand.role == Role.DRIVER:
                pod = self.pod_of(daemon)
                if pod is None:
                    return f"{daemon.name} has no pod there"
                if not pod.ready:
                    return f"driver pod {pod.key} is not ready" + (f" ({pod.trouble})" if pod.trouble else "")
        return next((f"driver {m.requested} is not loaded" for m in self.modules.values() if not m.ready), None)

    @at_hand.node_property
    def outage(self) -> str | None:
        """Why the node takes no GPU work now, whoever's doing that is."""
        if self.in_flight:
            return f"it is in stage {self.labels.get(names.STAGE, 'unknown')}"
        if not self.ready:
            return "it is not ready"
        if self.taken:
            return self.taken
        if self.has_skip_taint:
            return "it failed in a rollout, and was skipped"
        if self.cordoned and self.cordon_kept_for:
            return f"it is cordoned by {self.cordon_kept_for}"
        if self.cordoned and not self.cordoned_by_fence:
            return "it is cordoned"
        if self.activity and self.holders:
            return f"{self.activity}, and {self.driver_trouble}"
        return self.activity or self.driver_trouble or self.driver_missing or self.gpus_missing

    @at_hand.node_property
    def driver_missing(self) -> str | None:
        """Where the operator installs no driver, only the GPUs on offer tell whether the host has one."""
        for vendor in self.vendors:
            is_managed = self.drivers(vendor.name) or vendor.name in self.modules or vendor.name in self.orphans
            if is_managed or self._offers_gpus(vendor):
                continue
            if _has(self.daemons.values(), vendor, Role.DRIVER, *_PLUGINS):
                return "no GPU is allocatable, and the operator runs no driver there"
            if not _has(self.daemons.values(), vendor, *Role) and self._is_meant_to_offer_gpus(vendor):
                return f"no GPU is allocatable, and {vendor.title}'s operands are gone"
        return None

    def _is_meant_to_offer_gpus(self, vendor: Vendor) -> bool:
        """The kubelet keeps a resource at 0 once its plugin has gone, and an operator leaves its labels behind."""
        resources = objects.dig(self.obj, "status", "allocatable", default={})
        once_offered = any(map(vendor.is_gpu_resource, resources)) or any(map(vendor.is_switch, self.labels))
        # DRA leaves no such trace.
        return once_offered or (vendor.brings_presence_labels and not any(map(self._offers_gpus, self.vendors)))

    @property
    def has_readable_slices(self) -> bool:
        """Before Kubernetes 1.34 they have another API version, which we do not read."""
        kubelet = re.match(
            r"v1\.(\d{1,4})\b", objects.dig(self.obj, "status", "nodeInfo", "kubeletVersion", default="")
        )
        return bool(self.resources.get("ResourceSlice") or (kubelet and int(kubelet[1]) >= _FIRST_WITH_STABLE_DRA))

    @at_hand.node_property
    def gpus_missing(self) -> str | None:
        missing = any(_has(self.wanted, vendor, *_PLUGINS) and not self._offers_gpus(vendor) for vendor in self.vendors)
        return "no GPU is allocatable" if missing else None

    def _offers_gpus(self, vendor: Vendor) -> bool:
        if self.allocatable(vendor) or vendor.dra_driver in self.published:
            return True
        amounts = objects.dig(self.obj, "status", "allocatable", default={})
        is_unknown = not self.has_readable_slices and _has(self.wanted, vendor, Role.DRA_PLUGIN)
        return is_unknown or any(objects.count(amounts[name]) for name in self._shared_gpus(amounts))

    @at_hand.node_method
    def derived(self, work_out: "Callable[[NodeView], T]") -> T:
        """`work_out(self)`, worked out once. A view is replaced when anything in it changes."""
        if work_out not in self._derived:
            self._derived[work_out] = work_out(self)
        result: T = self._derived[work_out]
        return result

    @cached_property
    def _derived(self) -> dict[object, Any]:
        return {}

    def has_taint(self, taint: Obj) -> bool:
        return any((own["key"], own["effect"]) == (taint["key"], taint["effect"]) for own in objects.taints(self.obj))


def _has(daemons: Iterable[OperandDaemonSet], vendor: Vendor, *roles: Role) -> bool:
    return any(each.operand.vendor == vendor.name and each.operand.role in roles for each in daemons)
