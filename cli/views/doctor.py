"""The view of `gpuguard doctor`. What is fine comes first, so that problems end up next to the prompt."""

from collections import Counter

from cli.views.page import Page
from policy.explain.doctor import Checkup
from policy.rules.verdicts import counted

MAX_ITEMS = 6

_STYLES = {"ok": "green", "skipped": "dim", "advice": "yellow", "problem": "bold red"}


def draw(page: Page, checkup: Checkup) -> None:
    width = max(len(finding.check) for finding in checkup.findings)
    for finding in sorted(checkup.findings, key=lambda each: list(_STYLES).index(each.level)):
        level = (finding.level, _STYLES[finding.level])
        if finding.level == "ok":
            page.line(level, f"  {finding.check.ljust(width)}  {finding.message}", hang=width + 6)
            continue
        page.gap()
        page.line(level, "  ", (finding.check, "bold"), f": {finding.message}{':' if finding.items else '.'}")
        for item in finding.items[:MAX_ITEMS]:
            page.line(item, indent=4)
        page.more(len(finding.items) - MAX_ITEMS, " (-o json has them all)", indent=4)
        for command in finding.commands:
            page.command(command, indent=2)
    levels = Counter(finding.level for finding in checkup.findings)
    verdict = (
        (counted(levels["problem"], "problem"), _STYLES["problem"]) if levels["problem"] else ("No problems", "green")
    )
    rest = [f"{levels['advice']} with advice"] * bool(levels["advice"])
    rest += [f"{levels['skipped']} skipped for lack of permission"] * bool(levels["skipped"])
    page.gap()
    page.line(verdict, "".join(f"; {each}" for each in rest), ".")
