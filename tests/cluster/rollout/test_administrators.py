"""An administrator's commands, on a real API server."""

import sys

from gpuguard.api import names
from gpuguard.kube import resources
from gpuguard.sandbox.cluster import GPUGUARD
from tests.support import driving
from tests.support.driving import BAD, NEW, OLD

_IN_A_TERMINAL = "import os, pty, sys; sys.exit(os.waitstatus_to_exitcode(pty.spawn(sys.argv[1:])))"


async def at_a_terminal(cluster, answer, *arguments):
    result = await cluster.run(sys.executable, "-c", _IN_A_TERMINAL, *GPUGUARD, *arguments, stdin=answer + "\n")
    assert "Expedite it?" in result.stdout
    return result.code


async def test_an_expedite_writes_nothing_unasked_and_then_ends_the_wait_for_a_job(cluster, sim):
    await sim.add_nodes(1)
    await sim.install_nvidia(OLD)
    await sim.run_jobs(["gpu-1"], name="train", owner="Deployment")
    await driving.start(cluster)
    await driving.policy(cluster, strategy="WhenIdle")
    await sim.nvidia.set_driver(version=NEW)
    await driving.rollout(cluster, "Blocked")

    assert "notice cut by" in await driving.cli(cluster, "rollout", "expedite", "--by", "1m", "--dry-run")
    assert (await cluster.cli("rollout", "expedite", "--by", "1m")).code == 1, "there is no terminal"
    assert (await at_a_terminal(cluster, "n", "rollout", "expedite", "--by", "1m")) == 1
    assert "matches rack=b" in (await cluster.cli("rollout", "expedite", "--by", "1m", "-yl", "rack=b")).stderr
    assert not (await driving.rollout(cluster))["spec"].get("expedites")

    await cluster.kubectl("label", "node", "gpu-1", "rack=a")
    assert (await at_a_terminal(cluster, "y", "rollout", "expedite", "--by", "2d", "--selector", "rack=a")) == 0
    assert [len(each["nodes"].split()) for each in (await driving.rollout(cluster))["spec"]["expedites"]] == [1]
    await driving.cli(cluster, "rollout", "expedite", "--cancel")
    assert not (await driving.rollout(cluster))["spec"].get("expedites")
    assert not driving.stopped(sim)

    await driving.cli(cluster, "rollout", "expedite", "--by", "1m", "--yes")
    await driving.rollout(cluster, "Complete")
    history = await driving.cli(cluster, "history", "--rollout", "default-1", "--since", "1h")
    assert history.count("default-1 expedited by admin, to finish by") == 2
    assert "default-1 had its expedite cancelled by admin" in history


async def test_a_skipped_node_stays_cordoned_and_the_next_is_taken_within_a_budget_of_one(cluster, sim):
    await sim.add_nodes(2)
    await sim.install_nvidia(OLD)
    await driving.start(cluster)
    await driving.policy(cluster, failures={"limit": 1, "timeouts": {"load": "3s"}})
    await sim.nvidia.set_driver(version=BAD)
    (failed,) = (slot["node"] for slot in (await driving.rollout(cluster, "Halted"))["status"]["inFlight"])

    assert "goes on" in await driving.cli(cluster, "rollout", "skip", failed)
    await driving.rollout(cluster, check=lambda status: {each["node"] for each in status["inFlight"]} - {failed})
    assert (await cluster.client.find(resources.NODES, failed))["spec"]["unschedulable"]
    assert "Skipped" in await driving.cli(cluster, "status", "--nodes")
    assert f"default-1 had {failed} skipped by admin" in await driving.cli(cluster, "history", failed)

    await cluster.kubectl("uncordon", failed)  # As the driver manager does, if the webhook is down.
    assert names.SKIP_TAINT in (await cluster.client.find(resources.NODES, failed))["spec"]["taints"]
    await cluster.kubectl("label", "node", failed, f"{names.SKIP}-")
    await sim.until(lambda: names.SKIP_TAINT not in sim.node(failed)["spec"].get("taints", ()))
