"""Promise 9 on a real API server: a driver reaches only the nodes that a rollout took."""

import pytest

from gpuguard.kube import resources
from tests.support import driving, eventually
from tests.support.driving import AMD_OLD, BAD, NEW, OLD
from tests.support.tiers import sampled


async def recreate(cluster, sim, node, prefix="nvidia-"):
    """Delete a node's driver pod, and return the image of the one that replaces it."""

    def pods():
        return [pod for pod in sim.pods(node, prefix) if "driver" in pod["metadata"]["name"] or prefix != "nvidia-"]

    [old] = pods()
    await cluster.client.delete(resources.PODS, old["metadata"]["name"], old["metadata"]["namespace"])
    [new] = await sim.until(lambda: [pod for pod in pods() if pod["metadata"]["uid"] != old["metadata"]["uid"]])
    return new["spec"]["containers"][0]["image"]


async def pins(cluster, check=bool):
    async def recorded():
        found = (await cluster.client.get(resources.POLICIES, "default"))["status"]["pins"]
        assert check(found), found
        return found

    return await eventually(recorded)


async def test_promise_9_halted_with_every_other_driver_pod_deleted_and_two_nodes_added(cluster, sim, referee):
    nodes = await sim.add_nodes(3)
    await sim.install_nvidia(OLD)
    gpuguard = await cluster.install()
    await driving.policy(cluster, canary={}, failures={"timeouts": {"load": "2s"}})
    await pins(cluster)
    await sim.nvidia.set_driver(version=BAD)
    await driving.rollout(cluster, "Halted")
    await driving.edit_policy(cluster, failures=None)

    gpuguard.controller.kill()
    await gpuguard.webhook.stop()
    await gpuguard.webhook.start()
    await gpuguard.admission_works()
    images = [await recreate(cluster, sim, node) for node in nodes]
    nodes += await sim.add_nodes(2)
    await sim.until(lambda: driving.drivers(sim, nodes[1:]) == [OLD] * 4)

    assert [BAD in image for image in images] == [True, False, False]
    assert sim.daemon_set("nvidia-driver-daemonset")["status"]["updatedNumberScheduled"] == 1
    assert {event["regarding"]["name"] for event in await eventually(lambda: driving.events(cluster, "Pinned"))} <= {
        *nodes[1:]
    }

    await gpuguard.controller.start()
    await driving.rollout(cluster, "Halted", check=lambda status: (status["total"], status["ahead"]) == (5, 0))
    await driving.cli(cluster, "rollout", "undo")
    await driving.rollout(cluster, "Complete", "default-2", says="1 node updated")
    assert [sim.host(node).driver_starts for node in nodes[1:]] == [2, 2, 1, 1]


@pytest.mark.parametrize(
    ("install", "node", "old", "new"),
    sampled(
        [
            ({"flavour": "nvidia-driver"}, {}, OLD, NEW),
            ({"flavour": "openshift"}, {"rhcos": "418.94.202501221327-0"}, OLD, NEW),
            ({"precompiled": True}, {}, "580", "595"),
        ]
    ),
    ids=["pool", "driver-toolkit", "precompiled"],
)
async def test_promise_9_each_flavour_of_driver_is_pinned_until_it_is_approved(cluster, sim, install, node, old, new):
    nodes = await sim.add_nodes(1, **node)
    await sim.install_nvidia(old, **install)
    await driving.start(cluster)
    await driving.policy(cluster, approval="Manual")
    await pins(cluster)
    await sim.nvidia.set_driver(version=new)
    await driving.rollout(cluster, "AwaitingApproval")

    assert f":{old}" in await recreate(cluster, sim, "gpu-1")

    await cluster.client.patch(resources.ROLLOUTS, "default-1", {"spec": {"approved": True}})
    await driving.rollout(cluster, "Complete", says="1 node updated")
    assert driving.drivers(sim, nodes) == [new]


async def test_a_pool_stays_pinned_through_more_changes_than_kubernetes_remembers(cluster, sim):
    await sim.add_nodes(1)
    await sim.install_nvidia(OLD)
    await driving.start(cluster)
    await driving.policy(cluster, paused=True)
    await pins(cluster)

    for number in range(12):
        await sim.nvidia.set_driver(version=f"595.{number}")
        await driving.rollout(cluster, "Paused", f"default-{number + 1}")

    for _ in range(2):  # Kubernetes would drop the revision as its last pod goes.
        assert OLD in await recreate(cluster, sim, "gpu-1")
        await sim.settled()


@pytest.mark.parametrize("values", sampled([{"pin": {"enabled": False}}, {"mode": "audit"}]), ids=["off", "audit"])
async def test_a_node_that_gets_ahead_is_named_and_stays_in_the_totals(cluster, sim, values):
    await sim.add_nodes(2)
    await sim.install_nvidia(OLD)
    gpuguard = await cluster.install(values)
    await driving.policy(cluster, paused=True)
    await pins(cluster)
    await sim.nvidia.set_driver(version=NEW)
    await driving.rollout(cluster, check=lambda status: status["total"] == 2)

    assert NEW in await recreate(cluster, sim, "gpu-2")

    await driving.rollout(cluster, check=lambda status: (status["total"], status["ahead"]) == (2, 1))
    [event] = await eventually(lambda: driving.events(cluster, "GotAhead"))
    assert event["regarding"]["name"] == "gpu-2"
    assert 'gpuguard_nodes_ahead{policy="default"} 1.0' in await gpuguard.controller.metrics()
    if "mode" in values:
        await eventually(lambda: driving.events(cluster, "WouldMutate"))
    else:
        assert "Ahead on gpu-2" in await driving.cli(cluster, "status")
        assert "no rollout started the node" in " ".join((await driving.cli(cluster, "why", "gpu-2")).split())


async def test_a_device_manager_awaits_approval_on_an_idle_node_too_and_is_pinned_meanwhile(cluster, sim):
    await sim.add_nodes(2)
    await sim.install_nvidia(OLD, operands=["gfd", "migManager"])
    await sim.run_jobs(["gpu-1"])
    await driving.start(cluster)
    await driving.policy(cluster, approval="Manual")
    await pins(cluster)

    await sim.nvidia.patch({"migManager": {"version": "v9"}})
    await driving.rollout(cluster, "AwaitingApproval", check=lambda status: status["total"] == 2)
    for node in ("gpu-1", "gpu-2"):
        assert ":v9" not in await recreate(cluster, sim, node, "nvidia-mig-manager")

    await driving.cli(cluster, "rollout", "approve")
    await driving.rollout(cluster, "Complete")
    await sim.until(lambda: all(":v9" in str(pod["spec"]) for pod in sim.pods(prefix="nvidia-mig-manager")))
    assert not await driving.events(cluster, "OperandReplaced")
    assert not await driving.events(cluster, "GotAhead")
    assert driving.stopped(sim) == ["gpu-1"]


async def test_promise_9_a_halted_module_is_kept_off_a_joining_node_until_the_undo(cluster, sim, referee):
    nodes = await sim.add_nodes(1, vendor="amd")
    await sim.install_amd(AMD_OLD, reboot=False)
    clock = await driving.start(cluster)
    await driving.policy(cluster, maxUnavailable=2)
    await sim.amd.set_driver(version="31.bad")
    await driving.stage(cluster, "amd-1", "Load")
    clock.skip(1801)
    await pins(cluster, lambda found: found[0]["withheld"] == "31.bad")

    nodes += await sim.add_nodes(1, vendor="amd")
    await eventually(lambda: driving.events(cluster, "DriverWithheld"))
    await sim.settled()
    assert [value for key, value in sim.node("amd-2")["metadata"]["labels"].items() if "version-module" in key] == [""]

    await driving.cli(cluster, "rollout", "undo")
    await sim.until(lambda: driving.drivers(sim, nodes) == [AMD_OLD] * 2)
    assert "gpuguard.io/withheld-driver" not in sim.node("amd-2")["metadata"]["annotations"]
