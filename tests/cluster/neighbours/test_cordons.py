"""Promise 6 beside other controllers: a cordon stays exactly as long as someone wants it."""

from gpuguard.kube import resources
from gpuguard.sandbox.sim import neighbours
from gpuguard.sandbox.sim.nvidia import manager
from tests.support import driving, eventually
from tests.support.driving import OLD


async def restart_driver(cluster, sim, node):
    (pod,) = sim.pods(node, "nvidia-driver")
    starts = len(sim.facts("driver-started", node))
    await cluster.client.delete(resources.PODS, pod["metadata"]["name"], "gpu-operator")
    await sim.until(lambda: len(sim.facts("driver-started", node)) > starts)


def cordoned(sim, nodes):
    return [node for node in nodes if sim.node(node)["spec"].get("unschedulable")]


async def test_the_driver_manager_lifts_its_own_cordon_and_not_an_administrators(cluster, sim):
    nodes = await sim.add_nodes(2)
    await sim.install_nvidia(OLD)
    await cluster.install(controller=False)
    await cluster.kubectl("cordon", "gpu-1")
    await sim.nvidia.set_driver(version=driving.NEW)  # So that the manager cordons too.
    await sim.settled()

    for node in nodes:
        await restart_driver(cluster, sim, node)
    await sim.settled(ready=True)

    assert cordoned(sim, nodes) == ["gpu-1"]
    assert not [key for key in sim.node("gpu-2")["metadata"]["annotations"] if key.startswith("gpuguard.io/")]

    async def reported():
        assert [event["regarding"]["name"] for event in await driving.events(cluster, "CordonKept")] == ["gpu-1"]

    await eventually(reported)
    await cluster.kubectl("uncordon", "gpu-1")
    await sim.until(lambda: not cordoned(sim, nodes))


async def test_a_driver_manager_that_waits_on_others_cordons_does_not_wait_on_ours(cluster, sim, referee):
    (node,) = await sim.add_nodes(1)
    await sim.install_nvidia(OLD)
    await driving.start(cluster)
    await driving.policy(cluster)

    with sim.hold("build") as build:
        await sim.nvidia.set_driver(version=driving.NEW, manager={"version": "v0.13.0"})
        await build.reached(timeout=30)
        await sim.host(node).restart_runtime()  # The manager runs again, having removed the annotation.

    await driving.rollout(cluster, "Complete")
    await sim.settled(ready=True)
    assert not cordoned(sim, [node])
    assert manager.INITIAL_STATE not in sim.node(node)["metadata"]["annotations"]


async def test_cordons_that_are_made_or_lifted_in_flight_are_respected(cluster, sim, referee):
    nodes = quarantined, kept_out, lifted, untouched = await sim.add_nodes(4)
    await sim.install_nvidia(OLD)
    await cluster.kubectl("cordon", lifted, untouched)
    await driving.start(cluster)
    await driving.policy(cluster, maxUnavailable=4)

    with sim.hold("build"):
        await sim.nvidia.set_driver(version=driving.NEW)
        await driving.stage(cluster, quarantined, "Load")
        assert "cannot start it, and leaves it untouched: it is cordoned by kubectl" in " ".join(
            (await driving.cli(cluster, "why", lifted)).split()
        )
        await cluster.kubectl("label", "node", lifted, untouched, "gpuguard.io/despite-cordon=true")
        for node in nodes:
            await driving.stage(cluster, node, "Load")
        await neighbours.quarantine(sim.world, sim.host(quarantined))
        await cluster.kubectl("label", "node", kept_out, "gpuguard.io/keep-out=true")
        await cluster.kubectl("uncordon", lifted)

    await driving.rollout(cluster, "Complete")
    await sim.settled()
    assert cordoned(sim, nodes) == [quarantined, kept_out, untouched]
    assert "cordoned by fault-quarantine" in await driving.cli(cluster, "why", quarantined)
