"""The one decision about a workload that is in the way: when it may be stopped, how, and what forbids it.

The scheduler, the drain, the notices, `plan` and the bill all read this answer, and none has rules of its own.

|                           | A replica that others stand in for | A job, or any other GPU pod | Marked restartable |
|---------------------------|------------------------------------|-----------------------------|--------------------|
| Auto                      | Moved                              | Waited for                  | Moved              |
| WhenIdle                  | Waited for                         | Waited for                  | Moved              |
| Evict, or past a deadline | Moved                              | Evicted                     | Moved              |

The answer holds times, and does not depend on the present one. So it stays good until the workload changes.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from gpuguard.api import durations
from gpuguard.api.spec import Drain, Selector, Strategy
from gpuguard.basics import messages
from gpuguard.cluster import eviction_order, selectors
from gpuguard.cluster.eviction_order import Turn
from gpuguard.cluster.kueue import Assignment
from gpuguard.cluster.pods import Pod, describe
from gpuguard.cluster.workloads import Restart, StandIn, Workload
from gpuguard.vendors import VENDORS

NEVER = math.inf

_EDIT_POLICY = messages.offer(" in the policy", "kubectl edit gpurolloutpolicy")


class Terms(NamedTuple):
    """What the policy and the rollout have settled for one node."""

    strategy: Strategy
    rules: Drain
    deadline: float = NEVER
    fenced_since: float = NEVER
    last_told: float = 0
    """No pod's notice began later than this."""
    is_taken: bool = False
    """Whether the node has a slot."""
    is_being_emptied: bool = False
    """Whether its visit has begun to stop pods. Opening the node again would then spare no queued workload."""
    cut_off: float = NEVER
    """Set by an expedite. Neither a notice nor an owner's wish lasts beyond it."""

    @property
    def extendable_to(self) -> float:
        """How long a workload's owner may have the deadline put off."""
        return min(self.deadline + durations.seconds(self.rules.max_extension), self.cut_off)

    @property
    def forced_from(self) -> float:
        """When jobs are no longer waited for."""
        return 0 if self.strategy == "Evict" else self.deadline


class Treatment(NamedTuple):
    workload: Workload
    evicts: tuple[Pod, ...]
    """Its pods on this node that are then evicted. With none, it only has to end, or to have had its time."""
    stop_at: float
    """Until then it is waited for."""
    is_move: bool = False
    """Whether stopping it loses no work."""
    objection: str | None = None
    """Why it may not be stopped even then."""
    gives_up_at: float = NEVER
    """When `drain.onTimeout` has the node passed over or failed, in place of waiting on."""
    is_protected: bool = False
    """Whether a mark or `drain.waitFor` asks for a wait. Its timeout runs from when the node is fenced."""
    needs_peers: bool = False
    """Whether it may go only while its peers stay: as its stand-ins, or so as not to use up its Job's retries."""
    pause: Restart | None = None
    """Set if all of it is paused by its own switch, and no pod is evicted."""

    @property
    def names(self) -> list[str]:
        return [pod.key for pod in self.workload.pods] or [self.workload.name]

    @property
    def never_ends(self) -> bool:
        return self.workload.is_endless and bool(self.evicts) and not self.awaits_stand_in

    @property
    def awaits_stand_in(self) -> bool:
        return self.needs_peers and self.workload.stand_in == StandIn.COMING


def decide(
    workload: Workload, leaving: Sequence[Pod], gpu_users: Collection[str], isolation: Sequence[str], terms: Terms
) -> Treatment:
    """`leaving` are those of its pods that must be gone from the node, and `gpu_users` the UIDs of all that use a GPU.

    `isolation` has the keys of the taints that will keep new pods off.
    """
    if workload.assignment:  # There is nothing to evict. Closing the node would have Kueue end all of it, unasked.
        return Treatment(workload, (), NEVER)
    rules = terms.rules
    running = tuple(pod for pod in leaving if not pod.terminating)
    if leaving and not running:
        # The node is taken once what is left of their grace period fits in a drain.
        last = max(pod.stop_by for pod in leaving) - durations.seconds(rules.timeout)
        return Treatment(workload, (), 0 if terms.is_taken else last, is_move=True)

    uses_gpu = any(pod.uid in gpu_users for pod in running)
    has_nothing_to_lose = all(_has_nothing_to_lose(pod, workload, uses_gpu, rules) for pod in running)
    is_chosen_to_go = all(is_selected(rules.evict_at_once, pod) for pod in running)
    has_stand_in = workload.stand_in == StandIn.READY
    goes_anyway = has_nothing_to_lose or is_chosen_to_go
    # The mark is its owner's consent to all that a restart loses. It does not get past any other objection.
    is_restartable = workload.restart is not None and not any(
        _cannot_leave(pod, pod.uid in gpu_users, isolation) for pod in running
    )
    is_restarted = is_restartable and workload.stand_in == StandIn.NONE and bool(running)
    moves_replicas = terms.strategy == "Auto" or is_restartable
    goes_at_once = goes_anyway or is_restarted or (has_stand_in and moves_replicas)
    forced_at = _after_its_notice(workload, terms)
    stop_at = 0 if goes_at_once else forced_at

    # A mark, or drain.waitFor, adds a wait under any strategy. drain.waitTimeout bounds that, but not before jobs go.
    gives_up_at, protected_until = NEVER, _protected_until(workload, running, rules)
    if is_protected := protected_until > stop_at:
        times_out_at = max(forced_at, terms.fenced_since + durations.seconds(rules.wait_timeout))
        if rules.on_timeout == "Evict":
            stop_at = min(protected_until, times_out_at)
        else:
            stop_at, gives_up_at = protected_until, times_out_at

    objections = (_objection(pod, workload, pod.uid in gpu_users, isolation, rules) for pod in running)
    is_moved_for_its_stand_in = workload.stand_in != StandIn.NONE and moves_replicas and not goes_anyway
    uses_a_retry = not workload.ranks and not rules.evict_ownerless and any(pod.is_of_a_job for pod in running)
    return Treatment(
        workload,
        evicts=tuple(pod for pod in running if not (pod.is_daemon and serves_others(pod))),  # Its DaemonSet removes it.
        stop_at=stop_at,
        is_move=has_nothing_to_lose or is_restarted or has_stand_in or (is_chosen_to_go and workload.is_endless),
        objection=None if is_restartable else next(filter(None, objections), None),
        gives_up_at=gives_up_at,
        is_protected=is_protected,
        needs_peers=is_moved_for_its_stand_in or (uses_a_retry and not is_restarted),
        pause=workload.restart if is_restarted and workload.restart and workload.restart.switches else None,
    )


def holds_the_node(assignment: Assignment, on_node: Sequence[Pod], leaving: Collection[str], terms: Terms) -> bool:
    """Whether a workload that Kueue has given the node is waited for, whatever becomes of its pods there.

    It is not if those pods answer for it: by being in the way, as the UIDs in `leaving` are, or by being sure to
    outlast the visit.
    """
    own = [pod for pod in on_node if pod.queued_as == assignment.workload]
    if terms.is_being_emptied or (own and assignment.is_one_pod):
        return False
    live = [pod for pod in own if not pod.terminating]
    is_in_the_way = any(pod.uid in leaving for pod in live)
    will_outlast_it = len(live) >= assignment.places and all(pod.lifetime.endless for pod in live)
    return not (is_in_the_way or will_outlast_it)


def is_asked_to_finish(pod: Pod, rules: Drain) -> bool:
    """Whether it is waited for even if it need not leave."""
    return is_selected(rules.wait_for, pod) and not (pod.is_daemon or pod.terminating or serves_others(pod))


def turn(pod: Pod, rules: Drain) -> Turn | None:
    """Set for a pod that leaves only once it is really asked."""
    return eviction_order.turn(pod.labels) or (
        Turn.WITH_THE_REST if is_selected(rules.leaves_when_asked, pod) else None
    )


def serves_others(pod: Pod) -> bool:
    return eviction_order.turn(pod.labels) == Turn.LAST


def way_back(pod: Pod, isolation: Sequence[str]) -> str | None:
    """What gets a pod like this one onto the node in spite of the isolation."""
    if pod.names_its_node:
        return "it sets nodeName"
    return f"it tolerates {' and '.join(isolation)}" if isolation and set(isolation) <= set(pod.tolerated) else None


def is_selected(selector: Selector | None, pod: Pod) -> bool:
    return selector is not None and selectors.matches(selector.as_json(), pod.labels)


def _has_nothing_to_lose(pod: Pod, workload: Workload, uses_gpu: bool, rules: Drain) -> bool:
    """A DaemonSet's or a static pod is among them: waiting is in vain, so its objection is raised at once."""
    if pod.is_daemon or pod.mirror or pod.lifetime.between_jobs or serves_others(pod):
        return True
    if uses_gpu or (workload.ranks and workload.ranks.uses_gpus):
        return False
    is_moved_by_its_owner = turn(pod, rules) in (Turn.FIRST, Turn.WITH_THE_REST)
    return workload.is_endless or is_moved_by_its_owner


def _after_its_notice(workload: Workload, terms: Terms) -> float:
    """When it is no longer waited for: at the node's deadline, and once each of its pods has had the whole notice."""
    if terms.forced_from in (0, NEVER):
        return terms.forced_from
    notice = durations.seconds(terms.rules.notice)
    times = [terms.deadline, workload.ranks.last_placed + notice if workload.ranks else 0]
    times.append(min(workload.wishes.needed_until, terms.extendable_to))  # Its owner may have asked for more.
    for pod in workload.pods:
        # A pod that was told late has a time of its own. Its team can edit the annotation, so that has a cap.
        after_notice = min(pod.notice or NEVER, terms.last_told + notice)
        times += [pod.placed + notice, after_notice]
    return math.ceil(min(max(times), terms.cut_off))


def _protected_until(workload: Workload, leaving: Sequence[Pod], rules: Drain) -> float:
    """A mark counts only for a workload that would be evicted."""
    if any(is_asked_to_finish(pod, rules) for pod in workload.pods):
        return NEVER
    return 0 if all(map(serves_others, leaving)) else workload.protected_until


def _cannot_be_evicted(pod: Pod) -> str:
    """Ignoring one that holds the driver open, as NVSentinel's metadata collector does, would only fail the unload."""
    kind, cure = "static pod" if pod.mirror else "DaemonSet pod", "stop it"
    switch = next(filter(None, (VENDORS[vendor].client_switch for vendor in pod.gpu_vendors)), None)
    if switch and not pod.mirror:
        cure = (
            f"add {switch}=true to its DaemonSet's nodeSelector, and to the GPU nodes that lack that label, "
            "so that it is stopped with the operands"
        )
    return (
        f"{kind} {pod.key} uses a GPU and cannot be evicted; {cure}. "
        f"Only if it holds no device open, set drain.ignore" + _EDIT_POLICY
    )


def _cannot_leave(pod: Pod, uses_gpu: bool, isolation: Sequence[str]) -> bool:
    """Whether no consent would get it off the node."""
    return pod.unreadable or pod.is_daemon or pod.mirror or (uses_gpu and way_back(pod, isolation) is not None)


def _why_it_may_not_run_again(pod: Pod, workload: Workload, rules: Drain) -> str:
    """A workflow's step, a pipeline's task or a Spark driver fails with its pod, but for retries that we cannot see.

    So a pod that runs once comes back only on someone's word: its Job's, its own mark's, or that of a controller which
    moves it when asked. A job that spans nodes has its own consent, which covers its end.
    """
    is_vouched_for = pod.is_of_a_job or pod.restartable or turn(pod, rules) is not None
    if not (pod.runs_once and pod.owner) or is_vouched_for or workload.spans_nodes:
        return ""
    return f"it runs only once, and its {pod.owner.kind} is not known to run it again"


def _objection(pod: Pod, workload: Workload, uses_gpu: bool, isolation: Sequence[str], rules: Drain) -> str | None:
    if pod.unreadable:
        return f"gpuguard cannot read pod {pod.key}, which may use a GPU; let it finish, or delete it"
    if serves_others(pod) and not pod.mirror:
        return None
    if pod.is_daemon or pod.mirror:
        return _cannot_be_evicted(pod)
    loss = workload.loss or _why_it_may_not_run_again(pod, workload, rules)
    if loss and not rules.evict_ownerless:
        return (
            f"nothing would recreate pod {pod.key}, as {loss}; "
            f"let it finish, delete it, or set drain.evictOwnerless" + _EDIT_POLICY
        )
    if pod.owner and uses_gpu and (way := way_back(pod, isolation)):
        return messages.run(
            f"pod {pod.key} would come straight back, as {way}; let it finish, or change that in its template",
            describe(pod),
        )
    keeps_data_elsewhere = eviction_order.turn(pod.labels) and not uses_gpu
    if pod.disk_scratch and not (rules.delete_empty_dir_data or keeps_data_elsewhere):
        return f"pod {pod.key} would lose its emptyDir; delete it, or set drain.deleteEmptyDirData" + _EDIT_POLICY
    if workload.spans_nodes and not rules.evict_multi_node_jobs:
        return (
            f"evicting pod {pod.key} would kill the multi-node job {workload.name}; "
            f"let it finish, or set drain.evictMultiNodeJobs" + _EDIT_POLICY
        )
    return None
