"""Telling a vendor's Helm values from those of other charts, so that they are judged as the objects they become."""

import re
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

from gpuguard.basics import helm, objects
from gpuguard.basics.fields import Path
from gpuguard.basics.objects import Obj
from gpuguard.vendors import RULEBOOKS
from gpuguard.vendors.rules import Rulebook

OPERATOR = re.compile(r"gpu.?operator", re.IGNORECASE)
MAYBE_OPERATOR = re.compile("|".join(("gpu", *RULEBOOKS)), re.IGNORECASE)
# `{{ a }}` and `${A}` anywhere. As a whole value also `$A`, `$(A)`, `__A__`, `<a>`, `ref+store://a` and `ENC[...]`.
PLACEHOLDER = re.compile(r"{{|\${|\A(\$\(?[A-Za-z_]\w*\)?%?|__\w+__|<[^<>\n]+>|ref\+\w+://.*|ENC\[.*\])\Z")

_VERSION_KEY = re.compile(r"(chart_?)?version|targetRevision", re.IGNORECASE)


class Chart(Enum):
    """What the surroundings of some values say of their chart."""

    OURS = auto()
    UNKNOWN = auto()
    OTHER = auto()


class Values(NamedTuple):
    book: Rulebook
    path: Path
    values: Obj
    origin: Callable[[Path], Path] = lambda path: path
    """From `path`, or one below it, to the place in the document. They differ where layers were merged."""
    version: str = ""
    """The chart's, as written beside them."""
    is_fragment: bool = False
    """Whether they are merged with values that are elsewhere."""

    @property
    def release(self) -> helm.Release:
        """The release whose defaults they are judged over: theirs, or the nearest that is known."""
        oldest, newest = self.book.releases
        return max(oldest, min(helm.release(self.version) or newest, newest))

    @property
    def has_known_defaults(self) -> bool:
        return not self.version or helm.release(self.version) == self.release


def version_in(mapping: Obj, outer: str) -> str:
    """The version of the chart that a mapping names; else that of its surroundings."""
    for key, value in mapping.items():
        if "chart" not in key.lower() or not any(_names(value)):
            continue
        holders = (mapping, value, objects.dig(value, "spec"))
        stated = (each[k] for each in holders if isinstance(each, dict) for k in each if _VERSION_KEY.fullmatch(k))
        return next((str(version) for version in stated if version and isinstance(version, str | int | float)), "")
    # Kustomize calls the chart `name`, beside its repository.
    has_repository = any(key.startswith("repo") for key in mapping) and isinstance(mapping.get("name"), str)
    return str(mapping.get("version") or "") if has_repository else outer


def named_in(mapping: Obj, outer: Chart) -> Chart:
    """The chart that a mapping names, as a release or a source does; else that of its surroundings."""
    beside_repository = ("name", "path") if any(key.startswith("repo") for key in mapping) else ()
    naming = [key for key in mapping if "chart" in key.lower() or key in beside_repository]
    charts = [name for key in naming for name in _names(mapping[key])]
    releases = (mapping.get("name"), mapping.get("releaseName"), objects.dig(mapping, "metadata", "name"))
    if any(isinstance(name, str) and OPERATOR.search(name) for name in (*charts, *releases)):
        return Chart.OURS
    if not charts:
        return outer
    if any(MAYBE_OPERATOR.search(name) or PLACEHOLDER.search(name) for name in charts):
        return Chart.UNKNOWN
    is_folder = any("/" in name or name == "." for name in charts)  # It can have any name.
    return outer if outer is Chart.OURS and is_folder else Chart.OTHER


def books_of(mapping: Obj, chart: Chart, *, is_top: bool) -> list[Rulebook]:
    """The vendors whose values these are. `is_top` says that a chart's values would begin here."""
    books = RULEBOOKS.values()
    if certain := [book for book in books if book.alone_owns_values(mapping)]:
        return certain
    if chart is Chart.OURS:
        return [book for book in books if book.owns_values(mapping) or (is_top and _has_section(book, mapping))]
    if chart is Chart.UNKNOWN and is_top:
        return [book for book in books if book.owns_values(mapping) and _lead(book, mapping) > 0]
    return []


def may_be_ours(mapping: Obj) -> bool:
    """Whether at least as much speaks for these values being a vendor's as against it."""
    return any(book.owns_values(mapping) and _lead(book, mapping) >= 0 for book in RULEBOOKS.values())


def is_mostly_sections(mapping: Obj) -> bool:
    """Whether most of its keys are those of a vendor's chart, even if no rule reads them."""
    return any(_lead(book, mapping) >= 0 for book in RULEBOOKS.values())


def _has_section(book: Rulebook, mapping: Obj) -> bool:
    return any(isinstance(mapping.get(key), dict) for key in book.sections)


def _lead(book: Rulebook, mapping: Obj) -> int:
    """By how many the keys that the chart knows outnumber the rest."""
    return len(mapping.keys() & book.sections) - len(mapping.keys() - book.sections)


def _names(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for key in ("spec", "chart", "name"):
            yield from _names(value.get(key))
