"""The view of `gpuguard why`."""

import textwrap

from gpuguard.api import durations
from gpuguard.basics import objects
from gpuguard.basics.words import some
from gpuguard.cli.views.page import Page
from gpuguard.explain import phrases
from gpuguard.explain.activity import Event
from gpuguard.explain.reasons import Answer, Why
from gpuguard.rollout.state.journal import Journal

MAX_CHANGES = 12
MAX_EVENTS = 6
MAX_EVENT_LENGTH = 110

_ROUTINE = ("SuccessfulCreate", "SuccessfulDelete", "RegisteredNode")
_TITLES = {
    "InFlight": "In flight",
    "Budget": "Disruption budget",
    "MoreTime": "More time",
    "Held": "Labels held",
    "Restart": "Last restart",
    "LastChange": "Last change",
}
_STYLES = dict.fromkeys(("Controller", "Failed"), "bold red") | dict.fromkeys(
    ("Blocked", "Budget", "Pending", "Unavailable", "Flapping", "Held", "Unprotected"), "bold yellow"
)


def draw(page: Page, why: Why) -> None:
    page.just_run = f"gpuguard why {why.name}"
    now = objects.seconds(why.time) or 0
    page.line((f"{why.kind} {why.name}", "bold"), f": {why.summary}")
    for reason in why.reasons:
        _reason(page, reason, now)
    if why.journal:
        _journal(page, Journal.model_validate(why.journal), now)
    if why.events is None:
        page.heading("Events")
        page.line("You may not list them.", indent=2)
    elif events := [event for event in why.events if event.reason not in _ROUTINE]:
        _events(page, events, why.name, now)


def _reason(page: Page, reason: Answer, now: float) -> None:
    page.gap()
    title = (f"{_TITLES.get(reason.topic, reason.topic)}: ", _STYLES.get(reason.topic, "bold"))
    page.message(reason.message, title, hang=2)
    page.changes(reason.changes, indent=2, limit=MAX_CHANGES)
    for writer in reason.writers:
        page.line((writer.manager, "bold"), f" wrote {writer.object} {_age(writer.at, now)} ago", indent=2)


def _journal(page: Page, journal: Journal, now: float) -> None:
    page.heading("Journal")
    target = f" at {journal.target}" if journal.target else ""
    page.line(f"attempt {journal.attempt}{target}, begun {phrases.ago(journal.started, now)}", indent=2)
    marks = ["the cordon"] if journal.cordoned else []
    marks += [f"the taint {key}" for key in journal.taints]
    if journal.labels:
        marks.append(f"the labels {some(sorted(journal.labels))}")
    if marks:
        page.line(f"gpuguard will put back: {'; '.join(marks)}", indent=2)


def _events(page: Page, events: list[Event], subject: str, now: float) -> None:
    page.heading("Events")
    shown = events[-MAX_EVENTS:]
    if earlier := len(events) - len(shown):
        page.line((f"{earlier} earlier (-o json has them all, in full)", "dim"), indent=2)
    width = max(len(event.reason) for event in shown)
    for event in shown:
        note = event.message.removesuffix(f". See: gpuguard why {subject}")  # The reader is already here.
        message = textwrap.shorten(note, MAX_EVENT_LENGTH, placeholder=" ...", break_on_hyphens=False)
        title = (event.reason.ljust(width), "yellow" if event.warning else "")
        times = f" (x{event.count})" if event.count > 1 else ""
        page.line(f"{_age(event.at, now):<7}", title, f"  {message}{times}", indent=2, hang=width + 9)


def _age(timestamp: str, now: float) -> str:
    return durations.describe(now - (objects.seconds(timestamp) or now))
