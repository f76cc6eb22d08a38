"""Restartable jobs under Kubernetes' own Job controller."""

import contextlib
import shlex

import pytest

from gpuguard.admission import backstop
from gpuguard.api import names
from gpuguard.basics import messages, objects
from gpuguard.cli import history
from gpuguard.cluster import pauses
from gpuguard.controller.cluster.context import Context
from gpuguard.controller.upkeep import uninstall
from gpuguard.kube import errors, resources
from tests.cluster.rollout.test_crashes import dying_after_every_write
from tests.support import driving, eventually
from tests.support.driving import AMD_NEW, AMD_OLD, NEW, OLD

MARK = {"metadata": {"annotations": {names.RESTARTABLE: "true"}}}


async def train(sim, ranks):
    """A Job that any eviction would end for good."""
    fragile = {"backoffLimit": 0, "completionMode": "Indexed", "completions": ranks, "podReplacementPolicy": "Failed"}
    return await sim.run_jobs(count=ranks, gpus=8, owner_spec=fragile, empty_dir="")


async def job(cluster):
    return await cluster.client.get(resources.JOBS, "train", "jobs")


async def is_paused(cluster):
    return (await job(cluster))["spec"]["suspend"]


async def is_back(cluster, ranks):
    found = await job(cluster)
    assert (found["spec"]["suspend"], found["status"].get("ready")) == (False, ranks)
    assert names.MOVED not in objects.annotations(found)
    assert not {"failed", "succeeded"} & found["status"].keys()
    return True


async def test_a_job_is_moved_once_it_is_marked_and_its_budget_allows_all_of_it(cluster, sim, referee):
    nodes = await sim.add_nodes(2)
    await sim.install_nvidia(OLD)
    await train(sim, 2)
    one_at_a_time = {"minAvailable": 1, "selector": {"matchLabels": {"app": "train"}}}
    budget = {"metadata": {"name": "train", "namespace": "jobs"}, "spec": one_at_a_time}
    await cluster.client.create(resources.DISRUPTION_BUDGETS, budget)
    await driving.start(cluster)
    await driving.policy(cluster, strategy="Auto", maxUnavailable=2)
    await sim.nvidia.set_driver(version=NEW)
    await driving.rollout(cluster, "Waiting", says="jobs still run")

    await cluster.client.patch(resources.NAMESPACES, "jobs", MARK)
    try:
        await driving.rollout(cluster, "Blocked", says="budget train allows 1 pod to stop")
        await cluster.client.delete(resources.DISRUPTION_BUDGETS, "train", "jobs")
        done = await driving.rollout(cluster, "Complete")
    finally:
        await cluster.client.patch(resources.NAMESPACES, "jobs", {"metadata": {"annotations": None}})

    await eventually(lambda: is_back(cluster, 2))
    assert driving.drivers(sim, nodes) == [NEW, NEW]
    assert sorted(driving.stopped(sim)) == nodes
    assert (done["status"]["evicted"]["jobs"], done["status"]["evicted"]["gpuSeconds"]) == (0, 0)
    effects = {one.effect for each in (await history.report(cluster.client)).visits for one in each.evictions}
    assert effects == {"Moved", "MovedWithItsJob"}


@pytest.mark.exhaustive
@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
async def test_promise_6_killed_after_every_write_a_job_still_moves_once(cluster, sim, referee, vendor):
    nodes = await sim.add_nodes(2, vendor=vendor)
    await (sim.install_nvidia(OLD) if vendor == "nvidia" else sim.install_amd(AMD_OLD))
    await train(sim, 2)
    await cluster.client.patch(resources.JOBS, "train", MARK, "jobs")
    gpuguard = await cluster.install(controller=False)
    client, settings = await gpuguard.client("controller"), driving.settings_of(gpuguard)
    await cluster.client.create(resources.POLICIES, {"metadata": {"name": "default"}, "spec": {"maxUnavailable": 2}})
    target, writes = NEW if vendor == "nvidia" else AMD_NEW, []

    await getattr(sim, vendor).set_driver(version=target)
    async with dying_after_every_write(client, settings, writes):
        await eventually(lambda: is_paused(cluster))
        for updated in (1, 2):
            await driving.rollout(cluster, check=lambda status, wanted=updated: status["updated"] >= wanted)
        done = await driving.rollout(cluster, "Complete")
        await eventually(lambda: is_back(cluster, 2))

    assert sum("/jobs/train" in write for write in writes) == 3, "paused, resumed, and its note removed"
    assert driving.drivers(sim, nodes) == [target, target]
    assert sorted(driving.stopped(sim)) == nodes
    assert done["status"]["evicted"]["jobs"] == 0


async def test_a_release_resumes_our_jobs_and_none_that_someone_else_paused(cluster, sim):
    await sim.add_nodes(1)
    gpuguard = await cluster.install(controller=False)
    ours = await gpuguard.client("controller")
    for name in ("train", "taken-over", "never-ours"):
        await sim.run_jobs(name=name, count=1, gpus=0, wait=False)
    for name in ("train", "taken-over"):
        await ours.patch(resources.JOBS, name, pauses.patch("Job", "{}", paused=True), "jobs")
    for name, suspend in (("taken-over", False), ("taken-over", True), ("never-ours", True)):
        await cluster.client.patch(resources.JOBS, name, {"spec": {"suspend": suspend}}, "jobs")
    hook = Context.create(await gpuguard.client("release"), driving.settings_of(gpuguard), gpuguard.namespace)
    await hook.cluster.load()

    await uninstall.everything(hook, print, force=False, timeout=10)

    left = await cluster.client.list(resources.JOBS, "jobs")
    assert {objects.name(each) for each in left if each["spec"]["suspend"]} == {"taken-over", "never-ours"}
    assert not any(names.MOVED in objects.annotations(each) for each in left)


async def test_a_release_that_may_not_resume_a_job_gives_the_command_that_does(cluster, sim):
    await sim.add_nodes(1)
    gpuguard = await cluster.install(controller=False)
    await sim.run_jobs(name="train", count=1, gpus=0, wait=False)
    ours = await gpuguard.client("controller")
    await ours.patch(resources.JOBS, "train", pauses.patch("Job", "{}", paused=True), "jobs")
    hook = Context.create(await gpuguard.client("release"), driving.settings_of(gpuguard), gpuguard.namespace)
    await hook.cluster.load()
    rule = {"apiGroups": ["batch"], "apiVersions": ["v1"], "resources": ["jobs"], "operations": ["UPDATE"]}
    not_the_hook = {"expression": "!request.userInfo.username.endsWith('-release')"}
    specs = {
        backstop.ADMISSION_POLICY: {"matchConstraints": {"resourceRules": [rule]}, "validations": [not_the_hook]},
        backstop.BINDING: {"policyName": "frozen", "validationActions": ["Deny"]},
    }

    async def is_frozen():
        with contextlib.suppress(errors.ApiError):
            await hook.client.patch(resources.JOBS, "train", pauses.patch("Job", "{ }"), "jobs", dry_run=True)
            raise AssertionError("not yet")

    try:
        for kind, spec in specs.items():
            await cluster.client.create(kind, {"metadata": {"name": "frozen"}, "spec": spec})
        await eventually(is_frozen)
        with pytest.raises(uninstall.Refused, match="Job jobs/train") as refused:
            await uninstall.everything(hook, print, force=False, timeout=10)
    finally:
        for kind in specs:
            await cluster.client.delete(kind, "frozen")

    (command,) = messages.commands_of(refused.value.advice)
    await cluster.kubectl(*shlex.split(command)[1:])
    assert not await is_paused(cluster)


@pytest.mark.parametrize("kind", ["Job", "PyTorchJob", "Workload"])
async def test_the_api_server_lets_us_change_nothing_of_a_job_but_its_switch(cluster, kind):
    resource = pauses.TABLE[kind].resource
    await cluster.namespace("jobs")
    if kind != "Job":
        await serve(cluster, resource)
    template = {"spec": {"restartPolicy": "Never", "containers": [{"name": "main", "image": "train"}]}}
    spec = {"parallelism": 0, "template": template} | (
        {"runPolicy": {"backoffLimit": 0}} if kind == "PyTorchJob" else {}
    )
    await cluster.client.create(resource, {"metadata": {"name": "train", "namespace": "jobs"}, "spec": spec})
    ours = await (await cluster.install(controller=False)).client("controller")
    pause, resume = pauses.patch(kind, "{}", paused=True), pauses.patch(kind, None, paused=False)

    async def is_refused(patch):
        try:
            await ours.patch(resource, "train", patch, "jobs", dry_run=True)
        except errors.Forbidden as error:
            return "gpuguard may" in str(error)
        return False

    await eventually(lambda: is_refused({"spec": {"parallelism": 2}}))
    others = [
        {"spec": {"activeDeadlineSeconds": 1}},
        {"metadata": {"labels": {"a": "b"}}},
        {"metadata": {"annotations": {names.RESTARTABLE: "true"}}},
        {"metadata": {"finalizers": ["example.com/keep"]}},
        *([{"spec": {"runPolicy": {"backoffLimit": None}}}] if kind == "PyTorchJob" else []),
    ]
    for other in others:
        assert await is_refused(other), other
    assert await is_refused({"spec": pause["spec"]})
    await ours.patch(resource, "train", pause, "jobs")
    await ours.patch(resource, "train", resume, "jobs")
    await cluster.client.patch(resource, "train", {"spec": pause["spec"]}, "jobs")
    assert await is_refused(resume)


async def serve(cluster, resource):
    group, version = resource.api_version.split("/")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    served = {"name": version, "served": True, "storage": True, "subresources": {"status": {}}, "schema": schema}
    spec = {"group": group, "names": {"kind": resource.kind, "plural": resource.plural}, "scope": "Namespaced"}
    definition = {"metadata": {"name": f"{resource.plural}.{group}"}, "spec": spec | {"versions": [served]}}
    with contextlib.suppress(errors.Conflict):
        await cluster.client.create(resources.CRDS, definition)
    await eventually(lambda: cluster.client.request("GET", resource.path()))
