"""Every policy, rollout and GPU node at one moment, and how they relate."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from gpuguard.api.record import Rollout, Slot
from gpuguard.api.spec import PolicySpec
from gpuguard.basics import at_hand, objects
from gpuguard.basics.objects import Obj
from gpuguard.cluster.nodes import NodeView
from gpuguard.cluster.snapshot import ROLLOUT, Snapshot
from gpuguard.cluster.workloads import Survey
from gpuguard.rollout import fleet_cache
from gpuguard.rollout.drain import drain
from gpuguard.rollout.drain.treatment import NEVER, Terms
from gpuguard.rollout.drivers import needs
from gpuguard.rollout.drivers.base import Need
from gpuguard.rollout.state import expedites, pins, policies, pool_order, reboot_requests
from gpuguard.rollout.state.policies import Policy
from gpuguard.vendors import VENDORS
from gpuguard.vendors.base import Vendor

T = TypeVar("T")


def _opening(record: Obj) -> tuple[str, int, str]:
    """A restore from a backup creates the records anew, and in any order."""
    created, length, name = policies.age(record)
    return objects.dig(record, "spec", "outcome", "openedAt") or created, length, name


class Fleet:
    """Build a new one after the snapshot changes. Everything in it is worked out on first use."""

    def __init__(self, snapshot: Snapshot, unsaved: Rollout | None = None, *, unhindered: bool = False) -> None:
        """`unhindered` supposes that whatever makes a rollout stand still is gone."""
        self.snapshot = snapshot
        self._unsaved, self.unhindered = unsaved, unhindered
        self._cache = fleet_cache.for_snapshot(snapshot)
        self._drains: tuple[Rollout | None, dict[NodeView, drain.NodeDrain]] = (None, {})
        self._derived: dict[object, Any] = {}

    @at_hand.no_node
    def derived(self, work_out: Callable[..., T], *names: str) -> T:
        """`work_out(self, *names)`, worked out once."""
        if (work_out, *names) not in self._derived:
            self._derived[work_out, *names] = work_out(self, *names)
        result: T = self._derived[work_out, *names]
        return result

    @at_hand.fleet_property
    def policies(self) -> Mapping[str, Policy]:
        """Oldest first."""
        found = {policy.name: policy for policy in policies.stored(self.snapshot.resources)}
        after = {name: policy.spec.after for name, policy in found.items()}
        faults = ((name, pool_order.problem(name, after)) for name in found)
        return found | {
            name: replace(found[name], problem=f"spec.after is invalid: {why}") for name, why in faults if why
        }

    def earlier_pools(self, policy: str) -> list[str]:
        """The policies that this one goes after, directly or through others, nearest first."""
        return pool_order.predecessors(policy, {name: each.spec.after for name, each in self.policies.items()})

    @at_hand.fleet_property
    def rollouts(self) -> list[Rollout]:
        """Those that take nodes out, oldest first."""
        return [each for each in self._records if each.spec.type != "Toolkit"]

    @at_hand.fleet_property
    def toolkit_rollouts(self) -> list[Rollout]:
        """Oldest first. They make no visits, and their slots are no part of any budget here."""
        return [each for each in self._records if each.spec.type == "Toolkit"]

    @at_hand.fleet_property
    def _records(self) -> list[Rollout]:
        records = sorted(self.snapshot.resources[ROLLOUT].values(), key=_opening)
        stored, unsaved = self._cache.rollouts(records), self._unsaved
        return [unsaved if unsaved and unsaved.name == each.name else each for each in stored]

    @at_hand.fleet_property
    def active(self) -> list[Rollout]:
        return [rollout for rollout in self.rollouts if rollout.is_active]

    @at_hand.fleet_property
    def visitors(self) -> Mapping[str, list[tuple[Rollout, Slot]]]:
        """By node, the slots in its visit. While a rollout hands over to its successor, the successor's slot counts."""
        found: dict[str, dict[object, tuple[Rollout, Slot]]] = defaultdict(dict)
        for rollout in self.active:
            line = rollout.spec.owner or rollout.name
            for slot in rollout.status.in_flight:
                found[slot.node][line] = (rollout, slot)
        return {node: list(held.values()) for node, held in found.items()}

    @at_hand.fleet_property
    def slots(self) -> Mapping[str, tuple[Rollout, Slot]]:
        """By node, one slot that stands for its visit: a driver's, if there is one."""
        return {node: min(held, key=lambda each: each[0].spec.type == "Reboot") for node, held in self.visitors.items()}

    @at_hand.fleet_property
    def nodes(self) -> list[NodeView]:
        return self.snapshot.gpu_nodes()

    @at_hand.fleet_property
    def selected(self) -> Mapping[str, list[NodeView]]:
        return self._cache.layout(self.nodes).selected(list(self.policies.values()))

    @at_hand.fleet_property
    def governed(self) -> Mapping[str, list[NodeView]]:
        """By policy. A node that several select follows the oldest, and counts against the budgets of all."""
        return self._cache.governed(self.selected)

    def policy_of(self, node: NodeView) -> Policy | None:
        return next((policy for policy in self.policies.values() if policy.selects(node)), None)

    def spec_of(self, rollout: Rollout) -> PolicySpec:
        policy = self.policies.get(rollout.spec.policy)
        return policy.spec if policy else PolicySpec()

    def owner_of(self, rollout: Rollout) -> Obj | None:
        owner = rollout.spec.owner
        return self.snapshot.resources.get(owner.kind, {}).get(owner.key) if owner else None

    def needs(self, node: NodeView) -> list[Need]:
        """Under a policy a device manager is a rollout's. With none, the refresh replaces it on an idle node."""
        found = needs.on_node(node, refreshing=False)
        if all(need.is_driver for need in found) or self.policy_of(node):
            return found
        return needs.on_node(node, refreshing=self.snapshot.settings.refresh.enabled)

    def need_for(self, rollout: Rollout, node: NodeView) -> Need | None:
        owner, undone = self.owner_of(rollout), rollout.spec.undone_targets
        for need in self.needs(node) if owner else ():
            is_own = need.owner is owner or objects.uid(need.owner) == objects.uid(owner or {})
            if is_own and (undone is None or need.runs in undone or node.in_flight):
                return need
        return None

    def owes_reboot(self, rollout: Rollout, node: NodeView) -> bool:
        if rollout.answers_requests:
            return reboot_requests.is_due(node)
        return rollout.owed_boots.get(node.name) == node.boot_id

    def has_work_on(self, rollout: Rollout, node: NodeView) -> bool:
        starts_over = node.name in rollout.status.relapsed
        return starts_over or self.owes_reboot(rollout, node) or self.need_for(rollout, node) is not None

    def pending(self, rollout: Rollout) -> list[NodeView]:
        """The nodes that the rollout has still to start."""
        begun = {slot.node for slot in rollout.status.in_flight}
        nodes = (node for node in self.governed.get(rollout.spec.policy, ()) if node.name not in begun)
        return [node for node in nodes if not node.skipped and self.has_work_on(rollout, node)]

    def taken_by(self, rollout: Rollout) -> list[NodeView]:
        """The nodes that have one of its slots, and still exist."""
        return [node for slot in rollout.status.in_flight if (node := self.snapshot.node(slot.node))]

    def reboots(self, rollout: Rollout, node: NodeView) -> bool:
        mode = self.spec_of(rollout).reboot
        if mode == "Never":
            return False
        if self.owes_reboot(rollout, node):
            return True
        need = self.need_for(rollout, node)
        return need is not None and need.is_driver and (mode == "Always" or need.vendor.wants_reboot(need.owner))

    def vendors(self, rollout: Rollout, node: NodeView, reboot: bool) -> list[Vendor]:
        """Whose workloads and operands have to leave the node."""
        return list(node.vendors) if reboot or not rollout.spec.vendor else [VENDORS[rollout.spec.vendor]]

    def drain_of(self, rollout: Rollout, node: NodeView) -> drain.NodeDrain:
        if self._drains[0] is not rollout:
            self._drains = (rollout, {})
        known = self._drains[1]
        if node not in known:
            known[node] = self._drain(rollout, node)
        return known[node]

    @at_hand.node
    def _drain(self, rollout: Rollout, node: NodeView) -> drain.NodeDrain:
        policy, reboot = self.spec_of(rollout), self.reboots(rollout, node)
        vendors, site = self.vendors(rollout, node, reboot), self.site(node, policy, reboot=reboot)
        return drain.NodeDrain(node, vendors, reboot, self.terms(rollout, node), site).shared()

    def terms(self, rollout: Rollout, node: NodeView) -> Terms:
        policy = self.spec_of(rollout)
        deadline = rollout.deadline_of(pins.token(node)) if policy.deadline else None
        cut_off = expedites.cut_off(rollout, node) if rollout.spec.expedites else NEVER
        return Terms(
            policy.strategy,
            policy.drain,
            deadline=min((objects.seconds(deadline.at) or NEVER) if deadline else NEVER, cut_off),
            fenced_since=node.fenced_since or NEVER,
            last_told=max(self.snapshot.watched_since, self.snapshot.notices_begun.get(node.name, 0)),
            is_taken=node.name in self.slots,
            is_being_emptied=node.in_flight,
            cut_off=cut_off,
        )

    @property
    @at_hand.no_node
    def workloads(self) -> Survey:
        return self.snapshot.workloads.survey(self._drained, self.snapshot.supposedly_evicted)

    @at_hand.fleet_property
    def _drained(self) -> frozenset[str]:
        return frozenset(self.slots).union(node.name for node in self.nodes if node.outage)

    @at_hand.fleet_property
    def jobs(self) -> Mapping[str, list[NodeView]]:
        """The nodes of each job that spans several."""
        return self._cache.layout(self.nodes).jobs

    @property
    def fenced(self) -> list[NodeView]:
        return self._cache.layout(self.nodes).fenced

    def site(self, node: NodeView, policy: PolicySpec, *, reboot: bool) -> drain.Site:
        workloads = self.workloads.on(node, gpu_users_only=not (reboot or policy.drain.wait_for))
        return drain.Site(self.snapshot.namespace, len(self.snapshot.resources["Node"]) == 1, workloads)
