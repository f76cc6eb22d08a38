"""Promise 3 under the real Job controller: no job is lost, a slow stop is sat out, and the bill is true."""

import json

from gpuguard.basics import objects
from gpuguard.kube import resources
from tests.support import driving, eventually
from tests.support.driving import NEW, OLD

FENCED = "gpuguard.io/fenced"
NO_RETRY = {"backoffLimit": 0}


async def job_status(cluster, name):
    return (await cluster.client.get(resources.JOBS, name, "jobs"))["status"]


async def test_promise_3_an_empty_policy_waits_for_a_job_and_moves_replicas_one_by_one(cluster, sim, referee):
    nodes = await sim.add_nodes(3)
    await sim.install_nvidia(OLD)
    (job,) = await sim.run_jobs(["gpu-3"], gpus=8, owner_spec=NO_RETRY)
    await sim.run_jobs(name="serve", count=2, gpus=8, owner="Deployment")
    await driving.start(cluster)
    await cluster.client.create(resources.POLICIES, {"metadata": {"name": "default"}, "spec": {}})

    await sim.nvidia.set_driver(version=NEW)
    await driving.rollout(cluster, "Waiting", says="jobs still run on 1 node", check=lambda each: each["updated"] == 2)
    await sim.until(lambda: FENCED in objects.annotations(sim.node("gpu-3")))
    sim.finish(job)

    done = await driving.rollout(cluster, "Complete")
    assert done["status"]["evicted"] == {"pods": 2, "gpuPods": 2, "jobs": 0, "gpuSeconds": 0}
    assert ((await job_status(cluster, "train-gpu-3"))["succeeded"], driving.drivers(sim, nodes)) == (1, [NEW] * 3)
    assert "moved jobs/serve" in await driving.cli(cluster, "history", "gpu-1")


async def test_promise_3_evict_spares_what_would_not_come_back_until_it_would(cluster, sim, referee):
    await sim.add_nodes(2)
    await sim.install_nvidia(OLD)
    runtime = {"metadata": {"name": "nvidia"}, "handler": "nvidia"}
    await cluster.client.create(resources.RUNTIME_CLASSES, runtime)
    await sim.run_jobs(["gpu-1"], owner_spec=NO_RETRY)
    await sim.run_jobs(["gpu-2"], name="serve", owner="Deployment", spec={"runtimeClassName": "nvidia"})
    await cluster.client.delete(resources.RUNTIME_CLASSES, "nvidia")
    await driving.start(cluster)
    await driving.policy(cluster)

    await sim.nvidia.set_driver(version=NEW)
    blocked = await driving.rollout(cluster, "Blocked", check=lambda status: status["blockedCount"] == 2)
    job, replica = (each["reason"] for each in blocked["status"]["blocked"])
    assert ("no retry left" in job, "RuntimeClass nvidia is gone" in replica, driving.stopped(sim)) == (True, True, [])

    await cluster.client.create(resources.RUNTIME_CLASSES, runtime)
    await driving.rollout(cluster, "Blocked", check=lambda status: status["updated"] == 1)
    await cluster.client.patch(resources.JOBS, "train-gpu-1", {"spec": {"backoffLimit": 1}}, "jobs")
    await driving.rollout(cluster, "Complete")


async def test_promise_3_a_job_that_is_slow_to_save_keeps_its_node_closed_and_buys_the_upgrade(cluster, sim, referee):
    nodes = await sim.add_nodes(2)
    await sim.install_nvidia(OLD)
    await sim.run_jobs(spec={"terminationGracePeriodSeconds": 1800})
    clock = await driving.start(cluster)
    await driving.policy(cluster)

    with sim.hold("stop", subject="train") as gate:
        await sim.nvidia.set_driver(version=NEW)
        await sim.until(lambda: gate.arrivals)
        clock.skip(1500)
        # The edit shows that a whole pass has run since the timeout.
        await driving.edit_policy(cluster, failures={"limit": 2})
        await eventually(lambda: _has_seen_the_edit(cluster))
        stages = [objects.labels(sim.node(node)).get("gpuguard.io/stage") for node in nodes]
        assert (sorted(stages, key=str), len(gate.arrivals)) == (["Evict", None], 1)
        clock.skip(-1500)

    await driving.rollout(cluster, "Complete")
    assert (driving.drivers(sim, nodes), driving.stopped(sim)) == ([NEW] * 2, nodes)


async def _has_seen_the_edit(cluster):
    policy = await cluster.client.get(resources.POLICIES, "default")
    return policy["status"]["observedGeneration"] == policy["metadata"]["generation"]


async def test_every_rank_of_a_killed_job_is_billed_once_and_found(cluster, sim):
    await sim.add_nodes(3)
    await sim.install_nvidia(OLD)
    indexed = {"completionMode": "Indexed", "completions": 3}
    ranks = await sim.run_jobs(name="wide", count=3, gpus=8, owner_spec=indexed)
    clock = await driving.start(cluster)
    await driving.policy(cluster, drain={"evictMultiNodeJobs": True, "evictOwnerless": True})
    await cluster.kubectl("label", "node", "gpu-2", "gpu-3", "gpuguard.io/skip=true")
    clock.skip(3600)

    await sim.nvidia.set_driver(version=NEW)
    cost = (await driving.rollout(cluster, "Complete"))["status"]["evicted"]

    assert (cost["pods"], cost["jobs"], cost["gpuSeconds"] // 3600) == (1, 1, 24)
    for rank in ranks:
        found = json.loads(await driving.cli(cluster, "history", objects.key(rank), "-o", "json"))
        assert [each["result"] for visit in found["visits"] for each in visit["evictions"]] == ["Evicted"]


async def test_promise_3_evictions_on_two_nodes_use_no_more_retries_than_their_job_has(cluster, sim, referee):
    await sim.add_nodes(2)
    await sim.install_nvidia(OLD)
    await sim.run_jobs(
        name="sweep",
        count=2,
        gpus=8,
        owner="Job",
        owner_spec={"backoffLimit": 1, "completions": 2},
        annotations={"sandbox.gpuguard.io/stop-seconds": "3"},
    )
    await driving.start(cluster)
    await driving.policy(cluster, maxUnavailable=2)
    await sim.nvidia.set_driver(version=NEW)
    await driving.rollout(cluster, "Blocked", says="no retry left", check=lambda status: status["updated"] == 1)
    assert len(driving.stopped(sim)) == 1


async def test_promise_3_a_job_that_asks_for_no_gpu_by_name_is_not_left_to_the_driver_manager(cluster, sim, referee):
    await sim.add_nodes(1)
    await sim.install_nvidia(OLD)
    container = {"name": "main", "image": "prepare", "resources": {"limits": {"nvidia.com/gpu": 0}}}
    (pod,) = await sim.run_jobs(gpus=0, owner="Job", spec={"containers": [container]})
    await driving.start(cluster)
    await driving.policy(cluster, strategy="Auto")
    await sim.nvidia.set_driver(version=NEW)
    await driving.rollout(cluster, "Waiting", says=objects.name(pod))
    sim.finish(pod)
    await driving.rollout(cluster, "Complete")
    assert not driving.stopped(sim)
