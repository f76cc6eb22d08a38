"""Policies that do not do what they seem to, rollouts that cannot get on, and nodes that rollouts have left behind."""

import itertools
from collections.abc import Iterator

from gpuguard.api.record import Phase, Rollout
from gpuguard.basics import messages, objects
from gpuguard.basics.words import counted
from gpuguard.cluster.nodes import NodeView
from gpuguard.explain import phrases
from gpuguard.explain.findings.base import ANY_NODE, Finding, Inspection, Kind, Level, on
from gpuguard.operands import pending, toolkit_records
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.lifecycle import containment, deadlines, phases, undo
from gpuguard.rollout.scheduler import moves, withheld
from gpuguard.rollout.state import journal
from gpuguard.rollout.state.policies import Policy

INVALID_POLICY = Kind("InvalidPolicy", Level.PROBLEM, "rollouts", "Policy")
OVERLAPPING_POLICIES = Kind("OverlappingPolicies", Level.ADVICE, "rollouts", "Policy")
EMPTY_POLICY = Kind("EmptyPolicy", Level.ADVICE, "rollouts")
EVICTING_POLICY = Kind("EvictingPolicy", Level.ADVICE, "rollouts")
PAUSED_POLICY = Kind("PausedPolicy", Level.ADVICE, "rollouts", "Policy")

STALLED = Kind("RolloutStalled", Level.PROBLEM, "rollouts", is_state=True)
AWAITS_A_PERSON = Kind("RolloutAwaitsAPerson", Level.ADVICE, "rollouts", is_state=True)
MAY_NEVER_END = Kind("RolloutMayNeverEnd", Level.ADVICE, "rollouts", is_state=True)
DEADLINE_AT_RISK = Kind("DeadlineAtRisk", Level.ADVICE, "rollouts", is_state=True)
UNDO_OVERWRITTEN = Kind("UndoOverwritten", Level.PROBLEM, "rollouts", "Undo")

NODE_FAILED = Kind("NodeFailed", Level.PROBLEM, "drivers", is_state=True)
STRAY_JOURNAL = Kind("StrayJournal", Level.PROBLEM, "rollouts")
STRAY_FENCE = Kind("StrayFence", Level.PROBLEM, "rollouts", topic="Fenced")
CHANGE_PENDING = Kind("ChangePending", Level.ADVICE, "rollouts", "Pending", "Pending")
SKIPPED = Kind("Skipped", Level.ADVICE, "rollouts", "Skipped", "Skipped")
AHEAD = Kind("Ahead", Level.ADVICE, "rollouts", "Ahead", "Ahead")
MOVED_JOB_OVERDUE = Kind("MovedJobOverdue", Level.ADVICE, "moves")

MAX_MOVED_JOBS = 10


def check(inspection: Inspection) -> Iterator[Finding]:
    fleet = inspection.fleet
    active = [*fleet.active, *toolkit_records.active(fleet)]
    for policy in fleet.policies.values():
        yield from _policy(fleet, policy, has_a_rollout=any(each.spec.policy == policy.name for each in active))
    for rollout in active:
        yield from _held_up(fleet, rollout)
    for rollout in fleet.rollouts:
        has_been_undone = rollout.spec.undo and not rollout.is_active  # An active one says so itself.
        if has_been_undone and (overwritten := undo.why_overwritten(fleet, rollout)):
            yield Finding(UNDO_OVERWRITTEN, overwritten, policy=rollout.spec.policy)
    for node in fleet.nodes:
        yield from _in_flight(fleet, node) if node.in_flight else _outdated(fleet, node)
    for node in withheld.strays(fleet):
        text = "the node takes no new work, behind a fence that no rollout wants"
        yield on(node, STRAY_FENCE, text, f"gpuguard release --node {ANY_NODE}")
    for ahead in (each for name in fleet.policies for each in containment.ahead(fleet, name)):
        cause = "the pin was off or the webhook down, or there was no earlier driver to give"
        yield on(ahead.node, AHEAD, f"no rollout started the node, but {ahead.story}: {cause}")
    overdue = sorted(moves.overdue(fleet, inspection.now), key=lambda each: not each[0].is_ours_to_resume)
    for move, text in itertools.islice(overdue, MAX_MOVED_JOBS):
        yield Finding(MOVED_JOB_OVERDUE, text, (moves.describe(move.job.switch),))


def _policy(fleet: Fleet, policy: Policy, *, has_a_rollout: bool) -> Iterator[Finding]:
    name, edit = policy.name, (f"kubectl edit gpurolloutpolicy {policy.name}",)
    if policy.problem:
        yield Finding(INVALID_POLICY, f"policy {name} rolls nothing, because {policy.problem}", edit, policy=name)
    elif shared := len(fleet.selected[name]) - len(fleet.governed[name]):
        text = f"policy {name} has no say over {counted(shared, 'node')} that an older policy selects too"
        yield Finding(OVERLAPPING_POLICIES, text, edit, policy=name)
    elif fleet.nodes and not fleet.selected[name]:
        yield Finding(EMPTY_POLICY, f"policy {name} selects no GPU node", edit, policy=name)
    if policy.spec.strategy == "Evict":
        text = f"policy {name} has strategy Evict, which kills running jobs. Auto would wait for them"
        yield Finding(EVICTING_POLICY, text, (objects.patch_command(policy.obj, {"strategy": "Auto"}),), policy=name)
    if policy.spec.paused and not has_a_rollout:  # Which would say so.
        text = f"policy {name} is paused, so no change will roll out"
        yield Finding(PAUSED_POLICY, text, (f"gpuguard rollout resume {name}",), policy=name)


def _held_up(fleet: Fleet, rollout: Rollout) -> Iterator[Finding]:
    status = rollout.status

    def found(kind: Kind, state: str, cause: str) -> Finding:
        commands = () if messages.commands_of(cause) else ("gpuguard status",)
        return Finding(kind, f"rollout {rollout.name} {state}: " + cause, commands, policy=rollout.spec.policy)

    state = f"is {status.phase}, at {status.progress}"
    if status.phase in (Phase.HALTED, Phase.BLOCKED):
        yield found(STALLED, state, status.message)
    elif status.phase in (Phase.PAUSED, Phase.AWAITING_APPROVAL):
        yield found(AWAITS_A_PERSON, state, status.message)
    elif status.hindrance:
        yield found(MAY_NEVER_END, "may never end", status.hindrance)
    if risk := deadline_risk(fleet, rollout):
        yield found(DEADLINE_AT_RISK, "may miss its deadline", risk)


def deadline_risk(fleet: Fleet, rollout: Rollout) -> str:
    """A condition keeps only words, so the commands in them are worked out again."""
    stated = phases.deadline_risk(rollout)
    return stated and messages.edited(deadlines.risk(fleet, rollout), stated)


def _in_flight(fleet: Fleet, node: NodeView) -> Iterator[Finding]:
    if node.name not in fleet.slots:
        yield on(node, STRAY_JOURNAL, "the node carries the marks of a rollout that does not know it")
        return
    rollout, slot = fleet.slots[node.name]
    own_word = journal.peek(node)
    if slot.failed or (own_word and own_word.failed):
        yield on(node, NODE_FAILED, f"the node has failed in rollout {rollout.name}, and stays out of service")


def _outdated(fleet: Fleet, node: NodeView) -> Iterator[Finding]:
    snapshot = fleet.snapshot
    for change in pending.on(node, refreshing=snapshot.settings.refresh.enabled):
        text = (
            f"{change.source['kind']} {objects.name(change.source)} has changed, and nobody will roll that out: no "
            "policy selects the node, and the vendor's upgrader is off. To start the rollout, "
        )
        yield on(node, CHANGE_PENDING, text + pending.command(snapshot.resources))
    if node.has_skip_taint:
        text = (
            "the node failed in a rollout and was skipped, so it stays out of service. Once it is mended, bring it back"
        )
        yield on(node, SKIPPED, text, f"kubectl uncordon {ANY_NODE}", phrases.unskip_command(ANY_NODE))
    elif node.skipped and fleet.needs(node):
        text = f"the node is outdated, and its label {node.skip_label} keeps rollouts away until that is removed"
        yield on(node, SKIPPED, text, phrases.unskip_command(ANY_NODE, node.skip_label))
