"""Which node gets the only fence: one that a job fills, or one with GPUs to spare."""

import pytest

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
