"""Whether an operator is about to delete a precompiled driver that is still needed.

The operator takes "no pod desired" for "stale", which is also true of a DaemonSet whose nodes are only tainted. A
denial can abort its whole sync, so anything short of proof passes.
"""

from basics import objects, words
from basics.objects import Obj
from policy.cluster import operands, selectors
from policy.settings import Settings
from vendors import VENDORS
from vendors.base import Resources
from vendors.rules import Violation


def violation(daemon_set: Obj, cluster: Resources, settings: Settings) -> Violation | None:
    operand = operands.recognise(daemon_set, settings)
    if not operand or not operand.kernel or objects.is_deleting(daemon_set):
        return None
    vendor = VENDORS[operand.vendor]
    owner = vendor.owner_of(daemon_set, cluster)
    if not owner or not vendor.still_wants(owner, daemon_set):
        return None
    nodes = [name for name, node in cluster.get("Node", {}).items() if selectors.daemon_set_matches(daemon_set, node)]
    if not nodes:
        return None
    first = min(nodes)
    who = f"node {words.some(sorted(nodes), 1)} still {'needs' if len(nodes) == 1 else 'need'}"
    return Violation(
        ("metadata", "name"),
        objects.name(daemon_set),
        consequence=f"{who} this driver for kernel {operand.kernel}, and the operator would only create it again",
        fix=f"see what keeps the driver's pod away: kubectl describe node {first}",
    )
