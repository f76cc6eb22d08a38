"""The vendor's resource on a real API server: no write or deletion of it takes a driver from under a job unasked."""

import pytest

from gpuguard.api import names
from gpuguard.basics import objects
from gpuguard.kube import errors, resources
from gpuguard.sandbox import tools
from gpuguard.sandbox.sim import crds
from tests.support import driving, eventually
from tests.support.driving import AMD_NEW, AMD_OLD, NEW, OLD

GARBAGE_COLLECTOR = "system:serviceaccount:kube-system:generic-garbage-collector"
RUNTIME_CLASSES = objects.Kind("node.k8s.io/v1", "RuntimeClass", "runtimeclasses", False)
VENDORS = [("nvidia", crds.CLUSTER_POLICIES, OLD, NEW), ("amd", crds.DEVICE_CONFIGS, AMD_OLD, AMD_NEW)]


async def denial(write):
    with pytest.raises(errors.ApiError) as refused:
        await write
    return str(refused.value)


@pytest.mark.parametrize(("vendor", "kind", "old", "new"), VENDORS, ids=["nvidia", "amd"])
async def test_promise_3_a_vendors_resource_is_neither_upgraded_past_a_policy_nor_deleted_under_a_job(
    cluster, sim, vendor, kind, old, new
):
    await sim.add_nodes(1, vendor=vendor)
    await getattr(sim, f"install_{vendor}")(old, auto_upgrade=True)
    (job,) = await sim.run_jobs(owner=None, spec={"restartPolicy": "Never"})
    await cluster.install(controller=False)
    await cluster.client.create(resources.POLICIES, {"metadata": {"name": "default"}, "spec": {}})
    (owner,) = await cluster.client.list(kind)
    name, namespace, target = objects.name(owner), objects.namespace(owner) or None, objects.kubectl_name(owner).split()

    async def is_warned():
        return "own upgrader is on" in (await driving.events(cluster, "PolicyViolation") or [{"note": ""}])[0]["note"]

    await eventually(is_warned)
    assert "driver-change-bypasses-policy" in await denial(getattr(sim, vendor).set_driver(version=new))
    refusal = await denial(cluster.client.delete(kind, name, namespace))
    assert f"under GPU workloads such as {objects.key(job)}" in refusal

    await cluster.kubectl("delete", *target, "--dry-run=server", f"--as={GARBAGE_COLLECTOR}")
    await cluster.kubectl("annotate", *target, f"{names.ALLOW}=driver-owner-deleted")
    await cluster.kubectl("delete", *target, "--dry-run=server")
    await cluster.kubectl("annotate", *target, f"{names.ALLOW}-")
    sim.finish(job)
    await sim.until(lambda: not any(map(objects.is_ready, sim.pods(job["spec"]["nodeName"], "train"))))
    await cluster.kubectl("delete", *target, "--dry-run=server")


async def test_turning_nri_mode_on_names_a_pod_that_could_not_be_made_again(cluster, sim):
    await sim.add_nodes(1)
    await sim.install_nvidia(OLD)
    await cluster.client.create(RUNTIME_CLASSES, {"metadata": {"name": "nvidia"}, "handler": "nvidia"})
    cluster.exits.push_async_callback(cluster.client.delete, RUNTIME_CLASSES, "nvidia")
    (pod,) = await sim.run_jobs(spec={"runtimeClassName": "nvidia"})
    await cluster.install(controller=False)

    patch = '{"spec": {"cdi": {"enabled": true, "nriPluginEnabled": true}}}'
    result = await cluster.run(
        tools.find("kubectl"), "patch", "clusterpolicy/cluster-policy", "--type=merge", "-p", patch
    )
    assert f"pods such as {objects.key(pod)} cannot be made again" in result.stderr


async def test_promise_9_a_drivers_daemon_set_is_not_deleted_under_a_job_or_with_a_revision_that_is_pinned(
    cluster, sim
):
    await sim.add_nodes(1)
    await sim.install_nvidia(OLD)
    (job,) = await sim.run_jobs(owner=None, spec={"restartPolicy": "Never"})
    gpuguard = await cluster.install()
    await cluster.client.create(resources.POLICIES, {"metadata": {"name": "default"}, "spec": {"approval": "Manual"}})
    name, namespace = "nvidia-driver-daemonset", "gpu-operator"
    target = ("daemonset", name, "-n", namespace)

    async def refusal(client=cluster.client):
        try:
            await client.delete(resources.DAEMON_SETS, name, namespace, dry_run=True)
        except errors.Forbidden as error:
            return str(error)
        return ""

    async def is_refused_for(cause):
        return cause in await refusal()

    async def is_pinned_and_passes():
        policy = await cluster.client.get(resources.POLICIES, "default")
        return objects.dig(policy, "status", "pins") and not await refusal()

    await eventually(lambda: is_refused_for(f"under GPU workloads such as {objects.key(job)}"))
    sim.finish(job)
    await eventually(is_pinned_and_passes)

    await sim.nvidia.set_driver(version=NEW)
    await eventually(lambda: is_refused_for("policy default keeps nodes on an earlier revision"))
    assert not await refusal(await gpuguard.client("controller"))

    async def both_revisions():
        listed = await cluster.client.list(resources.CONTROLLER_REVISIONS, namespace, labels=f"app={name}")
        return len(listed) == 2 and [objects.name(each) for each in sorted(listed, key=lambda each: each["revision"])]

    pinned, newest = await eventually(both_revisions)
    deleting = ("delete", "controllerrevision", "-n", namespace, "--dry-run=server")
    said = await denial(cluster.client.delete(resources.CONTROLLER_REVISIONS, pinned, namespace))
    assert "pinned-revision-deleted" in said
    await cluster.kubectl(*deleting, newest)
    await cluster.kubectl(*deleting, pinned, f"--as={GARBAGE_COLLECTOR}")
    await cluster.kubectl(
        "annotate", "controllerrevision", pinned, "-n", namespace, f"{names.ALLOW}=pinned-revision-deleted"
    )
    await cluster.kubectl(*deleting, pinned)

    for account in (f"system:serviceaccount:{namespace}:gpu-operator", GARBAGE_COLLECTOR):
        await cluster.kubectl("delete", *target, "--dry-run=server", f"--as={account}", "--as-group=system:masters")
    await cluster.kubectl("delete", *target, "--dry-run=server", "--cascade=orphan")
    await cluster.kubectl("annotate", *target, f"{names.ALLOW}=driver-daemonset-deleted")
    assert not await refusal()
