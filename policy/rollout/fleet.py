"""Every policy, rollout and GPU node at one moment, and how they relate."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

from basics import objects
from basics.objects import Obj
from policy import durations, names, platforms
from policy.cluster.nodes import NodeView
from policy.cluster.snapshot import ROLLOUT, Snapshot
from policy.rollout import carried, drain, journal, needs, order, policies, standstills, windows
from policy.rollout.needs import Need
from policy.rollout.policies import Policy
from policy.rollout.record import Phase, Rollout, Slot
from policy.rollout.spec import PolicySpec
from policy.rollout.standstills import Standstill
from policy.rollout.steps import Orders
from vendors import VENDORS
from vendors.base import Vendor

T = TypeVar("T")

SETTLE_MARGIN_SECONDS = 5  # For another reconciler to notice that the time is up.


class Fleet:
    """Build a new one after the snapshot changes. Everything in it is worked out on first use."""

    def __init__(self, snapshot: Snapshot, unsaved: Rollout | None = None, *, unhindered: bool = False) -> None:
        """`unhindered` supposes that whatever makes a rollout stand still is gone."""
        self.snapshot = snapshot
        self._unsaved, self._unhindered = unsaved, unhindered
        self._carried = carried.of(snapshot)
        self._drains: tuple[Rollout | None, dict[NodeView, drain.NodeDrain]] = (None, {})
        self._derived: dict[object, Any] = {}

    def derived(self, work_out: Callable[..., T], *names: str) -> T:
        """`work_out(self, *names)`, worked out once."""
        if (work_out, *names) not in self._derived:
            self._derived[work_out, *names] = work_out(self, *names)
        result: T = self._derived[work_out, *names]
        return result

    @cached_property
    def policies(self) -> Mapping[str, Policy]:
        """Oldest first."""
        found = {policy.name: policy for policy in policies.stored(self.snapshot.resources)}
        after = {name: policy.spec.after for name, policy in found.items()}
        faults = ((name, order.problem(name, after)) for name in found)
        return found | {
            name: replace(found[name], problem=f"spec.after is invalid: {why}") for name, why in faults if why
        }

    @cached_property
    def rollouts(self) -> list[Rollout]:
        """Oldest first."""
        records = sorted(self.snapshot.resources[ROLLOUT].values(), key=policies.age)
        stored, unsaved = self._carried.rollouts(records), self._unsaved
        return [unsaved if unsaved and unsaved.name == each.name else each for each in stored]

    @cached_property
    def active(self) -> list[Rollout]:
        return [rollout for rollout in self.rollouts if rollout.is_active]

    @cached_property
    def slots(self) -> Mapping[str, tuple[Rollout, Slot]]:
        """By node. While a rollout hands over to its successor, the successor's slot counts."""
        return {slot.node: (rollout, slot) for rollout in self.active for slot in rollout.status.in_flight}

    @cached_property
    def nodes(self) -> list[NodeView]:
        return self.snapshot.gpu_nodes()

    @cached_property
    def selected(self) -> Mapping[str, list[NodeView]]:
        return self._carried.layout(self.nodes).selected(list(self.policies.values()))

    @cached_property
    def governed(self) -> Mapping[str, list[NodeView]]:
        """By policy. A node that several select follows the oldest, and counts against the budgets of all."""
        taken: set[NodeView] = set()
        governed = {}
        for name, nodes in self.selected.items():
            governed[name] = [node for node in nodes if node not in taken]
            taken.update(nodes)
        return governed

    def policy_of(self, node: NodeView) -> Policy | None:
        return next((policy for policy in self.policies.values() if policy.selects(node)), None)

    def spec_of(self, rollout: Rollout) -> PolicySpec:
        policy = self.policies.get(rollout.spec.policy)
        return policy.spec if policy else PolicySpec()

    def owner_of(self, rollout: Rollout) -> Obj | None:
        owner = rollout.spec.owner
        return self.snapshot.resources.get(owner.kind, {}).get(owner.key) if owner else None

    def needs(self, node: NodeView) -> list[Need]:
        return needs.of(node, refreshing=self.snapshot.settings.refresh.enabled)

    def need_for(self, rollout: Rollout, node: NodeView) -> Need | None:
        owner, undone = self.owner_of(rollout), rollout.spec.undone_targets
        for need in self.needs(node) if owner else ():
            is_own = need.owner is owner or objects.uid(need.owner) == objects.uid(owner or {})
            if is_own and (undone is None or need.runs in undone or node.in_flight):
                return need
        return None

    def pending(self, rollout: Rollout) -> list[NodeView]:
        """The nodes that the rollout has still to start."""
        owed, begun = rollout.owed_boots, {slot.node for slot in rollout.status.in_flight}
        return [
            node
            for node in self.governed.get(rollout.spec.policy, ())
            if not node.skipped
            and node.name not in begun
            and (owed.get(node.name) == node.boot_id or self.need_for(rollout, node))
        ]

    def reboots(self, rollout: Rollout, node: NodeView) -> bool:
        mode = self.spec_of(rollout).reboot
        if mode == "Never":
            return False
        if rollout.owed_boots.get(node.name) == node.boot_id:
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

    def _drain(self, rollout: Rollout, node: NodeView) -> drain.NodeDrain:
        reboot, rules = self.reboots(rollout, node), self.spec_of(rollout).drain
        spares_jobs = rollout.spares_jobs(self.spec_of(rollout).strategy)
        node_drain = drain.NodeDrain(
            node, self.vendors(rollout, node, reboot), reboot, rules, self.site(node), None, spares_jobs
        )
        # Every pass asks about every pending node, and an equal drain already knows its blockers.
        earlier = node.derived(_drains)
        for each in earlier:
            if each == node_drain:
                return each
        earlier.append(node_drain)
        return node_drain

    @cached_property
    def jobs(self) -> Mapping[str, list[NodeView]]:
        """The nodes of each job that spans several."""
        return self._carried.layout(self.nodes).jobs

    def site(self, node: NodeView) -> drain.Site:
        spanning = [job for job in node.gangs if job in self.jobs]
        return drain.Site(self.snapshot.namespace, len(self.snapshot.resources["Node"]) == 1, spanning)

    def standstill(self, rollout: Rollout) -> Standstill | None:
        return None if self._unhindered else standstills.of(self, rollout)

    def orders(self, node: NodeView, now: float, awake_since: float) -> Orders:
        rollout, slot = self.slots.get(node.name, (None, None))
        if rollout is None or slot is None or slot.uid != node.uid:
            return Orders(awake_since=awake_since)
        policy, standstill, found = self.spec_of(rollout), self.standstill(rollout), journal.peek(node)
        reason = standstill.reason if standstill else None if found and found.stopped else self._unwanted(rollout, node)
        if not reason and (daemon := platforms.misfit(node, rollout.spec.vendor)):
            reason = platforms.described(daemon, node)
        closed, host_tasks = not windows.is_open(policy.windows, now), self.snapshot.settings.host_tasks.enabled
        settled = awake_since + durations.seconds(self.snapshot.settings.flapping.settle) + SETTLE_MARGIN_SECONDS
        undecided_until = settled if standstill and standstill.phase == Phase.WAITING else 0
        return Orders(rollout, slot, policy, self.site(node), reason, closed, host_tasks, awake_since, undecided_until)

    def _unwanted(self, rollout: Rollout, node: NodeView) -> str | None:
        if node.skipped:
            return f"it has the label {names.SKIP}"
        if not self.policies[rollout.spec.policy].selects(node):
            return "the policy no longer selects it"
        # A need that came from a job's hold on the old module ends with the eviction. The rest is still to do.
        was_held = (found := journal.peek(node)) and found.began_crashing
        needed = rollout.owed_boots.get(node.name) == node.boot_id or self.need_for(rollout, node) or was_held
        return None if needed else "it no longer needs the change"


def _drains(node: NodeView) -> list[drain.NodeDrain]:
    return []
