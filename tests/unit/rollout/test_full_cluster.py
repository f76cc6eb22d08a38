"""A rollout gets on, even where the scheduler refills every GPU the moment that it is free."""

import itertools
import random

import pytest

from gpuguard.api.record import Phase
from gpuguard.cli.views import plan as plan_view
from gpuguard.cli.views import status as status_view
from gpuguard.cluster import flapping
from gpuguard.explain import status
from gpuguard.explain.findings.base import Inspection
from tests.support import builders
from tests.support.jobs import HOUR, done, fenced, limited, pass_time, run, skip
from tests.support.model import Model, rolling
from tests.support.reports import fleet, planned, prose
from tests.support.tiers import sampled

DAY = 24 * HOUR
TICK = HOUR  # A visit takes two.
RACKS = [{"key": "rack", "together": True}]


def full_cluster(count, rack=1, **policy):
    model = Model(tick=TICK)
    for index in range(count):
        model.add_node(f"n{index}", labels={"rack": str(index // rack)})
    model.add_policy({"strategy": "Auto"} | policy)
    return model


def hours_taken(model, dice, lengths, limit, gpus=8, declared=False, patch=None):
    """Every open GPU gets a job before the controller looks. The driver changes once jobs are of all ages."""
    ends, serial = {}, itertools.count()
    began = model.now + lengths[1] * HOUR
    while model.now < began + limit * HOUR:
        for job in [job for job, end in ends.items() if model.now >= end]:
            model.finish(job)
            del ends[job]
        for host in model.hosts.values():
            while host.schedulable and host.free >= gpus:
                length = dice.randint(*lengths)
                job = run(model, [host], f"j{next(serial)}", gpus, limited(length) if declared else patch)
                ends[job] = model.now + length * HOUR
        if model.now >= began:
            if model.version == "580":
                model.change_driver("595")
            model.reconcile()
            assert model.evictions == 0
            if model.rollout.status.phase.is_final:
                return (model.now - began) / HOUR
        model.tick()
    raise AssertionError(f"only {done(model)} are done: {model.rollout.status.message}")


@pytest.mark.parametrize("seed", sampled(range(40), quick=8))
def test_n_nodes_take_one_round_of_the_longest_job_for_each_set_of_fences_and_about_one_more(seed):
    dice = random.Random(seed)
    rack = dice.choice([1, 1, 2])
    fences, longest, gpus = rack * dice.randint(1, 3), dice.choice([12, 24]), dice.choice([8, 8, 4, 2])
    count = fences * dice.randint(1, 3)
    policy = {"maxUnavailable": dice.choice([rack, fences]), "maxWaiting": fences, "topology": RACKS}
    model = full_cluster(count, rack, strategy=dice.choice(["Auto", "WhenIdle"]), **policy)
    # Nodes that jobs share are fenced only after 4/3 of a round.
    rounds = count / fences + (1 if (gpus, rack) == (8, 1) else 4 / 3)
    bound = rounds * (longest + 2 * TICK / HOUR)
    assert hours_taken(model, dice, (longest // 2, longest), 2 * bound, gpus, dice.random() < 0.3) <= bound


@pytest.mark.parametrize("policy", [{"strategy": "Evict"}, {"deadline": "1h", "drain": {"notice": "1m"}}])
@pytest.mark.parametrize("rack", [1, 2])
def test_jobs_that_may_not_be_evicted_are_fenced_in_like_those_that_are_waited_for(policy, rack):
    model = full_cluster(4, rack, maxUnavailable=2, topology=RACKS, **policy)
    keeps_data = {"spec": {"volumes": [{"name": "scratch", "emptyDir": {}}]}}
    bound = (4 / 2 + 4 / 3) * (12 + 2)
    assert hours_taken(model, random.Random(0), (6, 12), 2 * bound, patch=keeps_data) <= bound


def test_a_weekly_window_is_enough_though_few_jobs_end_inside_it():
    model = full_cluster(8, maxUnavailable="100%", windows=[{"days": ["Sat"], "start": "02:00", "end": "08:00"}])
    assert hours_taken(model, random.Random(0), (12, 24), 21 * 24) <= 19 * 24


def test_promise_10_a_mark_that_has_run_out_captures_no_fence():
    model = full_cluster(4)
    mark = {"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "30m"}}}
    run(model, [model.hosts["n0"]], "long", patch=mark)
    model.now += DAY
    with pytest.raises(AssertionError, match=r"only \['n1', 'n2', 'n3'\] are done"):
        hours_taken(model, random.Random(0), (2, 4), 24, declared=True)


def test_a_job_that_never_ends_on_a_shared_node_loses_its_fence_in_the_end():
    model, (host,) = rolling(1, strategy="Auto")
    first = run(model, [host], "first", gpus=1)
    model.reconcile()
    skip(model, 24)
    run(model, [host], "endless", gpus=4)
    model.finish(first)
    seen = []
    for _ in range(5):
        skip(model, 23)
        seen.append(bool(fenced(model)))
    assert seen == [True, True, True, False, False]


def test_a_fence_stays_on_a_filled_node_whatever_better_ones_come():
    model, hosts = rolling(2, strategy="Auto")
    run(model, hosts[:1])
    earlier = run(model, hosts[1:])
    model.reconcile()
    model.now += DAY
    model.finish(earlier)
    run(model, hosts[1:], "short", patch=limited(1))
    model.reconcile()
    assert fenced(model) == ["n0"]


@pytest.mark.parametrize("approval", ["Automatic", "Manual"])
def test_a_fence_stays_through_a_further_driver_change(approval):
    model, hosts = rolling(2, strategy="Auto")
    for host in hosts:
        run(model, [host])
    pass_time(model, 2)
    since = model.snapshot.node("n0").fenced_since
    model.add_policy({"strategy": "Auto", "approval": approval})

    # For a moment the template has no revision, and no pod looks outdated.
    model.snapshot.put(
        builders.patched(model.daemon_sets["driver"], {"spec": {"template": builders.template("driver", "600")}})
    )
    pass_time(model, 1)
    model.change_driver("600")
    model.unsettle({"op/driver": flapping.settling(model.snapshot.settings.flapping)})
    pass_time(model, 1)
    model.unsettle({})
    pass_time(model, 1)

    assert (model.rollout.name, model.snapshot.node("n0").fenced_since) == ("default-2", since)


def test_a_fenced_node_that_falls_idle_waits_for_the_place_that_is_about_to_come_free():
    model, hosts = rolling(2, strategy="Auto", maxWaiting=2)
    jobs = [run(model, [host]) for host in hosts]
    model.reconcile()
    for job in jobs:
        model.finish(job)
    model.reconcile()
    assert (fenced(model), [host.schedulable for host in hosts]) == (["n1"], [False, False])


@pytest.mark.parametrize(
    ("policy", "is_down", "said"),
    [
        ({"maxWaiting": 0}, False, "maxWaiting of 0 is too low to fence n0"),
        ({"maxUnavailable": 2, "maxWaiting": 1, "topology": RACKS}, False, "too low to fence n0, n1 together"),
        ({"topology": RACKS}, False, "2 nodes must go together, over the maxUnavailable of 1"),
        ({"windows": [{"start": "22:00"}]}, True, "the maxUnavailable of 1 is used up by n1 (it is not ready)"),
    ],
)
def test_status_and_plan_say_before_any_job_has_ended_what_makes_an_end_impossible(policy, is_down, said):
    model = full_cluster(2, rack=2, **policy)
    for host in model.hosts.values():
        run(model, [host])
    model.set_ready(model.hosts["n1"], not is_down)
    model.change_driver("595")
    assert said in prose(plan_view.draw, planned(model.snapshot, model.now))
    model.reconcile()
    assert said in prose(status_view.draw, status.build(Inspection(fleet(model), model.now)))


def test_status_says_when_long_jobs_have_every_fence():
    model, hosts = rolling(2, strategy="Auto")
    for host in hosts:
        run(model, [host])
    model.reconcile()
    assert model.rollout.status.hindrance == ""
    skip(model, 25)
    assert (model.rollout.status.phase, "n1 cannot be fenced" in model.rollout.status.hindrance) == (
        Phase.WAITING,
        True,
    )


def test_promise_4_a_node_that_goes_down_in_mid_wave_is_counted_for_the_next_to_start():
    model, hosts = rolling(4, maxUnavailable=3)
    started = []
    model.on_start = lambda host: (started.append(host), model.set_ready(hosts[3], False))
    pass_time(model, 1)
    assert len(started) == 2
