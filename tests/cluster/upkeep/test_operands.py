"""The reconcilers on a real API server, under the chart's RBAC."""

import json
import re

import pytest

from gpuguard.api import names
from gpuguard.basics import objects
from gpuguard.cluster import strategy, templates
from gpuguard.kube.resources import DAEMON_SETS, NODES, PODS
from tests.support import eventually, incidents
from tests.support.observing import (
    delete,
    is_ready,
    metric,
    metric_reaches,
    notes,
    operand_uids,
    running,
    settled,
    told,
)
from tests.support.tiers import sampled

DRIVER, TOOLKIT = "nvidia-driver-daemonset", "nvidia-container-toolkit-daemonset"
PLUGIN, VALIDATOR = "nvidia-device-plugin-daemonset", "nvidia-operator-validator"
NAMESPACE = "gpu-operator"


def lacks_tolerations(daemon_set):
    return bool(templates.missing_tolerations(daemon_set["spec"]["template"]))


def writes(proxy):
    return [request for request in proxy.requests if request.is_write and "/leases" not in request.path]


@pytest.mark.parametrize("upgrader", sampled([True, False]), ids=["upgrader on", "upgrader off"])
async def test_promise_1_nothing_restarts_from_install_to_uninstall(cluster, sim, referee, upgrader):
    await sim.add_nodes(2)
    await sim.add_nodes(1, vendor="amd")
    await sim.install_nvidia(auto_upgrade=upgrader)
    await sim.install_amd(auto_upgrade=upgrader)
    await sim.run_jobs()
    before = operand_uids(sim)

    async def daemon_sets():
        return {objects.name(item): item for item in await cluster.client.list(DAEMON_SETS)}

    async def is_adopted():
        found = await daemon_sets()
        assert all(map(strategy.is_on_delete, found.values()))
        untouched = {"default-device-plugin", "default-metrics-exporter", *[DRIVER] * upgrader}
        assert {name for name, item in found.items() if lacks_tolerations(item)} == untouched

    async def nothing_restarted():
        await is_ready(sim)
        assert operand_uids(sim) == before

    with referee.harmless():
        gpuguard = await cluster.install()
        await eventually(is_adopted)
        await nothing_restarted()
        await metric_reaches(gpuguard, "gpuguard_adoption_restarts_avoided_total", 6 if upgrader else 8)

        await sim.nvidia.bump_chart("v26.7.1")
        await nothing_restarted()

        async with sim.nfd_restart():
            await sim.settled()
        await nothing_restarted()

        await gpuguard.upgrade({"logLevel": "debug"})
        await nothing_restarted()

        await gpuguard.uninstall()
        await nothing_restarted()
    assert [name for name, item in (await daemon_sets()).items() if strategy.is_on_delete(item)] == [DRIVER]
    assert not await notes(cluster, "DriverRestarted")


async def test_refresh_goes_node_by_node_stops_on_failure_and_ends_ready(cluster, sim, referee, proxy):
    dead, first, second, skipped = await sim.add_nodes(4)
    await sim.install_nvidia()
    await sim.run_jobs([first, second])
    await cluster.kubectl("label", "node", skipped, f"{names.SKIP}=true")
    await sim.host(dead).power_off()
    gpuguard = await cluster.install({"refresh": {"timeout": "3s"}, "audit": {"enabled": False}}, api_server=proxy.url)

    with referee.harmless():
        await sim.nvidia.patch({"toolkit": {"version": "missing"}, "devicePlugin": {"version": "v2"}})
        assert f"not ready on {first}" in await told(cluster, "RefreshStopped", about=TOOLKIT)
        await metric_reaches(gpuguard, "gpuguard_refresh_stopped", 1)
        assert (running(sim, TOOLKIT, "missing"), running(sim, PLUGIN, "v2")) == ({first}, set())
        assert "it is not ready" in await told(cluster, "RefreshWaiting", about=dead)

        await gpuguard.upgrade({"refresh": {"timeout": "10m"}})
        proxy.inject("lost", verb="DELETE", path="/pods/")
        with sim.hold("pull", subject="k8s-device-plugin:v2") as pulling:
            with sim.hold("pull", subject="container-toolkit:v2") as toolkit:
                await sim.nvidia.patch({"toolkit": {"version": "v2"}, "validator": {"version": "v2"}})
                await toolkit.reached()
                # The validator's image is in the plugin's template too, which settles a moment after the toolkit's.
                await metric_reaches(gpuguard, "gpuguard_unsettled_objects", 0)
            assert await pulling.reached() == first
            gpuguard.controller.kill()
            await gpuguard.controller.start()
            await sim.nvidia.set_driver(version="595.91.07")
            pending = await told(cluster, "RolloutPending", about=DRIVER)  # So the new leader has settled.
            assert running(sim, TOOLKIT, "v2") == {first}
        await sim.until(lambda: running(sim, VALIDATOR, "v2") == {first, second})
        await metric_reaches(gpuguard, "gpuguard_pending_nodes", 3)
        assert "580.95.05" in pending

        await sim.nvidia.set_driver(version="580.95.05")
        await cluster.kubectl("label", "node", skipped, f"{names.SKIP}-")
        await cluster.client.delete(NODES, dead)
        for pod in sim.pods(dead):
            await cluster.client.delete(PODS, objects.name(pod), objects.namespace(pod), grace_seconds=0)
        await is_ready(sim)
    await metric_reaches(gpuguard, "gpuguard_pending_nodes", 0)
    await told(cluster, "OperandReplaced", VALIDATOR, about=skipped)
    replaced = await notes(cluster, "OperandReplaced", second)
    assert all(name in note for name, note in zip((TOOLKIT, PLUGIN, VALIDATOR), replaced, strict=True))

    async def passes():
        return await metric(gpuguard, "gpuguard_reconciles_total", reconciler="Refresh")

    written, seen = len(writes(proxy)), await passes()
    await cluster.kubectl("annotate", "clusterpolicy", "cluster-policy", "example.com/note=wake")

    async def has_looked_again():
        return await passes() > seen

    await eventually(has_looked_again)
    assert not [request for request in writes(proxy)[written:] if "/events" not in request.path]

    [policy] = re.findall(r"echo '(.*)' \| kubectl create -f -", pending)
    await cluster.kubectl("create", "--dry-run=server", "-f", "-", stdin=policy)


async def test_promise_7_only_a_driver_that_no_node_can_need_is_deleted(cluster, sim, referee, proxy):
    [dead] = await sim.add_nodes(1, kernel="6.8.0-1-generic", prefix="dead")
    await sim.add_nodes(1, kernel="6.8.0-2-generic")
    await sim.install_nvidia(precompiled=True)
    [model] = [item for item in await cluster.client.list(DAEMON_SETS) if "0-1-generic" in objects.name(item)]

    async def add_driver(kernel):
        spec = json.loads(json.dumps(model["spec"]).replace("6.8.0-1-generic", kernel))
        metadata = {field: model["metadata"][field] for field in ("namespace", "labels", "ownerReferences")}
        await cluster.client.create(DAEMON_SETS, {"metadata": metadata | {"name": f"driver-{kernel}"}, "spec": spec})

    async def exists(kernel):
        return await cluster.client.find(DAEMON_SETS, f"driver-{kernel}", NAMESPACE) is not None

    with sim.hold("nvidia-operator"):  # Its own cleanup would come first.
        await sim.host(dead).power_off()
        await add_driver("5.1")
        gpuguard = await cluster.install({"mode": "audit", "cleanup": {"grace": "500ms"}}, api_server=proxy.url)
        await told(cluster, "StaleDaemonSet", "would be deleted")
        assert not [write for write in writes(proxy) if "/daemonsets" in write.path or "/pods" in write.path]

        await gpuguard.upgrade({"mode": "enforce"})
        await told(cluster, "StaleDaemonSetDeleted", "kernel 5.1")
        assert not await exists("5.1")
        await add_driver("5.1")
        await told(cluster, "CleanupBackedOff", "2s")
        await cluster.kubectl("annotate", "daemonset", "driver-5.1", "-n", NAMESPACE, f"{names.IGNORE}=true")

        failing = proxy.inject(500, verb="GET", path="/api/v1/nodes", times=1000)
        await add_driver("5.2")
        await eventually(lambda: proxy.injected)
        proxy.stall_watches()  # Only a fresh list can tell of the next node.
        await sim.add_nodes(1, vendor=None, kernel="5.2")
        failing.left, lists = 0, proxy.count("GET", "/api/v1/nodes")
        await eventually(lambda: proxy.count("GET", "/api/v1/nodes") >= lists + 2)
        assert await exists("5.2")
        assert await exists("5.1")
        await metric_reaches(gpuguard, "gpuguard_stale_daemonsets_deleted_total", 1)


async def test_stale_ready_files_are_cleared_and_each_restart_gets_its_cause(cluster, sim):
    await incidents.before_stale_ready_files(sim)
    host = sim.host(node := "gpu-1")
    host.write(*(others := {"workload-type", ".cc-manager-ctr-ready"}))
    gpuguard = await cluster.install({"labelHold": {"enabled": False}})
    await told(cluster, "Adopted", about=DRIVER)
    await is_ready(sim)
    assert not sim.facts("file-cleared")

    async def is_cleared():
        await sim.until(lambda: ".driver-ctr-ready" not in host.files)
        assert others <= host.files.keys()

    async def has_recovered():
        await sim.until(lambda: not sim.pods(prefix="gpuguard-clear"))
        await is_ready(sim)
        assert objects.labels(sim.node(node))[incidents.MIG_STATE] == "success"
        assert {".driver-ctr-ready", "toolkit-ready"} <= host.files.keys()

    assert not await incidents.stale_ready_files(sim, is_cleared, recovery=60)
    await has_recovered()
    await told(cluster, "DriverRestarted", "exited or was killed", about=node)

    with sim.hold("task") as clearing:  # This time the task comes too late, and the controller dies.

        async def crash():
            await clearing.reached()
            gpuguard.controller.kill()

        assert await incidents.stale_ready_files(sim, crash) == [node]
    await gpuguard.controller.start()
    await has_recovered()
    await told(cluster, "OperandRestarted", "nvidia-mig-manager")

    await sim.nvidia.set_driver(version="595.91.07")
    await sim.settled()
    await delete(cluster, sim.pods(prefix=DRIVER)[0])
    assert "written by" in await told(cluster, "DriverRestarted", "595.91.07")
    await is_ready(sim)

    async with sim.nfd_restart():
        await sim.until(lambda: not sim.pods(prefix=DRIVER))
    await told(cluster, "DriverRestarted", "lost the label feature.node.kubernetes.io/pci-10de.present")
    await is_ready(sim)

    await host.reboot()
    await told(cluster, "DriverRestarted", "the node rebooted")
    await metric_reaches(gpuguard, "gpuguard_driver_restarts_total", 3)
    assert await metric(gpuguard, "gpuguard_driver_load_seconds_count") >= 2


async def test_reboot_race_does_not_happen_under_the_vendors_own_upgrader(cluster, sim):
    await incidents.before_reboot_race(sim)
    nodes, gpuguard = list(sim.world.hosts), await cluster.install()
    operands = ("default-dra-driver", "default-metrics-exporter")
    await sim.until(lambda: all(strategy.is_on_delete(sim.daemon_set(name)) for name in operands))

    assert not await incidents.reboot_race(sim)
    assert not sim.facts("reboot"), "the write should have been denied"

    # With the denial overruled, OnDelete and the refresh's patience are all that is left.
    allow = {names.ALLOW: "amd-driver-and-operands-changed"}
    images = {"draDriver": {"image": "rocm/dra:v2"}, "metricsExporter": {"image": "rocm/exporter:v2"}}
    with sim.hold("pull", subject=":v2"):  # A reboot would find any pull still under way.
        with sim.hold("amd-upgrade") as starting:
            await sim.amd.patch({"driver": {"version": "30.30"}, **images}, allow)
            [last] = set(nodes) - {await starting.reached()}
            await told(cluster, "RefreshWaiting", "drained for driver 30.30", about=last)
            await settled(gpuguard)
        await sim.until(lambda: all(sim.host(node).reboots for node in nodes))
    await sim.settled(ready=True)
    assert not sim.facts("image-corrupted")
    assert all(running(sim, name, ":v2") == set(nodes) for name in operands)
    await told(cluster, "DriverRestarted", "30.20.1 -> 30.30", about=last)

    await cluster.kubectl("taint", "node", last, "amd-gpu-driver-upgrade=true:NoSchedule")
    await told(cluster, "OperandDrained", operands[0], about=last)
    await sim.until(lambda: not sim.pods(last, prefix=operands[0]))


async def test_no_fight_with_an_operator_that_undoes_edits_while_the_webhook_is_down(cluster, sim):
    await sim.add_nodes(1, vendor="amd")
    await sim.add_nodes(1)
    await sim.install_amd()
    await sim.install_nvidia()
    before = operand_uids(sim)
    await cluster.install(webhook=False)
    await told(cluster, "Adopted", "OnDelete", about=PLUGIN)
    await told(cluster, "Adopted", "tolerations", about=VALIDATOR)
    await is_ready(sim)
    assert sim.daemon_set("default-device-plugin")["metadata"]["generation"] == 1
    assert operand_uids(sim) == before


async def test_a_flapping_template_is_named_and_nothing_rolls_even_under_a_new_leader(cluster, sim):
    await sim.add_nodes(1)
    await sim.install_nvidia()
    gpuguard = await cluster.install({"flapping": {"settle": "1m"}})
    await sim.until(lambda: strategy.is_on_delete(sim.daemon_set(PLUGIN)))
    before = operand_uids(sim)

    for version in ("v2", "v3") * 3:
        await sim.nvidia.patch({"devicePlugin": {"version": version}})
        await sim.settled()
    note = await told(cluster, "Flapping", about=PLUGIN)
    assert all(
        words in note
        for words in ("k8s-device-plugin:v2", "k8s-device-plugin:v3", f"gpuguard why gpu-operator/{PLUGIN}")
    )

    await gpuguard.upgrade({"flapping": {"settle": "100ms"}})
    await settled(gpuguard, but=1)
    await metric_reaches(gpuguard, "gpuguard_flapping_objects", 1)
    assert operand_uids(sim) == before
