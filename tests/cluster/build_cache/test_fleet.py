"""The reconciler against a real API server, and the incident with all of gpuguard."""

import re
import time

from gpuguard.api import names
from gpuguard.api.settings import Settings
from gpuguard.cluster.snapshot import Changes
from gpuguard.controller.cluster.context import Context
from gpuguard.controller.upkeep import build_cache
from gpuguard.kube import resources
from gpuguard.operands import build_cache_tasks as visits
from tests.support import eventually, incidents


class Controller:
    """One pass at a time, each by a new process that knows only what the cluster holds."""

    def __init__(self, client):
        self.client = client
        self.ahead = 0

    async def step(self, **values):
        """Returns how many writes the pass made."""
        writes = []
        settings = Settings.model_validate({"buildCache": {"enabled": True}} | values)
        client = self.client.checking_before_writes(lambda: writes.append(None))
        context = Context.create(client, settings, "gpuguard", lambda: time.time() + self.ahead)
        await context.cluster.load()
        await build_cache.BuildCache(context).reconcile(Changes(everything=True))
        await context.events.flush()
        return len(writes)

    async def until(self, condition, **values):
        async def stepped():
            await self.step(**values)
            return condition() and not await tasks(self.client)

        await eventually(stepped)


async def tasks(client):
    return await client.list(resources.PODS, labels=f"{names.TASK}=build-cache")


async def notes(client, reason):
    return [event["note"] for event in await client.list(resources.EVENTS, fields=f"reason={reason}")]


def record(sim, node):
    return visits.record_of(sim.node(node))


async def test_the_kit_spreads_a_few_nodes_at_a_time_survives_failure_and_leaves_again(cluster, sim, monkeypatch):
    monkeypatch.setattr(build_cache, "NODES_AT_ONCE", 2)
    await cluster.namespace("gpuguard")
    busy, *idle = await sim.add_nodes(4)
    await sim.install_nvidia()
    await cluster.client.patch(resources.NODES, busy, {"metadata": {"labels": {names.STAGE: "Reboot"}}})
    controller, off = Controller(cluster.client), {"buildCache": {"enabled": False}}

    for values in ({"mode": "audit"}, {"hostTasks": {"enabled": False}}, off):
        assert await controller.step(**values) == 0

    # An image that cannot be pulled holds its slots until the timeout, and is then left alone for a while.
    broken = {"install": {"image": "missing"}}
    await controller.step(**broken)
    assert await controller.step(**broken) == 0
    assert sorted(pod["spec"]["nodeName"] for pod in await tasks(cluster.client)) == idle[:2]
    controller.ahead = build_cache.TIMEOUT_SECONDS + 5
    await controller.until(lambda: all(record(sim, node) for node in idle), **broken)
    failures = await notes(cluster.client, "BuildCacheFailed")
    assert len(failures) == 3
    assert all("did not finish in 10 minutes" in note and "kubectl get events" in note for note in failures)
    assert await controller.step(**broken) == 0

    controller.ahead = 0
    await controller.until(lambda: all(record(sim, node).error is None for node in idle))
    assert [sim.host(node).cache_kit for node in (busy, *idle)] == [False, True, True, True]
    assert len(await notes(cluster.client, "BuildCacheInstalled")) == 3
    assert await controller.step() == 0

    await controller.until(lambda: not any(record(sim, node) for node in idle), **off)
    assert not any(sim.host(node).cache_kit for node in idle)
    assert await controller.step(**off) == 0


async def test_a_refused_or_failed_task_is_reported_once_and_tried_again_later(cluster, sim):
    async def enforce(level):
        patch = {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": level}}}
        await cluster.client.patch(resources.NAMESPACES, "gpuguard", patch)

    async def failures():
        return await notes(cluster.client, "BuildCacheFailed")

    await cluster.namespace("gpuguard")
    await enforce("baseline")
    await sim.add_nodes(1)
    await sim.install_nvidia()
    controller = Controller(cluster.client)

    await controller.step()
    [refusal] = await failures()
    assert "violates PodSecurity" in refusal
    await enforce("privileged")
    assert await controller.step() == 0

    with sim.hold("task") as gate:

        async def started():
            controller.ahead += visits.RETRY_SECONDS + 1
            await controller.step()
            return await tasks(cluster.client)

        [task] = await eventually(started)
        await gate.reached()
        await sim.settled()
        ending = {"terminated": {"exitCode": 1, "message": "a warning\nerror: the directory holds 'log\x1b'\n"}}
        container = {"name": "task", "image": "gpuguard", "imageID": "", "ready": False, "restartCount": 0}
        status = {"phase": "Failed", "containerStatuses": [container | {"state": ending}]}
        name = task["metadata"]["name"]
        await cluster.client.patch(resources.PODS, name, {"status": status}, "gpuguard", subresource="status")
        await controller.step()
    assert any(r"failed: the directory holds 'log\x1b'. The driver is unaffected" in note for note in await failures())


async def test_rebuild_on_reboot_does_not_happen_with_the_compiler_cache(cluster, sim):
    gpuguard = await cluster.install(values={"buildCache": {"enabled": True}})
    await incidents.before_rebuild_on_reboot(sim)
    host = sim.host("gpu-1")
    await sim.until(lambda: host.cache_kit)

    assert await incidents.rebuild_on_reboot(sim) == []
    assert host.cached_builds >= 1

    async def reported():
        metrics = await gpuguard.controller.metrics()
        counts = dict(re.findall(r'gpuguard_build_cache_compilations_total{result="(\w+)"} (\S+)', metrics))
        # Only the build that filled the cache compiled anything.
        assert float(counts["hit"]) == float(counts["miss"]) * host.cached_builds > 0
        assert any(re.search(r"took [1-9]\d* of", note) for note in await notes(cluster.client, "BuildCacheUsed"))
        assert not await tasks(cluster.client)

    await eventually(reported)
