"""The view of `gpuguard history`: visits and decisions in the order of time."""

from gpuguard.api import durations
from gpuguard.basics import objects
from gpuguard.basics.words import counted
from gpuguard.cli.views.page import Page
from gpuguard.explain.history import History
from gpuguard.history import evictions
from gpuguard.history.decisions import Action, Decision
from gpuguard.history.entries import Entry, Outcome
from gpuguard.history.evictions import Effect, Eviction, Result

MAX_SHOWN = 30  # For the whole fleet.

_OUTCOMES = {
    Outcome.OPEN: ("in flight", "cyan"),
    Outcome.DONE: ("done", "green"),
    Outcome.GIVEN_BACK: ("returned to service", "yellow"),
    Outcome.FAILED: ("failed", "bold red"),
    Outcome.SUPERSEDED: ("superseded", "yellow"),
    Outcome.INTERRUPTED: ("interrupted", "yellow"),
}
_RESULTS = {
    Result.ASKED: "asked to evict",
    Result.STAYED: "did not get to evict",
    Result.PRESUMED: "evicted (the answer was lost)",
    Result.EVICTED: "evicted",
}
_EFFECTS: dict[Effect | None, str] = {
    Effect.MOVED: "moved",
    Effect.MOVED_WITH_ITS_JOB: "moved the job of",
    Effect.DIED_WITH_ITS_JOB: "evicted a fellow rank of",
}


def draw(page: Page, history: History) -> None:
    subject = f"node {history.node}" if history.node else f"pod {history.pod}" if history.pod else ""
    # A decision comes before the visit that it starts in the same second.
    items: list[Entry | Decision] = [*history.decisions, *history.visits]
    items.sort(key=_time)
    shown = items if subject else items[-MAX_SHOWN:]
    if not items:
        page.line(f"No rollout on record {'evicted' if history.pod else 'took'} {subject or 'a node'}.")
    for item in shown:
        if isinstance(item, Entry):
            _visit(page, item, in_full=bool(subject))
        else:
            _decision(page, item)
    page.gap()
    page.more(len(items) - len(shown), " before these. Name a node or a pod, or use -o json", indent=0)
    if history.forgotten_until:
        page.line(f"Entries up to {history.forgotten_until} may have been dropped for room.")
    if history.unnamed and not history.visits:
        page.line(f"The names of {counted(history.unnamed, 'evicted pod')} were not kept.")


def _time(item: Entry | Decision) -> str:
    return item.started_at if isinstance(item, Entry) else item.at


def _decision(page: Page, decision: Decision) -> None:
    who = (decision.by, "bold") if decision.by else "an unknown user: the webhook did not see the write"
    done, purpose = decision.action.lower(), ""
    if decision.action == Action.SKIPPED:
        done = f"had {decision.detail or 'a node'} skipped"
    elif decision.action == Action.EXPEDITE_CANCELLED:
        done = "had its expedite cancelled"
    elif decision.action == Action.EXPEDITED and decision.detail:
        purpose = f", to finish by {decision.detail}"
    page.paragraph((decision.at, "dim"), f"  {decision.rollout} {done} by ", who, purpose)


def _visit(page: Page, visit: Entry, *, in_full: bool) -> None:
    attempt = f", attempt {visit.attempt}" if visit.attempt > 1 else ""
    page.paragraph((visit.started_at, "dim"), "  ", (visit.node, "bold"), f" visited by {visit.rollout}{attempt}")
    is_change = visit.from_version != visit.to_version
    driver = f"{visit.from_version or 'none'} -> {visit.to_version}" if is_change else visit.to_version
    page.line(f"driver {driver or 'unknown'}", ", rebooted" if visit.rebooted else "", indent=2)
    if in_full:
        page.line(f"why: {visit.why}", indent=2)
        for eviction in visit.evictions:
            if eviction.happened or not eviction.is_bystander:
                _eviction(page, eviction)
    else:
        _totals(page, visit.evictions)
    began, ended = objects.seconds(visit.started_at), objects.seconds(visit.ended_at)
    took = f" after {durations.describe(max(ended - began, 0))}" if began and ended else ""
    page.line(_OUTCOMES[visit.outcome], took, f": {visit.reason}" if visit.reason else "", indent=2)


def _totals(page: Page, noted: tuple[Eviction, ...]) -> None:
    moves = (Effect.MOVED, Effect.MOVED_WITH_ITS_JOB)
    if (cost := evictions.total_cost(each for each in noted if each.effect not in moves)).pods:
        page.line(f"evicted {counted(cost.pods, 'pod')}, after {cost.gpu_seconds / 3600:,.1f} GPU-hours", indent=2)
    if moved := evictions.total_cost(each for each in noted if each.effect in moves).pods:
        page.line(f"moved {counted(moved, 'pod')}", indent=2)


def _eviction(page: Page, eviction: Eviction) -> None:
    facts = [f"at {eviction.at}"]
    facts += [counted(eviction.gpus, "GPU")] if eviction.gpus else []
    facts += [f"had run {durations.describe(eviction.ran_seconds)}"] if eviction.ran_seconds else []
    facts += [f"of job {eviction.job}"] if eviction.job else []
    verb = _EFFECTS.get(eviction.effect) if eviction.result == Result.EVICTED or eviction.is_bystander else None
    page.line(
        f"{verb or _RESULTS[eviction.result]} ", (eviction.pod or "a pod", "bold"), f" {', '.join(facts)}", indent=2
    )
