"""What the files given to `plan` would make of the cluster's objects."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import orjson

from gpuguard.admission.rules import catalogue, wrappers
from gpuguard.basics import helm, objects
from gpuguard.basics.objects import Obj
from gpuguard.cluster import diff, trim
from gpuguard.cluster.snapshot import POLICY
from gpuguard.rollout.in_memory import NEWEST
from gpuguard.vendors import ADVISORS, VENDORS
from gpuguard.vendors.base import Resources

MISSHAPEN = (TypeError, AttributeError, KeyError)
"""What reading an edit raises when it has a shape that the API server's schema would refuse."""
UNFORESEEN = (
    "This plan assumes the installed chart. A new chart or operator may drain every node once, even with the same "
    "driver. To see first, set approval: Manual, upgrade, and plan again"
)

_CHART = "helm.sh/chart"
_TYPES = {str: "text, in quotes", bool: "true or false", dict: "a mapping", list: "a list"}


class Unplannable(Exception):
    pass


class Edit(NamedTuple):
    old: Obj | None
    new: Obj
    caveat: str | None = None


def asked_by(document: Obj, live: Resources) -> Iterator[Edit]:
    """`live` has whole objects, as the API server returns them. A document that is none of ours gives nothing."""
    for edit in _edits(document, live):
        if edit.old and edit.new["kind"] != POLICY:  # The rules judge a policy's shape.
            _check_types(edit.old.get("spec"), edit.new["spec"], "spec")
        yield edit


def _edits(document: Obj, live: Resources) -> Iterator[Edit]:
    if catalogue.kind_of(document):
        yield _applied(document, live)
        return
    found = [each.values for each in wrappers.values_in(document)]
    for values in found or ([] if "kind" in document else [document]):
        for name, vendor in VENDORS.items():
            for owner in vendor.owners(live):
                if spec := ADVISORS[name].from_values(values, owner):
                    new = owner | {"spec": helm.over(owner.get("spec", {}), spec)}
                    caveats = (ADVISORS[name].values_caveat(values), UNFORESEEN)  # Values do not name their chart.
                    yield Edit(owner, new, ". ".join(filter(None, caveats)))


def _applied(document: Obj, live: Resources) -> Edit:
    """As `kubectl apply` would leave it. A copy from `kubectl get` is whole, so what it lacks was taken out."""
    kind, name, spec = document["kind"], objects.name(document), document.get("spec") or {}
    annotations = objects.dig(document, "metadata", "annotations", default={})
    if not name or not isinstance(spec, dict) or not isinstance(annotations, dict):
        raise Unplannable(f"a {kind} needs a metadata.name, and mappings for its spec and annotations")
    same = [obj for obj in live.get(kind, {}).values() if _names(document, obj)]
    if len(same) > 1:
        raise Unplannable(f"several namespaces have a {kind} named {name}; give metadata.namespace")
    if not same and kind != POLICY:
        raise Unplannable(f"the cluster has no {kind} named {name} to edit. To judge a new one: gpuguard check FILE")
    if not same:
        metadata = {"name": name, "annotations": annotations, "creationTimestamp": NEWEST}
        return Edit(None, {"apiVersion": document["apiVersion"], "kind": kind, "metadata": metadata, "spec": spec})
    (old,) = same
    if not objects.uid(document):
        spec = helm.over(old.get("spec", {}), diff.merged(_removals(_last_applied(old), spec), spec))
    metadata = old["metadata"] | {"annotations": {**objects.annotations(old), **annotations}}
    chart = objects.dig(document, "metadata", "labels", _CHART)
    is_other_chart = kind != POLICY and chart not in (None, objects.labels(old).get(_CHART))
    return Edit(old, old | {"metadata": metadata, "spec": spec}, UNFORESEEN if is_other_chart else None)


def _names(document: Obj, obj: Obj) -> bool:
    """Namespaces count only if both have one."""
    wanted, actual = objects.namespace(document), objects.namespace(obj)
    return objects.name(document) == objects.name(obj) and (not wanted or not actual or wanted == actual)


def _check_types(old: Any, new: Any, path: str) -> None:
    """We have no schema, but the API server refuses a field that changes its type, budgets apart."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in sorted(old.keys() & new.keys()):
            _check_types(old[key], new[key], f"{path}.{key}")
    elif None not in (old, new) and type(old) is not type(new) and "maxUnavailable" not in path:
        raise Unplannable(f"{path} must be {_TYPES.get(type(old), 'a number')}")


def _last_applied(obj: Obj) -> Obj:
    try:
        spec = objects.dig(orjson.loads(objects.annotations(obj).get(trim.LAST_APPLIED, "{}")), "spec")
    except orjson.JSONDecodeError:
        return {}
    return spec if isinstance(spec, dict) else {}


def _removals(applied: Obj, spec: Obj) -> Obj:
    nested = (key for key, value in applied.items() if isinstance(value, dict) and isinstance(spec.get(key), dict))
    return dict.fromkeys(applied.keys() - spec.keys()) | {key: _removals(applied[key], spec[key]) for key in nested}
