"""The emptying of one node: which pods are in the way, in what order they go, and which operands have to stop.

What may be done to each workload, and when, is `treatment`'s answer.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from gpuguard.api.spec import Drain
from gpuguard.basics import at_hand, messages, objects, words
from gpuguard.basics.objects import Obj
from gpuguard.cluster.daemons import OperandDaemonSet
from gpuguard.cluster.eviction_order import Turn
from gpuguard.cluster.nodes import NodeView
from gpuguard.cluster.pods import Pod
from gpuguard.cluster.workloads import Workload
from gpuguard.rollout.drain import treatment
from gpuguard.rollout.drain.treatment import Terms, Treatment, is_selected, serves_others
from gpuguard.vendors.base import Role, Vendor

_REMEMBERED_DRAINS = 4  # One for each rollout, and for the node's visit.


@dataclass(frozen=True)
class Site:
    """What a drain needs to know of the cluster around the node."""

    own_namespace: str = ""
    only_node: bool = False
    workloads: tuple[Workload, ...] = ()


@dataclass(frozen=True)
class NodeDrain:
    """For a driver change by these vendors, or for a reboot."""

    node: NodeView
    vendors: Sequence[Vendor]
    reboot: bool
    terms: Terms
    site: Site
    isolated_at: float | None = None
    """Pods created from then on came after the isolation."""

    def shared(self) -> "NodeDrain":
        """Every pass asks about every node, and an equal drain from an earlier one has the answers already."""
        earlier = self.node.derived(_earlier)
        for each in earlier:
            if each == self:
                return each
        earlier.appendleft(self)
        return self

    @property
    def rules(self) -> Drain:
        return self.terms.rules

    @at_hand.drain_property
    def gpu_users(self) -> list[Pod]:
        return [
            pod
            for pod in self.node.gpu_users
            if any(self.node.uses(pod, vendor) for vendor in self.vendors)
            and not (pod.is_daemon and pod.switches)  # Stopped with the operands.
            and not is_selected(self.rules.ignore, pod)
        ]

    @at_hand.drain_property
    def gpus_held(self) -> list[tuple[Pod, int]]:
        return [(pod, self.node.gpus_held(pod)) for pod in self.gpu_users]

    @at_hand.drain_property
    def leaving(self) -> list[Pod]:
        """The pods that must be gone before anything is stopped."""
        return [pod for pod in self._in_the_way if pod not in self.awaiting_cordon]

    @at_hand.drain_property
    def awaiting_cordon(self) -> list[Pod]:
        """Where a cordon unloads the driver, the pods that need one stay until just before the reboot."""
        if self.node.cordoned or any(vendor.cordons for vendor in self.vendors):
            return []
        return [pod for pod in self._in_the_way if self.turn(pod) and pod not in self.gpu_users]

    @at_hand.drain_property
    def _in_the_way(self) -> list[Pod]:
        others = (pod for pod in self.node.workloads if self.reboot and self._goes_before_reboot(pod))
        pods = [*self.gpu_users, *(pod for pod in others if pod not in self.gpu_users)]
        return [pod for pod in pods if not self._waits_for_the_driver(pod)]

    @at_hand.drain_property
    def treatments(self) -> list[Treatment]:
        """One for each workload that has to leave, that the policy asks to let finish, or that holds the node."""
        in_the_way, gpu_users = ({pod.uid for pod in pods} for pods in (self._in_the_way, self.gpu_users))
        found = []
        for workload in self.site.workloads:
            leaving = [pod for pod in workload.pods if pod.uid in in_the_way]
            if workload.assignment:
                counts = treatment.holds_the_node(workload.assignment, self.node.workloads, in_the_way, self.terms)
            else:
                counts = bool(leaving) or any(treatment.is_asked_to_finish(pod, self.rules) for pod in workload.pods)
            if counts:
                found.append(treatment.decide(workload, leaving, gpu_users, self._isolation, self.terms))
        return found

    def awaited(self, now: float) -> list[Treatment]:
        """The workloads that may not be stopped yet."""
        return [each for each in self.treatments if now < each.stop_at]

    @property
    def has_protected_pods(self) -> bool:
        return any(each.is_protected for each in self.treatments)

    def stoppable(self, now: float) -> list[Treatment]:
        return [each for each in self.treatments if each.evicts and each.stop_at <= now]

    def evictable(self, now: float) -> list[Pod]:
        """The pods that would be evicted now, as opposed to waited for."""
        return [pod for each in self.stoppable(now) for pod in each.evicts if pod not in self.awaiting_cordon]

    def due(self, now: float) -> list[Pod]:
        """Those whose turn it is. Whatever loses no work goes before any job, as it may yet refuse to."""
        evictable = self.evictable(now)
        jobs = {pod.uid for each in self.stoppable(now) if not each.is_move for pod in each.evicts}
        paused = {pod.uid for each in self.stoppable(now) if each.pause for pod in each.evicts}
        are_others_gone = all(map(serves_others, self.leaving))
        return (
            [pod for pod in evictable if self.turn(pod) in (Turn.AFTER_ITS_JOBS, Turn.FIRST)]
            or [pod for pod in evictable if pod.uid not in jobs | paused and not serves_others(pod)]
            or [pod for pod in evictable if pod.uid in paused]
            or [pod for pod in evictable if are_others_gone or not serves_others(pod)]
        )

    def turn(self, pod: Pod) -> Turn | None:
        return treatment.turn(pod, self.rules)

    def blockers(self, now: float = 0) -> list[str]:
        """What keeps the node from being drained at that time. By default, what does whatever the time."""
        objections = [each.objection for each in self.treatments if each.objection and each.stop_at <= now]
        return objections + self._lasting_blockers

    def blocking_jobs(self, now: float) -> list[Treatment]:
        """The jobs that are due but may not be stopped, if their end is all that the drain needs."""
        refused = [each for each in self.treatments if each.objection and each.stop_at <= now]
        will_end = not any(each.workload.is_endless or each.is_move for each in refused)
        return refused if refused and will_end and not self._lasting_blockers else []

    @at_hand.drain_property
    def _lasting_blockers(self) -> list[str]:
        return list(self._operand_blockers())

    @at_hand.drain_property
    def longest_grace(self) -> float:
        """How long its pods may take to stop."""
        return max((pod.grace for each in self.treatments for pod in each.evicts), default=0)

    @at_hand.drain_property
    def operands(self) -> list[tuple[OperandDaemonSet | None, Pod]]:
        """What has to be stopped: every operand but the driver, and other DaemonSets' pods that heed a switch."""
        concerned = {"", *(vendor.name for vendor in self.vendors)}
        own = [each for each in self.node.operands if each.vendor in concerned and each.role != Role.DRIVER]
        return [*own, *((None, pod) for pod in self.node.workloads if pod.is_daemon and self.is_switched(pod))]

    def is_switch(self, label: str) -> bool:
        return any(vendor.is_switch(label) for vendor in self.vendors)

    def is_switched(self, pod: Pod) -> bool:
        return any(map(self.is_switch, pod.switches))

    def operand_taint(self, daemon: OperandDaemonSet) -> Obj:
        """The taint that keeps an operand without a switch from coming back."""
        return next((v for v in self.vendors if v.name == daemon.operand.vendor), self.vendors[0]).taint

    def came_late(self, pod: Pod) -> bool:
        return self.isolated_at is not None and pod.created >= int(self.isolated_at)

    @at_hand.drain_property
    def _isolation(self) -> list[str]:
        """The keys of the taints that keep new pods off the node."""
        return sorted({(objects.CORDON if vendor.cordons else vendor.taint)["key"] for vendor in self.vendors})

    def _waits_for_the_driver(self, pod: Pod) -> bool:
        """A claim holder cannot finish stopping without the DRA plugin, which comes back only with a driver."""
        if not pod.terminating or not pod.claims:
            return False
        modules = [self.node.modules.get(vendor.name) for vendor in self.node.vendors if self.node.uses(pod, vendor)]
        return bool(modules) and all(module and module.unloaded for module in modules)

    def _goes_before_reboot(self, pod: Pod) -> bool:
        if pod.is_daemon or pod.mirror:
            return False
        if self.came_late(pod) and treatment.way_back(pod, self._isolation):
            return False  # It would come again.
        ours = pod.namespace == self.site.own_namespace and pod.labels.get("app.kubernetes.io/name") == "gpuguard"
        if ours and pod.labels.get("app.kubernetes.io/component") == "controller":
            return False  # It would come straight back; the kubelet restarts it after the reboot.
        # With nowhere else to go, the operators that bring the node back have to stay.
        operators = {objects.namespace(daemon.obj) for daemon in self.node.daemons.values()}
        return not (self.site.only_node and (ours or pod.namespace in operators))

    def _operand_blockers(self) -> Iterator[str]:
        for daemon, pod in self.operands:
            if daemon and not self.is_switched(pod) and daemon.tolerates(taint := self.operand_taint(daemon)):
                yield messages.run(
                    f"{daemon.name} tolerates the taint {taint['key']}, so it cannot be kept off the node; "
                    "remove that toleration",
                    f"kubectl get {objects.kubectl_name(daemon.obj)} -o yaml",
                )
        concerned = {vendor.name for vendor in self.vendors}
        for daemon, _ in self.node.operands:
            if daemon.operand.vendor in concerned and (key := repelling_taint(daemon, self.node, self.vendors)):
                yield messages.run(
                    f"{daemon.name} would not come back past the taint {key}; tolerate it, or wait for its owner",
                    f"kubectl describe node {self.node.name}",
                )


def _earlier(node: NodeView) -> deque[NodeDrain]:
    return deque(maxlen=_REMEMBERED_DRAINS)


def repelling_taint(daemon: OperandDaemonSet, node: NodeView, vendors: Iterable[Vendor]) -> str | None:
    """The key of someone else's taint that keeps this DaemonSet from making a pod on the node."""
    ours = {vendor.taint["key"] for vendor in vendors}
    foreign = (key for key in node.taints_against(daemon) if key not in ours)
    # Kubernetes' own taints pass with the node's condition.
    return next((key for key in foreign if not key.startswith("node.kubernetes.io/")), None)


def listed(pods: Sequence[Pod]) -> str:
    return words.some(sorted(pod.key for pod in pods))


def named(treatments: Iterable[Treatment]) -> str:
    return words.some(sorted(name for each in treatments for name in each.names))
