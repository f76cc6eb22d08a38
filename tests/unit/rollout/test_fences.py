"""Which node gets the only fence: one that a job fills, or one with GPUs to spare."""

import pytest

from gpuguard.api import names
from tests.support.jobs import fenced, run
from tests.support.model import Job, rolling

MINUTE, HOUR, DAY = 60, 3600, 86400


@pytest.mark.parametrize(
    ("waited", "filling_age", "sharing_age", "expected"),
    [
        pytest.param(0, 5 * MINUTE, MINUTE, "filled", id="among young jobs, the fence that withholds nothing"),
        pytest.param(0, 9 * DAY, MINUTE, "shared", id="a long job does not keep the fence from a short one"),
        pytest.param(0, 9 * DAY, HOUR, "filled", id="at first, an hour is too long to withhold GPUs"),
        pytest.param(3 * DAY, 9 * DAY, HOUR, "shared", id="after days of waiting it is not"),
    ],
)
def test_the_fence_goes_where_it_is_likely_to_catch_a_node_soon_and_cheaply(waited, filling_age, sharing_age, expected):
    model, (shared, filled) = rolling(2, strategy="WhenIdle", maxWaiting=0)
    then = model.now + waited
    model.add_job(Job("filling", gpus=8, started=then - filling_age), [filled])
    model.add_job(Job("sharing", gpus=2, started=then - sharing_age), [shared])
    model.reconcile()

    model.now = then
    model.add_policy({"strategy": "WhenIdle", "maxWaiting": 1})
    model.reconcile()
    assert (filled.schedulable, shared.schedulable) == (expected != "filled", expected != "shared")


@pytest.mark.parametrize("has_fallen_idle", [False, True])
def test_promise_4_an_older_rollout_neither_takes_a_later_ones_fence_nor_adds_to_it(has_fallen_idle):
    model, (outdated,) = rolling(1, strategy="Auto", windows=[{"start": "00:05", "end": "06:00"}])
    model.pinning = False
    rebooting = model.add_node("rebooting")
    model.patch(rebooting, {"metadata": {"annotations": {names.REBOOT_REQUESTED: "kernel"}}})
    filling, sharing = run(model, [rebooting]), Job("sharing", gpus=2, started=model.now - 9 * DAY)
    model.add_job(sharing, [outdated])
    model.reconcile()
    assert (fenced(model), model.rollout.spec.type) == (["rebooting"], "Reboot")

    if has_fallen_idle:  # It keeps its fence until the window opens.
        model.finish(filling)
    model.finish(sharing)
    run(model, [outdated])
    model.reconcile()
    assert fenced(model) == ["rebooting"]
