"""How a node is handed back when gpuguard leaves, and when it is safer left as it is."""

from gpuguard.admission import holds, pinning
from gpuguard.api import names
from gpuguard.api.names import Task
from gpuguard.api.record import Stage
from gpuguard.basics import objects
from gpuguard.basics.objects import Obj
from gpuguard.cluster import cordons, diff, gpu_support
from gpuguard.cluster.nodes import NodeView
from gpuguard.rollout import drivers
from gpuguard.rollout.state import fences, health, journal
from gpuguard.vendors import VENDORS

# The annotations that can simply go.
_NOTES = {names.BUILD_CACHE, names.REBOOT_SEEN, names.FENCE_MADE_WAY, cordons.BY_DRIVER_MANAGER}


def danger(node: NodeView) -> str | None:
    """Why the node should stay isolated until someone has looked at it."""
    try:
        found = journal.read(node)
    except journal.Unusable as unusable:
        return str(unusable)
    if found and found.failed:
        return f"it failed: {found.reason}"
    broken = [pod for pod in health.driver_pods(node) if found and found.stopped and pod.trouble]
    return f"driver pod {broken[0].key} is in {broken[0].trouble}" if broken else None


def race(node: NodeView) -> str | None:
    """Without admission, an operator that rewrites its DaemonSets rolls them, and could do so into a reboot."""
    for driver in drivers.on_node(node):
        for vendor in driver.left_to_upgraders() if driver.keeps_operands_waiting() else ():
            return f"{VENDORS[vendor].title}'s upgrader has yet to reboot it, and operands would be replaced meanwhile"
    return None


def delay(node: NodeView) -> str | None:
    """What has to end, by itself, before the journal can be unwound."""
    found = journal.peek(node, any_size=True)
    if found is None:
        return None
    may_reboot = any(task.task == Task.REBOOT and not task.lock_holders for task in node.tasks)
    if may_reboot and found.stage == Stage.REBOOT and (node.boot_id == found.boot_id or not node.ready):
        return "it is rebooting"
    # A node that is down never reports that a pod has stopped. Its kubelet ends a deleted one when it is back.
    tasks = (task for task in node.tasks if not task.finished and (node.ready or not task.terminating))
    if any(task.task == Task.AFTER_DRAIN for task in tasks):
        return "its afterDrain hook is running"
    if found.labels and node.manager_running:
        return "its driver manager is running, and would write our labels back"
    return None


def unwinding_patch(node: NodeView) -> Obj | None:
    """Undo what the journal records, or lift a fence. Of an unusable journal, only what is ours by name is removed."""
    if not node.in_flight:
        return fences.patch(node, False, 0)
    found = journal.peek(node, any_size=True)
    if found is None:
        return {"metadata": {"labels": {names.STAGE: None, names.WAKE: None}, "annotations": {names.JOURNAL: None}}}
    edit = journal.Edit.begin(node, found)
    for driver in drivers.on_node(node):
        edit = driver.unwound(edit)
    return edit.final_patch()


def is_marked(node: NodeView) -> bool:
    ours = {names.HELD_LABELS, names.GPU_NOTE, names.WITHHELD, names.FENCED, *_NOTES}
    annotated = objects.annotations(node.obj).keys() & ours
    return bool(annotated) or any(map(_is_ours, objects.taints(node.obj)))


def farewell_patch(node: NodeView) -> Obj | None:
    """Remove every mark of ours but the journal."""
    patch = holds.ending_patch(node.obj) or {}
    if notes := objects.annotations(node.obj).keys() & _NOTES:
        patch = diff.merged(patch, {"metadata": {"annotations": dict.fromkeys(sorted(notes))}})
    patch = diff.merged(patch, gpu_support.note_patch(node.obj, is_unsupported=False) or {})
    if pinning.is_withheld(node):
        patch = diff.merged(patch, pinning.granting_patch(node))
    patch = diff.merged(patch, fences.patch(node, False, 0) or {})
    others = [taint for taint in objects.taints(node.obj) if not (_is_ours(taint) or node.is_fence(taint))]
    if others != objects.taints(node.obj):
        patch = diff.merged(patch, {"spec": {"taints": others or None}})
    return patch or None


def _is_ours(taint: Obj) -> bool:
    """A skipped node's taint is an administrator's decision, and outlasts us as its cordon does."""
    return taint != names.SKIP_TAINT and str(taint["key"]).startswith(("gpuguard.io/", names.FENCE_TAINT["key"]))
