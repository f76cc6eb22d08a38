"""Which pods must leave a node, which are waited for, and what keeps the node from being drained at all."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from propcache import cached_property

from basics import messages, objects, words
from basics.objects import Obj
from policy.cluster import leavers, selectors
from policy.cluster.daemons import Daemon
from policy.cluster.leavers import Turn
from policy.cluster.nodes import NodeView
from policy.cluster.pods import Pod, describe
from policy.rollout.spec import Drain, Selector
from vendors.base import Role, Vendor

_EDIT_POLICY = "in the policy (kubectl edit gpurolloutpolicy)"


@dataclass(frozen=True)
class Site:
    """What a drain needs to know of the cluster around the node."""

    own_namespace: str = ""
    only_node: bool = False
    spanning_jobs: Collection[str] = ()


@dataclass(frozen=True)
class NodeDrain:
    """The emptying of one node, for a driver change by these vendors or for a reboot."""

    node: NodeView
    vendors: Sequence[Vendor]
    reboot: bool
    rules: Drain
    site: Site
    isolated_at: float | None = None
    """Pods created from then on came after the isolation."""
    spares_jobs: bool = False
    """Whether GPU pods are left to end by themselves."""
    now: float = 0
    """Without it, no mark against disruption counts as run out."""

    def shared(self) -> "NodeDrain":
        """Every pass asks about every node, and an equal drain from an earlier one has the answers already."""
        earlier = self.node.derived(_earlier)
        for each in earlier:
            if each == self:
                return each
        earlier.append(self)
        return self

    @cached_property
    def gpu_users(self) -> list[Pod]:
        return [
            pod
            for pod in self.node.gpu_users
            if any(self.node.uses(pod, vendor) for vendor in self.vendors)
            and not (pod.is_daemon and pod.switches)  # Stopped with the operands.
            and not is_selected(self.rules.ignore, pod)
        ]

    @cached_property
    def gpus_held(self) -> list[tuple[Pod, int]]:
        return [(pod, self.node.gpus_held(pod)) for pod in self.gpu_users]

    @cached_property
    def leaving(self) -> list[Pod]:
        """The pods that must be gone before anything is stopped."""
        return [pod for pod in self._in_the_way if pod not in self.awaiting_cordon]

    @cached_property
    def awaiting_cordon(self) -> list[Pod]:
        """Where a cordon unloads the driver, the pods that need one stay until just before the reboot."""
        if self.node.cordoned or any(vendor.cordons for vendor in self.vendors):
            return []
        return [pod for pod in self._in_the_way if self.turn(pod) and pod not in self.gpu_users]

    @cached_property
    def _in_the_way(self) -> list[Pod]:
        others = (pod for pod in self.node.workloads if self.reboot and self._goes_before_reboot(pod))
        pods = [*self.gpu_users, *(pod for pod in others if pod not in self.gpu_users)]
        return [pod for pod in pods if not self._waits_for_the_driver(pod)]

    @cached_property
    def awaited(self) -> list[Pod]:
        """The pods to let finish. A node that is not rebooting waits for a marked pod only if it would evict it."""
        marked = (pod for pod in self.leaving if pod.protected and self.now < pod.lifetime.protected_until)
        chosen = (pod for pod in self.node.workloads if is_selected(self.rules.wait_for, pod) and not pod.is_daemon)
        pods = {pod.uid: pod for pod in (*marked, *chosen)}.values()
        return [pod for pod in pods if not (pod.terminating or self._serves_others(pod))]

    @cached_property
    def kept(self) -> list[Pod]:
        """While jobs are spared, the pods that keep the node from being taken."""
        if not self.spares_jobs:
            return []
        jobs = (pod for pod in self.gpu_users if not (pod.terminating or self._may_move(pod)))
        return list({pod.uid: pod for pod in (*jobs, *self.awaited)}.values())

    @cached_property
    def at_deadline(self) -> "NodeDrain":
        return replace(self, spares_jobs=False)

    def at(self, now: float) -> "NodeDrain":
        return replace(self, now=now) if any(pod.lifetime.protected_until <= now for pod in self.awaited) else self

    @cached_property
    def evictable(self) -> list[Pod]:
        """The pods that will be evicted, as opposed to waited for."""
        spared = self.kept or (self.awaited if self.rules.on_timeout != "Evict" else [])
        going = (pod for pod in self.leaving if not pod.terminating and pod not in spared)
        return [pod for pod in going if not (pod.is_daemon and self._serves_others(pod))]  # Its DaemonSet removes it.

    @cached_property
    def due(self) -> list[Pod]:
        """Those whose turn it is."""
        if first := [pod for pod in self.evictable if self.turn(pod) in (Turn.AFTER_ITS_JOBS, Turn.FIRST)]:
            return first
        are_others_gone = all(map(self._serves_others, self.leaving))
        return [pod for pod in self.evictable if are_others_gone or not self._serves_others(pod)]

    def turn(self, pod: Pod) -> Turn | None:
        """Set for a pod that leaves only once it is really asked."""
        return leavers.turn(pod.labels) or (
            Turn.WITH_THE_REST if is_selected(self.rules.leaves_when_asked, pod) else None
        )

    def _serves_others(self, pod: Pod) -> bool:
        return self.turn(pod) == Turn.LAST

    @cached_property
    def blockers(self) -> list[str]:
        objections = map(self.objection, (*self.evictable, *self.awaiting_cordon))
        return [*filter(None, objections), *self._operand_blockers()]

    @cached_property
    def operands(self) -> list[tuple[Daemon | None, Pod]]:
        """What has to be stopped: every operand but the driver, and other DaemonSets' pods that heed a switch."""
        concerned = {"", *(vendor.name for vendor in self.vendors)}
        own = [each for each in self.node.operands if each.vendor in concerned and each.role != Role.DRIVER]
        return [*own, *((None, pod) for pod in self.node.workloads if pod.is_daemon and self.is_switched(pod))]

    def is_switch(self, label: str) -> bool:
        return any(vendor.is_switch(label) for vendor in self.vendors)

    def is_switched(self, pod: Pod) -> bool:
        return any(map(self.is_switch, pod.switches))

    def fence(self, daemon: Daemon) -> Obj:
        """The taint that keeps an operand without a switch from coming back."""
        return next((v for v in self.vendors if v.name == daemon.operand.vendor), self.vendors[0]).taint

    def came_late(self, pod: Pod) -> bool:
        return self.isolated_at is not None and pod.created >= int(self.isolated_at)

    def _may_move(self, pod: Pod) -> bool:
        """A DaemonSet's or a static pod never ends either, and is named as a blocker."""
        return (
            pod.is_daemon
            or pod.mirror
            or self._serves_others(pod)
            or pod.lifetime.between_jobs
            or is_selected(self.rules.evict_at_once, pod)
        )

    def _way_back(self, pod: Pod) -> str | None:
        """What gets a pod like this one onto the node in spite of the isolation."""
        if pod.names_its_node:
            return "it sets nodeName"
        keys = sorted({(objects.CORDON if vendor.cordons else vendor.taint)["key"] for vendor in self.vendors})
        return f"it tolerates {' and '.join(keys)}" if keys and set(keys) <= set(pod.tolerated) else None

    def _waits_for_the_driver(self, pod: Pod) -> bool:
        """A claim holder cannot finish stopping without the DRA plugin, which comes back only with a driver."""
        if not pod.terminating or not pod.claims:
            return False
        modules = [self.node.modules.get(vendor.name) for vendor in self.node.vendors if self.node.uses(pod, vendor)]
        return bool(modules) and all(module and module.unloaded for module in modules)

    def _goes_before_reboot(self, pod: Pod) -> bool:
        if pod.is_daemon or pod.mirror:
            return False
        if self.came_late(pod) and self._way_back(pod):
            return False  # It would come again.
        ours = pod.namespace == self.site.own_namespace and pod.labels.get("app.kubernetes.io/name") == "gpuguard"
        if ours and pod.labels.get("app.kubernetes.io/component") == "controller":
            return False  # It would come straight back; the kubelet restarts it after the reboot.
        # With nowhere else to go, the operators that bring the node back have to stay.
        operators = {objects.namespace(daemon.obj) for daemon in self.node.daemons.values()}
        return not (self.site.only_node and (ours or pod.namespace in operators))

    def objection(self, pod: Pod) -> str | None:
        if pod.unreadable:
            return f"gpuguard cannot read pod {pod.key}, which may use a GPU; let it finish, or delete it"
        if self._serves_others(pod) and not pod.mirror:
            return None
        if pod.is_daemon or pod.mirror:
            kind = "static pod" if pod.mirror else "DaemonSet pod"
            return f"{kind} {pod.key} uses a GPU and cannot be evicted; stop it, or set drain.ignore {_EDIT_POLICY}"
        if pod.owner is None and not self.rules.evict_ownerless:
            return f"nothing would recreate pod {pod.key}; delete it, or set drain.evictOwnerless {_EDIT_POLICY}"
        if pod.owner and pod in self.gpu_users and (way := self._way_back(pod)):
            return messages.run(
                f"pod {pod.key} would come straight back, as {way}; let it finish, or change that in its template",
                describe(pod),
            )
        keeps_data_elsewhere = leavers.turn(pod.labels) and pod not in self.gpu_users
        if pod.disk_scratch and not (self.rules.delete_empty_dir_data or keeps_data_elsewhere):
            return f"pod {pod.key} would lose its emptyDir; delete it, or set drain.deleteEmptyDirData {_EDIT_POLICY}"
        if pod.gang in self.site.spanning_jobs and not self.rules.evict_multi_node_jobs:
            return (
                f"evicting pod {pod.key} would kill the multi-node job {pod.gang}; "
                f"let it finish, or set drain.evictMultiNodeJobs {_EDIT_POLICY}"
            )
        return None

    def _operand_blockers(self) -> Iterator[str]:
        for daemon, pod in self.operands:
            if daemon and not self.is_switched(pod) and daemon.tolerates(fence := self.fence(daemon)):
                yield (
                    f"{daemon.name} tolerates the taint {fence['key']}, so it cannot be kept off the node; "
                    f"remove that toleration (kubectl get {objects.kubectl_name(daemon.obj)} -o yaml)"
                )
        concerned = {vendor.name for vendor in self.vendors}
        for daemon, _ in self.node.operands:
            if daemon.operand.vendor in concerned and (taint := repelling_taint(daemon, self.node, self.vendors)):
                yield messages.run(
                    f"{daemon.name} would not come back past the taint {taint}; tolerate it, or wait for its owner",
                    f"kubectl describe node {self.node.name}",
                )


def _earlier(node: NodeView) -> list[NodeDrain]:
    return []


def repelling_taint(daemon: Daemon, node: NodeView, vendors: Iterable[Vendor]) -> str | None:
    """The key of someone else's taint that keeps this DaemonSet from making a pod on the node."""
    ours = {vendor.taint["key"] for vendor in vendors}
    foreign = (key for key in node.taints_against(daemon) if key not in ours)
    # Kubernetes' own taints pass with the node's condition.
    return next((key for key in foreign if not key.startswith("node.kubernetes.io/")), None)


def listed(pods: Sequence[Pod]) -> str:
    return words.some(sorted(pod.key for pod in pods))


def is_selected(selector: Selector | None, pod: Pod) -> bool:
    return selector is not None and selectors.matches(selector.as_json(), pod.labels)
