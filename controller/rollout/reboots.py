"""Notes the reboots that nodes' annotations ask for, and removes the requests that have been answered."""

import logging

from controller.cluster.context import Context
from kube import errors
from policy.rollout import reboot_requests

log = logging.getLogger(__name__)

MAX_PER_PASS = 100  # A whole fleet may ask at once, and must not hold up the nodes in flight. Each write wakes a pass.


async def note(context: Context) -> None:
    nodes = context.snapshot.gpu_nodes() if context.settings.enforcing else []
    written = 0
    for name in [node.name for node in nodes if node.derived(reboot_requests.next_note)]:
        try:
            node = await context.fresh_node(name, with_pods=False)
            if node and (due := reboot_requests.next_note(node)):
                patched = await context.patch_node(node, due.patch)
                written += 1
                if due.reason:
                    context.events.emit(patched, due.reason, due.text, warning=due.warning)
        except errors.ApiError as error:  # Until it is noted, a request only waits.
            log.log(logging.DEBUG if isinstance(error, errors.Conflict) else logging.WARNING, "%s: %s", name, error)
        if written == MAX_PER_PASS:
            return
