"""What rollouts would do from here on: in which order, to which pods, past which blockers, and for how long."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from gpuguard.admission.rules.verdicts import Verdict
from gpuguard.api import durations
from gpuguard.api.model import Model
from gpuguard.api.record import Phase, Rollout
from gpuguard.api.with_reasons import WithReasons
from gpuguard.basics import messages, objects
from gpuguard.basics.words import counted, some
from gpuguard.cluster import diff
from gpuguard.cluster.daemons import Change
from gpuguard.cluster.nodes import NodeView
from gpuguard.cluster.snapshot import POLICY, ROLLOUT, Snapshot
from gpuguard.explain import bills, findings, operands, pace, replay
from gpuguard.explain.bills import Bill, Finish
from gpuguard.explain.edits import Edit
from gpuguard.explain.findings.base import Inspection
from gpuguard.explain.findings.daemon_sets import FLAPPING, HANDOVER, HANDOVER_STALLED
from gpuguard.explain.findings.gpus import MIXED_OS, UNSUPPORTED_GPU
from gpuguard.explain.findings.installation import CONTROLLER_DOWN, WEBHOOK_DOWN
from gpuguard.explain.findings.refresh import STOPPED
from gpuguard.explain.findings.rollouts import OVERLAPPING_POLICIES, SKIPPED
from gpuguard.explain.future import Future, with_strategy
from gpuguard.operands import pending, refresh, together, toolkit_records
from gpuguard.rollout.drain import drain
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.lifecycle import canary, deadlines, stop_reasons
from gpuguard.rollout.node import hooks
from gpuguard.rollout.scheduler import obstacles, withheld
from gpuguard.rollout.state import journal
from gpuguard.vendors import ADVISORS

# The findings that keep nodes out of a rollout, or keep it from starting, and that its waves do not show.
_BEARS_ON_A_PLAN = (
    CONTROLLER_DOWN,
    FLAPPING,
    HANDOVER,
    HANDOVER_STALLED,
    MIXED_OS,
    OVERLAPPING_POLICIES,
    SKIPPED,
    STOPPED,
    UNSUPPORTED_GPU,
    WEBHOOK_DOWN,
)


class Objection(Model):
    rule: str
    action: str
    message: str


class PlannedEdit(Model):
    kind: str
    name: str
    new: bool
    changes: tuple[str, ...]
    allowed: bool
    findings: tuple[Objection, ...]


class PlannedNode(Model):
    name: str
    reboot: bool
    evicts: tuple[str, ...]
    waits_for: tuple[str, ...]
    moves: tuple[str, ...] = ()
    """Those of the evicted pods that lose no work."""
    shares_with: str = ""
    """The rollout in whose drain this work is done. The visit's evictions and its reboot are listed there alone."""
    hooks: tuple[str, ...] = ()
    """Those that have yet to run."""


class Wave(Model):
    starts_in: int
    kind: str
    after: str
    nodes: tuple[PlannedNode, ...]


class Blocked(WithReasons):
    name: str
    message: str


class PlannedRollout(WithReasons):
    name: str
    exists: bool
    type: str
    policy: str
    vendor: str
    from_version: str
    to_version: str
    hold: str
    """What keeps it from starting now. The waves are what follows once that is gone."""
    seconds: int
    seconds_per_node: int
    measured_in: str
    """The rollout that took that long for each node. Empty if the time is assumed."""
    waves: tuple[Wave, ...]
    blocked: tuple[Blocked, ...]
    waiting: tuple[Blocked, ...] = ()
    """The nodes whose wait for jobs has no bound. `seconds` leaves them out."""
    deadline: str = ""
    deadline_risk: str = ""
    hindrance: str = ""
    """What may keep it from ever ending on a full cluster."""
    bills: tuple[Bill, ...] = ()
    """For the policy as it is, and then for the other strategy."""


class Held(WithReasons):
    pods: int
    message: str


class Refresh(Model):
    daemon_set: str
    pods: int
    waiting: tuple[Held, ...] = ()
    """Those of the pods that wait for more than their turn, the commonest reason first."""


class Plan(WithReasons):
    time: str
    edits: tuple[PlannedEdit, ...]
    rehearsal: bool
    rollouts: tuple[PlannedRollout, ...]
    refreshes: tuple[Refresh, ...]
    notes: tuple[str, ...]

    @property
    def allowed(self) -> bool:
        return all(edit.allowed for edit in self.edits)


def judged(edit: Edit, verdict: Verdict) -> PlannedEdit:
    changes = diff.between({"spec": (edit.old or {}).get("spec", {})}, {"spec": edit.new["spec"]})
    findings = [Objection(rule=each.rule, action=each.action, message=each.message) for each in verdict.findings]
    return PlannedEdit(
        kind=edit.new["kind"],
        name=objects.key(edit.new),
        new=edit.old is None,
        changes=tuple(map(str, changes)),
        allowed=verdict.allowed,
        findings=(*findings, *(Objection(rule="", action="warn", message=notice) for notice in verdict.notices)),
    )


def to_try(fleet: Fleet, rollout: Rollout, now: float) -> list[NodeView]:
    """The nodes whose evictions are worth a dry run."""
    rollout = _with_images(fleet, rollout)
    nodes = (node for node in fleet.pending(rollout) if fleet.drain_of(rollout, node).evictable(now))
    return [node for node in nodes if not obstacles.first(fleet, rollout, node)]


def build(
    inspection: Inspection,
    future: Future,
    edits: Sequence[PlannedEdit],
    refusals: Mapping[str, Mapping[str, str]],
    notes: Sequence[str] = (),
) -> Plan:
    """`refusals` has what dry runs found, by rollout and node."""
    fleet, present, now = future.fleet, inspection.fleet.snapshot, inspection.now
    both = zip(
        _played(present, fleet, refusals, now), _played(present, with_strategy(fleet), refusals, now), strict=True
    )
    rollouts = [own.but(bills=(*own.bills, *other.bills)) for own, other in both]
    return Plan(
        time=objects.timestamp(now),
        edits=tuple(edits),
        rehearsal=future.rehearsal and bool(rollouts),
        rollouts=tuple(rollouts),
        refreshes=tuple(_refreshes(future, now)),
        notes=tuple(
            dict.fromkeys([*future.caveats, *notes, *_notes(present, future, rollouts), *_findings(inspection, future)])
        ),
    )


def _refreshes(future: Future, now: float) -> Iterator[Refresh]:
    snapshot = future.fleet.snapshot.copy()
    if future.default_policy:  # The refresh needs none, and would not wait for one.
        snapshot.resources[POLICY].clear()
    fleet = operands.with_toolkit_rollouts(Fleet(snapshot))
    outlook = operands.Outlook(fleet, now)
    reasons: dict[str, Counter[str | None]] = defaultdict(Counter)
    for operand, reason in (each for node in fleet.nodes for each in outlook.holds(node)):
        reasons[operand.daemon.key][reason] += 1
    for key, counts in sorted(reasons.items()):
        held = (Held(pods=count, message=reason) for reason, count in counts.most_common() if reason)
        yield Refresh(daemon_set=key, pods=counts.total(), waiting=tuple(held))


def _played(
    present: Snapshot, fleet: Fleet, refusals: Mapping[str, Mapping[str, str]], now: float
) -> list[PlannedRollout]:
    unhindered = Fleet(fleet.snapshot, unhindered=True)
    courses = [
        replay.Course(
            deadlines.follow(unhindered, _with_images(fleet, each), now),
            refusals.get(each.name, {}),
            pace.seconds_per_node(fleet, each),
            is_halted=each.status.phase == Phase.HALTED,
        )
        for each in fleet.active
    ]
    outcomes = zip(courses, replay.play_together(fleet, courses, now), strict=True)
    return [_planned(present, fleet, course, outcome, now) for course, outcome in outcomes]


def _planned(
    present: Snapshot, fleet: Fleet, course: replay.Course, outcome: replay.Outcome, now: float
) -> PlannedRollout:
    rollout = course.rollout
    guide, stop_reason = pace.measured(fleet, rollout), stop_reasons.find(fleet, rollout)
    waves = tuple(
        Wave(
            starts_in=round(wave.start - now),
            kind=wave.kind,
            after=wave.after,
            nodes=tuple(_node(fleet, rollout, node, wave, now) for node in wave.nodes),
        )
        for wave in outcome.waves
    )
    return PlannedRollout(
        name=rollout.name,
        exists=rollout.name in present.resources[ROLLOUT],
        **rollout.spec.model_dump(include={"type", "policy", "vendor", "from_version", "to_version"}),
        hold=stop_reason.reason if stop_reason else "",
        seconds=round(outcome.end - now),
        seconds_per_node=round(course.seconds_per_node),
        measured_in=guide.name if guide else "",
        waves=waves,
        blocked=tuple(Blocked(name=name, message=reason) for name, reason in sorted(outcome.blocked.items())),
        waiting=tuple(Blocked(name=name, message=reason) for name, reason in sorted(outcome.waiting.items())),
        deadline=rollout.status.deadline.at if rollout.status.deadline else "",
        deadline_risk=deadlines.risk(fleet, rollout),
        hindrance=course.hindrance,
        bills=(_bill(fleet, course, outcome, waves, now),),
    )


def _bill(fleet: Fleet, course: replay.Course, outcome: replay.Outcome, waves: Sequence[Wave], now: float) -> Bill:
    visited = {*outcome.waiting, *(node.name for wave in waves for node in wave.nodes if not node.shares_with)}
    nodes = list(filter(None, map(fleet.snapshot.node, sorted(visited))))
    evicted = [
        (key, now + wave.starts_in)
        for wave in waves
        for node in wave.nodes
        for key in node.evicts
        if key not in node.moves
    ]
    pods = {pod.key: pod for node in nodes for pod in node.workloads} if evicted else {}
    slots = {slot.node: slot for slot in course.rollout.status.in_flight}
    gpus = sum(withheld.installed(node, slots.get(node.name)) for node in nodes)
    idled = course.waiting.gpu_seconds + gpus * course.seconds_per_node
    ranks = (rank for job in dict.fromkeys(pod.gang for pod in pods.values()) for rank in fleet.jobs.get(job or "", ()))
    hit = dict.fromkeys([*nodes, *ranks])
    cost = bills.foreseen(hit, ((pods[key], time) for key, time in evicted if key in pods), idled)
    cannot_start = not waves and bool(fleet.pending(course.rollout))
    seconds = math.inf if outcome.waiting or cannot_start else outcome.end - now
    finish = Finish.after(seconds, is_known=course.waiting.is_known)
    return Bill(
        **dict(cost),
        strategy=fleet.spec_of(course.rollout).strategy,
        seconds=finish.seconds,
        seconds_at_most=finish.at_most,
        blocked=len(outcome.blocked),
    )


def _node(fleet: Fleet, rollout: Rollout, node: NodeView, wave: replay.Wave, now: float) -> PlannedNode:
    visitors = wave.visitors[node.name]
    if visitors[0].name != rollout.name:
        return PlannedNode(name=node.name, reboot=False, evicts=(), waits_for=(), shares_with=visitors[0].name)
    parts = [_part(fleet, each, node, now) for each in visitors]
    return parts[0].but(
        reboot=any(part.reboot for part in parts),
        evicts=tuple(dict.fromkeys(pod for part in parts for pod in part.evicts)),
        moves=tuple(dict.fromkeys(pod for part in parts for pod in part.moves)),
        waits_for=tuple(dict.fromkeys(pod for part in parts for pod in part.waits_for)),
    )


def _part(fleet: Fleet, rollout: Rollout, node: NodeView, now: float) -> PlannedNode:
    """`node` has the pods that are left when its turn comes."""
    node_drain, today = fleet.drain_of(rollout, node), fleet.drain_of(rollout, fleet.snapshot.node(node.name) or node)
    slot = next((slot for each, slot in fleet.visitors.get(node.name, ()) if each.name == rollout.name), None)
    # A node in flight does what its slot says, and may have had its reboot already.
    reboot = (slot.reboot and slot.boot_id == node.boot_id) if slot and not slot.inherited else node_drain.reboot
    done = found.hooks_done if (found := journal.peek(node)) else ()
    evicted = node_drain.evictable(math.inf)
    moved = {pod.uid for each in node_drain.treatments if each.is_move or each.awaits_stand_in for pod in each.evicts}
    return PlannedNode(
        name=node.name,
        reboot=reboot,
        evicts=tuple(pod.key for pod in evicted),
        moves=tuple(pod.key for pod in evicted if pod.uid in moved),
        waits_for=tuple(name for each in today.awaited(now) if not each.awaits_stand_in for name in each.names),
        hooks=tuple(task.value for task in hooks.configured(fleet.spec_of(rollout)) if task not in done),
    )


def _unproven(fleet: Fleet, rollout: Rollout) -> list[str]:
    return sorted({*filter(None, (obstacles.unproven_image(fleet, rollout, node) for node in fleet.pending(rollout)))})


def _with_images(fleet: Fleet, rollout: Rollout) -> Rollout:
    """Only pulling an image proves that it exists, and a plan starts no pod."""
    return rollout.with_status(images=(*rollout.status.images, *_unproven(fleet, rollout)))


def _findings(inspection: Inspection, future: Future) -> Iterator[str]:
    for each in findings.merged(findings.gather(replace(inspection, fleet=future.fleet))):
        is_only_rehearsed = future.rehearsal and each.kind == SKIPPED
        if each.kind in _BEARS_ON_A_PLAN and not is_only_rehearsed:
            yield f"On {some(each.nodes, 5)}, " + each.sentence(each.nodes[0]) if each.nodes else each.sentence()


def _notes(present: Snapshot, future: Future, planned: Sequence[PlannedRollout]) -> Iterator[str]:
    fleet = future.fleet
    if future.default_policy and planned:
        yield "No policy exists; this is what a default one would do. To have it, " + pending.command(present.resources)
    outdated = [node for node in fleet.nodes if fleet.needs(node) and not future.rehearsal]
    if unselected := sum(not fleet.policy_of(node) for node in outdated):
        yield f"No policy selects {counted(unselected, 'outdated node')}; " + pending.command(fleet.snapshot.resources)
    unrefreshed = () if present.settings.refresh.enabled else fleet.nodes
    if left := sum(len(refresh.step(node, (), enabled=False).outdated) for node in unrefreshed):
        yield f"Not replaced: {counted(left, 'outdated operand pod')}; {refresh.SWITCHED_OFF}"
    stale = ((each, node) for node in outdated for each in node.operands if each.change == Change.OPERAND)
    if any(together.came_with_driver(operand.daemon, node) and fleet.policy_of(node) for operand, node in stale):
        yield "Operands that change with the driver are replaced by each node's drain, and not before"
    for rollout in () if future.default_policy else toolkit_records.active(operands.with_toolkit_rollouts(fleet)):
        yield operands.toolkit_terms(fleet, rollout)
    for rollout in fleet.active:
        policy = fleet.spec_of(rollout)
        for image in () if future.rehearsal else _unproven(fleet, rollout):
            yield f"Image {image} is taken to exist; the rollout checks first"
        if wanted := canary.rules(fleet, rollout):
            yield f"Canaries must stay healthy for {durations.describe(durations.seconds(wanted.soak))}"
        if (owner := fleet.owner_of(rollout)) and (advice := ADVISORS[rollout.spec.vendor].installer_wait(owner)):
            yield messages.Reason(f"{advice.message}. Run: {'. Then: '.join(advice.commands)}", advice.commands)
        awaited = (each for node in fleet.pending(rollout) for each in fleet.drain_of(rollout, node).awaited(0))
        if policy.deadline and (endless := [each for each in awaited if each.never_ends]):
            yield f"{drain.named(endless)} will not end before the deadline. drain.evictAtOnce moves such pods at once"
        if policy.gates:
            yield f"The gates at {policy.gates.prometheus} are taken to be open"
    is_shared = any(node.shares_with for rollout in planned for wave in rollout.waves for node in wave.nodes)
    if is_shared and any(rollout.hold for rollout in planned):
        yield "A rollout shares drains only once it is no longer held. Until then the others go on without it"
    if any(wave.kind == "Estimated" for rollout in planned for wave in rollout.waves):
        yield "The fleet is large, so later waves are only estimated: in the scheduler's order, as large as the last"
