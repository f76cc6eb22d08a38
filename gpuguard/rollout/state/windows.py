"""Maintenance windows, in wall-clock time.

A window opens when local clocks first reach its start and closes when they last reach its end. A time that
daylight saving skips is reached when the clocks jump past it.
"""

import math
from collections.abc import Iterator, Sequence
from datetime import date, datetime, time, timedelta
from typing import get_args
from zoneinfo import ZoneInfo

from gpuguard.api.spec import Day, Window
from gpuguard.basics import messages, objects

_DAYS = get_args(Day)
_WEEK_SECONDS = 7 * 86400


def why_closed(windows: Sequence[Window], policy: str, now: float) -> str | None:
    if is_open(windows, now):
        return None
    opening, edit = objects.timestamp(earliest(windows, now)), f"kubectl edit gpurolloutpolicy {policy}"
    return messages.offer(f"the next maintenance window opens at {opening}. To change that", edit)


def is_open(windows: Sequence[Window], now: float) -> bool:
    return not windows or any(start <= now < end for start, end in _spans(windows, now))


def next_opening(windows: Sequence[Window], now: float) -> float | None:
    return min((start for start, _ in _spans(windows, now) if start > now), default=None)


def earliest(windows: Sequence[Window], now: float) -> float:
    """When work may next start, which may be now."""
    return now if is_open(windows, now) else next_opening(windows, now) or now


def next_change(windows: Sequence[Window], now: float) -> float | None:
    return min((edge for span in _spans(windows, now) for edge in span if edge > now), default=None)


def closing(windows: Sequence[Window], now: float) -> float:
    """When work has to end. Windows that touch count as one."""
    spans, end = sorted(_spans(windows, now)), now
    for opens, closes in spans:
        if opens <= end:
            end = max(end, closes)
    return end if spans and end < max(closes for _, closes in spans) else math.inf


def longest(windows: Sequence[Window], now: float) -> float:
    """How long the longest of the coming openings lasts."""
    openings = (start for start, _ in _spans(windows, now) if now < start <= now + _WEEK_SECONDS)
    return max((closing(windows, start) - start for start in openings), default=math.inf)


def latest_start(windows: Sequence[Window], now: float, by: float, seconds: float) -> float | None:
    """When work that takes `seconds` of open windows has to begin, to be done `by` then. None if it is too late."""
    for opens, closes in reversed(list(_openings(windows, now, by))):
        if seconds <= closes - opens:
            return closes - seconds
        seconds -= closes - opens
    return None


def _openings(windows: Sequence[Window], start: float, end: float) -> Iterator[tuple[float, float]]:
    """The stretches between two times in which work may go on, in order."""
    while (opens := earliest(windows, start)) < end and is_open(windows, opens):
        start = min(closing(windows, opens), end)
        yield opens, start


def _spans(windows: Sequence[Window], now: float) -> Iterator[tuple[float, float]]:
    for window in windows:
        zone = ZoneInfo(window.time_zone)
        today = datetime.fromtimestamp(now, zone).date()
        for offset in range(-1, 15):  # Two weeks, since daylight saving can swallow one opening whole.
            day = today + timedelta(days=offset)
            if window.days is None or _DAYS[day.weekday()] in window.days:
                last_day = day + timedelta(days=window.end < window.start)
                start, end = min(_moments(day, window.start, zone)), max(_moments(last_day, window.end, zone))
                if start < end:
                    yield start, end


def _moments(day: date, time_of_day: str, zone: ZoneInfo) -> list[float]:
    hours, minutes = map(int, time_of_day.split(":"))
    local = datetime.combine(day, time()) + timedelta(hours=hours, minutes=minutes)
    while True:
        first, second = (local.replace(tzinfo=zone, fold=fold).timestamp() for fold in (0, 1))
        if first <= second:
            return [first, second]
        local += timedelta(minutes=1)  # The folds are the wrong way round only for a time that never happens.
