"""Where Helm owns an object, advice goes through its values: a kubectl patch would make the next upgrade conflict."""

import json
import shlex

import pytest

from gpuguard.rollout.fleet import Fleet
from gpuguard.vendors import VENDORS
from tests.support import builders, fleets
from tests.support.fleets import DRIVER, PLUGIN
from tests.support.reports import diagnosed

RELEASE = {"meta.helm.sh/release-name": "gpus", "meta.helm.sh/release-namespace": "op"}
UPGRADE = "helm upgrade gpus REPO/CHART -n op --version VERSION"


def installed_by_helm(vendor, **options):
    one = fleets.Fleet(*([DRIVER] if vendor == "nvidia" else []), PLUGIN, vendor=vendor, **options)
    one.owner["metadata"]["annotations"] = dict(RELEASE)
    one.add_policy()
    return one


def commands(one, check):
    snapshot = one.snapshot()
    found = list(diagnosed(Fleet(snapshot)))
    assert not [each for each in found if any(f" {one.owner['kind'].lower()}" in text for text in each.commands)]
    return [command for each in found if each.check == check for command in each.commands]


def values_of(command):
    assert command.startswith(f"{UPGRADE} --reuse-values ")
    return shlex.split(command.partition("--reuse-values")[2])[1::2]


def test_nvidias_upgrader_is_turned_off_by_a_value():
    (command,) = commands(installed_by_helm("nvidia", upgrader=True), "upgraders")

    assert values_of(command) == ["driver.upgradePolicy.autoUpgrade=false"]


def test_amds_values_reach_the_device_config_and_keep_its_driver():
    (command,) = commands(installed_by_helm("amd", upgrader=True), "upgraders")

    assert values_of(command) == [
        "crds.defaultCR.upgrade=true",
        "deviceConfig.spec.driver.enable=true",
        "deviceConfig.spec.driver.version=1",
        "deviceConfig.spec.driver.upgradePolicy.enable=false",
    ]


def test_an_undos_version_wins_over_the_one_in_the_device_config():
    values = VENDORS["amd"].helm_values(installed_by_helm("amd").owner, {"driver": {"version": "0", "image": None}})

    assert values["deviceConfig"]["spec"]["driver"] == {"enable": True, "version": "0", "image": None}


def test_amds_operands_are_protected_by_values():
    one = installed_by_helm("amd")
    one.owner["spec"]["devicePlugin"] = {"enableDevicePlugin": True}

    (command,) = commands(one, "webhook-outage")

    assert "deviceConfig.spec.devicePlugin.upgradePolicy.upgradeStrategy=OnDelete" in values_of(command)


def test_the_managers_eviction_is_turned_off_by_a_value_unless_that_would_print_other_variables():
    one = installed_by_helm("nvidia")
    (command,) = commands(one, "driver-manager")
    assert values_of(command) == ['driver.manager.env=[{"name":"ENABLE_GPU_POD_EVICTION","value":"false"}]']

    one.owner["spec"]["driver"]["manager"] = {"env": [{"name": "TOKEN", "value": "hunter2"}]}
    assert commands(one, "driver-manager") == [
        "helm get values gpus -n op -o yaml > gpus-values.yaml && ${EDITOR:-vi} gpus-values.yaml && "
        f"{UPGRADE} -f gpus-values.yaml"
    ]


def test_a_broken_rule_is_mended_in_the_values():
    one = installed_by_helm("amd")
    one.owner["spec"]["driver"]["blacklist"] = True

    (command,) = commands(one, "rules")

    assert command.endswith(f"{UPGRADE} -f gpus-values.yaml --set-json crds.defaultCR.upgrade=true")


def test_kured_is_kept_off_by_its_own_charts_value():
    one = fleets.Fleet(DRIVER)
    spec = {"template": {"spec": {"containers": [{"name": "main", "image": "kubereboot/kured:1.20"}]}}}
    metadata = {"namespace": "kube-system", "annotations": RELEASE}
    one.extra.append(builders.made("apps/v1", "DaemonSet", "kured", metadata, spec=spec))
    one.extra.append(builders.pod("a", "n1", metadata={"ownerReferences": builders.owned_by("DaemonSet", "kured")}))

    (command,) = commands(one, "upgraders")

    assert values_of(command)[0].startswith("affinity.nodeAffinity.")


@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
def test_under_flux_the_values_go_into_the_helm_release(vendor):
    one = installed_by_helm(vendor, upgrader=True)
    one.owner["metadata"]["labels"] = {
        "helm.toolkit.fluxcd.io/name": "gpus",
        "helm.toolkit.fluxcd.io/namespace": "flux",
    }

    (command,) = commands(one, "upgraders")

    assert command.startswith("kubectl patch helmrelease gpus -n flux ")
    assert "upgradePolicy" in json.dumps(json.loads(shlex.split(command)[-1])["spec"]["values"])
