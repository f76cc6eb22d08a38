"""Processes that take seeds from one queue. Each has a control plane of its own, which all of its seeds use."""

import asyncio
import contextlib
import functools
import gc
import logging
import multiprocessing
import queue
import signal
import sys
import time
import traceback
from typing import NamedTuple

import uvloop

from gpuguard.controller.crds import definitions
from gpuguard.sandbox import install
from gpuguard.sandbox.control_plane import ControlPlane
from tests.soak.run import Run
from tests.soak.scenario import Scenario
from tests.soak.site import Site
from tests.support import warm

PATIENCE_SECONDS = 90  # Only a seed that fails waits this long.

_PROCESSES = multiprocessing.get_context("spawn")


class Outcome(NamedTuple):
    seed: int
    failure: str
    seconds: float = 0
    had: tuple[str, ...] = ()
    """The faults that struck, and the scenario's traits."""
    stopped: tuple[str, ...] = ()


class _Cluster(warm.ForkingCluster):
    async def helm(self, *arguments, stdin=""):
        """On a loop of asyncio's own, because uvloop cannot start a child in another process group."""
        return await asyncio.to_thread(asyncio.run, super().helm(*arguments, stdin=stdin))


def play(seeds, jobs):
    """Each seed's outcome as it comes. One that a dying worker took with it, or left undone, has failed."""
    left, taken = list(seeds), _PROCESSES.Value("i", 0)
    outcomes, stop = _PROCESSES.Queue(), _PROCESSES.Event()
    signal.signal(signal.SIGINT, lambda *_: stop.set())
    arguments = (list(seeds), taken, outcomes, stop)
    workers = [_PROCESSES.Process(target=_work, args=arguments) for _ in range(min(jobs, len(seeds)))]
    for worker in workers:
        worker.start()
    while any(worker.is_alive() for worker in workers) or not outcomes.empty():
        with contextlib.suppress(queue.Empty):
            outcome = outcomes.get(timeout=1)
            left.remove(outcome.seed)
            yield outcome
    for seed in left:
        if not stop.is_set() or seed in seeds[: taken.value]:
            yield Outcome(seed, "no worker finished it")


def _work(seeds, taken, outcomes, stop):
    def next_seed():
        with taken.get_lock():
            if stop.is_set() or taken.value == len(seeds) or not multiprocessing.parent_process().is_alive():
                return None
            taken.value += 1
            return seeds[taken.value - 1]

    signal.signal(signal.SIGINT, lambda *_: None)  # A child would inherit SIG_IGN.
    logging.getLogger().addHandler(logging.NullHandler())
    sys.setswitchinterval(0.001)  # Each request of a controller thread passes through the proxy in this one.
    gc.freeze()
    gc.set_threshold(50_000)
    definitions.wanted = functools.cache(definitions.wanted)  # Each controller and each `doctor` would derive them.
    install.FOLLOW_SECONDS = 1  # No seed changes the chart.
    uvloop.run(_play_all(iter(next_seed, None), outcomes.put))


async def _play_all(seeds, report):
    with ControlPlane() as plane:
        warm.serve(plane.workspace)
        await plane.start()
        async with _Cluster.connect(plane) as cluster:
            await cluster.cli("--version")  # The first fork blocks this loop, and a request under way could time out.
            site = await Site.create(cluster)
            for seed in seeds:
                run, started, failure = Run(site, Scenario.draw(seed), PATIENCE_SECONDS), time.monotonic(), ""
                try:
                    await run.play()
                except Exception:
                    failure = traceback.format_exc()
                had = (*run.struck, *run.scenario.traits)
                report(Outcome(seed, failure, time.monotonic() - started, had, tuple(run.stopped)))
