"""An operand DaemonSet with its revisions, and what separates a pod from the current one."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property

import orjson

from gpuguard.basics import objects
from gpuguard.basics.objects import Obj
from gpuguard.cluster import diff, templates
from gpuguard.cluster.pods import Pod
from gpuguard.vendors import VENDORS
from gpuguard.vendors.base import Operand, Resources

REVISION_LABEL = "controller-revision-hash"

# The DaemonSet controller gives these to every pod.
_TOLERATED_BY_ALL = [
    {"key": f"node.kubernetes.io/{name}", "operator": "Exists"}
    for name in ("unschedulable", "disk-pressure", "memory-pressure", "pid-pressure")
]


class Change(StrEnum):
    NONE = "none"
    COSMETIC = "cosmetic"
    OPERAND = "operand"
    DISRUPTIVE = "disruptive"


@dataclass(frozen=True, eq=False)
class OperandDaemonSet:
    obj: Obj
    operand: Operand
    ignored: bool
    """It opted out. Its pods are still operands, but we never change it or replace them for being outdated."""
    revisions: Mapping[str, Obj]
    """Its ControllerRevisions, by the hash that pods carry."""
    bookkeeping_keys: tuple[str, ...]
    inherited: Mapping[str, Obj] = field(default_factory=dict)
    """The revisions of orphaned driver pods, whose place its own pods are to take."""
    returns_to: str = ""
    """While an undo holds against its template, the revision that stands in for that. See `returns`."""
    lost: frozenset[str] = frozenset()
    """The revisions that a pin names and Kubernetes no longer has. Their pods are outdated, and none can be made."""

    @cached_property
    def key(self) -> str:
        return objects.key(self.obj)

    @property
    def name(self) -> str:
        return objects.name(self.obj)

    @property
    def namespace(self) -> str:
        return objects.namespace(self.obj)

    @property
    def template(self) -> Obj:
        template: Obj = self.obj["spec"]["template"]
        return self.template_at(self.returns_to) if self.returns_to else template

    @cached_property
    def current(self) -> str | None:
        """The hash that new pods get. None until the DaemonSet controller has caught up with the template."""
        matching = (hash_ for hash_ in self.revisions if _exact(self.template_at(hash_)) == _exact(self.template))
        return max(matching, key=lambda hash_: self.revisions[hash_]["revision"], default=None)

    @cached_property
    def fingerprint(self) -> str:
        """Equal for templates that differ only cosmetically."""
        return self._fingerprint(self.template)

    @cached_property
    def fingerprints(self) -> Mapping[str, str]:
        return {
            hash_: self._fingerprint(self.template_at(hash_))
            for hash_ in (*self.lost, *self.inherited, *self.revisions)
        }

    def newest_with(self, fingerprint: str | None) -> str | None:
        """Of the revisions that differ only cosmetically, the one that stands for them all."""
        return self._newest.get(fingerprint or "")

    @cached_property
    def _newest(self) -> Mapping[str, str]:
        oldest_first = sorted(self.revisions, key=lambda hash_: self.revisions[hash_]["revision"])
        return {self.fingerprints[hash_]: hash_ for hash_ in oldest_first}

    def template_at(self, revision: str) -> Obj:
        if revision in self.lost:
            return templates.with_unknown_image(self.obj["spec"]["template"])
        return templates.of_revision(self.revisions.get(revision) or self.inherited[revision])

    def owner(self, resources: Resources) -> Obj | None:
        """The vendor's resource that it was made from. One of `extraOperands` has no vendor."""
        vendor = VENDORS.get(self.operand.vendor)
        return vendor.owner_of(self.obj, resources) if vendor else None

    def tolerates(self, taint: Obj) -> bool:
        return tolerates(self.obj, taint)

    def owns(self, pod: Pod) -> bool:
        """Any pod can name any owner, but only one of its own namespace counts."""
        is_named = pod.owner is not None and pod.owner.uid == objects.uid(self.obj)
        return is_named and pod.namespace == self.namespace

    def is_met_by(self, pod: Pod) -> bool:
        """Whether the pod is known to be as good as a new one."""
        return pod.revision in self.up_to_date

    @cached_property
    def up_to_date(self) -> frozenset[str]:
        """The revisions whose pods are as good as a new one."""
        keys = templates.bookkeeping_of(self.obj, self.bookkeeping_keys)
        return frozenset(
            hash_ for hash_ in self.revisions if templates.is_cosmetic(self.template_at(hash_), self.template, keys)
        )

    def change_for(self, pod: Pod) -> Change:
        # A revision that we have not seen may be newer than our copy of the DaemonSet, so it is not outdated.
        if self.ignored or self.current in (None, pod.revision) or pod.revision not in self.fingerprints:
            return Change.NONE
        if self.is_met_by(pod):
            return Change.COSMETIC
        return Change.DISRUPTIVE if self.operand.is_disruptive else Change.OPERAND

    def changes_since(self, revision: str) -> list[diff.Change]:
        """The real differences from a revision to the template, images first."""
        changes = diff.between(self.essence(self.template_at(revision)), self.essence(self.template))
        return sorted(changes, key=lambda change: not change.path.endswith(".image"))

    def essence(self, template: Obj) -> Obj:
        return templates.essence(template, templates.bookkeeping_of(self.obj, self.bookkeeping_keys))

    def _fingerprint(self, template: Obj) -> str:
        return hashlib.sha256(orjson.dumps(self.essence(template), option=orjson.OPT_SORT_KEYS)).hexdigest()[:12]


def tolerates(daemon_set: Obj, taint: Obj) -> bool:
    return objects.tolerates([*templates.tolerations(daemon_set["spec"]["template"]), *_TOLERATED_BY_ALL], taint)


def _exact(template: Obj) -> tuple[Obj, Obj]:
    return objects.without(template.get("metadata", {}), "creationTimestamp"), template.get("spec", {})
