"""Why a rollout may touch no driver now. Each check has one cause, and the first that finds it speaks."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from basics import messages
from policy import helm
from policy.rollout import failures, needs, order, undo
from policy.rollout.policies import Policy
from policy.rollout.record import Phase, Rollout
from policy.upkeep import flapping
from vendors import VENDORS

if TYPE_CHECKING:
    from policy.rollout.fleet import Fleet


@dataclass(frozen=True)
class Standstill:
    phase: Phase
    reason: str
    is_brief: bool = False
    """Whether it only awaits the answer to a question about the nodes that were to start."""
    is_settling: bool = False
    """Whether it only awaits the outcome of a change to a template or an operator, which comes soon."""


def of(fleet: "Fleet", rollout: Rollout) -> Standstill | None:
    policy = fleet.policies.get(rollout.spec.policy)
    if policy is None:
        return Standstill(Phase.BLOCKED, f"its policy {rollout.spec.policy} was deleted")
    of_its_type = _reboots_forbidden if rollout.spec.type == "Reboot" else _change_not_ready
    checks = (_unusable, _stopped, of_its_type, _turn_awaited)
    return next(filter(None, (check(fleet, rollout, policy) for check in checks)), None)


def failure_against(fleet: "Fleet", rollout: Rollout) -> Rollout | None:
    """Another rollout in which this change failed or was undone, unless a person has chosen to go on."""
    spec, others = rollout.spec, [each for each in fleet.rollouts if each.name != rollout.name]
    failed = None if spec.undoes else failures.against(spec, others)
    is_overruled = failed and not failed.is_active and spec.approved and spec.repeats == failed.name
    return None if is_overruled else failed


def ways_on(fleet: "Fleet", rollout: Rollout) -> str:
    """The commands that end a failure."""
    retry, back = messages.command(f"gpuguard rollout retry {rollout.name}"), undo.way_back(fleet, rollout)
    return retry + ", or " + messages.command(back) if back else retry


def _unusable(fleet: "Fleet", rollout: Rollout, policy: Policy) -> Standstill | None:
    if faults := fleet.snapshot.crd_faults:  # The policy may have lost the very field that protects its jobs.
        return Standstill(Phase.BLOCKED, faults[min(faults)])
    if policy.problem:
        return Standstill(Phase.BLOCKED, _edit(policy, policy.problem))
    if not fleet.snapshot.settings.enforcing:
        enforce = helm.upgrade(fleet.snapshot, "mode=enforce")
        return Standstill(Phase.BLOCKED, messages.run("gpuguard is in audit mode", enforce))
    return None


def _stopped(fleet: "Fleet", rollout: Rollout, policy: Policy) -> Standstill | None:
    if rollout.spec.undo:
        retry = f"gpuguard rollout retry {rollout.name}"
        return Standstill(Phase.HALTED, messages.offer("it is being undone. To go on with it instead", retry))
    if rollout.status.halt:
        return Standstill(Phase.HALTED, rollout.status.halt + ". Run: " + ways_on(fleet, rollout))
    if policy.spec.paused:
        resume = f"gpuguard rollout resume {policy.name}"
        return Standstill(Phase.PAUSED, messages.run(f"policy {policy.name} is paused", resume))
    return None


def _reboots_forbidden(fleet: "Fleet", rollout: Rollout, policy: Policy) -> Standstill | None:
    never = _edit(policy, f"policy {policy.name} has reboot: Never")
    return Standstill(Phase.BLOCKED, never) if policy.spec.reboot == "Never" else None


def _change_not_ready(fleet: "Fleet", rollout: Rollout, policy: Policy) -> Standstill | None:
    spec, snapshot = rollout.spec, fleet.snapshot
    owner, vendor = fleet.owner_of(rollout), VENDORS.get(spec.vendor)
    if owner is None or vendor is None:
        return Standstill(Phase.BLOCKED, "the vendor's resource was deleted")
    if (failed := failure_against(fleet, rollout)) and failed.is_active:
        cause = f"the same change {failures.fate(failed)} in {failed.name}, under policy {failed.spec.policy}"
        retry = f"gpuguard rollout retry {failed.name}"
        return Standstill(Phase.BLOCKED, messages.offer(f"{cause}. To go on with it", retry))
    if reason := needs.unsettled(owner, snapshot):
        return Standstill(Phase.WAITING, reason, is_settling=not flapping.is_flap(reason))
    if not needs.same_targets(spec.targets, needs.targets(vendor, owner, snapshot)):
        return Standstill(Phase.WAITING, "the target has changed", is_settling=True)
    if spec.to_version and (command := vendor.upgrader_off_command(owner, snapshot.resources)):
        cause = f"{vendor.title}'s own upgrader is on"
        return Standstill(Phase.BLOCKED, messages.offer(f"{cause}. To hand over to gpuguard", command))
    why = f"it repeats {failed.name}, which {failures.fate(failed)}" if failed else _unapproved(rollout, policy)
    approve = f"gpuguard rollout approve {rollout.name}"
    return Standstill(Phase.AWAITING_APPROVAL, messages.run(why, approve)) if why else None


def _unapproved(rollout: Rollout, policy: Policy) -> str | None:
    spec = rollout.spec
    if spec.approved or spec.undoes:
        return None
    if spec.repeats:
        return f"it repeats {spec.repeats}, which failed or was undone"
    if spec.left_by:
        return f"the undo {spec.left_by} spared these nodes, which had not changed, but their template has"
    return "approval is Manual" if policy.spec.approval == "Manual" else None


def _turn_awaited(fleet: "Fleet", rollout: Rollout, policy: Policy) -> Standstill | None:
    has_begun = rollout.status.updated or any(not slot.inherited for slot in rollout.status.in_flight)
    if has_begun or rollout.spec.undoes:
        return None
    after = {name: each.spec.after for name, each in fleet.policies.items()}
    for earlier in order.predecessors(policy.name, after):
        if earlier in fleet.policies and fleet.derived(_has_work, earlier, rollout.spec.type):
            cause = f"it goes after policy {earlier}, which is not done"
            return Standstill(Phase.WAITING, messages.run(cause, "gpuguard status"))
    return None


def _has_work(fleet: "Fleet", policy: str, rollout_type: str) -> bool:
    """Outdated nodes count too: their rollout may have yet to open."""
    if any((each.spec.policy, each.spec.type) == (policy, rollout_type) for each in fleet.active):
        return True
    return rollout_type == "Driver" and any(fleet.needs(node) for node in fleet.governed[policy] if not node.skipped)


def _edit(policy: Policy, cause: str) -> str:
    return messages.run(cause, f"kubectl edit gpurolloutpolicy {policy.name}")
