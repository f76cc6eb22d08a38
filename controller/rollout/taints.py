"""Keeps the steering taint on just the nodes that should have it."""

import contextlib
from collections.abc import Container

from basics import objects
from controller.cluster.context import Context
from kube import errors
from policy.names import STEERING_TAINT
from policy.rollout.fleet import Fleet


async def taint_only(context: Context, fleet: Fleet, wanted: Container[str]) -> None:
    for cached in fleet.nodes:
        if cached.has_taint(STEERING_TAINT) == (cached.name in wanted):
            continue
        if node := await context.fresh_node(cached.name, with_pods=False):
            taints = [taint for taint in objects.taints(node.obj) if taint["key"] != STEERING_TAINT["key"]]
            if node.name in wanted:
                taints.append(STEERING_TAINT)
            with contextlib.suppress(errors.NotFound):
                await context.patch_node(node, {"spec": {"taints": taints or None}})
