"""A chart's version that is written apart from its values: in a Chart.yaml, a chart's source or a release with none."""

from collections.abc import Iterator
from typing import Any

from gpuguard.admission.rules import charts, wrappers
from gpuguard.basics import helm, objects
from gpuguard.basics.fields import Path
from gpuguard.basics.objects import Obj
from gpuguard.cli.reading import plans
from gpuguard.vendors import RULEBOOKS
from gpuguard.vendors.rules import Rulebook


def asked_for(document: Obj) -> list[tuple[Path, str]]:
    """Each version of an operator's chart that the document names. A plan also names those that it replaces."""
    return [] if any(plans.changes_in(document)) else list(_named_in(document, ()))


def books_knowing(version: str) -> list[Rulebook]:
    """The vendors whose defaults are known for this version. Their charts have like names, and unlike versions."""
    release = helm.release(version)
    return [book for book in RULEBOOKS.values() if release and book.releases[0] <= release <= book.releases[1]]


def _named_in(value: Any, path: Path) -> Iterator[tuple[Path, str]]:
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _named_in(item, (*path, index))
    elif isinstance(value, dict) and not wrappers.is_unwanted(value):
        if version := _version_of_our_chart(value, path):
            yield path, version
        for key in value:
            if key != "status":
                yield from _named_in(value[key], (*path, key))


def _version_of_our_chart(mapping: Obj, path: Path) -> str:
    is_in_a_list_of_charts = path[-2:-1] in (("dependencies",), ("helmCharts",))
    if is_in_a_list_of_charts:
        chart, version = mapping.get("name"), mapping.get("version")
    elif str(mapping.get("url")).startswith("oci://"):
        chart, version = mapping["url"], objects.dig(mapping, "ref", "semver") or objects.dig(mapping, "ref", "tag")
    else:
        chart, version = mapping.get("chart"), charts.version_in(mapping, "")
    is_ours = isinstance(chart, str) and charts.OPERATOR.search(chart.rpartition("/")[2])
    return str(version) if is_ours and version else ""
