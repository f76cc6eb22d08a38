"""Waiting for a node's workloads, and which of the waiting nodes to fence so that the scheduler cannot refill them.

A fence on a node that one job fills withholds no GPU, so it stays until that job ends. A fence anywhere else withholds
each GPU that comes free before the last, and that is nearly all the cost of waiting. Such a fence is kept only while
the jobs behind it are expected to end within the rollout's *patience*, which grows with the time that it has waited.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from gpuguard.api import spec
from gpuguard.api.record import Rollout
from gpuguard.basics import at_hand, messages, objects, words
from gpuguard.cluster import helm, kueue
from gpuguard.cluster.nodes import NodeView
from gpuguard.cluster.pods import Pod
from gpuguard.rollout.drain import drain
from gpuguard.rollout.drain.drain import NodeDrain
from gpuguard.rollout.drain.treatment import NEVER, Treatment
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.state import windows

MIN_PATIENCE_SECONDS = 600  # Most young jobs are short.
# Patience, as a part of the time waited. While jobs from before the rollout still run, it cannot end anyway, and
# closing half-empty nodes buys nothing. A larger part withholds more GPUs; benchmarks/lost_work measures that.
PATIENCE = 0.02
# Once those have ended, only overlapping jobs keep nodes busy, and that goes on for ever. If no job lasts over L, this
# fences any node after 4/3 L. It is under 1 so that a job that never ends loses its fence in the end.
PATIENCE_WITH_OVERLAPS = 0.75
OLD_JOBS_DISREGARDED = 0.05  # On this part of the nodes, or on one: no team's job may keep the rest waiting.
PATIENCE_FOR_A_WINDOW = 0.1  # A fenced node that falls idle waits this long for the next maintenance window.
# Filled nodes come first, but only by this much: their long jobs must not get every fence that comes free.
SHARED_HANDICAP_SECONDS = 600
STALE_FENCE_SECONDS = 86400  # With every fence this old, status says that more of them would help.
LOOK_AGAIN_SECONDS = 30  # Jobs age, and replacements go unscheduled, without any change to the node.


@at_hand.node
def awaited(fleet: Fleet, rollout: Rollout, node: NodeView, now: float) -> list[Treatment]:
    """The workloads for which a node's turn is put off. Once the wait has run out, its visit says what follows."""
    found = fleet.drain_of(rollout, node).awaited(now)
    return found if any(now < each.gives_up_at for each in found) else []


@at_hand.node
def why(node: NodeView, treatments: Sequence[Treatment]) -> str:
    if endless := [each for each in treatments if each.never_ends]:
        return f"{drain.named(endless)} will not end by itself"
    if all(each.awaits_stand_in for each in treatments):
        return f"waiting for another ready replica to stand in for {drain.named(treatments)}"
    end = max(ends_by(node, each) for each in treatments)
    return f"waiting for {drain.named(treatments)} to finish" + (
        f", by {objects.timestamp(end)}" if end < NEVER else ""
    )


@at_hand.node
def in_vain(fleet: Fleet, rollout: Rollout, node: NodeView, treatments: Sequence[Treatment]) -> str | None:
    """Why waiting for these will never free the node."""
    policy = fleet.spec_of(rollout)
    endless = [each for each in treatments if each.never_ends and each.stop_at == NEVER]
    if not endless or policy.deadline or policy.strategy == "Evict":
        return None
    advice = "move it yourself, or set drain.evictAtOnce or a deadline"
    return messages.run(f"{why(node, endless)}; {advice}", f"kubectl edit gpurolloutpolicy {rollout.spec.policy}")


def ends_by(node: NodeView, treatment: Treatment) -> float:
    """When the workload says that it will have left the node."""
    if assignment := treatment.workload.assignment:
        return assignment.ends_by or NEVER
    ends = (pod.stop_by if pod.terminating else node.end_of(pod) or NEVER for pod in treatment.workload.pods)
    return max(ends, default=NEVER)


def fences_allowed(fleet: Fleet, rollout: Rollout) -> int:
    policy = fleet.spec_of(rollout)
    limit = policy.max_unavailable if policy.max_waiting is None else policy.max_waiting
    return spec.allowance(limit, len(fleet.selected.get(rollout.spec.policy, ())))


class Claim(NamedTuple):
    """The fences that one rollout asks for."""

    kept: set[str]
    """Those that are up, and stay."""
    new: list[set[str]]
    """Best first, in the units that start together."""
    pool: Sequence[NodeView]
    allowed: int
    """How many nodes of the pool may be fenced, by any rollout."""


def claim(
    fleet: Fleet, rollout: Rollout, units: Iterable[Sequence[NodeView]], standing: Collection[str], now: float
) -> Claim:
    """Which of these waiting units to fence. The fences in `standing` stay in any case."""
    pool, allowed = fleet.selected.get(rollout.spec.policy, ()), fences_allowed(fleet, rollout)
    worth, units = _Worth(fleet, rollout, now), list(units)

    def best_first(candidates: Iterable[Sequence[NodeView]]) -> list[set[str]]:
        ranked = ((rank, unit) for unit in candidates if (rank := worth.rank(unit)))
        return [{node.name for node in unit} for _, unit in sorted(ranked, key=lambda entry: entry[0])]

    # A fence that is up is never moved to a better node: on a full cluster there is always one, and none is caught.
    are_up = best_first(unit for unit in units if any(node.fenced for node in unit))
    kept = _with_those_that_fit(set(standing), are_up, pool, allowed)
    are_new = (unit for unit in units if not any(node.fenced for node in unit))
    return Claim(kept, best_first(are_new) if _room(kept, pool, allowed) > 0 else [], pool, allowed)


def granted(claims: Sequence[Claim]) -> set[str]:
    """The nodes to fence. Rollouts share `maxWaiting`, so each keeps what it has before any gets more."""
    fenced = {name for each in claims for name in each.kept}
    for each in claims:
        fenced = _with_those_that_fit(fenced, each.new, each.pool, each.allowed)
    return fenced


def _with_those_that_fit(fenced: set[str], units: Sequence[set[str]], pool: Sequence[NodeView], limit: int) -> set[str]:
    fenced, room = set(fenced), _room(fenced, pool, limit) if units else 0
    for unit in units:
        if len(more := unit - fenced) <= room:
            fenced |= more
            room -= len(more)
    return fenced


def _room(fenced: set[str], pool: Sequence[NodeView], limit: int) -> int:
    return limit - (sum(node.name in fenced for node in pool) if fenced else 0)


def is_window_near(fleet: Fleet, rollout: Rollout, now: float) -> bool:
    """Whether an idle node had better wait for the next window. With long jobs, few would ever end inside one."""
    opening = windows.earliest(fleet.spec_of(rollout).windows, now)
    return 0 < opening - now <= max(MIN_PATIENCE_SECONDS, _waited(rollout, now) * PATIENCE_FOR_A_WINDOW)


def lack_of_fences(fleet: Fleet, rollout: Rollout, units: Sequence[Sequence[NodeView]], now: float) -> str | None:
    """What keeps some of these waiting units from ever being caught on a full cluster, or for long."""
    if shared := [node.name for unit in units for node in unit if needs_kueues_gate_off(node)]:
        return messages.offer(*kueues_gate(fleet, words.some(shared)))
    allowed = fences_allowed(fleet, rollout)
    unfenced = [node.name for unit in units for node in unit if not node.fenced]
    ages = [now - (node.fenced_since or now) for unit in units for node in unit if node.fenced]
    if too_large := next((unit for unit in units if len(unit) > allowed), None):
        cause = f"maxWaiting of {allowed} is too low to fence {words.some([node.name for node in too_large])}"
        cause += " together" if len(too_large) > 1 else ""
    elif unfenced and len(ages) >= allowed and min(ages) > STALE_FENCE_SECONDS:
        cause = f"long jobs have had every fence for over a day, so {words.some(unfenced)} cannot be fenced"
    else:
        return None
    return messages.offer(
        f"{cause}, and on a full cluster the scheduler refills an open node at once. To raise maxWaiting, run",
        f"kubectl edit gpurolloutpolicy {rollout.spec.policy}",
    )


def needs_kueues_gate_off(node: NodeView) -> bool:
    """A fence stands open until no workload can be hurt, and Kueue refills a shared node before that."""
    return node.neighbours.kueue_fails_closed_nodes and len(node.assigned) > 1 and bool(node.exposed)


def kueues_gate(fleet: Fleet, nodes: str) -> tuple[str, str]:
    """What to say of such nodes, and the command."""
    advice = (
        f"several of Kueue's jobs share {nodes}, where a fence could make Kueue evict one, so a long queue may never "
        f"leave a gap. To allow fences there, turn off Kueue's feature gate {kueue.GATE}, and then tell gpuguard"
    )
    return advice, helm.upgrade(fleet.snapshot, "neighbours.kueueFailsClosedNodes=false")


class _Worth:
    """Whether a unit is worth fencing, and how soon that should catch it."""

    def __init__(self, fleet: Fleet, rollout: Rollout, now: float) -> None:
        self._fleet, self._rollout, self._now = fleet, rollout, now
        self._waited = _waited(rollout, now)
        self._only_overlaps_are_left: bool | None = None

    def rank(self, unit: Sequence[NodeView]) -> tuple[float, str] | None:
        """Lowest first. None if the unit is better left open."""
        if any(needs_kueues_gate_off(node) or any(each.is_preempted for each in node.assigned) for node in unit):
            return None
        drains = [self._fleet.drain_of(self._rollout, node) for node in unit]
        # A replica's stand-in may need the very GPUs that a fence would withhold.
        jobs = [(each.node, one) for each in drains for one in each.awaited(self._now) if not one.awaits_stand_in]
        jobs += [(each.node, one) for each in drains for one in each.blocking_jobs(self._now)]
        left = max((self._time_left(node, each) for node, each in jobs), default=0)
        if any(self._is_overdue(each) for each in drains):
            return left, unit[0].name
        if not jobs:
            return None
        pods = [pod for _, each in jobs for pod in each.workload.pods]
        if not any(each.never_ends for _, each in jobs) and (_is_filled_by_one_job(unit, pods) or _is_reserved(unit)):
            return left, unit[0].name
        if self._is_within_patience(left, unit) and not self._is_needed_for_a_replacement(unit):
            return left + SHARED_HANDICAP_SECONDS, unit[0].name
        return None

    def _is_overdue(self, node_drain: NodeDrain) -> bool:
        """Past a deadline each new pod would put the node off again. And drain.waitTimeout runs only behind a fence."""
        if node_drain.terms.strategy == "Evict":
            return node_drain.has_protected_pods
        return node_drain.terms.deadline <= self._now and not all(each.is_move for each in node_drain.treatments)

    def _time_left(self, node: NodeView, treatment: Treatment) -> float:
        """A job that does not say is taken to be half way through."""
        end = ends_by(node, treatment)
        if end == NEVER and not treatment.never_ends:
            since = treatment.workload.assignment.since if treatment.workload.assignment else self._now
            end = 2 * self._now - min((pod.placed for pod in treatment.workload.pods), default=since)
        return max(min(end, NEVER if treatment.objection else treatment.stop_at) - self._now, 0)

    def _is_within_patience(self, left: float, unit: Sequence[NodeView]) -> bool:
        if left <= max(MIN_PATIENCE_SECONDS, self._waited * PATIENCE):
            return True
        if left > self._waited * PATIENCE_WITH_OVERLAPS:
            return False
        if len(unit) > 1:  # A whole rack never falls idle by chance.
            return True
        node = unit[0]
        is_crowded = len(node.gpu_users) > 1 or 2 * sum(map(node.gpus_held, node.gpu_users)) >= node.gpus_offered
        if not (is_crowded or node.fenced):  # With one small job on it, nothing is refilling it.
            return False
        if self._only_overlaps_are_left is None:
            nodes, began = self._fleet.selected.get(self._rollout.spec.policy, ()), self._now - self._waited
            with_old_jobs = sum(node.derived(_oldest_job) <= began for node in nodes)
            self._only_overlaps_are_left = with_old_jobs <= max(1, len(nodes) * OLD_JOBS_DISREGARDED)
        return self._only_overlaps_are_left

    def _is_needed_for_a_replacement(self, unit: Sequence[NodeView]) -> bool:
        """The free GPUs beside the rest of a job may be the only place for its next pod."""
        short_of_a_pod = self._fleet.derived(_jobs_short_of_a_pod)
        running = (pod for node in unit for pod in node.gpu_users if not pod.is_replica)
        return bool(short_of_a_pod) and not short_of_a_pod.isdisjoint(map(_job, running))


def _waited(rollout: Rollout, now: float) -> float:
    return now - (objects.seconds(rollout.status.waiting_since) or now)


def _job(pod: Pod) -> str:
    return pod.gang or (pod.owner.uid if pod.owner else pod.uid)


def _oldest_job(node: NodeView) -> float:
    return min((pod.placed for pod in node.gpu_users if not pod.lifetime.endless), default=math.inf)


def _jobs_short_of_a_pod(fleet: Fleet) -> set[str]:
    return {_job(pod) for pod in fleet.snapshot.unscheduled if not pod.finished}


def _is_reserved(unit: Sequence[NodeView]) -> bool:
    """Whether one of Kueue's workloads has all of it, and fences would withhold nothing: they are open, or it idles."""
    if not all(node.assigned and (node.exposed or not node.gpu_users) for node in unit):
        return False
    return len({each.workload for node in unit for each in node.assigned}) == 1


def _is_filled_by_one_job(unit: Sequence[NodeView], awaited_pods: Sequence[Pod]) -> bool:
    """Replicas beside it count as filling, for they stay until the visit. So do its ranks that ended first."""
    holders = {pod.uid for node in unit for pod in node.gpu_users}
    jobs = {_job(pod) for pod in awaited_pods if pod.uid in holders}
    if len(jobs) != 1:
        return False
    for node in unit:
        ended = (pod for pod in node.pods if pod.finished and pod.gang in jobs and node.fenced)
        if sum(map(node.gpus_held, (*node.gpu_users, *ended))) < node.gpus_offered:
            return False
    return True
