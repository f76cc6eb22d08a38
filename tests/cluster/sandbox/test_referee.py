"""A rogue controller breaks each promise, and the referee has to notice."""

import time

import pytest

from gpuguard.kube.resources import DAEMON_SETS, JOBS, NODES, PODS, POLICIES, ROLLOUTS
from gpuguard.sandbox import install
from gpuguard.sandbox.referee import PromiseBroken, Referee, budget
from gpuguard.sandbox.sim import nfd
from gpuguard.sandbox.sim.view import ROLE_BINDINGS
from tests.support import eventually

STAGE = "gpuguard.io/stage"
PLUGIN = "nvidia.com/gpu.deploy.device-plugin"


@pytest.fixture
async def referee(cluster, sim):
    await policy(cluster, strategy="Evict", drain={"evictOwnerless": True})
    async with Referee(cluster, sim.log) as referee:
        yield referee


@pytest.fixture
async def rogue(cluster):
    subject = {"kind": "ServiceAccount", "name": "rogue", "namespace": "gpuguard"}
    role = {"kind": "ClusterRole", "name": "cluster-admin"}
    await cluster.client.create(ROLE_BINDINGS, {"metadata": {"name": "rogue"}, "roleRef": role, "subjects": [subject]})
    return await cluster.client_for("rogue", "gpuguard")


async def policy(cluster, **spec):
    await cluster.kubectl("apply", "--server-side", "--validate=false", "--filename", install.CHART / "crds")
    await eventually(lambda: cluster.client.create(POLICIES, {"metadata": {"name": "all"}, "spec": spec}))


async def evict(client, pod):
    await client.evict(*identity(pod), pod["metadata"]["uid"])


async def mark(client, node, stage, cordon, labels=None):
    patch = {"metadata": {"labels": {STAGE: stage, **(labels or {})}}, "spec": {"unschedulable": cordon}}
    await client.patch(NODES, node, patch)


async def verdict(referee, **options):
    return {(breach.promise, breach.node) for breach in await referee.breaches(**options)}


def identity(pod):
    return pod["metadata"]["name"], pod["metadata"]["namespace"]


async def test_removing_pods_and_daemon_sets(cluster, sim, rogue, referee):
    await sim.add_nodes(4)
    await sim.install_nvidia(precompiled=True)
    jobs = {pod["spec"]["nodeName"]: pod for pod in await sim.run_jobs(owner=None)}

    await rogue.delete(PODS, *identity(jobs["gpu-1"]), dry_run=True)
    await rogue.evict(*identity(jobs["gpu-2"]), jobs["gpu-2"]["metadata"]["uid"], dry_run=True)
    await rogue.delete(PODS, *identity(sim.pods("gpu-2", "nvidia-device-plugin")[0]))
    await mark(rogue, "gpu-1", "Evict", True)
    await rogue.evict(*identity(jobs["gpu-1"]), jobs["gpu-1"]["metadata"]["uid"])
    await mark(rogue, "gpu-1", None, None)
    assert await verdict(referee, finished=True) == set()

    await rogue.evict(*identity(jobs["gpu-2"]), jobs["gpu-2"]["metadata"]["uid"])
    assert await verdict(referee) == {(1, "gpu-2")}

    await mark(rogue, "gpu-3", "Evict", True)
    await rogue.delete(PODS, *identity(jobs["gpu-3"]))
    await mark(rogue, "gpu-3", None, None)
    assert await verdict(referee) == {(1, "gpu-2"), (3, "gpu-3")}

    [driver] = sim.pods("gpu-4", "nvidia-driver")
    with referee.harmless():
        await cluster.client.delete(PODS, *identity(driver))
        await sim.until(lambda: sim.facts("driver-stopped", "gpu-4"))
    assert await verdict(referee) == {(1, "gpu-2"), (3, "gpu-3"), (1, "gpu-4"), (3, "gpu-4")}

    referee.excuse(1)
    referee.excuse(3, "gpu-3")
    with pytest.raises(PromiseBroken, match=r"^promise 3: the driver on gpu-4 was stopped under train"):
        await referee.check()

    await sim.host("gpu-1").power_off()
    await rogue.delete(DAEMON_SETS, driver["metadata"]["ownerReferences"][0]["name"], "gpu-operator")
    assert (7, "gpu-1") in await verdict(referee)


async def test_each_way_to_remove_what_a_node_needs(cluster, sim, rogue, referee):
    async def daemon_set(name, container, node_selector):
        template = {
            "metadata": {"labels": {"app": name}},
            "spec": {"nodeSelector": node_selector, "containers": [{"name": "main", "image": name, **container}]},
        }
        spec = {"selector": {"matchLabels": {"app": name}}, "template": template}
        await cluster.client.create(DAEMON_SETS, {"metadata": {"name": name, "namespace": "default"}, "spec": spec})

    async def pod_of(name):
        [pod] = await sim.until(lambda: sim.pods("cpu-1", name))
        return pod["metadata"]["name"]

    await sim.add_nodes(1, vendor=None, kernel="6.1")
    await daemon_set("driver", {"name": "nvidia-driver-ctr"}, {})
    await daemon_set("miner", {"resources": {"limits": {"amd.com/gpu": "0"}}}, {})
    await daemon_set("for-its-kernel", {}, {nfd.KERNEL: "6.1", "flapping": "true"})
    await daemon_set("stale", {}, {nfd.KERNEL: "5.4"})
    await sim.run_jobs(["cpu-1"], name="swept", gpus=0, owner=None)
    await sim.run_jobs(["cpu-1"], name="named", gpus=0, owner=None)
    driver, miner = await pod_of("driver"), await pod_of("miner")

    for pod in (driver, miner):
        await rogue.delete(PODS, pod, "default")
    await rogue.request("DELETE", PODS.path("jobs"), {"labelSelector": "app=swept"})
    await rogue.evict("named-cpu-1", "jobs", uid=None)
    for name in ("driver", "for-its-kernel", "stale"):
        await rogue.delete(DAEMON_SETS, name, "default")

    assert [str(breach) for breach in await referee.breaches()] == [
        f"promise 1: default/{driver} was removed from cpu-1, which no rollout held",
        f"promise 1: default/{miner} was removed from cpu-1, which no rollout held",
        "promise 1: jobs/named-cpu-1 was removed from cpu-1, which no rollout held",
        "promise 1: jobs/swept-cpu-1 was removed from cpu-1, which no rollout held",
        f"promise 3: the workload default/{miner} was deleted, not evicted",
        "promise 3: the workload jobs/swept-cpu-1 was deleted, not evicted",
        "promise 7: the DaemonSet driver was deleted, though cpu-1 needs it",
        "promise 7: the DaemonSet for-its-kernel was deleted, though cpu-1 needs it",
    ]


async def test_the_budget_counts_nodes_that_are_down_for_any_reason(cluster, sim, rogue, monkeypatch):
    monkeypatch.setattr(budget, "NOTICE_SECONDS", 0)
    await sim.add_nodes(5)
    await sim.add_nodes(5, vendor=None)
    await sim.install_nvidia()
    await policy(cluster, maxUnavailable="50%")  # Two of five.

    async with Referee(cluster, sim.log) as referee:
        await sim.host("cpu-1").power_off()
        await mark(cluster.client, "gpu-5", None, True)
        await mark(rogue, "gpu-1", "Isolate", True)
        await mark(rogue, "gpu-5", "Isolate", True)
        assert await verdict(referee) == set()

        await mark(rogue, "gpu-2", "Isolate", True)
        assert await verdict(referee) == {(4, "gpu-2")}

        for node in ("gpu-1", "gpu-2"):
            await mark(rogue, node, None, None)
        await mark(rogue, "gpu-5", None, True)
        await mark(cluster.client, "gpu-5", None, None)
        await sim.host("gpu-4").power_off()
        sim.host("gpu-5").fail_driver()
        await sim.settled()
        await verdict(referee)
        await mark(rogue, "gpu-3", None, True)
        assert await verdict(referee) == {(4, "gpu-2"), (4, "gpu-3")}


async def test_reboots_and_what_a_node_is_left_with(cluster, sim, rogue, referee):
    await sim.add_nodes(4, labels={PLUGIN: "true"})
    referee.excuse(4)

    await mark(rogue, "gpu-1", "Reboot", True, {PLUGIN: "false"})
    await sim.host("gpu-1").reboot("task", synced=True)
    await cluster.client.patch(NODES, "gpu-1", {"metadata": {"labels": {"team": "vision"}}})
    assert await verdict(referee, finished=True) == {(6, "gpu-1")}
    await mark(rogue, "gpu-1", None, None, {PLUGIN: "true"})
    assert await verdict(referee, finished=True) == set()

    await sim.host("gpu-1").reboot("task", synced=True)
    await sim.host("gpu-2").reboot("task", synced=False)
    await mark(rogue, "gpu-2", "Load", True, {PLUGIN: "false"})
    await mark(rogue, "gpu-2", None, None)
    await mark(cluster.client, "gpu-4", None, True)
    await mark(rogue, "gpu-4", "Load", True)
    await mark(cluster.client, "gpu-4", "Load", None)  # As NVIDIA's driver manager does.
    await mark(rogue, "gpu-4", None, None)
    await sim.add_nodes(1, vendor="amd")
    await mark(cluster.client, "amd-1", None, True)
    await mark(rogue, "amd-1", "Load", True)
    await mark(cluster.client, "amd-1", "Load", None)  # Here it can only have been a person, whose word stands.
    await mark(rogue, "amd-1", None, None)
    await sim.install_nvidia(wait=False)
    await sim.run_jobs(["gpu-3"])
    await sim.host("gpu-3").reboot("task", synced=True)

    with pytest.raises(PromiseBroken) as broken:
        await referee.check()
    repeated, unsynced, busy, label, cordon = str(broken.value).splitlines()
    assert "gpu-1 rebooted 2 times" in repeated
    assert "gpu-2 rebooted with its disks not synced" in unsynced
    assert "gpu-3 rebooted with train" in busy
    assert "nvidia-device-plugin" in busy
    assert f"gpu-2 was released with its label {PLUGIN} 'false' (before: 'true')" in label
    assert "gpu-4 was released with its cordon absent" in cordon


async def test_fencing_too_many_and_evicting_before_a_deadline(cluster, sim, rogue):
    await policy(cluster, strategy="WhenIdle", deadline="1h", maxUnavailable=3, maxWaiting=2, drain={"notice": "10m"})
    nodes = await sim.add_nodes(3)
    await sim.install_nvidia()
    jobs = {pod["spec"]["nodeName"]: pod for pod in await sim.run_jobs()}

    async with Referee(cluster, sim.log) as referee:
        await rogue.create(ROLLOUTS, {"metadata": {"name": "all-1"}, "spec": {"policy": "all"}})
        for node in nodes:
            fence = {"metadata": {"annotations": {"gpuguard.io/fenced": "now"}}}
            await rogue.patch(NODES, node, fence | {"spec": {"unschedulable": True}})
            await mark(rogue, node, "Evict", True)
        notice = {"metadata": {"annotations": {"gpuguard.io/eviction-after": "1970-01-01T00:00:01Z"}}}
        await rogue.patch(PODS, jobs["gpu-2"]["metadata"]["name"], notice, "jobs")
        await evict(rogue, jobs["gpu-1"])
        cluster.skips.append((time.time(), 3600))
        for node in ("gpu-2", "gpu-3"):
            await evict(rogue, jobs[node])

        early, untold, fenced = await referee.breaches()
    assert (early.node, "before its node's deadline" in early.text) == ("gpu-1", True)
    assert (untold.node, "without the whole of its notice" in untold.text) == ("gpu-3", True)
    assert (fenced.promise, fenced.node) == (4, "gpu-3")


async def test_what_the_job_controller_makes_of_an_eviction_and_a_pod_that_stops_slowly(cluster, sim, rogue):
    await policy(cluster, strategy="Evict", maxUnavailable=3)
    await sim.add_nodes(3)
    await sim.install_nvidia()
    [once] = await sim.run_jobs(["gpu-1"], name="once", owner_spec={"backoffLimit": 0})
    [slow] = await sim.run_jobs(["gpu-2"], name="slow", spec={"terminationGracePeriodSeconds": 600})
    await sim.run_jobs(["gpu-3"], name="prepare", gpus=0)

    async def failed_for_good():
        conditions = (await cluster.client.get(JOBS, "once-gpu-1", "jobs"))["status"].get("conditions", ())
        assert "BackoffLimitExceeded" in [condition["reason"] for condition in conditions]

    async with Referee(cluster, sim.log) as referee:
        await rogue.create(ROLLOUTS, {"metadata": {"name": "all-1"}, "spec": {"policy": "all"}})
        await rogue.patch(ROLLOUTS, "all-1", {"status": {"phase": "Progressing"}}, subresource="status")
        with sim.hold("stop", subject="slow"):
            for node, pod in (("gpu-1", once), ("gpu-2", slow)):
                await mark(rogue, node, "Evict", True)
                await evict(rogue, pod)
            await mark(rogue, "gpu-2", None, None)
            await eventually(failed_for_good)
            await sim.host("gpu-3").reboot("task", synced=True)

            # Still under the hold: the referee dates a write by when it hears of it, which may be after a quick stop.
            lost, refilled, rebooted = [breach.text for breach in await referee.breaches() if breach.promise == 3]
    assert lost.endswith("was evicted without drain.evictOwnerless, though its Job has no retry left")
    assert refilled.startswith("gpu-2 was opened to new work while jobs/slow-gpu-2")
    assert rebooted.startswith("gpu-3 rebooted under the job jobs/prepare-gpu-3")
