"""One pass: move the nodes in flight, record where they are, and start as many more as the policy allows."""

import contextlib
from collections.abc import Iterator

from controller.context import Context
from controller.rollout import gates, images, metrics, undo
from controller.rollout.flights import Flights, Report
from controller.rollout.preflight import Preflight
from controller.rollout.records import Records
from kube import errors
from policy import durations, names
from policy.nodes import NodeView
from policy.rollout import canary, needs, progress, schedule, steering, windows
from policy.rollout.fleet import Fleet
from policy.rollout.record import Rollout, Stage
from policy.rollout.schedule import Choice, Findings
from policy.rollout.undo import CannotUndo, is_written, mark
from policy.snapshot import POLICY, ROLLOUT, Changes
from vendors import objects

_LASTING_REFUSALS = (400, 403, 422)  # From an admission webhook, RBAC, and a schema or admission policy.


class Rollouts:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._flights = Flights(context)
        self._preflight = Preflight(context)
        self._records = Records(context)
        self._closed_gates: dict[str, tuple[str, float]] = {}
        self._undo_refused: set[str] = set()
        self._busy = True
        self._selection: dict[str, tuple[str, ...]] = {}

    async def reconcile(self, changes: Changes) -> float | None:
        if not self._busy and not self._stirred_by(changes):
            return None
        self._busy = True
        context, now = self._context, self._context.clock()
        self._closed_gates = {name: entry for name, entry in self._closed_gates.items() if now < entry[1]}
        await self._records.succeed()
        if any(slot.stage == Stage.PREFLIGHT for _, slot in self._fleet().slots.values()):
            await context.cluster.catch_up_on_nodes()
        report = await self._flights.advance(self._fleet())
        await self._preflight.renew(self._fleet())
        steered: set[str] = set()
        probes: set[str] = set()
        for name in [rollout.name for rollout in self._fleet().active]:
            await self._advance(name, report, steered, probes)
        fleet = self._fleet()
        await self._steer(fleet, steered)
        await images.end_probes(context, fleet, probes)
        await self._records.tidy(fleet)
        metrics.publish(fleet)
        self._busy = bool(fleet.active or report.messages)
        self._selection = {} if self._busy else {node.name: _selecting(fleet, node) for node in fleet.nodes}
        wake_at = min((*report.wake_at, *filter(None, self._deadlines(fleet))), default=None)
        return None if wake_at is None else max(wake_at - context.clock(), 0)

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
            if node and (node.in_flight or node.has_taint(names.STEERING_TAINT) or (policies and fleet.needs(node))):
                return True
        return False

    async def _advance(self, name: str, report: Report, steered: set[str], probes: set[str]) -> None:
        context, fleet = self._context, self._fleet()
        before = next((rollout for rollout in fleet.active if rollout.name == name), None)
        if before is None:
            return
        rollout = progress.follow(fleet, before, report.messages, report.ended, context.clock())
        rollout, wanted = await images.prove(context, fleet, rollout)
        probes |= wanted
        fleet, choice = await self._choose(rollout)
        now = context.clock()
        rollout = progress.summarised(fleet, progress.open_slots(fleet, rollout, choice, now), choice, now)
        await self._records.save(fleet, before, rollout)
        await self._undo_if_due(fleet, rollout)
        to_steer = steering.wanted(fleet, rollout, choice)
        await self._preflight.passes(fleet, rollout, (n for n in to_steer if not n.has_taint(names.STEERING_TAINT)))
        steered |= {node.name for node in to_steer} - self._preflight.refusals(rollout).keys()

    async def _choose(self, rollout: Rollout) -> tuple[Fleet, Choice]:
        """Choose, ask about what was chosen, and choose again until every node that is to start has passed."""
        context, passed = self._context, set[str]()
        while True:
            fleet, gate = Fleet(context.snapshot, rollout), self._closed_gates.get(rollout.name, (None, 0))[0]
            choice = schedule.choose(fleet, rollout, Findings(self._preflight.refusals(rollout), gate), context.clock())
            unchecked = [node for node in choice.start if node.name not in passed]
            if not unchecked:
                return fleet, choice
            if not passed and not await self._gate_is_open(fleet, rollout):
                continue
            if not await self._preflight.passes(fleet, rollout, unchecked):
                # Where one node is blocked others tend to be, so find them all now and not one choice at a time.
                unchecked = [node for node in choice.pending if node.name not in choice.blocked]
                await self._preflight.passes(fleet, rollout, (node for node in unchecked if node not in choice.start))
            passed.update(node.name for node in unchecked)
            await context.cluster.catch_up_on_nodes()

    async def _gate_is_open(self, fleet: Fleet, rollout: Rollout) -> bool:
        context, wanted = self._context, fleet.spec_of(rollout).gates
        if wanted and not rollout.spec.undoes:  # noqa: SIM102
            if reason := await gates.closed(wanted, context.client, context.namespace):
                until = context.clock() + durations.seconds(context.settings.rollouts.retry_blocked)
                self._closed_gates[rollout.name] = (reason, until)
        return rollout.name not in self._closed_gates

    async def _undo_if_due(self, fleet: Fleet, rollout: Rollout) -> None:
        context, owner = self._context, fleet.owner_of(rollout)
        automatic = rollout.status.halt and fleet.spec_of(rollout).failures.undo and not rollout.spec.undoes
        if not owner or not (automatic or rollout.spec.undo) or is_written(rollout, owner):
            return
        if mark(rollout) in self._undo_refused or not context.settings.enforcing:
            return
        if not rollout.spec.undo and needs.unsettled(owner, fleet.snapshot):
            return  # Someone may just have written a remedy, which an undo would overwrite.
        try:
            await undo.write(context, rollout)
        except (CannotUndo, errors.ApiError) as refusal:
            if isinstance(refusal, errors.ApiError) and refusal.code not in _LASTING_REFUSALS:
                raise
            self._undo_refused.add(mark(rollout))
            context.events.emit(rollout.obj, "UndoFailed", str(refusal), warning=True)
        else:
            note = f"Wrote the earlier driver settings back. To make that last: gpuguard rollout undo {rollout.name}"
            context.events.emit(rollout.obj, "Undoing", note, warning=True)

    async def _steer(self, fleet: Fleet, wanted: set[str]) -> None:
        for cached in fleet.nodes:
            if cached.has_taint(names.STEERING_TAINT) == (cached.name in wanted):
                continue
            if node := await self._context.fresh_node(cached.name, with_pods=False):
                taints = [taint for taint in objects.taints(node.obj) if taint["key"] != names.STEERING_TAINT["key"]]
                taints += [names.STEERING_TAINT] if node.name in wanted else []
                with contextlib.suppress(errors.NotFound):
                    await self._context.patch_node(node, {"spec": {"taints": taints or None}})

    def _deadlines(self, fleet: Fleet) -> Iterator[float | None]:
        now = self._context.clock()
        yield self._preflight.next_expiry()
        yield from (until for _, until in self._closed_gates.values())
        for rollout in fleet.active:
            yield windows.next_change(fleet.spec_of(rollout).windows, now)
            if (wanted := canary.rules(fleet, rollout)) and not rollout.status.halt:
                yield from (canary.soak_ends(wanted, each) for each in rollout.status.canaries if not each.soaked)


def _selecting(fleet: Fleet, node: NodeView) -> tuple[str, ...]:
    return tuple(name for name, policy in fleet.policies.items() if node.vendors and policy.selects(node))
