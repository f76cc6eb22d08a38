"""What Events and the Lease tell of the controller's work. They are not in the snapshot, so commands fetch them."""

from collections.abc import Iterable, Sequence

from gpuguard.api import durations
from gpuguard.api.model import Model
from gpuguard.basics import messages, objects, words
from gpuguard.basics.objects import Obj
from gpuguard.cluster import flapping as flapping_policy
from gpuguard.cluster.snapshot import Snapshot
from gpuguard.explain import phrases
from gpuguard.rollout.drivers.pod import daemons_of
from gpuguard.rollout.fleet import Fleet

CLOCK_SKEW_SECONDS = 30  # The Lease has the controller's time, and we have the user's.
MAX_NOTE = 1024  # The older Events API has no limit.


class Event(Model):
    at: str
    """When it last happened."""
    reason: str
    message: str
    warning: bool
    count: int


def event(obj: Obj) -> Event:
    """From an events.k8s.io Event, which the kubelet and older controllers fill in differently."""
    times = (objects.dig(obj, "series", "lastObservedTime"), obj.get("deprecatedLastTimestamp"), obj.get("eventTime"))
    return Event(
        at=objects.timestamp(objects.seconds(next(filter(None, times), obj["metadata"]["creationTimestamp"])) or 0),
        reason=words.clipped(obj.get("reason", ""), words.MAX_NAME),
        message=words.clipped(obj.get("note", ""), MAX_NOTE),
        warning=obj.get("type") == "Warning",
        count=objects.dig(obj, "series", "count") or obj.get("deprecatedCount") or 1,
    )


def in_order(events: Iterable[Obj]) -> list[Event]:
    """Oldest first. Only eventTime tells apart the stages of one second."""
    return [event(obj) for obj in sorted(events, key=lambda obj: (event(obj).at, obj.get("eventTime") or ""))]


def event_namespaces(snapshot: Snapshot) -> list[str]:
    """Where the controller's Events about DaemonSets and vendor resources are."""
    return sorted({namespace for namespace, _, _ in _homes(snapshot)})


def credible(events: Sequence[Obj], snapshot: Snapshot) -> list[Obj]:
    """A team can write an Event about anything, but only in its own namespace, and ours are beside their subject."""
    homes = _homes(snapshot)
    claims = ((objects.namespace(obj), objects.identity(_subject(obj)), objects.uid(_subject(obj))) for obj in events)
    return [obj for obj, claim in zip(events, claims, strict=True) if claim in homes]


def _homes(snapshot: Snapshot) -> set[tuple[str, str, str]]:
    """Of each thing that can flap: the namespace of its Events, its identity and its UID."""
    owners = [owner for _, owner in snapshot.owners()]
    subjects = [*owners, *(daemon.obj for daemon in snapshot.daemons.values())]
    return {(objects.namespace(obj) or "default", objects.identity(obj), objects.uid(obj)) for obj in subjects}


def flapping(events: Iterable[Obj], lease: Obj | None, fleet: Fleet, now: float) -> dict[str, str]:
    """The flaps in the controller's `Snapshot.unsettled`, from the Event that it repeats at each change."""
    window_began = now - durations.seconds(fleet.snapshot.settings.flapping.window)
    # A new leader starts afresh, and sends its own Event about any flap that it takes up.
    leader_began = objects.seconds(objects.dig(lease, "spec", "acquireTime")) or 0
    since, settled = objects.timestamp(max(window_began, leader_began)), _last_settled(fleet)
    flaps = {}
    for obj in sorted(events, key=lambda obj: event(obj).at):
        key = objects.identity(_subject(obj))
        if event(obj).at >= max(since, settled.get(key, "")):
            flaps[key] = _reason(obj)
    return flaps


def _subject(event: Obj) -> Obj:
    """As much of the object that an Event is about as the Event tells."""
    reference: Obj = event.get("regarding", {})
    return {"kind": "DaemonSet", **reference, "metadata": reference}


def _last_settled(fleet: Fleet) -> dict[str, str]:
    """By key, when a rollout last opened, which takes a settled resource. An undo ends a flap early that way."""
    times: dict[str, str] = {}
    for rollout in fleet.rollouts:
        if owner := fleet.owner_of(rollout):
            keys = [objects.identity(owner), *(daemon.key for daemon in daemons_of(owner, fleet.snapshot))]
            times |= dict.fromkeys(keys, objects.dig(rollout.obj, "metadata", "creationTimestamp", default=""))
    return times


def _reason(flap: Obj) -> str:
    """The controller's own words, less the command that it added for those who read the Event."""
    advice = f". See who writes it: {flapping_policy.writers_command(_subject(flap))}"
    return messages.typed(messages.Kind.FLAPPING, event(flap).message.removesuffix(advice))


def controller_trouble(lease: Obj | None, snapshot: Snapshot, now: float) -> str | None:
    """Why no controller seems to be at work."""
    spec = objects.dig(lease, "spec", default={})
    silence = now - (objects.seconds(spec.get("renewTime")) or 0)
    if not spec.get("holderIdentity"):
        cause = "no controller holds the Lease"
    elif silence > spec.get("leaseDurationSeconds", 0) + CLOCK_SKEW_SECONDS:
        cause = f"the controller last renewed its Lease {durations.describe(silence)} ago"
    else:
        return None
    pods = phrases.pods_of("controller", snapshot.namespace)
    return messages.run(
        f"{cause}, so nothing moves and rollouts' records are out of date", f"kubectl describe pods {pods}"
    )
