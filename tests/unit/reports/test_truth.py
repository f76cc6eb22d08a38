"""No view says that all is well when it is not, blames the wrong thing, or suggests a useless command."""

from types import SimpleNamespace

import pytest
from prometheus_client import REGISTRY

from gpuguard.api import names
from gpuguard.api.record import Stage
from gpuguard.basics import objects
from gpuguard.cli.views import plan as plan_view
from gpuguard.cli.views import status as status_view
from gpuguard.cli.views import why as why_view
from gpuguard.cluster import cordons
from gpuguard.controller.rollout.visits import Visits
from gpuguard.explain import daemon_set, policy_status, status
from gpuguard.explain import node as node_report
from gpuguard.explain.findings.base import Inspection
from gpuguard.explain.reasons import Evidence
from gpuguard.operands import uninstall
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.node import stages
from gpuguard.rollout.node.instructions import for_node
from gpuguard.rollout.node.visit import Visit
from gpuguard.rollout.state import journal
from gpuguard.rollout.state.steps import Instructions
from gpuguard.vendors.nvidia import names as nvidia
from tests.support import builders, fleets
from tests.support.fleets import DRIVER, NOW, PLUGIN
from tests.support.model import run_until
from tests.support.reports import diagnosed, fleet, fleet_of, planned, prose
from tests.unit.rollout.test_loaded import orphaned


def shadowed():
    """An older policy waits for the job on n0, which a newer one selects too."""
    model = fleet_of(2, {"strategy": "WhenIdle"}, busy=[0])
    model.patch(model.hosts["n0"], {"metadata": {"labels": {"cve": "urgent"}}})
    newer = builders.policy("urgent", nodeSelector={"matchLabels": {"cve": "urgent"}})
    newer["metadata"]["creationTimestamp"] = objects.timestamp(model.now + 60)
    return model, newer


def test_a_policy_is_not_ready_while_an_older_one_has_its_outdated_nodes():
    model, newer = shadowed()
    model.snapshot.put(newer)
    model.reconcile()

    state = fleet(model).policies["urgent"].status
    [ready] = (each for each in state.conditions if each.type == "Ready")
    assert (state.outdated, ready.status, ready.reason) == (1, "False", "Shadowed")

    model.finish(model.jobs["job0"])
    assert model.run() == "Complete"
    assert fleet(model).policies["urgent"].status.conditions[0].status == "True"


def test_doctor_names_a_node_that_is_down_and_one_that_has_failed():
    model = fleet_of(3, {"maxUnavailable": 2})
    model.hosts["n0"].broken = True
    model.set_ready(model.hosts["n2"], False)
    assert model.run() == "Halted"

    found = [(each.level, each.items) for each in diagnosed(fleet(model)) if each.check == "drivers"]
    assert found == [("problem", ("n0",)), ("advice", ("n2",))]


def test_plan_warns_of_a_new_policy_whose_nodes_follow_an_older_one():
    model, newer = shadowed()
    del newer["metadata"]["uid"]
    assert any("older policy" in note for note in planned(model.snapshot, model.now, newer).notes)


def test_a_rollout_in_which_no_node_can_start_has_no_finish_time():
    model = fleet_of(2, {"strategy": "Evict"}, busy=[0, 1])
    plan = planned(model.snapshot, model.now, refusals={"n0": "a budget", "n1": "a budget"})
    assert not plan.rollouts[0].waves
    assert plan.rollouts[0].bills[0].seconds is None
    assert "Finish about" not in prose(plan_view.draw, plan)


@pytest.mark.parametrize(
    ("values", "field"),
    [
        ({"cdi": {"nriPluginEnabled": True}}, "cdi"),
        ({"sandboxWorkloads": {"enabled": True, "defaultWorkload": "vm-passthrough"}}, "sandboxWorkloads"),
        ({"gds": {"enabled": True}}, "gds"),
        ({"operator": {"runtimeClass": "other", "version": "v1"}}, "runtimeClass"),
    ],
)
def test_plan_shows_the_edit_in_each_section_of_the_values(values, field):
    model = fleet_of(1, {}, version=None)
    [edit] = planned(model.snapshot, model.now, {"driver": {"version": "580"}, **values}).edits
    assert field in " ".join(edit.changes)
    assert "v1" not in " ".join(edit.changes)


@pytest.mark.parametrize(("has_driver", "is_out"), [(True, True), (False, False)])
def test_the_upgraders_label_counts_only_where_the_operator_runs_a_driver(has_driver, is_out):
    one = fleets.Fleet(*([DRIVER] if has_driver else []), PLUGIN, upgrader=True)
    one.owner["spec"]["driver"]["enabled"] = has_driver
    one.labels[nvidia.UPGRADE_STATE] = "validation-required"
    assert (one.view().outage is not None) == is_out


def test_doctor_does_not_advise_switching_an_upgrader_off_in_mid_upgrade():
    one = fleets.Fleet(DRIVER, PLUGIN, upgrader=True)
    one.add_policy()

    def advised():
        found = diagnosed(Fleet(one.snapshot()))
        return " ".join(command for each in found for command in each.commands)

    assert "autoUpgrade" in advised()
    one.labels[nvidia.UPGRADE_STATE] = "pod-restart-required"
    assert "autoUpgrade" not in advised()


def test_a_row_for_several_nodes_says_whose_job_it_names():
    model = fleet_of(6, {"strategy": "WhenIdle", "maxWaiting": 0}, busy=range(6))
    model.reconcile()
    assert "n0, for one: waiting for" in prose(status_view.draw, status.build(Inspection(fleet(model), model.now)))


def test_status_does_not_suggest_itself():
    model = fleet_of(1, {"canary": {"soak": "1h"}})
    model.run(hours=0.5)
    shown = prose(status_view.draw, status.build(Inspection(fleet(model), model.now)))
    assert "must stay healthy" in shown
    assert "gpuguard status" not in shown


@pytest.mark.parametrize("key", [names.REBOOT_SEEN, cordons.BY_DRIVER_MANAGER, names.FENCE_MADE_WAY])
def test_an_uninstall_takes_our_notes_off_a_node(key):
    one = fleets.Fleet(DRIVER)
    one.node["metadata"]["annotations"] = {key: objects.timestamp(NOW), names.REBOOT_REQUESTED: "theirs"}
    assert uninstall.is_marked(one.view())
    left = builders.patched(one.node, uninstall.farewell_patch(one.view()))
    assert objects.annotations(left) == {names.REBOOT_REQUESTED: "theirs"}


def test_why_explains_a_daemon_set_whose_predecessor_left_an_orphan():
    one = orphaned()
    snapshot = one.snapshot()
    daemon = snapshot.daemons[objects.uid(one.daemon_sets[DRIVER])]
    why = daemon_set.why(Inspection(Fleet(snapshot), NOW), daemon, Evidence())
    [outdated] = (each for each in why.reasons if each.topic == "Outdated")
    assert "orphaned pods on n1" in outdated.message
    assert outdated.changes


async def test_a_stage_is_timed_even_if_it_ends_with_no_event():
    model = fleet_of(1, {})
    run_until(model, model.hosts["n0"], "Verify")
    node = model.snapshot.node("n0")
    step = Visit(node, journal.read(node), Instructions(), model.now).enter(Stage.RELEASE)

    async def patch_node(node, patch):
        return builders.patched(node.obj, patch)

    def timed():
        return REGISTRY.get_sample_value("gpuguard_node_stage_duration_seconds_count", {"stage": "Verify"})

    before = timed()
    visits = Visits(SimpleNamespace(clock=lambda: model.now, patch_node=patch_node), None, None)
    await visits._write(step, node, model.now)
    assert timed() == before + 1


@pytest.mark.parametrize(
    ("upgrader", "has_policy", "said"),
    [
        (True, False, "jobs are unprotected"),
        (True, True, "own upgrader is on"),
        (False, True, None),
        (False, False, None),
    ],
)
def test_status_doctor_and_why_tell_of_the_same_findings(upgrader, has_policy, said):
    one = fleets.Fleet(DRIVER, PLUGIN, upgrader=upgrader)
    if has_policy:
        one.add_policy()
    whole = Fleet(one.snapshot())
    views = [
        status.build(Inspection(whole, NOW)).notices,
        [each for each in diagnosed(whole) if each.check == "upgraders" and each.level != "ok"],
        [
            each
            for each in node_report.why(Inspection(whole, NOW), whole.nodes[0], Evidence()).reasons
            if each.topic == "Unprotected"
        ],
    ]
    for shown in views:
        assert [said in each.message for each in shown] == ([True] if said else [])


def test_why_does_not_suggest_itself():
    one = fleets.Fleet(DRIVER, PLUGIN, upgrader=True)
    one.add_policy()
    one.labels[nvidia.UPGRADE_STATE] = "pod-restart-required"
    whole = Fleet(one.snapshot())
    shown = prose(why_view.draw, node_report.why(Inspection(whole, NOW), whole.nodes[0], Evidence()))
    assert "would strand" in shown
    assert "gpuguard why n1" not in shown


def test_a_node_that_dies_while_its_driver_loads_is_not_blamed_on_the_driver_and_can_be_skipped():
    model = fleet_of(2, {})
    model.hosts["n0"].broken = True
    run_until(model, model.hosts["n0"], "Load")
    model.set_ready(model.hosts["n0"], False)
    model.reconcile()
    dead = model.snapshot.node("n0")
    waiting = stages.decide(fleet(model), dead, for_node(fleet(model), dead, model.now, 0), model.now)
    assert waiting.reason.startswith(
        f"the node is not ready, and its stage times out at {objects.timestamp(waiting.until)}"
    )
    assert model.run() == "Halted"

    why = node_report.why(Inspection(fleet(model), model.now), model.snapshot.node("n0"), Evidence())
    [failed] = (each for each in why.reasons if each.topic == "Failed")

    assert "Load timed out: the node is not ready" in failed.message
    assert failed.commands[-1] == "gpuguard rollout skip n0"
    assert not any("logs" in command for command in failed.commands)


def test_a_skipped_node_says_how_to_bring_it_back():
    one = fleets.Fleet(DRIVER, PLUGIN)
    one.labels[names.SKIP] = "true"
    one.taints.append(names.SKIP_TAINT)

    shown = prose(status_view.draw, status.build(Inspection(Fleet(one.snapshot()), NOW)))

    assert "$ kubectl uncordon n1 Then: $ kubectl label node n1 gpuguard.io/skip-" in shown


def test_a_policy_is_not_ready_while_a_node_is_in_flight_for_a_rollout_that_is_gone():
    model = fleet_of(1, {})
    run_until(model, model.hosts["n0"], "Verify")
    model.snapshot.update(model.rollout.obj, None)

    state = policy_status.status(fleet(model), fleet(model).policies["default"], model.now)

    assert (state.conditions[0].type, state.conditions[0].status) == ("Ready", "False")
    assert "n0" in state.message


def test_no_time_is_promised_while_a_node_in_flight_is_down():
    def seconds_left():
        return status.build(Inspection(Fleet(model.snapshot), model.now)).rollouts[0].seconds_remaining

    model = fleet_of(3, {})
    run_until(model, model.hosts["n1"], Stage.LOAD)
    assert seconds_left()
    model.set_ready(model.hosts["n1"], False)
    assert seconds_left() is None
