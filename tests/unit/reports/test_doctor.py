import functools
import json
import shlex

import jsonpatch
import pytest

from gpuguard.cli.views import doctor as view
from gpuguard.cluster import diff, templates
from gpuguard.explain import doctor
from gpuguard.explain.findings.base import Inspection
from gpuguard.rollout.fleet import Fleet
from gpuguard.vendors import nfd
from gpuguard.vendors.amd import names as amd
from gpuguard.vendors.nvidia import names as nvidia
from tests.support import builders, fleets
from tests.support.fleets import DRIVER, PLUGIN
from tests.support.reports import text


def findings(one, check=None):
    snapshot = one.snapshot()
    checkup = doctor.build(Inspection(Fleet(snapshot), fleets.NOW, whole=snapshot.resources))
    text(view.draw, checkup)
    assert all(each.commands for each in checkup.findings if each.level != "ok")
    return [each for each in checkup.findings if each.level != "ok" and check in (None, each.check)]


def run_patch(command, obj):
    patch = json.loads(shlex.split(command)[-1])
    obj.update(jsonpatch.apply_patch(obj, patch) if isinstance(patch, list) else diff.merged(obj, patch))


@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
def test_a_healthy_fleet_has_no_problem(vendor):
    one = fleets.Fleet(*([DRIVER] if vendor == "nvidia" else []), PLUGIN, vendor=vendor)
    one.add_policy()

    assert {each.level for each in findings(one)} == {"advice"}


def test_a_policy_that_evicts_is_named_with_the_command_that_makes_it_wait():
    one = fleets.Fleet(DRIVER, PLUGIN)
    one.add_policy(strategy="Evict")
    (found,) = findings(one, "rollouts")

    run_patch(found.commands[0], one.extra[0])

    assert ("kills running jobs" in found.message, findings(one, "rollouts")) == (True, [])


def test_advice_that_cannot_be_cleared_is_shown_only_on_request():
    snapshot = fleets.Fleet(PLUGIN, vendor="amd").snapshot()
    checkup = doctor.build(Inspection(Fleet(snapshot), fleets.NOW, whole=snapshot.resources))

    assert "image-sync" not in text(view.draw, checkup)
    assert "For 1 standing reminder: gpuguard doctor --all" in text(view.draw, checkup)
    assert "image-sync" in text(functools.partial(view.draw, reminders=True), checkup)


def test_unprotected_daemon_sets_are_listed():
    one = fleets.Fleet(DRIVER, PLUGIN)
    one.daemon_sets[PLUGIN]["spec"]["updateStrategy"] = {"type": "RollingUpdate"}
    one.ignore(DRIVER)

    found = [(each.level, each.items) for each in findings(one, "daemonsets")]

    assert found == [("problem", ("gpu/device-plugin",)), ("advice", ("gpu/driver",))]


@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
def test_two_upgraders_are_a_problem_that_its_command_ends(vendor):
    one = fleets.Fleet(DRIVER if vendor == "nvidia" else PLUGIN, vendor=vendor, upgrader=True)
    assert [each.level for each in findings(one, "upgraders")] == ["advice"]
    one.add_policy()

    (found,) = findings(one, "upgraders")
    run_patch(found.commands[0], one.owner)

    assert found.level == "problem"
    assert not findings(one, "upgraders")


def test_kured_counts_only_on_gpu_nodes():
    one = fleets.Fleet(DRIVER)
    spec = {"template": {"spec": {"containers": [{"name": "main", "image": "kubereboot/kured:1.20"}]}}}
    one.extra.append(builders.made("apps/v1", "DaemonSet", "kured", {"namespace": "kube-system"}, spec=spec))
    assert not findings(one, "upgraders")
    one.extra.append(
        builders.pod("kured-a", "n1", metadata={"ownerReferences": builders.owned_by("DaemonSet", "kured")})
    )

    (found,) = findings(one, "upgraders")

    assert (found.level, found.items) == ("problem", ("n1",))
    assert f'{{"key":"{fleets.GPU}","operator":"DoesNotExist"}}' in found.commands[0]


@pytest.mark.parametrize(
    ("value", "mig", "manager_runs", "restored"),
    [
        ("paused-for-driver-upgrade", None, False, "true"),
        ("custom_paused-for-driver-upgrade", None, False, "custom"),
        ("paused-for-driver-upgrade", None, True, None),
        ("paused-for-mig-change", "pending", False, None),
        ("paused-for-mig-change", "failed", False, "true"),
        ("false", None, False, None),
    ],
)
def test_a_pause_is_orphaned_only_if_nothing_is_going_to_end_it(value, mig, manager_runs, restored):
    one = fleets.Fleet(DRIVER, PLUGIN)
    one.labels |= {nvidia.DEPLOY + PLUGIN: value} | ({nvidia.MIG_STATE: mig} if mig else {})
    if manager_runs:
        one.set(DRIVER, started=None)

    commands = [each.commands[0] for each in findings(one, "pause-labels")]

    assert commands == ([f"kubectl label node n1 --overwrite {nvidia.DEPLOY}{PLUGIN}={restored}"] if restored else [])


def test_what_an_amd_upgrade_left_behind_is_found():
    one = fleets.Fleet(PLUGIN, vendor="amd")
    one.taints.append(amd.UPGRADE_TAINT)
    one.labels[fleets.AMD_VERSION] = ""

    assert [each.commands[0] for each in findings(one, "pause-labels")] == [
        "kubectl taint node n1 amd-gpu-driver-upgrade-",
        f"kubectl label node n1 --overwrite {fleets.AMD_VERSION}=1",
    ]
    one.node["metadata"]["labels"]["gpuguard.io/stage"] = "Unload"
    assert not findings(one, "pause-labels")


@pytest.mark.parametrize(
    "present",
    [[], [{"name": "TOKEN", "value": "hunter2"}], [{"name": "ENABLE_GPU_POD_EVICTION", "value": "true"}]],
)
def test_turning_the_managers_eviction_off_keeps_its_other_variables(present):
    one = fleets.Fleet(DRIVER)
    one.owner["spec"]["driver"]["manager"] = {"env": list(present)}
    assert not findings(one, "driver-manager")
    one.add_policy()

    (found,) = findings(one, "driver-manager")
    run_patch(found.commands[0], one.owner)

    env = one.owner["spec"]["driver"]["manager"]["env"]
    assert env == [
        *(each for each in present if each["name"] == "TOKEN"),
        {"name": "ENABLE_GPU_POD_EVICTION", "value": "false"},
    ]
    assert "hunter2" not in found.commands[0]
    one.template(DRIVER)["spec"]["initContainers"][0]["env"] = env
    assert not findings(one, "driver-manager")


def test_rebuild_on_reboot_names_the_precompiled_image_for_each_kernel():
    one = fleets.Fleet(DRIVER)
    one.template(DRIVER)["spec"]["containers"][0]["image"] = "registry:5000/driver:580.95.05-ubuntu24.04"

    images, cache = findings(one, "rebuilds")

    assert images.items == (f"registry:5000/driver:580-{fleets.KERNEL}-ubuntu24.04 (1 node)",)
    assert cache.commands[0].endswith("buildCache.enabled=true")


@pytest.mark.parametrize(("served", "levels"), [(fleets.KERNEL, []), ("5.15", ["problem"])])
def test_a_kernel_without_a_precompiled_driver_is_a_problem(served, levels):
    one = fleets.Fleet(PLUGIN)
    one.labels[nvidia.DEPLOY + DRIVER] = "true"
    one.add(DRIVER, labels={nvidia.PRECOMPILED: "true"}, selector={nfd.KERNEL: served})

    assert [each.level for each in findings(one, "rebuilds")] == levels
    assert [each.items for each in findings(one, "daemonsets")] == [("gpu/driver",)]


def test_amd_settings_that_survive_an_outage_keep_the_users_tolerations():
    one = fleets.Fleet(PLUGIN, vendor="amd").revise(PLUGIN, tolerate=True)
    own = {"key": "mine", "operator": "Exists"}
    one.owner["spec"]["devicePlugin"] = {"devicePluginTolerations": [own]}

    (found,) = findings(one, "webhook-outage")
    run_patch(found.commands[0], one.owner)

    assert one.owner["spec"]["devicePlugin"] == {
        "devicePluginTolerations": [own, *templates.NODE_DOWN_TOLERATIONS],
        "upgradePolicy": {"upgradeStrategy": "OnDelete"},
    }
    assert not findings(one, "webhook-outage")
    assert "image_pull_with_sync_fs" in findings(one, "image-sync")[0].commands[0]


def test_what_slipped_past_admission_is_a_problem():
    one = fleets.Fleet(DRIVER, upgrader=True)
    one.owner["spec"]["driver"]["upgradePolicy"] |= {"podDeletion": {}, "maxUnavailable": 0}
    one.add_policy(maxUnavailable=0)

    assert {(each.check, each.level) for each in findings(one)} >= {("rules", "problem"), ("rollouts", "problem")}
