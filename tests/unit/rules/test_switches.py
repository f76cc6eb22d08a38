"""The other ways in which one write takes drivers from running jobs, or a rollout from its policy."""

import pytest

from tests.support.vendor_resources import (
    CLUSTER_POLICY,
    DEVICE_CONFIG,
    NVIDIA_DRIVER,
    ROLLOUT_POLICY,
    amd_nodes,
    changed,
    found,
    judge,
)

CRD, TOOLKIT = "driver.useNvidiaDriverCRD", "operator.use_ocp_driver_toolkit"
SANDBOX, DEFAULT_WORKLOAD = "sandboxWorkloads.enabled", "sandboxWorkloads.defaultWorkload"
WORKLOAD, OWNER = "nvidia.com/gpu.workload.config", "nvidia.com/gpu-operator.driver.owner"
OSTREE = "feature.node.kubernetes.io/system-os_release.OSTREE_VERSION"
MANUAL = changed(CLUSTER_POLICY, {"driver.upgradePolicy.autoUpgrade": False})
VMS = {SANDBOX: True, "vgpuManager.enabled": True, "vfioManager.enabled": True}
DEFAULT = changed(NVIDIA_DRIVER, {"default": True}, name="default", uid="default")
POOL = changed(NVIDIA_DRIVER, {"nodeSelector": {"pool": "a"}}, name="a", uid="a")


def up(owner, operand="driver", ready=1, **selector):
    spec = {"template": {"spec": {"nodeSelector": {f"nvidia.com/gpu.deploy.{operand}": "true", **selector}}}}
    metadata = {"ownerReferences": [{"uid": owner["metadata"]["uid"], "controller": True}]}
    return {"metadata": metadata, "spec": spec, "status": {"observedGeneration": 1, "numberReady": ready}}


def cluster(*daemon_sets, nodes=({},), drivers=()):
    gpu = {"nvidia.com/gpu.present": "true", "nvidia.com/gpu.deploy.driver": "true"}
    return {
        "DaemonSet": dict(enumerate(daemon_sets)),
        "Node": {f"n{index}": {"metadata": {"labels": gpu | labels}} for index, labels in enumerate(nodes)},
        "NVIDIADriver": {each["metadata"]["name"]: each for each in drivers},
    }


@pytest.mark.parametrize(
    ("before", "after", "known", "rule"),
    [
        ({}, {CRD: True}, None, "driver-crd"),
        ({}, {CRD: True}, cluster(up(MANUAL)), "driver-crd"),
        ({}, {CRD: True}, cluster(up(MANUAL, ready=0)), None),
        ({"driver.enabled": False}, {CRD: True}, None, None),
        ({CRD: True}, {}, None, "driver-crd"),
        ({CRD: True}, {}, cluster(up(DEFAULT), drivers=[DEFAULT]), "driver-crd"),
        ({CRD: True}, {}, cluster(up(DEFAULT, ready=0), drivers=[DEFAULT]), None),
        ({CRD: True}, {CRD: True, "driver.version": "595"}, None, None),
        ({}, {TOOLKIT: False}, cluster(up(MANUAL), nodes=[{OSTREE: "418"}]), "driver-toolkit"),
        ({TOOLKIT: False}, {}, None, "driver-toolkit"),
        ({}, {TOOLKIT: False}, cluster(up(MANUAL)), None),
        ({}, {TOOLKIT: True}, None, None),
        ({"driver.usePrecompiled": True}, {"driver.usePrecompiled": True, TOOLKIT: False}, None, None),
        ({}, VMS, None, None),
        ({}, VMS, cluster(up(MANUAL)), None),
        ({}, VMS, cluster(up(MANUAL), nodes=[{WORKLOAD: "vm-vgpu"}]), "workload"),
        ({}, VMS | {DEFAULT_WORKLOAD: "vm-passthrough"}, None, "workload"),
        (VMS, VMS | {DEFAULT_WORKLOAD: "vm-vgpu"}, cluster(up(MANUAL)), "workload"),
        (VMS, VMS | {DEFAULT_WORKLOAD: "vm-vgpu"}, cluster(up(MANUAL), nodes=[{WORKLOAD: "container"}]), None),
        ({}, {DEFAULT_WORKLOAD: "vm-vgpu"}, None, None),
        (VMS, VMS | {SANDBOX: False}, None, "workload"),
        (VMS, VMS | {SANDBOX: False}, cluster(up(MANUAL)), None),
        (VMS, VMS | {"vgpuManager.enabled": False}, cluster(up(MANUAL, "vgpu-manager")), "workload"),
        (VMS, VMS | {"vfioManager.enabled": False}, cluster(up(MANUAL, "vfio-manager")), "workload"),
        (VMS, VMS | {"vfioManager.enabled": False}, cluster(up(MANUAL, "vgpu-manager")), None),
        ({"vfioManager.enabled": True}, {"vfioManager.enabled": False}, None, None),
    ],
)
def test_a_switch_is_denied_only_if_it_takes_a_running_driver(before, after, known, rule):
    expected = [f"deny nvidia-{rule}-switched"] if rule else []
    assert found(changed(MANUAL, after), changed(MANUAL, before), known) == expected


def pools(*drivers):
    nodes = [{OWNER: "a", "pool": "a"}, {OWNER: "default", "pool": "b"}]
    daemon_sets = up(POOL, **{OWNER: "a", "pool": "a"}), up(DEFAULT, **{OWNER: "default"})
    return cluster(*daemon_sets, nodes=nodes, drivers=[DEFAULT, *drivers])


@pytest.mark.parametrize(
    ("selector", "old", "known", "names"),
    [
        ({"pool": "c"}, POOL, pools(POOL), "on n0 at"),
        ({"pool": "b"}, POOL, pools(POOL), "on n0, n1 at"),
        ({"pool": "b"}, None, pools(), "on n1 at"),
        ({"pool": "c"}, None, pools(), None),
        ({"pool": "a", "nvidia.com/gpu.present": "true"}, POOL, pools(POOL), None),
        ({"pool": "a"}, None, pools(POOL), None),
        ({"pool": "a", "rack": "1"}, POOL, None, "on those nodes"),
        ({}, POOL, None, None),
        ({"pool": "b"}, None, None, None),
    ],
)
def test_an_nvidia_driver_may_not_move_nodes_that_run_one(selector, old, known, names):
    verdict = judge(changed(POOL, {"nodeSelector": selector}), old, known)
    assert [(each.rule, names in each.consequence) for each in verdict.findings] == (
        [("nvidia-driver-nodes-moved", True)] if names else []
    )
    assert verdict.is_complete


@pytest.mark.parametrize(
    ("changes", "known", "rule"),
    [
        ({"selector": {"rack": "1"}}, amd_nodes(2), "nodes-dropped"),
        ({"selector": {"rack": "1"}}, None, "nodes-dropped"),
        ({"selector": {"rack": "1"}}, amd_nodes(2, ready=False), None),
        ({"selector": {"feature.node.kubernetes.io/amd-gpu": "true"}}, None, None),
        ({"driver.driverType": "vf-passthrough"}, amd_nodes(2), "reloaded-everywhere"),
        ({"driver.driverType": "container"}, amd_nodes(2), None),
        ({"driver.imageRegistryTLS.insecure": True}, amd_nodes(2), "reloaded-everywhere"),
        ({"driver.imageRegistryTLS.insecure": False}, amd_nodes(2), None),
        ({"driver.enable": False}, amd_nodes(2), None),  # The operator leaves the Module, and so the driver.
    ],
)
def test_a_device_config_may_not_unload_drivers_at_once(changes, known, rule):
    assert found(changed(DEVICE_CONFIG, changes), DEVICE_CONFIG, known) == ([f"deny amd-driver-{rule}"] if rule else [])


def tainted(known, key, effect):
    taints = {"spec": {"taints": [{"key": key, "effect": effect}]}}
    return known | {"Node": {name: node | taints for name, node in known["Node"].items()}}


CORDON, EVERYTHING = "node.kubernetes.io/unschedulable", [{"operator": "Exists"}]


@pytest.mark.parametrize(
    ("kept", "known", "names"),
    [
        (None, tainted(amd_nodes(1), CORDON, "NoSchedule"), f"on amd-0 ({CORDON}) at"),
        ([{"key": "other", "operator": "Exists"}], tainted(amd_nodes(1), "team", "NoExecute"), "on amd-0 (team) at"),
        ([{"key": CORDON, "operator": "Exists"}], tainted(amd_nodes(1), CORDON, "NoSchedule"), None),
        (None, tainted(amd_nodes(1, ready=False), CORDON, "NoSchedule"), None),
        (None, tainted(amd_nodes(1), "team", "PreferNoSchedule"), None),
        (None, tainted(amd_nodes(1), "amd-gpu-driver-upgrade", "NoSchedule"), None),  # The operator adds its own.
        (None, amd_nodes(1), None),
        (None, None, None),
    ],
)
def test_kmm_keeps_the_tolerations_that_its_nodes_need(kept, known, names):
    old, new = (changed(DEVICE_CONFIG, {"driver.tolerations": each}) for each in (EVERYTHING, kept))
    assert found(new, old, known) == (["deny amd-driver-toleration-dropped"] if names else [])
    assert all(names in each.consequence for each in judge(new, old, known).findings)


@pytest.mark.parametrize(("owner", "field"), [(MANUAL, "daemonsets.tolerations"), (DEFAULT, "tolerations")])
@pytest.mark.parametrize(
    ("kept", "key", "effect", "driver", "is_denied"),
    [
        (None, "team", "NoExecute", {}, True),
        ([{"key": "team", "operator": "Exists", "effect": "NoSchedule"}], "team", "NoExecute", {}, True),
        ([{"key": "team", "operator": "Exists"}], "team", "NoExecute", {}, False),
        (None, "team", "NoSchedule", {}, False),
        (None, "node.kubernetes.io/unreachable", "NoExecute", {}, False),
        (None, "team", "NoExecute", {"pool": "elsewhere"}, False),
        (None, "team", "NoExecute", {"ready": 0}, False),
    ],
)
def test_a_driver_pod_keeps_the_tolerations_that_it_needs_to_stay(owner, field, kept, key, effect, driver, is_denied):
    old, new = (changed(owner, {field: each}) for each in (EVERYTHING, kept))
    known = tainted(cluster(up(owner, **driver)), key, effect)
    assert found(new, old, known) == (["deny nvidia-driver-toleration-dropped"] if is_denied else [])
    assert found(new, old) == []


def under_policy(known, **spec):
    return known | {"GPURolloutPolicy": {"gpus": changed(ROLLOUT_POLICY, spec)}}


AMD_MANUAL = changed(DEVICE_CONFIG, {"driver.upgradePolicy.enable": False})
POOL_MANUAL = changed(POOL, {"upgradePolicy.autoUpgrade": False})
ONLY_B = {"nodeSelector": {"matchLabels": {"pool": "b"}}}


@pytest.mark.parametrize(
    ("new", "old", "known", "warns"),
    [
        (CLUSTER_POLICY, MANUAL, under_policy(cluster()), True),
        (CLUSTER_POLICY, None, under_policy(cluster()), True),
        (CLUSTER_POLICY, CLUSTER_POLICY, under_policy(cluster()), False),
        (CLUSTER_POLICY, None, under_policy(cluster()) | {"ClusterPolicy": {"gpus": CLUSTER_POLICY}}, False),
        (CLUSTER_POLICY, MANUAL, cluster(), False),
        (CLUSTER_POLICY, MANUAL, under_policy(cluster(), **ONLY_B), False),
        (CLUSTER_POLICY, MANUAL, under_policy(amd_nodes(1)), False),
        (POOL, POOL_MANUAL, under_policy(pools(POOL_MANUAL)), True),
        (POOL, POOL_MANUAL, under_policy(pools(POOL_MANUAL), **ONLY_B), False),
        (DEVICE_CONFIG, AMD_MANUAL, under_policy(amd_nodes(1)), True),
        (AMD_MANUAL, DEVICE_CONFIG, under_policy(amd_nodes(1)), False),
    ],
)
def test_turning_the_vendors_upgrader_on_under_a_policy_is_warned_of(new, old, known, warns):
    assert found(new, old, known) == ["warn upgrader-on-under-policy"] * warns


@pytest.mark.parametrize(
    ("spec", "warns"), [({}, True), (ONLY_B, False), ({"nodeSelector": {"matchLabels": "unreadable"}}, False)]
)
def test_an_invalid_policy_is_over_only_the_nodes_that_it_selects(spec, warns):
    known = under_policy(cluster(), maxUnavailable=0, **spec)
    assert found(CLUSTER_POLICY, MANUAL, known) == ["warn upgrader-on-under-policy"] * warns
