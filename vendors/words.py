"""Wording that messages share."""

from collections.abc import Sequence


def counted(count: int, noun: str) -> str:
    """`1 node`, `1,200 nodes`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(items: Sequence[str], limit: int = 2) -> str:
    """`gpu-1, gpu-2 and 6 more`."""
    return ", ".join(items[:limit]) + (f" and {len(items) - limit:,} more" if len(items) > limit else "")
