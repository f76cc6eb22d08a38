"""Deadlines: when each node's falls, who is told beforehand, and what will outlast it.

A node's deadline runs from when that node fell due. Nodes that fell due together share an entry in the rollout's
status, and a rollout that supersedes another takes those over. So neither a further driver change nor a late request
for a reboot moves anyone's time.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

from gpuguard.api import durations
from gpuguard.api.record import Deadline, Expedite, Rollout
from gpuguard.api.spec import PolicySpec
from gpuguard.basics import at_hand, messages, objects, words
from gpuguard.cluster.nodes import NodeView
from gpuguard.cluster.workloads import Group
from gpuguard.rollout.drain.treatment import NEVER, Treatment
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.lifecycle import stop_reasons
from gpuguard.rollout.state import expedites, pins, windows

# Nodes that fall due later share an entry with those that come within this part of the deadline after them, and get
# that much more time. It keeps the entries to about a hundred.
LATE_NODES_STEP = 0.01


def follow(fleet: Fleet, rollout: Rollout, now: float) -> Rollout:
    """No clock starts until the rollout is first free to begin, so waiting for approval uses none of the time."""
    policy = fleet.policies.get(rollout.spec.policy)
    if policy is None or policy.problem:
        return rollout
    stands_still = stop_reasons.find(fleet, rollout) is not None
    if not rollout.status.waiting_since:
        rollout = _taken_over(fleet, rollout)
    if not rollout.status.waiting_since and not stands_still:
        rollout = rollout.with_status(waiting_since=objects.timestamp(now))
    cut_off = min((expedites.time(each.cut_off) for each, _ in _unmet_orders(fleet, rollout)), default=NEVER)
    if not (policy.spec.deadline and rollout.status.waiting_since):
        ordered = Deadline(setting="", at=objects.timestamp(cut_off)) if cut_off < NEVER else None
        return rollout.with_status(deadline=ordered, deadlines=())
    entries: Sequence[Deadline] = rollout.status.deadlines or _first_entry(fleet, rollout)
    if not stands_still:  # While a template is being rewritten, no node looks outdated.
        entries = _with_the_nodes_due(fleet, rollout, entries, now)
    entries = _passed_as_one([_timed(policy.spec, each, now) for each in entries], policy.spec, now)
    earliest = min(entries, key=lambda each: each.at).but(nodes="") if entries else rollout.status.deadline
    if earliest and cut_off < _time(earliest.at):
        earliest = earliest.but(at=objects.timestamp(cut_off))
    return rollout.with_status(deadline=earliest, deadlines=entries)


def next_change(fleet: Fleet, rollout: Rollout, now: float) -> float | None:
    """When a deadline is announced or passes, or a pod's own notice runs out."""
    policy = fleet.policies.get(rollout.spec.policy)
    if policy is None or policy.problem:  # `follow` leaves its deadlines as they are, so they would be due for ever.
        return None
    notice = durations.seconds(fleet.spec_of(rollout).drain.notice)
    times = [_time(each.at) - (0 if each.announced else notice) for each in rollout.status.deadlines if not each.passed]
    ordered = (expedites.time(at) for each in rollout.spec.expedites for at in (each.cut_off, each.by))
    times += (at for at in ordered if now < at < NEVER)
    if any(each.passed for each in rollout.status.deadlines):
        drains = (fleet.drain_of(rollout, node) for node in fleet.pending(rollout))
        times += (each.stop_at for node_drain in drains for each in node_drain.awaited(now) if each.stop_at < NEVER)
    return min(times, default=None)


def notices(fleet: Fleet, rollout: Rollout) -> dict[str, float]:
    """By UID, the pods whose turn it is to be told, each with the time from which it may be stopped."""
    found: dict[str, float] = {}
    jobs: dict[Group, float] = {}
    for node in _announced(fleet, rollout):
        for each in fleet.drain_of(rollout, node).treatments:
            is_doomed = each.evicts and 0 < each.stop_at < NEVER and not each.objection
            if is_doomed and _may_outlast(node, each, each.stop_at):
                found |= dict.fromkeys((pod.uid for pod in each.evicts), each.stop_at)
                if ranks := each.workload.ranks:
                    jobs[ranks] = min(jobs.get(ranks, NEVER), each.stop_at)
    for ranks, at in jobs.items():  # All ranks end with the first that is evicted.
        found |= dict.fromkeys((pod.uid for pod in ranks.running), at)
    return found


def lateness(fleet: Fleet, rollout: Rollout, now: float, held_up_by: str = "") -> str:
    """Set if expedited nodes are overdue, or are set to be. `held_up_by` says why no node is being worked on."""
    for order, left in _unmet_orders(fleet, rollout):
        by, opening = expedites.time(order.by), windows.earliest(fleet.spec_of(rollout).windows, now)
        due = f"{words.counted(left, 'node')} should be done by {order.by}, and "
        if now >= by:
            return due + "that time has passed"
        if opening >= by:
            return due + f"the next maintenance window opens only at {objects.timestamp(opening)}"
        if held_up_by and now >= expedites.time(order.cut_off) and opening == now:
            return due + "the rollout stands still: " + held_up_by
    return ""


def risk(fleet: Fleet, rollout: Rollout) -> str:
    """Why some nodes will not be drained at their deadline, unless their jobs end first."""
    if not (rollout.status.deadlines or rollout.spec.expedites):
        return ""
    found = {node.name: why for node in fleet.pending(rollout) if (why := obstacle(fleet, rollout, node))}
    if not found:
        return _latecomers(fleet, rollout)
    first = min(found)
    return f"{words.counted(len(found), 'node')} cannot be drained at the deadline; on {first}, " + found[first]


@at_hand.node
def obstacle(fleet: Fleet, rollout: Rollout, node: NodeView) -> str | None:
    node_drain = fleet.drain_of(rollout, node)
    deadline, is_forced = node_drain.terms.deadline, node_drain.rules.on_timeout == "Evict"
    for each in node_drain.treatments if deadline < NEVER else ():
        if not each.evicts or not _may_outlast(node, each, deadline):
            continue
        if each.is_protected and each.stop_at > deadline and not is_forced:
            advice = "let it finish, or set drain.onTimeout: Evict"
            edit = f"kubectl edit gpurolloutpolicy {rollout.spec.policy}"
            return messages.run(f"pod {each.evicts[0].key} is protected; {advice}", edit)
        if each.objection:
            return each.objection
    return None


def _latecomers(fleet: Fleet, rollout: Rollout) -> str:
    """The nodes that an order for the whole rollout does not cover, and whose jobs are waited for beyond its time."""
    by = min((each.by for each in rollout.spec.expedites if each.is_for_all), default="")
    uncovered = (node for node in fleet.pending(rollout) if by and expedites.cut_off(rollout, node) == NEVER)
    busy = sorted(node.name for node in uncovered if fleet.drain_of(rollout, node).awaited(expedites.time(by)))
    if not busy:
        return ""
    cause = f"{words.some(busy)} fell due after the expedite, so the jobs there are waited for beyond {by}"
    return messages.offer(f"{cause}. To hurry those too", f"gpuguard rollout expedite {rollout.name} --by TIME")


def _unmet_orders(fleet: Fleet, rollout: Rollout) -> Iterator[tuple[Expedite, int]]:
    """Each expedite that covers nodes which are not done, with their number."""
    nodes = (*fleet.pending(rollout), *fleet.taken_by(rollout)) if rollout.spec.expedites else ()
    for order in rollout.spec.expedites:
        if left := sum(expedites.covers(order, node) for node in nodes):
            yield order, left


def _taken_over(fleet: Fleet, rollout: Rollout) -> Rollout:
    earlier = next((each for each in fleet.rollouts if each.name == rollout.spec.supersedes), None)
    if earlier is None:
        return rollout
    status = earlier.status
    return rollout.with_status(waiting_since=status.waiting_since, deadline=status.deadline, deadlines=status.deadlines)


def _first_entry(fleet: Fleet, rollout: Rollout) -> tuple[Deadline, ...]:
    """When a deadline is set on a rollout under way, all that is known is when the rollout began.

    A record from 0.2.0 has one deadline for all its nodes, which stays theirs.
    """
    known, since = rollout.status.deadline, rollout.status.waiting_since
    if known and known.since:  # Its entries have only run out of nodes.
        return ()
    nodes = pins.joined([*fleet.pending(rollout), *fleet.taken_by(rollout)])
    if not nodes:
        return ()
    return ((known or Deadline(setting="", at="")).but(since=since, nodes=nodes),)


def _with_the_nodes_due(fleet: Fleet, rollout: Rollout, entries: Iterable[Deadline], now: float) -> list[Deadline]:
    due = set(map(pins.token, (*fleet.pending(rollout), *fleet.taken_by(rollout))))
    # A node does not look outdated while its driver pod is being recreated.
    unclear = (node for node in fleet.governed.get(rollout.spec.policy, ()) if node.driver_trouble)
    staying = due.union(map(pins.token, unclear))
    kept = []
    for each in entries:
        members = set(each.nodes.split())
        due -= members
        if left := members & staying:
            kept.append(each if left == members else each.but(nodes=" ".join(sorted(left))))
    if not due:
        return kept
    if kept and _time(kept[-1].since) >= now and not kept[-1].announced:
        return [*kept[:-1], kept[-1].but(nodes=" ".join(sorted(due.union(kept[-1].nodes.split()))))]
    policy = fleet.spec_of(rollout)
    spans = (policy.deadline or "0s", policy.drain.notice, policy.drain.max_extension)
    step = max(map(durations.seconds, spans)) * LATE_NODES_STEP if kept else 0
    since = objects.timestamp(now + step)
    return [*kept, Deadline(setting="", at="", since=since, nodes=" ".join(sorted(due)))]


def _timed(policy: PolicySpec, known: Deadline, now: float) -> Deadline:
    """However late a deadline is set, shortened or noticed, jobs get their whole notice, and keep their time."""
    assert policy.deadline
    notice = durations.seconds(policy.drain.notice)
    runs_out = _time(known.since) + durations.seconds(policy.deadline)
    if known.announced:
        notified_at = objects.seconds(known.announced_at) or _time(known.at) - notice
        at = max(_time(known.at), runs_out, notified_at + notice)
        if at == _time(known.at):
            return known.but(setting=policy.deadline, passed=now >= at)
        at = windows.earliest(policy.windows, at)
    else:
        notified_at = max(math.ceil(now), _time(known.since))
        at = windows.earliest(policy.windows, max(runs_out, notified_at + notice))
    is_announced = at <= math.ceil(now) + notice
    return known.but(
        setting=policy.deadline,
        at=objects.timestamp(math.ceil(at)),
        announced=is_announced,
        announced_at=objects.timestamp(notified_at) if is_announced else "",
        passed=now >= math.ceil(at),
    )


def _passed_as_one(entries: list[Deadline], policy: PolicySpec, now: float) -> tuple[Deadline, ...]:
    """They take the latest of their times, so that none gets less if the deadline is extended.

    An owner's extension counts from that time, so an entry stays apart until the longest has run out.
    """
    extension = durations.seconds(policy.drain.max_extension)
    passed = [each for each in entries if each.passed and _time(each.at) + extension <= now]
    if len(passed) < 2:
        return tuple(entries)
    nodes = " ".join(sorted(token for each in passed for token in each.nodes.split()))
    latest = max(passed, key=lambda each: (each.since, each.at))
    return (latest.but(nodes=nodes), *(each for each in entries if each not in passed))


def _announced(fleet: Fleet, rollout: Rollout) -> Iterator[NodeView]:
    is_any = any(each.announced for each in rollout.status.deadlines)
    for node in fleet.pending(rollout) if is_any or rollout.spec.expedites else ():
        deadline = rollout.deadline_of(pins.token(node))
        if (deadline and deadline.announced) or expedites.cut_off(rollout, node) < NEVER:
            yield node


def _may_outlast(node: NodeView, each: Treatment, time: float) -> bool:
    return any((node.end_of(pod) or NEVER) > time for pod in each.evicts)


def _time(timestamp: str) -> float:
    return objects.seconds(timestamp) or 0
