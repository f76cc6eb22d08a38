import pytest

from tests.support.vendor_resources import DEVICE_CONFIG, amd_nodes, changed, found, judge, under, with_status

POLICY = "driver.upgradePolicy"
ZERO = "deny amd-max-unavailable-zero"
INVALID = "deny amd-max-unavailable-invalid"
WHOLE_FLEET = "deny amd-whole-fleet-at-once"
NO_TIMEOUT = "warn amd-eviction-never-times-out"
WITH_DRA = "warn amd-upgrader-with-dra"
BYPASSED = "warn amd-disruption-budgets-bypassed"
TOGETHER = "deny amd-driver-and-operands-changed"
RELOADED = "deny amd-driver-reloaded-everywhere"
DROPPED = "deny amd-driver-nodes-dropped"
NEW_VERSION = {"driver.version": "7.1"}
NEW_EXPORTER = {"metricsExporter.image": "exporter:2"}
ON_DELETE = {"metricsExporter.upgradePolicy.upgradeStrategy": "OnDelete"}


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ({}, []),
        ({"maxUnavailableNodes": 1}, []),
        ({"maxUnavailableNodes": "1%"}, []),
        ({"maxUnavailableNodes": 0}, [ZERO]),
        ({"maxUnavailableNodes": "0%"}, [ZERO]),
        ({"maxUnavailableNodes": -2}, [ZERO]),
        ({"maxUnavailableNodes": "2"}, [INVALID]),
        ({"maxUnavailableNodes": "half"}, [INVALID]),
        ({"maxUnavailableNodes": "99%", "maxParallelUpgrades": 0}, []),
        ({"maxUnavailableNodes": "100%", "maxParallelUpgrades": 50}, []),
        ({"maxUnavailableNodes": "100%", "maxParallelUpgrades": 0}, [WHOLE_FLEET]),
        ({"nodeDrainPolicy": {"timeoutSeconds": 1, "gracePeriodSeconds": 1, "force": True}}, []),
        ({"nodeDrainPolicy.timeoutSeconds": 0}, [NO_TIMEOUT]),
        ({"nodeDrainPolicy.gracePeriodSeconds": 0}, ["warn amd-grace-period-zero"]),
        ({"nodeDrainPolicy": None, "maxParallelUpgrades": 3}, [NO_TIMEOUT]),
        ({"nodeDrainPolicy": None, "enable": True}, []),
        ({"nodeDrainPolicy": None, "maxParallelUpgrades": 1, "maxUnavailableNodes": "25%", "rebootRequired": True}, []),
        ({"podDeletionPolicy": {"timeoutSeconds": 0, "gracePeriodSeconds": 0}}, []),  # The drain policy wins.
        ({"nodeDrainPolicy": None, "podDeletionPolicy": {}}, [BYPASSED]),
        ({"nodeDrainPolicy": None, "podDeletionPolicy.timeoutSeconds": 0}, [NO_TIMEOUT, BYPASSED]),
        ({"rebootRequired": True}, []),
        ({"rebootRequired": False}, ["warn amd-reboot-skipped"]),
    ],
)
def test_an_upgrade_policy_is_judged_only_while_the_upgrader_is_on(policy, expected):
    config = changed(DEVICE_CONFIG, under(POLICY, policy))
    assert found(config) == expected
    assert found(changed(config, {f"{POLICY}.enable": False})) == []
    assert found(changed(config, {"driver.enable": False})) == []


@pytest.mark.parametrize(
    ("nodes", "unavailable", "parallel", "expected"),
    [
        (1, "100%", 0, []),
        (2, "100%", 0, [WHOLE_FLEET]),
        (0, "100%", 0, [WHOLE_FLEET]),
        (4, "100%", 3, []),
        (4, "100%", 4, [WHOLE_FLEET]),
        (4, "75%", 4, []),
        (4, "76%", 4, [WHOLE_FLEET]),
        (4, 3, 0, []),
        (4, 4, 0, [WHOLE_FLEET]),
    ],
)
def test_the_whole_fleet_is_counted_in_the_cluster_or_else_in_the_status(nodes, unavailable, parallel, expected):
    config = changed(
        DEVICE_CONFIG, under(POLICY, {"maxUnavailableNodes": unavailable, "maxParallelUpgrades": parallel})
    )
    assert found(config, cluster=amd_nodes(nodes)) == expected
    assert found(with_status(config, *["Install-Complete"] * nodes)) == expected


@pytest.mark.parametrize(
    ("toleration", "denied"),
    [
        ({"operator": "Exists"}, True),
        ({"operator": "Exists", "effect": "NoSchedule"}, True),
        ({"key": "amd-gpu-driver-upgrade", "operator": "Exists"}, True),
        ({"key": "amd-gpu-driver-upgrade", "value": "true"}, True),
        ({"key": "amd-gpu-driver-upgrade", "value": "false"}, False),
        ({"operator": "Exists", "effect": "NoExecute"}, False),
        ({"key": "node.kubernetes.io/unreachable", "operator": "Exists"}, False),
    ],
)
@pytest.mark.parametrize(
    ("field", "switch"),
    [
        ("devicePlugin.devicePluginTolerations", "devicePlugin.enableDevicePlugin"),
        ("devicePlugin.nodeLabellerTolerations", "devicePlugin.enableNodeLabeller"),
        ("draDriver.tolerations", "draDriver.enable"),
        ("metricsExporter.tolerations", "metricsExporter.enable"),
        ("testRunner.tolerations", "testRunner.enable"),
        ("configManager.configManagerTolerations", "configManager.enable"),
    ],
)
def test_a_running_operand_may_not_tolerate_the_upgrade_taint(field, switch, toleration, denied):
    config = changed(DEVICE_CONFIG, {"devicePlugin.enableDevicePlugin": False} | {switch: True, field: [toleration]})
    assert [each for each in found(config) if each != WITH_DRA] == ["deny amd-operand-tolerates-upgrade"] * denied
    assert found(changed(config, {switch: False})) == []


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"draDriver.enable": True}, ["deny amd-dra-and-device-plugin", WITH_DRA]),
        ({"draDriver.enable": True, "devicePlugin": None}, [WITH_DRA]),
        ({"draDriver.enable": True, "devicePlugin.enableDevicePlugin": False}, [WITH_DRA]),
        ({"draDriver.enable": True, "devicePlugin": None, f"{POLICY}.enable": False}, []),
        ({"draDriver": {}}, []),
        ({"driver.blacklist": True}, []),
        ({"driver.blacklist": True, "devicePlugin": None}, ["warn amd-blacklist-without-labeller"]),
        ({"driver.blacklist": True, "devicePlugin.enableNodeLabeller": False}, ["warn amd-blacklist-without-labeller"]),
        ({"driver.tolerations": [{"operator": "Exists"}]}, []),
        ({"driver": None}, []),
    ],
)
def test_a_new_device_config(changes, expected):
    assert found(changed(DEVICE_CONFIG, changes)) == expected


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, []),
        (NEW_EXPORTER, [TOGETHER]),
        ({"devicePlugin.devicePluginImage": "plugin:2", "devicePlugin.nodeLabellerImage": "l:2"}, [TOGETHER, TOGETHER]),
        ({"commonConfig.initContainerImage": "busybox:2"}, [TOGETHER]),
        ({"commonConfig.initContainerImage": "busybox:1.36"}, []),
        ({"commonConfig.imageRegistrySecrets": [{"name": "mirror"}]}, [TOGETHER]),
        ({"selector.pool": "training"}, [TOGETHER, DROPPED]),
        ({"metricsExporter.rbacConfig.enable": True}, [TOGETHER]),
        ({"testRunner.enable": True}, [TOGETHER]),
        ({"metricsExporter.enable": False}, [TOGETHER]),
        ({"testRunner.image": "off:2"}, []),
        ({"metricsExporter.serviceType": "NodePort"}, []),
        ({"metricsExporter.port": 5000, "metricsExporter.config": {"name": ""}, "metricsExporter.tolerations": []}, []),
        ({"devicePlugin.enableDevicePlugin": True, "devicePlugin.hostNetwork": False}, []),
        (NEW_EXPORTER | ON_DELETE, []),
        ({"configManager": {"enable": True, "upgradePolicy": {"upgradeStrategy": "OnDelete"}}}, [TOGETHER]),
        (NEW_EXPORTER | {f"{POLICY}.rebootRequired": False}, ["warn amd-reboot-skipped"]),
        (NEW_EXPORTER | {f"{POLICY}.enable": False}, []),
    ],
)
def test_reboot_race_the_driver_and_an_operand_may_not_change_in_one_write(changes, expected):
    assert found(changed(DEVICE_CONFIG, NEW_VERSION | changes), DEVICE_CONFIG) == expected


def test_an_operand_with_its_own_selector_does_not_follow_the_shared_one():
    old = changed(DEVICE_CONFIG, {"devicePlugin": None, "metricsExporter.selector.metrics": "true"})
    assert found(changed(old, NEW_VERSION | {"selector.pool": "training"}), old) == [DROPPED]


@pytest.mark.parametrize(
    ("states", "busy"),
    [
        (["Upgrade-Complete", "Install-Complete", "Install-In-Progress"], False),
        (["Upgrade-Complete", "Upgrade-Started"], True),
        (["Reboot-In-Progress"], True),
        (["Upgrade-In-Progress", "Upgrade-Failed"], True),
        (["Upgrade-Not-Started"], True),
        (["Upgrade-Not-Started", "Drain-Failed"], False),
        (["Upgrade-Not-Started", "Upgrade-Timed-Out"], False),
    ],
)
def test_reboot_race_neither_may_change_while_the_upgrader_is_at_work(states, busy):
    old = with_status(DEVICE_CONFIG, *states)
    assert found(changed(old, NEW_VERSION), old) == ["deny amd-version-changed-mid-upgrade"] * busy
    assert found(changed(old, NEW_EXPORTER), old) == ["deny amd-operands-changed-mid-upgrade"] * busy
    off = changed(old, {f"{POLICY}.enable": False})  # Its statuses stay, and our own rollouts supersede cleanly.
    assert found(changed(off, NEW_VERSION | NEW_EXPORTER), off) == []


def test_reboot_race_an_upgrade_that_the_operator_has_yet_to_see_counts():
    old = with_status(changed(DEVICE_CONFIG, NEW_VERSION, generation=2), "Install-Complete")
    old["status"]["observedGeneration"] = 1
    assert found(changed(old, NEW_EXPORTER), old) == ["deny amd-operands-changed-mid-upgrade"]
    old["status"]["observedGeneration"] = 2
    assert found(changed(old, NEW_EXPORTER), old) == []


def test_a_node_that_the_upgrader_skips_does_not_hold_changes_back():
    old = with_status(DEVICE_CONFIG, "Upgrade-Not-Started")
    assert not judge(changed(old, NEW_VERSION), old, amd_nodes(1)).allowed
    assert judge(changed(old, NEW_VERSION), old, amd_nodes(1, taint="unschedulable")).allowed


@pytest.mark.parametrize(
    "repair",
    [{"metricsExporter.tolerations": None}, {"metricsExporter.enable": False}, ON_DELETE, {f"{POLICY}.enable": False}],
)
def test_promise_2_repairs_pass_in_mid_upgrade(repair):
    old = with_status(
        changed(DEVICE_CONFIG, {"metricsExporter.tolerations": [{"operator": "Exists"}]}), "Upgrade-Started"
    )
    assert judge(changed(old, repair), old).allowed


def test_promise_2_going_back_to_a_version_that_nodes_run_passes():
    upgrading = changed(DEVICE_CONFIG, NEW_VERSION | NEW_EXPORTER)
    old = with_status(upgrading, "Upgrade-Started", running="7.0")
    verdict = judge(DEVICE_CONFIG, old)
    assert verdict.allowed
    assert {finding.excuse for finding in verdict.findings} == {"rollback"}
    assert not judge(changed(old, {"driver.version": "0"}), old).allowed  # A mere suffix of 7.0.

    old = with_status(upgrading, "Upgrade-Started", running="7.1")
    assert not judge(DEVICE_CONFIG, old, amd_nodes(2, version="7.1")).allowed
    assert judge(DEVICE_CONFIG, old, amd_nodes(2, version="7.0")).allowed


@pytest.mark.parametrize(
    ("strategy", "image", "status", "nodes", "denied"),
    [
        ("RollingUpdate", "exporter:1", {}, {}, False),
        ("RollingUpdate", "exporter:0", {}, {}, True),
        ("RollingUpdate", "exporter:1", {"observedGeneration": 1}, {}, True),
        ("RollingUpdate", "exporter:1", {"updatedNumberScheduled": 2}, {}, True),
        ("OnDelete", "exporter:1", {"updatedNumberScheduled": 2}, {}, False),
        ("OnDelete", "exporter:1", {"numberUnavailable": 1}, {}, True),
        ("OnDelete", "exporter:1", {"numberUnavailable": 1}, {"taint": "unreachable"}, False),
        ("OnDelete", "exporter:1", {"numberUnavailable": 1}, {"ready": False}, False),
    ],
)
def test_reboot_race_the_version_waits_for_operands_to_start(strategy, image, status, nodes, denied):
    exporter = {
        "metadata": {"name": "gpus-metrics-exporter", "generation": 2},
        "spec": {"updateStrategy": {"type": strategy}, "template": {"spec": {"containers": [{"image": image}]}}},
        "status": {"observedGeneration": 2, "desiredNumberScheduled": 3, "updatedNumberScheduled": 3} | status,
    }
    cluster = amd_nodes(1, **nodes) | {"DaemonSet": {"amd/gpus-metrics-exporter": exporter}}
    new = changed(DEVICE_CONFIG, NEW_VERSION)
    assert found(new, DEVICE_CONFIG, cluster) == ["deny amd-version-changed-mid-rollout"] * denied
    assert found(changed(new, {f"{POLICY}.enable": False}), DEVICE_CONFIG, cluster) == []


@pytest.mark.parametrize(
    ("changes", "cluster", "expected"),
    [
        ({"driver.image": "example/other"}, None, [RELOADED]),
        ({"driver.kernelModuleConfig.parameters": ["noretry=1"]}, None, [RELOADED]),
        ({"driver.image": "example/other", f"{POLICY}.enable": False}, amd_nodes(2), [RELOADED]),
        ({"driver.kernelModuleConfig": {"parameters": []}}, None, []),
        ({"driver.image": "example/other"} | NEW_VERSION, None, []),
        ({"driver.image": "example/other"}, amd_nodes(2, ready=False), []),
        ({"driver.image": "example/other"}, amd_nodes(2, version="6.4"), []),
    ],
)
def test_a_loaded_driver_may_not_be_reloaded_everywhere(changes, cluster, expected):
    assert found(changed(DEVICE_CONFIG, changes), DEVICE_CONFIG, cluster) == expected
