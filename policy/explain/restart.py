"""Why a node's driver last started. The controller's Event knows; once that has expired, the pod's times suggest."""

from collections.abc import Iterator

from policy.daemons import Daemon
from policy.explain import history, reasons, words
from policy.explain.reasons import Evidence, Reason
from policy.nodes import NodeView
from policy.pods import Pod
from policy.rollout.fleet import Fleet
from policy.rollout.record import Rollout
from vendors import objects
from vendors.base import Role

# How long after its cause a driver may start: image pulls and the driver manager come first.
SOON_SECONDS = 600
_EVENT_SKEW_SECONDS = 30


def reasons_for(fleet: Fleet, node: NodeView, evidence: Evidence, now: float) -> Iterator[Reason]:
    told = [event for event in history.in_order(evidence.events or ()) if event.reason == "DriverRestarted"]
    drivers = [each for each in node.operands if each.role == Role.DRIVER and not each.pod.terminating]
    at = objects.seconds(told[-1].at) if told else None
    # An Event is sent when the new pod appears, or when the container starts again in the old one.
    latest = max(((pod.started or 0) if pod.restarts else pod.created for _, pod in drivers), default=0)
    if at and at > latest - _EVENT_SKEW_SECONDS:
        story = told[-1].message.removesuffix(f". See: gpuguard why {node.name}")
        reason = Reason(topic="Restart", message=f"{words.ago(at, now)}, {story[:1].lower()}{story[1:]}")
        changed = (daemon for daemon, pod in drivers if f"{daemon.name} changed (" in story and daemon.is_met_by(pod))
        if daemon := next(changed, None):  # The Event has room for only part of the diff.
            summary = story[story.index(" changed (") + 8 :].rpartition(")")[0] + ")"
            reason = _with_last_change(reason.but(message=reason.message.replace(summary, "")), fleet, daemon, evidence)
        yield reason
        return
    for daemon, pod in drivers:
        yield _inferred(fleet, node, daemon, pod, evidence, now)
    for module in node.modules.values():
        if module.is_loaded:
            same = (r for r in reversed(fleet.rollouts) if fleet.owner_of(r) is module.owner and r.status.updated)
            rollout = next((each for each in same if each.spec.to_version == module.requested), None)
            message = f"{module.loaded_image} is loaded, and no Event tells of a restart"
            message += (
                f". The node last became ready {words.ago(evidence.ready_since, now)}" if evidence.ready_since else ""
            )
            message += f". Rollout {rollout.name} brought that version" if rollout else ""
            yield Reason(topic="Restart", message=message, changes=rollout.spec.changes if rollout else ())


def _inferred(fleet: Fleet, node: NodeView, daemon: Daemon, pod: Pod, evidence: Evidence, now: float) -> Reason:
    def follows(cause: float | None, effect: float) -> bool:
        return cause is not None and -_EVENT_SKEW_SECONDS <= effect - cause <= SOON_SECONDS

    def reason(message: str) -> Reason:
        return Reason(topic="Restart", message=message)

    if pod.restarts:
        when = f", last {words.ago(pod.started, now)}" if pod.started else ""
        counted = f"containers of pod {pod.name} have restarted {pod.restarts} time{'s' * (pod.restarts > 1)}{when}"
        if pod.started and follows(evidence.ready_since, pod.started) and (evidence.ready_since or 0) > pod.created:
            return reason(f"{counted}, just as the node became ready again: most likely a reboot")
        return reason(f"{counted}. Run: kubectl logs -n {pod.namespace} {pod.name} --all-containers --previous")
    made = f"pod {pod.name} was made {words.ago(pod.created, now)}"
    if rollout := _rollout_at(fleet, daemon, pod):
        return reason(f"{made}, during rollout {rollout.name}").but(changes=rollout.spec.changes)
    revised = _created(daemon.revisions.get(pod.revision, {}))
    changed = daemon.is_met_by(pod) and reasons.last_change(daemon)
    born = max(_created(node.obj), _created(daemon.obj))
    if follows(born, pod.created) and not (changed and born <= revised <= pod.created):
        return reason(f"none since the driver's first {made}")
    if changed:
        lead = f"{made}, and no Event tells why any more. It has the last change to {daemon.name}, the likeliest cause"
        return _with_last_change(reason(lead), fleet, daemon, evidence)
    back = " and the node had just become ready" if follows(evidence.ready_since, pod.created) else ""
    return reason(f"{made}{back}. No Event tells why any more: the pod was deleted, or the node lost a label")


def _with_last_change(reason: Reason, fleet: Fleet, daemon: Daemon, evidence: Evidence) -> Reason:
    return reason.but(
        changes=reasons.last_change(daemon), writers=reasons.writers(reasons.sources(fleet, daemon), evidence)
    )


def _rollout_at(fleet: Fleet, daemon: Daemon, pod: Pod) -> Rollout | None:
    made = objects.timestamp(pod.created)
    for rollout in reversed(fleet.rollouts):
        start, end = (
            rollout.status.started_at or objects.dig(rollout.obj, "metadata", "creationTimestamp"),
            rollout.status.finished_at or made,
        )
        target = rollout.spec.targets.get(daemon.key)
        if start and start <= made <= end and target and target == daemon.fingerprints.get(pod.revision):
            return rollout
    return None


def _created(obj: objects.Obj) -> float:
    return objects.seconds(objects.dig(obj, "metadata", "creationTimestamp")) or 0
