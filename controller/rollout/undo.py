"""Writes the previous driver settings back to the vendor's resource."""

import json

from controller.cluster import VENDOR_RESOURCES
from controller.context import Context
from kube import resources
from kube.resources import Obj
from policy import diff, names
from policy.rollout import undo
from policy.rollout.record import Rollout


async def write(context: Context, rollout: Rollout) -> Obj:
    """Return the patch made to the spec of the vendor's resource, masked."""
    reference, client = rollout.spec.owner, context.client
    if reference is None:
        raise undo.CannotUndo(f"{rollout.name} is a reboot. To stop it: kubectl delete gpurollout {rollout.name}")
    resource = VENDOR_RESOURCES[reference.kind]
    owner = await client.get(resource, reference.name, reference.namespace)
    settings = undo.settings_patch(rollout, owner, context.snapshot)
    # The record first: it stops further nodes, and lets the controller finish an undo that was cut short.
    if not rollout.spec.undo:
        spec = {"undo": True, "undoPatch": json.dumps(diff.mask(settings))}
        context.cluster.observe(await client.patch(resources.ROLLOUTS, rollout.name, {"spec": spec}))
    metadata = {
        "annotations": {names.UNDO: undo.mark(rollout)},
        "resourceVersion": owner["metadata"]["resourceVersion"],
    }
    patch = {"metadata": metadata, "spec": settings}
    context.cluster.observe(await client.patch(resource, reference.name, patch, reference.namespace))
    return dict(diff.mask(settings))
