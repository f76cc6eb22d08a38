"""An administrator in a hurry. No job ends by itself, so the rollouts get on only by `gpuguard rollout expedite`."""

import asyncio
import random

from gpuguard.basics import objects
from gpuguard.kube import resources
from gpuguard.sandbox.referee.record import ENDED
from tests.soak.scenario import ZONE


async def work(run):
    """Each rollout waits for a while first. Half of them are expedited in one zone before they are in the rest."""
    chance, tried = random.Random(f"{run.scenario.seed} expedites"), set()
    while True:
        await asyncio.sleep(chance.uniform(1, 3))
        for rollout in filter(_is_waited_for, await run.admin.list(resources.ROLLOUTS)):
            name = objects.name(rollout)
            selector = ("--selector", f"{ZONE}=a") if name not in tried and chance.random() < 0.5 else ()
            tried.add(name)
            # It may be refused: the rollout has just ended, or the zone is done, or the API server is away.
            await run.cluster.cli("rollout", "expedite", name, "--by", "1m", "--yes", *selector)


def _is_waited_for(rollout):
    status = rollout.get("status", {})
    is_expedited = any(not each.get("nodes") for each in rollout["spec"].get("expedites", ()))
    is_driver = rollout["spec"].get("type", "Driver") == "Driver"
    return is_driver and status.get("phase") not in ENDED and status.get("waiting") and not is_expedited
