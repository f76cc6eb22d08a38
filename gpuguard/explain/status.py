"""The fleet at a glance: rollouts, driver versions, and each node that is not simply in service."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from gpuguard.api.model import Model
from gpuguard.api.record import Phase, Rollout, Stage
from gpuguard.api.with_reasons import WithReasons
from gpuguard.basics import messages, objects
from gpuguard.cluster.nodes import NodeView
from gpuguard.explain import bills, drivers, findings, pace, waits
from gpuguard.explain.bills import Cost, Finish
from gpuguard.explain.findings.base import Finding, Inspection, NoticeKind
from gpuguard.explain.findings.rollouts import deadline_risk
from gpuguard.rollout.drivers.base import Driver
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.lifecycle import canary
from gpuguard.rollout.scheduler import schedule, withheld
from gpuguard.rollout.state import journal

BLOCKED = "Blocked"
FENCED = "Fenced"
WAITING = "Waiting"
UNAVAILABLE = "Unavailable"


class RolloutSummary(WithReasons):
    name: str
    type: str
    policy: str
    vendor: str
    from_version: str
    to_version: str
    changes: tuple[str, ...]
    phase: Phase
    message: str
    total: int
    updated: int
    in_flight: int
    failed: int
    blocked: int
    ahead: int = 0
    started_at: str
    finished_at: str
    seconds_remaining: int | None
    seconds_at_most: int | None = None
    """The bound on a time that depends on a job of unknown length."""
    waiting: int = 0
    """The nodes whose turn is put off for their jobs."""
    fenced: int = 0
    awaits_jobs: bool = False
    canary_jobs: int | None = None
    """How many GPU workloads have run on its canaries, if it has any."""
    soak: str = ""
    """What its canaries have yet to show."""
    deadline: str = ""
    expedited_by: str = ""
    """The earliest time by which an administrator has ordered it, or some of its nodes, to finish."""
    deadline_risk: str = ""
    hindrance: str = ""
    """What may keep it from ever ending."""
    cost: Cost = Cost()


class DriverCount(Driver):
    nodes: int


class NodeState(WithReasons):
    name: str
    stage: str
    """A rollout's stage; `Fenced` or `Waiting` while its jobs finish; `Blocked` if it cannot start; or `Unavailable`
    if it is out for someone else's reason."""
    rollout: str = ""
    since: str = ""
    message: str


class Notice(WithReasons):
    kind: NoticeKind
    message: str
    """In its commands, `NODE` stands for any of the nodes."""
    nodes: tuple[str, ...] = ()


class Status(Model):
    time: str
    gpu_nodes: int
    in_service: int
    problems: int
    """How many of the findings would fail `gpuguard doctor`."""
    policies: tuple[str, ...]
    rollouts: tuple[RolloutSummary, ...]
    """The active ones or, if there is none, the one that ended last."""
    drivers: tuple[DriverCount, ...]
    nodes: tuple[NodeState, ...]
    notices: tuple[Notice, ...]


def build(inspection: Inspection) -> Status:
    fleet, now = inspection.fleet, inspection.now
    found = findings.merged(findings.gather(inspection))
    counts = Counter(driver for node in fleet.nodes for driver in drivers.on(node))
    versions = sorted(counts, key=lambda each: (each.vendor, each.outdated, not each.ready, each.version))
    return Status(
        time=objects.timestamp(now),
        gpu_nodes=len(fleet.nodes),
        in_service=sum(not node.outage for node in fleet.nodes),
        problems=sum(each.is_problem for each in found),
        policies=tuple(fleet.policies),
        rollouts=tuple(summary(fleet, rollout, now) for rollout in _to_show(fleet)),
        drivers=tuple(DriverCount(**dict(driver), nodes=counts[driver]) for driver in versions),
        nodes=tuple(sorted(node_states(fleet, now), key=_urgency)),
        notices=tuple(_notices(found)),
    )


def _notices(found: Iterable[Finding]) -> Iterator[Notice]:
    for each in found:
        if each.kind.notice or (each.is_problem and not each.kind.is_state):
            yield Notice(kind=each.kind.notice or "Problem", message=each.sentence(), nodes=each.nodes)


def _to_show(fleet: Fleet) -> list[Rollout]:
    known = (*fleet.rollouts, *fleet.toolkit_rollouts)
    active = [rollout for rollout in known if rollout.is_active]
    return active or sorted(known, key=lambda rollout: rollout.status.finished_at)[-1:]


def summary(fleet: Fleet, rollout: Rollout, now: float) -> RolloutSummary:
    status = rollout.status
    moving = status.phase in (Phase.PROGRESSING, Phase.WAITING) and rollout.spec.type != "Toolkit"  # No job delays it.
    waiting = list(_waits(fleet, rollout, now)) if moving else []
    finish = pace.finish(fleet, rollout, waiting, now) if moving else Finish(None, None)
    return RolloutSummary(
        name=rollout.name,
        **rollout.spec.model_dump(include={"type", "policy", "vendor", "from_version", "to_version", "changes"}),
        **status.model_dump(include={"phase", "total", "updated", "failed", "ahead", "started_at", "finished_at"}),
        message=status.message,
        in_flight=len(status.in_flight) - status.failed if status.in_flight else 0,
        blocked=status.blocked_count,
        seconds_remaining=finish.seconds,
        seconds_at_most=finish.at_most,
        waiting=status.waiting if rollout.is_active else 0,
        fenced=len(withheld.fenced(fleet, rollout)),
        canary_jobs=len(status.canary_jobs) if status.canaries and fleet.spec_of(rollout).canary else None,
        soak=(moving and canary.why_soaking(fleet, rollout, now)) or "",
        awaits_jobs=bool(waiting),
        deadline=status.deadline.at if status.deadline else "",
        expedited_by=min((each.by for each in rollout.spec.expedites), default=""),
        hindrance=status.hindrance,
        deadline_risk=deadline_risk(fleet, rollout),
        cost=bills.cost(status.evicted.jobs, status.evicted.gpu_seconds, status.withheld.reading(now)),
    )


def _waiting(fleet: Fleet, rollout: Rollout, now: float) -> Mapping[str, str]:
    """By node, why. The record has only their number."""
    if not rollout.status.waiting:
        return {}
    return schedule.choose(fleet, rollout, schedule.Findings(rollout.blocked), now).waiting


def _waits(fleet: Fleet, rollout: Rollout, now: float) -> Iterator[waits.Wait]:
    nodes = filter(None, map(fleet.snapshot.node, _waiting(fleet, rollout, now)))
    return waits.of_nodes(fleet, rollout, nodes, now)


def in_flight(fleet: Fleet, node: NodeView) -> NodeState | None:
    """The node's own journal is ahead of the record, and all there is while the controller is down."""
    rollout, slot = fleet.slots.get(node.name, (None, None))
    name = rollout.name if rollout else ""
    try:
        found = journal.read(node)
    except journal.Unusable as error:
        message = messages.offer(
            f"{error}, so gpuguard leaves it alone. Check it, then run", f"gpuguard release --node {node.name}"
        )
        return NodeState(name=node.name, stage=Stage.FAILED, rollout=name, message=message)
    if found:
        message = slot.message if slot and slot.stage == found.stage else found.reason
        since = objects.timestamp(found.since)
        return NodeState(name=node.name, stage=found.stage, rollout=name, since=since, message=message)
    if slot is None:
        return None
    return NodeState(name=node.name, stage=slot.stage, rollout=name, since=slot.since, message=slot.message)


def node_states(fleet: Fleet, now: float) -> Iterator[NodeState]:
    blocked = {each.node: (rollout.name, each.reason) for rollout in fleet.active for each in rollout.status.blocked}
    waiting = {
        node: (rollout.name, reason)
        for rollout in reversed(fleet.active)
        for node, reason in _waiting(fleet, rollout, now).items()
    }
    for node in fleet.nodes:
        if state := in_flight(fleet, node):
            yield state
        elif node.name in blocked:
            name, reason = blocked[node.name]
            yield NodeState(name=node.name, stage=BLOCKED, rollout=name, message=reason)
        elif node.outage:
            yield NodeState(name=node.name, stage=UNAVAILABLE, message=node.outage)
        elif node.fenced or node.name in waiting:
            name, reason = waiting.get(node.name, ("", "it takes no new work"))
            since = objects.timestamp(node.fenced_since) if node.fenced_since else ""
            stage = FENCED if node.fenced else WAITING
            yield NodeState(name=node.name, stage=stage, rollout=name, since=since, message=reason)


def _urgency(state: NodeState) -> tuple[int, str, int, str]:
    """Failures first, then whatever has been longest in its stage."""
    rank = {Stage.FAILED.value: 0, BLOCKED: 2, UNAVAILABLE: 3, FENCED: 4, WAITING: 5}.get(state.stage, 1)
    return rank, state.since, len(state.name), state.name
