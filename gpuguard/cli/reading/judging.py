"""The rules applied to files: each object in them is paired with its old version, and each finding with its line."""

import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gpuguard.admission.rules import blanks, catalogue, charts, engine, wrappers
from gpuguard.admission.rules.verdicts import Finding, Verdict, printable
from gpuguard.api import names
from gpuguard.api.settings import Settings
from gpuguard.basics import fields, helm, objects
from gpuguard.basics.objects import Obj
from gpuguard.cli.reading import contents
from gpuguard.cli.reading.manifests import Document, Unreadable

_Given = wrappers.Resource | charts.Values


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
        notice = (place, printable(note))
        if notice not in self.notices[-blanks.MAX_BLANKS :]:  # A chart may give one value to two objects.
            self.notices.append(notice)
            self.unjudged += 1


@dataclass
class _Candidate:
    """An object to judge, and what a file says of it."""

    document: Document
    found: _Given
    source: Callable[[fields.Path], fields.Path] = lambda path: path
    """Where in what the file says a field of the object is."""
    guesses: list[Obj] = field(default_factory=list)
    """The object; or several, if placeholders can be filled in several ways."""
    blanks: list[fields.Path] = field(default_factory=list)
    earlier: list["_Candidate"] = field(default_factory=list)
    """What it replaces, if the document is a plan."""

    @property
    def given(self) -> Obj:
        return self.found.values if isinstance(self.found, charts.Values) else self.found.obj

    def add(self, obj: Obj) -> None:
        guesses, filled = blanks.guesses(obj, blanks.rules_reading(obj))
        self.guesses = [*self.guesses, *guesses][: blanks.MAX_GUESSES]
        self.blanks += map(self.source, filled)


def judge(documents: list[Document], old_documents: list[Document] | None, settings: Settings) -> Outcome:
    outcome = Outcome()
    new = list(_candidates(documents, outcome))
    old = list(_candidates(old_documents or [], outcome))
    if old_documents is not None and not outcome.unjudged:
        new, old = new or _defaults(documents, old_documents), old or _defaults(old_documents, documents)
    namesakes = defaultdict(list)
    for each in old:
        namesakes[_name(each)].append(each)
    previous = [_previous(candidate, [*namesakes[_name(candidate)], *candidate.earlier]) for candidate in new]
    for candidate, old_candidate in zip(new, previous, strict=True):
        _judge(candidate, old_candidate, settings, outcome)
    if new and old_documents and not any(previous):
        note = "--old has no object of this kind and name, so it is judged as new"
        outcome.notices.append((_place(new[0].document), note))
    outcome.findings = _in_file_order(outcome.findings, documents)
    return outcome


def _judge(candidate: _Candidate, old: _Candidate | None, settings: Settings, outcome: Outcome) -> None:
    document, found, given = candidate.document, candidate.found, candidate.given
    is_resource = isinstance(found, wrappers.Resource)
    lacks_base = found.is_fragment and not (is_resource and old)
    start, unknown = contents.path_of(found), list(candidate.blanks)
    is_incomplete = lacks_base and is_resource

    outcome.checked += 1
    verdicts = [_verdict(candidate, guess, old, settings) for guess in candidate.guesses]
    outcome.unjudged += not all(verdict.is_complete for _, verdict in verdicts)
    notices = dict.fromkeys(notice for _, verdict in verdicts for notice in verdict.notices)
    outcome.notices += [(_place(document, start), notice) for notice in notices]
    for obj, verdict in verdicts:
        for finding in verdict.findings:
            partner = catalogue.RULES[finding.rule].pairs_with
            about = [candidate.source(path) for path in (finding.path, partner) if path]
            templated = [blank for path in about if (blank := blanks.blank_at(given, path))]
            if templated:
                unknown += templated
            elif lacks_base and not all(blanks.is_stated(given, path) for path in about):
                is_incomplete = True
            else:
                path = _in_document(found, candidate.source(finding.path))
                outcome.findings.append(Located(_place(document, path), obj, replace(finding, path=path)))

    _skip_blanks(document, found, unknown, outcome)
    if is_incomplete:
        outcome.skip(_place(document, start), _fragment_note(candidate))
    if isinstance(found, charts.Values) and not found.has_known_defaults:
        unknown_defaults = f"the defaults of chart version {found.version[:64]} are unknown"
        reason = f"{unknown_defaults}, so those of {found.release} stood in"
        _skip(document, wrappers.Unjudged(start, reason), outcome)


def _verdict(candidate: _Candidate, obj: Obj, old: _Candidate | None, settings: Settings) -> tuple[Obj, Verdict]:
    """The object as it would be written, and the mildest verdict that the old object's placeholders allow."""
    verdicts = []
    for before in old.guesses if old else [None]:
        written = obj
        if isinstance(candidate.found, charts.Values):
            if allowed := objects.dig(before, "metadata", "annotations", names.ALLOW):  # Helm leaves it there.
                written = obj | {"metadata": obj["metadata"] | {"annotations": {names.ALLOW: allowed}}}
        elif before and candidate.found.is_fragment:
            written = helm.over(before, obj)
        verdicts.append((written, engine.judge(written, before, settings)))
    return min(verdicts, key=lambda each: (sum(f.action == "deny" for f in each[1].findings), len(each[1].findings)))


def _fragment_note(candidate: _Candidate) -> str:
    note = "not judged in full: it is merged with settings that are elsewhere"
    if isinstance(candidate.found, charts.Values):
        return f"{note}. Run: helm template CHART -f VALUES | gpuguard check"
    file = shlex.quote(candidate.document.file)
    return f"{note}. Run: {shlex.join(_get_live(candidate.given))} | gpuguard check --old - {file}"


def _get_live(obj: Obj) -> tuple[str, ...]:
    return ("kubectl", "get", f"{obj['kind'].lower()}.{obj['apiVersion'].partition('/')[0]}", "-A", "-o", "yaml")


def _skip_blanks(document: Document, found: _Given, paths: list[fields.Path], outcome: Outcome) -> None:
    renderer = _get_live(found.obj) if isinstance(found, wrappers.Resource) else ()
    for path in dict.fromkeys(_in_document(found, blank) for blank in paths):
        _skip(document, wrappers.Unjudged(path, f"{fields.dotted(path)} is a template", renderer=renderer), outcome)


def _candidates(documents: list[Document], outcome: Outcome) -> Iterator[_Candidate]:
    for document, found, earlier in contents.items_in(documents):
        for candidate in _objects(document, found, outcome):
            candidate.earlier = [old for each in earlier for old in _objects(document, each, Outcome())]
            yield candidate


def _objects(document: Document, found: wrappers.Found, outcome: Outcome) -> list[_Candidate]:
    """The resource itself, or what the chart makes of the values."""
    if isinstance(found, wrappers.Unjudged):
        _skip(document, found, outcome)
        return []
    if isinstance(found, wrappers.Resource):
        candidate = _Candidate(document, found)
        candidate.add(found.obj)
        return [candidate]
    book, release = found.book, found.release
    guesses, filled = blanks.guesses(found.values, [lambda values: book.render(values, release)])
    by_kind: dict[str, _Candidate] = {}
    try:
        for obj, source in (rendered for values in guesses for rendered in book.render(values, release)):
            by_kind.setdefault(obj["kind"], _Candidate(document, found, source, blanks=list(filled))).add(obj)
    except fields.UnknownShape as error:
        misfit = fields.UnknownShape(_in_document(found, error.path), error.expected)
        outcome.skip(_place(document, misfit.path), f"gpuguard cannot judge these Helm values: {misfit}")
        return []
    if not by_kind:
        _skip_blanks(document, found, filled, outcome)
    return list(by_kind.values())


def _in_document(found: _Given, path: fields.Path) -> fields.Path:
    return found.origin((*found.path, *path)) if isinstance(found, charts.Values) else (*found.path, *path)


def _skip(document: Document, unjudged: wrappers.Unjudged, outcome: Outcome) -> None:
    outcome.skip(_place(document, unjudged.path), contents.not_judged(document, unjudged))


def _defaults(documents: list[Document], other_side: list[Document]) -> list[_Candidate]:
    """Of two versions of a values file, one may set nothing that we know. It then means the chart's defaults."""
    if len(documents) != 1 or len(other_side) != 1 or documents[0].obj.get("kind") != other_side[0].obj.get("kind"):
        return []
    if contents.items_in(documents):
        return []
    others = (item.found for item in contents.items_in(other_side) if isinstance(item.found, charts.Values))
    return [each for values in others for each in _objects(documents[0], values._replace(values={}), Outcome())]


def _name(candidate: _Candidate) -> tuple[str, str]:
    return candidate.guesses[0]["kind"], str(objects.name(candidate.guesses[0]))


def _previous(new: _Candidate, olds: list[_Candidate]) -> _Candidate | None:
    """A manifest may leave its namespace to `kubectl -n`."""
    namespace = objects.namespace(new.guesses[0])
    namesakes = (old for old in olds if _name(old) == _name(new))
    for old in namesakes:
        if not namespace or objects.namespace(old.guesses[0]) in ("", namespace):
            return old
    return None


def _in_file_order(findings: list[Located], documents: list[Document]) -> list[Located]:
    unique = {(each.place, each.finding): each for each in findings}  # A chart may give one value to two objects.
    order = {document.file: index for index, document in enumerate(documents)}
    return sorted(unique.values(), key=lambda each: (order[each.place.file], each.place.line))


def _place(document: Document, path: fields.Path = ()) -> Place:
    return Place(document.file, document.line(path))
