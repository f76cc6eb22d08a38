"""Handing a failed node to those who mend hardware, so that its rollout can go on without it.

A cordon alone would not keep the node out of service. NVIDIA's driver manager ends each run with an uncordon, which
only the webhook prevents, and the webhook may be down or uninstalled. The manager never removes a taint, so the node
gets one too, for as long as it has the label.
"""

from gpuguard.api import names
from gpuguard.api.record import Rollout
from gpuguard.basics import objects
from gpuguard.basics.objects import Obj
from gpuguard.cluster import diff
from gpuguard.cluster.nodes import NodeView
from gpuguard.rollout.fleet import Fleet


def node_patch(node: NodeView, unwinding: Obj | None) -> Obj:
    """One write with the end of the visit, so that the node is never open to jobs in between."""
    patch = diff.merged(
        unwinding or {}, {"metadata": {"labels": {names.SKIP: "true"}}, "spec": {"unschedulable": True}}
    )
    if node.fence_taint == names.FENCE_TAINT:  # On any other node, the taint would unload a driver.
        left = patch["spec"].get("taints", objects.taints(node.obj)) or ()
        patch["spec"]["taints"] = [*(each for each in left if each["key"] != names.SKIP_TAINT["key"]), names.SKIP_TAINT]
    return patch


def is_taken_back(node: NodeView) -> bool:
    """Whether someone has removed the label from a skipped node, whose taint therefore has to go."""
    return node.has_skip_taint and node.labels.get(names.SKIP) != "true"


def untainting_patch(node: NodeView) -> Obj:
    return {"spec": {"taints": [each for each in objects.taints(node.obj) if each != names.SKIP_TAINT] or None}}


def lifts_the_halt(fleet: Fleet, rollout: Rollout, node: str) -> bool:
    """Whether the skipped nodes account for the halt, and nothing else on record may speak against the driver."""
    status, skipped = rollout.status, {*rollout.spec.skipped, node}
    others_failed = any(slot.failed and slot.node not in skipped for slot in status.in_flight)
    may_be_a_soak = any(each.finished_at and not each.soaked for each in status.canaries)
    if not status.halt or others_failed or may_be_a_soak or status.lost or status.lost_canaries:
        return False
    is_canary = any(each.node == node for each in status.canaries)
    return is_canary or len(skipped) >= fleet.spec_of(rollout).failures.limit
