"""What it takes for a rollout to finish by a given time, and what that costs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from gpuguard.api import durations
from gpuguard.api.record import Expedite, Rollout
from gpuguard.basics import messages, objects, words
from gpuguard.cluster.nodes import NodeView
from gpuguard.explain import pace
from gpuguard.rollout.drain.treatment import NEVER
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.lifecycle import canary, deadlines, stop_reasons
from gpuguard.rollout.scheduler import domains, obstacles, waiting
from gpuguard.rollout.scheduler.budget import Budget
from gpuguard.rollout.state import expedites, windows

MARGIN = 1.25  # On the time that the nodes take, which is a mean or a guess.
EARLY_NOTICE_SECONDS = 900  # Time for a checkpoint.


class Loss(NamedTuple):
    job: str
    gpus: int
    gpu_seconds: float
    """As if it ran until it is evicted, and never checkpointed."""
    notice_cut: float
    """How much of `drain.notice` it does not get."""
    is_brought_forward: bool
    """False if it would be evicted just as soon without this order."""
    needed_until: float
    """The time that its owner has asked for, if the eviction comes before that."""


class Preview(NamedTuple):
    expedites: tuple[Expedite, ...]
    """To add to the rollout."""
    cut_off: float
    in_the_way: list[str]
    """Each reason why it cannot finish in time, as things stand."""
    losses: list[Loss]
    early_nodes: int
    """Those on which every awaited job states an end beyond the finish."""
    saving: float
    """The GPU-seconds that those jobs would run in vain until the cut-off."""


def preview(
    fleet: Fleet, rollout: Rollout, chosen: Sequence[NodeView] | None, by: float, now: float, *, early: bool = False
) -> Preview:
    """`chosen` is None for all the nodes that the rollout has left."""
    nodes = fleet.pending(rollout) if chosen is None else chosen
    work = _work(fleet, rollout, nodes)
    allowed = fleet.spec_of(rollout).windows
    start = windows.latest_start(allowed, now, by, work)
    is_late = start is None
    if start is None:  # It takes what windows there are, and is still in time if someone opens one.
        start = max(min(by - work, windows.earliest(allowed, now)), now)
    cut_off = math.ceil(start)
    order = Expedite(
        by=objects.timestamp(by),
        cut_off=objects.timestamp(cut_off),
        requested_at=objects.timestamp(now),
        is_for_all=chosen is None,
    )
    # A node in flight may be returned to service, and would then be waited for again.
    order = expedites.covering(order, rollout, [*nodes, *fleet.taken_by(rollout)] if chosen is None else nodes)
    soon = math.ceil(now + EARLY_NOTICE_SECONDS)
    in_vain = _running_in_vain(fleet, _with(rollout, (order,)), nodes, by, soon)
    orders: tuple[Expedite, ...] = (order,)
    if early and in_vain:
        orders += (expedites.covering(order.but(cut_off=objects.timestamp(soon), is_for_all=False), rollout, in_vain),)
    after = _with(rollout, orders)
    return Preview(
        expedites=orders,
        cut_off=cut_off,
        in_the_way=[*_lack_of_time(rollout, by - now, work, is_late), *_obstacles(fleet, after, nodes, now)],
        losses=_losses(fleet, rollout, after, nodes, now),
        early_nodes=len(in_vain),
        saving=sum(in_vain.values()),
    )


def _lack_of_time(rollout: Rollout, seconds_left: float, work: int, is_late: bool) -> Iterator[str]:
    edit = f"kubectl edit gpurolloutpolicy {rollout.spec.policy}"
    needs = f"within its node budget it needs about {durations.describe(work)}"
    if work > seconds_left:
        yield messages.offer(f"the time is too soon: {needs}. To raise maxUnavailable", edit)
    elif is_late:
        closed = f"{needs}, and its maintenance windows are not open for so long before then. To change them"
        yield messages.offer(closed, edit)


def _obstacles(fleet: Fleet, rollout: Rollout, nodes: Sequence[NodeView], now: float) -> Iterator[str]:
    """What an expedite does not change, and what does not end by itself."""
    if (stopped := stop_reasons.find(fleet, rollout)) and not stopped.is_settling:
        yield stopped.reason
    yield from _left_out(fleet, rollout, nodes)
    blocked = {}
    for node in nodes:
        why = obstacles.on_the_node(fleet, rollout, node) or deadlines.obstacle(fleet, rollout, node)
        if why and not messages.is_under_way(why, now):
            blocked[node.name] = why
    if blocked:
        first = min(blocked)
        yield f"{words.counted(len(blocked), 'node')} cannot be drained even then; on {first}, " + blocked[first]
    budget, free = Budget(fleet, rollout.spec.policy), [node for node in nodes if node.name not in blocked]
    is_room_coming = any(not slot.failed for _, slot in fleet.slots.values())
    if free and not is_room_coming and not any(budget.has_room([node]) for node in free):
        yield budget.refusal(free[:1]) or ""


def _left_out(fleet: Fleet, rollout: Rollout, nodes: Sequence[NodeView]) -> Iterator[str]:
    """The nodes that no order covers, and that the chosen `nodes` cannot go without."""
    pending, chosen = fleet.pending(rollout), set(nodes)
    hurried = [node for node in pending if expedites.cut_off(rollout, node) < NEVER]
    rules = canary.rules(fleet, rollout)
    if rules and hurried and not rollout.status.canaries and not canary.eligible(rules, hurried):
        yield "none of these nodes can be a canary, and one has to go first. Include a node of canary.nodeSelector"
    for unit in domains.units(pending, domains.together_keys(fleet.spec_of(rollout))):
        own = [node.name for node in unit if node in chosen]
        others = [node.name for node in unit if expedites.cut_off(rollout, node) == NEVER]
        if own and others:
            yield f"{own[0]} goes together with {words.some(others)}, which --selector leaves out"
            return


def _with(rollout: Rollout, orders: tuple[Expedite, ...]) -> Rollout:
    return replace(rollout, spec=rollout.spec.but(expedites=(*rollout.spec.expedites, *orders)))


def _work(fleet: Fleet, rollout: Rollout, nodes: Sequence[NodeView]) -> int:
    """The seconds from the cut-off to the finish, if no job has ended before."""
    grace = max((pod.grace for node in nodes for pod in node.gpu_users), default=0)
    # Tenants choose their grace period, and must not be able to bring everyone's cut-off forward at will.
    per_node = pace.seconds_per_node(fleet, rollout)
    waves = math.ceil(len(nodes) / pace.lanes(fleet, rollout))
    rules, canaries = canary.rules(fleet, rollout), rollout.status.canaries
    has_soaked = bool(canaries) and all(each.soaked for each in canaries)
    soak = durations.seconds(rules.soak) + per_node if rules and not has_soaked else 0
    return math.ceil(waves * (per_node + min(grace, per_node)) * MARGIN + soak)


def _losses(fleet: Fleet, before: Rollout, rollout: Rollout, nodes: Sequence[NodeView], now: float) -> list[Loss]:
    """Dearest first. A job with ranks is lost whole, also on nodes that were not chosen."""
    notice = durations.seconds(fleet.spec_of(rollout).drain.notice)
    otherwise: dict[str, float] = {}
    for each in (each for node in nodes for each in fleet.drain_of(before, node).treatments):
        otherwise[each.workload.name] = min(each.stop_at, otherwise.get(each.workload.name, NEVER))
    found: dict[str, Loss] = {}
    for node in sorted(nodes, key=lambda node: fleet.terms(rollout, node).deadline):
        for each in fleet.drain_of(rollout, node).treatments:
            at = max(each.stop_at, now)
            is_killed = each.evicts and not each.is_move and not each.objection and at < waiting.ends_by(node, each)
            if not is_killed or each.workload.name in found:
                continue
            pods = each.workload.ranks.running if each.workload.ranks else each.evicts
            held = [(node.gpus_held(pod), at - (pod.started or now)) for pod in pods]
            told_at = min((pod.notice - notice for pod in pods if pod.notice), default=now)
            # An earlier order told its pods with less than the whole notice.
            earlier = (order for order in before.spec.expedites if expedites.covers(order, node))
            told_at = max(told_at, min((expedites.time(order.requested_at) for order in earlier), default=0))
            needed_until = each.workload.wishes.needed_until
            found[each.workload.name] = Loss(
                job=each.workload.name,
                gpus=sum(gpus for gpus, _ in held),
                gpu_seconds=sum(gpus * seconds for gpus, seconds in held),
                notice_cut=max(min(told_at, now) + notice - at, 0),
                is_brought_forward=each.stop_at < otherwise.get(each.workload.name, NEVER),
                needed_until=needed_until if needed_until > at else 0,
            )
    return sorted(found.values(), key=lambda loss: (-loss.gpu_seconds, loss.job))


def _running_in_vain(
    fleet: Fleet, rollout: Rollout, nodes: Sequence[NodeView], by: float, soon: float
) -> dict[NodeView, float]:
    """The nodes that could go at `soon` and cost no job its end, each with the GPU-seconds that this saves."""
    found = {}
    for node in nodes:
        jobs = fleet.drain_of(rollout, node).awaited(soon)
        if jobs and all(
            each.evicts and not (each.is_protected or each.objection) and by < waiting.ends_by(node, each) < NEVER
            for each in jobs
        ):
            found[node] = sum(node.gpus_held(pod) * (each.stop_at - soon) for each in jobs for pod in each.evicts)
    return found
