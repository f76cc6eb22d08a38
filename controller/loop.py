"""Runs a reconciler whenever something changes, or when it asked to be woken."""

import asyncio
import contextlib
import logging
import time
from typing import Protocol

from prometheus_client import Counter

from gpuguard.cluster.snapshot import Changes
from gpuguard.controller.cluster.watches import Cluster
from gpuguard.kube import errors

log = logging.getLogger(__name__)

RESYNC_SECONDS = 300
MIN_REST_SECONDS = 0.01
MAX_BACKOFF_SECONDS = 15

PASSES = Counter(
    "gpuguard_reconciles_total", "Rounds of work by each part of the controller.", ["reconciler", "outcome"]
)


class Reconciler(Protocol):
    async def reconcile(self, changes: Changes) -> float | None:
        """Do one pass, and return the most seconds until the next. A KubeError has the pass repeated."""


async def run(reconciler: Reconciler, cluster: Cluster) -> None:
    """Only the loss of the Lease ends the loop. A bug that the reconciler did not contain costs one pass."""
    name = type(reconciler).__name__
    pending, woken = Changes(everything=True), asyncio.Event()

    def collect(changes: Changes) -> None:
        pending.add(changes)
        woken.set()

    cluster.listen(collect)
    await cluster.synced()
    failures, resync_at = 0, time.monotonic() + RESYNC_SECONDS
    while True:
        if not cluster.is_current:  # Deciding from a cache that may be old is worse than waiting.
            await asyncio.sleep(1)
            continue
        if time.monotonic() >= resync_at:
            pending.everything, resync_at = True, time.monotonic() + RESYNC_SECONDS
        changes, pending = pending, Changes()
        woken.clear()
        started = time.process_time()
        delay: float | None = MAX_BACKOFF_SECONDS
        outcome = "failed"
        try:
            with cluster.faults.contained_to_a_node():
                delay, outcome = await reconciler.reconcile(changes), "ok"
        except errors.KubeError as error:
            log.log(logging.DEBUG if isinstance(error, errors.Conflict) else logging.WARNING, "%s: %s", name, error)
            PASSES.labels(name, "retry").inc()
            pending.add(changes)
            await asyncio.sleep(min(0.05 * 2**failures, MAX_BACKOFF_SECONDS))
            failures = min(failures + 1, 10)
            continue
        PASSES.labels(name, outcome).inc()
        if outcome == "failed":
            pending.add(changes)
        failures = 0
        # Resting as long as the pass worked lets a burst of changes share the next one.
        await asyncio.sleep(min(max(time.process_time() - started, MIN_REST_SECONDS), 1))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(resync_at - time.monotonic(), RESYNC_SECONDS if delay is None else delay)):
                await woken.wait()
