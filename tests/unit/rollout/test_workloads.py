"""Promise 3: what happens to each kind of workload under each strategy."""

import pytest

from gpuguard.api.record import Phase
from gpuguard.api.spec import PolicySpec
from gpuguard.cluster.snapshot import Snapshot
from gpuguard.rollout.drain.treatment import NEVER
from tests.support import builders
from tests.support.builders import asking, owned_by, patched
from tests.support.drains import drain_in
from tests.support.jobs import SERVING, done, fenced, of_job, pass_time, replica, run
from tests.support.model import rolling

WAITED_FOR, MOVED, EVICTED = "waited for", "moved", "evicted"
STRATEGIES = ("Auto", "WhenIdle", "Evict")
GPU = {"spec": {"containers": asking("nvidia.com/gpu")}}
NOT_READY = {"status": builders.readiness(False)}
SLURM = {"metadata": {"ownerReferences": owned_by("NodeSet", "slurm", "slinky.slurm.net/v1beta1")}}
RAY = {"metadata": {"labels": {"ray.io/cluster": "ray"}, "ownerReferences": owned_by("RayCluster", "ray", "ray.io/v1")}}
INDEXED = {"metadata": {"labels": {"batch.kubernetes.io/job-completion-index": "0"}}}
RUNS_ONCE = {"spec": {"restartPolicy": "Never"}}
STEP = {"metadata": {"ownerReferences": owned_by("Workflow", "train", "argoproj.io/v1alpha1")}}
VOLCANO, KAI = "scheduling.k8s.io/group-name", "pod-group-name"


def pod(*patches, name="p", node="n"):
    made = builders.pod(name, node)
    for patch in patches:
        made = patched(made, patch)
    return made


def elsewhere(*patches):
    return pod(*patches, name="other", node="m")


def marked(owner, **marks):
    return {"metadata": {"ownerReferences": owned_by(owner, "owner"), "annotations": marks}}


def slurm(condition):
    return patched(SLURM, {"status": {"conditions": [{"type": f"SlurmNodeState{condition}", "status": "True"}]}})


def ray_head(kind):
    tags = {"name": "RAY_USAGE_STATS_EXTRA_TAGS", "value": f"kuberay_version=v1.5.1;kuberay_crd={kind}"}
    return elsewhere(SERVING, RAY, {"spec": {"containers": [{"name": "main", "env": [tags]}]}})


def treatment(*objects, **options):
    (found,) = drain_in(Snapshot.from_objects([builders.node("n"), builders.node("m"), *objects]), **options).treatments
    return found


def fate(*objects, **options):
    found = treatment(*objects, **options)
    return WAITED_FOR if found.stop_at == NEVER else MOVED if found.is_move else EVICTED


def test_an_empty_policy_is_auto():
    assert PolicySpec().strategy == "Auto"


@pytest.mark.parametrize(
    ("pods", "fates"),
    [
        pytest.param([pod(GPU)], (WAITED_FOR, WAITED_FOR, EVICTED), id="a job"),
        pytest.param([pod(GPU, replica()), elsewhere(GPU, replica())], (MOVED, WAITED_FOR, MOVED), id="a replica"),
        pytest.param(
            [pod(GPU, replica()), elsewhere(GPU, replica(revision="b2"))],
            (MOVED, WAITED_FOR, MOVED),
            id="a replica whose Deployment is being updated",
        ),
        pytest.param([pod(GPU, replica())], (WAITED_FOR, WAITED_FOR, EVICTED), id="a lone replica"),
        pytest.param(
            [pod(GPU, replica()), elsewhere(GPU, replica(), NOT_READY)],
            (WAITED_FOR, WAITED_FOR, EVICTED),
            id="the only ready replica",
        ),
        pytest.param(
            [pod(GPU, replica()), elsewhere(GPU, replica(), {"metadata": {"namespace": "other-team"}})],
            (WAITED_FOR, WAITED_FOR, EVICTED),
            id="a replica with a look-alike in another namespace",
        ),
        pytest.param(
            [pod(GPU, SERVING, marked("StatefulSet")), elsewhere(GPU, SERVING, marked("StatefulSet"))],
            (WAITED_FOR, WAITED_FOR, EVICTED),
            id="a StatefulSet's pod",
        ),
        pytest.param([pod(GPU, SERVING, slurm("Idle"))], (MOVED, MOVED, MOVED), id="an idle Slurm worker"),
        *(
            pytest.param([pod(GPU, SERVING, slurm(state))], (WAITED_FOR, WAITED_FOR, EVICTED), id=f"Slurm is {state}")
            for state in ("Allocated", "Mixed", "Completing")
        ),
        pytest.param(
            [pod({"metadata": {"annotations": {"nvidia.cdi.k8s.io/container.main": "management.nvidia.com/gpu=all"}}})],
            (WAITED_FOR, WAITED_FOR, EVICTED),
            id="a GPU user in NRI mode",
        ),
    ],
)
def test_promise_3_each_strategy_treats_a_workload_as_documented(pods, fates):
    assert tuple(fate(*pods, strategy=strategy) for strategy in STRATEGIES) == fates


@pytest.mark.parametrize(
    ("pods", "expected"),
    [
        pytest.param([pod({"spec": {"restartPolicy": "Never"}})], WAITED_FOR, id="a job"),
        pytest.param([pod(SERVING)], MOVED, id="a service"),
        pytest.param([pod(SERVING, RAY), elsewhere(GPU, SERVING, RAY)], WAITED_FOR, id="the head of GPU workers"),
        pytest.param([pod({"metadata": {"labels": {"kubevirt.io": "virt-launcher"}}})], MOVED, id="a VM that migrates"),
    ],
)
def test_promise_3_before_a_reboot_jobs_without_a_gpu_are_waited_for(pods, expected):
    assert [fate(*pods, strategy=each, reboot=True) for each in ("Auto", "WhenIdle")] == [expected] * 2


def job(status=None, **spec):
    return builders.made("batch/v1", "Job", "j", {"namespace": "jobs"}, spec=spec, status=status or {})


OF_JOB = {"metadata": {"ownerReferences": owned_by("Job", "j", "batch/v1")}}
FAILED_ONCE = {"metadata": {"annotations": {"batch.kubernetes.io/job-index-failure-count": "1"}}}
IGNORES_DISRUPTION = {"rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]}
URGENT = {"spec": {"priorityClassName": "urgent"}}
RUNTIME = {"spec": {"runtimeClassName": "nvidia"}}


@pytest.mark.parametrize(
    ("objects", "loss"),
    [
        ([pod(GPU, OF_JOB), job(backoffLimit=1)], None),
        ([pod(GPU, OF_JOB), job(backoffLimit=0)], "no retry left"),
        ([pod(GPU, OF_JOB), job({"failed": 6})], "no retry left"),
        ([pod(GPU, OF_JOB), job({"failed": 5, "uncountedTerminatedPods": {"failed": ["u"]}})], "no retry left"),
        ([pod(GPU, OF_JOB), elsewhere(GPU, OF_JOB), job(backoffLimit=1)], None),
        ([pod(GPU, OF_JOB, INDEXED), elsewhere(GPU, OF_JOB, INDEXED), job(backoffLimit=1)], "no retry left"),
        ([pod(GPU, OF_JOB, INDEXED), elsewhere(GPU, OF_JOB, INDEXED), job(backoffLimit=2)], None),
        ([pod(GPU, OF_JOB, INDEXED), job(backoffLimit=2**31 - 1, backoffLimitPerIndex=1)], None),
        ([pod(GPU, OF_JOB, INDEXED, FAILED_ONCE), job(backoffLimit=2**31 - 1, backoffLimitPerIndex=1)], "no retry"),
        ([pod(GPU, OF_JOB), job(podFailurePolicy=IGNORES_DISRUPTION)], "would read as complete"),
        ([pod(GPU, OF_JOB), job(podReplacementPolicy="Failed")], "would read as complete"),
        ([pod(GPU, OF_JOB)], "its Job is gone"),
        ([pod(GPU, RUNS_ONCE, OF_JOB), job(backoffLimit=1)], None),
        ([pod(GPU, RUNS_ONCE, STEP)], "its Workflow is not known to run it again"),
        ([pod(GPU, RUNS_ONCE, STEP, {"metadata": {"annotations": {"gpuguard.io/restartable": "true"}}})], None),
        ([pod(GPU, STEP, {"spec": {"restartPolicy": "OnFailure"}})], None),
        ([pod(GPU, RUNS_ONCE, STEP, {"metadata": {"labels": {"kubevirt.io": "virt-launcher"}}})], None),
        ([pod(GPU, RUNS_ONCE, RAY), elsewhere(GPU, RUNS_ONCE, RAY)], None),  # evictMultiNodeJobs covers its end.
        ([pod(RUNTIME), builders.made("node.k8s.io/v1", "RuntimeClass", "nvidia")], None),
        ([pod(RUNTIME)], "its RuntimeClass nvidia is gone"),
        ([pod(GPU, URGENT), builders.made("scheduling.k8s.io/v1", "PriorityClass", "urgent")], None),
        ([pod(GPU, URGENT)], "its PriorityClass urgent is gone"),
        ([pod(GPU, OF_JOB), job({"succeeded": 1}, parallelism=2, completions=4)], None),
        ([pod(GPU, OF_JOB), job({"succeeded": 1}, parallelism=2)], "starts no more pods"),
        ([pod(GPU, OF_JOB), job({"uncountedTerminatedPods": {"succeeded": ["u"]}})], "starts no more pods"),
    ],
)
def test_promise_3_a_pod_that_would_not_come_back_needs_the_consent_of_an_ownerless_one(objects, loss):
    objection = treatment(*objects, rules={"evictMultiNodeJobs": True}).objection
    assert objection is None if loss is None else loss in objection and "drain.evictOwnerless" in objection
    assert treatment(*objects, rules={"evictMultiNodeJobs": True, "evictOwnerless": True}).objection is None


@pytest.mark.parametrize(
    ("patches", "name"),
    [
        ([marked("StatefulSet", **{VOLCANO: "podgroup-1"})], ""),
        ([marked("StatefulSet", **{KAI: "pg-db-0-1"})], ""),
        ([marked("StatefulSet", **{"kueue.x-k8s.io/pod-group-name": "statefulset-db-1a"})], ""),
        ([marked("StatefulSet", **{VOLCANO: "by-hand"})], "jobs/by-hand"),
        ([marked("StatefulSet", **{VOLCANO: "podgroup-1", "leaderworkerset.sigs.k8s.io/group-key": "g"})], "jobs/g"),
        ([marked("Job", **{VOLCANO: "podgroup-1", "jobset.sigs.k8s.io/jobset-name": "set"})], "jobs/set"),
        ([marked("Job", **{KAI: "pg-rank-0-1"}), INDEXED], "jobs/owner"),
        ([marked("Job", **{"scheduling.x-k8s.io/pod-group": "both"}), INDEXED], "jobs/both"),
    ],
)
def test_ranks_are_found_whichever_scheduler_groups_them(patches, name):
    assert builders.kept(pod(*patches)).gang == name


def test_a_job_is_judged_by_all_its_ranks_even_those_without_a_gpu():
    launcher = elsewhere(INDEXED, {"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}})
    found = treatment(pod(GPU, INDEXED), launcher)
    assert (found.is_protected, "multi-node job jobs/job" in found.objection) == (True, True)


@pytest.mark.parametrize(("kind", "ends"), [("RayJob", True), ("RayService", False)])
def test_a_ray_job_ends_though_its_workers_always_restart(kind, ends):
    assert treatment(pod(GPU, SERVING, RAY), ray_head(kind), strategy="Auto").never_ends != ends


def test_promise_3_auto_moves_replicas_while_one_serves_and_waits_for_the_job_beside_them():
    model, hosts = rolling(3, strategy="Auto", maxUnavailable=3, maxWaiting=1)
    replicas = [run(model, [host], gpus=4, patch=replica()) for host in hosts]
    job = run(model, hosts[2:], "train", gpus=4)
    model._schedule = lambda job: True  # The test places the replacements.
    model.snapshot.put(pod(GPU, replica(), {"status": {"phase": "Pending"}}, NOT_READY, name="replacement", node=""))
    pass_time(model, 10)
    assert (done(model), fenced(model), [bool(each.pods) for each in replicas]) == (["n0", "n1"], ["n2"], [0, 0, 1])

    starting = run(model, hosts[:1], "again", gpus=4, patch=patched(replica(), NOT_READY))
    model.finish(job)
    pass_time(model, 10)
    assert "waiting for another ready replica" in model.rollout.status.message

    model.finish(starting)
    run(model, hosts[:1], "ready", gpus=4, patch=replica())
    assert (model.run(), model.evictions) == (Phase.COMPLETE, 3)


@pytest.mark.parametrize("rack", [False, True])
def test_promise_3_nodes_that_start_together_do_not_count_on_each_others_replica(rack):
    topology = [{"key": "nvidia.com/gpu.product", "together": True}] if rack else []
    model, hosts = rolling(2, strategy="Auto", maxUnavailable=2, topology=topology)
    started = []
    model.on_start = started.append
    for host in hosts:
        run(model, [host], patch=replica())
    model.reconcile()
    assert (started, model.evictions) == (([], 0) if rack else (hosts[:1], 1))
    assert not rack or "no ready replica would be left" in model.rollout.status.message


def test_promise_3_nodes_that_start_together_do_not_share_a_jobs_last_retry():
    model, hosts = rolling(2, maxUnavailable=2)
    owner = of_job(model, "sweep", backoffLimit=1)
    for host in hosts:
        run(model, [host], patch=owner)
    evict = model.evict
    model.evict = lambda name: (evict(name), of_job(model, "sweep", {"failed": model.evictions}, backoffLimit=1))
    assert (model.run(hours=1), model.evictions, done(model)) == (Phase.BLOCKED, 1, ["n0"])
    assert "its Job has no retry left" in model.rollout.status.message


@pytest.mark.parametrize(
    "state", [{"status": {"phase": "Failed"}}, {"metadata": {"deletionTimestamp": "2027-01-04T00:00:30Z"}}]
)
@pytest.mark.parametrize("ranks", [{}, INDEXED], ids=["apart", "ranks"])
def test_promise_3_a_failure_that_its_job_has_yet_to_count_has_used_a_retry(state, ranks):
    model, hosts = rolling(2)
    owner = builders.patched(of_job(model, "sweep", backoffLimit=1), ranks)
    tracked = builders.patched(owner, {"metadata": {"finalizers": ["batch.kubernetes.io/job-tracking"]}})
    model.patch(hosts[0], {"metadata": {"labels": {"gpuguard.io/skip": "true"}}})
    run(model, hosts[:1], patch=builders.patched(tracked, state))
    run(model, hosts[1:], patch=tracked)
    model.reconcile()
    assert (model.evictions, "its Job has no retry left" in model.rollout.status.message) == (0, True)


def test_a_lone_replica_is_named_at_the_start():
    model, hosts = rolling(1, strategy="Auto")
    run(model, hosts, "notebook", patch=replica())
    model.reconcile()
    assert (model.rollout.status.phase, fenced(model), model.evictions) == (Phase.BLOCKED, [], 0)
    assert "jobs/notebook" in model.rollout.status.message
