"""One walk that finds our resources and values in a document, however a deployment tool wraps them.

It goes by shapes and by the words in keys, and knows no tool's kinds.
"""

import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from gpuguard.admission.rules import catalogue, charts, layers
from gpuguard.admission.rules.charts import Chart, Values
from gpuguard.admission.rules.layers import Layer
from gpuguard.basics import objects
from gpuguard.basics.fields import Path
from gpuguard.basics.objects import Kind, Obj
from gpuguard.cluster import trim
from gpuguard.vendors import RULEBOOKS

MAX_DEPTH = 120  # Text within text can nest deeper than any one file.
PATCH = "it is a patch, and means nothing without its base"
PATCH_KEY = re.compile(r"(?<!dis)patch", re.IGNORECASE)

_VALUES_KEY = re.compile(r"\w*[vV]alue(s|(Yaml)?Files)\w*")
_PARAMETERS_KEY = re.compile(r"set([A-Z_]\w*)?|\w*[pP]arameters")
_ELSEWHERE_KEY = re.compile(r"file|from|secret", re.IGNORECASE)
_MANNER_KEY = re.compile(r"\w*(type|state|strategy|action)", re.IGNORECASE)
_MERGED = re.compile(r"musthave|patch(ed)?|((strategic|json)[-_]?)?merge([-_]?patch)?", re.IGNORECASE)
_UNWANTED = re.compile(r"mustnothave|absent", re.IGNORECASE)
_FILE = re.compile(r"[^\n:]*(://.*)?\.(ya?ml|json|gotmpl)")
_KINDS = "|".join(kind.kind for kind in catalogue.KINDS)
_GROUPS = {kind.kind: kind.api_version.partition("/")[0] for kind in catalogue.KINDS}
_SECTIONS = "|".join(sorted(section for book in RULEBOOKS.values() for section in book.sections))
_WORTH_PARSING = re.compile(rf"\b({_KINDS}|{_SECTIONS})\b")
_KIND_IN_TEXT = re.compile(rf"""\bkind["']?: *["']?({_KINDS})\b""")
_VALUE_IN_TEXT = re.compile(rf"\b({_SECTIONS})(:\s*\n|: {{|\.[\w.]{{1,99}}=)")


class Resource(NamedTuple):
    path: Path
    obj: Obj
    is_fragment: bool = False
    """Whether it is merged into the object that exists, and so may leave out what that has."""


class Unjudged(NamedTuple):
    path: Path
    reason: str
    needs: str = ""
    """The file or object whose values are missing."""
    is_slip: bool = False
    """Whether the cure is to correct it, and not to render it."""
    renderer: tuple[str, ...] = ()
    """The command that renders it, if the document does not tell."""
    version: str = ""
    """Of the chart that the missing values are for."""
    is_layer: bool = False
    """Whether the release has other values too, with which the missing ones are merged."""


class NotData(Exception):
    """A text is neither YAML nor JSON."""


Found = Resource | Values | Unjudged
Parse = Callable[[Path, str], Any]
"""The data in the text at this path. Raises NotData."""


@dataclass(frozen=True)
class _Spot:
    path: Path = ()
    origin: Callable[[Path], Path] = lambda path: path
    chart: Chart = Chart.UNKNOWN
    is_top: bool = True
    """Whether a chart's values could begin here."""
    depth: int = 0
    version: str = ""
    is_fragment: bool = False

    @property
    def place(self) -> Path:
        return self.origin(self.path)

    def into(self, step: str | int) -> "_Spot":
        is_subchart = isinstance(step, str) and bool(charts.OPERATOR.search(step))
        chart, version = (Chart.OURS, "") if is_subchart else (self.chart, self.version)
        return _Spot((*self.path, step), self.origin, chart, is_subchart, self.depth + 1, version, self.is_fragment)


def find(
    document: Obj, parse: Parse = lambda path, text: None, *, at: Path = (), needed_by: Unjudged | None = None
) -> Iterator[Found]:
    """`at` is where in a larger document this one is, and `needed_by` a release that takes its values from it."""
    start = _Spot(origin=at.__add__)
    if needed_by:
        start = _Spot(chart=Chart.OURS, version=needed_by.version, is_fragment=needed_by.is_layer)
    return _Walk(parse).anything(document, start)


def values_in(document: Obj) -> Iterator[Values]:
    return (found for found in find(document) if isinstance(found, Values))


class _Walk:
    def __init__(self, parse: Parse) -> None:
        self._parse = parse

    def anything(self, value: Any, spot: _Spot) -> Iterator[Found]:
        if spot.depth > MAX_DEPTH:
            yield Unjudged(spot.place, f"it is nested more than {MAX_DEPTH} levels deep")
        elif isinstance(value, dict):
            yield from self._mapping(value, spot)
        elif isinstance(value, str):
            yield from self._text(value, spot)
        elif isinstance(value, list):
            for index, item in enumerate(value):
                if _can_hold(item):
                    yield from self.anything(item, spot.into(index))

    def _mapping(self, mapping: Obj, spot: _Spot) -> Iterator[Found]:
        is_object = not spot.depth or "spec" in mapping or "metadata" in mapping  # Or it only refers to one.
        if is_object and catalogue.kind_of(mapping):
            yield Resource(spot.place, mapping, spot.is_fragment or _asks_to_be_merged(mapping))
        elif is_object and (meant := _meant_kind(mapping)):
            question = f"did you mean `apiVersion: {meant.api_version}` and `kind: {meant.kind}`?"
            yield Unjudged(spot.place, question, is_slip=True)
        elif _patches_our_kind(mapping):
            yield Unjudged(spot.place, PATCH)
        elif "op" in mapping and isinstance(pointer := mapping.get("path"), str):
            effect = layers.nested(pointer.split("/")[1:], mapping.get("value"))
            yield from self._patch(effect, replace(spot, depth=spot.depth + 1))
        elif not _is_schema(mapping) and not is_unwanted(mapping):
            is_fragment = spot.is_fragment or _is_applied(mapping, _MERGED)
            yield from self._values_or_wrapper(mapping, replace(spot, is_fragment=is_fragment))

    def _values_or_wrapper(self, mapping: Obj, spot: _Spot) -> Iterator[Found]:
        is_top = spot.is_top and "kind" not in mapping
        books = charts.books_of(mapping, spot.chart, is_top=is_top)
        if books and spot.path[-1:] == ("spec",):
            yield Unjudged(spot.place, "it looks like the spec of an operator's resource, in something else")
            return
        yield from (Values(book, spot.path, mapping, spot.origin, spot.version, spot.is_fragment) for book in books)
        may_begin_here = is_top or any(charts.MAYBE_OPERATOR.search(str(alias)) for alias in spot.path[-1:])
        if not books and may_begin_here and spot.chart is Chart.UNKNOWN and charts.may_be_ours(mapping):
            yield Unjudged(spot.place, "these may be the values of an operator, or of another chart")
        # What a chart has in a list, such as extra objects, is no section of its own.
        judged = {key for book in books for key in book.sections if not isinstance(mapping.get(key), list)}
        history = {"status", trim.LAST_APPLIED} if "kind" in mapping else {trim.LAST_APPLIED}
        members = {key: value for key, value in mapping.items() if key not in judged and key not in history}
        chart, version = charts.named_in(mapping, spot.chart), charts.version_in(mapping, spot.version)
        yield from self._members(members, replace(spot, chart=chart, version=version))

    def _members(self, members: Obj, spot: _Spot) -> Iterator[Found]:
        given = {}
        for key, value in members.items():
            if not isinstance(value, dict | list | str):
                continue
            if _VALUES_KEY.fullmatch(key) or _PARAMETERS_KEY.fullmatch(key):
                given[key] = value
            elif _can_hold(value):
                yield from (self._patch if PATCH_KEY.search(key) else self.anything)(value, spot.into(key))
        if given:
            yield from self._release(given, spot)

    def _patch(self, value: Any, spot: _Spot) -> Iterator[Found]:
        if any(self.anything(value, spot)):
            yield Unjudged(spot.place, PATCH)

    def _text(self, text: str, spot: _Spot) -> Iterator[Found]:
        if not _WORTH_PARSING.search(text):
            return
        try:
            found = list(self.anything(self._data(text, spot), replace(spot, is_top=True, depth=spot.depth + 1)))
        except NotData:
            found = []
        yield from found
        if not found and _mentions_ours(text, spot.chart):
            yield Unjudged(spot.place, "it is inside a script or a template")

    def _data(self, text: str, spot: _Spot) -> Any:
        data = self._parse(spot.place, text)
        return data if isinstance(data, dict | list) else None

    def _release(self, given: Obj, spot: _Spot) -> Iterator[Found]:
        """All the values that one mapping gives, merged as for Helm: text, then mappings, then parameters."""
        pieces: list[Layer | Found] = []
        for key in sorted(given, key=lambda key: (bool(_PARAMETERS_KEY.fullmatch(key)), type(given[key]) is not str)):
            listed = enumerate(given[key]) if isinstance(given[key], list) else ()
            here = spot.into(key)
            for item, at in [(item, here.into(index)) for index, item in listed] or [(given[key], here)]:
                pieces += self._pieces(key, item, at)
        stack = [piece for piece in pieces if isinstance(piece, Layer)]
        unread = [piece for piece in pieces if isinstance(piece, Unjudged)]
        is_layered = len(unread) > 1 or any(layer.values for layer in stack)
        yield from (piece._replace(is_layer=is_layered) for piece in unread)
        yield from (piece for piece in pieces if isinstance(piece, Resource | Values))
        if stack:
            is_fragment = spot.is_fragment or bool(unread)
            top = _Spot((), partial(layers.origin, stack), spot.chart, True, spot.depth + 1, spot.version, is_fragment)
            yield from self.anything(layers.merged(stack), top)

    def _pieces(self, key: str, item: Any, spot: _Spot) -> Iterator[Layer | Found]:
        if _ELSEWHERE_KEY.search(key) or (isinstance(item, str) and _FILE.fullmatch(item)):
            name = item
            if isinstance(item, dict):
                name = item.get("path") or item.get("name") or next(iter(item.values()), None)
            if spot.chart is Chart.OURS and isinstance(name, str):
                reason = f"the values in {name} are not among the files"
                yield Unjudged(spot.place, reason, needs=name, version=spot.version)
        elif _PARAMETERS_KEY.fullmatch(key):
            yield from _parameters(item, spot.place)
        elif isinstance(item, str):
            yield from self._values_text(item, spot)
        elif isinstance(item, dict) and "kind" not in item:
            yield Layer(spot.place, item)
        else:
            yield from self.anything(item, spot)

    def _values_text(self, text: str, spot: _Spot) -> Iterator[Layer | Found]:
        try:
            data = self._data(text, spot) if ":" in text or charts.PLACEHOLDER.search(text) else None
        except NotData as error:
            if spot.chart is Chart.OURS or (spot.chart is Chart.UNKNOWN and _VALUE_IN_TEXT.search(text)):
                yield Unjudged(spot.place, f"these values are a template, or damaged ({error})")
            else:
                yield from self._text(text, spot)
            return
        if isinstance(data, dict):
            yield Layer(spot.place, data)
        elif spot.chart is Chart.OURS and charts.PLACEHOLDER.search(text):
            yield Unjudged(spot.place, "these values are a template")
        else:
            yield from self.anything(data, spot)


def _parameters(item: Any, path: Path) -> Iterator[Layer]:
    """`{name: a.b, value: c}`, `a.b=c` or `{a.b: c}`."""
    if isinstance(item, str):
        for name, _, value in (each.partition("=") for each in item.split(",") if "=" in each):
            yield layers.parameter(path, name, value)
    elif isinstance(item, dict) and isinstance(item.get("name"), str) and "value" in item:
        yield layers.parameter(path, item["name"], item["value"], is_text=item.get("forceString") is True)
    elif isinstance(item, dict):
        yield from (layers.parameter((*path, name), name, value) for name, value in item.items())


def _can_hold(value: Any) -> bool:
    if isinstance(value, str):
        return ":" in value or "=" in value
    return isinstance(value, dict | list) and bool(value)


def _mentions_ours(text: str, chart: Chart) -> bool:
    if any(_GROUPS[kind] in text for kind in set(_KIND_IN_TEXT.findall(text))):
        return True
    is_templated = chart is Chart.OURS and charts.PLACEHOLDER.search(text)
    return bool((is_templated or charts.OPERATOR.search(text)) and _VALUE_IN_TEXT.search(text))


def is_unwanted(mapping: Obj) -> bool:
    """Whether a wrapper says that what it holds must not exist."""
    return mapping.get("installed") is False or _is_applied(mapping, _UNWANTED)


def _asks_to_be_merged(obj: Obj) -> bool:
    """An annotation tells the tool that applies it so, or has the server apply it without a check that it is whole."""
    annotations = objects.dig(obj, "metadata", "annotations")
    options = map(str, annotations.values()) if isinstance(annotations, dict) else ()
    return any(
        _MERGED.fullmatch(each) or ("ServerSideApply=true" in each and "Validate=false" in each) for each in options
    )


def _is_applied(mapping: Obj, manner: re.Pattern[str]) -> bool:
    """Whether a wrapper says that what it holds is applied in this manner, as with `state: absent`."""
    return any(
        isinstance(value, str) and manner.fullmatch(value) and _MANNER_KEY.fullmatch(key)
        for key, value in mapping.items()
    )


def _is_schema(mapping: Obj) -> bool:
    """A CRD's or a chart's, which has all of our keys."""
    return isinstance(mapping.get("properties"), dict) and (mapping.get("type") == "object" or "$schema" in mapping)


def _patches_our_kind(mapping: Obj) -> bool:
    target = mapping.get("target") or mapping.get("select")
    if not isinstance(target, dict) or not mapping.keys() & {"patch", "path", "fieldPaths"}:
        return False
    group = _GROUPS.get(str(target.get("kind")))
    return group is not None and target.get("group") in (None, group)


def _meant_kind(obj: Obj) -> Kind | None:
    """The kind of ours that the object would be, but for a missing apiVersion or a slip in spelling."""

    def letters(text: object) -> str:
        return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", str(text)))).casefold()

    if not isinstance(obj.get("kind"), str):
        return None
    name, api_version = letters(obj["kind"]), letters(obj.get("apiVersion") or "")
    alike = (kind for kind in catalogue.KINDS if kind.kind.casefold() == name)
    return next((kind for kind in alike if api_version in ("", letters(kind.api_version))), None)
