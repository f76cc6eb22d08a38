"""Starts and removes the pods that check whether hosts can be rebooted."""

import contextlib
from collections.abc import Iterable

from controller import tasks
from controller.cluster.context import Context
from controller.host import pods
from kube import errors, resources
from policy.cluster.nodes import NodeView
from policy.names import Task
from policy.rollout import rebootable
from policy.rollout.fleet import Fleet
from policy.rollout.record import Rollout


async def start(context: Context, fleet: Fleet, rollout: Rollout, starting: Iterable[NodeView]) -> bool:
    """Whether the rollout now has to wait for one."""
    unproven = rebootable.to_check(fleet, starting)
    for node in unproven:
        pod = pods.check_reboot(context.settings, context.namespace, node.name)
        with contextlib.suppress(errors.Forbidden):  # The dry run of the reboot's own pod reports that.
            await tasks.start(context, pod, tasks.name(Task.CHECK_REBOOT, node), node)
    return bool(unproven and rebootable.awaited(Fleet(context.snapshot), rollout))


async def tidy(context: Context, fleet: Fleet) -> None:
    for pod in rebootable.spent(fleet):
        await context.client.delete(resources.PODS, pod.name, pod.namespace, uid=pod.uid)
