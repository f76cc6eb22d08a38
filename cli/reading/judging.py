"""The rules applied to files: each object in them is paired with its old version, and each finding with its line."""

import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from cli.reading.manifests import Document, Unreadable
from policy import names
from policy.rules import catalogue, charts, engine
from policy.rules.verdicts import Finding, printable
from policy.settings import Settings
from vendors import fields, objects
from vendors.base import Kind
from vendors.objects import Obj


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

    @property
    def exit_code(self) -> int:
        return 2 if self.errors else int(any(each.finding.action == "deny" for each in self.findings))


class _Candidate(NamedTuple):
    document: Document
    obj: Obj
    source: Callable[[fields.Path], fields.Path] | None = None
    """Set for an object that comes from Helm values."""


def judge(documents: list[Document], old_documents: list[Document] | None, settings: Settings) -> Outcome:
    outcome = Outcome()
    new = list(_candidates(documents, outcome))
    old = list(_candidates(old_documents or [], outcome))
    if old_documents is not None:
        new, old = new or _defaults(documents, old_documents), old or _defaults(old_documents, documents)
    previous = [_previous(candidate, old) for candidate in new]
    for candidate, old_obj in zip(new, previous, strict=True):
        _judge(candidate, old_obj, settings, outcome)
    if new and old_documents is not None and not any(previous):
        note = "--old has no object of this kind and name, so it is judged as new"
        outcome.notices.append((_place(new[0].document), note))
    outcome.findings = _in_file_order(outcome.findings, documents)
    return outcome


def _judge(candidate: _Candidate, old: Obj | None, settings: Settings, outcome: Outcome) -> None:
    document, obj, source = candidate
    if source and (allowed := objects.dig(old, "metadata", "annotations", names.ALLOW)):
        obj = obj | {"metadata": obj["metadata"] | {"annotations": {names.ALLOW: allowed}}}  # Helm leaves it there.
    verdict = engine.judge(obj, old, settings)
    outcome.checked += 1
    outcome.notices += [(_place(document), notice) for notice in verdict.notices]
    for finding in verdict.findings:
        placed = replace(finding, path=source(finding.path)) if source else finding
        outcome.findings.append(Located(_place(document, placed.path), obj, placed))


def _candidates(documents: list[Document], outcome: Outcome) -> Iterator[_Candidate]:
    for document in documents:
        if catalogue.kind_of(document.obj):
            yield _Candidate(document, document.obj)
        elif meant := _meant_kind(document.obj):
            note = f"not judged; did you mean `apiVersion: {meant.api_version}` and `kind: {meant.kind}`?"
            outcome.notices.append((_place(document), note))
        for values in charts.values_in(document.obj):
            try:
                yield from (_Candidate(document, *rendered) for rendered in values.render())
            except fields.UnknownShape as error:
                note = printable(f"gpuguard cannot judge these Helm values: {error}")
                outcome.notices.append((_place(document, error.path), note))


def _meant_kind(obj: Obj) -> Kind | None:
    """The kind of ours that the object would be, but for a missing apiVersion or a slip in spelling."""

    def letters(text: object) -> str:
        return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", str(text)))).casefold()

    name, api_version = letters(obj.get("kind")), letters(obj.get("apiVersion") or "")
    alike = (kind for kind in catalogue.KINDS if letters(kind.kind) == name)
    return next((kind for kind in alike if api_version in ("", letters(kind.api_version))), None)


def _defaults(documents: list[Document], other_side: list[Document]) -> list[_Candidate]:
    """Of two versions of a values file, one may set nothing that we know. It then means the chart's defaults."""
    if len(documents) != 1 or len(other_side) != 1 or documents[0].obj.get("kind") != other_side[0].obj.get("kind"):
        return []
    if any(charts.values_in(documents[0].obj)):
        return []
    stock = (values._replace(values={}) for values in charts.values_in(other_side[0].obj))
    return [_Candidate(documents[0], *rendered) for values in stock for rendered in values.render()]


def _previous(candidate: _Candidate, old: list[_Candidate]) -> Obj | None:
    return next((each.obj for each in old if _is_same(each.obj, candidate.obj)), None)


def _is_same(old: Obj, new: Obj) -> bool:
    """A manifest may leave its namespace to `kubectl -n`."""
    namespaces = {objects.namespace(old), objects.namespace(new)} - {""}
    return old["kind"] == new["kind"] and objects.name(old) == objects.name(new) and len(namespaces) <= 1


def _in_file_order(findings: list[Located], documents: list[Document]) -> list[Located]:
    unique = {(each.place, each.finding): each for each in findings}  # A chart may give one value to two objects.
    order = {document.file: index for index, document in enumerate(documents)}
    return sorted(unique.values(), key=lambda each: (order[each.place.file], each.place.line))


def _place(document: Document, path: fields.Path = ()) -> Place:
    return Place(document.file, document.line(path))
