"""Which differences between two pod templates matter, and which are cosmetic.

Nothing here changes its arguments. Results share their unchanged parts with them, so treat both as read-only.
"""

import re
from collections.abc import Collection

from gpuguard.api import names
from gpuguard.basics import objects
from gpuguard.basics.objects import Obj
from gpuguard.cluster import build_cache

# Kubernetes gives DaemonSet pods only the NoExecute forms of these.
NODE_DOWN_TOLERATIONS = tuple(
    {"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in objects.NODE_DOWN_TAINT_KEYS
)
TOLERATIONS = (*NODE_DOWN_TOLERATIONS, {"key": names.FENCE_TAINT["key"], "operator": "Exists", "effect": "NoSchedule"})

RESTARTED_AT = "kubectl.kubernetes.io/restartedAt"

# These are changed in order to restart a pod, or take effect only in a new one.
_NEVER_BOOKKEEPING = re.compile(r"restarted-?at|checksum|network|\bcni\b", re.IGNORECASE)


def essence(template: Obj, bookkeeping_keys: Collection[str]) -> Obj:
    """A DaemonSet's or a ControllerRevision's pod template, without bookkeeping and without what we add."""
    metadata = dict(template.get("metadata") or {})
    for field in ("labels", "annotations"):
        metadata[field] = {
            key: value
            for key, value in (metadata.get(field) or {}).items()
            if key not in bookkeeping_keys or _NEVER_BOOKKEEPING.search(key)
        }
    spec = dict(build_cache.stripped(template).get("spec") or {})
    spec["tolerations"] = [toleration for toleration in tolerations(template) if toleration not in TOLERATIONS]
    if not spec["tolerations"]:
        del spec["tolerations"]
    # Dropping what is empty also drops the null creationTimestamp that servers before 1.34 write.
    return {"metadata": {field: value for field, value in metadata.items() if value}, "spec": spec}


def is_cosmetic(old: Obj, new: Obj, bookkeeping_keys: Collection[str]) -> bool:
    """Whether a pod made from `old` is as good as one made from `new`."""
    if RESTARTED_AT not in objects.annotations(new):  # Operators drop it as they rewrite, which asks for no restart.
        old = without_restart(old)
    return essence(old, bookkeeping_keys) == essence(new, bookkeeping_keys)


def without_restart(template: Obj) -> Obj:
    """The template as it was before `kubectl rollout restart`."""
    annotations = objects.without(dict(objects.annotations(template)), RESTARTED_AT)
    return template | {"metadata": (template.get("metadata") or {}) | {"annotations": annotations}}


def bookkeeping_of(daemon_set: Obj, configured: Collection[str]) -> list[str]:
    """The configured keys, less those by which this DaemonSet selects its pods."""
    selector = objects.dig(daemon_set, "spec", "selector", default={})
    selecting = {
        *(selector.get("matchLabels") or ()),
        *(term["key"] for term in selector.get("matchExpressions") or ()),
    }
    return [key for key in configured if key not in selecting]


def tolerations(template: Obj) -> list[Obj]:
    found: list[Obj] = objects.dig(template, "spec", "tolerations", default=[])
    return found


def missing_tolerations(template: Obj, wanted: Collection[Obj] = TOLERATIONS) -> list[Obj]:
    """Those of our tolerations whose taint the template does not tolerate yet."""
    present = tolerations(template)
    return [dict(ours) for ours in wanted if not objects.tolerates(present, ours)]


def of_revision(revision: Obj) -> Obj:
    """A ControllerRevision's template, as the DaemonSet had it."""
    return objects.without(objects.dig(revision, "data", "spec", "template", default={}), "$patch")


def with_unknown_image(template: Obj) -> Obj:
    """Stands in for a template of which all that is known is that it was not this one."""
    first, *others = template["spec"]["containers"]
    return template | {"spec": template["spec"] | {"containers": [first | {"image": ""}, *others]}}
