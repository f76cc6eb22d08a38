"""Every policy, rollout and GPU node at one moment, and how they relate."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import pydantic

from policy import durations, helm, names
from policy.nodes import NodeView
from policy.rollout import drain, journal, needs, windows
from policy.rollout.needs import Need
from policy.rollout.policies import Policy
from policy.rollout.record import Phase, Rollout, Slot
from policy.rollout.spec import PolicySpec
from policy.rollout.steps import Orders
from policy.snapshot import POLICY, ROLLOUT, Snapshot
from vendors import VENDORS, objects
from vendors.base import Vendor
from vendors.objects import Obj

SETTLE_MARGIN_SECONDS = 5  # For another reconciler to notice that the time is up.


@dataclass(frozen=True)
class Hold:
    """Why a rollout may touch no driver now."""

    phase: Phase
    reason: str


class Fleet:
    """Build a new one after the snapshot changes. Everything in it is worked out on first use."""

    def __init__(self, snapshot: Snapshot, unsaved: Rollout | None = None) -> None:
        self.snapshot = snapshot
        self._unsaved = unsaved

    @cached_property
    def policies(self) -> Mapping[str, Policy]:
        """Oldest first."""
        return {objects.name(obj): Policy.of(obj) for obj in sorted(self.snapshot.resources[POLICY].values(), key=_age)}

    @cached_property
    def rollouts(self) -> list[Rollout]:
        """Oldest first."""
        found, unsaved = [], self._unsaved
        for obj in sorted(self.snapshot.resources[ROLLOUT].values(), key=_age):
            try:
                found.append(unsaved if unsaved and unsaved.name == objects.name(obj) else Rollout.of(obj))
            except pydantic.ValidationError:
                continue  # Written by a newer gpuguard. Its nodes still count as out, by their journals.
        return found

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
        return {name: list(filter(policy.selects, self.nodes)) for name, policy in self.policies.items()}

    @cached_property
    def governed(self) -> Mapping[str, list[NodeView]]:
        """By policy. A node that several select follows the oldest, and counts against the budgets of all."""
        taken: set[str] = set()
        governed = {}
        for name, nodes in self.selected.items():
            governed[name] = [node for node in nodes if node.name not in taken]
            taken.update(node.name for node in nodes)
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
        owner = self.owner_of(rollout)
        return next(
            (need for need in self.needs(node) if owner and objects.uid(need.owner) == objects.uid(owner)), None
        )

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

    def departure(self, rollout: Rollout, node: NodeView) -> drain.Departure:
        reboot, rules = self.reboots(rollout, node), self.spec_of(rollout).drain
        departure = drain.Departure(node, self.vendors(rollout, node, reboot), reboot, rules, self.site(node))
        # Every pass asks about every pending node, and an equal departure already knows its blockers.
        earlier = node.derived(_departures)
        if departure not in earlier:
            earlier.append(departure)
        return earlier[earlier.index(departure)]

    @cached_property
    def jobs(self) -> Mapping[str, list[NodeView]]:
        """The nodes of each job that spans several."""
        nodes: dict[str, dict[str, NodeView]] = defaultdict(dict)
        for node in self.nodes:
            for job in node.gangs:
                nodes[job][node.name] = node
        return {job: list(members.values()) for job, members in nodes.items() if len(members) > 1}

    def site(self, node: NodeView) -> drain.Site:
        spanning = [job for job in node.gangs if job in self.jobs]
        return drain.Site(self.snapshot.namespace, len(self.snapshot.resources["Node"]) == 1, spanning)

    def hold(self, rollout: Rollout) -> Hold | None:
        policy, name = self.policies.get(rollout.spec.policy), rollout.name
        if policy is None:
            return Hold(Phase.BLOCKED, f"its policy {rollout.spec.policy} was deleted")
        if policy.problem:
            return Hold(Phase.BLOCKED, f"{policy.problem}. Run: kubectl edit gpurolloutpolicy {policy.name}")
        if not self.snapshot.settings.enforcing:
            enforce = helm.upgrade_gpuguard(self.snapshot.namespace, "mode=enforce")
            return Hold(Phase.BLOCKED, f"gpuguard is in audit mode. Run: {enforce}")
        if rollout.spec.undo:
            return Hold(Phase.HALTED, f"it is being undone. To go on with it instead: gpuguard rollout retry {name}")
        if rollout.status.halt:
            return Hold(Phase.HALTED, f"{rollout.status.halt}. Run: gpuguard rollout retry, or gpuguard rollout undo")
        if policy.spec.paused:
            return Hold(Phase.PAUSED, f"policy {policy.name} is paused. Run: gpuguard rollout resume {policy.name}")
        if rollout.spec.type == "Reboot":
            never = f"policy {policy.name} has reboot: Never. Run: kubectl edit gpurolloutpolicy {policy.name}"
            return Hold(Phase.BLOCKED, never) if policy.spec.reboot == "Never" else None
        return self._driver_hold(rollout, policy)

    def _driver_hold(self, rollout: Rollout, policy: Policy) -> Hold | None:
        owner, vendor = self.owner_of(rollout), VENDORS.get(rollout.spec.vendor)
        if owner is None or vendor is None:
            return Hold(Phase.BLOCKED, "the vendor's resource was deleted")
        if reason := needs.unsettled(owner, self.snapshot):
            return Hold(Phase.WAITING, reason)
        if not needs.same_targets(rollout.spec.targets, needs.targets(vendor, owner, self.snapshot)):
            return Hold(Phase.WAITING, "the target has changed")
        if rollout.spec.to_version and (command := vendor.upgrader_off_command(owner, self.snapshot.resources)):
            return Hold(Phase.BLOCKED, f"{vendor.title}'s own upgrader is on. To hand over to gpuguard: {command}")
        manual = policy.spec.approval == "Manual" and not rollout.spec.undoes
        if (manual or rollout.spec.repeats) and not rollout.spec.approved:
            why = (
                f"it repeats {rollout.spec.repeats}, which was undone" if rollout.spec.repeats else "approval is Manual"
            )
            return Hold(Phase.AWAITING_APPROVAL, f"{why}. Run: gpuguard rollout approve {rollout.name}")
        return None

    def orders(self, node: NodeView, now: float, awake_since: float) -> Orders:
        rollout, slot = self.slots.get(node.name, (None, None))
        if rollout is None or slot is None or slot.uid != node.uid:
            return Orders(awake_since=awake_since)
        policy, hold, found = self.spec_of(rollout), self.hold(rollout), journal.peek(node)
        reason = hold.reason if hold else None if found and found.stopped else self._unwanted(rollout, node)
        closed, host_tasks = not windows.is_open(policy.windows, now), self.snapshot.settings.host_tasks.enabled
        settled = awake_since + durations.seconds(self.snapshot.settings.flapping.settle) + SETTLE_MARGIN_SECONDS
        undecided_until = settled if hold and hold.phase == Phase.WAITING else 0
        return Orders(rollout, slot, policy, self.site(node), reason, closed, host_tasks, awake_since, undecided_until)

    def _unwanted(self, rollout: Rollout, node: NodeView) -> str | None:
        if node.skipped:
            return f"it has the label {names.SKIP}"
        if not self.policies[rollout.spec.policy].selects(node):
            return "the policy no longer selects it"
        needed = rollout.owed_boots.get(node.name) == node.boot_id or self.need_for(rollout, node)
        return None if needed else "it no longer needs the change"


def _departures(node: NodeView) -> list[drain.Departure]:
    return []


def _age(obj: Obj) -> tuple[str, int, str]:
    name = objects.name(obj)  # Within one second, `default-10` comes after `default-9`.
    return objects.dig(obj, "metadata", "creationTimestamp", default=""), len(name), name
