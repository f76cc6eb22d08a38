"""What reports say of operands: which are outdated, what those wait for, and whether the refresh has stopped."""

from collections.abc import Iterator

from gpuguard.api import durations
from gpuguard.api.record import Phase, Rollout
from gpuguard.basics import messages
from gpuguard.cluster.nodes import NodeView, OperandPod
from gpuguard.operands import refresh, stops, toolkit_records
from gpuguard.operands.permits import Permits
from gpuguard.operands.toolkit import lifecycle
from gpuguard.rollout import in_memory
from gpuguard.rollout.fleet import Fleet
from gpuguard.vendors.base import Role


class Outlook:
    """The refresh as the controller sees it at one moment."""

    def __init__(self, fleet: Fleet, now: float) -> None:
        self._fleet, self._now = fleet, now
        self._permits, self._reboots = Permits(fleet, now), refresh.queued_reboots(fleet.snapshot)
        self._steps: dict[NodeView, refresh.Step] = {}
        self.stops = stops.read_off_the_pods(fleet, self.step, now)

    def step(self, node: NodeView) -> refresh.Step:
        if node not in self._steps:
            snapshot, permit = self._fleet.snapshot, self._permits.on(node)
            enabled = snapshot.settings.refresh.enabled
            self._steps[node] = refresh.step(node, snapshot.unsettled, self._reboots, permit, enabled=enabled)
        return self._steps[node]

    def wait(self, node: NodeView) -> str | None:
        """Why the node's outdated operands stay. None if they are replaced in turn."""
        step = self.step(node)
        if not self._fleet.snapshot.settings.enforcing and step.outdated:
            return messages.run("gpuguard is in audit mode", "gpuguard doctor")
        return step.wait or next(filter(None, (self._stopped(each, step) for each in step.replace)), None)

    def holds(self, node: NodeView) -> Iterator[tuple[OperandPod, str | None]]:
        """Each outdated operand, with what it waits for besides its turn."""
        snapshot, permit = self._fleet.snapshot, self._permits.on(node)
        if permit.toolkit_is_coming:
            permit = permit._replace(toolkit=None)
        step = refresh.step(node, (), self._reboots, permit) if snapshot.settings.refresh.enabled else refresh.Step()
        toolkits = [each for each in step.outdated if each.role == Role.TOOLKIT and permit.toolkit]
        for operand in step.outdated:
            own = None if operand in step.replace else refresh.why_it_waits(operand, node, permit, toolkits)
            yield operand, permit.everything or own or step.wait or self._stopped(operand, step)

    def _stopped(self, operand: OperandPod, step: refresh.Step) -> str | None:
        stop = None if step.is_repair else self.stops.get(operand.vendor)
        return messages.run(f"the refresh has stopped at {stop.node}", f"gpuguard why {stop.node}") if stop else None

    def broken(self, node: NodeView) -> Iterator[str]:
        """The operands that have had their time to come up, and whose containers still fail."""
        timeout = durations.seconds(self._fleet.snapshot.settings.refresh.timeout)
        has_stopped_the_refresh = any(stop.node == node.name for stop in self.stops.values())
        for daemon, pod, node_down in () if has_stopped_the_refresh else self.step(node).unready_operands:
            if pod and pod.trouble and not node_down and self._now >= pod.created + timeout:
                yield f"{daemon.name} is not ready ({pod.trouble})"


def toolkit_story(fleet: Fleet, node: NodeView) -> str | None:
    """The part that a toolkit's rollout has in this node, if any."""
    policy = fleet.policy_of(node)
    for rollout in (each for each in toolkit_records.active(fleet) if policy and each.spec.policy == policy.name):
        slot = next((each for each in rollout.status.in_flight if each.node == node.name), None)
        failure, toolkit = rollout.spec.failure, toolkit_records.toolkit_of(fleet, rollout)
        if failure and failure.node == node.name and toolkit_records.has_failed(rollout):
            return f"rollout {rollout.name} has halted: " + rollout.status.message
        if slot:
            doing = ": " + slot.message if slot.message else ""
            return f"rollout {rollout.name} has its toolkit in stage {slot.stage}, with no drain" + doing
        is_soaking = any(each.node == node.name and not each.soaked for each in rollout.status.canaries)
        is_kept_waiting = toolkit and toolkit_records.is_behind(node, toolkit) and rollout.status.phase == Phase.WAITING
        if is_soaking or is_kept_waiting:
            return f"rollout {rollout.name} waits: " + rollout.status.message
    return None


def with_toolkit_rollouts(fleet: Fleet) -> Fleet:
    """As it will be once the controller has opened them."""
    while move := lifecycle.next_to_open(fleet):
        snapshot = fleet.snapshot.copy()
        snapshot.put(in_memory.record(move.name, move.spec))
        fleet = Fleet(snapshot)
    return fleet


def toolkit_terms(fleet: Fleet, rollout: Rollout) -> str:
    """What a toolkit's rollout will ask of the change, for a plan."""
    policy, terms = fleet.spec_of(rollout), []
    if policy.canary and not toolkit_records.is_return(rollout):
        terms.append(f"canaries go first, and must stay healthy for {policy.canary.soak}")
    if policy.verify:
        terms.append("the verify pod runs on each node that has room for it")
    restart = (
        f"Under policy {rollout.spec.policy}, the toolkit restarts each node's container runtime, with jobs running"
    )
    return "; ".join([restart, *terms])
