"""Why a node's driver last started. The controller's Event knows; once that has expired, the pod's times suggest."""

import re
from collections.abc import Iterator

from gpuguard.api.record import Rollout
from gpuguard.basics import messages, objects
from gpuguard.basics.words import counted
from gpuguard.cluster import diff
from gpuguard.cluster.daemons import OperandDaemonSet
from gpuguard.cluster.nodes import NodeView, OperandPod
from gpuguard.cluster.pods import Pod, logs
from gpuguard.explain import activity, phrases, reasons
from gpuguard.explain.reasons import Answer, Evidence
from gpuguard.operands.restarts import Cause
from gpuguard.rollout import drivers
from gpuguard.rollout.drivers.base import Loaded
from gpuguard.rollout.fleet import Fleet
from gpuguard.vendors.base import Role

# How long after its cause a driver may start: image pulls and the driver manager come first.
SOON_SECONDS = 600
_EVENT_SKEW_SECONDS = 30


def reasons_for(fleet: Fleet, node: NodeView, evidence: Evidence, now: float) -> Iterator[Answer]:
    running = [each for each in node.operands if each.role == Role.DRIVER and not each.pod.terminating]
    if recorded := _from_event(fleet, node, running, evidence, now):
        yield recorded
        return
    for daemon, pod in running:
        if pod.restarts:
            yield _restarted_in_place(pod, evidence, now)
        elif daemon.owns(pod):  # An orphan is older than all that this DaemonSet can tell.
            yield _replaced(fleet, node, daemon, pod, evidence, now)
    for driver in drivers.on_node(node):
        if loaded := driver.loaded_without_a_pod():
            yield _loaded(fleet, loaded, evidence, now)


def _from_event(
    fleet: Fleet, node: NodeView, running: list[OperandPod], evidence: Evidence, now: float
) -> Answer | None:
    """None if no Event tells of the latest start."""
    events = [each for each in evidence.events or () if each.get("reason") == "DriverRestarted"]
    if not events:
        return None
    last = max(events, key=lambda each: (activity.event(each).at, each.get("eventTime") or ""))
    at = objects.seconds(activity.event(last).at)
    # An Event is sent when the new pod appears, or when the container starts again in the old one.
    latest = max(((pod.started or 0) if pod.restarts else pod.created for _, pod in running), default=0)
    if not at or at <= latest - _EVENT_SKEW_SECONDS:
        return None
    story = activity.event(last).message.removesuffix(messages.offer(". See", f"gpuguard why {node.name}"))
    message = f"{phrases.ago(at, now)}, {story[:1].lower()}{story[1:]}"
    for daemon, pod in running:
        # A node that missed a revision had another diff than the DaemonSet's last, and only the Event knows it.
        has_last_change = daemon.is_met_by(pod) and f"({diff.summary(reasons.last_differences(daemon))})" in story
        if last.get("action") == Cause.CHANGE and has_last_change:
            # The Event has room for only part of the diff, so the whole one takes its place.
            answer = _with_last_change(re.sub(r" changed \(.*\)", " changed", message), fleet, daemon, evidence)
            return answer.but(writers=tuple(each for each in answer.writers if each.at <= objects.timestamp(at)))
    return _restart(message)


def _restarted_in_place(pod: Pod, evidence: Evidence, now: float) -> Answer:
    when = f", last {phrases.ago(pod.started, now)}" if pod.started else ""
    restarted = f"containers of pod {pod.name} have restarted {counted(pod.most_restarts, 'time')}{when}"
    node_came_back = (evidence.ready_since or 0) > pod.created
    if node_came_back and pod.started and _follows(pod.started, evidence.ready_since):
        return _restart(f"{restarted}, just as the node became ready again: most likely a reboot")
    return _restart(messages.run(restarted, f"{logs(pod)} --all-containers --previous"))


def _replaced(
    fleet: Fleet, node: NodeView, daemon: OperandDaemonSet, pod: Pod, evidence: Evidence, now: float
) -> Answer:
    made = f"pod {pod.name} was made {phrases.ago(pod.created, now)}"
    if rollout := _rollout_at(fleet, daemon, pod):
        return _restart(f"{made}, during rollout {rollout.name}", rollout.spec.changes)
    has_last_change = daemon.is_met_by(pod) and bool(reasons.last_change(daemon))
    first_possible = max(objects.created(node.obj), objects.created(daemon.obj))
    revised = objects.created(daemon.revisions.get(pod.revision, {}))
    if _follows(pod.created, first_possible) and not (has_last_change and first_possible <= revised <= pod.created):
        return _restart(f"none. The driver has run since it was installed: {made}")
    if has_last_change:
        lead = f"{made}, and no Event tells why any more. It has the last change to {daemon.name}, the likeliest cause"
        return _with_last_change(lead, fleet, daemon, evidence)
    back = " and the node had just become ready" if _follows(pod.created, evidence.ready_since) else ""
    return _restart(f"{made}{back}. No Event tells why any more: the pod was deleted, or the node lost a label")


def _loaded(fleet: Fleet, loaded: Loaded, evidence: Evidence, now: float) -> Answer:
    message = f"{loaded.image} is loaded, and no Event tells of a restart"
    if evidence.ready_since:
        message += f". The node last became ready {phrases.ago(evidence.ready_since, now)}"
    for rollout in reversed(fleet.rollouts):
        brought_it = rollout.status.updated and rollout.spec.to_version == loaded.version
        if brought_it and fleet.owner_of(rollout) is loaded.owner:
            return _restart(f"{message}. Rollout {rollout.name} brought that version", rollout.spec.changes)
    return _restart(message)


def _restart(message: str, changes: tuple[str, ...] = ()) -> Answer:
    return Answer(topic="Restart", message=message, changes=changes)


def _with_last_change(message: str, fleet: Fleet, daemon: OperandDaemonSet, evidence: Evidence) -> Answer:
    writers = reasons.writers(reasons.sources(fleet, daemon), evidence)
    return Answer(topic="Restart", message=message, changes=reasons.last_change(daemon), writers=writers)


def _follows(effect: float, cause: float | None) -> bool:
    return cause is not None and -_EVENT_SKEW_SECONDS <= effect - cause <= SOON_SECONDS


def _rollout_at(fleet: Fleet, daemon: OperandDaemonSet, pod: Pod) -> Rollout | None:
    """The rollout to the pod's template that was running when the pod was made."""
    made = objects.timestamp(pod.created)
    for rollout in reversed(fleet.rollouts):
        start = rollout.status.started_at or objects.dig(rollout.obj, "metadata", "creationTimestamp")
        end = rollout.status.finished_at or made
        target = rollout.spec.targets.get(daemon.key)
        if start and start <= made <= end and target and target == daemon.fingerprints.get(pod.revision):
            return rollout
    return None
