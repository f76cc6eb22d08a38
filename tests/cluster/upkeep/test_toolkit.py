"""A toolkit change under a policy, on a real API server with real admission."""

import json

from gpuguard.kube import resources
from tests.support import driving, eventually
from tests.support.driving import NEW, OLD
from tests.support.observing import delete, operand_uids, running

TOOLKIT, PLUGIN, FIRST = "nvidia-container-toolkit-daemonset", "nvidia-device-plugin-daemonset", "default-toolkit-1"
TEST = {
    "template": {"spec": {"priorityClassName": "system-node-critical", "containers": [{"name": "t", "image": "t"}]}}
}

# Without its token, the server is never asked.
CLOSED_GATE = {"prometheus": "http://127.0.0.1:9090", "tokenSecret": "no-such-secret", "alerts": ["*"]}


async def said(cluster, *arguments, code=0):
    result = await cluster.cli(*arguments)
    assert result.code == code, result.stdout + result.stderr
    return " ".join((result.stdout + result.stderr).replace("\\\n", "").split())


async def test_a_toolkit_obeys_pause_approval_canary_and_test_and_stops_no_job(cluster, sim, referee):
    nodes = await sim.add_nodes(2)
    await sim.install_nvidia()
    await sim.run_jobs()
    gpuguard = await cluster.install()
    await driving.policy(cluster, paused=True, approval="Manual", canary={"soak": "1s"}, verify=TEST)
    await sim.until(lambda: sim.daemon_set(TOOLKIT)["spec"]["updateStrategy"]["type"] == "OnDelete")
    before, sim.host("gpu-1").fail_verify = operand_uids(sim), True

    with referee.harmless():
        await sim.nvidia.patch({"toolkit": {"version": "v2"}, "devicePlugin": {"version": "v2"}})
        await driving.rollout(cluster, "Paused", FIRST)
        assert "policy default is paused" in await said(cluster, "why", "gpu-1")
        await driving.cli(cluster, "rollout", "resume")
        await driving.rollout(cluster, "AwaitingApproval", FIRST)
        assert operand_uids(sim) == before

        await delete(cluster, sim.pods("gpu-2", TOOLKIT)[0])
        nodes += await sim.add_nodes(1)
        await sim.until(lambda: len(operand_uids(sim) - before) > 1 and len(sim.pods(prefix=TOOLKIT)) == 3)
        await sim.settled()
        await sim.run_jobs(nodes[2:], name="late")
        assert running(sim, TOOLKIT, "v2") == set()

        await driving.edit_policy(cluster, gates=CLOSED_GATE)
        assert f"{FIRST} approved" in await said(cluster, "rollout", "approve")
        await driving.rollout(cluster, "Waiting", FIRST, says="no-such-secret")
        assert running(sim, TOOLKIT, "v2") == set()

        await driving.edit_policy(cluster, gates=None)
        await driving.rollout(cluster, "Halted", FIRST, says="canary gpu-1 failed: the verify pod failed")
        [test] = sim.pods(prefix="gpuguard-verify")
        assert (test["spec"]["priority"], test["spec"]["preemptionPolicy"]) == (0, "Never")
        assert running(sim, TOOLKIT, "v2") == {"gpu-1"}
        findings = json.loads((await cluster.cli("doctor", "-o", "json")).stdout)["findings"]
        assert [each["message"].partition(":")[0] for each in findings if each["level"] == "problem"] == [
            f"rollout {FIRST} is Halted, at 0/3"
        ]
        assert "kubectl edit clusterpolicy" in await said(cluster, "rollout", "undo", code=1)

        gpuguard.controller.kill()
        sim.host("gpu-1").fail_verify = False
        await driving.cli(cluster, "rollout", "retry")
        await gpuguard.controller.start()
        await driving.rollout(cluster, "Complete", FIRST)
        await sim.until(lambda: running(sim, TOOLKIT, "v2") == running(sim, PLUGIN, "v2") == set(nodes))
    await sim.until(lambda: not sim.pods(prefix="gpuguard-verify"))
    history = json.loads(await driving.cli(cluster, "history", "-o", "json"))
    assert {(each["rollout"], each["action"]) for each in history["decisions"]} == {
        (FIRST, "Approved"),
        (FIRST, "Retried"),
    }
    replaced = await eventually(lambda: driving.events(cluster, "OperandReplaced"))
    assert sum(TOOLKIT in each["note"] for each in replaced) <= len(nodes)


async def test_a_stopped_refresh_is_reported_and_an_uninstall_lets_no_held_toolkit_loose(cluster, sim):
    await sim.add_nodes(2)
    await sim.install_nvidia()
    gpuguard = await cluster.install({"refresh": {"timeout": "2s"}})
    await driving.policy(cluster, approval="Manual")
    await sim.until(lambda: sim.daemon_set(PLUGIN)["spec"]["updateStrategy"]["type"] == "OnDelete")

    async def is_stalled():
        conditions = (await cluster.client.get(resources.POLICIES, "default"))["status"]["conditions"]
        assert {each["type"]: each["reason"] for each in conditions if each["status"] == "True"} == {
            "Stalled": "RefreshStopped"
        }

    await sim.nvidia.patch({"devicePlugin": {"version": "missing"}})
    await eventually(is_stalled)
    stop = f"the operand refresh has stopped: {PLUGIN} is not ready on gpu-1"
    assert stop in await said(cluster, "status")
    assert stop in await said(cluster, "doctor", code=1)

    await sim.nvidia.patch({"toolkit": {"version": "v2"}})
    await driving.rollout(cluster, "AwaitingApproval", FIRST)
    await gpuguard.uninstall()
    await driving.rollout(cluster, "Cancelled", FIRST)
    assert (await cluster.client.get(resources.DAEMON_SETS, TOOLKIT, "gpu-operator"))["spec"]["updateStrategy"] == {
        "type": "OnDelete"
    }


async def test_promise_9_undoing_a_driver_takes_back_the_toolkit_that_failed_its_visit(cluster, sim, referee):
    await sim.add_nodes(2)
    await sim.install_nvidia(OLD)
    clock = await driving.start(cluster)
    await driving.policy(cluster)
    await sim.nvidia.patch({"driver": {"version": NEW}, "toolkit": {"version": "v2.missing"}})
    await driving.rollout(cluster, check=lambda status: "ErrImagePull" in status["inFlight"][0]["message"])
    clock.skip(3600)
    await driving.rollout(cluster, "Halted", FIRST, says="gpu-1 failed")

    await driving.cli(cluster, "rollout", "undo", "default-1")
    await driving.rollout(cluster, "Complete", "default-2")
    await driving.rollout(cluster, "Halted", FIRST)
    assert not any("missing" in pod["spec"]["containers"][0]["image"] for pod in sim.pods(prefix=TOOLKIT))
