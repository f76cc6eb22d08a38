"""Every rule by name: the vendors', and gpuguard's own. The names are public: never rename one."""

import difflib
from collections.abc import Iterable, Iterator
from typing import Any

from gpuguard.admission.rules import new_pools, upgraders
from gpuguard.api import spec
from gpuguard.basics import objects
from gpuguard.basics.fields import Path
from gpuguard.basics.objects import Kind, Obj
from gpuguard.cluster import diff
from gpuguard.vendors import RULEBOOKS
from gpuguard.vendors.rules import Rule, Subject, Violation, rule

POLICY = upgraders.POLICY_KIND
_DAEMON_SET = Kind("apps/v1", "DaemonSet", "daemonsets", True)
_REVISION = Kind("apps/v1", "ControllerRevision", "controllerrevisions", True)


@rule(
    "invalid-rollout-policy",
    "deny",
    POLICY,
    finds="A GPURolloutPolicy has a value that cannot work, such as an unknown time zone or a `maxUnavailable` of 0",
    consequence="nothing rolls under this policy",
    fix="correct the field as the message says",
)
def invalid_rollout_policy(subject: Subject) -> Iterator[Violation]:
    subject.spec.mapping()  # A spec that is no object is an unknown shape, not an invalid value.
    for path, value, fix in spec.problems(subject.obj):
        if value is _parent(subject.obj, path):  # For a missing field, the value given is the object that lacks it.
            yield Violation(path, None, fix)
        elif "headers" in path or ("notifications" in path and "://" in str(value)):  # Either may be a password.
            yield Violation(path, diff.MASK, fix)
        else:
            yield Violation(path, value, fix)


def _parent(obj: Obj, path: Path) -> Any:
    parent: Any = obj
    for step in path[:-1]:
        parent = parent[step]
    return parent


NEEDED_DRIVER_DELETED = Rule(
    "needed-driver-deleted",
    "deny",
    (_DAEMON_SET,),
    finds="An operator deletes a precompiled driver DaemonSet that its owner still wants and a node still matches",
    consequence="nodes lose their driver, and the operator deletes and recreates the DaemonSet in a loop",
    fix="bring back or delete the nodes that are not ready, or delete the DaemonSet yourself",
    check=lambda subject: (),  # It depends on who deletes, so the deletion guard finds it.
    on_change=True,
)

DRIVER_OWNER_DELETED = Rule(
    "driver-owner-deleted",
    "deny",
    tuple(kind for book in RULEBOOKS.values() for kind in book.upgrader_kinds),
    finds="A vendor's resource is deleted while GPU workloads run on its driver",
    consequence="the driver goes from all its nodes at once, under running jobs and past any upgrade policy",
    fix="move the GPU workloads off its nodes first",
    check=lambda subject: (),  # The deletion guard finds this one too.
    on_change=True,
)

DRIVER_DAEMON_SET_DELETED = Rule(
    "driver-daemonset-deleted",
    "deny",
    (_DAEMON_SET,),
    finds="A driver's DaemonSet is deleted under GPU workloads, or a pinned one while a change is held back",
    consequence="all its pods restart at once on the newest template, even one that is unapproved or has failed",
    fix="delete it with --cascade=orphan, which keeps its pods and its revisions",
    check=lambda subject: (),  # And this one.
    on_change=True,
)

PINNED_REVISION_DELETED = Rule(
    "pinned-revision-deleted",
    "deny",
    (_REVISION,),
    finds="A DaemonSet's earlier revision is deleted while a policy keeps nodes on it",
    consequence="each new pod on those nodes gets another revision, perhaps one that is unapproved or has failed",
    fix="finish or undo the rollout first",
    check=lambda subject: (),  # And this one.
    on_change=True,
)

OWN_RULES = (
    invalid_rollout_policy,
    upgraders.upgrader_on_under_policy,
    upgraders.policy_under_vendor_upgrader,
    upgraders.driver_change_bypasses_policy,
    new_pools.new_pool_with_failed_driver,
    NEEDED_DRIVER_DELETED,
    DRIVER_OWNER_DELETED,
    DRIVER_DAEMON_SET_DELETED,
    PINNED_REVISION_DELETED,
)
_VENDOR_RULES = [rule for book in RULEBOOKS.values() for rule in book.rules]

RULES = {rule.name: rule for rule in (*_VENDOR_RULES, *OWN_RULES)}
KINDS = tuple(
    dict.fromkeys(kind for rule in RULES.values() for kind in rule.kinds if kind not in (_DAEMON_SET, _REVISION))
)
"""The kinds whose writes are judged. Of a DaemonSet or a revision, only the deletion is."""


def kind_of(obj: Any) -> Kind | None:
    """The object's kind, if there are rules for it. The group counts: Kyverno has a ClusterPolicy too."""
    api_version, name = objects.dig(obj, "apiVersion"), objects.dig(obj, "kind")
    group = api_version.partition("/")[0] if isinstance(api_version, str) else ""
    return next((kind for kind in KINDS if kind.kind == name and kind.api_version.startswith(f"{group}/")), None)


def unknown(rule_names: Iterable[str]) -> list[str]:
    """A sentence for each name that is no rule's."""
    sentences = []
    for name in (name[:64] for name in rule_names if name not in RULES):
        close = difflib.get_close_matches(name, RULES, n=1)
        hint = f"did you mean {close[0]}?" if close else "`gpuguard rules` lists them"
        sentences.append(f"there is no rule {name!r}; {hint}")
    return sentences
