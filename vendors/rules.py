"""What a rule is. Each vendor lists its own; `policy.rules` decides what follows from breaking one."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from vendors.objects import Obj

Action = Literal["deny", "warn", "audit", "off"]
Path = tuple[str | int, ...]
Cluster = Mapping[str, Mapping[str, Obj]]  # Kind, then key, then the raw object.


class Subject(NamedTuple):
    """What a rule looks at."""

    obj: Obj
    old: Obj | None = None
    cluster: Cluster | None = None  # None offline. A rule then judges by the object alone.


class Violation(NamedTuple):
    path: Path
    value: Any  # None if the field is unset.
    fix: str = ""  # These two replace the rule's own words where the case allows better ones.
    consequence: str = ""
    extent: float = 0  # How bad it is. A write that raises it makes the violation worse.


Check = Callable[[Subject], Iterable[Violation]]


@dataclass(frozen=True)
class Rule:
    name: str
    action: Action
    kinds: tuple[str, ...]
    finds: str
    consequence: str
    fix: str
    check: Check
    on_change: bool = False  # It judges a change rather than a state, so it needs the old object.


def rule(
    name: str,
    action: Action,
    kinds: tuple[str, ...],
    *,
    finds: str,
    consequence: str,
    fix: str,
    on_change: bool = False,
) -> Callable[[Check], Rule]:
    return lambda check: Rule(name, action, kinds, finds, consequence, fix, check, on_change)


def dotted(path: Path) -> str:
    """A path as kubectl writes it: `spec.driver.manager.env[2].value`."""
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")
