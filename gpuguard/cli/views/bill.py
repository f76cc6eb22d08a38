"""How `status` and `plan` show costs, deadlines, and times that depend on jobs."""

import math
from collections.abc import Sequence

from gpuguard.api import durations
from gpuguard.basics import objects
from gpuguard.cli.views.page import Page
from gpuguard.explain import phrases
from gpuguard.explain.bills import Bill


def hours(gpu_hours: float) -> str:
    return f"{gpu_hours:,.0f}" if gpu_hours >= 10 else f"{round(gpu_hours, 1):g}"


def time(seconds: int | None, at_most: int | None) -> str:
    if seconds is not None:
        return f"about {phrases.roughly(seconds)}"
    if at_most is None:
        return "unknown"
    step = 3600 if at_most > 86400 else 60  # A bound is rounded up, to the smaller of the two units shown.
    return f"unknown, at most {durations.describe(math.ceil(at_most / step) * step)}"


def deadline(page: Page, timestamp: str, risk: str, now: float) -> None:
    if at := objects.seconds(timestamp):
        when = f"in {durations.describe(at - now)}" if at > now else phrases.ago(at, now)
        page.line(f"Deadline {objects.timestamp(at)}, {when}", indent=2)
    if risk:
        page.message(risk, ("At risk: ", "yellow"), indent=2, hang=2)


def hindrance(page: Page, message: str) -> None:
    if message:
        page.message(message, ("It may never end: ", "yellow"), indent=2, hang=2)


def table(page: Page, bills: Sequence[Bill]) -> None:
    """A column for each strategy, the policy's own first."""
    rows = {
        "Strategy": [bills[0].strategy, *(f"if {each.strategy}" for each in bills[1:])],
        "Jobs killed": [f"{_up_to(each)}{each.jobs_killed:,}" for each in bills],
        "GPU-hours lost": [_up_to(each) + hours(each.gpu_hours_lost) for each in bills],
        "GPU-hours withheld": [hours(each.gpu_hours_withheld) for each in bills],
        "Finish": [time(each.seconds, each.seconds_at_most) for each in bills],
    }
    if any(each.blocked for each in bills):
        rows["Nodes left out"] = [f"{each.blocked:,}" for each in bills]
    width = max(len(cells[0]) for cells in rows.values()) + 3
    for title, cells in rows.items():
        row = title.ljust(21) + "".join(cell.ljust(width) for cell in cells)
        page.line((row, "dim" if title == "Strategy" else ""), indent=2)


def _up_to(bill: Bill) -> str:
    return "up to " if bill.seconds is None and bill.jobs_killed else ""
