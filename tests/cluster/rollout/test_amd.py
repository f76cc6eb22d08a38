"""AMD's stages."""

from gpuguard.kube import resources
from gpuguard.sandbox.sim.jobs import STOP_SECONDS
from tests.support import driving
from tests.support.driving import AMD_NEW, AMD_OLD, NEW, OLD


async def test_promise_5_amd_drains_unloads_reboots_and_loads_beside_an_nvidia_rollout(cluster, sim, referee):
    amd, nvidia = await sim.add_nodes(2, vendor="amd"), await sim.add_nodes(1)
    await sim.install_amd(AMD_OLD, dra=True)
    await sim.install_nvidia(OLD)
    await sim.run_jobs(amd, claim=True)
    await driving.start(cluster)
    await driving.policy(cluster)
    await sim.settled(ready=True)
    before = await driving.marks(cluster)

    with sim.hold("boot") as boot:
        await sim.amd.set_driver(version=AMD_NEW)
        node = await boot.reached()
        assert not sim.node(node)["spec"].get("unschedulable")
        assert "amd-gpu-driver-upgrade" in [taint["key"] for taint in sim.node(node)["spec"]["taints"]]
        assert [fact.subject for fact in sim.facts("driver-stopped", node)] == [AMD_OLD]
        await sim.nvidia.set_driver(version=NEW)
        await driving.rollout(cluster, name="default-2", says=f"used up by {node}")
    await driving.rollout(cluster, "Complete", "default-1")
    await driving.rollout(cluster, "Complete", "default-2")

    assert driving.drivers(sim, amd + nvidia) == [AMD_NEW, AMD_NEW, NEW]
    assert [sim.host(node).reboots for node in amd + nvidia] == [1, 1, 0]
    assert [(f.workloads, f.operands, f.starting, f.synced) for f in sim.facts("reboot")] == [((), (), (), True)] * 2
    assert await driving.marks(cluster) == before


async def test_a_node_that_lost_its_old_driver_to_a_power_cut_does_not_wait_for_its_claim_holder(cluster, sim, referee):
    await sim.add_nodes(1, vendor="amd")
    await sim.install_amd(AMD_OLD, dra=True)
    await sim.run_jobs(claim=True)
    await sim.amd.set_driver(version=AMD_NEW)
    await sim.settled()
    await sim.host("amd-1").reboot()
    await sim.until(lambda: not sim.pods(prefix="default-dra-driver"))
    await driving.start(cluster)
    await driving.policy(cluster)

    await driving.rollout(cluster, "Complete")

    await sim.until(lambda: sim.host("amd-1").driver == AMD_NEW and sim.host("amd-1").workloads)


async def test_a_power_cut_in_mid_drain_leaves_no_claim_holder_to_wait_for(cluster, sim, referee):
    await sim.add_nodes(1, vendor="amd")
    await sim.install_amd(AMD_OLD, dra=True)
    await sim.run_jobs(claim=True, spec={"terminationGracePeriodSeconds": 3600}, annotations={STOP_SECONDS: "3600"})
    await driving.start(cluster)
    await driving.policy(cluster)
    await sim.amd.set_driver(version=AMD_NEW)
    await sim.until(lambda: any(pod.deleted and pod.role == "workload" for pod in sim.host("amd-1").pods.values()))

    await sim.host("amd-1").power_off()
    await sim.host("amd-1").power_on()

    await driving.rollout(cluster, "Complete")
    await sim.until(lambda: sim.host("amd-1").driver == AMD_NEW and sim.host("amd-1").workloads)


async def test_a_node_that_a_cordon_unloads_while_a_pause_gives_it_back_gets_the_new_driver(cluster, sim, referee):
    [node] = await sim.add_nodes(1, vendor="amd")
    await sim.install_amd(AMD_OLD, reboot=False)
    await driving.start(cluster)
    await driving.policy(cluster)
    with sim.hold("stop", node, "device-plugin") as stopping:
        await sim.amd.set_driver(version=AMD_NEW)
        await stopping.reached()
        await driving.edit_policy(cluster, paused=True)
        await driving.stage(cluster, node, "Verify")
        await cluster.client.patch(resources.NODES, node, {"spec": {"unschedulable": True}})
    await sim.until(lambda: sim.host(node).driver is None)
    await cluster.client.patch(resources.NODES, node, {"spec": {"unschedulable": None}})

    await driving.edit_policy(cluster, paused=False)

    await driving.rollout(cluster, "Complete")
    assert (sim.host(node).driver, sim.host(node).gpu_works) == (AMD_NEW, True)


async def test_amd_waits_for_the_image_and_stays_clear_of_remediation(cluster, sim, referee):
    nodes = await sim.add_nodes(2, vendor="amd")
    await sim.install_amd(AMD_OLD, reboot=False)
    remediation = {"key": "amd-gpu-unhealthy", "effect": "NoSchedule"}
    await cluster.client.patch(resources.NODES, "amd-2", {"spec": {"taints": [remediation]}})
    await driving.start(cluster)
    await driving.policy(cluster, maxUnavailable=2)

    await sim.amd.set_driver(version="30.missing")
    await driving.rollout(cluster, "Blocked", says="is not known to exist")
    await sim.until(lambda: "ErrImagePull" in str(sim.pods(prefix="gpuguard-probe")))
    assert not sim.facts("driver-stopped")

    await sim.amd.set_driver(version=AMD_NEW)
    await driving.rollout(cluster, "Blocked", "default-2", says="amd-2: it is in AMD's remediation")
    assert driving.drivers(sim, nodes) == [AMD_NEW, AMD_OLD]
    assert not sim.facts("reboot")
    await sim.until(lambda: not sim.pods(prefix="gpuguard-probe"))


async def test_a_node_unloaded_when_the_window_closes_is_brought_back_and_reboots_in_the_next(cluster, sim):
    await sim.add_nodes(1, vendor="amd")
    await sim.install_amd(AMD_OLD)
    clock = await driving.start(cluster)
    clock.skip(-clock() % 86400 + 3 * 3600)
    await driving.policy(cluster, windows=[{"start": "02:00", "end": "03:05"}])

    with sim.hold("unload") as unloading:
        await sim.amd.set_driver(version=AMD_NEW)
        await unloading.reached()
        clock.skip(301)
    await driving.rollout(cluster, "Waiting", says="window opens", check=lambda status: status["owedReboots"])
    assert (sim.host("amd-1").driver, sim.host("amd-1").reboots) == (AMD_NEW, 0)
    await driving.stage(cluster, "amd-1", None)

    clock.skip(23 * 3600)
    await driving.rollout(cluster, "Complete", says="1 node updated")
    assert (sim.host("amd-1").driver, sim.host("amd-1").reboots) == (AMD_NEW, 1)


async def test_promise_9_a_driver_that_a_node_had_to_load_unapproved_halts_when_it_fails(cluster, sim, referee):
    nodes = await sim.add_nodes(2, vendor="amd")
    await sim.install_amd(AMD_OLD)
    clock = await driving.start(cluster)
    await driving.policy(cluster, approval="Manual")
    await sim.amd.set_driver(version=AMD_NEW)
    await driving.rollout(cluster, "AwaitingApproval")
    with sim.hold("boot") as boot:
        await driving.cli(cluster, "rollout", "approve")
        node = await boot.reached()
        await sim.amd.set_driver(version="30.40.bad")
        await driving.rollout(cluster, "AwaitingApproval", "default-2")
    await driving.rollout(cluster, check=lambda status: status["inFlight"][0]["stage"] == "Load")
    clock.skip(3600)
    await driving.rollout(cluster, "Halted", "default-2", says=f"{node} failed")

    await driving.cli(cluster, "rollout", "undo")
    await sim.until(lambda: all(sim.host(name).gpu_works for name in nodes))
