"""The view of `gpuguard plan`."""

from collections import defaultdict

from gpuguard.api import durations
from gpuguard.api.names import Task
from gpuguard.basics import objects
from gpuguard.basics.words import counted, some
from gpuguard.cli.views import bill
from gpuguard.cli.views.page import Page
from gpuguard.explain import phrases
from gpuguard.explain.plan import Blocked, Plan, PlannedEdit, PlannedNode, PlannedRollout, Wave

MAX_ROWS = 16
MAX_CHANGES = 10
MAX_BLOCKED = 5
_EVERYTHING = " (--all lists them)"

_ACTIONS = {"deny": ("denied", "bold red"), "warn": ("warning", "yellow"), "audit": ("note", "cyan")}
_KINDS = {"InFlight": "in flight", "Canaries": "canary", "Estimated": "estimated"}
_WAITS = {
    "Soak": "after the canaries' soak",
    "Window": "when the next maintenance window opens",
    "Jobs": "as their jobs end",
    "Deadline": "from the deadline on, unless their jobs end sooner",
    "Timeout": "when the wait runs out, unless their jobs end sooner",
}


def draw(page: Page, plan: Plan, *, everything: bool = False) -> None:
    for edit in plan.edits:
        _edit(page, edit, everything)
    if plan.rehearsal:
        page.paragraph("Every driver is up to date. This is a rehearsal of the next driver change.", hang=0)
    for rollout in plan.rollouts:
        _rollout(page, rollout, everything, objects.seconds(plan.time) or 0)
    if plan.refreshes:
        page.heading("Operand pods to replace, node by node, with no drain")
        for each in plan.refreshes:
            page.line(f"{each.daemon_set}: {counted(each.pods, 'pod')}", indent=2)
            for held in each.waiting[: None if everything else MAX_BLOCKED]:
                which = "Held" if held.pods == each.pods else f"{held.pods:,} held"
                page.message(held.message, (f"{which}: ", "yellow"), indent=4, hang=2)
            page.more(0 if everything else len(each.waiting) - MAX_BLOCKED, _EVERYTHING, indent=4)
    if not plan.rollouts:
        page.paragraph("No node would be drained.")
    if plan.notes:
        page.heading("Notes")
        for note in plan.notes:
            page.message(note, "- ", indent=2, hang=2)
    if not plan.allowed:
        page.paragraph(("Admission would deny the edit, so it would change nothing.", "bold red"))


def _edit(page: Page, edit: PlannedEdit, everything: bool) -> None:
    page.heading(f"{edit.kind} {edit.name}", "  ", "new" if edit.new else "edited" if edit.changes else "unchanged")
    page.changes(edit.changes, indent=2, limit=None if everything else MAX_CHANGES)
    for finding in edit.findings:
        page.message(finding.message, _ACTIONS[finding.action], ": ", indent=2, hang=2)
    if not edit.findings:
        page.line(("Admission would allow it.", "green"), indent=2)


def _rollout(page: Page, rollout: PlannedRollout, everything: bool, now: float) -> None:
    title = f"Rollout {rollout.name}" if rollout.exists else f"Under policy {rollout.policy}"
    page.heading(title, "  ", phrases.purpose(rollout.type, rollout.vendor, rollout.from_version, rollout.to_version))
    nodes = [node for wave in rollout.waves for node in wave.nodes]
    counts = {"eviction": sum(len(node.evicts) for node in nodes), "reboot": sum(node.reboot for node in nodes)}
    totals = ", ".join(counted(count, noun) if count else f"no {noun}" for noun, count in counts.items())
    if hooks := sum(len(node.hooks) for node in nodes):
        totals += f", {counted(hooks, 'hook')}"
    if shared := sum(bool(node.shares_with) for node in nodes):
        totals = (
            f"{totals}, besides {counted(shared, 'shared drain')}" if shared < len(nodes) else "all in shared drains"
        )
    if not nodes:
        page.line("No node can start yet." if rollout.waiting else "No node can start.", indent=2)
    else:
        page.line(f"{counted(len(nodes), 'node')} in {counted(len(rollout.waves), 'wave')}, {totals}", indent=2)
        source = f"as measured in {rollout.measured_in}" if rollout.measured_in else "assumed until one has been timed"
        each = durations.describe(rollout.seconds_per_node)
        time = bill.time(rollout.bills[0].seconds, rollout.bills[0].seconds_at_most)
        time = time.capitalize() if rollout.bills[0].seconds is not None else f"Time {time}"
        page.line(f"{time}, at {each} a node, {source}", indent=2)
    bill.deadline(page, rollout.deadline, rollout.deadline_risk, now)
    bill.hindrance(page, rollout.hindrance)
    if rollout.hold:
        page.message(
            rollout.hold, ("Held: " if rollout.exists else "Held once it has opened: ", "yellow"), indent=2, hang=2
        )
    page.gap()
    bill.table(page, rollout.bills)
    if len(nodes) > MAX_ROWS and not everything:
        _wave_summaries(page, rollout.waves)
    elif nodes:
        _waves(page, rollout.waves, everything)
    if rollout.waiting:
        _blocked(page, "Waiting for jobs of unknown length", rollout.waiting, everything)
    if rollout.blocked:
        _blocked(page, "Blocked, while the others go on" if nodes else "Blocked", rollout.blocked, everything)


def _waves(page: Page, waves: tuple[Wave, ...], everything: bool) -> None:
    width = max(4, *(len(node.name) for wave in waves for node in wave.nodes))
    hang = width + 17 if width + 17 < page.width // 2 else 17
    page.paragraph((f"WAVE  START    {'NODE'.ljust(width)}  WHAT HAPPENS", "dim"), indent=2)
    for number, wave in enumerate(waves, 1):
        _wait_before(page, waves, number)
        for node in wave.nodes:
            when = _when(number, wave) if node is wave.nodes[0] else ""
            lead = [when.ljust(15), node.name.ljust(width), "  "]
            page.line(*lead, _happenings(wave, node, everything), indent=2, hang=hang)


def _wave_summaries(page: Page, waves: tuple[Wave, ...]) -> None:
    page.paragraph(("WAVE  START    EVICTS  NODES", "dim"), indent=2)
    for number, wave in enumerate(waves[:MAX_ROWS], 1):
        _wait_before(page, waves, number)
        evicts, kind = sum(len(node.evicts) for node in wave.nodes), _KINDS.get(wave.kind)
        names = some([node.name for node in wave.nodes]) + (f" ({kind})" if kind else "")
        page.line(_when(number, wave).ljust(15), f"{evicts:<8,}", names, indent=2, hang=23)
    page.more(len(waves) - MAX_ROWS, f" waves{_EVERYTHING}", indent=2)
    if len(waves) <= MAX_ROWS:
        page.line(("--all lists every node and pod", "dim"), indent=2)


def _wait_before(page: Page, waves: tuple[Wave, ...], number: int) -> None:
    after = waves[number - 1].after
    goes_on = number > 1 and after == waves[number - 2].after and after not in ("Soak", "Window")
    if after and not goes_on:
        page.line((f"({_WAITS[after]})", "dim"), indent=8)


def _when(number: int, wave: Wave) -> str:
    return f"{number:<6}{'+' + durations.describe(wave.starts_in) if wave.starts_in else 'now'}"


def _happenings(wave: Wave, node: PlannedNode, everything: bool) -> str:
    limit = max(len(node.evicts), len(node.waits_for)) if everything else 2
    parts = [_KINDS[wave.kind]] if wave.kind in _KINDS else []
    if Task.BEFORE_DRAIN in node.hooks:
        parts.append("runs beforeDrain")
    if node.shares_with:
        return "; ".join([*parts, f"in the same drain as {node.shares_with}"])
    if node.waits_for:
        parts.append(f"waits for {some(node.waits_for, limit)}")
    if node.moves:
        parts.append(f"moves {some(node.moves, limit)}")
    if killed := [pod for pod in node.evicts if pod not in node.moves]:
        parts.append(f"evicts {some(killed, limit)}")
    elif not node.moves:
        parts.append("evicts nothing")
    if Task.AFTER_DRAIN in node.hooks:
        parts.append("runs afterDrain")
    if node.reboot:
        parts.append("reboots")
    return "; ".join(parts)


def _blocked(page: Page, title: str, blocked: tuple[Blocked, ...], everything: bool) -> None:
    page.paragraph((f"{title}: {counted(len(blocked), 'node')}", "yellow"), indent=2)
    groups: dict[str, list[Blocked]] = defaultdict(list)
    for each in blocked:
        reason = each.message if len(blocked) <= MAX_BLOCKED else phrases.gist(each.message, each.name)
        groups[each.name if everything else reason].append(each)
    shown = list(groups.values())[: None if everything else MAX_BLOCKED]
    for first, *alike in shown:
        name = f"{first.name} and {len(alike):,} like it" if alike else first.name
        page.message(first.message, f"{name}: ", indent=2, hang=2)
    page.more(len(blocked) - sum(map(len, shown)), _EVERYTHING, indent=2)
