"""What the toolkit's GPURollouts say: which is open, whether its change is proven or has failed, and why it waits."""

import contextlib
import hashlib

import orjson
import pydantic

from gpuguard.api.record import Phase, Rollout
from gpuguard.basics import messages, objects
from gpuguard.cluster import diff, strategy
from gpuguard.cluster.daemons import Change, OperandDaemonSet
from gpuguard.cluster.nodes import NodeView
from gpuguard.cluster.snapshot import ROLLOUT, Snapshot
from gpuguard.operands import together
from gpuguard.rollout.drivers import needs
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.lifecycle import stop_reasons
from gpuguard.rollout.lifecycle.stop_reasons import StopReason
from gpuguard.rollout.state import pins, windows
from gpuguard.rollout.state.policies import Policy
from gpuguard.vendors import VENDORS
from gpuguard.vendors.base import Role

MAX_COPIES = 20


def toolkits(snapshot: Snapshot) -> list[OperandDaemonSet]:
    """The toolkit DaemonSets whose pods gpuguard replaces."""
    if not snapshot.settings.refresh.enabled:
        return []
    found = (each for each in snapshot.daemons.values() if each.operand.role == Role.TOOLKIT and not each.ignored)
    return [each for each in found if strategy.is_on_delete(each.obj) and each.owner(snapshot.resources)]


def toolkit_of(fleet: Fleet, rollout: Rollout) -> OperandDaemonSet | None:
    return next((each for each in toolkits(fleet.snapshot) if each.key in rollout.spec.targets), None)


def active(fleet: Fleet) -> list[Rollout]:
    return [each for each in fleet.toolkit_rollouts if each.is_active]


def line(fleet: Fleet, policy: str, toolkit: OperandDaemonSet) -> list[Rollout]:
    """A policy's rollouts of this toolkit, oldest first. Their numbers tell, since a restore changes their ages."""
    own = (each for each in fleet.toolkit_rollouts if each.spec.policy == policy and toolkit.key in each.spec.targets)
    return sorted(own, key=lambda each: (len(each.name), each.name))


def current(fleet: Fleet, policy: str, toolkit: OperandDaemonSet) -> Rollout | None:
    """The open rollout that brings the policy's nodes to the toolkit's template."""
    latest = line(fleet, policy, toolkit)[-1:]
    return next((each for each in latest if each.is_active and is_for_template(each, toolkit)), None)


def is_for_template(rollout: Rollout, toolkit: OperandDaemonSet) -> bool:
    return rollout.spec.targets.get(toolkit.key) == toolkit.fingerprint


def is_return(rollout: Rollout) -> bool:
    """Whether its target is the toolkit that the policy had already proven, as after a revert."""
    return rollout.spec.previous_target in rollout.spec.targets.values()


def is_approved(rollout: Rollout, policy: Policy) -> bool:
    return rollout.spec.approved or policy.spec.approval != "Manual" or is_return(rollout)


def is_proven(rollout: Rollout) -> bool:
    canaries = rollout.status.canaries
    return is_return(rollout) or (bool(canaries) and all(each.soaked for each in canaries))


def has_failed(rollout: Rollout) -> bool:
    failure = rollout.spec.failure
    return failure is not None and failure.retries == rollout.spec.retries


def standing_failures(fleet: Fleet) -> list[Rollout]:
    """The rollouts, of any policy and however old, that failed and were not retried, even if they were deleted."""
    return [*filter(has_failed, fleet.toolkit_rollouts), *deleted_failures(fleet)]


def failures_to_keep(fleet: Fleet) -> dict[str, objects.Obj]:
    """The copies for a policy's status. Every policy has them all, so that they outlast any one of them."""
    return {each.name: each.spec.as_json() for each in standing_failures(fleet)[-MAX_COPIES:]}


def deleted_failures(fleet: Fleet) -> list[Rollout]:
    """The failed rollouts of which only a policy's copy is left."""
    present, found = fleet.snapshot.resources[ROLLOUT], {}
    for policy in fleet.policies.values():
        for name, spec in policy.status.failed_toolkits.items():
            with contextlib.suppress(pydantic.ValidationError):  # It is from a newer gpuguard.
                if name not in present:
                    found[name] = Rollout.read({"metadata": {"name": name}, "spec": spec})
    return list(filter(has_failed, found.values()))


def failures(fleet: Fleet, toolkit: OperandDaemonSet) -> list[Rollout]:
    """The standing failures that count against the toolkit's template."""
    return [each for each in standing_failures(fleet) if _brings_back(toolkit, each)]


def _brings_back(toolkit: OperandDaemonSet, failed: Rollout) -> bool:
    """As for a driver: a failed version covers any settings, and failed settings cover any change that has them."""
    spec = failed.spec
    if is_for_template(failed, toolkit):
        return True
    if not spec.failure or not spec.failure.containers:  # The toolkit itself was the proven one.
        return False
    if spec.failure.containers == containers_digest(toolkit.template):
        return True
    version_in = VENDORS[toolkit.operand.vendor].driver_version
    proven, tried = toolkit.newest_with(spec.previous_target), toolkit.newest_with(spec.targets.get(toolkit.key))
    proven_version = version_in(toolkit.template_at(proven)) if proven else spec.from_version
    if spec.to_version != proven_version:
        return spec.to_version == version_in(toolkit.template)
    if not proven or not tried:
        return False
    before = toolkit.template_at(proven)["spec"]["containers"]
    failed_settings = diff.between(before, toolkit.template_at(tried)["spec"]["containers"])
    present_settings = diff.between(before, toolkit.template["spec"]["containers"])
    return bool(failed_settings) and all(each in present_settings for each in failed_settings)


def containers_digest(template: objects.Obj) -> str:
    """Stands for the toolkit itself. Its init container is the validator's image, whose change is no remedy."""
    return hashlib.sha256(orjson.dumps(template["spec"]["containers"], option=orjson.OPT_SORT_KEYS)).hexdigest()[:12]


def is_behind(node: NodeView, toolkit: OperandDaemonSet) -> bool:
    """Whether the node has an earlier toolkit, or is between two pods and about to get one."""
    if node.skipped or not (toolkit in node.wanted or node.in_flight):
        return False
    if pod := node.pod_of(toolkit):
        return toolkit.change_for(pod) == Change.OPERAND
    pinned = pins.for_new_pod(node, objects.uid(toolkit.obj))
    return toolkit.fingerprints.get(pinned or "", toolkit.fingerprint) != toolkit.fingerprint


def is_updated(node: NodeView, toolkit: OperandDaemonSet) -> bool:
    pod = node.pod_of(toolkit)
    return pod is not None and toolkit.is_met_by(pod)


def driver_rollout(fleet: Fleet, rollout: Rollout) -> Rollout | None:
    """The policy's open rollout of a driver that changed together with this toolkit."""
    toolkit = toolkit_of(fleet, rollout)
    drivers = (each for each in fleet.snapshot.daemons.values() if each.operand.role == Role.DRIVER)
    keys = {each.key for each in drivers if toolkit and together.changed_together(toolkit, each)}
    own = (each for each in fleet.active if each.spec.policy == rollout.spec.policy and each.spec.to_version)
    return next((each for each in own if keys & each.spec.targets.keys()), None)


def shared_approval(fleet: Fleet, rollout: Rollout) -> Rollout | None:
    """The driver's rollout, while it awaits an approval that would be this one's too."""
    driver = driver_rollout(fleet, rollout)
    return driver if driver and driver.status.phase == Phase.AWAITING_APPROVAL else None


def unsettled(toolkit: OperandDaemonSet, snapshot: Snapshot) -> str | None:
    if toolkit.current is None:
        return f"{toolkit.name} has no revision for its template yet"
    owner = toolkit.owner(snapshot.resources)
    return snapshot.unsettled.get(toolkit.key) or (needs.unsettled(owner, snapshot) if owner else None)


def policy_hold(policy: Policy) -> StopReason | None:
    """Why the policy lets no operand be replaced at all."""
    if policy.problem:  # Its pause and its windows cannot be read.
        edit = f"kubectl edit gpurolloutpolicy {policy.name}"
        return StopReason(Phase.BLOCKED, messages.run(f"policy {policy.name} is invalid", edit))
    return stop_reasons.paused(policy)


def closed_window(policy: Policy, now: float) -> str | None:
    return windows.why_closed(policy.spec.windows, policy.name, now)


def is_repair(fleet: Fleet, rollout: Rollout, toolkit: OperandDaemonSet, node: NodeView) -> bool:
    """Whether it takes a broken node back to the proven toolkit. That waits for no window."""
    pod = node.pod_of(toolkit)
    if pod is None or not is_return(rollout):
        return False
    runs = toolkit.fingerprints.get(pod.revision)
    failed = (each.spec for each in fleet.toolkit_rollouts if each.spec.targets.get(toolkit.key) == runs)
    return not pod.ready or any(spec.failure and spec.failure.node == node.name for spec in failed)


def stop_reason(fleet: Fleet, rollout: Rollout, toolkit: OperandDaemonSet) -> StopReason | None:
    """Why no node may get the toolkit from this rollout now, whatever the time of day."""
    snapshot, policy = fleet.snapshot, fleet.policies[rollout.spec.policy]
    if inability := stop_reasons.unable_to_act(fleet):
        return inability
    if not is_for_template(rollout, toolkit):
        return StopReason(Phase.WAITING, unsettled(toolkit, snapshot) or "the target has changed")
    if failed := failures(fleet, toolkit):
        return StopReason(Phase.HALTED, _halt(rollout, failed))
    if hold := policy_hold(policy):
        return hold
    if reason := unsettled(toolkit, snapshot):
        return StopReason(Phase.WAITING, reason)
    if not is_approved(rollout, policy):
        shared = shared_approval(fleet, rollout)
        cause = "approval is Manual" + (f", and that of the driver's rollout {shared.name} covers it" if shared else "")
        approve = f"gpuguard rollout approve {(shared or rollout).name}"
        return StopReason(Phase.AWAITING_APPROVAL, messages.run(cause, approve))
    if is_return(rollout):
        return None
    if (driver := driver_rollout(fleet, rollout)) and driver.status.phase == Phase.HALTED:
        cause = f"it came with the driver of {driver.name}, which has halted"
        return StopReason(Phase.BLOCKED, messages.run(cause, f"gpuguard rollout retry {driver.name}"))
    return _turn_awaited(fleet, rollout, toolkit)


def _halt(rollout: Rollout, failed: list[Rollout]) -> str:
    where = next((each for each in failed if each.name == rollout.name), failed[-1])
    assert where.spec.failure
    elsewhere = "" if where.name == rollout.name else f"the same toolkit failed in {where.name}: "
    kind = rollout.spec.owner.kind if rollout.spec.owner else "vendor's resource"
    ways_on = f". Put the earlier settings back in the {kind}, which needs no approval, or run"
    return messages.offer(elsewhere + where.spec.failure.reason + ways_on, f"gpuguard rollout retry {rollout.name}")


def _turn_awaited(fleet: Fleet, rollout: Rollout, toolkit: OperandDaemonSet) -> StopReason | None:
    """Outdated nodes count too: their rollout may have yet to open."""
    if rollout.status.started_at:
        return None
    earlier_pools = fleet.earlier_pools(rollout.spec.policy)
    for name in earlier_pools:
        if current(fleet, name, toolkit) or any(is_behind(node, toolkit) for node in fleet.governed.get(name, ())):
            cause = f"it goes after policy {name}, which is not done"
            return StopReason(Phase.WAITING, messages.run(cause, "kubectl get gpurollouts"))
    tries = (each for name in earlier_pools for each in line(fleet, name, toolkit) if is_for_template(each, toolkit))
    goes_back = any(
        each.spec.previous_target == toolkit.fingerprint for each in line(fleet, rollout.spec.policy, toolkit)
    )
    if goes_back or any(map(is_proven, tries)):
        return None
    return stop_reasons.behind_empty_pools(fleet, rollout, earlier_pools)
