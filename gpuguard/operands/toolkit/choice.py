"""Which nodes get the new toolkit next: canaries first, and then the rest, a few at a time."""

import itertools
from dataclasses import dataclass, field

from gpuguard.api.record import Phase, Rollout
from gpuguard.api.spec import Canary
from gpuguard.basics import at_hand, messages, words
from gpuguard.cluster.daemons import OperandDaemonSet
from gpuguard.cluster.nodes import NodeView
from gpuguard.operands import refresh, together, toolkit_records
from gpuguard.operands.permits import Permit
from gpuguard.operands.toolkit import verifying
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.lifecycle import canary
from gpuguard.rollout.lifecycle.stop_reasons import StopReason
from gpuguard.rollout.state import capacity, health

# Without `canary`, one node still goes first. Until it has passed, joining nodes get the earlier toolkit.
_FIRST_NODE = Canary(nodes=1, soak="0s")


@dataclass
class Choice:
    start: list[NodeView] = field(default_factory=list)
    are_canaries: bool = False
    stop_reason: StopReason | None = None
    """Why no more start, other than that the slots are taken."""


def canary_rules(fleet: Fleet, rollout: Rollout) -> Canary:
    return fleet.spec_of(rollout).canary or _FIRST_NODE


class Chooser:
    def __init__(self, fleet: Fleet, rollout: Rollout, toolkit: OperandDaemonSet, now: float) -> None:
        self._fleet, self._rollout, self._toolkit, self._now = fleet, rollout, toolkit, now
        self._policy = fleet.policies[rollout.spec.policy]
        self._reboots = refresh.queued_reboots(fleet.snapshot)
        self._obstacles: dict[NodeView, StopReason | None] = {}
        self._closed = toolkit_records.closed_window(self._policy, now)

    def choose(self, behind: list[NodeView]) -> Choice:
        """`behind` has the nodes that are outdated and have no slot."""
        room = self._fleet.snapshot.settings.refresh.max_unavailable - len(self._rollout.status.in_flight)
        if self._closed and not toolkit_records.is_return(self._rollout):
            return Choice(stop_reason=StopReason(Phase.WAITING, self._closed))
        if room <= 0:
            return Choice()
        if not toolkit_records.is_return(self._rollout) and (trial := self._choose_canaries(behind, room)):
            return trial
        in_order = sorted(behind, key=lambda node: (not self._is_down(node), node.name))
        start = list(itertools.islice((node for node in in_order if not self.obstacle(node)), room))
        return Choice(start, stop_reason=None if start else self._why_none_starts(behind))

    @at_hand.node
    def obstacle(self, node: NodeView) -> StopReason | None:
        """Why this node has to wait, though the rollout may move."""
        if node not in self._obstacles:
            self._obstacles[node] = self._obstacle(node)
        return self._obstacles[node]

    def _obstacle(self, node: NodeView) -> StopReason | None:
        toolkit, why = self._toolkit, f"gpuguard why {node.name}"
        if self._closed and not toolkit_records.is_repair(self._fleet, self._rollout, toolkit, node):
            return StopReason(Phase.WAITING, self._closed)
        if node.in_flight or node.name in self._fleet.slots:
            return StopReason(Phase.WAITING, messages.run("another rollout has it", why))
        if toolkit_records.is_updated(node, toolkit):  # It only has to be tested.
            trouble = node.activity or node.driver_trouble if node.ready else "it is not ready"
            return StopReason(Phase.BLOCKED, messages.run(trouble, why)) if trouble else None
        if together.came_with_driver(toolkit, node) and not self._is_down(node):
            cause = "it changed with the driver, and comes with the drain for that"
            return StopReason(Phase.WAITING, messages.run(cause, why))
        step = refresh.step(node, self._fleet.snapshot.unsettled, self._reboots, Permit(has_policy=True))
        if step.wait and not any(each.daemon is toolkit for each in step.replace):
            comes_by_itself = node.ready and not node.driver_trouble and node.would_get_back(toolkit)
            return StopReason(Phase.WAITING if comes_by_itself else Phase.BLOCKED, messages.run(step.wait, why))
        if node.pod_of(toolkit) is None:
            return StopReason(Phase.WAITING, messages.run("its toolkit's pod is being recreated", why))
        return None

    def _choose_canaries(self, behind: list[NodeView], room: int) -> Choice | None:
        """Start canaries, or wait for them. None once the rest may follow."""
        so_far, test = self._rollout.status.canaries, self._policy.spec.verify
        edit = f"kubectl edit gpurolloutpolicy {self._policy.name}"
        # A node that has the toolkit already, as from a driver's visit, can be tried without a restart.
        updated = (
            node for node in self._fleet.governed[self._policy.name] if toolkit_records.is_updated(node, self._toolkit)
        )
        taken = {each.node for each in so_far} | {slot.node for slot in self._rollout.status.in_flight}
        once_each = dict.fromkeys((*updated, *behind))  # A node in a visit can be both.
        pool = [node for node in once_each if not node.skipped and node.name not in taken]
        pool = canary.eligible(canary_rules(self._fleet, self._rollout), pool)
        if not pool and not so_far:
            cause = "canary.nodeSelector selects none of the policy's nodes"
            return Choice(stop_reason=StopReason(Phase.BLOCKED, messages.run(cause, edit)))
        choice, groups = Choice(are_canaries=True), [each.group for each in so_far]
        while len(choice.start) < room and (candidates := self._candidates(pool, groups)):
            testable = [node for node in candidates if verifying.has_room(test, node)]
            if not testable:
                where = words.some([node.name for node in candidates])
                cause = f"its canary needs a free GPU for the verify pod, and jobs hold those of {where}"
                choice.stop_reason = StopReason(
                    Phase.WAITING, messages.offer(f"{cause}. To go on without the test", edit)
                )
                return choice
            choice.start.append(node := min(testable, key=self._risk))
            groups.append(canary.group(node))
            pool.remove(node)
        if choice.start:
            return choice
        if not so_far:
            return Choice(stop_reason=self._why_none_starts(pool))
        return None if toolkit_records.is_proven(self._rollout) else Choice()

    def _candidates(self, pool: list[NodeView], groups: list[str]) -> list[NodeView]:
        """The nodes of which one has to be the next canary."""
        wanted, covered = self._policy.spec.canary, set(groups)
        if len(groups) >= capacity.MAX_CANARIES:
            return []
        if wanted is None:
            return [] if groups else [node for node in pool if not self.obstacle(node)]
        uncovered = [node for node in pool if canary.group(node) not in covered and not self.obstacle(node)]
        if uncovered or len(groups) >= wanted.nodes:
            return uncovered
        return [node for node in pool if not self.obstacle(node)]

    def _risk(self, node: NodeView) -> tuple[bool, bool, bool, bool, str]:
        """Least first: nothing to restart, nothing to lose, no fault to be blamed on the toolkit, and no job."""
        return (
            not toolkit_records.is_updated(node, self._toolkit),
            not self._is_down(node),
            health.trouble(node, node.vendors) is not None,
            bool(node.gpu_users),
            node.name,
        )

    def _is_down(self, node: NodeView) -> bool:
        pod = node.pod_of(self._toolkit)
        return pod is not None and not pod.ready

    def _why_none_starts(self, behind: list[NodeView]) -> StopReason | None:
        """It is blocked only when no node is left that comes free by itself."""
        found = [(obstacle, node.name) for node in behind if (obstacle := self.obstacle(node))]
        if not found:
            return None
        first, name = min(found, key=lambda each: (each[0].phase == Phase.BLOCKED, each[1]))
        more = f" (and {len(found) - 1:,} more)" if len(found) > 1 else ""
        return StopReason(first.phase, f"{name}{more}: " + first.reason)


def soaking(fleet: Fleet, rollout: Rollout, now: float) -> StopReason | None:
    unproven = [each for each in rollout.status.canaries if not each.soaked]
    if not unproven:
        return None
    cause = canary.why_soaking(fleet, rollout, now) or f"{unproven[0].node} went first, and its operands have to work"
    return StopReason(Phase.WAITING, messages.run(cause, f"gpuguard why {unproven[0].node}"))
