"""Names the nodes that got ahead of a rollout, and gives their driver to those from which one was withheld."""

from prometheus_client import Gauge

from gpuguard.admission import pinning
from gpuguard.controller.cluster.context import Context
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.lifecycle import containment
from gpuguard.rollout.state import pins

AHEAD = Gauge("gpuguard_nodes_ahead", "Nodes that got a driver change before their turn.", ["policy"])


def report(context: Context, fleet: Fleet) -> None:
    """Call this before the policies' pins are saved: a node that they list has had its Event."""
    AHEAD.clear()
    for name, policy in fleet.policies.items():
        found = containment.ahead(fleet, name)
        AHEAD.labels(name).set(len({each.node.name for each in found}))
        for each in found:
            if not any(pin.uid == each.source.uid and pins.is_ahead(pin, each.node) for pin in policy.status.pins):
                note = f"No rollout started this node, but {each.story}. See: gpuguard why {each.node.name}"
                context.events.emit(each.node.obj, "GotAhead", note, warning=True)


async def end_withholding(context: Context, fleet: Fleet) -> None:
    for cached in filter(pinning.is_withheld, fleet.nodes):
        if containment.may_have_its_module(fleet, cached) and (
            node := await context.fresh_node(cached.name, with_pods=False)
        ):
            await context.patch_node(node, pinning.granting_patch(node))
