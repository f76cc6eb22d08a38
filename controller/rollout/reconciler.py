"""One pass: move the nodes in flight, record where they are, and start as many more as the policy allows."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from controller.cluster.context import Context
from controller.rollout import ahead, gates, images, metrics, taints, undo
from controller.rollout.preflight import Preflight
from controller.rollout.records import Records
from controller.rollout.visits import Report, Visits
from policy import names
from policy.cluster.nodes import NodeView
from policy.cluster.snapshot import POLICY, ROLLOUT, Changes
from policy.rollout import canary, containment, progress, schedule, steering, summary, windows
from policy.rollout.fleet import Fleet
from policy.rollout.record import Rollout
from policy.rollout.schedule import Choice, Findings


class _Upkeep(NamedTuple):
    """What a rollout wants kept in place. Whatever no rollout wants is removed."""

    steered: Collection[str] = ()
    probes: Collection[str] = ()


class Rollouts:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._visits = Visits(context)
        self._preflight = Preflight(context)
        self._records = Records(context)
        self._gatekeeper = gates.Gatekeeper(context)
        self._undoer = undo.Undoer(context)
        self._busy = True
        self._selection: dict[str, tuple[str, ...]] = {}  # While idle: by node, the policies that select it.

    async def reconcile(self, changes: Changes) -> float | None:
        if not self._busy and not self._stirred_by(changes):
            return None
        self._busy = True  # So that a pass that fails is repeated in full.
        context = self._context
        retry_at = await self._records.open_and_close()
        if any(not slot.begun for _, slot in self._fleet().slots.values()):
            await context.cluster.catch_up_on_nodes()
        report = await self._visits.advance(self._fleet())

        self._gatekeeper.forget_expired()
        await self._preflight.renew(self._fleet())
        upkeep = []
        for rollout in self._fleet().active:
            with context.cluster.faults.contained_to_a_node(rollout.obj):
                upkeep.append(await self._advance(rollout.name, report))

        fleet = self._fleet()
        await taints.taint_only(context, fleet, {node for each in upkeep for node in each.steered})
        await images.end_probes(context, fleet, {probe for each in upkeep for probe in each.probes})
        await ahead.end_withholding(context, fleet)
        ahead.report(context, fleet)
        await self._records.tidy(fleet)
        metrics.publish(fleet)
        self._busy = bool(fleet.active or report.messages or retry_at)
        self._selection = {} if self._busy else {node.name: _selecting(fleet, node) for node in fleet.nodes}
        wake_at = min((*report.wake_at, *filter(None, (retry_at, *self._deadlines(fleet)))), default=None)
        return None if wake_at is None else max(wake_at - context.clock(), 0)

    def _fleet(self) -> Fleet:
        """A new one after each await, across which the snapshot changes."""
        return Fleet(self._context.snapshot)

    def _stirred_by(self, changes: Changes) -> bool:
        """Whether an idle fleet needs a full pass. This looks only at what changed."""
        if changes.everything or changes.kinds & {POLICY, ROLLOUT}:
            return True
        fleet = self._fleet()
        for name in changes.nodes:
            node = fleet.snapshot.node(name)
            policies = _selecting(fleet, node) if node else ()
            if policies != self._selection.get(name, ()):
                return True
            if node and (node.in_flight or node.has_taint(names.STEERING_TAINT) or (policies and fleet.needs(node))):
                return True
            if node and containment.is_off_record(fleet, node):
                return True
        return False

    async def _advance(self, name: str, report: Report) -> _Upkeep:
        context, fleet = self._context, self._fleet()
        before = next((rollout for rollout in fleet.active if rollout.name == name), None)
        if before is None:
            return _Upkeep()
        rollout = progress.follow(fleet, before, report.messages, report.ended, context.clock())
        rollout, probes = await images.prove(context, fleet, rollout)
        fleet, choice = await self._choose(rollout)
        now = context.clock()
        rollout = summary.summarised(fleet, progress.open_slots(fleet, rollout, choice, now), choice, now)
        await self._records.save(fleet, before, rollout)
        await self._undoer.write_if_due(fleet, rollout)
        to_steer = steering.wanted(fleet, rollout, choice)
        await self._preflight.passes(fleet, rollout, (n for n in to_steer if not n.has_taint(names.STEERING_TAINT)))
        return _Upkeep({node.name for node in to_steer} - self._preflight.refusals(rollout).keys(), probes)

    async def _choose(self, rollout: Rollout) -> tuple[Fleet, Choice]:
        """Choose, ask about what was chosen, and choose again until every node that is to start has passed."""
        context, passed = self._context, set[str]()
        while True:
            fleet = Fleet(context.snapshot, rollout)
            findings = Findings(self._preflight.refusals(rollout), self._gatekeeper.objection(rollout))
            choice = schedule.choose(fleet, rollout, findings, context.clock())
            unchecked = [node for node in choice.start if node.name not in passed]
            if not unchecked:
                return fleet, choice
            if not passed and not await self._gatekeeper.is_open(fleet, rollout):
                continue
            if not await self._preflight.passes(fleet, rollout, unchecked):
                # Where one node is blocked others tend to be, so find them all now and not one choice at a time.
                unchecked = [node for node in choice.pending if node.name not in choice.blocked]
                await self._preflight.passes(fleet, rollout, (node for node in unchecked if node not in choice.start))
            passed.update(node.name for node in unchecked)
            await context.cluster.catch_up_on_nodes()

    def _deadlines(self, fleet: Fleet) -> Iterator[float | None]:
        now = self._context.clock()
        yield self._preflight.next_expiry()
        yield self._gatekeeper.next_expiry()
        for rollout in fleet.active:
            yield windows.next_change(fleet.spec_of(rollout).windows, now)
            if (wanted := canary.rules(fleet, rollout)) and not rollout.status.halt:
                yield from (canary.soak_ends(wanted, each) for each in rollout.status.canaries if not each.soaked)


def _selecting(fleet: Fleet, node: NodeView) -> tuple[str, ...]:
    return tuple(name for name, policy in fleet.policies.items() if node.vendors and policy.selects(node))
