"""Which revision's module a node has loaded, when a job keeps that from being the one of its driver pod."""

from basics import objects
from policy.cluster.nodes import NodeView, OperandPod
from policy.rollout import pins


def revision(node: NodeView, driver: OperandPod) -> str:
    """The pod's own, unless the module is known to be of an earlier one."""
    daemon, pod = driver
    holders = node.holders.get(driver.vendor)
    if not holders:
        return pod.revision
    since = min(holder.started or holder.created for holder in holders)
    possible = {hash_: each["revision"] for hash_, each in daemon.revisions.items() if objects.created(each) <= since}
    recorded = (pins.recorded(pin, node) for pin in pins.of_policy(node) if pin.uid == objects.uid(daemon.obj))
    guesses = (*recorded, pod.revision, *sorted(possible, key=possible.__getitem__, reverse=True))
    return next((guess for guess in guesses if guess in possible), pod.revision)


def outdated_revision(node: NodeView, driver: OperandPod) -> str | None:
    """The revision of a module that a job holds, if the DaemonSet now asks for another."""
    daemon, held = driver.daemon, revision(node, driver)
    is_known = held != driver.pod.revision and daemon.current and not daemon.ignored
    return held if is_known and held not in daemon.up_to_date else None
