"""Writes the previous driver settings back to the vendor's resource."""

import json

from basics import messages, objects
from basics.objects import Kind, Obj
from controller.cluster.context import Context
from controller.cluster.watches import VENDOR_RESOURCES
from kube import errors, resources
from kube.client import Client
from policy import names
from policy.cluster import authors, diff
from policy.rollout import undo
from policy.rollout.fleet import Fleet
from policy.rollout.record import Rollout

DISOWN_TRIES = 5
_LASTING_REFUSALS = (400, 403, 422)  # From an admission webhook, RBAC, and a schema or admission policy.


class Undoer:
    """Makes the undo that a policy asks for, and finishes one that a crash or a Ctrl-C cut short."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._dealt_with: set[str] = set()

    async def write_if_due(self, fleet: Fleet, rollout: Rollout) -> None:
        if undo.mark(rollout) in self._dealt_with or not undo.is_due(fleet, rollout):
            return
        events, is_news = self._context.events, not undo.is_written(rollout, fleet.owner_of(rollout) or {})
        try:
            await write(self._context, rollout)
        except (undo.CannotUndo, errors.ApiError) as refusal:
            if isinstance(refusal, errors.ApiError) and refusal.code not in _LASTING_REFUSALS:
                raise
            events.emit(rollout.obj, "UndoFailed", str(refusal), warning=True)
        else:
            if is_news:
                note = f"Wrote the earlier driver settings back. To make it last: gpuguard rollout undo {rollout.name}"
                events.emit(rollout.obj, "Undoing", note, warning=True)
        self._dealt_with.add(undo.mark(rollout))


async def write(context: Context, rollout: Rollout, *, force: bool = False) -> Obj:
    """Return the patch made to the spec of the vendor's resource, masked."""
    reference, client = rollout.spec.owner, context.client
    if reference is None:
        stop = f"kubectl delete gpurollout {rollout.name}"
        raise undo.CannotUndo(messages.offer(f"{rollout.name} is a reboot. To stop it", stop))
    resource = VENDOR_RESOURCES[reference.kind]
    owner = await client.get(resource, reference.name, reference.namespace)
    if undo.is_written(rollout, owner):  # An earlier try got this far.
        await _disown(client, resource, context.cluster.observe(owner))
        return dict(json.loads(rollout.spec.undo_patch or "{}"))
    fleet = Fleet(context.snapshot)
    if not (force or rollout.spec.undo) and (objection := undo.objection(fleet, rollout, owner)):
        raise undo.CannotUndo(objection)
    settings = undo.settings_patch(rollout, owner, context.snapshot)
    # The record first: it stops further nodes, and lets the controller finish an undo that was cut short.
    if not rollout.spec.undo:
        spec = {"undo": True, "undoPatch": json.dumps(diff.mask(settings)), "targets": undo.brought(rollout, fleet)}
        await context.patch(resources.ROLLOUTS, rollout.name, {"spec": spec})
    marked = {"annotations": {names.UNDO: undo.mark(rollout)}}
    patch = objects.unless_changed(owner, {"metadata": marked, "spec": settings})
    written = await context.patch(resource, reference.name, patch, reference.namespace)
    await _disown(client, resource, written)
    return dict(diff.mask(settings))


async def _disown(client: Client, resource: Kind, owner: Obj) -> None:
    """Give up the fields just written. Helm 4 applies server-side, and would refuse to change them ever again."""
    name, namespace = objects.name(owner), owner["metadata"].get("namespace")
    for _ in range(DISOWN_TRIES):
        managers = authors.disowned(owner, client.manager)
        if managers == owner["metadata"].get("managedFields", []):
            return
        patch = objects.unless_changed(owner, {"metadata": {"managedFields": managers}})
        try:
            await client.patch(resource, name, patch, namespace)
            return
        except errors.Conflict:  # The operator answers the undo with a new status.
            owner = await client.get(resource, name, namespace)
