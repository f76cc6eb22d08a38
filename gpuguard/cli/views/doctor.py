"""The view of `gpuguard doctor`. What is fine comes first, so that problems end up next to the prompt."""

from collections import Counter

from gpuguard.basics import messages
from gpuguard.basics.words import counted, some
from gpuguard.cli.views.page import Page, Part
from gpuguard.explain.doctor import Checkup, Level, Result

MAX_ITEMS = 6

_STYLES = {"ok": "green", "skipped": "dim", "advice": "yellow", "problem": "bold red"}


def draw(page: Page, checkup: Checkup, *, reminders: bool = False) -> None:
    shown = [finding for finding in checkup.findings if reminders or not finding.reminder]
    width = max(len(finding.check) for finding in checkup.findings)
    for finding in sorted(shown, key=lambda each: list(_STYLES).index(each.level)):
        level = (finding.level, _STYLES[finding.level])
        if finding.level == "ok":
            page.line(level, f"  {finding.check.ljust(width)}  {finding.message}", hang=width + 6)
            continue
        _finding(page, finding, level)
    _verdict(page, Counter(finding.level for finding in shown))
    if hidden := len(checkup.findings) - len(shown):
        page.hint((f"For {counted(hidden, 'standing reminder')}:", "dim"), "gpuguard doctor --all")


def _finding(page: Page, finding: Result, level: Part) -> None:
    message = messages.Reason(finding.message, finding.commands)
    page.gap()
    if message.commands:  # Its words lead up to each of them, so the list cannot come last.
        where = f" on {some(finding.items)}" if finding.items else ""
        page.message(message, level, "  ", (finding.check, "bold"), f"{where}: ", hang=2)
    else:
        page.line(level, "  ", (finding.check, "bold"), f": {message}{':' if finding.items else '.'}")
        for item in finding.items[:MAX_ITEMS]:
            page.line(item, indent=4)
        page.more(len(finding.items) - MAX_ITEMS, " (-o json has them all)", indent=4)
    for command in finding.commands:
        if command not in message.commands:
            page.command(command, indent=2)


def _verdict(page: Page, levels: Counter[Level]) -> None:
    problems = levels["problem"]
    verdict = (counted(problems, "problem"), _STYLES["problem"]) if problems else ("No problems", "green")
    advice = f"; {levels['advice']} with advice" if levels["advice"] else ""
    skipped = f"; {levels['skipped']} skipped for lack of permission" if levels["skipped"] else ""
    page.paragraph(verdict, advice, skipped, ".")
