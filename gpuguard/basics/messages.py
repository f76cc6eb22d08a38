"""A reason is a sentence for people, with what a program may want of it kept beside the words.

Decisions read its `kind`, and views its `commands`. Neither is ever looked for in the words, which may quote what
others wrote.
"""

import math
from collections.abc import Iterable
from enum import StrEnum
from typing import Self


class Kind(StrEnum):
    """What a decision may ask of a reason. Some of these values are stored."""

    OTHER = "Other"
    UNKNOWN = "Unknown"
    """The cause was not kept."""
    SETTLING = "Settling"
    """Something has just changed, and may roll in a few seconds."""
    FLAPPING = "Flapping"
    """Something keeps changing back and forth, which is sure to last."""
    UNDER_WAY = "UnderWay"
    """An obstacle that goes by itself, or should have by `until`."""
    HOOK_REFUSED = "HookRefused"
    """The before-drain hook has not let the node go."""
    FORBIDDEN = "Forbidden"
    """Whoever asked lacks a permission, so the answer says nothing of the node."""


class Reason(str):
    """`+` keeps the commands, but makes a new reason of no special kind. Any other edit keeps nothing."""

    commands: tuple[str, ...]
    kind: Kind = Kind.OTHER
    until: float = math.inf

    def __new__(cls, text: str, commands: Iterable[str] = ()) -> Self:
        self = super().__new__(cls, text)
        self.commands = tuple(dict.fromkeys(each for each in commands if each and each in text))
        return self

    def __add__(self, other: str) -> "Reason":
        return Reason(f"{self}{other}", (*self.commands, *commands_of(other)))

    def __radd__(self, other: str) -> "Reason":
        return Reason(f"{other}{self}", self.commands)


def command(text: str) -> Reason:
    return Reason(text, [text])


def offer(text: str, then: str) -> str:
    """`For the order: gpuguard plan`"""
    return text + ": " + command(then)


def run(text: str, then: str) -> str:
    """`it is not ready. Run: kubectl describe node a`"""
    return offer(text + ". Run", then)


def see(text: str, then: str) -> str:
    """`it crashes; see kubectl logs a`"""
    return text + "; see " + command(then)


def typed(kind: Kind, text: str, *, until: float = math.inf) -> Reason:
    reason = Reason(text, commands_of(text))
    reason.kind, reason.until = kind, until
    return reason


def kind_of(text: object) -> Kind:
    return text.kind if isinstance(text, Reason) else Kind.OTHER


def is_under_way(text: object, now: float) -> bool:
    return isinstance(text, Reason) and text.kind == Kind.UNDER_WAY and now < text.until


def commands_of(text: object) -> tuple[str, ...]:
    return text.commands if isinstance(text, Reason) else ()


def edited(original: str, text: str) -> Reason:
    """`text`, with those of the original's commands that are still in it."""
    return Reason(text, commands_of(original))
