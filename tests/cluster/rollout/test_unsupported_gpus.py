"""A driver that one node's GPU cannot run: refused first, and with the risk accepted, rolled out around that node."""

import pytest

from gpuguard.admission import backstop
from gpuguard.basics import objects
from gpuguard.kube import errors, resources
from tests.support import driving, eventually
from tests.support.driving import NEW, OLD

VOLTA = {"nvidia.com/gpu.family": "volta", "nvidia.com/gpu.compute.major": "7", "nvidia.com/gpu.compute.minor": "0"}
RULE = "nvidia-driver-unsupported"


async def said(cluster, *arguments, **options):
    result = await cluster.cli(*arguments, **options)
    return result.code, " ".join(result.stdout.split())


async def test_a_v100_is_named_before_anything_is_touched_and_then_keeps_its_driver(cluster, sim):
    nodes = [*await sim.add_nodes(2), *await sim.add_nodes(1, model="Tesla-V100-SXM2-32GB", labels=VOLTA)]
    await sim.install_nvidia(OLD)
    await sim.run_jobs()
    gpuguard = await cluster.install(controller=False)
    await driving.run(cluster, gpuguard)
    await driving.policy(cluster)

    code, plan = await said(cluster, "plan", "-f", "-", stdin=f"driver: {{version: {NEW}}}")
    assert (code, "it cannot run on gpu-3, because branch 580 is the last" in plan) == (1, True), plan
    assert "On gpu-3, it keeps its driver" in plan
    with pytest.raises(errors.ApiError, match="it cannot run on gpu-3"):
        await sim.nvidia.set_driver(version=NEW)

    await sim.nvidia.patch({"driver": {"version": NEW}}, {"gpuguard.io/allow": RULE})
    await driving.rollout(cluster, "Complete", says="2 nodes updated")
    assert (driving.drivers(sim, nodes), driving.stopped(sim)) == ([NEW, NEW, OLD], nodes[:2])
    for command in (["status"], ["why", "gpu-3"], ["doctor"]):
        assert "keeps its driver, because branch 580" in (await said(cluster, *command))[1].replace("It ", "it ")

    await cluster.client.patch(resources.NODES, "gpu-3", {"metadata": {"labels": dict.fromkeys(VOLTA)}})
    [pod] = sim.pods("gpu-3", "nvidia-driver")
    await cluster.client.delete(resources.PODS, objects.name(pod), objects.namespace(pod))
    nodes += [*await sim.add_nodes(1, labels=VOLTA), *await sim.add_nodes(1)]
    await sim.until(lambda: sim.host("gpu-3").driver_starts == 2 and all(driving.drivers(sim, nodes)))
    await sim.settled()
    assert driving.drivers(sim, nodes) == [NEW, NEW, OLD, OLD, NEW]
    assert len(await cluster.client.list(resources.ROLLOUTS)) == 1

    async def backstop_has_them():
        [driver] = (await cluster.client.get(backstop.KIND, "gpuguard"))["spec"]["daemonSets"]
        assert driver["unsupportedNodes"] == ["gpu-3", "gpu-4"]

    await eventually(backstop_has_them)
    await gpuguard.uninstall()
    assert "gpuguard.io/gpu" not in objects.annotations(await cluster.client.get(resources.NODES, "gpu-3"))
