"""Which nodes start next: within budgets and windows, canaries first, and losing the least work."""

import sys
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from gpuguard.api import durations
from gpuguard.api.record import Phase, Rollout
from gpuguard.api.spec import Gates
from gpuguard.basics import at_hand, messages, words
from gpuguard.cluster.nodes import NodeView
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.lifecycle import canary, stop_reasons
from gpuguard.rollout.lifecycle.stop_reasons import StopReason
from gpuguard.rollout.scheduler import domains, obstacles, precedence, rebootable, waiting, wasted
from gpuguard.rollout.scheduler.budget import Budget
from gpuguard.rollout.state import capacity, cordoned, windows


@dataclass(frozen=True)
class Findings:
    """What only asking can tell."""

    refusals: Mapping[str, str] = field(default_factory=dict)
    """By node, why its dry run failed."""
    gate: str | None = None
    """Why a gate is closed."""
    gate_answered: bool = True


@dataclass
class Choice:
    pending: list[NodeView]
    blocked: dict[str, str]
    start: list[NodeView] = field(default_factory=list)
    canaries: bool = False
    """Whether the nodes that start are canaries."""
    stop_reason: StopReason | None = None
    """Why no more start."""
    waiting: dict[str, str] = field(default_factory=dict)
    """By node, the jobs for which its turn is put off."""
    blocked_until_jobs_end: set[str] = field(default_factory=set)
    """The blocked nodes that will come free by themselves, unless the scheduler refills them."""
    room_is_coming: bool = False
    """Whether nodes are ready to start, and only wait for others to come back."""
    hindrance: str = ""
    """What may keep the waiting nodes from ever starting."""
    halt: str = ""
    """Why jobs are no longer evicted."""


def choose(fleet: Fleet, rollout: Rollout, findings: Findings, now: float, *, recorded: bool = True) -> Choice:
    """A choice that will not be `recorded` needs no room in the record."""
    pending = fleet.pending(rollout)
    choice = Choice(pending, {})
    for node in pending:
        awaited = waiting.awaited(fleet, rollout, node, now)
        outlasts_its_jobs = obstacles.on_the_node(fleet, rollout, node)
        obstacle = (
            outlasts_its_jobs
            or obstacles.among_its_pods(fleet, rollout, node)
            or waiting.in_vain(fleet, rollout, node, awaited)
        )
        if reason := obstacle or findings.refusals.get(node.name):
            choice.blocked[node.name] = reason
        elif awaited:
            choice.waiting[node.name] = waiting.why(node, awaited)
        else:
            _weigh_evictions(fleet, rollout, node, choice, now)
        has_blocking_jobs = node.name in choice.blocked and fleet.drain_of(rollout, node).blocking_jobs(now)
        if has_blocking_jobs and not (outlasts_its_jobs or node.name in findings.refusals):
            choice.blocked_until_jobs_end.add(node.name)
    if stop_reason := stop_reasons.find(fleet, rollout):
        choice.stop_reason = stop_reason
        return choice
    picker = _Picker(fleet, rollout, choice, now, capacity.room(rollout) if recorded else sys.maxsize)
    choice.stop_reason = _closed(fleet, rollout, findings, now)
    if choice.stop_reason is None:
        picker.pick()
    picker.note_hindrance()
    return choice


@at_hand.node
def _weigh_evictions(fleet: Fleet, rollout: Rollout, node: NodeView, choice: Choice, now: float) -> None:
    """Keep a node back whose evictions are forbidden, or would not buy its upgrade."""
    node_drain, allowed = fleet.drain_of(rollout, node), fleet.spec_of(rollout).windows
    if not node_drain.treatments:
        return
    if blockers := node_drain.blockers(now):
        choice.blocked[node.name] = blockers[0]
    elif halt := wasted.halt(rollout, node_drain, now):
        choice.blocked[node.name] = choice.halt = halt
    elif node_drain.reboot and allowed and node.name not in fleet.slots:  # No node reboots outside a window.
        grace, slow = node_drain.longest_grace, "its pods may take longer to stop than"
        if grace > windows.longest(allowed, now):
            edit = f"kubectl edit gpurolloutpolicy {rollout.spec.policy}"
            choice.blocked[node.name] = messages.run(f"{slow} any maintenance window lasts", edit)
        elif 0 < windows.closing(allowed, now) - now < grace:
            choice.waiting[node.name] = f"{slow} this maintenance window has left"


def to_fence(fleet: Fleet, rollout: Rollout, choice: Choice, others: Collection[str], now: float) -> waiting.Claim:
    """A closed window or gate lifts no fence: it limits when a node is worked on, not how long it is waited for."""
    stop_reason = choice.stop_reason
    open_to = fenceable(fleet, rollout, choice.pending)
    wanted = canary.rules(fleet, rollout)
    can_go_next = set(canary.eligible(wanted, list(open_to)) if wanted and not rollout.status.canaries else open_to)
    keys = domains.together_keys(fleet.spec_of(rollout))
    # A fenced node that has fallen idle goes back to work, unless its turn is near. The scheduler would refill it.
    is_turn_near = choice.room_is_coming or bool(stop_reason and (stop_reason.is_brief or stop_reason.is_settling))
    is_turn_near = is_turn_near or (
        waiting.is_window_near(fleet, rollout, now) and not stop_reasons.find(fleet, rollout)
    )
    held = [node for node in fleet.taken_by(rollout) if node.fenced]
    starting, units = set(choice.start), []
    for unit in domains.units([node for node in open_to if _may_be_fenced(rollout, choice, node)], keys):
        is_idle = not any(node.name in choice.blocked or node.name in choice.waiting for node in unit)
        if unit[0] in starting:
            continue
        if is_idle and is_turn_near:
            held += (node for node in unit if node.fenced)
        elif any(node.fenced or node in can_go_next for node in unit):
            units.append(unit)
    return waiting.claim(fleet, rollout, units, {*others, *(node.name for node in held)}, now)


def fenceable(fleet: Fleet, rollout: Rollout, nodes: Sequence[NodeView]) -> Sequence[NodeView]:
    """Which of its pending `nodes` may have a fence. Only a pause, a halt or a fault lifts those that are up."""
    stop_reason = stop_reasons.find(fleet, rollout)
    if stop_reason is None:
        return nodes
    if stop_reason.phase == Phase.WAITING:  # While a template is being rewritten, no node looks outdated.
        nodes = [node for node in fleet.governed.get(rollout.spec.policy, ()) if not (node.skipped or node.in_flight)]
    elif stop_reason.phase != Phase.AWAITING_APPROVAL:
        return []
    return [node for node in nodes if node.fenced]


def _may_be_fenced(rollout: Rollout, choice: Choice, node: NodeView) -> bool:
    """A fence would not free any other blocked node. It keeps the one that it has, for most blockers pass."""
    if node.name not in choice.blocked or node.name in choice.blocked_until_jobs_end:
        return True
    is_someone_elses = not node.ready or node.taken or cordoned.obstacle(node)
    return node.fenced and not is_someone_elses and not rollout.why_passed_over(node.name)


def gates_of(fleet: Fleet, rollout: Rollout) -> Gates | None:
    """An undo has none: the alerts behind a gate may be the very ones that it is to end."""
    return None if rollout.spec.undoes else fleet.spec_of(rollout).gates


@at_hand.node
def work_at_stake(fleet: Fleet, rollout: Rollout, node: NodeView, now: float) -> float:
    """The GPU-seconds that draining the node would throw away. A job's ranks share the loss of all of them."""
    stake = 0.0
    for pod, gpus in fleet.drain_of(rollout, node).gpus_held:
        # The start is by the node's clock, so it counts only if it is possible.
        began = pod.started if pod.started and pod.created <= pod.started <= now else pod.created
        stake += max(gpus, 1) * max(now - began, 1)
    return stake


def _closed(fleet: Fleet, rollout: Rollout, findings: Findings, now: float) -> StopReason | None:
    if closed := windows.why_closed(fleet.spec_of(rollout).windows, rollout.spec.policy, now):
        return StopReason(Phase.WAITING, closed)
    if checking := rebootable.awaited(fleet, rollout):
        return StopReason(Phase.WAITING, checking, is_brief=True)
    if findings.gate and gates_of(fleet, rollout):
        return StopReason(Phase.WAITING, findings.gate, is_brief=not findings.gate_answered)
    return None


class _Picker:
    """Looks at each unit, and at each job, a fixed number of times: room only shrinks while it picks."""

    def __init__(self, fleet: Fleet, rollout: Rollout, choice: Choice, now: float, bytes_free: int) -> None:
        self._fleet, self._rollout, self._choice, self._now = fleet, rollout, choice, now
        self._budget = Budget(fleet, rollout.spec.policy)
        self._bytes_free = bytes_free
        self._any_working = any(not slot.failed for _, slot in fleet.slots.values())
        self._stakes: dict[str, float] = {}  # By job.
        self._too_large_until: dict[str, int] = {}  # By job: until this many nodes have started.
        self._excess: dict[frozenset[NodeView], int] = {}  # By the first node of each unit.
        self._deferral: StopReason | None = None
        self._waiting_jobs: set[frozenset[str]] = set()
        self._startable: dict[NodeView, list[NodeView]] = {}  # Each with its unit.
        self._busy: list[list[NodeView]] = []  # The units that wait for jobs.
        self._peers_taken: Counter[str] = Counter()
        put_off = precedence.put_off(fleet, rollout, choice.pending)
        for unit in domains.units(choice.pending, domains.together_keys(fleet.spec_of(rollout))):
            if stuck := next((node.name for node in unit if node.name in choice.blocked), None):
                reason = f"it goes together with {stuck}: " + choice.blocked[stuck]
                if all(node.name in choice.blocked_until_jobs_end for node in unit if node.name in choice.blocked):
                    choice.blocked_until_jobs_end.update(node.name for node in unit)
                choice.blocked |= {node.name: reason for node in unit if node.name not in choice.blocked}
            elif len(unit) > 1 and not self._budget.fits(unit):
                choice.blocked |= dict.fromkeys((node.name for node in unit), self._budget.refusal(unit) or "")
                for node in unit:
                    choice.waiting.pop(node.name, None)
            elif busy := next((node.name for node in unit if node.name in choice.waiting), None):
                reason = f"it goes together with {busy}: {choice.waiting[busy]}"
                choice.waiting |= {node.name: reason for node in unit if node.name not in choice.waiting}
                self._busy.append(unit)
            elif later := next((node.name for node in unit if node.name in put_off), None):
                self._deferral = StopReason(Phase.WAITING, put_off[later])
            else:
                self._startable |= dict.fromkeys(unit, unit)

    def pick(self) -> None:
        if self._startable and not self._pick_canaries():
            for unit in self._cheapest_first(list(self._startable)):
                self._try_with_its_jobs(unit)
        self._choice.stop_reason = self._choice.stop_reason or self._deferral

    def note_hindrance(self) -> None:
        """Say so before the jobs have ended if their nodes could not start then, or will never be caught."""
        choice = self._choice
        is_room_coming = self._any_working or bool(choice.start)
        choice.room_is_coming &= is_room_coming
        if self._busy and not is_room_coming and not any(map(self._budget.has_room, self._busy)):
            choice.hindrance = self._budget.refusal(self._busy[0]) or ""
            choice.stop_reason = StopReason(Phase.BLOCKED, choice.hindrance)
        else:
            choice.hindrance = waiting.lack_of_fences(self._fleet, self._rollout, self._busy, self._now) or ""
            choice.hindrance = choice.hindrance or self._job_wider_than_the_budget()

    def _job_wider_than_the_budget(self) -> str:
        """It is moved all the same, but its nodes cannot be upgraded in one go."""
        due = {*self._startable, *self._choice.start}
        for job, nodes in self._fleet.jobs.items():
            first = next((node for node in nodes if node in due), None)
            treatments = self._fleet.drain_of(self._rollout, first).treatments if first else ()
            if any(each.pause and each.workload.name == job for each in treatments) and not self._budget.fits(nodes):
                return messages.offer(
                    f"the restartable job {job} runs on {len(nodes)} nodes, more than maxUnavailable lets go at once. "
                    "It stays paused for longer, and may have to move twice. To allow more, run",
                    f"kubectl edit gpurolloutpolicy {self._rollout.spec.policy}",
                )
        return ""

    def _pick_canaries(self) -> bool:
        """Start canaries, or wait for them. False once the rest may follow."""
        wanted, so_far = canary.rules(self._fleet, self._rollout), self._rollout.status.canaries
        if wanted is None:
            return False
        groups = [each.group for each in so_far]
        while candidates := canary.candidates(
            wanted, groups, canary.next_in_line(wanted, self._rollout, list(self._startable))
        ):
            self._choice.canaries, before = True, len(groups)
            covering = canary.group(candidates[0]) not in groups
            for unit in self._cheapest_first(candidates):
                if canary.is_wanted(wanted, groups, unit, covering=covering) and self._try(unit):
                    groups += map(canary.group, unit)
            if len(groups) == before:
                return True
        if self._choice.start:
            return True
        if soaking := canary.why_soaking(self._fleet, self._rollout, self._now):
            self._choice.stop_reason = StopReason(Phase.WAITING, messages.run(soaking, "gpuguard status"))
        elif not so_far and not canary.eligible(wanted, self._choice.pending):
            edit = f"kubectl edit gpurolloutpolicy {self._rollout.spec.policy}"
            self._choice.stop_reason = StopReason(
                Phase.BLOCKED, messages.run("canary.nodeSelector selects no node", edit)
            )
        return bool(soaking or not so_far)

    def _try_with_its_jobs(self, unit: list[NodeView]) -> None:
        """Add the other nodes of multi-node jobs, which then die once instead of once for each node."""
        jobs = frozenset(job for node in unit for job in node.gangs if job in self._fleet.jobs)
        if all(node.name in self._fleet.slots for node in unit):  # Its jobs are lost to another rollout's drain.
            jobs = frozenset()
        if jobs in self._waiting_jobs or not self._has_room(unit):
            return
        whole = unit if any(map(self._is_too_large, jobs)) else self._with_ranks(unit, jobs)
        if len(whole) == len(unit) or not self._budget.fits(whole):
            self._try(unit)
        elif not self._choice.start and not self._any_working:  # No room is going to come, so do not wait for it.
            self._try(whole if self._has_room(whole) else unit)
        elif not self._try(whole):
            self._waiting_jobs.add(jobs)

    def _is_too_large(self, job: str) -> bool:
        """Whether what is left of it would be over the budget even with no other node out."""
        started = len(self._choice.start)
        if started >= self._too_large_until.get(job, 0):
            units = frozenset(self._startable[rank][0] for rank in self._fleet.jobs[job] if rank in self._startable)
            if units not in self._excess:  # Many jobs can lie in the same few large domains.
                self._excess[units] = self._budget.excess(self._with_ranks([], [job]))
            self._too_large_until[job] = started + self._excess[units]
        return started < self._too_large_until[job]

    def _with_ranks(self, unit: list[NodeView], jobs: Iterable[str]) -> list[NodeView]:
        nodes = dict.fromkeys(unit)
        for job in sorted(jobs):
            for rank in self._fleet.jobs[job]:
                if rank not in nodes:
                    nodes |= dict.fromkeys(self._startable.get(rank, ()))
        return list(nodes)

    def _try(self, nodes: list[NodeView]) -> bool:
        if not self._has_room(nodes) or not self._take_from_their_peers(nodes):
            return False
        self._budget.take(nodes)
        self._bytes_free -= capacity.needed(nodes)
        self._choice.start += nodes
        for node in nodes:
            del self._startable[node]
        return True

    def _take_from_their_peers(self, nodes: list[NodeView]) -> bool:
        """Nodes that start together must not each count on the other's replica, or on a Job's one last retry."""
        survey, shares, spare = self._fleet.workloads, Counter[str](), {}
        for node in nodes:
            reliant = (
                each for each in self._fleet.drain_of(self._rollout, node).stoppable(self._now) if each.needs_peers
            )
            for peers, pod in {each.evicts[0].peers: each.evicts[0] for each in reliant}.items():
                shares[peers] += survey.share(node, pod)
                spare[peers] = (survey.spare(node, pod), pod)
        for peers, (left, pod) in spare.items():
            if self._peers_taken[peers] + shares[peers] > left:
                lack = "no ready replica would be left" if pod.is_replica else "its Job would run out of retries"
                self._choice.waiting |= {node.name: f"if {pod.key} went now, {lack}" for node in nodes}
                return False
        self._peers_taken += shares
        return True

    def _has_room(self, nodes: list[NodeView]) -> bool:
        """The first refusal becomes the reason why no more start."""
        if self._budget.has_room(nodes) and capacity.needed(nodes) <= self._bytes_free:
            return True
        self._choice.room_is_coming = True
        if self._choice.stop_reason is None:
            full = (
                f"its record has no room for {words.counted(len(nodes), 'more node')} at once. "
                "Run: " + messages.command(f"kubectl edit gpurolloutpolicy {self._rollout.spec.policy}")
            )
            self._choice.stop_reason = StopReason(Phase.BLOCKED, self._budget.refusal(nodes) or full)
        return False

    def _cheapest_first(self, nodes: Sequence[NodeView]) -> Iterator[list[NodeView]]:
        """Their units, each once, and only if it has not started by the time that its turn comes."""
        seen: set[NodeView] = set()
        for node in sorted((node for node in nodes if self._has_room([node])), key=self._cost):
            if node in self._startable and node not in seen:
                seen.update(self._startable[node])
                yield self._startable[node]

    @at_hand.node
    def _cost(self, node: NodeView) -> tuple[bool, float, bool, bool, bool, bool, float, str]:
        """Visits under way come first, then expedited nodes, then idle ones, which give evicted pods a place to go.

        A node whose pods are slow to stop holds its place in the budget for long, so it goes last.
        """
        jobs = [job for job in node.gangs if job in self._fleet.jobs]
        ranks = sum(len(self._fleet.jobs[job]) for job in jobs)
        stake = sum(map(self._stake_of_job, jobs)) / ranks if jobs else self._stake(node)
        node_drain = self._fleet.drain_of(self._rollout, node)
        return (
            node.name not in self._fleet.slots,
            node_drain.terms.cut_off,
            node_drain.longest_grace > durations.seconds(node_drain.rules.timeout),
            node_drain.has_protected_pods,
            bool(node_drain.gpu_users),
            not node.fenced,
            stake,
            node.name,
        )

    def _stake_of_job(self, job: str) -> float:
        if job not in self._stakes:
            self._stakes[job] = sum(map(self._stake, self._fleet.jobs[job]))
        return self._stakes[job]

    def _stake(self, node: NodeView) -> float:
        return work_at_stake(self._fleet, self._rollout, node, self._now)
