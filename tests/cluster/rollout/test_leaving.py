"""gpuguard release, and the pre-delete hook."""

import pytest

from gpuguard.kube import resources
from gpuguard.sandbox.errors import SandboxError
from tests.support import driving
from tests.support.driving import AMD_NEW, AMD_OLD, BAD, NEW, OLD


async def test_uninstalling_mid_rollout_leaves_nothing_of_ours(cluster, sim, referee):
    await sim.add_nodes(1)
    await sim.add_nodes(1, vendor="amd")
    await sim.install_nvidia(OLD)
    await sim.install_amd(AMD_OLD, reboot=False)
    await sim.settled(ready=True)
    before = await driving.marks(cluster)
    gpuguard = await cluster.install()
    await driving.policy(cluster, maxUnavailable=2)

    with sim.hold("build") as building, sim.hold("unload") as unloading:
        await sim.nvidia.set_driver(version=NEW)
        await sim.amd.set_driver(version=AMD_NEW)
        await building.reached()
        await unloading.reached()
        await gpuguard.uninstall()
    await sim.settled(ready=True)

    assert await driving.marks(cluster) == before
    assert driving.drivers(sim, ["gpu-1", "amd-1"]) == [NEW, AMD_NEW]
    assert not await cluster.client.list(resources.MUTATING_WEBHOOKS)
    assert not await cluster.client.list(resources.VALIDATING_WEBHOOKS)
    assert {each["status"]["phase"] for each in await cluster.client.list(resources.ROLLOUTS)} == {"Cancelled"}
    plugin = sim.daemon_set("nvidia-device-plugin-daemonset")
    assert plugin["spec"]["updateStrategy"]["type"] == "RollingUpdate"
    assert not any(key.startswith("gpuguard.io/") for key in plugin["metadata"]["annotations"])


async def test_uninstalling_withdraws_what_jobs_were_told_of_their_eviction(cluster, sim):
    await sim.add_nodes(1)
    await sim.install_nvidia(OLD)
    (job,) = await sim.run_jobs()
    gpuguard = await cluster.install(controller=False)  # A controller would withdraw this notice by itself.
    told = {"gpuguard.io/eviction-after": "2040-01-01T00:00:00Z", "team": "kept"}
    name = job["metadata"]["name"]
    await cluster.client.patch(resources.PODS, name, {"metadata": {"annotations": told}}, "jobs")

    await gpuguard.uninstall()

    left = (await cluster.client.get(resources.PODS, name, "jobs"))["metadata"]["annotations"]
    assert told.keys() & left.keys() == {"team"}


async def test_uninstalling_names_the_operands_that_amds_operator_will_restart(cluster, sim):
    await sim.add_nodes(1, vendor="amd")
    await sim.install_amd(AMD_OLD)
    gpuguard = await cluster.install()
    await sim.amd.patch({"metricsExporter": {"image": "exporter:2"}})
    await sim.settled(ready=True)

    await gpuguard.uninstall()
    assert "kube-amd-gpu/default-metrics-exporter may restart once" in gpuguard.hook.output()
    assert "default-device-plugin" not in gpuguard.hook.output()


async def test_a_failed_node_stops_the_uninstall_until_someone_decides(cluster, sim):
    await sim.add_nodes(1)
    await sim.install_nvidia(OLD)
    gpuguard = await cluster.install()
    await driving.policy(cluster, failures={"timeouts": {"load": "1s"}})
    await sim.nvidia.set_driver(version=BAD)
    await driving.rollout(cluster, "Halted")

    with pytest.raises(SandboxError):
        await gpuguard.uninstall()
    assert "gpu-1 is left as it is: it failed" in gpuguard.hook.output()
    assert sim.node("gpu-1")["spec"]["unschedulable"]
    assert await cluster.client.list(resources.MUTATING_WEBHOOKS), "a refusal leaves gpuguard working"

    assert "Released gpu-1" in await driving.cli(cluster, "release", "--node", "gpu-1")
    await gpuguard.uninstall()
    assert not sim.node("gpu-1")["spec"].get("unschedulable")
