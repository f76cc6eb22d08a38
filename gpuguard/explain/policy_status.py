"""A policy's status. `Ready` says whether its nodes are up to date, and `Degraded` whether anything is broken."""

from gpuguard.api.record import KnownSettings, OwnerRef, Phase, PolicyStatus, Rollout
from gpuguard.basics import words
from gpuguard.cluster import diff
from gpuguard.cluster.nodes import NodeView
from gpuguard.cluster.snapshot import Problem
from gpuguard.explain import findings
from gpuguard.explain.findings.base import Finding
from gpuguard.operands import stops, toolkit_records
from gpuguard.operands.toolkit import pinning
from gpuguard.rollout.drivers import needs
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.lifecycle import containment, origins, phases
from gpuguard.rollout.state.policies import Policy

HISTORY_PER_OWNER = 5
DEGRADED = "Degraded"


def status(fleet: Fleet, policy: Policy, now: float) -> PolicyStatus:
    governed = fleet.governed[policy.name]
    toolkits = toolkit_records.toolkits(fleet.snapshot)
    behind = [
        node
        for node in fleet.selected[policy.name]
        if not node.skipped and (fleet.needs(node) or any(toolkit_records.is_behind(node, each) for each in toolkits))
    ]
    outdated = [node for node in behind if fleet.policy_of(node) is policy]
    active = [
        rollout for rollout in (*fleet.active, *toolkit_records.active(fleet)) if rollout.spec.policy == policy.name
    ]
    stopped = stops.holding_up(fleet, governed)
    stalled = [rollout for rollout in active if rollout.status.phase in (Phase.HALTED, Phase.BLOCKED)]
    moving = next((each for each in active if each.status.phase in (Phase.PROGRESSING, Phase.WAITING)), None)
    # A node that has got its new driver no longer looks outdated, though it may yet fail, or has.
    visited = [node for node in fleet.selected[policy.name] if node.in_flight]
    reasons = (needs.unsettled(owner, fleet.snapshot) for _, owner in fleet.snapshot.owners())
    unsettled = next(filter(None, reasons), None)
    overlap = shared_nodes(fleet, policy)
    if policy.problem:
        reason, message = "Invalid", policy.problem
    elif stopped and not stalled:
        reason, message = "RefreshStopped", stopped
    elif active:
        reason, message = _cited((stalled or active)[0])
    elif outdated or (unsettled and _was_behind(policy)):
        reason, message = "Settling", unsettled or "a rollout is about to open"
    elif behind:
        older = fleet.policy_of(behind[0]) or policy
        shadowed = f"{words.counted(len(behind), 'outdated node')}, such as {behind[0].name}"
        reason, message = "Shadowed", f"the older policy {older.name} decides about {shadowed}"
    elif visited and fleet.policy_of(visited[0]) is policy:
        reason = "NodeInFlight"
        message = f"{visited[0].name} has yet to return to service. Run: gpuguard why {visited[0].name}"
    elif visited:
        older = fleet.policy_of(visited[0]) or policy
        reason, message = "Shadowed", f"the older policy {older.name} has yet to bring {visited[0].name} back"
    else:
        reason, message = "UpToDate", overlap or _up_to_date(fleet, governed)
    cause = _cited(moving) if moving else (reason, message)
    problem = _problem(fleet, policy)
    facts = [
        ("Ready", reason == "UpToDate", reason, message),
        ("Progressing", moving is not None or reason == "Settling", *cause),
        ("Stalled", bool(policy.problem or stalled or stopped), reason, message),
        ("Overlapping", bool(overlap), "SharedNodes" if overlap else "NoSharedNodes", overlap),
        (DEGRADED, problem is not None, *(problem or ("NoProblemFound", ""))),
    ]
    generation = policy.obj["metadata"].get("generation", 0)
    return PolicyStatus(
        nodes=len(fleet.selected[policy.name]),
        outdated=len(behind),
        message=problem.message if problem and reason == "UpToDate" else message,
        history=_history(fleet, policy),
        origins=origins.to_keep(fleet, policy),
        pins=(*containment.pins_of(fleet, policy), *pinning.toolkit_pins(fleet, policy)),
        failed_toolkits=toolkit_records.failures_to_keep(fleet),
        observed_generation=generation,
        conditions=phases.conditions(policy.status.conditions, facts, generation, now),
    )


def _cited(rollout: Rollout) -> tuple[str, str]:
    return rollout.status.phase.value, f"GPURollout {rollout.name} is {rollout.status.phase}"


def _up_to_date(fleet: Fleet, governed: list[NodeView]) -> str:
    if not governed:
        return "it selects no GPU node"
    left = [node.name for node in governed if node.skipped and fleet.needs(node)]
    return "every node is up to date" + (f", except the skipped {words.some(left)}" if left else "")


def problems(fleet: Fleet, found: list[Finding]) -> dict[str, Problem]:
    """By policy, the first problem that concerns it."""
    serious = [each for each in found if each.is_problem]
    first = {}
    for name in fleet.policies if serious else ():
        if own := findings.about_policy(serious, fleet, name):
            selected = {node.name for node in fleet.selected[name]}
            nodes = [node for node in own[0].nodes if node in selected]
            message = f"on {words.some(nodes)}, " + own[0].sentence(nodes[0]) if nodes else own[0].sentence()
            first[name] = Problem(own[0].kind.name, message)
    return first


def _problem(fleet: Fleet, policy: Policy) -> Problem | None:
    if fleet.snapshot.problems is not None:
        return fleet.snapshot.problems.get(policy.name)
    # A controller that has only just begun to lead has not looked yet.
    standing = (each for each in policy.status.conditions if (each.type, each.status) == (DEGRADED, "True"))
    return next((Problem(each.reason, each.message) for each in standing), None)


def _was_behind(policy: Policy) -> bool:
    """No pod is outdated while a rewritten template awaits its revision, and that must not end a script's wait."""
    return any((each.type, each.reason) == ("Ready", "Settling") for each in policy.status.conditions)


def shared_nodes(fleet: Fleet, policy: Policy) -> str:
    own = {node.name for node in fleet.selected[policy.name]}
    for other, nodes in fleet.selected.items():
        if other != policy.name and (shared := sorted(own.intersection(node.name for node in nodes))):
            return (
                f"policy {other} also selects {len(shared)} of its nodes, such as {shared[0]}; they follow the older "
                f"policy and count against both budgets. Run: kubectl edit gpurolloutpolicy {policy.name}"
            )
    return ""


def _history(fleet: Fleet, policy: Policy) -> tuple[KnownSettings, ...]:
    """Note each owner's settings once what they produce has settled."""
    history: list[KnownSettings] = []
    for vendor, owner in fleet.snapshot.owners():
        reference, targets = OwnerRef.naming(owner), needs.targets(vendor, owner, fleet.snapshot)
        known = [each for each in policy.status.history if each.owner == reference]
        same = [each for each in known if needs.same_targets(each.targets, targets)]
        if targets and not needs.unsettled(owner, fleet.snapshot):
            # The first settings seen for a target stay: later ones may be waiting for the operator to act.
            settings = same[-1].settings if same else diff.mask(vendor.driver_settings(owner))
            operator = vendor.operator_version(owner)
            latest = KnownSettings(owner=reference, targets=targets, settings=settings, operator=operator)
            known = [*(each for each in known if each not in same), latest]
        history += known[-HISTORY_PER_OWNER:]
    return tuple(history)
