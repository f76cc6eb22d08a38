"""What each pod that a rollout waits for is told. It is `treatment`'s answer, put in its owner's terms."""

import math

from gpuguard.cluster.wait_notes import Limit, Note
from gpuguard.cluster.workloads import Group
from gpuguard.rollout.drain.drain import NodeDrain
from gpuguard.rollout.drain.treatment import NEVER, Treatment
from gpuguard.rollout.fleet import Fleet


def notes(fleet: Fleet) -> dict[str, Note]:
    """By the pod's UID. A pause or a halt takes none back, as it stops no deadline."""
    found: dict[str, Note] = {}
    jobs: dict[Group, Note] = {}
    for rollout in (each for each in fleet.active if each.status.waiting_since):
        for node in fleet.pending(rollout):
            node_drain = fleet.drain_of(rollout, node)
            for each in filter(_is_waited_for, node_drain.treatments):
                note = _note(rollout.name, node_drain, each)
                if ranks := each.workload.ranks:
                    jobs[ranks] = min(note, jobs.get(ranks, note))
                for pod in each.workload.pods:
                    found[pod.uid] = min(note, found.get(pod.uid, note))
    for ranks, note in jobs.items():  # All ranks end with the first that is evicted.
        found |= dict.fromkeys((pod.uid for pod in ranks.running), note)
    return found


def _is_waited_for(each: Treatment) -> bool:
    """A replica whose stand-in is coming is left out: that changes with every node that is drained."""
    pods = each.workload.pods
    if not pods or pods[0].is_daemon or pods[0].mirror or each.awaits_stand_in:
        return False
    return bool(each.objection) or (each.stop_at > 0 and bool(each.evicts or each.is_protected))


def _note(rollout: str, node_drain: NodeDrain, each: Treatment) -> Note:
    workload, terms = each.workload, node_drain.terms
    limit, job = _limit(node_drain, each), workload.wishes.job
    if limit != Limit.DEADLINE:
        return Note(NEVER, limit, rollout, job=job)
    ends_by = max(node_drain.node.end_of(pod) or NEVER for pod in workload.pods)
    latest = terms.extendable_to
    return Note(
        until=math.ceil(each.stop_at),
        limit=limit,
        rollout=rollout,
        ends_by=math.ceil(ends_by) if ends_by < NEVER else 0,
        needed_until=workload.wishes.needed_until,
        extendable_to=math.ceil(latest) if terms.deadline < latest < NEVER else 0,
        job=job,
        is_expedited=latest == terms.cut_off < NEVER,
    )


def _limit(node_drain: NodeDrain, each: Treatment) -> Limit:
    if not each.evicts:
        return Limit.PROTECTED
    if each.stop_at < NEVER:
        return Limit.NO_CONSENT if each.objection else Limit.DEADLINE
    if not each.is_protected:
        return Limit.NO_DEADLINE
    terms = node_drain.terms
    times_out = node_drain.rules.on_timeout == "Evict" and terms.forced_from < NEVER
    return Limit.TIMEOUT if times_out and not each.objection else Limit.PROTECTED
