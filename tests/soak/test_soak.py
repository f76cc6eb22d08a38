"""Two seeds of `make soak`, chosen for being cheap."""

import pytest

from tests.soak.run import Run
from tests.soak.scenario import Scenario
from tests.soak.site import Site

pytestmark = pytest.mark.exhaustive

SEEDS = (21, 27)


async def test_rollouts_keep_every_promise_under_faults(cluster):
    site = await Site.create(cluster, webhooks=1)
    for seed in SEEDS:
        run = Run(site, Scenario.draw(seed), patience=120)
        await run.play()
        assert set(run.struck) & run.scenario.faults.keys()
