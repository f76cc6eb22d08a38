"""Promises 2 and 9 with the webhook down: the API server refuses a held driver's new pod, and nothing else."""

import asyncio
import itertools
import json

import pytest

from gpuguard.admission import backstop
from gpuguard.basics import objects
from gpuguard.kube import errors, resources
from tests.support import driving, eventually
from tests.support.driving import BAD, NEW, OLD
from tests.support.tiers import sampled

DRIVER, NAMESPACE = "nvidia-driver-daemonset", "gpu-operator"


def driver_pod(node, revision="held", image="driver:2", uid="guarded", annotations=None):
    """As the DaemonSet controller makes it."""
    this_node = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    metadata = {
        "generateName": f"{DRIVER}-",
        "namespace": "default",
        "labels": {"controller-revision-hash": revision, "pod-template-generation": "2"},
        "annotations": annotations,
        "ownerReferences": [
            {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "d", "uid": uid, "controller": True}
        ],
    }
    spec = {
        "nodeSelector": {"nvidia.com/gpu.deploy.driver": "true"},
        "affinity": {
            "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [this_node]}}
        },
        "containers": [{"name": "driver", "image": image}],
    }
    return {"metadata": metadata, "spec": spec}


async def refusal(client, pod):
    try:
        await client.create(resources.PODS, pod, dry_run=True)
    except errors.Forbidden as error:
        return str(error)
    return None


async def account_with(cluster, name, *role):
    client = await cluster.client_for(name, "default")
    await cluster.kubectl("create", *role, f"--serviceaccount=default:{name}")
    return client


async def until_refused(cluster, sim, node):
    """The API server takes up to half a minute to notice a new CRD, and Kubernetes a moment to call it."""
    daemon_set = sim.daemon_set(DRIVER)
    image = daemon_set["spec"]["template"]["spec"]["containers"][0]["image"]
    await eventually(lambda: refusal(cluster.client, driver_pod(node, "newest", image, objects.uid(daemon_set))))


async def lose_driver(cluster, sim, node):
    [pod] = sim.pods(node, DRIVER)
    await cluster.client.delete(resources.PODS, objects.name(pod), NAMESPACE)
    await sim.until(lambda: objects.uid(pod) not in map(objects.uid, sim.pods(node, DRIVER)))


async def failed_creations(cluster):
    events = await driving.events(cluster, "FailedCreate")
    return [event["note"] for event in events if "gpuguard holds this driver back" in event["note"]]


async def back_off_for_long(cluster):
    """Each write makes Kubernetes try again, and each failure doubles its wait, as a long outage would."""

    def failures():
        return cluster.plane.controller_manager.log.read_text().count("gpuguard holds this driver back")

    # Far more than it takes to reach the longest wait, so that the retries that were due sooner have passed.
    enough, attempts = failures() + 100, itertools.count()
    async with asyncio.timeout(60):
        while failures() < enough:
            patch = {"metadata": {"annotations": {"attempt": str(next(attempts))}}}
            await cluster.client.patch(resources.DAEMON_SETS, DRIVER, patch, NAMESPACE)


def wakings(cluster):
    """One of Kubernetes' earlier retries may still be due, so a new pod alone does not show that gpuguard asked."""
    return cluster.plane.audit_log.read_text().count('"gpuguard.io/wake":null')


async def pin_finding(cluster):
    findings = json.loads((await cluster.cli("doctor", "-o", "json")).stdout)["findings"]
    return next(each for each in findings if each["check"] == "pin")


async def test_promise_2_only_a_new_pod_of_a_held_driver_is_refused(cluster):
    await cluster.install(webhook=False, controller=False)
    guarded = backstop.Guarded(
        daemon_set="default/d",
        uid="guarded",
        allowed_revisions=("proven",),
        refused_revisions=("held",),
        allowed_images=("driver:1",),
        exempt_nodes=("taken",),
        unsupported_nodes=("volta",),
        unsupported_revisions=("proven",),
    )
    spec = backstop.Backstop(daemon_sets=(guarded,), unselected_nodes=("unselected",)).as_json()
    kubernetes = await cluster.client_for("daemon-set-controller", "kube-system")
    assert await refusal(kubernetes, driver_pod("joining")) is None
    await cluster.client.create(backstop.KIND, {"metadata": {"name": "gpuguard"}, "spec": spec})

    message = await eventually(lambda: refusal(kubernetes, driver_pod("joining")))
    assert "gpuguard holds this driver back from node joining" in message
    for pod in (
        driver_pod("joining", "held", "driver:1"),
        driver_pod("joining", "made-meanwhile", "driver:10"),
        driver_pod("volta", "proven"),
    ):
        assert await refusal(kubernetes, pod), pod
    for pod in (
        driver_pod("taken"),
        driver_pod("unselected"),
        driver_pod("joining", "proven"),
        driver_pod("joining", "rolled-back-meanwhile", "mirror.example/nvidia/driver:1@sha256:" + "0" * 64),
        driver_pod("volta", "rolled-back-meanwhile", "driver:1"),
        driver_pod("joining", uid="another-operand"),
        driver_pod("joining", annotations={"gpuguard.io/pinned": "held"}),
    ):
        assert await refusal(kubernetes, pod) is None, pod

    role = ("clusterrolebinding", "renamed", "--clusterrole=system:controller:daemon-set-controller")
    renamed = await account_with(cluster, "renamed", *role)
    team = await account_with(cluster, "team", "rolebinding", "team", "--clusterrole=edit", "-n", "default")

    async def is_told_apart():
        assert "gpuguard holds" in (await refusal(renamed, driver_pod("joining")) or "")
        assert await refusal(team, driver_pod("joining")) is None

    await eventually(is_told_apart)

    await cluster.kubectl(*message.rpartition("run: kubectl ")[2].split())

    async def passes():
        assert await refusal(kubernetes, driver_pod("joining")) is None

    await eventually(passes)


async def test_promise_9_a_halted_driver_reaches_no_node_while_the_webhook_is_down(cluster, sim):
    nodes = await sim.add_nodes(2)
    await sim.install_nvidia(OLD)
    gpuguard = await cluster.install(controller=False)
    clock = await driving.run(cluster, gpuguard)
    await driving.policy(cluster, canary={}, failures={"timeouts": {"load": "2s"}})
    await eventually(lambda: cluster.client.get(backstop.KIND, "gpuguard"))
    await sim.nvidia.set_driver(version=BAD)
    await driving.rollout(cluster, "Halted")
    assert (await pin_finding(cluster))["level"] == "ok"
    await gpuguard.webhook.stop()
    await until_refused(cluster, sim, "gpu-2")

    await lose_driver(cluster, sim, "gpu-2")
    nodes += await sim.add_nodes(1)
    await sim.until(lambda: sim.pods("gpu-3", "nvidia-container-toolkit"))
    await eventually(lambda: failed_creations(cluster))
    found = await pin_finding(cluster)
    assert (found["level"], found["items"]) == ("problem", ["gpu-2", "gpu-3"])
    assert not sim.pods("gpu-2", DRIVER) + sim.pods("gpu-3", DRIVER)
    clock.skip(11)
    assert "no driver pod" in (await eventually(lambda: driving.events(cluster, "DriverRefused")))[0]["note"]

    await gpuguard.webhook.start()
    await gpuguard.admission_works()
    await sim.until(lambda: driving.drivers(sim, nodes[1:]) == [OLD] * 2, timeout=30)
    assert "gpuguard.io/wake" not in objects.annotations(sim.daemon_set(DRIVER))


async def test_a_refused_node_gets_its_driver_soon_however_long_kubernetes_would_wait(cluster, sim):
    """No pod crashes here. One that does keeps Kubernetes trying by itself."""
    await sim.add_nodes(1)
    await sim.install_nvidia(OLD)
    gpuguard = await cluster.install(controller=False)
    clock = await driving.run(cluster, gpuguard)
    await driving.policy(cluster, approval="Manual")
    await eventually(lambda: cluster.client.get(backstop.KIND, "gpuguard"))
    await sim.nvidia.set_driver(version=NEW)
    await driving.rollout(cluster, "AwaitingApproval")
    await gpuguard.webhook.stop()
    await until_refused(cluster, sim, "gpu-1")
    await lose_driver(cluster, sim, "gpu-1")
    await back_off_for_long(cluster)

    before = wakings(cluster)
    clock.skip(11)
    await eventually(lambda: wakings(cluster) > before, timeout=30)
    await gpuguard.webhook.start()
    await gpuguard.admission_works()
    clock.skip(11)

    [pod] = await sim.until(lambda: sim.pods("gpu-1", DRIVER), timeout=30)
    assert OLD in pod["spec"]["containers"][0]["image"]


async def test_promise_2_a_settled_fleet_a_rollback_and_an_uninstall_get_their_drivers_with_gpuguard_down(cluster, sim):
    nodes = await sim.add_nodes(1)
    await sim.install_nvidia(OLD)
    gpuguard = await cluster.install()
    await driving.policy(cluster, approval="Manual")
    await eventually(lambda: cluster.client.get(backstop.KIND, "gpuguard"))
    gpuguard.controller.kill()
    await gpuguard.webhook.stop()

    async def asks_for(version):
        await sim.nvidia.set_driver(version=version)
        await sim.until(lambda: version in str(sim.daemon_set(DRIVER)["spec"]))

    await eventually(lambda: refusal(cluster.client, driver_pod("gpu-1", uid=objects.uid(sim.daemon_set(DRIVER)))))
    nodes += await sim.add_nodes(1)
    await sim.until(lambda: driving.drivers(sim, nodes) == [OLD] * 2)

    await asks_for(NEW)
    await lose_driver(cluster, sim, "gpu-1")
    await eventually(lambda: failed_creations(cluster))
    await asks_for(OLD)
    await sim.until(lambda: sim.pods("gpu-1", DRIVER) and driving.drivers(sim, nodes) == [OLD] * 2)

    await asks_for(NEW)
    await lose_driver(cluster, sim, "gpu-1")
    await back_off_for_long(cluster)
    assert not sim.pods("gpu-1", DRIVER)
    await gpuguard.uninstall()
    await sim.until(lambda: driving.drivers(sim, nodes) == [NEW, OLD], timeout=30)
    for kind in (backstop.ADMISSION_POLICY, backstop.BINDING, backstop.KIND):
        assert not await cluster.client.list(kind)


@pytest.mark.parametrize("damage", sampled(["hook-misses-the-pods", "binding-deleted"], quick=2))
async def test_doctor_finds_a_pin_that_is_not_applied(cluster, sim, damage):
    await sim.add_nodes(1)
    await sim.install_nvidia(OLD)
    await driving.start(cluster)
    await driving.policy(cluster)
    await eventually(lambda: cluster.client.get(backstop.KIND, "gpuguard"))

    if damage == "binding-deleted":
        await cluster.client.delete(backstop.BINDING, "gpuguard-backstop")
    else:
        hook = {"name": "pods.gpuguard.io", "matchConditions": [{"name": "made-by-kubernetes", "expression": "false"}]}
        await cluster.client.patch(resources.MUTATING_WEBHOOKS, "gpuguard", {"webhooks": [hook]}, strategic=True)

    async def is_found():
        found = await pin_finding(cluster)
        assert found["level"] == "problem"
        assert ("Binding gpuguard-backstop is missing" if damage == "binding-deleted" else "not pinned") in found[
            "message"
        ]

    await eventually(is_found)
