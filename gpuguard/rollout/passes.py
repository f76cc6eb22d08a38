"""The rollouts' pass: move the nodes in flight, record where they are, and start as many more as policies allow.

It is written once, as `run`. What it does to nodes is behind `Effects`, and what only a cluster can tell it is behind
`Checks`. The controller has both in a cluster. `gpuguard plan` and the tests have them in memory.
"""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from gpuguard.api.record import Phase, Rollout
from gpuguard.basics.objects import Obj
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.lifecycle import deadlines
from gpuguard.rollout.lifecycle.opening import RolloutStore
from gpuguard.rollout.scheduler import progress, schedule, sharing, summary, waiting
from gpuguard.rollout.scheduler.schedule import Choice, Findings
from gpuguard.rollout.state import capacity


@dataclass
class Report:
    """What came of moving the nodes in flight."""

    messages: dict[str, str] = field(default_factory=dict)
    ended: set[str] = field(default_factory=set)
    """Nodes with a slot that have no journal, and are getting none."""
    wake_at: list[float] = field(default_factory=list)


class Effects(Protocol):
    """What a pass does besides writing records, in the order in which it does it."""

    async def note_requests(self) -> None:
        """Make the `reboot_requests.next_note` of each node."""

    def note_joining(self, rollout: Rollout, choice: Choice) -> None:
        """The rollout is about to take slots in visits that others began."""

    async def move_nodes(self) -> Report:
        """Carry out the steps of each node in flight, until it has to wait."""

    async def follow_up(self, fleet: Fleet, rollout: Rollout, choice: Choice) -> Collection[str]:
        """Act on a saved record. Returns the nodes that new work should avoid."""

    async def fence(self, fleet: Fleet, wanted: Collection[str]) -> None:
        """Keep new work off just these nodes."""

    async def tidy(self, fleet: Fleet, steered: Collection[str]) -> None:
        """Remove whatever no rollout wants any more, and bring the policies' status up to date."""


class Checks(Protocol):
    """What a pass cannot tell from its snapshot."""

    async def catch_up(self) -> None:
        """Read what has to be known of the slots. Nodes then move on the same facts by which visits were shared."""

    async def prove_images(self, fleet: Fleet, rollout: Rollout) -> Rollout:
        """The rollout, with the kernel module images that are now known to exist."""

    def findings(self, rollout: Rollout) -> Findings:
        """The answers so far."""

    async def ask_about(self, fleet: Fleet, rollout: Rollout, choice: Choice, asked: set[str]) -> bool:
        """Add to the findings, and to the nodes `asked` about. False if there was nothing left to ask."""


async def run(
    records: RolloutStore,
    effects: Effects,
    checks: Checks,
    *,
    contained: Callable[[Obj], AbstractContextManager[object]] = nullcontext,
    is_forecast: bool = False,
) -> tuple[Fleet, Report]:
    """One pass. `contained` keeps a bug to the rollout at hand.

    A forecast supposes that whatever makes a rollout stand still is gone, and words no status, since nobody reads it.
    """
    clock = records.clock
    # The snapshot changes across each await, so a Fleet is built anew after one.
    current = partial(Fleet, records.snapshot, unhindered=is_forecast)

    await effects.note_requests()
    retry_at = await records.open_and_close()
    await checks.catch_up()

    # Visits are shared before any node moves, so that no crash lets one get too far for the rest of its work.
    for listed in sharing.may_share(current()):
        with contained(listed.obj):
            fleet = current()
            if (before := _if_still_open(fleet, listed)) is None:
                continue
            rollout = progress.soaks_put_off(fleet, before, clock())
            if sharing.has_visits_to_join(fleet, rollout):
                fleet, choice = await _choose(current, checks, rollout, clock)
                choice.start = [node for node in choice.start if node.name in fleet.slots]
                rollout = progress.open_slots(fleet, rollout, choice, clock())
                if choice.start:
                    effects.note_joining(rollout, choice)
                    rollout = rollout if is_forecast else capacity.fitted(rollout)
            await records.save(fleet, before, rollout)
            if len(rollout.status.in_flight) > len(before.status.in_flight):
                await checks.catch_up()

    report = await effects.move_nodes()
    if retry_at:
        report.wake_at.append(retry_at)

    claims: list[waiting.Claim] = []
    steered: set[str] = set()
    for listed in current().active:
        with contained(listed.obj):
            fleet = current()
            if (before := _if_still_open(fleet, listed)) is None:
                continue
            rollout = progress.follow(fleet, before, report.messages, report.ended, clock())
            rollout = await checks.prove_images(fleet, deadlines.follow(fleet, rollout, clock()))
            fleet, choice = await _choose(current, checks, rollout, clock)
            rollout = progress.open_slots(fleet, rollout, choice, clock())
            if is_forecast:
                rollout = _with_rough_phase(rollout, choice)
            else:
                rollout = summary.summarised(fleet, rollout, choice, clock())
            await records.save(fleet, before, rollout)
            claims.append(schedule.to_fence(fleet, rollout, choice, claims[-1].kept if claims else (), clock()))
            steered.update(await effects.follow_up(fleet, rollout, choice))

    await effects.fence(current(), waiting.granted(claims))
    fleet = current()
    await effects.tidy(fleet, steered)
    return fleet, report


def _if_still_open(fleet: Fleet, listed: Rollout) -> Rollout | None:
    return next((rollout for rollout in fleet.active if rollout.name == listed.name), None)


async def _choose(
    with_unsaved: Callable[[Rollout], Fleet], checks: Checks, rollout: Rollout, clock: Callable[[], float]
) -> tuple[Fleet, Choice]:
    """Choose, and ask about what was chosen until nothing is left to ask. Any news means choosing again."""
    asked: set[str] = set()
    while True:
        fleet = with_unsaved(rollout)
        version, findings = fleet.snapshot.version, checks.findings(rollout)
        choice = schedule.choose(fleet, rollout, findings, clock())
        while (version, findings) == (fleet.snapshot.version, checks.findings(rollout)):
            if not await checks.ask_about(fleet, rollout, choice, asked):
                return fleet, choice


def _with_rough_phase(rollout: Rollout, choice: Choice) -> Rollout:
    """Enough for other rollouts to know whether this one is worth waiting for."""
    is_blocked = choice.blocked and len(choice.blocked) == len(choice.pending)
    return rollout.with_status(phase=Phase.BLOCKED if is_blocked else Phase.PROGRESSING)
