"""The view of `gpuguard status`. Nodes in the same state share a row, so a large fleet takes one screen too."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from gpuguard.api import durations
from gpuguard.api.record import Phase, Stage
from gpuguard.basics import messages, objects
from gpuguard.basics.words import counted, some
from gpuguard.cli.views import bill
from gpuguard.cli.views.page import Page, Part
from gpuguard.explain import phrases
from gpuguard.explain.bills import Cost
from gpuguard.explain.findings.base import with_node
from gpuguard.explain.status import BLOCKED, FENCED, UNAVAILABLE, WAITING, NodeState, Notice, RolloutSummary, Status
from gpuguard.vendors import VENDORS

MAX_ROWS = 8
MAX_VERSIONS = 8
MAX_NOTICES = 6
MAX_CHANGES = 2
_EVERYTHING = " (-o json has them all)"
_SAID_IN_FULL = (BLOCKED, FENCED, WAITING)

STYLES: dict[str, str] = {
    **dict.fromkeys((Phase.HALTED, Stage.FAILED), "bold red"),
    **dict.fromkeys((Phase.BLOCKED, Phase.AWAITING_APPROVAL, Phase.PAUSED, UNAVAILABLE), "yellow"),
    Phase.COMPLETE: "green",
}


def draw(page: Page, status: Status) -> None:
    page.just_run = "gpuguard status"
    now = objects.seconds(status.time) or 0
    policies = f"policy: {some(status.policies)}" if status.policies else "no rollout policy"
    fleet = counted(status.gpu_nodes, "GPU node")
    problems = f"; {counted(status.problems, 'problem')}" if status.problems else ""
    page.line((fleet, "bold"), f", {status.in_service:,} in service; {policies}", (problems, "bold red"))
    urgent = [notice for notice in status.notices if notice.kind in ("Connection", "Controller")]
    for notice in urgent:
        page.gap()
        page.message(notice.message, ("! ", "bold red"), hang=2)
    for rollout in status.rollouts:
        _rollout(page, rollout, status.nodes, now)
    if not status.rollouts:
        page.paragraph("No rollout has run.")
    _drivers(page, status)
    _nodes(page, status, now)
    _notices(page, [notice for notice in status.notices if notice not in urgent])


def _rollout(page: Page, rollout: RolloutSummary, nodes: Sequence[NodeState], now: float) -> None:
    what = phrases.purpose(rollout.type, rollout.vendor, rollout.from_version, rollout.to_version)
    page.heading(f"Rollout {rollout.name}", f"  {what}  ", (rollout.phase, STYLES.get(rollout.phase, "cyan")))
    shares = (rollout.updated, rollout.in_flight, rollout.failed, rollout.blocked)
    bar = page.bar(min(max(page.width - 46, 10), 40), rollout.total, *shares)
    page.line(*bar, f"  {rollout.updated:,}/{rollout.total:,} done{_time(rollout, now)}", indent=2)
    counts = {"in flight": rollout.in_flight, "failed": rollout.failed, "blocked": rollout.blocked}
    counts |= {"ahead": rollout.ahead, "waiting for jobs": rollout.waiting}
    counts["to come"] = rollout.total - rollout.updated - sum(counts.values())
    if not rollout.phase.is_final:
        states = ", ".join(f"{count:,} {state}" for state, count in counts.items() if count > 0)
        page.line(states, f"; {rollout.fenced:,} fenced" if rollout.fenced else "", indent=2)
        if rollout.soak not in rollout.message:
            page.line(rollout.soak, indent=2)
        if rollout.canary_jobs:
            page.line(f"{counted(rollout.canary_jobs, 'GPU workload')} ran on the canaries", indent=2)
        if rollout.expedited_by:
            page.line(f"Expedited, to finish by {rollout.expedited_by}", indent=2)
        bill.deadline(page, rollout.deadline, rollout.deadline_risk, now)
        if rollout.hindrance != rollout.message:
            bill.hindrance(page, rollout.hindrance)
    if rollout.cost != Cost():
        cost = rollout.cost
        lost, withheld = bill.hours(cost.gpu_hours_lost), bill.hours(cost.gpu_hours_withheld)
        killed = counted(cost.jobs_killed, "job")
        page.line(f"{killed} killed, {lost} GPU-hours lost, {withheld} GPU-hours withheld", indent=2)
    if rollout.phase == Phase.AWAITING_APPROVAL:
        page.changes(rollout.changes, indent=2)
    elif rollout.from_version == rollout.to_version and not rollout.phase.is_final:
        page.changes(rollout.changes, indent=2, limit=MAX_CHANGES)
    if rollout.phase not in (Phase.PROGRESSING, Phase.COMPLETE):
        page.message(_without_repeats(rollout.message, nodes), indent=2)


def _without_repeats(message: str, nodes: Sequence[NodeState]) -> str:
    """A rollout's message, less the reason that a node's own row gives."""
    for node in nodes:
        if node.message and f": {node.message}" in message:
            brief = "" if node.stage in _SAID_IN_FULL else message.replace(f"failed: {node.message}", "failed")
            return messages.edited(message, brief)
    return message


def _time(rollout: RolloutSummary, now: float) -> str:
    started, finished = objects.seconds(rollout.started_at), objects.seconds(rollout.finished_at)
    if finished:
        took = f" in {durations.describe(finished - started)}" if started else ""
        return f"{took}, ended {phrases.ago(finished, now)}"
    if rollout.awaits_jobs:
        return f", time left {bill.time(rollout.seconds_remaining, rollout.seconds_at_most)}"
    if rollout.seconds_remaining is None:
        return f", started {phrases.ago(started, now)}" if started else ""
    left = f"about {phrases.roughly(rollout.seconds_remaining)}"
    return f", {left} of work left" if rollout.phase == Phase.WAITING or rollout.blocked else f", {left} left"


def _drivers(page: Page, status: Status) -> None:
    if not status.drivers:
        return
    page.heading("Drivers")
    common = sorted(status.drivers, key=lambda each: -each.nodes)[:MAX_VERSIONS]
    shown = [each for each in status.drivers if each in common]
    titles = [f"{VENDORS[each.vendor].title} {each.version[:24]}" for each in shown]
    for title, each in zip(titles, shown, strict=True):
        states = [state for state, holds in (("outdated", each.outdated), ("not ready", not each.ready)) if holds]
        count = f"{each.nodes:,}".rjust(len(f"{status.gpu_nodes:,}"))
        nodes = f"  {count} {'node ' if each.nodes == 1 else 'nodes'}  "
        page.line(title.ljust(max(map(len, titles))), nodes, (", ".join(states), "yellow"), indent=2)
    page.more(len(status.drivers) - len(shown), _EVERYTHING, indent=2)


def _nodes(page: Page, status: Status, now: float) -> None:
    if not status.nodes:
        return
    groups = _grouped(status.nodes)
    page.heading("Nodes")
    if len(groups) < len(status.nodes):
        stages = Counter(node.stage for node in status.nodes)
        stages[BLOCKED] = max(stages[BLOCKED], sum(rollout.blocked for rollout in status.rollouts))
        page.line(", ".join(f"{count:,} {stage}" for stage, count in stages.items() if count), indent=2)
    shown = _fairly(groups)
    names = [group[0].name + (f" +{len(group) - 1:,}" if len(group) > 1 else "") for group in shown]
    name_width, stage_width = max(map(len, names)), max(len(group[0].stage) for group in shown)
    for name, (node, *others) in zip(names, shown, strict=True):
        is_example = any(other.message != node.message for other in others)
        message = f"{node.name}, for one: " + node.message if is_example else node.message
        since = objects.seconds(node.since)
        age = "" if since is None else durations.describe(now - since)
        stage: Part = (node.stage.ljust(stage_width), STYLES.get(node.stage, "cyan"))
        lead = [name.ljust(name_width), "  ", stage, f"  {age:<6}  "]
        column = name_width + stage_width + 12
        if 2 + column + len(message) <= page.width:
            page.message(message, *lead, indent=2, hang=column)
        else:
            page.line(*lead, indent=2)
            page.message(message, indent=4)
    page.more(len(status.nodes) - sum(map(len, shown)), _EVERYTHING, indent=2)
    if troubled := next((node for node in status.nodes if node.stage in STYLES), None):
        page.gap()
        page.hint("For a node's whole story:", f"gpuguard why {troubled.name}")


def _grouped(nodes: Sequence[NodeState]) -> list[list[NodeState]]:
    """A few nodes get a row each. Of many, those whose messages differ only in names share one."""
    if len(nodes) <= MAX_ROWS // 2:
        return [[node] for node in nodes]
    groups: dict[tuple[str, str], list[NodeState]] = defaultdict(list)
    for node in nodes:
        alone = len(nodes) <= MAX_ROWS and node.since
        groups[node.stage, node.name if alone else phrases.gist(node.message, node.name)].append(node)
    return list(groups.values())


def _fairly(groups: list[list[NodeState]]) -> list[list[NodeState]]:
    """The rows that fit, in their order. Each stage gets one before any gets a second."""
    seen: Counter[str] = Counter()
    turns = []
    for number, group in enumerate(groups):
        seen[group[0].stage] += 1
        turns.append((seen[group[0].stage], group[0].stage not in STYLES, number))
    return [groups[number] for number in sorted(number for *_, number in sorted(turns)[:MAX_ROWS])]


def _about_first_node(notice: Notice) -> str:
    message = notice.message
    commands = {each: with_node(each, notice.nodes[0]) for each in notice.commands} if notice.nodes else {}
    for command, named in commands.items():
        message = message.replace(command, named)
    return messages.Reason(message, commands.values() or notice.commands)


def _notices(page: Page, notices: Sequence[Notice]) -> None:
    if notices:
        page.heading("Also")
    for notice in notices[:MAX_NOTICES]:
        where = f" on {some(notice.nodes)}" if notice.nodes else ""
        page.message(_about_first_node(notice), (notice.kind, "yellow"), f"{where}: ", indent=2, hang=2)
    page.more(len(notices) - MAX_NOTICES, _EVERYTHING, indent=2)
