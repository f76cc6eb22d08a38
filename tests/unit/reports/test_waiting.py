"""What `status`, `why`, `doctor` and the metrics say of nodes that wait for jobs, and of the cost so far."""

import pytest
from prometheus_client import REGISTRY

from gpuguard.api import names
from gpuguard.api.cost import EvictionCost
from gpuguard.basics import objects
from gpuguard.cli.views import status as view
from gpuguard.controller.rollout import metrics
from gpuguard.explain import node as why_node
from gpuguard.explain import reasons, status
from gpuguard.explain.findings.base import Inspection
from gpuguard.history import evictions
from gpuguard.operands import uninstall
from gpuguard.rollout.fleet import Fleet
from gpuguard.vendors.amd import names as amd
from tests.support import fleets
from tests.support.jobs import HOUR, SERVING, limited, pass_time, run, skip
from tests.support.model import MONDAY, rolling
from tests.support.reports import diagnosed, fleet, prose, text

WAIT = {"waitFor": {}, "waitTimeout": "5h"}
IDLE = {"strategy": "WhenIdle"}


def waiting(patch=None, gpus=8, **policy):
    """n2 is done, in three minutes. n0 and n1 each run a job."""
    model, hosts = rolling(3, **policy)
    for host in hosts[:2]:
        run(model, [host], gpus=gpus, patch=patch)
    pass_time(model, 5)
    return model


def report(model):
    return status.build(Inspection(fleet(model), model.now))


def why(model, name):
    found = why_node.why(Inspection(fleet(model), model.now), model.snapshot.node(name), reasons.Evidence())
    return {reason.topic: reason.message for reason in found.reasons}


def test_status_shows_who_waits_the_deadline_and_the_cost():
    assert text(view.draw, report(waiting(**IDLE, deadline="7d"))).splitlines() == [
        "3 GPU nodes, 3 in service; policy: default",
        "",
        "Rollout default-1  NVIDIA driver 580 -> 595  Waiting",
        "  ###########-----------------------  1/3 done, time left unknown, at most 7d1h",
        "  2 waiting for jobs; 1 fenced",
        "  Deadline 2027-01-11T00:00:00Z, in 6d23h",
        "  0 jobs killed, 0 GPU-hours lost, 0.5 GPU-hours withheld",
        "",
        "Drivers",
        "  NVIDIA 595  1 node",
        "  NVIDIA 580  2 nodes  outdated",
        "",
        "Nodes",
        "  n0  Fenced   5m      waiting for jobs/job-n0-4 to finish",
        "  n1  Waiting          waiting for jobs/job-n1-5 to finish",
    ]


@pytest.mark.parametrize(
    ("policy", "patch", "hours", "at_most"),
    [
        (IDLE, None, None, None),
        (IDLE, limited(9), 9, None),
        (IDLE | {"deadline": "2d"}, None, None, 48),
        (IDLE | {"deadline": "2d"}, limited(99), 48, None),
        (IDLE | {"deadline": "2d"}, SERVING, 48, None),
        (IDLE | {"deadline": "2d"}, {"spec": {"volumes": [{"name": "a", "emptyDir": {}}]}}, None, None),
        (IDLE | {"deadline": "2d", "drain": WAIT | {"onTimeout": "Evict"}, "maxWaiting": 2}, None, None, 48),
        ({"drain": WAIT}, None, None, None),
        ({"drain": WAIT | {"onTimeout": "Evict"}}, None, None, 10),
        ({"drain": WAIT | {"onTimeout": "Evict"}, "maxWaiting": 0}, None, None, None),
        ({}, {"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "4h"}}}, None, 4),
    ],
)
def test_a_time_that_depends_on_a_job_of_unknown_length_is_unknown_with_its_bound(policy, patch, hours, at_most):
    (rollout,) = report(waiting(patch, **policy)).rollouts

    found = [seconds and round(seconds / HOUR) for seconds in (rollout.seconds_remaining, rollout.seconds_at_most)]
    assert found == [hours, at_most]


def test_a_node_that_is_out_anyway_is_fenced_so_that_its_wait_times_out():
    model, hosts = rolling(2, drain=WAIT | {"onTimeout": "Evict"}, maxUnavailable=2)
    run(model, hosts[:1])
    model.patch(
        hosts[0], {"metadata": {"labels": {"gpuguard.io/despite-cordon": "true"}}, "spec": {"unschedulable": True}}
    )
    pass_time(model, 5)

    assert "1/2 done, time left unknown, at most 4h" in prose(view.draw, report(model))


def test_status_and_why_name_what_will_outlast_the_deadline():
    model, hosts = rolling(2, **IDLE, deadline="7d")
    run(model, hosts, "wide")
    model.reconcile()

    assert "At risk: 2 nodes cannot be drained at the deadline; on n0" in prose(view.draw, report(model))
    assert "but it cannot be drained then: evicting pod jobs/wide" in why(model, "n1")["Waiting"]


def test_a_waiting_node_that_is_down_shows_as_down_before_the_controller_notices():
    model = waiting(**IDLE)
    model.set_ready(model.hosts["n0"], False)

    assert [(each.name, each.stage) for each in report(model).nodes] == [("n0", "Unavailable"), ("n1", "Waiting")]
    assert "Waiting" not in why(model, "n0")


def test_why_explains_the_fence_and_when_the_wait_ends():
    model = waiting(gpus=2, drain=WAIT)

    fence = why(model, "n0")["Fenced"]
    assert "for 5m, with the taint " in fence
    assert "gpuguard-fence, which withholds 6 free GPUs" in fence
    assert f"ends at {objects.timestamp(MONDAY + 5 * HOUR)}, with onTimeout: Skip" in why(model, "n0")["Waiting"]
    assert "to finish. The wait ends 5h after it is fenced" in why(model, "n1")["Waiting"]
    assert "no deadline, so no job is evicted" in why(waiting(**IDLE), "n1")["Waiting"]


def test_withheld_gpus_add_up_without_a_write_and_stop_with_the_rollout():
    model = waiting(gpus=2, drain=WAIT)
    record, before = model.rollout.obj, report(model).rollouts[0].cost.gpu_hours_withheld
    skip(model, 2)
    assert model.rollout.obj is record
    assert report(model).rollouts[0].cost.gpu_hours_withheld == pytest.approx(before + 6 * 2)

    model.snapshot.update(model.snapshot.resources["GPURolloutPolicy"]["default"], None)
    model.reconcile()
    model.now += 5 * HOUR
    assert report(model).rollouts[0].cost.gpu_hours_withheld == pytest.approx(before + 6 * 2)


def test_a_visit_withholds_the_gpus_that_the_node_no_longer_advertises():
    model, _ = rolling(1)
    model.on_start = lambda host: model.patch(host, {"status": {"allocatable": {"nvidia.com/gpu": "0"}}})
    model.reconcile()
    skip(model, 0.05)
    assert model.rollout.status.withheld.reading(model.now) == 8 * 180


def test_ranks_that_are_evicted_together_are_one_job():
    ranks = [evictions.Eviction(id=name, job="jobs/wide", at="", gpus=8, result="Evicted") for name in "ab"]
    alone = ranks[0].but(id="c", job="")
    assert evictions.total_cost([*ranks, alone, alone.but(id="d", gpus=0)]) == EvictionCost(pods=4, gpu_pods=3, jobs=2)


def test_metrics_count_fenced_and_waiting_nodes_and_go_on_counting_between_passes():
    model = waiting(gpus=2, drain=WAIT)
    metrics.publish(fleet(model), lambda: model.now)

    def value(name, **labels):
        return REGISTRY.get_sample_value(
            f"gpuguard_rollout_{name}", {"policy": "default", "rollout": "default-1"} | labels
        )

    assert [value("nodes", state=state) for state in ("fenced", "waiting", "pending")] == [1, 1, 0]
    (series,) = metrics.STAGE_SINCE.collect()[0].samples
    assert (series.labels["node"], series.labels["awaiting_jobs"], series.value) == ("n0", "true", MONDAY)
    before = value("withheld_gpu_seconds")
    model.now += 100
    assert value("withheld_gpu_seconds") == before + 600


def problems(found):
    return [each for each in diagnosed(found) if each.level == "problem"]


def test_doctor_reports_only_a_fence_that_no_rollout_wants_and_release_lifts_it():
    model = waiting(**IDLE)
    assert not problems(fleet(model))

    model.add_policy(IDLE | {"paused": True})
    assert [each.commands for each in problems(fleet(model))] == [("gpuguard release --node n0",)]
    assert "a fence that no rollout wants" in why(model, "n0")["Fenced"]
    model.patch(model.hosts["n0"], uninstall.unwinding_patch(model.snapshot.node("n0")))
    assert (problems(fleet(model)), model.hosts["n0"].schedulable) == ([], True)


@pytest.mark.parametrize("fenced", [False, True])
def test_amds_taint_is_an_orphan_unless_it_is_a_fence(fenced):
    one = fleets.Fleet(fleets.PLUGIN, vendor="amd")
    one.node["spec"] = {"taints": [amd.UPGRADE_TAINT]}
    one.node["metadata"]["annotations"] = {names.FENCED: objects.timestamp(fleets.NOW)} if fenced else {}

    assert any(each.check == "pause-labels" for each in problems(Fleet(one.snapshot()))) != fenced
