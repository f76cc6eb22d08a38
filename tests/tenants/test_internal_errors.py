"""Bugs, planted where a tenant's object would reach them, and a cluster that takes gpuguard's own kinds away."""

import asyncio

import pytest

from controller import loop
from controller.cluster import faults
from controller.cluster.context import Context
from controller.upkeep.readiness import Readiness
from kube import errors
from kube.lease import NotLeader
from policy.cluster import pods, stand_ins
from policy.rollout import needs, obstacles, schedule
from policy.rollout.fleet import Fleet
from policy.settings import Settings
from policy.upkeep import flapping
from sandbox.install import CHART
from tests.rollout import builders, driving, model
from tests.rollout.driving import NEW, OLD
from tests.support import eventually


@pytest.fixture
def bugs(monkeypatch):
    """Makes a function fail for the arguments that `when` accepts."""

    def plant(owner, name, when):
        sound = getattr(owner, name)

        def faulty(*arguments):
            if when(*arguments):
                raise ZeroDivisionError
            return sound(*arguments)

        monkeypatch.setattr(owner, name, faulty)

    return plant


async def test_promise_10_a_bug_met_on_one_object_holds_up_that_object_only(cluster, sim, referee, bugs):
    nodes = await sim.add_nodes(4)
    await sim.install_nvidia(OLD)
    [unreadable] = await sim.run_jobs(["gpu-1"], name="unreadable", gpus=0)
    bugs(pods, "_claims", lambda spec, status: spec.get("nodeName") == "gpu-1" and "train" in str(spec["containers"]))
    bugs(obstacles, "_module_obstacle", lambda fleet, rollout, node, reboot: node.name == "gpu-2")
    bugs(Readiness, "_visit", lambda self, name, vendor: name == "gpu-3")
    bugs(flapping, "_daemon_form", lambda daemon, snapshot: daemon.name == "nvidia-operator-validator")
    counted = faults.FAULTS._value.get()
    await driving.start(cluster)
    await driving.policy(cluster, drain={"evictOwnerless": True})

    await sim.nvidia.set_driver(version=NEW)
    record = await driving.rollout(cluster, "Blocked", check=lambda status: status["updated"] == 2)

    assert driving.drivers(sim, nodes) == [OLD, OLD, NEW, NEW]
    blocked = {each["node"]: each["reason"] for each in record["status"]["blocked"]}
    assert f"cannot read pod jobs/{unreadable['metadata']['name']}" in blocked["gpu-1"]
    assert "internal error" in blocked["gpu-2"]
    named = {event["regarding"]["name"] for event in await driving.events(cluster, "InternalError")}
    assert named == {unreadable["metadata"]["name"], "gpu-2", "gpu-3", "nvidia-operator-validator"}
    assert faults.FAULTS._value.get() > counted


async def test_promise_6_a_node_comes_back_when_the_rollouts_crd_is_deleted_under_it(cluster, sim, referee):
    nodes = await sim.add_nodes(2)
    await sim.install_nvidia(OLD)
    await driving.start(cluster)
    await driving.policy(cluster)
    await sim.settled(ready=True)
    before = await driving.marks(cluster)
    try:
        with sim.hold("build") as building:
            await sim.nvidia.set_driver(version=NEW)
            await eventually(lambda: building.arrivals)
            await cluster.kubectl("delete", "crd", "gpurollouts.gpuguard.io")
        for node in nodes:
            await driving.stage(cluster, node, None)
        await sim.settled(ready=True)
        assert await driving.marks(cluster) == before
        assert sorted(driving.drivers(sim, nodes)) == [OLD, NEW]
        assert "kubectl get crd" in (await eventually(lambda: driving.events(cluster, "RolloutRefused")))[0]["note"]
    finally:
        await cluster.kubectl("apply", "--server-side", "-f", CHART / "crds/gpurollouts.yaml")
    await driving.rollout(cluster, "Complete")
    assert driving.drivers(sim, nodes) == [NEW, NEW]


@pytest.mark.parametrize(("owner", "name"), [(needs, "_all"), (obstacles, "_module_obstacle")])
async def test_planning_sets_aside_the_node_at_hand_and_takes_it_back_later(bugs, monkeypatch, owner, name):
    fleet, hosts = model.rolling(3)
    bugs(owner, name, lambda *arguments: any(getattr(each, "name", "") == "n0" and each.pods for each in arguments))
    monkeypatch.setattr(faults, "RETRY_SECONDS", 0)
    woken = []
    handler = faults.Faults(fleet.snapshot, woken.append, None)

    for _ in range(20):
        with handler.contained_to_a_node():
            fleet.reconcile()
        fleet.tick()

    assert [fleet.version_of(host) for host in hosts] == ["580", "595", "595"]
    assert fleet.snapshot.stand_ins.keys() == {"n0"} == woken[0].nodes
    await eventually(lambda: not fleet.snapshot.stand_ins)


def test_promise_4_a_node_that_is_set_aside_still_counts_as_down_and_as_part_of_its_job():
    fleet, hosts = model.rolling(3, paused=True)
    fleet.add_job(model.Job("wide", ranks=2), hosts[:2])
    fleet.set_ready(hosts[0], False)
    fleet.reconcile()
    fleet.add_policy({})
    for _ in ("passed over", "bare"):
        assert fleet.snapshot.set_aside("n0")
        view = Fleet(fleet.snapshot)
        assert list(view.jobs) == ["jobs/wide"]
        assert not schedule.choose(view, fleet.rollout, schedule.Findings(), fleet.now).start
    assert not fleet.snapshot.set_aside("n0")


def test_an_unreadable_node_counts_as_down():
    node = stand_ins.for_unreadable(builders.node("n1") | {"status": {"conditions": 7}})
    assert node["status"]["conditions"] == [{"type": "Ready", "status": "False"}]


@pytest.mark.parametrize(
    "error", [errors.Unreachable(), NotLeader(), ExceptionGroup("", [ValueError(), NotLeader()])], ids=repr
)
def test_trouble_with_the_cluster_or_the_lease_is_no_bug(error):
    handler = Context.create(None, Settings(), "gpuguard").cluster.faults
    for guard in (handler.contained, handler.contained_to_a_node):
        with pytest.raises(type(error)), guard():
            raise error


async def test_a_pass_that_fails_with_no_object_at_hand_is_repeated_with_its_changes(bugs, monkeypatch):
    cluster, seen = Context.create(None, Settings(), "gpuguard").cluster, []
    monkeypatch.setattr(loop, "MAX_BACKOFF_SECONDS", 0)
    monkeypatch.setattr(type(cluster), "is_current", True)
    monkeypatch.setattr(cluster, "synced", lambda: asyncio.sleep(0))

    class Faulty:
        async def reconcile(self, changes):
            seen.append(changes.everything)
            raise ZeroDivisionError if len(seen) == 1 else NotLeader

    with pytest.raises(NotLeader):
        await loop.run(Faulty(), cluster)
    assert seen == [True, True]
