"""Wording that reports and their views share."""

from collections.abc import Sequence


def some(names: Sequence[str], limit: int = 2) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")
