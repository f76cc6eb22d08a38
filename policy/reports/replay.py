"""A rollout played to its end by the controller's own scheduler, supposing that every node succeeds."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from basics import messages, objects
from policy.cluster.nodes import NodeView
from policy.rollout import budget, canary, journal, progress, schedule, windows
from policy.rollout.fleet import Fleet, Standstill
from policy.rollout.policies import Policy
from policy.rollout.record import Rollout, Slot

# Each choice looks at every node, so choosing one node at a time for thousands would take minutes.
# The rollouts of one plan share these.
MAX_NODE_VISITS = 40_000


class Wave(NamedTuple):
    start: float
    nodes: list[NodeView]
    kind: str = "Nodes"
    """Or `InFlight`, `Canaries`, or `Estimated` for one that is cut to the size of the wave before."""
    after: str = ""
    """What it had to wait for: `Soak` or `Window`."""


class Outcome(NamedTuple):
    waves: list[Wave]
    blocked: dict[str, str]
    end: float


def play(fleet: Fleet, rollout: Rollout, refusals: Mapping[str, str], now: float, seconds_per_node: float) -> Outcome:
    return _Replay(fleet, rollout, schedule.Findings(refusals), now, seconds_per_node).outcome()


class _Finished(NodeView):
    """A node that is back in service, without the pods that it had."""

    @cached_property
    def in_flight(self) -> bool:
        return False

    @cached_property
    def outage(self) -> str | None:
        found = journal.peek(self)
        return "it is cordoned" if self.cordoned and not (found and found.cordoned) else None


class _Later(Fleet):
    """One policy's part of the fleet once some nodes have finished, and once whatever holds the rollout is gone."""

    def __init__(
        self, present: Fleet, policy: str, finished: Mapping[str, NodeView], *, unlimited: bool = False
    ) -> None:
        super().__init__(present.snapshot)
        self._present, self._policy, self._finished, self._unlimited = present, policy, finished, unlimited

    @cached_property
    def policies(self) -> Mapping[str, Policy]:
        lifted = {"max_unavailable": "100%", "topology": ()} if self._unlimited else {}
        concerned = (self._present.policies[name] for name in self.selected)
        return {each.name: replace(each, spec=each.spec.but(**lifted)) for each in concerned}

    @cached_property
    def selected(self) -> Mapping[str, list[NodeView]]:
        present, finished = self._present, self._finished
        names = present.derived(budget.sharing_nodes, self._policy)
        return {name: [finished.get(node.name, node) for node in present.selected[name]] for name in names}

    @cached_property
    def nodes(self) -> list[NodeView]:
        return self.selected.get(self._policy, [])

    @cached_property
    def jobs(self) -> Mapping[str, list[NodeView]]:
        here = {job for node in self.nodes for job in node.gangs if job in self._present.jobs}
        left = {job: [node for node in self._present.jobs[job] if node.name not in self._finished] for job in here}
        return {job: nodes for job, nodes in left.items() if len(nodes) > 1}

    @cached_property
    def slots(self) -> Mapping[str, tuple[Rollout, Slot]]:
        return {name: held for name, held in self._present.slots.items() if name not in self._finished}

    def standstill(self, rollout: Rollout) -> Standstill | None:
        return None

    def pending(self, rollout: Rollout) -> list[NodeView]:
        return [node for node in super().pending(rollout) if not isinstance(node, _Finished)]


class _Replay:
    def __init__(
        self, fleet: Fleet, rollout: Rollout, findings: schedule.Findings, now: float, seconds_per_node: float
    ) -> None:
        self._fleet = fleet
        self._rollout = rollout
        self._findings = findings
        self._now = now
        self._per_node = seconds_per_node
        self._finished: dict[str, NodeView] = {}
        self._waves: list[Wave] = []
        self._end = now

    def outcome(self) -> Outcome:
        failed = self._land()
        visits, after = 0, ""
        while True:
            after = self._await_window() or after
            before_soak = self._now
            later = _Later(self._fleet, self._rollout.spec.policy, self._finished)
            choice = schedule.choose(later, self._rollout, self._findings, self._now)
            visits += len(later.nodes)
            if choice.start:
                self._rollout = progress.open_slots(later, self._rollout, choice, self._now)
                self._finish(Wave(self._now, choice.start, "Canaries" if choice.canaries else "Nodes", after))
                after = ""
                if visits * len(self._fleet.active) > MAX_NODE_VISITS and not choice.canaries:
                    self._estimate(len(choice.start))
            elif len(choice.pending) > len(choice.blocked) and self._soak():
                after = "Soak" if self._now > before_soak else after
            else:
                stuck = {node.name: choice.standstill.reason for node in choice.pending if choice.standstill}
                return Outcome(self._waves, failed | stuck | choice.blocked, self._end)

    def _land(self) -> dict[str, str]:
        """Let the nodes in flight finish, other rollouts' too. Returns those that have failed."""
        failed, own, ends = {}, [], [self._now]
        for name, (rollout, slot) in self._fleet.slots.items():
            node, is_own = self._fleet.snapshot.node(name), rollout.name == self._rollout.name
            if slot.failed and not slot.inherited:
                if is_own:
                    failed[name] = messages.run("it failed: " + slot.message, "gpuguard rollout retry")
            elif node and is_own:
                own.append(node)
                started = self._now if slot.inherited else objects.seconds(slot.started_at) or 0
                ends.append(started + self._per_node)
            elif node and not self._fleet.need_for(self._rollout, node):
                self._finished[name] = _finished(node)
        if own:
            self._finish(Wave(self._now, own, "InFlight"), max(ends))
        return failed

    def _finish(self, wave: Wave, end: float | None = None) -> None:
        self._waves.append(wave)
        self._now = self._end = wave.start + self._per_node if end is None else end
        self._finished |= {node.name: _finished(node) for node in wave.nodes}
        status, done = self._rollout.status, {node.name for node in wave.nodes}
        self._rollout = self._rollout.with_status(
            in_flight=tuple(slot for slot in status.in_flight if slot.node not in done),
            canaries=tuple(
                each.but(finished_at=objects.timestamp(self._now)) if each.node in done else each
                for each in status.canaries
            ),
        )

    def _soak(self) -> bool:
        """Let the canaries' soak pass. False if there is none to wait for."""
        wanted, canaries = canary.rules(self._fleet, self._rollout), self._rollout.status.canaries
        ends = [canary.soak_ends(wanted, each) for each in canaries if wanted and not each.soaked]
        if not ends or None in ends:
            return False
        self._now = max(self._now, *filter(None, ends))
        self._rollout = self._rollout.with_status(canaries=tuple(each.but(soaked=True) for each in canaries))
        return True

    def _await_window(self) -> str:
        allowed = self._fleet.spec_of(self._rollout).windows
        if windows.is_open(allowed, self._now):
            return ""
        self._now = windows.next_opening(allowed, self._now) or self._now
        return "Window"

    def _estimate(self, size: int) -> None:
        """Take the rest in the scheduler's order, with no more questions about budgets."""
        moment = self._waves[-1].start  # Its window was open.
        unlimited = _Later(self._fleet, self._rollout.spec.policy, self._finished, unlimited=True)
        rest = schedule.choose(unlimited, self._rollout, self._findings, moment, recorded=False)
        for nodes in _batches(rest.start, size):
            after = self._await_window()
            self._finish(Wave(self._now, nodes, "Estimated", after))


def _finished(node: NodeView) -> NodeView:
    return _Finished(node.obj, (), node.resources, node.daemons)


def _batches(nodes: list[NodeView], size: int) -> Iterator[list[NodeView]]:
    return (nodes[start : start + size] for start in range(0, len(nodes), size))
