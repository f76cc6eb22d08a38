"""The rules applied to files: each object in them is paired with its old version, and each finding with its line."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from basics import fields, objects
from basics.objects import Obj
from cli.reading import contents
from cli.reading.manifests import Document, Unreadable
from policy import names
from policy.admission.rules import charts, engine, wrappers
from policy.admission.rules.verdicts import Finding, printable
from policy.settings import Settings


class Place(NamedTuple):
    file: str
    line: int


class Located(NamedTuple):
    place: Place
    obj: Obj
    finding: Finding


@dataclass
class Outcome:
    checked: int = 0
    findings: list[Located] = field(default_factory=list)
    notices: list[tuple[Place, str]] = field(default_factory=list)
    errors: list[Unreadable] = field(default_factory=list)
    unjudged: int = 0
    """How many of the notices say that something was not judged."""
    strict: bool = False

    @property
    def exit_code(self) -> int:
        is_denied = any(each.finding.action == "deny" for each in self.findings)
        return 2 if self.errors else int(is_denied or (self.strict and self.unjudged > 0))

    def skip(self, place: Place, note: str) -> None:
        self.notices.append((place, printable(note)))
        self.unjudged += 1


class _Candidate(NamedTuple):
    document: Document
    obj: Obj
    source: Callable[[fields.Path], fields.Path]
    """Where in the document a field of the object is."""
    path: fields.Path = ()
    """Where the object or its values begin."""
    is_values: bool = False


def judge(documents: list[Document], old_documents: list[Document] | None, settings: Settings) -> Outcome:
    outcome = Outcome()
    new = list(_candidates(documents, outcome))
    old = list(_candidates(old_documents or [], outcome))
    if old_documents is not None and not outcome.unjudged:
        new, old = new or _defaults(documents, old_documents), old or _defaults(old_documents, documents)
    namesakes = defaultdict(list)
    for each in old:
        namesakes[_name(each.obj)].append(each.obj)
    previous = [_previous(candidate.obj, namesakes[_name(candidate.obj)]) for candidate in new]
    for candidate, old_obj in zip(new, previous, strict=True):
        _judge(candidate, old_obj, settings, outcome)
    if new and old_documents and not any(previous):
        note = "--old has no object of this kind and name, so it is judged as new"
        outcome.notices.append((_place(new[0].document), note))
    outcome.findings = _in_file_order(outcome.findings, documents)
    return outcome


def _judge(candidate: _Candidate, old: Obj | None, settings: Settings, outcome: Outcome) -> None:
    document, obj, source, path, is_values = candidate
    if is_values and (allowed := objects.dig(old, "metadata", "annotations", names.ALLOW)):
        obj = obj | {"metadata": obj["metadata"] | {"annotations": {names.ALLOW: allowed}}}  # Helm leaves it there.
    verdict = engine.judge(obj, old, settings)
    outcome.checked += 1
    outcome.unjudged += not verdict.is_complete
    outcome.notices += [(_place(document, path), notice) for notice in verdict.notices]
    for finding in verdict.findings:
        placed = replace(finding, path=source(finding.path))
        if path and charts.PLACEHOLDER.search(finding.value):  # What wraps it fills that in.
            _skip(document, wrappers.Unjudged(placed.path, f"{placed.field} is a template"), outcome)
        else:
            outcome.findings.append(Located(_place(document, placed.path), obj, placed))


def _candidates(documents: list[Document], outcome: Outcome) -> Iterator[_Candidate]:
    for document, found in contents.of(documents):
        if isinstance(found, wrappers.Unjudged):
            _skip(document, found, outcome)
        elif isinstance(found, wrappers.Resource):
            yield _Candidate(document, found.obj, found.path.__add__, found.path)
        else:
            try:
                yield from _rendered(document, found)
            except fields.UnknownShape as error:
                outcome.skip(_place(document, error.path), f"gpuguard cannot judge these Helm values: {error}")


def _rendered(document: Document, values: charts.Values) -> list[_Candidate]:
    return [_Candidate(document, *each, contents.path_of(values), is_values=True) for each in values.render()]


def _skip(document: Document, unjudged: wrappers.Unjudged, outcome: Outcome) -> None:
    outcome.skip(_place(document, unjudged.path), contents.not_judged(document, unjudged))


def _defaults(documents: list[Document], other_side: list[Document]) -> list[_Candidate]:
    """Of two versions of a values file, one may set nothing that we know. It then means the chart's defaults."""
    if len(documents) != 1 or len(other_side) != 1 or documents[0].obj.get("kind") != other_side[0].obj.get("kind"):
        return []
    if contents.of(documents):
        return []
    others = (found for _, found in contents.of(other_side) if isinstance(found, charts.Values))
    return [each for values in others for each in _rendered(documents[0], values._replace(values={}))]


def _name(obj: Obj) -> tuple[str, str]:
    return obj["kind"], str(objects.name(obj))


def _previous(new: Obj, namesakes: list[Obj]) -> Obj | None:
    """A manifest may leave its namespace to `kubectl -n`."""
    namespace = objects.namespace(new)
    return next((old for old in namesakes if not namespace or objects.namespace(old) in ("", namespace)), None)


def _in_file_order(findings: list[Located], documents: list[Document]) -> list[Located]:
    unique = {(each.place, each.finding): each for each in findings}  # A chart may give one value to two objects.
    order = {document.file: index for index, document in enumerate(documents)}
    return sorted(unique.values(), key=lambda each: (order[each.place.file], each.place.line))


def _place(document: Document, path: fields.Path = ()) -> Place:
    return Place(document.file, document.line(path))
