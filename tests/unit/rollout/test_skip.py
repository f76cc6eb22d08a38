"""A failed node that is skipped stays out of service, and hides no other failure."""

import pytest

from gpuguard.cli import rollout as commands
from gpuguard.explain import pace
from gpuguard.operands import uninstall
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.lifecycle import skipping
from tests.support import builders
from tests.support.jobs import done, pass_time
from tests.support.model import rolling, stage_of

UNCORDON = {"spec": {"unschedulable": None}}


def halted(count=3, broken=1, **policy):
    model, hosts = rolling(count, **policy)
    for host in hosts[:broken]:
        host.broken = True
    assert model.run(hours=2) == "Halted"
    assert [stage_of(host) for host in hosts[:broken]] == ["Failed"] * broken
    return model, hosts


def skip(model, host):
    """As the command does. Returns whether the rollout goes on."""
    rollout, node = model.rollout, model.snapshot.node(host.name)
    goes_on = skipping.lifts_the_halt(Fleet(model.snapshot), rollout, host.name)
    spec = {"skipped": [*rollout.spec.skipped, host.name], "retries": rollout.spec.retries + goes_on}
    model.snapshot.put(builders.patched(rollout.obj, {"spec": spec}))
    model.patch(host, skipping.node_patch(node, uninstall.unwinding_patch(node)))
    model.reconcile()
    return goes_on


def test_the_rest_go_on_and_the_skipped_node_is_not_counted_among_them():
    model, hosts = halted(maxUnavailable=1)
    assert skip(model, hosts[0])
    assert model.run(hours=2) == "Complete"
    assert (model.rollout.status.progress, model.rollout.status.message) == ("2/2", "2 nodes updated")
    assert not hosts[0].schedulable


def test_a_skipped_node_takes_no_lane_from_the_estimate():
    model, hosts = halted(8, maxUnavailable=2)
    skip(model, hosts[0])
    assert pace.lanes(Fleet(model.snapshot), model.rollout) == 2


@pytest.mark.parametrize("is_uninstalled", [False, True])
def test_a_driver_managers_uncordon_does_not_return_it_to_service(is_uninstalled):
    model, (host, *_) = halted()
    skip(model, host)
    pass_time(model, 30)
    if is_uninstalled:
        model.patch(host, uninstall.farewell_patch(model.snapshot.node(host.name)) or {})
    model.patch(host, UNCORDON)

    assert not host.schedulable
    assert model.snapshot.node(host.name).outage == "it failed in a rollout, and was skipped"


def test_promise_9_skipping_one_of_two_failed_nodes_leaves_the_rollout_halted():
    model, hosts = halted(4, broken=2, maxUnavailable=2)
    assert not skip(model, hosts[0])
    pass_time(model, 30)
    assert model.rollout.status.phase == "Halted"
    assert not {host.name for host in hosts[2:]} & set(done(model))


def test_promise_4_it_counts_against_the_budget_of_a_later_rollout():
    model, hosts = halted(maxUnavailable=1)
    skip(model, hosts[0])
    model.run(hours=2)
    model.change_driver("600")
    pass_time(model, 30)
    assert (model.rollout.status.phase, done(model)) == ("Blocked", [])


def test_an_undo_says_that_it_leaves_the_change_on_the_skipped_node():
    model, hosts = halted(1)
    skip(model, hosts[0])
    said = commands._what_goes_back(Fleet(model.snapshot), model.rollout, model.now)
    assert said == ["  Skipped, and so left with the change: n0"]
