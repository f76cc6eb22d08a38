"""What keeps a node from starting, whatever room the budget has."""

from gpuguard.api.record import Rollout, Stage
from gpuguard.api.spec import PolicySpec
from gpuguard.basics import at_hand, messages, objects, words
from gpuguard.cluster import platforms
from gpuguard.cluster.nodes import NodeView
from gpuguard.cluster.pods import describe
from gpuguard.rollout import drivers
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.lifecycle import stop_reasons
from gpuguard.rollout.scheduler import images, rebootable, sharing
from gpuguard.rollout.state import cordoned, health, journal


def first(fleet: Fleet, rollout: Rollout, node: NodeView) -> str | None:
    """The first obstacle, with the command that follows from it."""
    return on_the_node(fleet, rollout, node) or _image(fleet, rollout, node) or among_its_pods(fleet, rollout, node)


@at_hand.node
def among_its_pods(fleet: Fleet, rollout: Rollout, node: NodeView) -> str | None:
    """The first pod that may not be evicted."""
    return next(iter(fleet.drain_of(rollout, node).blockers()), None)


@at_hand.node
def on_the_node(fleet: Fleet, rollout: Rollout, node: NodeView) -> str | None:
    """The first obstacle that would stand even if every pod could be evicted. The node is then reported as blocked."""
    look = f"kubectl describe node {node.name}"
    if reason := sharing.obstacle(fleet, rollout, node):
        return reason
    if node.in_flight and not sharing.others(fleet, rollout, node) and (reason := _unrecorded_visit(rollout, node)):
        return messages.run(reason, f"gpuguard why {node.name}")
    if not node.ready:
        return messages.run("it is not ready", look)
    if activity := node.taken or node.activity:
        return messages.run(activity, look)
    if reason := cordoned.obstacle(node):
        return reason
    if daemon := platforms.misfit(node, rollout.spec.vendor):
        odd = fleet.derived(_odd_ones, objects.uid(daemon.obj))
        cause = f". Unlike most nodes, {words.some(odd)} has its own OS release, and one image cannot serve all"
        return messages.run(platforms.described(daemon, node) + (cause if odd else ""), "gpuguard doctor")
    node_drain = fleet.drain_of(rollout, node)
    lingering = any(pod.terminating for daemon, pod in node_drain.operands if daemon is None)
    reason, is_busy = rollout.why_passed_over(node.name), node_drain.leaving or node_drain.treatments or lingering
    if reason and (is_busy or _hook_may_have_refused(fleet.spec_of(rollout), reason)):
        return messages.run(reason, f"gpuguard rollout retry {rollout.name}")
    if reason and node_drain.reboot and (holders := node.lock_holders):
        gave_up = f"an inhibitor lock blocked its reboot for too long: {holders}. Once that is gone, run"
        return messages.offer(gave_up, f"gpuguard rollout retry {rollout.name}")
    if node_drain.reboot and not fleet.snapshot.settings.host_tasks.enabled:
        return (
            "it needs a reboot, and host tasks are off. Set hostTasks.enabled in Helm, or reboot: Never in the policy"
        )
    if node_drain.reboot and (reason := rebootable.obstacle(fleet, node)):
        return reason
    starting = (pod for pod in node.workloads if node_drain.reboot and pod.starting and not pod.terminating)
    if pod := next((pod for pod in starting if pod not in node_drain.leaving), None):
        return messages.run(f"pod {pod.key} is still starting, and a reboot has to wait for that", describe(pod))
    return _driver_obstacle(fleet, rollout, node, node_drain.reboot)


def unproven_image(fleet: Fleet, rollout: Rollout, node: NodeView) -> str | None:
    """The kernel module image that the node is to get, unless it is known to exist."""
    wanted = (driver.unproven_image(rollout, fleet.spec_of(rollout)) for driver in drivers.on_node(node))
    return next(filter(None, wanted), None)


def _unrecorded_visit(rollout: Rollout, node: NodeView) -> str | None:
    """A visit that no rollout records has to end first. A node that cannot come back from it is taken anew."""
    found, stray = journal.peek(node), "it has a journal from no known rollout"
    if found is None:
        return stray
    if found.failed or drivers.is_lost_without(node, rollout):
        return None
    trouble = health.trouble(node, found.involved, found.fault) if found.stage == Stage.VERIFY else None
    return f"{stray}, and cannot return to service: " + trouble if trouble else stray


def _hook_may_have_refused(policy: PolicySpec, reason: str) -> bool:
    """Whether this reason for passing a node over may be the hook's, which being idle does not cure."""
    may_be_the_hooks = messages.kind_of(reason) in (messages.Kind.HOOK_REFUSED, messages.Kind.UNKNOWN)
    return policy.hooks.before_drain is not None and may_be_the_hooks


def _odd_ones(fleet: Fleet, daemon_uid: str) -> list[str]:
    return platforms.odd_ones(fleet.snapshot.daemons[daemon_uid], fleet.nodes)


def _driver_obstacle(fleet: Fleet, rollout: Rollout, node: NodeView, reboot: bool) -> str | None:
    for driver in drivers.on_node(node):
        if obstacle := driver.obstacle(rollout, reboot=reboot):
            return obstacle
        if reboot and (obstacle := driver.lost_in_a_reboot([rollout, *sharing.companions(fleet, rollout, node)])):
            return obstacle
    module = node.modules.get(rollout.spec.vendor)
    if module and stop_reasons.find(fleet, rollout) and not images.is_being_checked(fleet, module):
        return None  # A rollout that stands still pulls no image, so nothing is known to be wrong with it.
    return _image(fleet, rollout, node)


def _image(fleet: Fleet, rollout: Rollout, node: NodeView) -> str | None:
    if unproven_image(fleet, rollout, node):
        return images.why_unproven(fleet, node.modules[rollout.spec.vendor])
    return None
