"""What files hold of ours, for `check` and `plan` alike, and what to say of the rest that only looks like it."""

import functools
import shlex
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from basics import fields, objects
from basics.objects import Obj
from cli.reading import kustomize, manifests, trees
from cli.reading.manifests import Document
from policy.admission.rules import charts, wrappers
from policy.admission.rules.charts import Values
from policy.admission.rules.wrappers import Found, Resource, Unjudged


class Item(NamedTuple):
    document: Document
    found: Found


class Edited(NamedTuple):
    document: Document
    path: fields.Path
    obj: Obj
    """A resource, or a chart's values."""


def of(documents: list[Document]) -> list[Item]:
    budgets: dict[str, trees.Budget] = defaultdict(trees.Budget)
    patches = kustomize.Patches(documents)
    items = []
    for document in documents:
        found = _found_in(document, budgets[document.file])
        if found and (folder := patches.applier_of(document.file)):
            found = [Unjudged((), wrappers.PATCH, renderer=("kubectl", "kustomize", folder))]
        items += [Item(document, each) for each in found]
    supplied = {name for item in items if isinstance(item.found, Values) for name in _names_of(item.document)}
    return [item for item in items if not _is_supplied(item.found, supplied)]


def to_plan(documents: list[Document]) -> tuple[list[Edited], list[str]]:
    """What `check` would judge, with the values that no rule reads; and a sentence for each thing left out."""
    items = defaultdict(list)
    for document, found in of(documents):
        items[id(document)].append(found)
    edited, left_out = [], []
    for document in documents:
        if not items[id(document)] and charts.is_mostly_sections(document.obj):
            edited.append(Edited(document, (), document.obj))
        for found in items[id(document)]:
            if isinstance(found, Values):
                own = {key: value for key, value in found.values.items() if key in found.book.sections}
                edited.append(Edited(document, path_of(found), own))
            elif isinstance(found, Resource):
                edited.append(Edited(document, *found))
            else:
                advice = not_judged(document, found, then="gpuguard plan -f -")
                left_out.append(f"{document.file}:{document.line(found.path)}: {advice}")
    return edited, left_out


def not_judged(document: Document, unjudged: Unjudged, then: str = "gpuguard check") -> str:
    if unjudged.is_slip:
        return f"not judged: {unjudged.reason}"
    return f"not judged: {unjudged.reason}. Run: {shlex.join(unjudged.renderer or _renderer(document))} | {then}"


def path_of(found: Found) -> fields.Path:
    return found.origin(found.path) if isinstance(found, Values) else found.path


def _found_in(document: Document, budget: trees.Budget) -> list[Found]:
    found: list[Found] = []
    try:
        found += wrappers.find(document.obj, functools.partial(_parse, document, budget))
    except trees.TooLarge as error:
        found.append(Unjudged((), f"the text in this file holds too much: {error}", is_slip=True))
    return found


def _parse(document: Document, budget: trees.Budget, path: fields.Path, text: str) -> Any:
    try:
        roots = manifests.trees_in(text, budget)
    except trees.TooLarge:
        raise
    except trees.Refused as error:
        raise wrappers.NotData(str(error).partition(";")[0]) from error
    whole = roots[0] if len(roots) == 1 else trees.sequence(roots, 1)
    document.texts[path] = whole
    return whole.value


def _names_of(document: Document) -> Iterator[str]:
    """By which a release may refer to the values in it."""
    if isinstance(name := objects.dig(document.obj, "metadata", "name"), str):
        yield name
    parts = Path(document.file).absolute().parts
    yield from ("/".join(parts[start:]) for start in range(len(parts)))


def _is_supplied(found: Found, supplied: set[str]) -> bool:
    if not isinstance(found, Unjudged) or not found.needs:
        return False
    return "/".join(part for part in found.needs.split("/") if part.strip(".") and part[0] != "$") in supplied


def _renderer(document: Document) -> tuple[str, ...]:
    obj, name = document.obj, str(objects.dig(document.obj, "metadata", "name", default="NAME"))
    if kustomize.is_kustomization(document):
        return ("kubectl", "kustomize", str(Path(document.file).parent))
    if "op" in obj:
        return ("kubectl", "patch", "--local", "-f", "BASE", "--type=json", "--patch-file", document.file, "-oyaml")
    folder = str(objects.dig(obj, "spec", "path", default="."))
    commands = {
        "Application": ("argocd", "app", "manifests", name),
        "ApplicationSet": ("argocd", "appset", "generate", document.file, "-o", "yaml"),
        "Kustomization": ("flux", "build", "kustomization", name, "--path", folder),
    }
    return commands.get(str(obj.get("kind")), ("helm", "template", "CHART", "-f", "VALUES"))
