"""Writes the previous driver settings back to the vendor's resource."""

from controller.cluster import VENDOR_RESOURCES
from controller.context import Context
from kube import resources
from kube.resources import Obj
from policy import names
from policy.rollout import undo
from policy.rollout.record import Rollout


async def write(context: Context, rollout: Rollout) -> tuple[Obj, Obj]:
    """Return the vendor's resource and the patch made to its spec."""
    reference, client = rollout.spec.owner, context.client
    if reference is None:
        raise undo.CannotUndo(f"{rollout.name} is a reboot. To stop it: kubectl delete gpurollout {rollout.name}")
    resource = VENDOR_RESOURCES[reference.kind]
    owner = await client.get(resource, reference.name, reference.namespace)
    settings = undo.settings_patch(rollout, owner, context.snapshot)
    # The record first: it stops further nodes, and lets the controller finish an undo that was cut short.
    if not rollout.spec.undo:
        context.cluster.observe(await client.patch(resources.ROLLOUTS, rollout.name, {"spec": {"undo": True}}))
    metadata = {
        "annotations": {names.UNDO: undo.mark(rollout)},
        "resourceVersion": owner["metadata"]["resourceVersion"],
    }
    patch = {"metadata": metadata, "spec": settings}
    return context.cluster.observe(await client.patch(resource, reference.name, patch, reference.namespace)), settings
