"""An operator upgrade: the old operator renders the new resource, and the new one renders it again."""

import collections
import json
import re

from gpuguard.kube import resources
from tests.support import driving, eventually
from tests.support.driving import NEW, OLD
from tests.support.observing import told

DRIVER = "nvidia-driver-daemonset"


async def test_an_operator_upgrade_is_one_change(cluster, sim, referee):
    await sim.add_nodes(1, vendor=None)
    nodes = await sim.add_nodes(2)
    await sim.install_nvidia(OLD, release="v25.10.1", operands=["gfd"])
    await sim.nvidia.deployment.create("v25.10.1")
    await sim.until(lambda: sim.nvidia.deployment.leader)
    await sim.run_jobs(nodes)
    gpuguard = await cluster.install({"flapping": {"window": "3s"}})
    await driving.policy(cluster, approval="Manual")
    await sim.settled(ready=True)
    made = collections.Counter()

    def count(old, new):
        if not old and new["metadata"]["ownerReferences"][0]["kind"] == "DaemonSet":
            made[new["metadata"]["ownerReferences"][0]["name"]] += 1

    async def policy_waits(generation):
        status = (await cluster.client.get(resources.POLICIES, "default"))["status"]
        return status["observedGeneration"] == generation and "operator is being replaced" in status["message"]

    sim.world.pods.listeners.append(count)
    with sim.hold("nvidia-lease") as lease, referee.harmless():
        await sim.nvidia.upgrade("v26.7.0", NEW)
        await lease.reached()
        await eventually(lambda: policy_waits(1))
        assert NEW in str(sim.daemon_set(DRIVER))
        assert "release back" in await told(cluster, "HandoverStalled")

        await gpuguard.controller.stop()
        await driving.edit_policy(cluster, maxUnavailable=2)
        await gpuguard.controller.start()
        await eventually(lambda: policy_waits(2))
        status = json.loads(await driving.cli(cluster, "status", "-o", "json"))
        assert "Handover" in [notice["kind"] for notice in status["notices"]]
        why = " ".join((await driving.cli(cluster, "why", nodes[0])).split())
        assert re.search("Handover: .*NVIDIA's operator is being replaced", why)
        assert not made

    await driving.rollout(cluster, "AwaitingApproval", "default-toolkit-1", says="gpuguard rollout approve default-1")
    assert "default-toolkit-1 approved" in await driving.cli(cluster, "rollout", "approve")
    record = await driving.rollout(cluster, "Complete")
    await driving.rollout(cluster, "Complete", "default-toolkit-1")
    await sim.settled(ready=True)

    assert record["metadata"]["name"] == "default-1"
    assert driving.stopped(sim) == nodes
    assert set(made.values()) == {len(nodes)}
    assert len(made) == 5
    assert await sim.nvidia.state() == "ready"
