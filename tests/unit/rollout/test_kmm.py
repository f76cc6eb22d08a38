"""What gpuguard reads of Kernel Module Management, and says of an image that is not there yet."""

import pytest

from gpuguard.api import names
from gpuguard.basics import messages, objects
from gpuguard.basics.objects import CORDON
from gpuguard.explain import status
from gpuguard.explain.findings.base import Inspection
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.node import instructions, stages
from gpuguard.rollout.scheduler import images
from gpuguard.rollout.state import journal
from gpuguard.vendors.amd import names as amd
from tests.support import builders, fleets
from tests.support.amd_model import IDENTITY, READY, AmdModel
from tests.support.fleets import KERNEL, PLUGIN
from tests.support.model import interrupt_in, run_until, stage_of

OPENSHIFT = "image-registry.openshift-image-registry.svc:5000"


def changing(image="r/amdgpu:2", kernel=KERNEL, **spec):
    one = fleets.Fleet(PLUGIN, vendor="amd")
    one.owner["spec"]["driver"]["version"] = "2"
    one.node["status"]["nodeInfo"]["kernelVersion"] = kernel
    loader = {"container": {"version": "2", "kernelMappings": [{"regexp": ".", "containerImage": image}]}}
    spec = {"moduleLoader": loader, **spec}
    one.extra.append(builders.made(amd.MODULE.api_version, "Module", "default", {"namespace": "gpu"}, spec=spec))
    return one


def pod(name, node, metadata, phase, waiting=None):
    made = builders.pod(name, node, metadata=metadata)
    state = {"waiting": {"reason": waiting}} if waiting else {}
    return made | {"status": {"phase": phase, "containerStatuses": [{"name": "main", "state": state}]}}


def build(phase="Running", waiting=None, namespace="gpu", kernel=KERNEL):
    labels = {amd.BUILT_MODULE: "default", amd.BUILT_KERNEL: kernel}
    owners = builders.owned_by("Module", "default", amd.MODULE.api_version)
    return pod("build", "", {"namespace": namespace, "labels": labels, "ownerReferences": owners}, phase, waiting)


def probe(waiting):
    labels, owners = {"gpuguard.io/task": "probe-image"}, builders.owned_by("Node", "n1", "v1")
    return pod(
        "probe", "n1", {"namespace": "gpuguard", "labels": labels, "ownerReferences": owners}, "Pending", waiting
    )


def why(one, *pods):
    one.extra += pods
    snapshot = one.snapshot()
    return images.why_unproven(Fleet(snapshot), snapshot.node("n1").modules["amd"])


@pytest.mark.parametrize(
    ("template", "kernel", "image"),
    [
        ("r/$MOD_NAMESPACE/amdgpu:${KERNEL_FULL_VERSION}-2", "6.8.0-1", "r/gpu/amdgpu:6.8.0-1-2"),
        ("r/${MOD_NAMESPACE}-$MOD_NAME:$KERNEL_XYZ-$KERNEL_Y", "6.8.0-1", "r/gpu-default:6.8.0-8"),
        ("r/a:${KERNEL_FULL_VERSION}", "6.1.100+", "r/a:6.1.100"),
        ("r/a:${KERNEL_FULL_VERSION}", "5.14.0.aarch64+64k", "r/a:5.14.0.aarch64_64k"),
    ],
)
def test_an_images_name_is_expanded_as_kmm_does(template, kernel, image):
    assert changing(template, kernel).view().modules["amd"].image == image


def test_only_a_taint_that_the_module_does_not_tolerate_bars_a_node():
    one = changing(tolerations=[{"key": amd.UPGRADE_TAINT["key"], "operator": "Exists"}])
    one.taints += [amd.UPGRADE_TAINT, {"key": "a", "effect": "PreferNoSchedule"}, {"key": "b", "effect": "NoExecute"}]

    assert one.view().modules["amd"].barred_by == ("b",)


@pytest.mark.parametrize("reported_on", ["n1", "another"])
@pytest.mark.parametrize("is_new_kmm", [True, False])
def test_pressure_bars_a_node_only_under_a_kmm_that_does_not_tolerate_it_by_itself(is_new_kmm, reported_on):
    one, pressure = changing(), {"key": "node.kubernetes.io/disk-pressure", "effect": "NoSchedule"}
    entry = {"namespace": "gpu", "name": "default", "tolerations": [pressure | {"operator": "Exists"}] * is_new_kmm}
    kind = amd.NODE_MODULES
    one.extra.append(builders.made(kind.api_version, kind.kind, reported_on, spec={"modules": [entry]}))
    one.taints.append(pressure)

    assert one.view().modules["amd"].barred_by == (() if is_new_kmm else (pressure["key"],))


@pytest.mark.parametrize(
    ("pods", "is_under_way", "command"),
    [
        ([build(), probe("ErrImagePull")], True, "kubectl logs -n gpu build"),
        ([build("Pending", "ImagePullBackOff")], False, "kubectl describe pod -n gpu build"),
        ([build("Failed"), probe("ImagePullBackOff")], False, "kubectl logs -n gpu build"),
        ([build("Failed"), probe("ContainerCreating")], True, "kubectl describe pod -n gpuguard probe"),
        ([build(kernel="another"), probe("ErrImagePull")], False, "kubectl describe pod -n gpuguard probe"),
        ([build(namespace="tenant"), probe("ErrImagePull")], False, "kubectl describe pod -n gpuguard probe"),
        ([probe("InvalidImageName")], False, "kubectl describe pods -n gpuguard"),
        ([], False, "kubectl describe pods -n gpuguard"),
    ],
)
def test_a_build_or_a_pull_in_progress_is_waited_for_and_anything_else_blocks(pods, is_under_way, command):
    reason = why(changing(), *pods)

    assert (messages.kind_of(reason) == messages.Kind.UNDER_WAY) == is_under_way
    assert messages.commands_of(reason)[0].startswith(command)


def test_openshifts_own_registry_needs_a_role_and_no_secret():
    reason = why(changing(f"{OPENSHIFT}/$MOD_NAMESPACE/amdgpu_kmod:2"), probe("ErrImagePull"))

    assert messages.commands_of(reason)[1] == (
        "oc policy add-role-to-user system:image-puller system:serviceaccount:gpuguard:gpuguard-node-task -n gpu"
    )


@pytest.mark.parametrize("claim", [True, False])
def test_amds_upgrader_hanging_on_a_claim_gets_a_reason(claim):
    one = changing().run_job(claim=claim)
    one.owner["spec"]["driver"]["upgradePolicy"]["enable"] = True
    one.owner["status"] = {"nodeModuleStatus": {"n1": {"status": "Upgrade-Started"}}}
    one.labels[fleets.AMD_VERSION] = "2"

    said = [
        notice.nodes
        for notice in status.build(Inspection(Fleet(one.snapshot()), 0)).notices
        if "GPU claim" in notice.message
    ]

    assert said == ([("n1",)] if claim else [])
    assert "Upgrade-Started, and its driver cannot load while gpu/job holds the old module" in one.view().outage


def test_a_cordon_that_unloads_the_new_module_is_named_as_the_cause():
    model = AmdModel()
    host = model.add_node("n1")
    model.add_policy({"imageCheck": False})

    def cordon_once_loaded():
        if stage_of(host) == "StartOperands":
            model.patch(host, {"metadata": {"labels": {READY: None}}, "spec": {"unschedulable": True}})

    model.on_write = cordon_once_loaded
    model.change_module("595")
    run_until(model, host, "Verify")

    fleet, node = Fleet(model.snapshot), model.snapshot.node("n1")
    wait = stages.decide(fleet, node, instructions.for_node(fleet, node, model.now, 0), model.now)
    assert wait.reason == "it is cordoned, which keeps its kernel module from loading. Run: kubectl describe node n1"


@pytest.mark.parametrize(
    ("pending", "says"), [("build", "pod op/build is not scheduled"), ("probe", "pod gpuguard/probe has not started")]
)
def test_a_pod_that_stays_pending_blocks_the_rollout(pending, says):
    model = AmdModel()
    model.add_node("n1")
    model.add_policy({})
    model.change_module("595")
    made = {"build": build("Pending", kernel=model.snapshot.node("n1").kernel), "probe": probe("ContainerCreating")}
    metadata = {"creationTimestamp": objects.timestamp(model.now)} | ({"namespace": "op"} if pending == "build" else {})
    labels = {amd.BUILT_MODULE: "amd"}
    model.snapshot.put(builders.patched(made[pending], {"metadata": metadata | {"labels": labels}}))

    assert (model.run(hours=0.2), model.run(hours=0.1)) == ("Waiting", "Blocked")
    assert says in model.rollout.status.message


def test_kmm_is_woken_when_a_cordon_comes_and_goes_during_load():
    model, marks = AmdModel(), []
    host = model.add_node("n1")
    model.add_policy({"imageCheck": False, "reboot": "Never"})
    model.change_module("595")
    run_until(model, host, "Load")
    own = host.obj["spec"]["taints"]

    for taints in (own, [*own, CORDON], own):
        model.patch(host, {"spec": {"unschedulable": CORDON in taints, "taints": taints}})
        model.reconcile()
        marks.append(host.obj["metadata"]["labels"][names.WAKE])

    assert marks[0] != marks[1] != marks[2]


def test_promise_9_an_unapproved_driver_that_fails_on_a_node_that_had_to_load_it_has_failed():
    model = AmdModel()
    first, second = model.add_node("a0"), model.add_node("a1")
    model.add_policy({"approval": "Manual", "reboot": "Always", "imageCheck": False})
    model.bad.add("bad")
    model.change_module("595")
    model.reconcile()
    model.snapshot.put(builders.patched(model.rollout.obj, {"spec": {"approved": True}}))
    run_until(model, first, "Reboot")
    model.change_module("bad")

    assert (model.run(hours=1), stage_of(first), model.module_of(second)) == ("Halted", "Failed", "580")
    assert (model.rollout.spec.to_version, model.rollout.status.halt[:9]) == ("bad", "a0 failed")


def test_kmm_is_woken_when_it_has_dropped_the_node_over_a_taint_that_we_never_saw():
    model, marks = AmdModel(), []
    host = model.add_node("n1")
    model.add_policy({"imageCheck": False, "reboot": "Never"})
    model.change_module("595")
    run_until(model, host, "Load")

    for generation in (2, 4):
        report = model.snapshot.resources[amd.NODE_MODULES.kind]["n1"]
        model.snapshot.put(builders.patched(report, {"metadata": {"generation": generation}}))
        model.reconcile()
        marks.append(host.obj["metadata"]["labels"][names.WAKE])

    assert marks[0] != marks[1]


@pytest.mark.parametrize("stage", ["Load", "Verify"])
def test_a_node_that_loses_its_old_module_while_a_pause_gives_it_back_gets_the_new_one_on_resuming(stage):
    model, policy = AmdModel(), {"imageCheck": False, "reboot": "Never"}
    host = model.add_node("n1")
    model.add_policy(policy)
    model.change_module("595")
    interrupt_in(model, host, "Unload")
    node = model.snapshot.node(host.name)
    model.patch(host, journal.Edit.begin(node, journal.read(node)).note(stopped=True).patch())  # It has no operands.
    model.add_policy(policy | {"paused": True})
    interrupt_in(model, host, stage)
    model.snapshot.put(builders.loaded_module(host.name, None, **IDENTITY))  # As under someone's cordon.
    model.patch(host, {"metadata": {"labels": {READY: None}}})

    assert (model.run(hours=0.05), model.module_of(host)) == ("Paused", None)
    model.add_policy(policy)
    assert (model.run(hours=0.05), model.module_of(host), stage_of(host)) == ("Complete", "595", None)
