"""Promises 4, 6 and 8 beside other controllers, in the model."""

import json

import pytest

from gpuguard.api.settings import Settings
from gpuguard.cluster.snapshot import Snapshot
from gpuguard.rollout.fleet import Fleet
from tests.support import builders
from tests.support.model import Job, rolling, run_until, stage_of
from tests.support.reports import diagnosed

SENTINEL = "k8saas.nvidia.com/ManagedByNVSentinel"
MACHINE_CONFIG = "machineconfiguration.openshift.io/"
OURS = {"neighbours": {"marks": [{"owner": "burn-in", "key": "acme.io/burn-*", "idle": ["passed"], "cordons": False}]}}


def labelled(key, value="true"):
    return {"metadata": {"labels": {key: value}}}


def annotated(**annotations):
    return {"metadata": {"annotations": annotations}}


def tainted(key, effect="NoSchedule"):
    return {"spec": {"taints": [{"key": key, "effect": effect}]}}


def cordoned_by(*writers):
    fields = [{"manager": each, "fieldsV1": {"f:spec": {"f:unschedulable": {}}}} for each in writers]
    return {"metadata": {"managedFields": fields}, "spec": {"unschedulable": True}}


def view(patch, *others):
    return Snapshot.from_objects(
        [builders.patched(builders.node("n"), patch), *others], Settings.model_validate(OURS)
    ).node("n")


QUARANTINED = labelled("dgxc.nvidia.com/nvsentinel-state", "quarantined")


@pytest.mark.parametrize(
    ("mark", "owner"),
    [
        (tainted("karpenter.sh/disrupted"), "Karpenter"),
        (tainted("ToBeDeletedByClusterAutoscaler"), "Cluster Autoscaler"),
        (tainted("medik8s.io/drain"), "medik8s"),
        (tainted("medik8s.io/drain", "PreferNoSchedule"), None),
        ({"metadata": {"deletionTimestamp": "2027-01-01T00:00:00Z"}}, "whoever is deleting it"),
        (QUARANTINED, "NVSentinel"),
        (annotated(quarantineHealthEvent="[]"), "NVSentinel"),
        (labelled("nvidia.com/ofed-driver-upgrade-state", "drain-required"), "NVIDIA's Network Operator"),
        (labelled("nvidia.com/ofed-driver-upgrade-state", "upgrade-required"), None),
        (annotated(**{"skyhook.nvidia.com/cordon_tuning": "true"}), "NodeWright"),
        (annotated(**{f"{MACHINE_CONFIG}state": "Working"}), "OpenShift"),
        (annotated(**{f"{MACHINE_CONFIG}currentConfig": "a", f"{MACHINE_CONFIG}desiredConfig": "b"}), "OpenShift"),
        (annotated(**{f"{MACHINE_CONFIG}currentConfig": "a", f"{MACHINE_CONFIG}desiredConfig": "a"}), None),
        (labelled("gpuguard.io/keep-out"), "an administrator"),
        (labelled("acme.io/burn-in", "running"), "burn-in"),
        (labelled("acme.io/burn-in", "passed"), None),
        (cordoned_by("node-doctor"), "it is cordoned by node-doctor"),
    ],
)
def test_a_node_that_someone_else_has_is_out_and_named_with_its_owner(mark, owner):
    outage = view(mark).outage
    assert outage.startswith(owner) if owner else outage is None


@pytest.mark.parametrize(
    ("lock", "held"),
    [
        (json.dumps({"nodeID": "n"}), True),
        (json.dumps({"maxOwners": 2, "locks": [{"nodeID": "m"}, {"nodeID": "n"}]}), True),
        (json.dumps({"nodeID": "m"}), False),
        ("[", False),
        ("[1]", False),
    ],
)
def test_kured_is_known_by_its_lock(lock, held):
    metadata = {"namespace": "kube-system", "annotations": {"weave.works/kured-node-lock": lock}}
    kured = builders.made("apps/v1", "DaemonSet", "kured", metadata, spec={"template": builders.template("x", "1")})
    assert view({"spec": {"unschedulable": True}}, kured).outage.startswith("kured") == held


def test_such_a_node_uses_up_the_budget_and_is_not_started():
    model, hosts = rolling(3)
    model.patch(hosts[0], tainted("karpenter.sh/disrupted"))
    model.run(hours=0.2)

    assert [model.version_of(host) for host in hosts] == ["580"] * 3
    assert "used up by n0 (Karpenter has it (taint karpenter.sh/disrupted))" in model.rollout.status.message
    assert "kubectl taint" not in json.dumps(model.rollout.status.as_json())

    model.patch(hosts[0], {"spec": {"taints": None}} | QUARANTINED)
    model.add_policy({"maxUnavailable": 2})
    model.run(hours=0.5)
    assert [model.version_of(host) for host in hosts] == ["580", "595", "595"]
    (advice,) = [each for each in diagnosed(Fleet(model.snapshot)) if each.check == "upgraders"]
    assert (advice.message.split()[0], advice.items) == ("NVSentinel", ("n0",))


def test_the_vendors_skip_label_is_honoured():
    model, hosts = rolling(2)
    model.patch(hosts[0], labelled("nvidia.com/gpu-driver-upgrade.skip"))

    assert model.run() == "Complete"
    assert [model.version_of(host) for host in hosts] == ["580", "595"]


@pytest.mark.parametrize(
    ("mark", "stays"),
    [
        ({}, False),
        (QUARANTINED, True),
        (labelled("gpuguard.io/keep-out"), True),
        (cordoned_by("gpuguard", "fault-quarantine"), True),
        (cordoned_by("gpuguard", "driver-manager"), False),
        (tainted("karpenter.sh/disrupted"), False),
    ],
)
def test_a_visit_is_finished_and_its_cordon_stays_for_whoever_took_it_on(mark, stays):
    model, (host,) = rolling(1)
    run_until(model, host, "Load")
    model.patch(host, mark)

    assert model.run() == "Complete"
    assert (stage_of(host), model.version_of(host)) == (None, "595")
    assert host.obj["spec"].get("unschedulable", False) == stays


@pytest.mark.parametrize(
    ("before", "meanwhile", "after"),
    [(None, "false", None), ("true", "false", "true"), ("false", "false", "false"), (None, "true", "true")],
)
def test_nvsentinel_looks_away_only_while_the_operands_are_stopped(before, meanwhile, after):
    model, (host,) = rolling(1)
    model.patch(host, labelled(SENTINEL, before))
    run_until(model, host, "Load")
    assert host.obj["metadata"]["labels"][SENTINEL] == "false"
    model.patch(host, labelled(SENTINEL, meanwhile))

    assert model.run() == "Complete"
    assert host.obj["metadata"]["labels"].get(SENTINEL) == after


@pytest.mark.parametrize(
    ("switched_on", "allocatable", "outage"),
    [
        (True, {"nvidia.com/gpu": "8"}, None),
        (True, {"nvidia.com/gpu": "0"}, "no GPU is allocatable"),
        (True, {"nvidia.com/gpu": "0", "volcano.sh/vgpu-number": "80"}, None),
        (False, {"nvidia.com/gpu": "0"}, "no GPU is allocatable, and the operator runs no driver there"),
        (False, {"nvidia.com/gpu": "8"}, None),
    ],
)
def test_a_node_without_gpus_is_neither_in_service_nor_healthy(switched_on, allocatable, outage):
    operands = ("driver", "device-plugin")
    labels = {builders.switch(each): "true" if switched_on else None for each in operands}
    node = builders.patched(
        builders.node("n"), {"metadata": {"labels": labels}, "status": {"allocatable": allocatable}}
    )
    pods = [builders.operand_pod(each, "n", "1") for each in operands if switched_on]
    snapshot = Snapshot.from_objects(
        [node, builders.cluster_policy(), *(builders.daemon_set(o, "1") for o in operands), *pods]
    )

    assert snapshot.node("n").outage == outage
    levels = [each.level for each in diagnosed(Fleet(snapshot)) if each.check == "drivers"]
    assert levels == ["problem" if outage else "ok"]


@pytest.mark.parametrize("settings", [{}, {"strategy": "WhenIdle"}])
@pytest.mark.parametrize("mark", [QUARANTINED, cordoned_by("gpuguard", "fault-quarantine")])
def test_lifting_a_fence_leaves_the_cordon_to_whoever_took_it_on(mark, settings):
    model, (host,) = rolling(1, drain={"waitFor": {}}, **settings)
    model.install("driver", "595", 99)  # Without our tolerations, so that the fence is a cordon.
    model.add_job(Job("train"), [host])
    model.reconcile()
    assert model.snapshot.node("n0").cordoned_by_fence

    model.patch(host, mark)
    model.add_policy({"paused": True})
    model.reconcile()
    assert not model.snapshot.node("n0").fenced
    assert host.obj["spec"]["unschedulable"]


def test_a_node_that_someone_takes_before_anything_is_stopped_is_given_back_to_them():
    model, (host,) = rolling(1)
    model.on_start = lambda host: model.patch(host, QUARANTINED)
    model.add_job(Job("train"), [host])
    model.run(hours=0.2)

    assert (stage_of(host), model.version_of(host), model.evictions) == (None, "580", 0)
    assert host.obj["spec"]["unschedulable"]
    assert "NVSentinel has it" in model.rollout.status.blocked[0].reason
