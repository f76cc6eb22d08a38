"""Where ordinary events meet, the views still agree with each other and with the fleet."""

import pytest

from gpuguard.basics import objects
from gpuguard.cli.views import plan as plan_view
from gpuguard.cluster import diff
from gpuguard.cluster.authors import Author
from gpuguard.explain import doctor, node, reasons, status
from gpuguard.explain.findings.base import Inspection
from gpuguard.explain.reasons import Evidence
from gpuguard.operands.restarts import Cause
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.scheduler import obstacles
from tests.support import builders, fleets
from tests.support.amd_model import AmdModel
from tests.support.fleets import DRIVER, NOW
from tests.support.model import run_until
from tests.support.reports import diagnosed, fleet, fleet_of, planned, prose
from tests.unit.reports.test_findings import degraded, governed, looked_at
from tests.unit.reports.test_why import reason, restarted
from tests.unit.rollout.test_skip import halted, skip


def condition(model, kind, policy=None):
    policies = fleet(model).policies
    return next(each for each in policies[policy or min(policies)].status.conditions if each.type == kind)


def test_promise_8_a_webhook_that_is_down_shows_in_every_view_and_to_a_viewer():
    snapshot = governed().snapshot()
    inspection = Inspection(Fleet(snapshot), NOW, webhook_trouble="no pod is ready")
    answers = node.why(inspection, snapshot.node("n1"), Evidence()).reasons

    assert status.build(inspection).problems == 1
    assert any("no write is checked" in each.message for each in answers)
    assert not doctor.build(inspection, [doctor.result("webhook", "skipped", "not checked")]).healthy
    assert doctor.build(inspection, [doctor.result("webhook", "ok", "a dry run got through")]).healthy


@pytest.mark.parametrize(("missed", "expected"), [(1, "NoProblemFound"), (2, "WebhookDown")])
def test_a_policy_is_degraded_once_the_webhook_has_missed_two_probes(missed, expected):
    snapshot = governed().snapshot()
    snapshot.missed_probes = missed

    assert degraded(looked_at(snapshot)).reason == expected


@pytest.mark.parametrize(
    ("minutes", "is_cordoned", "expected"),
    [(5, False, "NoProblemFound"), (60, False, "NodeDown"), (60, True, "NoProblemFound")],
)
def test_a_node_that_stays_down_is_a_problem_until_someone_cordons_it(minutes, is_cordoned, expected):
    one = governed()
    one.power_off()
    since = objects.timestamp(NOW - 60 * minutes)
    one.taints.append({"key": "node.kubernetes.io/unreachable", "effect": "NoExecute", "timeAdded": since})
    one.node["spec"]["unschedulable"] = is_cordoned
    snapshot = looked_at(one.snapshot())

    assert degraded(snapshot).reason == expected
    assert doctor.build(Inspection(Fleet(snapshot), NOW)).healthy == (expected == "NoProblemFound")


def test_a_policy_is_not_ready_while_its_node_lies_failed_under_an_older_one():
    model, hosts = halted()
    model.patch(hosts[0], {"metadata": {"labels": {"cve": "urgent"}}})
    newer = builders.policy("urgent", nodeSelector={"matchLabels": {"cve": "urgent"}})
    newer["metadata"]["creationTimestamp"] = objects.timestamp(model.now + 60)
    model.snapshot.put(newer)
    model.reconcile()

    ready = condition(model, "Ready", "urgent")
    assert (ready.status, ready.reason) == ("False", "Shadowed")


def test_a_ready_policy_owns_up_to_the_outdated_nodes_that_it_skips():
    model = fleet_of(2, {})
    model.patch(model.hosts["n1"], {"metadata": {"labels": {"gpuguard.io/skip": "true"}}})

    assert model.run() == "Complete"
    assert condition(model, "Ready").message == "every node is up to date, except the skipped n1"


def test_a_policy_is_progressing_while_any_of_its_rollouts_is():
    model = fleet_of(2, {"reboot": "Never", "strategy": "Auto"}, busy=[0, 1])
    model.request_reboot(model.hosts["n0"])
    for _ in range(3):
        model.reconcile()
        model.tick()

    assert sorted(each.status.phase for each in fleet(model).active) == ["Blocked", "Waiting"]
    assert (condition(model, "Progressing").status, condition(model, "Progressing").reason) == ("True", "Waiting")
    assert (condition(model, "Stalled").status, condition(model, "Stalled").reason) == ("True", "Blocked")


def test_the_plan_of_a_halted_rollout_advises_no_larger_budget():
    model = fleet_of(3, {"maxUnavailable": 1, "strategy": "Auto"}, busy=[2])
    model.hosts["n0"].broken = True
    assert model.run(hours=2) == "Halted"

    shown = prose(plan_view.draw, planned(model.snapshot, model.now))

    assert "n1: the rollout is halted" in shown
    assert "maxUnavailable" not in shown
    assert "the others go on" not in shown


def test_nobody_else_is_blamed_for_the_cordon_of_a_skipped_node():
    model, hosts = halted()
    skip(model, hosts[0])

    kinds = [each.kind for each in diagnosed(fleet(model), model.now) if hosts[0].name in each.items]
    assert "Skipped" in kinds
    assert "TakenByAnother" not in kinds


@pytest.mark.parametrize("policy", [{"approval": "Manual"}, {"paused": True}])
def test_an_image_that_nobody_has_pulled_yet_blocks_no_node_of_a_rollout_that_stands_still(policy):
    model = AmdModel()
    model.add_node("n0")
    model.add_policy(policy)
    model.change_module("595")
    model.reconcile()

    assert model.rollout.status.blocked == ()
    assert "is not known to exist" in obstacles.first(fleet(model), model.rollout, model.snapshot.node("n0"))


@pytest.mark.parametrize(("trouble", "command"), [("ErrImagePull", "describe"), ("CrashLoopBackOff", "logs")])
def test_nobody_is_sent_to_the_log_of_a_driver_that_could_not_be_pulled(trouble, command):
    model = fleet_of(1, {})
    host = model.hosts["n0"]
    host.broken = True
    run_until(model, host, "Load")
    model.tick()
    waiting = {"name": "main", "state": {"waiting": {"reason": trouble}}}
    model.snapshot.put(builders.patched(model.driver_of(host), {"status": {"containerStatuses": [waiting]}}))
    model.now += 3600
    model.reconcile()

    assert f"({trouble}); see kubectl {command} " in model.rollout.status.halt


def restart_of(one, changed):
    """What `why` makes of the Event about a restart that followed an edit, a minute ago."""
    one.start(DRIVER, created=NOW - 60)
    note = f"The NVIDIA driver restarted: DaemonSet driver changed ({changed})"
    authors = {"uid-cluster-policy": Author("someone-later", NOW - 10), "uid-driver": Author("operator", NOW - 100)}
    evidence = Evidence(events=[restarted(NOW - 60, note) | {"action": Cause.CHANGE}], authors=authors)
    snapshot = one.snapshot()
    return reason(node.why(Inspection(Fleet(snapshot), NOW), snapshot.node("n1"), evidence), "Restart")


def test_a_restart_is_not_blamed_on_a_revision_that_the_node_never_ran():
    one = fleets.Fleet(DRIVER)
    [first] = (each["image"] for each in one.template(DRIVER)["spec"]["containers"])
    one.revise(DRIVER, image="never-ran").revise(DRIVER, image="3")

    answer = restart_of(one, f"image: {first} -> 3")

    assert first in answer.message
    assert "never-ran" not in str(answer.changes)


def test_a_restart_is_not_blamed_on_whoever_wrote_afterwards():
    one = fleets.Fleet(DRIVER).revise(DRIVER, image="2")

    answer = restart_of(one, diff.summary(reasons.last_differences(one.daemon(DRIVER))))

    assert answer.changes
    assert [each.manager for each in answer.writers] == ["operator"]
