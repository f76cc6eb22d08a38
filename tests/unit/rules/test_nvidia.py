import pytest

from tests.support.vendor_resources import CLUSTER_POLICY, GPU_CLUSTER, NVIDIA_DRIVER, changed, found, judge, under

ZERO = "deny nvidia-max-unavailable-zero"
INVALID = "deny nvidia-max-unavailable-invalid"
WHOLE_FLEET = "deny nvidia-whole-fleet-at-once"
NO_TIMEOUT = "warn nvidia-eviction-never-times-out"
CAN_FAIL = "warn nvidia-drain-can-fail"
LOSES = "warn nvidia-eviction-loses-data"
POD_DELETION = "driver.upgradePolicy.podDeletion"

POLICIES = [
    ({}, []),
    ({"maxUnavailable": 1}, []),
    ({"maxUnavailable": "1%"}, []),
    ({"maxUnavailable": 0}, [ZERO]),
    ({"maxUnavailable": "0%"}, [ZERO]),
    ({"maxUnavailable": -1}, [ZERO]),
    ({"maxUnavailable": "-5%"}, [ZERO]),
    ({"maxUnavailable": "2"}, [INVALID]),
    ({"maxUnavailable": ""}, [INVALID]),
    ({"maxUnavailable": "12.5%"}, [INVALID]),
    ({"maxUnavailable": "25 %"}, [INVALID]),
    ({"maxUnavailable": 0.25}, [INVALID]),
    ({"maxParallelUpgrades": 0}, []),
    ({"maxUnavailable": "100%"}, []),
    ({"maxParallelUpgrades": 0, "maxUnavailable": "99%"}, []),
    ({"maxParallelUpgrades": 0, "maxUnavailable": 100}, []),
    ({"maxParallelUpgrades": 0, "maxUnavailable": "100%"}, [WHOLE_FLEET]),
    ({"maxParallelUpgrades": 0, "maxUnavailable": "150%"}, [WHOLE_FLEET]),
    ({"waitForCompletion": {"podSelector": "", "timeoutSeconds": 0}}, []),
    ({"waitForCompletion": {"podSelector": "app=train", "timeoutSeconds": 1}}, []),
    ({"waitForCompletion": {"podSelector": "app=train"}}, ["warn nvidia-wait-never-times-out"]),
    ({"waitForCompletion": {"podSelector": "app: train", "timeoutSeconds": 1}}, ["deny nvidia-wait-selector-invalid"]),
    ({"podDeletion.timeoutSeconds": 1}, []),
    ({"podDeletion.timeoutSeconds": 0}, [NO_TIMEOUT]),
    ({"podDeletion": {"force": False, "deleteEmptyDir": False}}, []),
    ({"podDeletion.force": True}, [LOSES]),
    ({"podDeletion.deleteEmptyDir": True}, [LOSES]),
    ({"drain": {"podSelector": "a b", "timeoutSeconds": 0, "force": True}}, []),
    ({"drain": {"enable": True, "podSelector": "!keep"}}, [CAN_FAIL, CAN_FAIL]),
    ({"drain": {"enable": True, "force": True}}, [CAN_FAIL, LOSES]),
    ({"drain": {"enable": True, "force": True, "deleteEmptyDir": True}}, [LOSES, LOSES]),
    ({"drain": {"enable": True, "timeoutSeconds": 0}}, [NO_TIMEOUT, CAN_FAIL, CAN_FAIL]),
    ({"drain": {"enable": True, "podSelector": "a b"}}, ["deny nvidia-drain-selector-invalid", CAN_FAIL, CAN_FAIL]),
    ({"drain": {"enable": True, "podSelector": " "}}, ["deny nvidia-drain-selector-invalid", CAN_FAIL, CAN_FAIL]),
]


@pytest.mark.parametrize(("policy", "expected"), POLICIES)
def test_an_upgrade_policy_is_judged_only_while_the_upgrader_is_on(policy, expected):
    for base, prefix in ((CLUSTER_POLICY, "driver.upgradePolicy"), (NVIDIA_DRIVER, "upgradePolicy")):
        assert found(changed(base, under(prefix, policy))) == expected
        assert found(changed(base, under(prefix, policy | {"autoUpgrade": False}))) == []


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({POD_DELETION: None}, ["deny nvidia-pod-deletion-missing"]),
        ({"driver.upgradePolicy": {"maxUnavailable": 0}}, []),  # Unlike an NVIDIADriver's, it is off by default.
        ({"driver.upgradePolicy": None}, []),
        ({"driver": None}, []),
        ({"driver.enabled": False}, []),
        ({"driver.enabled": False, POD_DELETION: None}, []),
        ({"driver.usePrecompiled": True}, []),
        ({"daemonsets.updateStrategy": "RollingUpdate", "driver.upgradePolicy.autoUpgrade": False}, []),
        ({"sandboxWorkloads.enabled": True}, ["warn nvidia-upgrade-policy-ignored"]),
        ({"sandboxWorkloads.enabled": True, "driver.upgradePolicy.autoUpgrade": False}, []),
        ({"sandboxWorkloads.enabled": True, "driver.useNvidiaDriverCRD": True}, []),
        ({"sandboxWorkloads.enabled": True, "driver.useNvidiaDriverCRD": True, POD_DELETION: None}, []),
    ],
)
def test_a_new_cluster_policy(changes, expected):
    assert found(changed(CLUSTER_POLICY, changes)) == expected


@pytest.mark.parametrize(
    ("version", "env", "expected"),
    [
        ("v0.12.0", {"DRAIN_TIMEOUT_SECONDS": "0s"}, []),
        ("v0.12.0", {"DRAIN_TIMEOUT_SECONDS": "0"}, []),
        ("v0.12.0", {"DRAIN_TIMEOUT_SECONDS": "1h30m"}, []),
        ("v0.12.0", {"DRAIN_TIMEOUT_SECONDS": "$(TIMEOUT)"}, []),
        ("v0.12.0", {"DRAIN_TIMEOUT_SECONDS": "300"}, ["deny nvidia-drain-timeout-invalid"]),
        ("v0.12.0", {"DRAIN_TIMEOUT_SECONDS": 300}, ["deny nvidia-drain-timeout-invalid"]),
        ("v0.12.0", {"DRAIN_TIMEOUT_SECONDS": "1d"}, ["deny nvidia-drain-timeout-invalid"]),
        ("v0.8.1", {"ENABLE_AUTO_DRAIN": "true"}, []),
        (None, {"ENABLE_AUTO_DRAIN": "true"}, []),
        ("v0.9.0", {"ENABLE_AUTO_DRAIN": "true"}, ["warn nvidia-auto-drain-can-fail"]),
        ("v0.12.0", {"ENABLE_AUTO_DRAIN": "True"}, ["warn nvidia-auto-drain-can-fail"]),
        ("v0.12.0", {"ENABLE_AUTO_DRAIN": "false"}, []),
        ("v0.12.0", {"ENABLE_AUTO_DRAIN": "true", "DRAIN_POD_SELECTOR_LABEL": "team=ml"}, []),
    ],
)
def test_every_driver_manager_is_judged_with_the_upgrader_on_or_off(version, env, expected):
    manager = {"version": version, "env": [{"name": name, "value": value} for name, value in env.items()]}
    for path in ("driver.manager", "vgpuManager.driverManager", "vfioManager.driverManager"):
        assert found(changed(CLUSTER_POLICY, {path: manager, "driver.upgradePolicy": None})) == expected
    assert found(changed(NVIDIA_DRIVER, {"manager": manager})) == expected


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ({}, {"usePrecompiled": True}, ["deny nvidia-precompiled-switched"]),
        ({"usePrecompiled": True}, {}, ["deny nvidia-precompiled-switched"]),
        ({}, {"usePrecompiled": False}, []),
        ({"usePrecompiled": True}, {"usePrecompiled": True, "version": "595"}, []),
        ({"usePrecompiled": True}, {"useNvidiaDriverCRD": True}, ["deny nvidia-driver-crd-switched"]),
        ({"enabled": False}, {"usePrecompiled": True}, []),
        ({}, {"enabled": False}, ["deny nvidia-driver-disabled"]),
        ({"enabled": False}, {"enabled": False, "version": "595"}, []),
    ],
)
def test_a_change_that_deletes_the_driver(before, after, expected):
    old, new = (changed(CLUSTER_POLICY, under("driver", each)) for each in (before, after))
    assert found(new, old) == expected


@pytest.mark.parametrize(
    ("status", "allowed"),
    [
        ({"observedGeneration": 1, "numberReady": 1}, False),
        ({"observedGeneration": 1, "desiredNumberScheduled": 0, "numberMisscheduled": 1}, False),
        ({}, False),
        ({"observedGeneration": 1, "desiredNumberScheduled": 8, "numberReady": 0}, True),
    ],
)
@pytest.mark.parametrize("change", [{"driver.usePrecompiled": True}, {"driver.enabled": False}])
def test_promise_2_a_driver_that_runs_nowhere_may_be_replaced(change, status, allowed):
    def daemon_set(suffix, status):
        return {
            "metadata": {"ownerReferences": [{"uid": "ClusterPolicy", "controller": True}]},
            "spec": {"template": {"spec": {"nodeSelector": {f"nvidia.com/gpu.deploy.{suffix}": "true"}}}},
            "status": status,
        }

    cluster = {"DaemonSet": {"driver": daemon_set("driver", status), "dcgm": daemon_set("dcgm", {"numberReady": 8})}}
    assert judge(changed(CLUSTER_POLICY, change), CLUSTER_POLICY, cluster).allowed is allowed


def test_a_gpu_cluster_is_told_that_on_delete_has_no_effect():
    assert found(changed(GPU_CLUSTER, {"daemonsets.updateStrategy": "RollingUpdate"})) == []
    on_delete = changed(GPU_CLUSTER, {"daemonsets.updateStrategy": "OnDelete"})
    assert found(on_delete) == ["warn nvidia-update-strategy-ignored"]
