"""What files hold of ours, for `check` and `plan` alike, and what to say of the rest that only looks like it."""

import functools
import itertools
import shlex
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gpuguard.admission.rules import charts, wrappers
from gpuguard.admission.rules.charts import Chart, Values
from gpuguard.admission.rules.wrappers import Found, Resource, Unjudged
from gpuguard.basics import fields, objects
from gpuguard.basics.objects import Obj
from gpuguard.cli.reading import kustomize, manifests, plans, trees, versions
from gpuguard.cli.reading.manifests import Document


class Item(NamedTuple):
    document: Document
    found: Found
    earlier: tuple[Found, ...] = ()
    """What it replaces, if the document is a plan."""


class Edited(NamedTuple):
    document: Document
    path: fields.Path
    obj: Obj
    """A resource, or a chart's values."""


def items_in(documents: list[Document]) -> list[Item]:
    budgets: dict[str, trees.Budget] = defaultdict(trees.Budget)
    held = [_items_in(document, budgets[document.file]) for document in documents]

    # A release may take values from another document, which then is known to hold values for its chart and version.
    wanting: dict[str, list[Item]] = defaultdict(list)
    for item in itertools.chain(*held):
        if isinstance(item.found, Unjudged) and item.found.needs:
            wanting[_plain_name(item.found.needs)].append(item)
    supplied = set()
    for index, document in enumerate(documents if wanting else ()):
        wants = [item for name in _names_of(document) for item in wanting[name] if item.document is not document]
        needs = [item.found for item in wants if isinstance(item.found, Unjudged)]
        releases = {(each.version, each.is_layer): each for each in needs}
        reread = [item for release in releases.values() for item in _items_in(document, trees.Budget(), release)]
        # A release beside it may have the same name, and values of its own.
        if "spec" not in document.obj and any(isinstance(item.found, Values) for item in reread):
            held[index] = reread
            supplied |= {(id(item.document), item.found.path) for item in wants}

    patches = kustomize.Patches(documents)
    items = []
    for document, found in zip(documents, held, strict=True):
        if found and (folder := patches.applier_of(document.file)):
            found = [Item(document, Unjudged((), wrappers.PATCH, renderer=("kubectl", "kustomize", folder)))]
        for item in found:
            if not isinstance(item.found, Unjudged) or (id(document), item.found.path) not in supplied:
                items.append(item)
            elif item.found.is_layer:
                reason = f"the values in {item.found.needs} are merged with others, and each part was read by itself"
                items.append(Item(document, Unjudged(item.found.path, reason)))
    return _with_versions(items, documents)


def to_plan(documents: list[Document]) -> tuple[list[Edited], list[str]]:
    """What `check` would judge, with the values that no rule reads; and a sentence for each thing left out."""
    items = defaultdict(list)
    for document, found, _ in items_in(documents):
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
                edited.append(Edited(document, found.path, found.obj))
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


def _with_versions(items: list[Item], documents: list[Document]) -> list[Item]:
    """Values with no version beside them take the one that their folder names. One that is unknown is always told."""
    named = [(document, *each) for document in documents for each in versions.asked_for(document.obj)]
    in_folder = defaultdict(set)
    for document, _, version in named:
        in_folder[Path(document.file).parent].add(version)

    def with_version(item: Item) -> Item:
        values = item.found
        if not isinstance(values, Values) or values.version:
            return item
        nearby = in_folder[Path(item.document.file).parent]
        fitting = [each for each in nearby if versions.books_knowing(each) in ([], [values.book])]
        return item._replace(found=values._replace(version=fitting[0])) if len(fitting) == 1 else item

    items = [with_version(item) for item in items]
    told = {item.found.version for item in items if not isinstance(item.found, Resource)}
    return items + [
        Item(document, Unjudged(path, f"the defaults of chart version {version[:64]} are unknown"))
        for document, path, version in named
        if version not in told and not versions.books_knowing(version)
    ]


def _items_in(document: Document, budget: trees.Budget, needed_by: Unjudged | None = None) -> list[Item]:
    find = functools.partial(wrappers.find, parse=functools.partial(_parse, document, budget))
    items: list[Item] = []
    try:
        is_plan = False
        for change in plans.changes_in(document.obj):
            before, after = (list(find(state.obj, at=state.path)) for state in (change.before, change.after))
            is_ours = bool(before or after) or charts.named_in(change.after.obj, Chart.UNKNOWN) is Chart.OURS
            is_plan |= is_ours
            if is_ours and change.is_undecided:
                items.append(Item(document, Unjudged(change.after.path, "the plan has yet to compute these settings")))
            elif change.after.obj:
                earlier = tuple(before or _nothing_set(after, change.before))
                items += [Item(document, each, earlier) for each in after or _nothing_set(before, change.after)]
        if not is_plan:
            items += (Item(document, each) for each in find(document.obj, needed_by=needed_by))
    except trees.TooLarge as error:
        items.append(Item(document, Unjudged((), f"the text in this file holds too much: {error}", is_slip=True)))
    return items


def _nothing_set(other_side: list[Found], state: plans.State) -> list[Found]:
    """A release that sets nothing on one side of a change has the chart's defaults there."""
    releases = [each for each in other_side if isinstance(each, Values)] if state.obj else []
    version = charts.version_in(state.obj, "")
    return [Values(each.book, state.path, {}, version=version) for each in releases[:1]]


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


def _plain_name(reference: str) -> str:
    """Without the folders that only say where to start from, such as `..` and Argo CD's `$values`."""
    *folders, name = reference.split("/")
    return "/".join([*(folder for folder in folders if folder.strip(".") and folder[0] != "$"), name])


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
