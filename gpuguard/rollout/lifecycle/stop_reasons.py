"""Why a rollout may touch no driver now. Each check has one cause, and the first that finds it speaks."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpuguard.api.record import Phase, Rollout
from gpuguard.basics import messages, objects, words
from gpuguard.cluster import helm
from gpuguard.rollout.drivers import needs
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.lifecycle import changes, takeover, undo, verdicts
from gpuguard.rollout.lifecycle.verdicts import Failure
from gpuguard.rollout.state.policies import Policy
from gpuguard.vendors import VENDORS


@dataclass(frozen=True)
class StopReason:
    phase: Phase
    reason: str
    is_brief: bool = False
    """Whether it only awaits the answer to a question about the nodes that were to start."""
    is_settling: bool = False
    """Whether it only awaits the outcome of a change to a template or an operator, which comes soon."""


def find(fleet: Fleet, rollout: Rollout) -> StopReason | None:
    """Every node in flight asks, and each must learn of a change that came while the others were moved."""
    if fleet.unhindered:
        return None
    answers, version = fleet.derived(_answers), fleet.snapshot.version
    about, answered_at, found = answers.get(rollout.name, (None, None, None))
    if about is not rollout or answered_at != version:
        found = _first(fleet, rollout)
        answers[rollout.name] = (rollout, version, found)
    return found


def _answers(fleet: Fleet) -> dict[str, tuple[Rollout, object, StopReason | None]]:
    return {}


def _first(fleet: Fleet, rollout: Rollout) -> StopReason | None:
    policy = fleet.policies.get(rollout.spec.policy)
    if policy is None:
        return StopReason(Phase.BLOCKED, f"its policy {rollout.spec.policy} was deleted")
    of_its_type = _reboots_forbidden if rollout.spec.type == "Reboot" else _change_not_ready
    checks = (_unusable, _stopped, of_its_type, _turn_awaited)
    return next(filter(None, (check(fleet, rollout, policy) for check in checks)), None)


def failure_against(fleet: Fleet, rollout: Rollout) -> Failure | None:
    """The verdict that keeps a rollout from moving. An undo is a person's word, and goes on despite one."""
    return None if rollout.spec.undoes else verdicts.known(fleet).against(rollout.spec)


def ways_on(fleet: Fleet, rollout: Rollout) -> str:
    """The commands that end a failure."""
    retry, back = messages.command(f"gpuguard rollout retry {rollout.name}"), undo.way_back(fleet, rollout)
    return retry + ", or " + messages.command(back) if back else retry


def unable_to_act(fleet: Fleet) -> StopReason | None:
    """Why no rollout of any kind may go on."""
    if faults := fleet.snapshot.crd_faults:  # The policy may have lost the very field that protects its jobs.
        return StopReason(Phase.BLOCKED, faults[min(faults)])
    if not fleet.snapshot.settings.enforcing:
        enforce = helm.upgrade(fleet.snapshot, "mode=enforce")
        return StopReason(Phase.BLOCKED, messages.run("gpuguard is in audit mode", enforce))
    return None


def _unusable(fleet: Fleet, rollout: Rollout, policy: Policy) -> StopReason | None:
    invalid = StopReason(Phase.BLOCKED, _edit(policy, policy.problem)) if policy.problem else None
    return unable_to_act(fleet) or invalid


def _stopped(fleet: Fleet, rollout: Rollout, policy: Policy) -> StopReason | None:
    if rollout.spec.undo:
        retry = f"gpuguard rollout retry {rollout.name}"
        state = undo.why_overwritten(fleet, rollout) or "it is being undone"
        return StopReason(Phase.HALTED, messages.offer(state + ". To go on with it instead", retry))
    recorded = (each.reason for each in verdicts.known(fleet).evidence_from(rollout) if each.reason)
    if halt := rollout.status.halt or next(recorded, None):  # A record from a backup has no status.
        return StopReason(Phase.HALTED, halt + ". Run: " + ways_on(fleet, rollout))
    return paused(policy)


def paused(policy: Policy) -> StopReason | None:
    if policy.spec.paused:
        resume = f"gpuguard rollout resume {policy.name}"
        return StopReason(Phase.PAUSED, messages.run(f"policy {policy.name} is paused", resume))
    return None


def _reboots_forbidden(fleet: Fleet, rollout: Rollout, policy: Policy) -> StopReason | None:
    never = _edit(policy, f"policy {policy.name} has reboot: Never")
    return StopReason(Phase.BLOCKED, never) if policy.spec.reboot == "Never" else None


def _change_not_ready(fleet: Fleet, rollout: Rollout, policy: Policy) -> StopReason | None:
    spec, snapshot = rollout.spec, fleet.snapshot
    owner, vendor = fleet.owner_of(rollout), VENDORS.get(spec.vendor)
    if owner is None or vendor is None:
        return StopReason(Phase.BLOCKED, "the vendor's resource was deleted")
    if (failed := failure_against(fleet, rollout)) and failed.is_open:
        cause = f"the same change {failed.evidence.fate} in {failed.rollout}, under policy {failed.evidence.policy}"
        retry = f"gpuguard rollout retry {failed.rollout}"
        return StopReason(Phase.BLOCKED, messages.offer(f"{cause}. To go on with it", retry))
    if reason := needs.unsettled(owner, snapshot):
        return StopReason(Phase.WAITING, reason, is_settling=messages.kind_of(reason) != messages.Kind.FLAPPING)
    if not changes.is_wanted(fleet, rollout):
        return StopReason(Phase.WAITING, "the target has changed", is_settling=True)
    if spec.to_version and (step := takeover.next_step(fleet, vendor, [owner])).commands:
        cause = f"{vendor.title}'s own upgrader is on"
        if step.unfinished:
            cause += f", and has yet to finish {words.some(step.unfinished)}. Switch it off only after that. See"
        else:
            cause += ". To hand over to gpuguard"
        return StopReason(Phase.BLOCKED, messages.offer(cause, step.commands[0]))
    why = f"it repeats {failed.rollout}, which {failed.evidence.fate}" if failed else _unapproved(rollout, policy)
    approve = f"gpuguard rollout approve {rollout.name}"
    return StopReason(Phase.AWAITING_APPROVAL, messages.run(why, approve)) if why else None


def _unapproved(rollout: Rollout, policy: Policy) -> str | None:
    spec = rollout.spec
    if spec.approved or spec.undoes:
        return None
    if spec.repeats:
        return f"it repeats {spec.repeats}, which failed or was undone"
    if spec.left_by:
        return f"the undo {spec.left_by} spared these nodes, which had not changed, but their template has"
    return "approval is Manual" if policy.spec.approval == "Manual" else None


def without_nodes(fleet: Fleet, rollout: Rollout) -> StopReason | None:
    """What becomes of a rollout that has no node left to take, if it never tried its change on one.

    Its end would let later pools begin, so it stays open while one of them waits.
    """
    spec, stop_reason = rollout.spec, find(fleet, rollout)
    if spec.type != "Driver" or spec.undoes or rollout.status.updated or verdicts.known(fleet).is_proven_by(rollout):
        return None
    nodes = fleet.governed.get(spec.policy, [])
    later = (each for each in fleet.active if each.spec.type == "Driver" and spec.policy in _goes_after(fleet, each))
    waiting = next(later, None)
    if waiting is None:
        return None if nodes else StopReason(Phase.SUPERSEDED, "no node needs it now")
    if stop_reason or any(changes.is_met_on(node, spec) for node in nodes if not node.skipped):
        return stop_reason
    return no_node_to_try(waiting.spec.policy)


def no_node_to_try(later_policy: str) -> StopReason:
    cause = f"no node is left to try it on, and policy {later_policy} waits for that"
    edit = f"kubectl edit gpurolloutpolicy {later_policy}"
    return StopReason(Phase.BLOCKED, messages.offer(f"{cause}. Add a node, or change that policy's `after`", edit))


def _goes_after(fleet: Fleet, rollout: Rollout) -> list[str]:
    """The policies that it lets go first. Once it has begun there are none."""
    has_begun = rollout.status.updated or any(not slot.inherited for slot in rollout.status.in_flight)
    if has_begun or rollout.spec.undoes or rollout.spec.policy not in fleet.policies:
        return []
    return fleet.earlier_pools(rollout.spec.policy)


def _turn_awaited(fleet: Fleet, rollout: Rollout, policy: Policy) -> StopReason | None:
    earlier_pools = _goes_after(fleet, rollout)
    for earlier in earlier_pools:
        if earlier in fleet.policies and fleet.derived(_holds_up_later_pools, earlier, rollout.spec.type):
            cause = f"it goes after policy {earlier}, which is not done"
            return StopReason(Phase.WAITING, messages.run(cause, "gpuguard status"))
    empty = behind_empty_pools(fleet, rollout, earlier_pools) if rollout.spec.type == "Driver" else None
    return empty if empty and not _has_been_tried(fleet, rollout, earlier_pools) else None


def behind_empty_pools(fleet: Fleet, rollout: Rollout, earlier_pools: Sequence[str]) -> StopReason | None:
    """A pool that is scaled to zero, or all skipped, proves nothing. One among others with nodes is passed over."""
    if not earlier_pools or any(not node.skipped for name in earlier_pools for node in fleet.governed.get(name, ())):
        return None
    cause = f"it goes after policy {earlier_pools[0]}, which has no node to try it on"
    edit = f"kubectl edit gpurolloutpolicy {rollout.spec.policy}"
    return StopReason(Phase.BLOCKED, messages.offer(f"{cause}. Add a node there, or change `after`", edit))


def _has_been_tried(fleet: Fleet, rollout: Rollout, earlier_pools: Sequence[str]) -> bool:
    """Whether it is proven, an earlier pool proved its version with a resource of its own, or it only goes back."""
    spec, known = rollout.spec, verdicts.known(fleet)
    for other in fleet.rollouts:
        if other.spec.policy in earlier_pools:
            brought_the_version = changes.moves_version(spec) and other.spec.to_version == spec.to_version
            if brought_the_version and known.is_proven_by(other):
                return True
        elif other.spec.policy == spec.policy and other.spec.previous_target in spec.targets.values():
            return True
    return bool(known.proofs(spec))


def _holds_up_later_pools(fleet: Fleet, policy: str, rollout_type: str) -> bool:
    """Once a change is proven, later pools do not wait for nodes that only a team's pods hold up."""
    own = [each for each in fleet.active if (each.spec.policy, each.spec.type) == (policy, rollout_type)]
    for rollout in own:
        is_held_up = rollout.status.held_by_workloads and not find(fleet, rollout)
        if not (is_held_up and verdicts.known(fleet).is_proven_by(rollout)):
            return True
    if rollout_type != "Driver":
        return False
    # The rollout of an outdated node may have yet to open.
    rolling = {objects.uid(owner) for owner in map(fleet.owner_of, own) if owner}
    nodes = (node for node in fleet.governed[policy] if not node.skipped)
    return any(objects.uid(need.owner) not in rolling for node in nodes for need in fleet.needs(node))


def _edit(policy: Policy, cause: str) -> str:
    return messages.run(cause, f"kubectl edit gpurolloutpolicy {policy.name}")
