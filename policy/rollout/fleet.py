"""Every policy, rollout and GPU node at one moment, and how they relate."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from basics import messages, objects
from basics.objects import Obj
from policy import durations, helm, names, platforms
from policy.cluster.nodes import NodeView
from policy.cluster.snapshot import ROLLOUT, Snapshot
from policy.rollout import carried, drain, failures, journal, needs, order, policies, windows
from policy.rollout.needs import Need
from policy.rollout.policies import Policy
from policy.rollout.record import Phase, Rollout, Slot
from policy.rollout.spec import PolicySpec
from policy.rollout.steps import Orders
from vendors import VENDORS
from vendors.base import Vendor

T = TypeVar("T")

SETTLE_MARGIN_SECONDS = 5  # For another reconciler to notice that the time is up.


@dataclass(frozen=True)
class Standstill:
    """Why a rollout may touch no driver now."""

    phase: Phase
    reason: str


class Fleet:
    """Build a new one after the snapshot changes. Everything in it is worked out on first use."""

    def __init__(self, snapshot: Snapshot, unsaved: Rollout | None = None) -> None:
        self.snapshot = snapshot
        self._unsaved = unsaved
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

    def failure_against(self, rollout: Rollout) -> Rollout | None:
        """Another rollout in which this change failed or was undone, unless a person has chosen to go on."""
        others = [each for each in self.rollouts if each.name != rollout.name]
        failed = None if rollout.spec.undoes else failures.against(rollout.spec, others)
        is_overruled = failed and not failed.is_active and rollout.spec.approved and rollout.spec.repeats == failed.name
        return None if is_overruled else failed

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
            known[node] = self._departure(rollout, node)
        return known[node]

    def _departure(self, rollout: Rollout, node: NodeView) -> drain.NodeDrain:
        reboot, rules = self.reboots(rollout, node), self.spec_of(rollout).drain
        node_drain = drain.NodeDrain(node, self.vendors(rollout, node, reboot), reboot, rules, self.site(node))
        # Every pass asks about every pending node, and an equal node_drain already knows its blockers.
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
        return self._own_standstill(rollout) or self._turn_awaited(rollout)

    def _own_standstill(self, rollout: Rollout) -> Standstill | None:
        policy, name = self.policies.get(rollout.spec.policy), rollout.name
        if policy is None:
            return Standstill(Phase.BLOCKED, f"its policy {rollout.spec.policy} was deleted")
        if policy.problem:
            return Standstill(
                Phase.BLOCKED, messages.run(policy.problem, f"kubectl edit gpurolloutpolicy {policy.name}")
            )
        if not self.snapshot.settings.enforcing:
            enforce = helm.upgrade_gpuguard(self.snapshot.namespace, "mode=enforce")
            return Standstill(Phase.BLOCKED, messages.run("gpuguard is in audit mode", enforce))
        if rollout.spec.undo:
            return Standstill(
                Phase.HALTED,
                messages.offer("it is being undone. To go on with it instead", f"gpuguard rollout retry {name}"),
            )
        if rollout.status.halt:
            return Standstill(Phase.HALTED, rollout.status.halt + ". Run: " + self.ways_on(rollout))
        if policy.spec.paused:
            return Standstill(
                Phase.PAUSED, messages.run(f"policy {policy.name} is paused", f"gpuguard rollout resume {policy.name}")
            )
        if rollout.spec.type == "Reboot":
            never = messages.run(
                f"policy {policy.name} has reboot: Never", f"kubectl edit gpurolloutpolicy {policy.name}"
            )
            return Standstill(Phase.BLOCKED, never) if policy.spec.reboot == "Never" else None
        return self._driver_standstill(rollout, policy)

    def _driver_standstill(self, rollout: Rollout, policy: Policy) -> Standstill | None:
        owner, vendor = self.owner_of(rollout), VENDORS.get(rollout.spec.vendor)
        if owner is None or vendor is None:
            return Standstill(Phase.BLOCKED, "the vendor's resource was deleted")
        if (failed := self.failure_against(rollout)) and failed.is_active:
            cause = f"the same change {failures.fate(failed)} in {failed.name}, under policy {failed.spec.policy}"
            return Standstill(
                Phase.BLOCKED, messages.offer(f"{cause}. To go on with it", f"gpuguard rollout retry {failed.name}")
            )
        if reason := needs.unsettled(owner, self.snapshot):
            return Standstill(Phase.WAITING, reason)
        if not needs.same_targets(rollout.spec.targets, needs.targets(vendor, owner, self.snapshot)):
            return Standstill(Phase.WAITING, "the target has changed")
        if rollout.spec.to_version and (command := vendor.upgrader_off_command(owner, self.snapshot.resources)):
            return Standstill(
                Phase.BLOCKED, messages.offer(f"{vendor.title}'s own upgrader is on. To hand over to gpuguard", command)
            )
        why = f"it repeats {failed.name}, which {failures.fate(failed)}" if failed else _unapproved(rollout, policy)
        return (
            Standstill(Phase.AWAITING_APPROVAL, messages.run(why, f"gpuguard rollout approve {rollout.name}"))
            if why
            else None
        )

    def _turn_awaited(self, rollout: Rollout) -> Standstill | None:
        status = rollout.status
        if rollout.spec.undoes or status.updated or any(not slot.inherited for slot in status.in_flight):
            return None
        after = {name: policy.spec.after for name, policy in self.policies.items()}
        for earlier in filter(self.policies.__contains__, order.predecessors(rollout.spec.policy, after)):
            if self.derived(_has_work, earlier, rollout.spec.type):
                return Standstill(
                    Phase.WAITING, messages.run(f"it goes after policy {earlier}, which is not done", "gpuguard status")
                )
        return None

    def ways_on(self, rollout: Rollout) -> str:
        """The commands that end a failure. An undo is none if it would be refused."""
        retry, undo = (messages.command(f"gpuguard rollout {verb} {rollout.name}") for verb in ("retry", "undo"))
        can_undo = rollout.spec.type == "Driver" and not failures.of_earlier_driver(rollout, self.rollouts)
        return retry + ", or " + undo if can_undo else retry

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


def _unapproved(rollout: Rollout, policy: Policy) -> str | None:
    spec = rollout.spec
    if spec.approved or spec.undoes:
        return None
    if spec.repeats:
        return f"it repeats {spec.repeats}, which failed or was undone"
    if spec.left_by:
        return f"the undo {spec.left_by} spared these nodes, which had not changed, but their template has"
    return "approval is Manual" if policy.spec.approval == "Manual" else None


def _has_work(fleet: Fleet, policy: str, rollout_type: str) -> bool:
    """Outdated nodes count too: their rollout may have yet to open."""
    if any((each.spec.policy, each.spec.type) == (policy, rollout_type) for each in fleet.active):
        return True
    return rollout_type == "Driver" and any(fleet.needs(node) for node in fleet.governed[policy] if not node.skipped)


def _drains(node: NodeView) -> list[drain.NodeDrain]:
    return []
