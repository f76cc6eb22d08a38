"""What admission does to keep a node on its revision: to a new pod, to a joining node and to a DaemonSet's history."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from basics import objects
from basics.objects import Obj
from policy import names
from policy.cluster import daemons, patches
from policy.cluster.nodes import NodeView
from policy.rollout import pins
from policy.rollout.policies import Policy

DEFAULT_HISTORY = 10
SPARE_HISTORY = 5  # For changes made while the webhook is down.

# A pod counts as updated if either this or its revision is the DaemonSet's. No DaemonSet has generation 0.
_NO_GENERATION = {"pod-template-generation": "0"}
# Where a pod may go follows the current template, and an earlier service account may be gone.
_ALWAYS_CURRENT = (
    *("affinity", "nodeSelector", "schedulerName", "priorityClassName", "runtimeClassName"),
    *("serviceAccountName", "serviceAccount"),
)


def pinned_pod(pod: Obj, made_from: Obj, wanted: Obj, revision: str) -> Obj:
    """The pod as if made from the template `wanted`, with all that was added to it since it left `made_from`."""
    own = {"metadata": pod["metadata"], "spec": pod["spec"]}
    merged = _merged(made_from, own, wanted)
    spec = objects.without(merged["spec"], *_ALWAYS_CURRENT)
    spec |= {field: pod["spec"][field] for field in _ALWAYS_CURRENT if field in pod["spec"]}
    tolerations = pod["spec"].get("tolerations", [])
    spec["tolerations"] = tolerations + [each for each in spec.get("tolerations", ()) if each not in tolerations]
    labels = _NO_GENERATION | {daemons.REVISION_LABEL: revision}
    return patches.with_entries(pod | {"metadata": merged["metadata"], "spec": spec}, "labels", labels)


def withheld(node: NodeView, old: Obj) -> Obj:
    """The node without a failed module version that it is being given. The old one is not to be had any more."""
    for pin in pins.of_policy(node):
        is_new = pin.label not in objects.labels(old)
        if pin.withheld and is_new and node.labels.get(pin.label) == pin.withheld:
            emptied = patches.with_entries(node.obj, "labels", {pin.label: ""})  # The operator restores a missing one.
            return patches.with_entries(emptied, "annotations", {names.WITHHELD: pin.withheld})
    return node.obj


def is_withheld(node: NodeView) -> bool:
    return names.WITHHELD in objects.annotations(node.obj)


def granting_patch(node: NodeView) -> Obj:
    """End the withholding, and ask for the version that the vendor's resource has now."""
    labels = {module.label: module.target for module in node.modules.values() if not module.requested}
    return {"metadata": {"labels": labels, "annotations": {names.WITHHELD: None}}}


def pinned_revisions(policies: Iterable[Policy], daemon_set_uid: str) -> set[str]:
    found = (pin for policy in policies for pin in policy.status.pins if pin.uid == daemon_set_uid)
    return {revision for pin in found for revision in (pin.proven, pin.joining, *pin.nodes)}


def history_for(pinned: Collection[str], revisions: Mapping[str, Obj]) -> int:
    """Kubernetes drops a revision beyond the limit as its last pod goes, which is just when a pin needs it."""
    numbers = {hash_: revision["revision"] for hash_, revision in revisions.items()}
    oldest = min((numbers[hash_] for hash_ in pinned if hash_ in numbers), default=math.inf)
    return sum(number >= oldest for number in numbers.values()) + SPARE_HISTORY


def history_limit(daemon_set: Obj) -> int:
    return int(daemon_set["spec"].get("revisionHistoryLimit", DEFAULT_HISTORY))


def with_history(daemon_set: Obj, needed: int) -> Obj:
    if needed <= history_limit(daemon_set):
        return daemon_set
    return daemon_set | {"spec": daemon_set["spec"] | {"revisionHistoryLimit": needed}}


def _merged(base: Any, edited: Any, wanted: Any, field: str = "") -> Any:
    """A three-way merge, in which `wanted` wins."""
    if base == wanted:
        return edited
    # Requests are defaulted from limits, and could exceed the earlier ones.
    if base == edited or field == "resources":
        return wanted
    if isinstance(edited, dict) and isinstance(base or {}, dict) and isinstance(wanted or {}, dict):
        base, wanted = base or {}, wanted or {}
        fields = ((key, _merged(base.get(key), edited.get(key), wanted.get(key), key)) for key in wanted | edited)
        return {key: value for key, value in fields if value is not None}
    if isinstance(edited, list) and field not in ("command", "args"):
        return list(_merged(_by_identity(base), _by_identity(edited), _by_identity(wanted)).values())
    return wanted


def _by_identity(items: list[Any] | None) -> Obj:
    """One volume can be mounted twice, so a mount goes by its path."""
    return {str(objects.dig(item, "mountPath") or objects.dig(item, "name") or item): item for item in items or ()}
