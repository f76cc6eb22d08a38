"""The driver that is loaded may not be the one that a pod or a label asks for."""

import copy

import pytest

from gpuguard.basics import objects
from gpuguard.cluster import adoption
from gpuguard.explain import drivers, node, status
from gpuguard.explain.findings.base import Inspection
from gpuguard.explain.reasons import Evidence
from gpuguard.operands import restarts
from gpuguard.rollout import fleet as rollouts
from gpuguard.rollout.drivers import needs
from gpuguard.rollout.drivers.base import NOT_LOADED
from gpuguard.vendors import VENDORS
from tests.support.fleets import AMD_VERSION, DRIVER, NOW, PLUGIN, Fleet
from tests.support.reports import diagnosed


def reported(fleet):
    [driver] = drivers.on(fleet.view())
    return driver.version, driver.outdated, driver.ready


def needed(fleet):
    return [need.revision or need.runs for need in needs.on_node(fleet.view(), refreshing=True)]


def problems(fleet):
    findings = diagnosed(rollouts.Fleet(fleet.snapshot()))
    return " ".join(each.message for each in findings if (each.check, each.level) == ("drivers", "problem"))


def told(fleet):
    whole = rollouts.Fleet(fleet.snapshot())
    return node.why(Inspection(whole, NOW), whole.snapshot.node("n1"), Evidence()).reasons


def replaced_under_a_job(image="2", restarts=3, job_started=NOW - 1000):
    fleet = Fleet(DRIVER).run_job(started=job_started)
    if image:
        fleet.revise(DRIVER, image=image).revisions[-1]["metadata"]["creationTimestamp"] = objects.timestamp(NOW - 500)
    return fleet.start(DRIVER, started=None, created=NOW - 100, restarts=restarts)


def test_a_job_that_holds_the_old_module_is_named_and_its_node_still_needs_the_drain():
    fleet = replaced_under_a_job()
    assert reported(fleet) == ("1", True, False)
    assert needed(fleet) == ["r0"]
    assert "gpu/job holds the old module" in fleet.view().outage
    assert "a job holds the old module" in problems(fleet)
    assert any("driver:1 -> driver:2" in change for reason in told(fleet) for change in reason.changes)


def test_a_manager_that_has_yet_to_fail_may_need_no_drain():
    fleet = replaced_under_a_job(restarts=0)
    assert reported(fleet) == ("1", True, False)
    assert needed(fleet) == []


@pytest.mark.parametrize("fleet", [replaced_under_a_job(image=None), replaced_under_a_job(job_started=NOW - 200)])
def test_no_job_is_drained_unless_its_module_is_known_to_be_outdated(fleet):
    assert needed(fleet) == []
    assert "gpu/job holds the old module" in fleet.view().outage


def test_the_pin_knows_what_a_job_that_started_after_the_change_runs_on():
    fleet = replaced_under_a_job(job_started=NOW - 200)
    fleet.add_policy()
    fleet.extra[-1]["status"] = {
        "pins": [{"source": "gpu/driver", "uid": "uid-driver", "proven": "r0", "joining": "r0"}]
    }
    assert needed(fleet) == ["r0"]


@pytest.mark.parametrize(
    ("image", "job", "report", "need"),
    [
        ("amdgpu:os-1", True, ("1", True, False), ["1"]),
        ("amdgpu:os-1", False, ("1", True, False), []),
        ("amdgpu:os-6.8-2-rc", True, ("2-rc", False, True), []),
        (None, False, (NOT_LOADED, False, False), []),
    ],
    ids=["held", "being replaced", "loaded", "unloaded"],
)
def test_amd_reports_the_module_and_not_the_label(image, job, report, need):
    fleet = Fleet(PLUGIN, vendor="amd")
    fleet.labels[AMD_VERSION] = fleet.owner["spec"]["driver"]["version"] = "2-rc"
    fleet.module_image = image
    if job:
        fleet.run_job()
    assert (reported(fleet), needed(fleet)) == (report, need)
    assert ("gpu/job holds the old module" in (fleet.view().outage or "")) == bool(need)


def orphaned(namespace="gpu"):
    """The old pod and its revision have no owner, and the new DaemonSet's pod cannot be scheduled beside it."""
    fleet = Fleet(DRIVER, PLUGIN)
    fleet.pods["orphan"] = orphan = copy.deepcopy(fleet.pods[DRIVER])
    orphan["metadata"] |= {"name": "orphan", "uid": "orphan", "namespace": namespace}
    for each in (orphan, fleet.revisions[0]):
        each["metadata"]["labels"]["app.kubernetes.io/component"] = "nvidia-driver"
        del each["metadata"]["ownerReferences"]
    fleet.revise(DRIVER, image="2").start(DRIVER, started=None)
    pinned = {"nodeSelectorTerms": [{"matchFields": [{"key": "metadata.name", "values": ["n1"]}]}]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": pinned}}
    fleet.pods[DRIVER]["spec"] |= {"nodeName": None, "affinity": affinity}
    return fleet


def test_an_orphan_is_the_driver_that_runs_and_its_heir_finds_it_outdated():
    fleet = orphaned()
    assert (reported(fleet), needed(fleet)) == (("1", True, True), ["r0"])
    assert (fleet.view().outage, fleet.view().workloads) == (None, ())
    assert "Restart" not in [reason.topic for reason in told(fleet)]


def test_an_orphan_with_no_heir_yet_is_still_reported():
    fleet = orphaned()
    del fleet.daemon_sets[DRIVER], fleet.pods[DRIVER]
    assert reported(fleet) == ("1", False, True)
    assert (fleet.view().outage, fleet.view().workloads) == (None, ())
    assert "orphaned" in problems(fleet)
    assert "orphaned" in status.build(Inspection(rollouts.Fleet(fleet.snapshot()), 0)).notices[0].message


def test_being_orphaned_is_no_restart():
    between = orphaned()
    del between.daemon_sets[DRIVER], between.pods[DRIVER]
    trace = None
    for fleet in (orphaned(), between, orphaned()):
        trace, restart, _ = restarts.follow(trace, fleet.view(), VENDORS["nvidia"], NOW)
        assert restart is None


def test_promise_10_a_tenant_s_pod_is_no_orphan():
    assert not orphaned("team").view().orphans


@pytest.mark.parametrize(("gpus", "in_service"), [("8", True), ("0", False)])
def test_without_the_operator_s_driver_a_node_is_in_service_only_if_it_has_gpus(gpus, in_service):
    fleet = Fleet(PLUGIN)
    fleet.node["status"]["allocatable"] = {"nvidia.com/gpu": gpus}
    assert (fleet.view().outage is None) is in_service
    assert (not problems(fleet)) is in_service


def test_a_pod_that_was_restarted_is_adopted_when_the_template_loses_the_annotation():
    fleet = Fleet(DRIVER)
    fleet.template(DRIVER)["metadata"]["annotations"] = {"kubectl.kubernetes.io/restartedAt": "2027-01-01T00:00:00Z"}
    assert needed(fleet.revise(DRIVER)) == ["r0"]
    del fleet.start(DRIVER).template(DRIVER)["metadata"]["annotations"]
    assert needed(fleet.revise(DRIVER, chart="2")) == []
    patch = adoption.pod_patch(fleet.pods[DRIVER], fleet.daemon(DRIVER))
    assert patch["metadata"]["labels"]["controller-revision-hash"] == "r2"
