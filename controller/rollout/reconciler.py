"""The rollouts' pass in a cluster: when it runs, what it asks, and what it writes."""

from collections.abc import Collection, Iterator

from gpuguard.api import names
from gpuguard.api.record import Rollout
from gpuguard.cluster.nodes import NodeView
from gpuguard.cluster.snapshot import POLICY, ROLLOUT, Changes
from gpuguard.controller.cluster.context import Context
from gpuguard.controller.moves import Moves
from gpuguard.controller.rollout import ahead, fencing, gates, images, metrics, notices, reboots, undo
from gpuguard.controller.rollout.history import History
from gpuguard.controller.rollout.preflight import Preflight
from gpuguard.controller.rollout.records import Records
from gpuguard.controller.rollout.visits import Visits
from gpuguard.rollout import passes
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.lifecycle import canary, containment, deadlines, skipping
from gpuguard.rollout.passes import Report
from gpuguard.rollout.scheduler import steering, waiting
from gpuguard.rollout.scheduler.schedule import Choice, Findings
from gpuguard.rollout.state import windows
from gpuguard.rollout.state.reboot_requests import is_due, next_note


class Rollouts:
    """The reconciler, which is also the `passes.Effects` and the `passes.Checks` of a cluster."""

    def __init__(self, context: Context) -> None:
        self._history = History(context)
        self._records = Records(context, self._history)
        self._context = context
        context.snapshot.watched_since = context.clock()
        self._moves = Moves(context)
        self._visits = Visits(context, self._history, self._moves)
        self._preflight = Preflight(context)
        self._gatekeeper = gates.Gatekeeper(context)
        self._undoer = undo.Undoer(context)
        self._probes: set[str] = set()  # Those that this pass still wants.
        self._notices = notices.Notices(context)
        self._more_notices = False
        self._busy = True
        self._selection: dict[str, tuple[str, ...]] = {}  # While idle: by node, the policies that select it.

    async def reconcile(self, changes: Changes) -> float | None:
        """Jobs are resumed after the pass has steered new pods to upgraded nodes, and also if it has failed."""
        try:
            delay = await self._pass(changes)
        except Exception:
            await self._moves.follow()
            raise
        if (wake_at := await self._moves.follow()) is None:
            return delay
        wait = max(wake_at - self._context.clock(), 0)
        return wait if delay is None else min(wait, delay)

    async def _pass(self, changes: Changes) -> float | None:
        if not self._busy and not self._stirred_by(changes):
            return None
        self._busy, self._probes = True, set()  # Busy, so that a pass that fails is repeated in full.
        contained = self._context.cluster.faults.contained_to_a_node
        fleet, report = await passes.run(self._records, effects=self, checks=self, contained=contained)
        self._busy = bool(fleet.active or report.messages or report.wake_at or self._more_notices)
        self._selection = {} if self._busy else {node.name: _selecting(fleet, node) for node in fleet.nodes}
        wake_at = min((*report.wake_at, *filter(None, self._deadlines(fleet))), default=None)
        return None if wake_at is None else max(wake_at - self._context.clock(), 0)

    async def note_requests(self) -> None:
        await fencing.end_skips(self._context, self._fleet())  # Before a rollout finds such a node closed.
        await reboots.note_requests(self._context)

    def note_joining(self, rollout: Rollout, choice: Choice) -> None:
        """Saving the record is all that it takes."""

    async def catch_up(self) -> None:
        await self._history.catch_up(self._fleet())
        if any(not slot.begun for _, slot in self._fleet().slots.values()):
            await self._context.cluster.catch_up_on_nodes()

    async def move_nodes(self) -> Report:
        report = await self._visits.advance(self._fleet())
        report.wake_at += filter(None, [self._history.next_retry()])
        self._gatekeeper.forget_expired()
        await self._preflight.renew(self._fleet())
        return report

    async def prove_images(self, fleet: Fleet, rollout: Rollout) -> Rollout:
        rollout, probes = await images.prove(self._context, fleet, rollout)
        self._probes |= probes
        return rollout

    def findings(self, rollout: Rollout) -> Findings:
        gate, is_asking = self._gatekeeper.objection(rollout), self._gatekeeper.is_asking(rollout)
        return Findings(self._preflight.refusals(rollout), gate, gate_answered=not is_asking)

    async def ask_about(self, fleet: Fleet, rollout: Rollout, choice: Choice, asked: set[str]) -> bool:
        unchecked = [node for node in choice.start if node.name not in asked]
        if not unchecked:
            return await reboots.start_checks(self._context, fleet, rollout, choice.start)
        if not asked:
            self._notices.spare_the_untold(fleet, rollout)
        if not asked and not await self._gatekeeper.is_open(fleet, rollout):
            return True
        if not await self._preflight.passes(fleet, rollout, unchecked):
            # Where one node is blocked others tend to be, so find them all now and not one choice at a time.
            unchecked = [node for node in choice.pending if node.name not in choice.blocked]
            await self._preflight.passes(fleet, rollout, (node for node in unchecked if node not in choice.start))
        asked.update(node.name for node in unchecked)
        await self._context.cluster.catch_up_on_nodes()
        return True

    async def follow_up(self, fleet: Fleet, rollout: Rollout, choice: Choice) -> Collection[str]:
        await self._undoer.write_if_due(fleet, rollout)
        to_steer = steering.wanted(fleet, rollout, choice)
        await self._preflight.passes(fleet, rollout, (n for n in to_steer if not n.has_taint(names.STEERING_TAINT)))
        return {node.name for node in to_steer} - self._preflight.refusals(rollout).keys()

    async def fence(self, fleet: Fleet, wanted: Collection[str]) -> None:
        await fencing.fence_only(self._context, fleet, wanted)

    async def tidy(self, fleet: Fleet, steered: Collection[str]) -> None:
        context = self._context
        await fencing.taint_only(context, fleet, steered)
        self._more_notices = await self._notices.post(fleet)
        await images.end_probes(context, fleet, self._probes)
        await reboots.end_checks(context, fleet)
        await ahead.end_withholding(context, fleet)
        ahead.report(context, fleet)
        await self._records.tidy(fleet)
        metrics.publish(fleet)

    def _fleet(self) -> Fleet:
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
            if node and (node.in_flight or node.fenced or node.has_taint(names.STEERING_TAINT)):
                return True
            if node and (node.derived(next_note) or is_due(node) or skipping.is_taken_back(node)):
                return True
            if node and ((policies and fleet.needs(node)) or containment.is_off_record(fleet, node)):
                return True
        return False

    def _deadlines(self, fleet: Fleet) -> Iterator[float | None]:
        now = self._context.clock()
        yield self._preflight.next_expiry()
        yield self._gatekeeper.next_expiry()
        yield now + notices.PAUSE_SECONDS if self._more_notices else None
        for rollout in fleet.active:
            yield deadlines.next_change(fleet, rollout, now)
            yield now + waiting.LOOK_AGAIN_SECONDS if rollout.status.waiting else None
            yield windows.next_change(fleet.spec_of(rollout).windows, now)
            if (wanted := canary.rules(fleet, rollout)) and not rollout.status.halt:
                ends = (canary.soak_ends(wanted, each) for each in rollout.status.canaries if not each.soaked)
                # Past its end, a soak waits for jobs, and their pods wake the pass.
                yield from (
                    end for end in ends if end and (end > now or len(rollout.status.canary_jobs) >= wanted.jobs)
                )


def _selecting(fleet: Fleet, node: NodeView) -> tuple[str, ...]:
    return tuple(name for name, policy in fleet.policies.items() if node.vendors and policy.selects(node))
