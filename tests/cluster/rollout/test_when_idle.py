"""`strategy: WhenIdle` against the real scheduler."""

import pytest

from gpuguard.basics import objects
from gpuguard.kube import resources
from tests.support import driving, eventually
from tests.support.driving import AMD_NEW, AMD_OLD, NEW, OLD
from tests.support.tiers import sampled

FENCED, NOTICE = "gpuguard.io/fenced", "gpuguard.io/eviction-after"
UNHARMED = {"Pending", "Running", "Succeeded"}


def fenced(sim, nodes):
    return [node for node in nodes if FENCED in objects.annotations(sim.node(node))]


def running(sim, node):
    return [pod for pod in sim.pods(node, "queue") if objects.is_ready(pod)]


@pytest.mark.parametrize(("vendor", "old", "new"), sampled([("nvidia", OLD, NEW), ("amd", AMD_OLD, AMD_NEW)]))
async def test_promise_3_a_full_cluster_is_upgraded_between_jobs(cluster, sim, referee, vendor, old, new):
    nodes = await sim.add_nodes(2, vendor=vendor)
    await getattr(sim, f"install_{vendor}")(old)
    await sim.run_jobs(name="queue", count=8, gpus=8, owner=None, spec={"restartPolicy": "Never"}, wait=False)
    await sim.until(lambda: all(running(sim, node) for node in nodes))
    await driving.start(cluster)
    await driving.policy(cluster, strategy="WhenIdle")
    before = await driving.marks(cluster)

    await getattr(sim, vendor).set_driver(version=new)
    await driving.rollout(cluster, "Waiting", says="jobs still run on 2 nodes")
    [first] = await eventually(lambda: fenced(sim, nodes))
    [second] = set(nodes) - {first}
    for done, node in enumerate((first, second)):
        await driving.rollout(cluster, "Waiting", check=lambda status, done=done: status["updated"] == done)
        await sim.until(lambda node=node: fenced(sim, nodes) == [node])
        sim.finish(*running(sim, node))
        await sim.until(lambda node=node: sim.host(node).driver == new and running(sim, node))

    await driving.rollout(cluster, "Complete")
    assert {pod["status"]["phase"] for pod in await cluster.client.list(resources.PODS, "jobs")} <= UNHARMED
    assert len(await cluster.client.list(resources.PODS, "jobs")) == 8
    assert await driving.marks(cluster) == before


async def test_promise_3_jobs_get_notice_of_a_deadline_and_replicas_move_at_once(cluster, sim, referee):
    nodes = await sim.add_nodes(3)
    await sim.install_nvidia(OLD)
    (job,) = await sim.run_jobs(["gpu-1"], gpus=8, owner="Job")
    await sim.run_jobs(["gpu-2"], name="serve", owner="Deployment")
    (bounded,) = await sim.run_jobs(["gpu-3"], name="bounded", gpus=8, owner="Job")
    await cluster.client.patch(resources.JOBS, "bounded-gpu-3", {"spec": {"activeDeadlineSeconds": 6 * 86400}}, "jobs")
    clock = await driving.start(cluster)
    rules = {"evictAtOnce": {"matchLabels": {"app": "serve"}}, "notice": "2d"}
    await driving.policy(cluster, strategy="WhenIdle", deadline="7d", maxWaiting=2, drain=rules)

    await sim.nvidia.set_driver(version=NEW)
    waiting = await driving.rollout(cluster, "Waiting", check=lambda status: status["updated"] == 1)
    await eventually(lambda: fenced(sim, nodes) == ["gpu-1", "gpu-3"])
    assert driving.stopped(sim) == ["gpu-2"]

    clock.skip(5 * 86400 + 60)
    [notice] = await eventually(lambda: driving.events(cluster, "EvictionNotice"))
    told = await cluster.client.get(resources.PODS, objects.name(job), "jobs")
    assert notice["regarding"]["name"] == objects.name(job), "the other job ends before the deadline"
    assert objects.annotations(told)[NOTICE] >= waiting["status"]["deadline"]["at"]

    sim.finish(bounded)
    await driving.rollout(cluster, "Waiting", check=lambda status: status["updated"] == 2)
    assert sim.host("gpu-1").workloads == (objects.name(job),)
    clock.skip(2 * 86400 + 120)
    await driving.rollout(cluster, "Complete")


async def waited_for(cluster, sim, api_server=None, **job):
    """A job on the only node, with two days until its deadline and one of notice."""
    await sim.add_nodes(1)
    await sim.install_nvidia(OLD)
    (pod,) = await sim.run_jobs(["gpu-1"], gpus=8, owner="Job", **job)
    clock = await driving.run(cluster, await cluster.install(controller=False), api_server=api_server)
    await driving.policy(cluster, strategy="Auto", deadline="2d", drain={"notice": "1d"})
    await sim.nvidia.set_driver(version=NEW)
    await driving.rollout(cluster, check=lambda status: status["deadline"])
    return pod, clock


async def told_until(cluster, pod):
    found = await cluster.client.get(resources.PODS, objects.name(pod), "jobs")
    return objects.seconds(objects.annotations(found)[NOTICE])


async def test_promise_3_a_job_that_may_be_evicted_only_after_its_deadline_still_gets_its_notice(cluster, sim, referee):
    pod, clock = await waited_for(cluster, sim, owner_spec={"backoffLimit": 0})
    clock.skip(86400 + 60)
    await driving.rollout(cluster, check=lambda status: status["deadline"]["announced"])
    clock.skip(3 * 86400)
    await driving.rollout(cluster, "Blocked", says="drain.evictOwnerless")

    consented_at = int(clock())
    await driving.edit_policy(cluster, drain={"evictOwnerless": True})
    assert await eventually(lambda: told_until(cluster, pod)) >= consented_at + 86400
    await driving.rollout(cluster, "Waiting")
    assert sim.host("gpu-1").workloads == (objects.name(pod),)
    clock.skip(86400 + 60)
    await driving.rollout(cluster, "Complete")


async def test_promise_3_a_notice_that_could_not_be_written_is_written_again(cluster, sim, referee, proxy):
    pod, clock = await waited_for(cluster, sim, proxy.url)
    await eventually(lambda: driving.events(cluster, "WaitedFor"))
    failures = proxy.inject(500, "PATCH", f"/pods/{objects.name(pod)}", times=2)
    clock.skip(86400 + 60)
    assert await eventually(lambda: told_until(cluster, pod)) > clock() + 86000
    assert not failures.left
