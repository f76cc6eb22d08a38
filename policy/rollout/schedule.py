"""Which nodes start next: within budgets and windows, canaries first, and losing the least work."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from policy.nodes import NodeView
from policy.rollout import canary, obstacles, windows
from policy.rollout.budget import Budget
from policy.rollout.fleet import Fleet, Hold
from policy.rollout.record import Phase, Rollout, Stage
from policy.rollout.spec import Gates
from vendors import objects


@dataclass(frozen=True)
class Findings:
    """What only asking can tell."""

    refusals: Mapping[str, str] = field(default_factory=dict)
    """By node, why its dry run failed."""
    gate: str | None = None
    """Why a gate is closed."""


@dataclass
class Choice:
    pending: list[NodeView]
    blocked: dict[str, str]
    start: list[NodeView] = field(default_factory=list)
    canaries: bool = False
    """Whether the nodes that start are canaries."""
    hold: Hold | None = None
    """Why no more start."""


def choose(fleet: Fleet, rollout: Rollout, findings: Findings, now: float) -> Choice:
    pending = fleet.pending(rollout)
    reasons = {node.name: obstacles.first(fleet, rollout, node) or findings.refusals.get(node.name) for node in pending}
    choice = Choice(pending, {name: reason for name, reason in reasons.items() if reason})
    choice.hold = fleet.hold(rollout) or _closed(fleet, rollout, findings, now)
    if choice.hold is None:
        _Picker(fleet, rollout, choice, now).pick()
    return choice


def gates_of(fleet: Fleet, rollout: Rollout) -> Gates | None:
    """An undo has none: the alerts behind a gate may be the very ones that it is to end."""
    return None if rollout.spec.undoes else fleet.spec_of(rollout).gates


def work_at_stake(fleet: Fleet, rollout: Rollout, node: NodeView, now: float) -> float:
    """The GPU-seconds that draining the node would throw away. A job's ranks share the loss of all of them."""
    stake = 0.0
    for pod in fleet.departure(rollout, node).gpu_users:
        stake += max(node.gpus_held(pod), 1) * max(now - (pod.started or pod.created), 1)
    return stake


def _closed(fleet: Fleet, rollout: Rollout, findings: Findings, now: float) -> Hold | None:
    policy = fleet.spec_of(rollout)
    if not windows.is_open(policy.windows, now):
        opening = objects.timestamp(windows.next_opening(policy.windows, now) or now)
        edit = f"kubectl edit gpurolloutpolicy {rollout.spec.policy}"
        return Hold(Phase.WAITING, f"the next maintenance window opens at {opening}. To change that: {edit}")
    return Hold(Phase.WAITING, findings.gate) if findings.gate and gates_of(fleet, rollout) else None


class _Picker:
    def __init__(self, fleet: Fleet, rollout: Rollout, choice: Choice, now: float) -> None:
        self._fleet, self._rollout, self._choice, self._now = fleet, rollout, choice, now
        self._budget = Budget(fleet)
        self._costs: dict[str, tuple[bool, bool, float]] = {}
        self._domains: dict[tuple[str, str], list[NodeView]] = defaultdict(list)
        self._keys = [topology.key for topology in fleet.spec_of(rollout).topology if topology.together]
        for node in choice.pending:
            for domain in self._domains_of(node):
                self._domains[domain].append(node)
        for members in self._domains.values():
            if stuck := next((node.name for node in members if node.name in choice.blocked), None):
                reason = f"it goes together with {stuck}: {choice.blocked[stuck]}"
                choice.blocked = {node.name: reason for node in members} | choice.blocked
        self._startable = {node.name: node for node in choice.pending if node.name not in choice.blocked}

    def pick(self) -> None:
        if self._startable and not self._pick_canaries():
            for node in self._cheapest_first(list(self._startable.values())):
                if node.name in self._startable:
                    self._try(self._with_its_jobs(self._domain(node)))

    def _pick_canaries(self) -> bool:
        """Start canaries, or wait for them. False once the rest may follow."""
        wanted, so_far = canary.rules(self._fleet, self._rollout), self._rollout.status.canaries
        if wanted is None:
            return False
        groups = [each.group for each in so_far]
        while candidates := canary.candidates(wanted, groups, list(self._startable.values())):
            self._choice.canaries = True
            if not any(self._try(self._domain(node)) for node in self._cheapest_first(candidates)):
                return True
            groups = [*(each.group for each in so_far), *map(canary.group, self._choice.start)]
        soaking = [each for each in so_far if not each.soaked]
        if soaking and not self._choice.start:
            end = max(canary.soak_ends(wanted, each) or self._now for each in soaking)
            names = ", ".join(each.node for each in soaking[:3])
            until = f" until {objects.timestamp(end)}" if all(each.finished_at for each in soaking) else ""
            self._choice.hold = Hold(Phase.WAITING, f"canary {names} must stay healthy{until}. Run: gpuguard status")
        return bool(soaking or self._choice.start)

    def _try(self, nodes: list[NodeView]) -> bool:
        if refusal := self._budget.refusal(nodes):
            self._choice.hold = self._choice.hold or Hold(Phase.BLOCKED, refusal)
            return False
        self._budget.take(nodes)
        self._choice.start += nodes
        for node in nodes:
            del self._startable[node.name]
        return True

    def _domain(self, node: NodeView) -> list[NodeView]:
        """The node, and those that must go with it."""
        unit = [node]
        for member in unit:  # It grows as we go: with several keys, domains can chain.
            others = (other for domain in self._domains_of(member) for other in self._domains[domain])
            unit += dict.fromkeys(other for other in others if other.name in self._startable and other not in unit)
        return unit

    def _with_its_jobs(self, unit: list[NodeView]) -> list[NodeView]:
        """Add the other nodes of multi-node jobs, which then die once instead of once for each node."""
        ranks = (rank for node in unit for job in node.gangs for rank in self._fleet.jobs.get(job, ()))
        others = (other for rank in ranks if rank.name in self._startable for other in self._domain(rank))
        whole = list({node.name: node for node in (*unit, *others)}.values())
        if len(whole) == len(unit) or not self._budget.fits(whole):
            return unit
        # Wait for room only while some is going to come.
        slots = (slot for _, slot in self._fleet.slots.values())
        room_is_coming = self._choice.start or any(slot.stage != Stage.FAILED for slot in slots)
        return whole if room_is_coming or not self._budget.refusal(whole) else unit

    def _cheapest_first(self, nodes: Sequence[NodeView]) -> list[NodeView]:
        refusals = {node.name: self._budget.refusal([node]) for node in nodes}
        if refusal := next(filter(None, refusals.values()), None):
            self._choice.hold = self._choice.hold or Hold(Phase.BLOCKED, refusal)
        return sorted((node for node in nodes if not refusals[node.name]), key=lambda n: (self._cost(n), n.name))

    def _cost(self, node: NodeView) -> tuple[bool, bool, float]:
        """Idle nodes come first. They also give evicted pods an upgraded place to go."""
        if node.name not in self._costs:
            peers = [rank for job in node.gangs for rank in self._fleet.jobs.get(job, ())] or [node]
            stake = sum(work_at_stake(self._fleet, self._rollout, peer, self._now) for peer in peers) / len(peers)
            departure = self._fleet.departure(self._rollout, node)
            self._costs[node.name] = (bool(departure.awaited), bool(departure.gpu_users), stake)
        return self._costs[node.name]

    def _domains_of(self, node: NodeView) -> Iterator[tuple[str, str]]:
        return ((key, node.labels[key]) for key in self._keys if key in node.labels)
