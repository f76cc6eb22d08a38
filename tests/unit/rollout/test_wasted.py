"""An eviction buys an upgrade: a slow stop is sat out, and evictions in vain are halted."""

import pytest

from gpuguard.api.record import Phase
from gpuguard.rollout.fleet import Fleet
from tests.support import builders
from tests.support.jobs import SERVING, done, hold_in_evict, pass_time, run, skip, stop_slowly
from tests.support.model import rolling, stage_of
from tests.unit.rollout.test_races import next_step

SLOW = {"spec": {"terminationGracePeriodSeconds": 1800}}


@pytest.mark.parametrize("meanwhile", [{}, {"paused": True}, {"windows": [{"start": "22:00"}]}])
def test_promise_3_a_pod_gets_its_grace_period_and_its_node_takes_no_new_work(meanwhile):
    model, hosts = rolling(2)
    jobs = [run(model, [host], gpus=1, patch=SLOW) for host in hosts]
    stop_slowly(model)
    model.reconcile()
    model.add_policy(meanwhile)
    pass_time(model, 29)
    assert (stage_of(hosts[0]), hosts[0].schedulable, model.evictions) == ("Evict", False, 1)

    model.add_policy({})
    model.finish(jobs[0])
    pass_time(model, 5)
    assert done(model) == ["n0"]


def test_promise_10_a_grace_period_without_end_holds_up_no_other_node():
    model, hosts = rolling(3, drain={"waitTimeout": "5h"})
    year = 365 * 86400
    run(model, hosts[:1], "greedy", gpus=1, patch={"spec": {"terminationGracePeriodSeconds": year}})
    for host in hosts[1:]:
        run(model, [host])
    evict = model.evict
    stop_slowly(model, year)
    slowly, model._schedule = model.evict, lambda job: True
    model.evict = lambda name: (slowly if name.startswith("greedy") else evict)(name)
    pass_time(model, 10)
    assert (done(model), stage_of(hosts[0])) == (["n1", "n2"], "Evict")
    skip(model, 5.1)
    assert stage_of(hosts[0]) is None


def stuck(model, host, namespace):
    run(model, [host], gpus=1, patch={"metadata": {"namespace": namespace}})


def test_evictions_that_upgrade_nothing_are_halted_until_a_retry_and_idle_nodes_go_on():
    model, hosts = rolling(6)
    for host in hosts:
        stuck(model, host, "jobs")
    stop_slowly(model, 30)
    pass_time(model, 60)
    status = model.rollout.status
    assert (status.phase, status.halt, model.evictions) == (Phase.HALTED, "", 2)
    assert "those on n0, n1 upgraded nothing" in status.message

    model.finish(model.jobs["job-n5"])
    pass_time(model, 5)
    assert (done(model), model.evictions) == (["n5"], 2)

    model.snapshot.put(builders.patched(model.rollout.obj, {"spec": {"retries": 1}}))
    pass_time(model, 60)
    assert model.evictions > 2


@pytest.mark.parametrize(("namespaces", "expected"), [("aaab", ["n0", "n1", "n3"]), ("abcd", ["n0", "n1", "n2"])])
def test_promise_10_one_team_halts_only_the_evictions_beside_its_own_pods(namespaces, expected):
    model, hosts = rolling(4)
    for host, namespace in zip(hosts, namespaces, strict=True):
        stuck(model, host, namespace)
    stop_slowly(model, 30)
    pass_time(model, 90)
    evicted = [host.name for host in hosts if any(pod.terminating for pod in model.snapshot.node(host.name).pods)]
    assert evicted == expected


def test_no_job_is_evicted_while_a_service_refuses_to_go():
    model, (host,) = rolling(1, reboot="Always")
    run(model, [host], gpus=1)
    model._put(host, builders.patched(builders.pod("database", "n0"), SERVING))
    hold_in_evict(model, host)
    assert [
        pod.name for pod in Fleet(model.snapshot).drain_of(model.rollout, model.snapshot.node("n0")).due(model.now)
    ] == ["database"]


@pytest.mark.parametrize(
    ("hour", "end", "phase", "evictions"),
    [(1, "02:00", Phase.PROGRESSING, 1), (1.75, "02:00", Phase.WAITING, 0), (1, "01:20", Phase.BLOCKED, 0)],
)
def test_no_job_is_evicted_for_a_reboot_that_the_window_would_not_wait_for(hour, end, phase, evictions):
    model, hosts = rolling(1, reboot="Always", windows=[{"start": "01:00", "end": end}])
    run(model, hosts, patch=SLOW)
    skip(model, hour)
    assert (model.rollout.status.phase, model.evictions) == (phase, evictions)


def test_promise_3_a_node_whose_record_is_lost_stays_closed_until_its_pod_has_stopped():
    model, [host] = rolling(1)
    job = run(model, [host], gpus=1, patch=SLOW)
    stop_slowly(model)
    model.reconcile()
    model.snapshot.update(model.rollout.obj, None)
    assert next_step(model, host).reason.endswith("to stop")

    model.finish(job)
    assert "Standing down" in next_step(model, host).note
