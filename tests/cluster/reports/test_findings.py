"""One list of findings behind the commands and the conditions, on a real API server."""

import json

from gpuguard.controller import findings
from gpuguard.kube import resources
from tests.support import driving, eventually


async def test_promise_8_nodes_that_lost_their_gpus_with_the_vendors_resource_are_named_everywhere(
    cluster, sim, monkeypatch
):
    monkeypatch.setattr(findings, "LOOK_SECONDS", 0.1)
    await sim.add_nodes(2)
    await sim.install_nvidia()
    await driving.start(cluster)
    await driving.policy(cluster)

    async def degraded():
        conditions = (await cluster.client.get(resources.POLICIES, "default"))["status"]["conditions"]
        return next(each for each in conditions if each["type"] == "Degraded")

    assert (await degraded())["status"] == "False"
    await cluster.kubectl("delete", "clusterpolicy", "--all")

    async def named():
        found = await degraded()
        assert (found["status"], found["reason"]) == ("True", "NoDriver")
        assert found["message"].startswith("on gpu-1, gpu-2, the node has no allocatable GPU")

    await eventually(named)
    status = json.loads((await cluster.cli("status", "-o", "json")).stdout)
    checkup = json.loads((await cluster.cli("doctor", "-o", "json")).stdout)
    assert (status["inService"], [each["stage"] for each in status["nodes"]]) == (0, ["Unavailable"] * 2)
    assert [each["items"] for each in checkup["findings"] if each["kind"] == "NoDriver"] == [["gpu-1", "gpu-2"]]
    assert status["problems"] == sum(each["level"] == "problem" and bool(each["kind"]) for each in checkup["findings"])


async def test_promise_8_status_says_that_no_pod_of_the_webhook_is_ready(cluster):
    await cluster.install(controller=False)

    async def said(expected):
        notices = json.loads((await cluster.cli("status", "-o", "json")).stdout)["notices"]
        return any("no pod of gpuguard's webhook is ready" in each["message"] for each in notices) == expected

    await eventually(lambda: said(False))
    await cluster.kubectl("scale", "deployment", "gpuguard-webhook", "-n", "gpuguard", "--replicas", "0")
    await eventually(lambda: said(True))
