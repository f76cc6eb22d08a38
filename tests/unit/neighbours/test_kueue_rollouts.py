"""Rollouts beside Kueue's topology-aware scheduling, on the fleet in memory."""

import itertools
import random

import pytest

from gpuguard.admission import assignments
from gpuguard.admission.assignments import Door
from gpuguard.api.record import Phase
from gpuguard.api.settings import Settings
from gpuguard.basics import objects
from gpuguard.cli.views import status as status_view
from gpuguard.cluster.kueue import SETTLE_SECONDS
from gpuguard.explain import status
from gpuguard.explain.findings.base import Inspection
from tests.support import builders, kueue
from tests.support.jobs import HOUR, SERVING, done, fenced, pass_time, run, skip
from tests.support.model import rolling, stage_of
from tests.support.reports import diagnosed, fleet, planned, prose


def admit(model, name, hosts, **how):
    model.snapshot.put(kueue.workload(name, *(host.name for host in hosts), at=model.now, **how))


def start(model, name, hosts, gpus=8, patch=None, **how):
    admit(model, name, hosts, **how)
    return run(model, hosts, name, gpus, builders.patched(kueue.queued_as(name), patch or {}))


def end_rank(model, job, host):
    [pod] = [pod for pod, where in job.pods.items() if where is host]
    del job.pods[pod]
    host.free += job.gpus
    model.remove(host, pod)


def end(model, job):
    model.finish(job)
    model.snapshot.update(model.snapshot.resources["Workload"][f"jobs/{job.name}"], None)


def closed(model):
    return [name for name, host in model.hosts.items() if not host.schedulable]


def turn_the_gate_off(model):
    model.snapshot.settings = Settings(neighbours={"kueueFailsClosedNodes": False})


@pytest.mark.parametrize(
    "policy", [{"strategy": "Auto"}, {"strategy": "Evict"}, {"strategy": "Auto", "deadline": "1h"}]
)
def test_promise_3_a_node_is_not_closed_before_its_first_pod_or_after_its_rank_has_ended(policy):
    model, hosts = rolling(3, maxWaiting=3, **policy)
    admit(model, "train", hosts)
    pass_time(model, 3)
    assert (closed(model), fenced(model)) == ([], ["n0", "n1", "n2"])
    assert "waiting for Kueue workload jobs/train to finish" in model.rollout.status.message

    job = start(model, "train", hosts)
    end_rank(model, job, hosts[0])
    for _ in range(4):
        skip(model, 24)
    assert (closed(model), done(model), model.evictions) == ([], [], 0)
    assert model.rollout.status.withheld.reading(model.now) == 0

    end(model, job)
    assert model.run() == Phase.COMPLETE


@pytest.mark.parametrize(("seconds", "closed_by_then"), [(0, []), (SETTLE_SECONDS, ["n0"])])
def test_promise_3_a_visit_warns_before_it_closes_a_node_and_yields_to_a_late_assignment(seconds, closed_by_then):
    model, (host, busy) = rolling(2, strategy="Auto")
    start(model, "other", [busy])
    model.reconcile()
    assert assignments.door(host.obj) == Door.TAKEN
    model.now += seconds
    model.reconcile()
    assert (stage_of(host), closed(model)) == ("Isolate", closed_by_then)
    admit(model, "late", [host])
    model.reconcile()
    assert (closed(model), stage_of(host), done(model)) == ([], None, [])


def test_a_job_that_may_be_evicted_is_and_its_lasting_assignment_does_not_hold_up_the_visit():
    model, hosts = rolling(1, strategy="Evict")
    start(model, "train", hosts)
    assert (model.run(), model.evictions, closed(model)) == (Phase.COMPLETE, 1, [])


@pytest.mark.parametrize(("patch", "is_upgraded"), [(SERVING, True), ({}, False)])
def test_a_workload_without_gpus_holds_its_node_only_if_its_pod_may_end_during_the_visit(patch, is_upgraded):
    model, hosts = rolling(1, strategy="Auto")
    start(model, "head", hosts, gpus=0, patch=patch)
    pass_time(model, 10)
    assert (bool(done(model)), closed(model), model.evictions) == (is_upgraded, [], 0)


def test_a_fence_closes_on_workloads_of_one_pod_once_the_webhook_has_been_warned():
    model, hosts = rolling(1, strategy="Auto")
    for name in ("a", "b"):
        start(model, name, hosts, gpus=4, owner="Pod")
    model.reconcile()
    assert (closed(model), assignments.door(hosts[0].obj)) == ([], Door.FENCED)
    pass_time(model, 1)
    assert (closed(model), model.rollout.status.hindrance) == (["n0"], "")


def test_a_preempted_workloads_node_goes_to_the_workload_that_it_made_room_for():
    model, hosts = rolling(2, strategy="Auto")
    start(model, "a", hosts[:1])
    start(model, "b", hosts[1:])
    model.reconcile()
    assert fenced(model) == ["n0"]
    admit(model, "a", hosts[:1], then=kueue.condition("Evicted", "Preempted"))
    model.reconcile()
    assert fenced(model) == ["n1"]


def test_promise_8_a_shared_node_stays_open_and_the_gate_is_named():
    model, hosts = rolling(1, strategy="Auto")
    for name in ("a", "b"):
        start(model, name, hosts, gpus=4)
    model.reconcile()
    assert (closed(model), fenced(model)) == ([], [])
    assert "TASReplaceNodeOnNodeTaints" in prose(status_view.draw, status.build(Inspection(fleet(model), model.now)))
    [advice] = (each for each in diagnosed(fleet(model), model.now) if each.check == "kueue")
    assert ("TASReplaceNodeOnNodeTaints" in advice.message, advice.items) == (True, ("n0",))
    assert advice.commands[0].endswith("--set neighbours.kueueFailsClosedNodes=false")


def test_without_the_gate_a_shared_node_is_closed_except_while_a_pod_has_to_get_in():
    model, hosts = rolling(1, strategy="Auto")
    turn_the_gate_off(model)
    first, _ = (start(model, name, hosts, gpus=4) for name in ("a", "b"))
    pass_time(model, 1)
    assert (closed(model), model.rollout.status.hindrance) == (["n0"], "")

    model.finish(first)
    successor = builders.patched(builders.job("next", None), kueue.queued_as("a"))
    model.snapshot.put(successor)
    model.reconcile()
    assert (closed(model), fenced(model)) == ([], ["n0"])
    model.snapshot.update(builders.kept(successor), None)
    start(model, "a", hosts, gpus=4)
    model.reconcile()
    assert closed(model) == ["n0"]


def test_the_plan_goes_by_the_time_limit_of_a_workload_with_no_pod_on_the_node():
    model, hosts = rolling(1, strategy="Auto")
    admit(model, "train", hosts, limit=5 * HOUR)
    [rollout] = planned(model.snapshot, model.now).rollouts
    assert 5 * HOUR <= rollout.seconds < 6 * HOUR


@pytest.mark.parametrize("seed", range(3))
def test_promise_3_a_full_fleet_finishes_and_no_closed_node_is_ever_assigned(seed):
    model, hosts = rolling(6, strategy="Auto", maxUnavailable=2)
    dice, serial, jobs = random.Random(seed), itertools.count(), []

    def assigned(host):
        return model.snapshot.node(host.name).assigned

    def as_kueue_judges():
        assert not [host.name for host in hosts if assigned(host) and not host.schedulable]

    def refill():
        for job in list(jobs):
            for host in [host for host in job.pods.values() if dice.random() < 0.1]:
                end_rank(model, job, host)
            if not job.pods:
                jobs.remove(job)
                end(model, job)
        free = [host for host in hosts if not assigned(host) and not assignments.door(host.obj)]
        while free:
            ranks = dice.randint(1, 3)
            jobs.append(start(model, f"job-{next(serial)}", free[:ranks]))
            del free[:ranks]

    model.on_write = as_kueue_judges
    assert (model.run(hours=12, each_tick=refill), model.evictions) == (Phase.COMPLETE, 0)


def flavor(**spec):
    return builders.made(
        kueue.API, "ResourceFlavor", "h100", spec={"nodeLabels": {"nvidia.com/gpu.product": "H100"}} | spec
    )


def quota(kind, gpus):
    resources = [{"name": "cpu", "nominalQuota": "900m"}, {"name": "nvidia.com/gpu", "nominalQuota": gpus}]
    flavors = [{"name": name, "resources": resources} for name in ("h100", "other")]
    return builders.made(kueue.API, kind, "all", spec={"resourceGroups": [{"flavors": flavors}]})


@pytest.mark.parametrize(
    ("spec", "gpus", "minutes", "warns"),
    [
        ({}, "16", 90, True),
        ({}, 8, 90, False),
        ({}, 16, 1, False),
        ({"topologyName": "racks"}, 16, 90, False),
        ({"nodeLabels": {"pool": "other"}}, 16, 90, False),
    ],
)
def test_doctor_warns_when_quota_counts_a_node_that_we_keep_out_for_long(spec, gpus, minutes, warns):
    model, hosts = rolling(3)
    hosts[0].broken = True
    pass_time(model, minutes)
    assert objects.labels(hosts[0].obj)["gpuguard.io/stage"] == ("Failed" if minutes > 1 else "Unload")
    quotas = [quota("ClusterQueue", gpus), quota("Cohort", 8)]
    results = diagnosed(fleet(model), model.now, flavors=[flavor(**spec)], quotas=quotas)
    [found] = (each for each in results if each.check == "kueue")
    assert found.level == ("advice" if warns else "ok")
    if warns:
        assert "quota for 24 GPUs, and only 16" in found.message
        assert (found.items, found.commands[0]) == (("n0",), "kubectl edit clusterqueue/all")
