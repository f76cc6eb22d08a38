"""The deadline of `strategy: WhenIdle`: when it falls, who is told beforehand, and what will outlast it."""

import math
from collections.abc import Iterator

from basics import messages, objects, words
from policy import durations
from policy.cluster.nodes import NodeView
from policy.cluster.pods import Pod
from policy.rollout import windows
from policy.rollout.fleet import Fleet
from policy.rollout.record import Deadline, Rollout
from policy.rollout.spec import PolicySpec


def follow(fleet: Fleet, rollout: Rollout, now: float) -> Rollout:
    """The clock starts once the rollout is first free to begin, so waiting for approval uses none of it."""
    policy = fleet.policies.get(rollout.spec.policy)
    if policy is None or policy.problem:
        return rollout
    if not rollout.status.waiting_since and not fleet.standstill(rollout):
        rollout = rollout.with_status(waiting_since=objects.timestamp(now))
    since = objects.seconds(rollout.status.waiting_since)
    return rollout.with_status(deadline=_deadline(policy.spec, rollout.status.deadline, since, now) if since else None)


def next_change(fleet: Fleet, rollout: Rollout) -> float | None:
    deadline = rollout.status.deadline
    if deadline is None or deadline.passed:
        return None
    return (objects.seconds(deadline.at) or 0) - (0 if deadline.announced else _notice(fleet.spec_of(rollout)))


def notices(fleet: Fleet, rollout: Rollout) -> Iterator[Pod]:
    """The pods that may be evicted from the deadline on, once it is time to tell them."""
    deadline = rollout.status.deadline
    for node in fleet.pending(rollout) if deadline and deadline.announced else ():
        forced = fleet.drain_of(rollout, node).at_deadline
        doomed = (pod for pod in forced.evictable if pod in forced.gpu_users and not forced.objection(pod))
        yield from (pod for pod in doomed if _may_outlast(node, pod, rollout))


def risk(fleet: Fleet, rollout: Rollout) -> str:
    """Why some nodes will not be drained at the deadline, unless their jobs end first."""
    if rollout.status.deadline is None:
        return ""
    found = {node.name: why for node in fleet.pending(rollout) if (why := obstacle(fleet, rollout, node))}
    if not found:
        return ""
    first = min(found)
    return f"{words.counted(len(found), 'node')} cannot be drained at the deadline; on {first}, " + found[first]


def _deadline(policy: PolicySpec, known: Deadline | None, since: float, now: float) -> Deadline | None:
    if not policy.deadline:
        return None
    if known and known.setting == policy.deadline and known.announced:
        return known.but(passed=now >= (objects.seconds(known.at) or 0))
    # However late the deadline is set or noticed, jobs get their notice.
    at = windows.earliest(policy.windows, max(since + durations.seconds(policy.deadline), now + _notice(policy)))
    announced = at <= now + _notice(policy)
    return Deadline(setting=policy.deadline, at=objects.timestamp(math.ceil(at)), announced=announced)


def _notice(policy: PolicySpec) -> float:
    return min(durations.seconds(policy.drain.notice), durations.seconds(policy.deadline or "0s"))


def _may_outlast(node: NodeView, pod: Pod, rollout: Rollout) -> bool:
    end, deadline = node.end_of(pod), rollout.status.deadline
    return not (end and deadline and objects.timestamp(end) <= deadline.at)


def obstacle(fleet: Fleet, rollout: Rollout, node: NodeView) -> str | None:
    forced = fleet.drain_of(rollout, node).at_deadline
    for pod in (pod for pod in forced.leaving if not pod.terminating and _may_outlast(node, pod, rollout)):
        if pod not in forced.evictable:
            edit = f"kubectl edit gpurolloutpolicy {rollout.spec.policy}"
            return messages.run(f"pod {pod.key} is protected; let it finish, or set drain.onTimeout: Evict", edit)
        if objection := forced.objection(pod):
            return objection
    return None
