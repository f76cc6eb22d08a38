"""Verdicts on a real API server: what a backup keeps, and an undo that GitOps overwrites."""

import pytest

from gpuguard.kube import errors, resources
from gpuguard.vendors.nvidia.names import CLUSTER_POLICY, NVIDIA_DRIVER
from tests.support import driving, eventually
from tests.support.driving import BAD, NEW, OLD

OURS = (resources.VERDICTS, resources.POLICIES, resources.ROLLOUTS)


async def verdicts(cluster, expected):
    async def stored():
        found = await cluster.client.list(resources.VERDICTS)
        assert {each["spec"]["toVersion"]: each["spec"]["state"] for each in found} == expected

    await eventually(stored)


async def asked_for(cluster):
    owner = await cluster.client.get(CLUSTER_POLICY, "cluster-policy")
    return owner["spec"]["driver"]["version"], owner["metadata"]["generation"]


async def test_promise_9_a_restore_writes_nothing_again_and_forgets_nothing(cluster, sim):
    nodes = await sim.add_nodes(2)
    await sim.install_nvidia(OLD)
    gpuguard = await cluster.install()
    await driving.policy(cluster, maxUnavailable=2)
    await sim.nvidia.set_driver(version=NEW)
    await driving.rollout(cluster, "Complete", "default-1")
    await driving.cli(cluster, "rollout", "undo")
    await driving.rollout(cluster, "Complete", "default-2")
    await driving.edit_policy(cluster, canary={}, failures={"timeouts": {"load": "2s"}})
    await sim.nvidia.set_driver(version=BAD)
    halt = (await driving.rollout(cluster, "Halted", "default-3"))["status"]["message"]
    await verdicts(cluster, {OLD: "Proven", NEW: "Failed", BAD: "Failed"})
    asked = await asked_for(cluster)

    pool = {"metadata": {"name": "late"}, "spec": {"driverType": "gpu", "image": "driver", "version": BAD}}
    with pytest.raises(errors.ApiError, match="new-pool-with-failed-driver"):
        await cluster.client.create(NVIDIA_DRIVER, pool)

    gpuguard.controller.kill()
    for kind in OURS:
        for each in reversed(await cluster.client.list(kind)):
            name = each["metadata"]["name"]
            await cluster.client.delete(kind, name)
            await cluster.client.create(kind, {"metadata": {"name": name}, "spec": each["spec"]})
    await driving.run(cluster, gpuguard)

    await driving.rollout(cluster, "Halted", "default-3", says=halt, check=lambda status: status["failed"] == 1)
    await driving.rollout(cluster, "Complete", "default-2", says="2 nodes updated")
    assert (await asked_for(cluster), driving.drivers(sim, nodes[1:])) == (asked, [OLD])

    await sim.nvidia.set_driver(version=NEW)
    await driving.rollout(cluster, "AwaitingApproval", "default-4", says="it repeats default-1, which was undone")


async def test_an_undo_holds_when_gitops_writes_the_driver_back(cluster, sim, referee):
    nodes = await sim.add_nodes(2)
    await sim.install_nvidia(OLD)
    await driving.start(cluster)
    await driving.policy(cluster, maxUnavailable=2)
    await sim.nvidia.set_driver(version=NEW)
    await driving.rollout(cluster, "Complete", "default-1")
    await driving.edit_policy(cluster, paused=True)
    asked = await asked_for(cluster)

    said = await driving.cli(cluster, "rollout", "undo", "--dry-run")
    assert f"policy default: 2 nodes back to {OLD}, but not while it is paused" in said
    assert await asked_for(cluster) == asked
    assert not (await cluster.client.get(resources.ROLLOUTS, "default-1"))["spec"]["undo"]

    await driving.cli(cluster, "rollout", "undo")
    await driving.rollout(cluster, "Paused", "default-2")
    await sim.nvidia.set_driver(version=NEW)
    await driving.edit_policy(cluster, paused=False)
    await driving.rollout(cluster, "Complete", "default-2", says="2 nodes updated")
    await driving.rollout(cluster, "AwaitingApproval", "default-3")
    assert (driving.drivers(sim, nodes), (await asked_for(cluster))[0]) == ([OLD] * 2, NEW)

    assert "default-1 undone again" in await driving.cli(cluster, "rollout", "undo")
    await driving.rollout(cluster, "Superseded", "default-3")
    assert (await asked_for(cluster))[0] == OLD


async def test_promise_9_deleting_a_rollout_starts_no_second_canary(cluster, sim, referee):
    await sim.add_nodes(3)
    await sim.install_nvidia(OLD)
    clock = await driving.start(cluster)
    await driving.policy(cluster, maxUnavailable=2, canary={})
    await sim.nvidia.set_driver(version=BAD)
    await driving.stage(cluster, "gpu-1", "Load")
    await sim.until(lambda: sim.pods("gpu-1", "nvidia-driver"))
    await cluster.client.delete(resources.ROLLOUTS, "default-1")
    await driving.rollout(cluster, check=lambda status: status["inFlight"])
    clock.skip(3600)
    await driving.rollout(cluster, "Halted", says="canary gpu-1 failed")
    assert driving.drivers(sim, ["gpu-2", "gpu-3"]) == [OLD, OLD]
