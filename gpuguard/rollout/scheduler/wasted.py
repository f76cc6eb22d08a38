"""Evictions that upgraded nothing, and the halt that keeps them from going through the fleet.

A visit may evict a job, and then have to give its node back because some pod stays. One such visit may be chance. The
count is kept by the namespace of the pod that stayed, so that one team can halt only the evictions beside its own pods.
A halt of this kind says nothing against the driver, so idle nodes go on.
"""

from collections import Counter

from gpuguard.api.record import Rollout
from gpuguard.basics import messages, words
from gpuguard.rollout.drain.drain import NodeDrain

MAX_VISITS_FOR_A_NAMESPACE = 2
MAX_NAMESPACES = 3  # With so many, the cause is the cluster's.


def halt(rollout: Rollout, node_drain: NodeDrain, now: float) -> str | None:
    """Set if this node's jobs are not to be evicted."""
    wasted = rollout.wasted
    if len(wasted) < MAX_VISITS_FOR_A_NAMESPACE or all(each.is_move for each in node_drain.stoppable(now)):
        return None
    visits = Counter(each.kept_by for each in wasted)
    if len(visits) < MAX_NAMESPACES:
        present = {pod.namespace for pod in node_drain.leaving}
        wasted = [
            each for each in wasted if each.kept_by in present and visits[each.kept_by] >= MAX_VISITS_FOR_A_NAMESPACE
        ]
    if not wasted:
        return None
    nodes = words.some([each.node for each in wasted])
    return messages.offer(
        messages.see(
            f"evictions are halted, because those on {nodes} upgraded nothing", f"gpuguard why {wasted[0].node}"
        )
        + ". Then run",
        f"gpuguard rollout retry {rollout.name}",
    )
