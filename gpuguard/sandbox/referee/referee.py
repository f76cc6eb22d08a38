"""The verdict on a run."""

import asyncio
import contextlib
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Self

from gpuguard.sandbox.cluster import Cluster
from gpuguard.sandbox.referee import (
    budget,
    consent,
    containment,
    fences,
    hosts,
    removals,
    reports,
    restoration,
    stopping,
    suspensions,
)
from gpuguard.sandbox.referee.record import Breach
from gpuguard.sandbox.referee.witness import Witness
from gpuguard.sandbox.sim import Fact, Simulation

LOOKS = 4
"""A report is untrue only if it is so in this many looks, however slow the machine makes each."""


class PromiseBroken(AssertionError):
    pass


class Referee:
    """Whatever a service account in gpuguard's namespace does counts as gpuguard's doing."""

    def __init__(self, cluster: Cluster, facts: Sequence[Fact] = ()) -> None:
        self._cluster = cluster
        self._witness = Witness(cluster)
        self._facts = facts
        self._harm: list[Breach] = []
        self._excused: set[tuple[int, str | None, str]] = set()

    async def __aenter__(self) -> Self:
        await self._witness.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._witness.stop()

    def excuse(self, promise: int, node: str | None = None, about: str = "") -> None:
        """Expect this promise to be broken, as when the run itself kills a driver under a job.

        With `about`, only the breaches that say so are excused.
        """
        self._excused.add((promise, node, about))

    @contextlib.contextmanager
    def harmless(self) -> Iterator[None]:
        """Within this block no driver or workload may stop, whoever stops it."""
        start = len(self._facts)
        yield
        self._harm += hosts.harm(self._facts[start:])

    async def breaches(self, *, finished: bool = False) -> list[Breach]:
        """All that went wrong so far. Once a run is `finished`, so is a node that is still held."""
        record = await self._witness.record()
        found = [
            *self._harm,
            *hosts.breaches(self._facts, record),
            *removals.of_pods(record),
            *removals.of_daemon_sets(record),
            *budget.breaches(record),
            *fences.breaches(record),
            *consent.breaches(record),
            *stopping.breaches(self._facts, record),
            *suspensions.breaches(record),
            *(suspensions.unfinished(record) if finished else ()),
            *containment.breaches(record),
            *restoration.breaches(record),
            *restoration.lifted_cordons(record),
            *(restoration.unfinished(record) if finished else ()),
        ]
        return sorted(dict.fromkeys(found))

    async def check(self, *, finished: bool = False) -> None:
        breaches = await self.breaches(finished=finished)
        if left := [breach for breach in breaches if not self._is_excused(breach)]:
            raise PromiseBroken("\n".join(map(str, left)))

    async def check_reports(
        self,
        sim: Simulation,
        wanted: Mapping[str, str],
        patience: float,
        commands: reports.Commands = reports.run_commands,
    ) -> None:
        """Compare `doctor`, `status` and the conditions with the hosts. `wanted` has each vendor's driver version."""
        await self._await_true_reports(sim, wanted, patience, None)  # Conditions lag the most, and are cheap to read.
        await self._await_true_reports(sim, wanted, patience, commands)

    async def _await_true_reports(
        self, sim: Simulation, wanted: Mapping[str, str], patience: float, commands: reports.Commands | None
    ) -> None:
        """The fleet may be on the move, and reports rightly lag behind it. So an untruth has to last.

        It has to be there at every look for `patience` seconds, by the hosts both before and after that look.
        """
        lasting: set[Breach] | None = None
        deadline, looks, pause = time.monotonic() + patience, 0, 1.0
        while True:
            before = reports.machines(sim, wanted)
            said = await reports.read(self._cluster, commands)
            if not isinstance(said, str):
                found = set(reports.breaches(before, said))
                found &= set(reports.breaches(reports.machines(sim, wanted), said))
                lasting = {each for each in found if not self._is_excused(each)} if lasting is None else lasting & found
                if not lasting:
                    return
            looks += 1
            if looks >= LOOKS and time.monotonic() > deadline:
                break
            await asyncio.sleep(pause)
            pause = min(2 * pause, patience / LOOKS if commands else 1)
        if isinstance(said, str):
            raise PromiseBroken(f"promise 8: doctor or status gave no report: {said}")
        broken = PromiseBroken("\n".join(map(str, sorted(lasting or ()))))
        broken.add_note("\n".join(f"{view}: {json.dumps(words)}" for view, words in said._asdict().items()))
        raise broken

    def _is_excused(self, breach: Breach) -> bool:
        return any(
            promise == breach.promise and node in (None, breach.node) and about in breach.text
            for promise, node, about in self._excused
        )
