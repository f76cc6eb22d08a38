"""Operands obey the policy: pauses and windows for all, and approval, canaries and the test for the toolkit."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuguard.api import names
from gpuguard.api.record import Phase
from gpuguard.explain import policy_status
from gpuguard.operands import toolkit_records
from gpuguard.rollout.fleet import Fleet
from tests.support import builders
from tests.support.fleets import PLUGIN, TOOLKIT
from tests.support.model import Job, interrupt_in
from tests.support.toolkit_model import A_DAY, GPU_TEST, NEW, NEWER, OLD, TEST, ToolkitModel

FIRST = "default-toolkit-1"
AT_NOON = [{"start": "12:00", "end": "13:00"}]  # The model's day begins at midnight.


def changed(nodes=3, **spec):
    model = ToolkitModel(nodes, **spec)
    model.change(TOOLKIT, NEW)
    return model


def state(model, policy="default"):
    return model.toolkit_rollout(policy).status


def conditions(model):
    policy = Fleet(model.snapshot).policies["default"]
    return {each.type: each.reason for each in policy.status.conditions if each.status == "True"}


def halted(**spec):
    model = changed(**spec)
    model.bad.add(NEW)
    model.pass_minutes(15)
    assert state(model).phase == Phase.HALTED
    return model


def test_a_toolkit_goes_node_by_node_under_running_jobs_and_each_node_is_tested():
    model = changed(verify=TEST)
    model.add_job(Job("train"), model.nodes[:1])
    model.on_start = lambda host: pytest.fail(f"{host.name} was taken out")
    model.pass_minutes(10)

    assert (state(model).phase, state(model).progress, model.evictions) == (Phase.COMPLETE, "3/3", 0)
    assert model.restarts == [(name, TOOLKIT, NEW) for name in ("n1", "n0", "n2")]  # An idle node goes first.
    assert model.tested == ["n1", "n0", "n2"]
    assert conditions(model) == {"Ready": "UpToDate"}
    assert model.versions() == [NEW] * 3 == [model.recreate(host) for host in model.nodes]


@pytest.mark.parametrize(("operand", "version"), [(TOOLKIT, NEW), (PLUGIN, "p2")])
@pytest.mark.parametrize(
    ("hold", "release"),
    [
        ({"paused": True}, lambda model: model.edit("default", paused=False)),
        ({"windows": AT_NOON}, lambda model: setattr(model, "now", model.now + A_DAY / 2 - 1800)),
        ({"maxUnavailable": 0}, lambda model: model.edit("default", maxUnavailable=1)),
    ],
    ids=["paused", "window closed", "policy invalid"],
)
def test_no_operand_is_replaced_while_the_policy_holds(operand, version, hold, release):
    model = ToolkitModel(**hold)
    model.change(operand, version)
    model.pass_minutes(30)
    assert not model.restarts

    release(model)
    model.pass_minutes(10)
    assert model.versions(operand) == [version] * 3


@pytest.mark.parametrize(("hold", "is_repaired"), [({"windows": AT_NOON}, True), ({"paused": True}, False)])
def test_a_pod_that_is_down_anyway_waits_for_a_pause_but_not_for_a_window(hold, is_repaired):
    model = ToolkitModel(**hold)
    model._put(model.nodes[0], builders.patched(model.pod_of(model.nodes[0], PLUGIN), {"status": {"conditions": []}}))
    model.change(PLUGIN, "p2")
    model.pass_minutes(5)
    assert model.restarts == [("n0", PLUGIN, "p2")] * is_repaired


def test_an_unapproved_toolkit_reaches_neither_a_recreated_pod_nor_a_joining_node():
    model = changed(approval="Manual")
    assert model.recreate(model.nodes[0]) == OLD  # Even before the controller has seen the change.
    model.pass_minutes(5)
    model.join("late")

    assert state(model).phase == Phase.AWAITING_APPROVAL
    assert state(model).commands == (f"gpuguard rollout approve {FIRST}",)
    assert (model.recreate(model.nodes[1]), model.versions()) == (OLD, [OLD] * 4)
    assert conditions(model) == {}

    model.edit(FIRST, approved=True)
    model.pass_minutes(10)
    assert model.versions() == [NEW] * 4


def test_an_approval_is_for_one_change():
    model = changed(approval="Manual", canary={"soak": "1h"})
    model.reconcile()
    model.edit(FIRST, approved=True)
    model.pass_minutes(5)
    model.change(TOOLKIT, NEWER)
    model.pass_minutes(90)
    assert (state(model).phase, model.versions()) == (Phase.AWAITING_APPROVAL, [NEW, OLD, OLD])


def test_a_canary_of_each_kind_soaks_before_the_rest_and_before_joining_nodes():
    model = ToolkitModel(canary={"soak": "1h"})
    model.join("v100", model="V100")
    model.change(TOOLKIT, NEW)
    model.pass_minutes(55)
    model.join("early")
    assert (state(model).phase, model.versions()) == (Phase.WAITING, [NEW, OLD, OLD, NEW, OLD])

    while not all(each.soaked for each in state(model).canaries):
        model.pass_minutes(1)
    model.join("late")
    assert model.versions()[-1] == NEW
    model.pass_minutes(10)
    assert (state(model).phase, model.versions()) == (Phase.COMPLETE, [NEW] * 6)


def test_the_selector_chooses_the_canary_and_only_jobs_that_the_new_toolkit_started_end_its_soak():
    model = changed(canary={"soak": "1m", "jobs": 1, "nodeSelector": {"matchLabels": {"canary": "yes"}}})
    model.pass_minutes(2)
    assert (state(model).phase, model.restarts) == (Phase.BLOCKED, [])

    model.patch(model.nodes[2], {"metadata": {"labels": {"canary": "yes"}}})
    model.add_job(Job("earlier", gpus=1), model.nodes[2:])
    model.pass_minutes(10)
    assert (model.versions(), "1 more GPU workload" in state(model).message) == ([OLD, OLD, NEW], True)

    model.add_job(Job("later", gpus=1, started=model.now), model.nodes[2:])
    model.pass_minutes(5)
    assert state(model).phase == Phase.COMPLETE


@pytest.mark.parametrize(
    "mishap",
    [lambda model: None, ToolkitModel.restore, lambda model: model.recreate(model.nodes[0])],
    ids=["undisturbed", "restored", "pod deleted"],
)
def test_a_later_policy_waits_for_the_soak_of_an_earlier_one_whose_only_node_is_its_canary(mishap):
    model = ToolkitModel(1, canary={"soak": "1h"}, nodeSelector={"matchExpressions": [NOT_PRODUCTION]})
    model.join("prod", labels={"pool": "production"})
    model.add_policy(name="production", nodeSelector={"matchLabels": {"pool": "production"}}, after=["default"])
    model.reconcile()
    model.change(TOOLKIT, NEW)
    model.pass_minutes(5)
    mishap(model)
    model.pass_minutes(45)
    assert (state(model).phase, model.versions()) == (Phase.WAITING, [NEW, OLD])
    model.pass_minutes(25)
    assert model.versions() == [NEW, NEW]


def test_a_later_policy_waits_for_an_earlier_one_that_has_no_node_to_try_the_toolkit_on():
    model = ToolkitModel(1, after=["staging"], nodeSelector={"matchExpressions": [NOT_PRODUCTION]})
    model.add_policy(name="staging", nodeSelector={"matchLabels": {"pool": "staging"}})
    model.reconcile()
    model.change(TOOLKIT, NEW)
    model.pass_minutes(20)
    assert (state(model).phase, model.versions()) == (Phase.BLOCKED, [OLD])
    model.join("staging", labels={"pool": "staging"})
    model.pass_minutes(30)
    assert model.versions() == [NEW, NEW]


NOT_PRODUCTION = {"key": "pool", "operator": "DoesNotExist"}


def crash_once(model, host):
    pod = model.pod_of(host)
    pod["status"]["containerStatuses"][0]["restartCount"] += 1
    model._put(host, pod)


@pytest.mark.parametrize(
    ("before", "during_soak", "cause"),
    [
        (lambda model: model.bad.add(NEW), None, "is not ready"),
        (lambda model: model.fails_test.add(NEW), None, "the verify pod failed"),
        (None, lambda model: model.set_ready(model.nodes[0], False), "the node is not ready"),
        (None, lambda model: crash_once(model, model.nodes[0]), "its toolkit restarted"),
        (None, lambda model: model.patch(model.nodes[0], NO_GPUS), "no GPU is allocatable"),
        (lambda model: model.bad.add(NEW), lambda model: model.delete_node(model.nodes[0]), "it was deleted"),
    ],
)
def test_a_toolkit_that_fails_its_canary_goes_no_further(before, during_soak, cause):
    model = changed(canary={"soak": "30m"}, verify=TEST)
    for event in (before, during_soak):
        if event:
            event(model)
        model.pass_minutes(3 if event is before else 90)

    assert state(model).phase == Phase.HALTED
    assert state(model).message.startswith("canary n0 failed")
    assert cause in state(model).message
    assert model.restarts == [("n0", TOOLKIT, NEW)]
    assert conditions(model) == {"Stalled": "Halted"}


NO_GPUS = {"status": {"allocatable": {"nvidia.com/gpu": "0"}}}


def test_a_canary_that_is_scaled_away_proves_nothing_and_another_is_tried():
    model = changed(canary={"soak": "1h"})
    model.pass_minutes(50)
    model.delete_node(model.nodes[0])
    model.pass_minutes(50)
    assert (state(model).phase, model.versions()) == (Phase.WAITING, [NEW, OLD])


def test_a_failed_toolkit_is_kept_off_new_pods_and_deleting_its_pod_takes_a_node_back():
    model = halted()
    model.join("late")
    assert model.versions() == [NEW, OLD, OLD, OLD]
    assert [model.recreate(host) for host in model.nodes] == [OLD] * 3
    model.pass_minutes(30)
    assert (state(model).phase, model.versions()) == (Phase.HALTED, [OLD] * 4)


def test_a_retry_tests_the_failed_node_again_and_goes_on():
    model = changed(verify=TEST)
    model.fails_test.add(NEW)
    model.pass_minutes(5)
    model.edit(FIRST, retries=1)
    model.pass_minutes(5)
    assert (state(model).phase, model.tested) == (Phase.HALTED, ["n0", "n0"])

    model.fails_test.clear()
    model.edit(FIRST, retries=2)
    model.pass_minutes(10)
    assert (state(model).phase, len(model.restarts)) == (Phase.COMPLETE, 3)


def test_going_back_repairs_the_failed_node_with_no_approval_window_or_soak():
    model = halted(canary={"soak": "1h"})
    model.edit("default", approval="Manual", windows=AT_NOON)
    model.change(TOOLKIT, OLD)
    model.pass_minutes(5)
    assert (state(model).phase, model.versions(), len(model.restarts)) == (Phase.COMPLETE, [OLD] * 3, 2)


def test_going_back_from_a_toolkit_that_every_node_runs_is_a_change_like_any_other():
    model = changed()
    model.pass_minutes(10)
    model.edit("default", approval="Manual")
    model.change(TOOLKIT, OLD)
    model.pass_minutes(10)
    assert (state(model).phase, model.versions()) == (Phase.AWAITING_APPROVAL, [NEW] * 3)


def written_back(model):
    for version in (OLD, NEW):
        model.change(TOOLKIT, version)
        model.pass_minutes(5)


def with_another_validator(model):
    same_toolkit = builders.template(TOOLKIT, NEW)["spec"] | {"initContainers": [{"name": "validate", "image": "v2"}]}
    model.change(TOOLKIT, "t2-again", {"spec": {"template": {"spec": same_toolkit}}})


def under_a_new_policy(model):
    model.snapshot.update(model.snapshot.resources["GPURolloutPolicy"]["default"], None)
    model.add_policy(name="successor")


def set_variables(model, version, **variables):
    spec = builders.template(TOOLKIT, version)["spec"]
    spec["containers"][0]["env"] = [{"name": name, "value": value} for name, value in variables.items()]
    model.change(TOOLKIT, "-".join([version, *variables, *variables.values()]), {"spec": {"template": {"spec": spec}}})


def with_other_settings(model):
    set_variables(model, NEW, X="2")


def record_deleted(model):
    model.recreate(model.nodes[0])  # So that the node does not simply fail again.
    model.snapshot.update(model.snapshot.resources["GPURollout"][FIRST], None)


def record_deleted_before_it_is_written_back(model):
    model.change(TOOLKIT, OLD)
    model.pass_minutes(5)
    record_deleted(model)
    model.pass_minutes(1)
    model.change(TOOLKIT, NEW)


@pytest.mark.parametrize(
    "event",
    [
        ToolkitModel.restore,
        written_back,
        with_another_validator,
        under_a_new_policy,
        with_other_settings,
        record_deleted,
        record_deleted_before_it_is_written_back,
    ],
)
def test_only_a_person_lifts_a_failure(event):
    model = halted()
    model.bad.clear()
    event(model)
    model.pass_minutes(30)
    model.join("late")

    [rollout] = [each for each in Fleet(model.snapshot).toolkit_rollouts if each.is_active]
    assert (rollout.status.phase, model.versions()[1:]) == (Phase.HALTED, [OLD] * 3)
    assert rollout.status.commands[0].startswith("kubectl describe pod")
    assert rollout.status.commands[-1] == f"gpuguard rollout retry {rollout.name}"


def test_a_failure_holds_for_other_policies_before_its_deleted_record_is_back():
    model = halted()
    record_deleted(model)
    fleet = Fleet(model.snapshot)
    [toolkit] = toolkit_records.toolkits(model.snapshot)
    assert [each.name for each in toolkit_records.failures(fleet, toolkit)] == [FIRST]
    assert list(policy_status.status(fleet, fleet.policies["default"], model.now).failed_toolkits) == [FIRST]


def test_a_record_whose_failure_was_lifted_can_be_deleted_for_good():
    model = halted()
    model.bad.clear()
    model.recreate(model.nodes[0])
    model.edit(FIRST, retries=1)
    model.pass_minutes(10)
    record_deleted(model)
    model.pass_minutes(2)
    assert (Fleet(model.snapshot).toolkit_rollouts, model.versions()) == ([], [NEW] * 3)


def test_after_other_settings_a_failed_node_is_still_mended_by_deleting_its_pod():
    model = halted()
    with_other_settings(model)
    model.pass_minutes(2)
    assert model.recreate(model.nodes[0]) == OLD


@pytest.mark.parametrize(
    ("version", "variables", "phase"),
    [
        (OLD, {"X": "1", "Y": "1"}, Phase.HALTED),
        (OLD, {"X": "2"}, Phase.COMPLETE),
        (OLD, {}, Phase.COMPLETE),
        (NEW, {}, Phase.COMPLETE),
    ],
)
def test_failed_settings_cover_the_changes_that_include_them_and_not_their_version(version, variables, phase):
    model = ToolkitModel(2)
    model.bad.add(f"{OLD}-X-1")
    set_variables(model, OLD, X="1")
    model.pass_minutes(15)
    assert state(model).phase == Phase.HALTED

    if variables:
        set_variables(model, version, **variables)
    else:
        model.change(TOOLKIT, version)
    model.pass_minutes(8)
    assert state(model).phase == phase


def test_another_version_is_tried_after_one_has_failed():
    model = halted()
    model.change(TOOLKIT, NEWER)
    model.pass_minutes(10)
    assert (state(model).phase, model.versions()) == (Phase.COMPLETE, [NEWER] * 3)


def test_a_restore_keeps_the_approval_and_has_the_canary_soak_again_without_a_restart():
    model = changed(approval="Manual", canary={"soak": "1h"})
    model.reconcile()
    model.edit(FIRST, approved=True)
    model.pass_minutes(50)
    model.restore()
    model.pass_minutes(50)
    assert (model.versions(), model.recreate(model.nodes[2])) == ([NEW, OLD, OLD], OLD)
    model.pass_minutes(20)
    assert state(model).phase == Phase.COMPLETE
    assert [node for node, _, version in model.restarts if version == NEW] == ["n0", "n1", "n2"]


def test_a_test_that_needs_a_gpu_waits_for_a_canary_with_one_free_and_then_passes_over_full_nodes():
    model = changed(verify=GPU_TEST)
    for host in model.nodes:
        model.add_job(Job(host.name), [host])
    model.pass_minutes(60)
    assert (state(model).phase, model.restarts) == (Phase.WAITING, [])
    assert "needs a free GPU" in state(model).message

    model.finish(model.jobs["n2"])
    model.pass_minutes(10)
    assert (state(model).phase, model.tested, model.evictions) == (Phase.COMPLETE, ["n2"], 0)


@pytest.mark.parametrize(("later", "plugins"), [(0, ["p1"] * 3), (A_DAY, ["p2"] * 3)])
def test_only_the_operands_that_changed_with_a_held_toolkit_wait_for_it(later, plugins):
    model = changed(approval="Manual")
    model.now += later
    model.change(PLUGIN, "p2")
    model.pass_minutes(10)
    assert model.versions(PLUGIN) == plugins

    model.edit(FIRST, approved=True)
    model.pass_minutes(20)
    order = [operand for node, operand, _ in model.restarts if node == "n1"]
    assert order == ([PLUGIN, TOOLKIT] if later else [TOOLKIT, PLUGIN])


@pytest.mark.parametrize("pace", [{"canary": {"soak": "10m"}}, {"maxUnavailable": 3}], ids=["canary", "all at once"])
def test_a_toolkit_that_changed_with_the_driver_comes_with_its_drain_and_restarts_once(pace):
    model = changed(approval="Manual", **pace)
    model.change_driver("595")
    model.pass_minutes(5)
    assert state(model).commands == ("gpuguard rollout approve default-1",)

    model.edit("default-1", approved=True)
    model.edit(FIRST, approved=True)
    model.pass_minutes(60)
    assert (model.rollout.status.phase, state(model).phase) == (Phase.COMPLETE, Phase.COMPLETE)
    assert [each for each in model.restarts if each[1] == TOOLKIT] == [(f"n{n}", TOOLKIT, NEW) for n in range(3)]


def test_a_node_that_got_its_toolkit_in_a_visit_counts_once_while_the_visit_goes_on():
    model = changed(1)
    model.change_driver("595")
    interrupt_in(model, model.nodes[0], "Verify")
    model.tick()
    model._advance_toolkits()

    assert (model.versions(), state(model).phase) == ([NEW], Phase.WAITING)
    assert state(model).message.startswith("n0: another rollout has it")


@pytest.mark.parametrize("later", [60, A_DAY])
def test_a_drain_brings_no_toolkit_that_came_after_its_approval(later):
    model = ToolkitModel(approval="Manual")
    model.change_driver("595")
    model.reconcile()
    model.edit("default-1", approved=True)
    model.now += later
    model.change(TOOLKIT, NEW)
    model.pass_minutes(60)
    assert (model.rollout.status.phase, model.versions()) == (Phase.COMPLETE, [OLD] * 3)
    assert state(model).commands == (f"gpuguard rollout approve {FIRST}",)


@pytest.mark.parametrize(("bad", "toolkits"), [(NEW, [OLD] * 3), ("595", [NEW] * 3)], ids=["toolkit", "driver"])
def test_promise_9_a_toolkit_that_failed_a_drivers_visit_goes_no_further_when_the_driver_is_taken_back(bad, toolkits):
    model = changed()
    model.bad.add(bad)
    model.change_driver("595")
    model.pass_minutes(40)
    assert model.rollout.status.phase == Phase.HALTED

    model.change_driver("580")
    model.pass_minutes(40)
    assert (model.rollout.status.phase, model.versions()) == (Phase.COMPLETE, toolkits)
    assert state(model).phase == (Phase.HALTED if bad == NEW else Phase.COMPLETE)


def test_a_toolkit_change_neither_lifts_a_drivers_halt_nor_opens_a_rollout_for_it():
    model = ToolkitModel()
    model.bad.add("595")
    model.change_driver("595")
    model.pass_minutes(40)
    model.change(TOOLKIT, NEW)
    model.pass_minutes(20)
    assert [(each.name, each.status.phase) for each in Fleet(model.snapshot).rollouts] == [("default-1", Phase.HALTED)]
    assert model.versions()[1:] == [NEW, NEW]


def test_a_skipped_node_keeps_its_toolkit_and_later_gets_the_proven_one_with_no_second_approval():
    model = changed(approval="Manual")
    model.patch(model.nodes[0], {"metadata": {"labels": {names.SKIP: "true"}}})
    model.reconcile()
    model.edit(FIRST, approved=True)
    model.pass_minutes(10)
    assert (state(model).phase, model.recreate(model.nodes[0])) == (Phase.COMPLETE, OLD)

    model.patch(model.nodes[0], {"metadata": {"labels": {names.SKIP: None}}})
    model.pass_minutes(5)
    assert model.versions() == [NEW] * 3


def test_a_stopped_refresh_stalls_the_policy_until_its_template_is_mended():
    model = ToolkitModel()
    model.bad.add("p2")
    model.change(PLUGIN, "p2")
    model.pass_minutes(15)
    assert conditions(model) == {"Stalled": "RefreshStopped"}

    model.change(PLUGIN, "p3")
    model.pass_minutes(10)
    assert (conditions(model), model.versions(PLUGIN)) == ({"Ready": "UpToDate"}, ["p3"] * 3)


EVENTS = {
    "recreate": lambda model: model.recreate(model.random.choice(model.nodes)),
    "join": lambda model: model.join(f"late-{len(model.hosts)}"),
    "restore": lambda model: (model.restore(), model.reconcile()),
    "revert": lambda model: model.change(TOOLKIT, OLD),
    "change": lambda model: model.change(TOOLKIT, NEW),
    "plugin": lambda model: model.change(PLUGIN, f"p{model.now}"),
    "reboot": lambda model: model.patch(model.nodes[0], {"metadata": {"annotations": {names.REBOOT_REQUESTED: "x"}}}),
    "wait": lambda model: model.pass_minutes(2),
}


@settings(derandomize=True, max_examples=12, deadline=None)
@given(st.lists(st.sampled_from(sorted(EVENTS)), min_size=3, max_size=10))
def test_whatever_happens_no_node_gets_a_toolkit_that_nobody_approved(events):
    model = changed(2, approval="Manual")
    for event in events:
        if event != "recreate" or (all(map(model.pod_of, model.nodes)) and not model.snapshot.node("n0").in_flight):
            EVENTS[event](model)
        model.pass_minutes(1)
        assert NEW not in model.versions()
