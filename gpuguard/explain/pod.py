"""Whether a pod will be stopped, when, and what its owner can do. All of it is read from the pod itself."""

from collections.abc import Iterator, Sequence

from gpuguard.api import durations, names
from gpuguard.basics import messages, objects
from gpuguard.basics.objects import Obj
from gpuguard.cluster import wait_notes
from gpuguard.cluster.pods import Pod
from gpuguard.cluster.wait_notes import Limit, Note
from gpuguard.explain.activity import in_order
from gpuguard.explain.reasons import Answer, Why

_WITHOUT_A_DATE = {
    Limit.NO_DEADLINE: "The policy sets no deadline, so it may run until it ends.",
    Limit.PROTECTED: "It is protected, by a mark against disruption or by the policy, so it may run until it ends.",
    Limit.NO_CONSENT: "The policy does not allow a pod like this one to be evicted, so it may run until it ends.",
    Limit.TIMEOUT: (
        "It is protected, but the policy evicts protected pods some time after their node is closed to new work. "
        "It gets its date then."
    ),
}


def command(pod: Pod) -> str:
    return f"gpuguard why pod/{pod.name} -n {pod.namespace}"


def outlook(note: Note) -> str:
    """What becomes of the pod, in the words of its Event too."""
    if note.limit != Limit.DEADLINE:
        return _WITHOUT_A_DATE[note.limit]
    until = objects.timestamp(note.until)
    if note.is_cut_short:
        return (
            f"It says that it runs until {objects.timestamp(note.ends_by)}, but may be evicted from {until} on. "
            "If it needs all that time, the work that it does not save by then is lost."
        )
    if note.ends_by:
        return f"It ends by {objects.timestamp(note.ends_by)}, in time: it would not be evicted before {until}."
    return f"If it still runs, it may be evicted from {until} on."


def answer(note: Note) -> str:
    """What came of its owner's request for time. Empty if there is none."""
    if not note.needed_until:
        return ""
    if note.needed_until == wait_notes.NOT_A_TIME:
        return f"{names.NEEDED_UNTIL} is ignored: write a time with its zone, such as 2030-01-31T18:00:00Z."
    request = f"The request for time until {objects.timestamp(note.needed_until)}"
    if not note.is_refused:
        return f"{request} is granted."
    is_granted_in_part = note.extendable_to >= note.until
    verdict = f"is granted only until {objects.timestamp(note.until)}" if is_granted_in_part else "is not granted"
    return f"{request} {verdict}, because {_cap(note)}."


def _cap(note: Note) -> str:
    """Why its owner can have no more time."""
    if note.is_expedited:
        return "an administrator has expedited the rollout"
    if note.extendable_to:
        return "the policy's drain.maxExtension allows no more"
    return "the policy allows no time past its deadline: its drain.maxExtension is 0s"


def why(pod: Pod, events: Sequence[Obj] | None, now: float) -> Why:
    is_over = pod.finished or pod.terminating
    written = pod.lifetime.waited_for
    note = None if is_over or written == wait_notes.UNREADABLE else written
    if is_over:
        summary, reasons = "it has ended" if pod.finished else "it is stopping", []
    elif note:
        summary, reasons = _summary(note, now), list(_reasons(pod, note))
    elif pod.notice:
        summary, reasons = f"it may be evicted from {objects.timestamp(pod.notice)} on", []
    elif written:
        summary, reasons = f"someone has overwritten its annotation {names.WAITED_FOR}, so nothing is known", []
    else:
        summary = "no rollout has said that it waits for this pod"
        unannounced = (
            "A rollout does not wait for a job that is marked restartable, for a replica that another can stand in "
            "for, or for a pod that the policy evicts at once. Those are stopped when their node's turn comes."
        )
        reasons = [Answer(topic="Eviction", message=unannounced)]
    own_events = [each for each in events or () if each["regarding"].get("uid", pod.uid) == pod.uid]
    return Why(
        time=objects.timestamp(now),
        kind="Pod",
        name=pod.key,
        summary=summary,
        reasons=tuple(reasons),
        wait=note.as_json() if note else None,
        events=None if events is None else tuple(in_order(own_events)),
    )


def _summary(note: Note, now: float) -> str:
    if note.limit != Limit.DEADLINE:
        return "waited for, with no date set"
    until = objects.timestamp(note.until)
    if note.until <= now:
        return f"its time ran out at {until}, and it may be evicted at any moment"
    return f"waited for until {until}, which is in {durations.describe(note.until - now)}"


def _reasons(pod: Pod, note: Note) -> Iterator[Answer]:
    yield Answer(topic="Waiting", message=f"Rollout {note.rollout} has maintenance to do on a node that this job uses.")
    yield Answer(topic="Eviction", message=outlook(note))
    annotate = f"kubectl annotate --overwrite -n {pod.namespace} {note.job or f'pod/{pod.name}'}"
    if note.limit == Limit.DEADLINE:
        if note.extendable_to > note.until:
            latest = objects.timestamp(note.extendable_to)
            ask = f"{annotate} {names.NEEDED_UNTIL}={latest}"
            offer = messages.offer(f"You can ask for time up to {latest}", ask)
        elif note.needed_until > note.until:  # The answer to the request says why.
            offer = "Only an administrator can give it more time."
        else:
            offer = f"Only an administrator can give it more time, because {_cap(note)}."
        yield Answer(topic="MoreTime", message=answer(note) + " " + offer if note.needed_until else offer)
    if note.limit in (Limit.PROTECTED, Limit.TIMEOUT):
        return  # The mark would not get past its protection.
    if note.job or (pod.lifetime.endless and pod.owner):
        consent = "If it saves its state on SIGTERM, you can have it stopped now and restarted on an upgraded node"
        mark = f"{annotate} {names.RESTARTABLE}=true"
        yield Answer(topic="Restartable", message=messages.offer(consent, mark))
    else:
        by_hand = "gpuguard cannot restart a pod of this kind. To go sooner, save its state and stop it yourself."
        yield Answer(topic="Restartable", message=by_hand)
