"""Keeps fences, the steering taint and the taint of a skipped node on just the nodes that should have them."""

import contextlib
from collections.abc import Container

from gpuguard.api import names
from gpuguard.basics import objects
from gpuguard.controller.cluster.context import Context
from gpuguard.kube import errors
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.lifecycle import skipping
from gpuguard.rollout.state import cordoned, fences


async def fence_only(context: Context, fleet: Fleet, wanted: Container[str]) -> None:
    """Fences are lifted first: stopped at any point, this leaves no more than `maxWaiting`."""
    services = fences.node_services(fleet.snapshot)
    due = [node for node in fleet.nodes if fences.patch(node, node.name in wanted, context.clock(), services)]
    for cached in sorted(due, key=lambda node: node.name in wanted):
        node, is_wanted = await context.fresh_node(cached.name, with_pods=False), cached.name in wanted
        if node is None or (is_wanted and cordoned.obstacle(node)):  # Someone has cordoned it since.
            continue
        if patch := fences.patch(node, is_wanted, context.clock(), services):
            with contextlib.suppress(errors.NotFound):
                await context.patch_node(node, patch)
            if is_wanted and not node.fenced:
                note = f"It takes no new work until its jobs end and it is upgraded. See: gpuguard why {node.name}"
                context.events.emit(node.obj, "Fenced", note)


async def taint_only(context: Context, fleet: Fleet, wanted: Container[str]) -> None:
    for cached in fleet.nodes:
        if cached.has_taint(names.STEERING_TAINT) == (cached.name in wanted):
            continue
        if node := await context.fresh_node(cached.name, with_pods=False):
            taints = [taint for taint in objects.taints(node.obj) if taint["key"] != names.STEERING_TAINT["key"]]
            if node.name in wanted:
                taints.append(names.STEERING_TAINT)
            with contextlib.suppress(errors.NotFound):
                await context.patch_node(node, {"spec": {"taints": taints or None}})


async def end_skips(context: Context, fleet: Fleet) -> None:
    for cached in filter(skipping.is_taken_back, fleet.snapshot.nodes()):
        node = await context.fresh_node(cached.name, with_pods=False)
        if node and skipping.is_taken_back(node):
            with contextlib.suppress(errors.NotFound):
                await context.patch_node(node, skipping.untainting_patch(node))
