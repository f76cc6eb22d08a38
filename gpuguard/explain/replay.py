"""Rollouts played to their end by the controller's own pass, on a copy of the snapshot where every node succeeds."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gpuguard.api.record import Phase, Rollout, Stage
from gpuguard.basics import messages, objects
from gpuguard.cluster.nodes import NodeView
from gpuguard.explain import pace, waits
from gpuguard.explain.replayed_waits import Endings, Waiting, as_of
from gpuguard.rollout import drivers, in_memory, passes
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.in_memory import patched
from gpuguard.rollout.lifecycle import canary
from gpuguard.rollout.passes import Report
from gpuguard.rollout.scheduler import schedule, waiting, withheld
from gpuguard.rollout.scheduler.schedule import Choice, Findings
from gpuguard.rollout.state import fences, journal, windows

# Each pass looks at every node, so choosing one node at a time for thousands would take minutes.
MAX_NODE_VISITS = 20_000
# The first look at a node works out its whole view, and costs as much as this many more.
FIRST_LOOK_VISITS = 3
# Where no estimate can be made either, the nodes that wait for jobs are left as unknown after this many.
MAX_NODE_VISITS_FOR_JOBS = 100_000

_READY = {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}


class Wave(NamedTuple):
    start: float
    nodes: list[NodeView]
    kind: str = "Nodes"
    """Or `InFlight`, `Canaries`, or `Estimated` for one that is cut to the size of the wave before."""
    after: str = ""
    """What it had to wait for: `Soak`, `Window`, `Jobs`, or the `Deadline` or `Timeout` that ends a wait for jobs."""
    visitors: Mapping[str, Sequence[Rollout]] = {}
    """By node, the rollouts that share its drain, in the order in which they came."""


class Outcome(NamedTuple):
    waves: list[Wave]
    blocked: dict[str, str]
    end: float
    waiting: Mapping[str, str] = {}
    """The nodes that are in no wave until a job of unknown length ends."""


@dataclass
class Course:
    """What is supposed of one rollout, and how it has gone so far."""

    rollout: Rollout
    refusals: Mapping[str, str]
    seconds_per_node: float
    is_halted: bool = False
    """Its failed nodes then use up the node budget, but the halt is what a person has to end."""
    waves: list[Wave] = field(default_factory=list)
    blocked: dict[str, str] = field(default_factory=dict)
    end: float = 0
    waited_for: str = ""
    wake_at: float | None = None
    is_stuck: bool = False
    """Whether it could start nothing in an open window, and no node has come back since."""
    may_start: bool = False
    """Whether, in the last pass, only jobs kept more nodes from starting."""
    hindrance: str = ""
    """The first that was met."""
    waiting: Waiting = field(default_factory=Waiting)

    def outcome(self, now: float) -> Outcome:
        blocked = {name: reason for name, reason in self.blocked.items() if name not in self.waiting.nodes}
        return Outcome(self.waves, blocked, max(self.end, now), self.waiting.nodes)


def play_together(fleet: Fleet, courses: Collection[Course], now: float) -> list[Outcome]:
    in_memory.at_once(_Replay(fleet, courses, now).play())
    return [each.outcome(now) for each in courses]


def play(fleet: Fleet, rollout: Rollout, refusals: Mapping[str, str], now: float, seconds_per_node: float) -> Outcome:
    """As if it were the only one."""
    return play_together(fleet, [Course(rollout, refusals, seconds_per_node)], now)[0]


class _Records(in_memory.Records):
    async def open_and_close(self) -> None:
        """The rollouts to play are open, and no target changes."""


class _Replay:
    """The `passes.Effects` of a fleet in which every visit takes the same time, and succeeds."""

    def __init__(self, present: Fleet, courses: Collection[Course], now: float) -> None:
        self._snapshot, self._now = present.snapshot.copy(), now
        self._records = _Records(self._snapshot, lambda: self._now)
        self._began, self._endings = now, Endings(self._snapshot)
        self._visits = FIRST_LOOK_VISITS * len(present.nodes)
        self._courses = {each.rollout.name: each for each in courses}
        self._back_at: dict[str, float] = {}  # By node.
        self._visitors: dict[str, list[Rollout]] = defaultdict(list)
        self._retries_used: dict[str, set[str]] = defaultdict(set)  # By node in flight, the pods that each use one.
        for rollout in present.active:
            course = self._courses.get(rollout.name)
            self._put(course.rollout if course else rollout.with_status(phase=Phase.CANCELLED))
        for course in courses:
            self._take_over(course)

    async def play(self) -> None:
        while self._courses:
            fleet = await self._pass()
            if len({each.spec.policy for each in fleet.active}) < len(fleet.active):
                fleet = await self._pass()  # For an earlier rollout to join the visits that a later one began.
            self._visits += len(fleet.nodes)
            if self._visits > MAX_NODE_VISITS:
                self._estimate(fleet)
            times = [*self._back_at.values(), *filter(None, (each.wake_at for each in self._courses.values()))]
            playing = [each for each in fleet.active if each.name in self._courses]
            times += (time for each in playing for time in self._job_times(fleet, each) if self._now < time < math.inf)
            if not times:
                return
            self._go_on(fleet, playing, min(times))

    async def _pass(self) -> Fleet:
        fleet, _ = await passes.run(self._records, self, in_memory.Checks(self.findings), is_forecast=True)
        return fleet

    def fleet(self, unsaved: Rollout | None = None) -> Fleet:
        return Fleet(self._snapshot, unsaved, unhindered=True)

    def findings(self, rollout: Rollout) -> Findings:
        course = self._courses[rollout.name]
        return Findings(course.waiting.refusals(self.fleet(rollout), rollout, course.refusals, self._now))

    async def move_nodes(self) -> Report:
        self._endings.play_until(self._now)
        fleet, back = self.fleet(), {name for name, time in self._back_at.items() if time <= self._now}
        for name in back:
            del self._back_at[name], self._visitors[name]
            if evicted := self._retries_used.pop(name, None):
                self._snapshot.supposedly_evicted |= evicted
            if node := self._snapshot.node(name):
                self._snapshot.suppose(_visited(fleet, node))
        for rollout in fleet.active:
            course = self._courses[rollout.name]
            course.is_stuck &= not back
            if any(slot.node in back for slot in rollout.status.in_flight):  # Another's work may have taken longer.
                course.end = max(course.end, self._now)
            self._put(self._unharmed(fleet, rollout, back))
        return Report(ended=back)

    async def note_requests(self) -> None:
        """They have been noted, and no more come."""

    def note_joining(self, rollout: Rollout, choice: Choice) -> None:
        self._start_wave(rollout, choice)

    def _start_wave(self, rollout: Rollout, choice: Choice) -> None:
        if choice.start:
            wave = Wave(self._now, choice.start, "Canaries" if choice.canaries else "Nodes")
            self._start(self._courses[rollout.name], wave)

    async def follow_up(self, fleet: Fleet, rollout: Rollout, choice: Choice) -> Collection[str]:
        course = self._courses[rollout.name]
        self._start_wave(rollout, choice)
        course.waiting.follow(choice)
        is_behind_failures = course.is_halted and bool(_failed(rollout))
        course.hindrance = course.hindrance or ("" if is_behind_failures else choice.hindrance)
        course.is_stuck &= not course.waiting.waited  # A job may have ended while the window was closed.
        course.may_start = not (choice.stop_reason or choice.canaries) and _is_past_its_canaries(fleet, rollout)
        if windows.is_open(fleet.spec_of(rollout).windows, self._now):
            course.is_stuck = not choice.start and not _has_just_started(course, self._now)
            left = (node.name for node in choice.pending if not choice.start)
            stuck: dict[str, str] = {}
            if choice.stop_reason:
                stuck = dict.fromkeys(
                    left, "the rollout is halted" if is_behind_failures else choice.stop_reason.reason
                )
            course.blocked = _failed(rollout) | stuck | choice.blocked
        course.wake_at = self._awaited(course, fleet, rollout) if choice.pending else None
        return ()

    async def fence(self, fleet: Fleet, wanted: Collection[str]) -> None:
        for node in fleet.nodes:
            if patch := fences.patch(node, node.name in wanted, self._now):
                self._snapshot.suppose(replace(node, obj=patched(node.obj, patch)))

    async def tidy(self, fleet: Fleet, steered: Collection[str]) -> None:
        """The copy is thrown away."""

    def _job_times(self, fleet: Fleet, rollout: Rollout) -> Iterator[float]:
        course = self._courses[rollout.name]
        if course.waiting.nodes and self._visits <= MAX_NODE_VISITS_FOR_JOBS:
            yield from course.waiting.limits(fleet, rollout, self._now)
            if self._visits <= MAX_NODE_VISITS or not course.wake_at:
                yield from course.waiting.ends(fleet, rollout, self._now)

    def _go_on(self, fleet: Fleet, playing: Sequence[Rollout], until: float) -> None:
        rates = {each.name: sum(map(withheld.free, withheld.fenced(fleet, each))) for each in playing}
        if any(rates.values()) and self._visits <= MAX_NODE_VISITS_FOR_JOBS:
            # Such a fence is lifted as its jobs age. Look again, ever more rarely.
            until = min(until, self._now + max(waiting.MIN_PATIENCE_SECONDS, self._now - self._began))
        for name, gpus in rates.items():
            self._courses[name].waiting.gpu_seconds += gpus * (until - self._now)
        self._now = until

    def _take_over(self, course: Course) -> None:
        """The nodes that are in flight come back together."""
        failed = course.blocked = _failed(course.rollout)
        slots = [slot for slot in course.rollout.status.in_flight if slot.node not in failed]
        starts = (self._now if slot.inherited else objects.seconds(slot.started_at) or 0 for slot in slots)
        if nodes := list(filter(None, (self._snapshot.node(slot.node) for slot in slots))):
            self._start(course, Wave(self._now, nodes, "InFlight"), max(starts))

    def _start(self, course: Course, wave: Wave, began: float | None = None) -> None:
        fleet, drained = self.fleet(), []
        cause = course.waiting.cause(fleet, course.rollout, wave.nodes)
        for node in wave.nodes:
            start = began or wave.start
            end = max(start + course.seconds_per_node, self._now)
            course.end, self._back_at[node.name] = max(course.end, end), max(self._back_at.get(node.name, 0), end)
            drained.append(as_of(node, start))
            counted = (each for each in fleet.drain_of(course.rollout, drained[-1]).treatments if each.needs_peers)
            self._retries_used[node.name] |= {pod.uid for each in counted for pod in each.evicts if pod.is_of_a_job}
        visitors = _visiting(course, wave.nodes, self._visitors)
        course.waves.append(wave._replace(nodes=drained, after=course.waited_for or cause, visitors=visitors))
        course.waited_for = ""

    def _unharmed(self, fleet: Fleet, rollout: Rollout, back: Collection[str]) -> Rollout:
        """The record once these nodes have run their course, and no canary has relapsed."""
        wanted, status = canary.rules(fleet, rollout), rollout.status
        slots = (
            each.but(stage=Stage.RELEASE, given_back=False) if each.node in back else each for each in status.in_flight
        )
        ends = ((each, canary.soak_ends(wanted, each) if wanted else None) for each in status.canaries)
        canaries = (each.but(soaked=True) if end and end <= self._now else each for each, end in ends)
        return rollout.with_status(in_flight=tuple(slots), canaries=tuple(canaries))

    def _awaited(self, course: Course, fleet: Fleet, rollout: Rollout) -> float | None:
        """When its soak ends, or else its window opens, if it waits for either."""
        wanted, allowed = canary.rules(fleet, rollout), fleet.spec_of(rollout).windows
        ends = [canary.soak_ends(wanted, each) for each in rollout.status.canaries if wanted and not each.soaked]
        if ends and None not in ends and (end := max(filter(None, ends))) > self._now:
            course.waited_for = "Soak"
            return end
        if course.is_stuck or windows.is_open(allowed, self._now):
            course.waited_for = "" if course.waiting.nodes else course.waited_for
            return None
        course.waited_for = "Window"
        return windows.next_opening(allowed, self._now)

    def _estimate(self, fleet: Fleet) -> None:
        """Once a rollout is past its canaries, take the rest in the scheduler's order, with no regard to budgets."""
        due = [each for each in fleet.active if _can_be_estimated(self._courses[each.name], self._now)]
        if not due:
            return
        for policy in (each for each in fleet.policies.values() if each.selector is not None):
            lifted: objects.Obj = {"nodeSelector": policy.selector, "maxUnavailable": "100%", "topology": []}
            self._snapshot.put(policy.obj | {"spec": policy.spec.as_json() | lifted})
        unlimited = self.fleet()
        starts: dict[NodeView, float] = {}
        visitors: dict[str, list[Rollout]] = defaultdict(list)
        for rollout in sorted(due, key=lambda each: each.spec.type == "Reboot"):
            rest = schedule.choose(unlimited, rollout, self.findings(rollout), self._now, recorded=False)
            course = self._courses.pop(rollout.name)
            size = pace.lanes(fleet, rollout) if course.waiting.waited else len(course.waves[-1].nodes)
            shared = defaultdict(list)
            for node in (each for each in rest.pending if each in starts and each.name not in course.refusals):
                shared[starts[node]].append(node)
                course.blocked.pop(node.name, None)
            for start, nodes in sorted(shared.items()):
                _estimated(course, Wave(start, nodes), visitors)
            allowed = fleet.spec_of(rollout).windows
            idle = [waits.Wait(node, over_at=0, is_known=True) for node in rest.start if node not in starts]
            for start, nodes in waits.in_turn(idle, size, course.end, course.seconds_per_node, allowed):
                _estimated(course, Wave(start, nodes, after="Window" if start > course.end else ""), visitors)
                starts |= dict.fromkeys(nodes, start)
            busy = [node for node in rest.pending if node.name in course.waiting.nodes and node not in starts]
            found = course.waiting.estimate(fleet, rollout, busy, self._now)
            for start, nodes in waits.in_turn(found, size, course.end, course.seconds_per_node, allowed):
                _estimated(course, Wave(start, nodes, after="Jobs"), visitors)
                starts |= dict.fromkeys(nodes, start)
        for rollout in due:
            self._put(rollout.with_status(phase=Phase.COMPLETE))
        for policy in fleet.policies.values():
            self._snapshot.put(policy.obj)

    def _put(self, rollout: Rollout) -> None:
        self._snapshot.put(rollout.obj | {"status": rollout.status.as_json()})


def _estimated(course: Course, wave: Wave, visitors: dict[str, list[Rollout]]) -> None:
    nodes = [as_of(node, wave.start) for node in wave.nodes]
    course.waves.append(wave._replace(nodes=nodes, kind="Estimated", visitors=_visiting(course, nodes, visitors)))
    course.end = wave.start + course.seconds_per_node


def _visiting(course: Course, nodes: list[NodeView], visitors: dict[str, list[Rollout]]) -> dict[str, list[Rollout]]:
    """The lists are shared, and so show those that join later too."""
    for node in nodes:
        visitors[node.name].append(course.rollout)
    return {node.name: visitors[node.name] for node in nodes}


def _visited(fleet: Fleet, node: NodeView) -> NodeView:
    """The node back in service. It has no pods, and of its drivers only those that its visit left outdated."""
    visitors = fleet.visitors.get(node.name, ())
    done = {id(fleet.owner_of(each)) for each, _ in visitors}
    left = [need for need in fleet.needs(node) if id(need.owner) not in done]
    daemons = {objects.uid(need.daemon.obj): need.daemon for need in left if need.daemon}
    pods = tuple(pod for daemon, pod in node.operands if daemon in daemons.values())
    settled = (label for driver in drivers.on_node(node) for label in driver.labels_settled(left))
    obj = patched(node.obj, {"metadata": {"labels": dict.fromkeys(settled)}})
    if found := journal.peek(node):
        obj = patched(obj, journal.Edit.begin(node, found).final_patch())
    if any(slot.reboot or fleet.reboots(rollout, node) for rollout, slot in visitors):
        obj = patched(obj, {"status": {"nodeInfo": {"bootID": f"after {node.boot_id}"}}})
    # In mid-visit it offers no GPU, and would otherwise count against the node budget for good.
    offering = {*node.published, *filter(None, (vendor.dra_driver for vendor in node.vendors))}
    return replace(node, obj=patched(obj, _READY), pods=pods, daemons=daemons, assigned=(), published=offering)


def _failed(rollout: Rollout) -> dict[str, str]:
    slots = (slot for slot in rollout.status.in_flight if slot.failed and not slot.inherited)
    retry = f"gpuguard rollout retry {rollout.name}"
    return {slot.node: messages.run("it failed: " + slot.message, retry) for slot in slots}


def _is_past_its_canaries(fleet: Fleet, rollout: Rollout) -> bool:
    return not canary.rules(fleet, rollout) or any(each.soaked for each in rollout.status.canaries)


def _can_be_estimated(course: Course, now: float) -> bool:
    return _has_just_started(course, now) or (course.may_start and bool(course.waiting.nodes))


def _has_just_started(course: Course, now: float) -> bool:
    return any((wave.start, wave.kind) == (now, "Nodes") for wave in course.waves[-1:])
