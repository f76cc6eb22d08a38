"""Telling an operator's upgrade from its restart."""

import pytest

from gpuguard.basics import objects
from gpuguard.cluster import handover
from gpuguard.explain import policy_status
from gpuguard.operands import refresh
from gpuguard.operands.permits import Permits
from gpuguard.rollout.fleet import Fleet
from gpuguard.sandbox.install import CHART
from gpuguard.vendors import VENDORS
from tests.support import fleets
from tests.support.fleets import NOW
from tests.support.reports import diagnosed

# Its pods' names keep only two characters of the ReplicaSet's hash.
LONG = "amd-gpu-operator-gpu-operator-charts-controller-manager"


def replica_set(suffix, revision, pods, deployment="op", created=NOW - 60, scaled=None, wanted=None):
    metadata = {
        "name": f"{deployment}-{suffix}",
        "namespace": "gpu",
        "labels": {"pod-template-hash": suffix},
        "annotations": {"deployment.kubernetes.io/revision": str(revision)},
        "creationTimestamp": objects.timestamp(created),
        "managedFields": [{"time": objects.timestamp(scaled or created), "fieldsV1": {"f:spec": {}}}],
    }
    spec = {"replicas": pods if wanted is None else wanted}
    return {"kind": "ReplicaSet", "metadata": metadata, "spec": spec, "status": {"replicas": pods}}


def judged(sets, holder=None, acquired=NOW - 1000):
    lease = {"spec": {"holderIdentity": f"{holder}_id", "acquireTime": objects.timestamp(acquired)}} if holder else None
    return handover.find(VENDORS["nvidia"], sets, lease, "10m", NOW)


OLD, RETIRED, NEW = replica_set("old", 9, 1), replica_set("old", 9, 0), replica_set("new", 10, 1)
ALIKE = [replica_set("66a", 1, 0, LONG, NOW - 2000), replica_set("66b", 2, 1, LONG)]

CASES = {
    "no Deployment": ([], None, False),
    "at rest": ([OLD], "op-old-aaaaa", False),
    "restarted, and the gone pod still has the Lease": ([replica_set("old", 9, 0, wanted=1)], "op-old-aaaaa", False),
    "the new pod is starting": ([NEW, OLD], "op-old-aaaaa", True),
    "the new pod cannot be created": ([OLD, replica_set("new", 10, 0, wanted=1)], "op-old-aaaaa", True),
    "the Lease has yet to run out": ([RETIRED, NEW], "op-old-aaaaa", True),
    "the same, with no history kept": ([NEW], "op-old-aaaaa", True),
    "the new one leads": ([RETIRED, NEW], "op-new-bbbbb", False),
    "rolled back before it led": ([replica_set("old", 11, 1), replica_set("new", 10, 0)], "op-old-aaaaa", False),
    "rolled back after it led": ([replica_set("old", 11, 1), replica_set("new", 10, 0)], "op-new-bbbbb", True),
    "scaled to nothing on purpose": ([RETIRED, replica_set("new", 10, 0)], "op-old-aaaaa", False),
    "no election, and both run": ([OLD, NEW], None, True),
    "no election, and the old one is gone": ([RETIRED, NEW], None, False),
    "on the host's network, so named after its node": ([RETIRED, NEW], "node-1", False),
    "a long name, and the old one leads": ([replica_set("77c", 1, 0, LONG), ALIKE[1]], f"{LONG}-77aaaaa", True),
    "a long name, and the new one leads": ([replica_set("77c", 1, 0, LONG), ALIKE[1]], f"{LONG}-66aaaaa", False),
}


@pytest.mark.parametrize(("sets", "holder", "waits"), CASES.values(), ids=CASES)
def test_only_a_new_template_that_does_not_lead_yet_is_awaited(sets, holder, waits):
    assert bool(judged(sets, holder)) == waits


@pytest.mark.parametrize(("acquired", "waits"), [(NOW - 1000, True), (NOW - 10, False)])
def test_the_leases_age_decides_between_pods_that_are_named_alike(acquired, waits):
    assert bool(judged(ALIKE, f"{LONG}-66aaaaa", acquired)) == waits


@pytest.mark.parametrize(("scaled", "level"), [(NOW - 599, "advice"), (NOW - 601, "problem")])
def test_an_operator_that_does_not_come_becomes_a_problem_counted_from_its_scaling_up(scaled, level):
    found = judged([OLD, replica_set("new", 10, 1, created=NOW - 86400, scaled=scaled)])
    snapshot = fleets.Fleet(fleets.DRIVER).snapshot()

    (finding,) = (f for f in diagnosed(Fleet(snapshot), handovers=[found]) if f.check == "rollouts")

    assert finding.level == level
    assert finding.commands == ("kubectl describe pods -n gpu -l pod-template-hash=new",)


@pytest.mark.parametrize("vendor", VENDORS)
def test_an_operator_is_looked_for_only_beside_its_daemon_sets(vendor):
    snapshot = fleets.Fleet(fleets.PLUGIN, vendor=vendor).snapshot()

    assert list(handover.places(snapshot)) == [(VENDORS[vendor], "gpu")]


@pytest.mark.parametrize(
    ("later", "governed", "upgrader", "ready", "replaced"),
    [
        (-30, True, False, True, False),
        (300, True, False, True, False),
        (301, True, False, True, True),
        (0, False, False, True, True),
        (0, True, True, True, True),
        (0, True, False, False, True),
    ],
)
def test_a_working_operand_that_changed_with_the_driver_is_left_to_the_drain(
    later, governed, upgrader, ready, replaced
):
    fleet = fleets.Fleet(fleets.DRIVER, fleets.PLUGIN, upgrader=upgrader).set(fleets.PLUGIN, ready=ready)
    for name, at in ((fleets.DRIVER, NOW), (fleets.PLUGIN, NOW + later)):
        fleet.revise(name, image="2").revisions[-1]["metadata"]["creationTimestamp"] = objects.timestamp(at)
    if governed:
        fleet.add_policy()

    step = refresh.step(fleet.view(), (), permit=Permits(Fleet(fleet.snapshot()), NOW).on(fleet.view()))

    assert (bool(step.replace), bool(step.wait)) == (replaced, not replaced)


@pytest.mark.parametrize("before", ["Settling", "UpToDate"])
def test_a_policy_keeps_its_readiness_while_a_rewritten_template_has_no_revision(before):
    fleet = fleets.Fleet(fleets.DRIVER)
    fleet.add_policy()
    ready = {"type": "Ready", "status": str(before == "UpToDate"), "reason": before, "message": ""}
    fleet.extra[0]["status"] = {"conditions": [ready | {"lastTransitionTime": objects.timestamp(NOW)}]}
    fleet.template(fleets.DRIVER)["spec"]["hostPID"] = True
    view = Fleet(fleet.snapshot())

    conditions = policy_status.status(view, view.policies["mine"], NOW).conditions

    assert next(each.reason for each in conditions if each.type == "Ready") == before


@pytest.mark.parametrize("role", ["controller", "viewer"])
@pytest.mark.parametrize("vendor", VENDORS.values(), ids=VENDORS)
def test_the_chart_lets_us_read_each_operators_lease(vendor, role):
    assert vendor.operator_lease in (CHART / "templates" / "rbac" / f"{role}.yaml").read_text()
