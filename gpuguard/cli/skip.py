"""gpuguard rollout skip"""

from gpuguard.api import schemas
from gpuguard.basics import messages
from gpuguard.cli import common
from gpuguard.controller.cluster.context import Context
from gpuguard.explain import phrases
from gpuguard.kube import errors, resources
from gpuguard.operands import uninstall
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.lifecycle import skipping


async def hand_over(context: Context, name: str) -> None:
    """The rollouts are written first, so that a run that is cut short can be repeated."""
    fleet = Fleet(context.snapshot)
    rollouts = [rollout for rollout, slot in fleet.visitors.get(name, ()) if slot.failed]
    if not rollouts and name in fleet.slots:
        refusal = f"{name} is in flight, and can be skipped only once it has failed. To see what it waits for, run"
        common.fail(messages.offer(refusal, f"gpuguard why {name}"))
    if not rollouts:
        refusal = f"no rollout has a failed node named {name}. To keep rollouts away from a node, run"
        common.fail(messages.offer(refusal, "kubectl label node NODE gpuguard.io/skip=true"))
    for rollout in rollouts:
        spec = {"skipped": sorted({*rollout.spec.skipped, name})}
        written = await context.client.patch(resources.ROLLOUTS, rollout.name, {"spec": spec})
        if not written["spec"].get("skipped"):
            common.fail(messages.run("the cluster's CRD is too old to store this", schemas.APPLY))
    await _end_visit(context, name)
    common.say(
        f"node/{name} skipped. It stays out of service, and no longer counts against this rollout's node budget.",
        "It will count against that of any later rollout, an undo included.",
    )
    for rollout in rollouts:
        if skipping.lifts_the_halt(fleet, rollout, name):
            await context.client.patch(
                resources.ROLLOUTS, rollout.name, {"spec": {"retries": rollout.spec.retries + 1}}
            )
            common.say(f"gpurollout/{rollout.name} goes on.")
            if rollout.spec.type == "Driver" and not rollout.status.updated:
                doubt = "No node has passed with this driver yet, so the next may fail too. If the driver is at fault"
                common.say(messages.offer(doubt, f"gpuguard rollout undo {rollout.name}"))
        elif rollout.status.halt:
            halted = f"gpurollout/{rollout.name} stays halted, as this may not be the only cause. To go on"
            common.say(messages.offer(halted, f"gpuguard rollout retry {rollout.name}"))
    common.say(messages.offer("Once it is mended, uncordon it and run", phrases.unskip_command(name, None)))


async def _end_visit(context: Context, name: str) -> None:
    node = await context.fresh_node(name) or common.fail(f"{name} has been deleted")
    if delay := uninstall.delay(node):
        common.fail(f"{name} cannot be skipped yet: {delay}")
    for task in node.tasks:
        await context.delete_pod(task)
    patch = skipping.node_patch(node, uninstall.unwinding_patch(node))
    patch["metadata"]["resourceVersion"] = node.obj["metadata"]["resourceVersion"]
    try:
        await context.client.patch(resources.NODES, name, patch)
    except errors.Conflict:
        common.fail(f"{name} changed meanwhile. Run the command again")
