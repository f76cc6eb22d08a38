"""Finding a vendor's Helm values in a document, so that they are judged as the objects that they become."""

from collections.abc import Iterator
from typing import NamedTuple

from vendors import RULEBOOKS, objects
from vendors.fields import Path, UnknownShape
from vendors.objects import Obj
from vendors.rules import Rendered, Rulebook

_CARRIERS = {"HelmRelease": ("spec", "values"), "Application": ("spec", "source", "helm", "valuesObject")}


class Values(NamedTuple):
    book: Rulebook
    path: Path
    """Where in the document they are."""
    values: Obj

    def render(self) -> list[Rendered]:
        """Each object's `source` gives a path in the whole document. Raises UnknownShape."""
        try:
            return [self._placed(rendered) for rendered in self.book.render(self.values)]
        except UnknownShape as error:
            raise UnknownShape((*self.path, *error.path), error.expected) from error

    def _placed(self, rendered: Rendered) -> Rendered:
        return Rendered(rendered.obj, lambda path: (*self.path, *rendered.source(path)))


def values_in(document: Obj) -> Iterator[Values]:
    """Those of a values file, of a subchart in one, of a Flux HelmRelease or of an Argo CD Application."""
    root = _CARRIERS.get(str(document["kind"])) if "kind" in document else ()
    if root is None or not isinstance(values := objects.dig(document, *root), dict):
        return
    subcharts = [((*root, key), value) for key, value in values.items() if "gpu-operator" in key]
    for path, candidate in [(root, values), *subcharts]:
        if isinstance(candidate, dict):
            yield from (Values(book, path, candidate) for book in RULEBOOKS.values() if book.owns_values(candidate))
