"""What a rollout knows outlasts nodes that leave, records that are deleted, and restores."""

import pytest

from gpuguard.api import names
from gpuguard.api.record import Phase
from gpuguard.api.settings import Flapping
from gpuguard.basics import objects
from gpuguard.cluster import flapping
from gpuguard.cluster.snapshot import POLICY, ROLLOUT
from gpuguard.explain.pins import without_their_revision
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.lifecycle import containment, undo
from tests.support import builders
from tests.support.fleets import DRIVER, TOOLKIT
from tests.support.model import AS_ADMITTED, Model
from tests.support.toolkit_model import NEW, OLD, ToolkitModel
from tests.unit.rollout.test_pins import edit, fleet_of, halted, joining, pass_time, record, recreated, versions
from tests.unit.rollout.test_verdicts import delete, delete_node, phases, restore, rewrite_driver, undone, verdicts
from tests.unit.upkeep.test_toolkit import NOT_PRODUCTION


def awaiting_staging(**staging):
    model = fleet_of(1, {"staging": {"approval": "Manual", **staging}, "prod": {"after": ["staging"]}})
    model.change_driver("595")
    pass_time(model, 2)
    return model


@pytest.mark.parametrize("staging", [{}, {"canary": {"soak": "2m"}}], ids=["plain", "canary"])
def test_promise_9_later_pools_wait_for_a_pool_whose_nodes_left_without_trying_the_change(staging):
    model = awaiting_staging(**staging)
    delete_node(model, model.hosts["staging0"])
    pass_time(model, 6)
    assert (phases(model).get("staging-1"), versions(model)) == (Phase.AWAITING_APPROVAL, ["580"])

    edit(model, ROLLOUT, "staging-1", {"approved": True})
    pass_time(model, 6)
    assert (phases(model), versions(model)) == ({"staging-1": Phase.BLOCKED, "prod-1": Phase.WAITING}, ["580"])

    assert joining(model, "staging") == "580"
    pass_time(model)
    assert (phases(model), versions(model)) == ({}, ["595", "595"])


def test_promise_9_a_node_that_got_ahead_is_no_approval_for_later_pools():
    model = awaiting_staging()
    model.pinning = False
    assert recreated(model, model.hosts["staging0"]) == "595"
    model.pinning = True
    pass_time(model, 8)
    assert versions(model, "prod") == ["580"]

    edit(model, ROLLOUT, "staging-1", {"approved": True})
    pass_time(model, 8)
    assert (phases(model), versions(model, "prod")) == ({}, ["595"])


def behind_an_empty_pool():
    model = fleet_of(2, {"prod": {"after": ["staging"]}})
    model.add_policy({"nodeSelector": {"matchLabels": {"pool": "staging"}}}, "staging")
    return model


def test_promise_9_later_pools_wait_for_a_pool_that_was_empty_when_the_change_was_made():
    model = behind_an_empty_pool()
    model.change_driver("595")
    pass_time(model, 6)
    assert (phases(model), versions(model)) == ({"prod-1": Phase.BLOCKED}, ["580", "580"])
    assert "policy staging, which has no node to try it on" in record(model, "prod-1").status.message

    assert joining(model, "staging") == "580"
    first = []
    model.on_start = lambda host: first.append(host.name)
    pass_time(model)
    assert (first[0], versions(model)) == ("staging-joined2", ["595"] * 3)


def test_promise_9_later_pools_wait_for_a_pool_whose_nodes_are_all_skipped():
    model = fleet_of(1, {"staging": {}, "prod": {"after": ["staging"]}})
    model.patch(model.hosts["staging0"], {"metadata": {"labels": {names.SKIP: "true"}}})
    model.change_driver("595")
    pass_time(model, 8)
    assert (phases(model), versions(model, "prod")) == ({"prod-1": Phase.BLOCKED}, ["580"])

    model.patch(model.hosts["staging0"], {"metadata": {"labels": {names.SKIP: None}}})
    pass_time(model)
    assert versions(model) == ["595", "595"]


def test_a_pool_that_has_emptied_holds_up_neither_a_change_that_it_proved_nor_the_way_back():
    model = behind_an_empty_pool()
    joining(model, "staging")
    edit(model, POLICY, "prod", {"approval": "Manual"})
    model.change_driver("595")
    pass_time(model, 10)
    delete_node(model, model.hosts["staging-joined2"])
    edit(model, POLICY, "prod", {"approval": "Automatic"})
    pass_time(model)
    assert versions(model) == ["595", "595"]

    model.change_driver("580")
    pass_time(model)
    assert versions(model) == ["580", "580"]


def lose_revision(model, version):
    revisions = model.snapshot.resources["ControllerRevision"].values()
    model.snapshot.update(next(each for each in revisions if version in objects.labels(each).values()), None)


@pytest.mark.parametrize("is_open", [True, False], ids=["rollout-open", "rollout-deleted"])
def test_promise_8_nodes_whose_revision_is_lost_are_still_outdated(is_open):
    model = awaiting_staging()
    lose_revision(model, "580")
    if not is_open:
        model.snapshot.update(model.snapshot.resources[ROLLOUT]["staging-1"], None)
        model.snapshot.put(builders.patched(model.snapshot.resources[POLICY]["staging"], {"status": {"origins": []}}))
    pass_time(model, 6)
    assert phases(model) == {"staging-1": Phase.AWAITING_APPROVAL, "prod-1": Phase.WAITING}
    assert len(without_their_revision(Fleet(model.snapshot))) == 2
    assert (record(model, "staging-1").spec.previous_settings is not None) == is_open, "an undo never guesses"

    edit(model, ROLLOUT, "staging-1", {"approved": True})
    pass_time(model)
    assert (phases(model), versions(model)) == ({}, ["595", "595"])
    assert not any(daemon.lost for daemon in model.snapshot.daemons.values())


def test_promise_8_nodes_that_get_a_change_from_a_recreated_daemon_set_are_named_as_ahead():
    model = fleet_of(2, approval="Manual")
    model.change_driver("595")
    pass_time(model, 2)
    lose_revision(model, "580")
    made_now = {"metadata": {"creationTimestamp": objects.timestamp(model.now)}}
    model.install(DRIVER, "595", 1, builders.patched(AS_ADMITTED, made_now))
    # The pins are by UID, so none is about the new DaemonSet.
    model.snapshot.put(builders.patched(model.snapshot.resources[POLICY]["default"], {"status": {"pins": []}}))
    assert [recreated(model, host) for host in model.hosts.values()] == ["595", "595"]

    assert len(containment.ahead(Fleet(model.snapshot), "default")) == 2
    pass_time(model, 6)
    assert record(model, "default-1").status.message == "0 nodes updated, and 2 got ahead of it"


def test_a_rollout_whose_nodes_left_and_that_no_pool_waits_for_is_not_called_complete():
    model = awaiting_staging()
    delete_node(model, model.hosts["staging0"])
    edit(model, POLICY, "prod", {"after": []})
    pass_time(model, 8)
    assert (record(model, "staging-1").status.phase, versions(model)) == (Phase.SUPERSEDED, ["595"])


@pytest.mark.parametrize("then", ["other-settings", "other-version", "written-back"])
def test_after_a_restore_an_undo_takes_back_the_node_on_which_an_earlier_try_failed(then):
    def try_again():
        if then == "other-version":
            model.change_driver("600")
        else:
            model.change_driver("bad")
            rewrite_driver(model, "relabelled", {"metadata": {"labels": {"team": "a"}}})

    model = halted(fleet_of(3, canary={}))
    edit(model, POLICY, "default", {"approval": "Manual"})
    try_again()
    pass_time(model, 2)
    restore(model)
    pass_time(model, 3)
    assert undo.pools(Fleet(model.snapshot), record(model, "default-2")) == [("default", 1)]

    undone(model, "default-2")
    if then == "written-back":
        try_again()
    pass_time(model, 12)
    assert (versions(model), record(model, "default-3").spec.undoes) == (["580"] * 3, "default-2")


@pytest.mark.parametrize("restarted", [False, True], ids=["at-once", "while-unsettled"])
def test_deleting_a_rollout_does_not_change_what_an_undo_writes(restarted):
    model = fleet_of(2, canary={"soak": "1m"})
    model.change_driver("595")
    model.patch(model.hosts["default1"], {"metadata": {"labels": {"gpuguard.io/skip": "true"}}})
    pass_time(model, 10)
    edit(model, POLICY, "default", {"canary": {"soak": "1h"}})
    model.patch(model.hosts["default1"], {"metadata": {"labels": {"gpuguard.io/skip": None}}})
    model.change_driver("600")
    pass_time(model, 8)
    before = model.rollout
    assert (versions(model), before.spec.from_version) == (["600", "580"], "595")

    delete(model, ROLLOUT, before.name)
    if restarted:
        model.unsettle({"op/driver": "the controller has just started"})
        model.reconcile()
        model.unsettle({})
    model.reconcile()
    assert model.rollout.spec == before.spec


def test_a_retry_starts_a_canary_over_whose_driver_failed_in_its_soak():
    model = fleet_of(3, maxUnavailable=2, canary={"soak": "10m"})
    canary = model.hosts["default1"]
    model.patch(model.hosts["default0"], {"metadata": {"labels": {"gpuguard.io/skip": "true"}}})
    model.change_driver("595")
    pass_time(model, 7)
    model.patch(model.hosts["default0"], {"metadata": {"labels": {"gpuguard.io/skip": None}}})
    failed = builders.patched(model.driver_of(canary), {"status": builders.readiness(False)})
    model._put(canary, failed)
    canary.broken = True
    model.on_driver_stop = lambda host: setattr(host, "broken", False)
    pass_time(model, 1)
    assert "canary default1 did not stay healthy" in model.rollout.status.halt

    edit(model, ROLLOUT, "default-1", {"retries": 1})
    pass_time(model, 7)
    assert (model.rollout.status.halt, versions(model)) == ("", ["580", "595", "580"])
    assert objects.uid(model.driver_of(canary)) != objects.uid(failed)
    assert (model.run(), model.rollout.status.progress) == (Phase.COMPLETE, "3/3")


def test_a_canary_that_leaves_its_pool_and_comes_back_is_counted_once():
    model = fleet_of(2, canary={"soak": "10m"})
    model.change_driver("595")
    pass_time(model, 7)
    for pool in ("other", "default"):
        model.patch(model.hosts["default0"], {"metadata": {"labels": {"pool": pool}}})
        pass_time(model, 1)
    assert (model.run(), model.rollout.status.progress) == (Phase.COMPLETE, "2/2")


def test_one_undo_and_one_write_back_are_not_flapping():
    histories = {}

    def look():
        for obj, form in flapping.subjects(model.snapshot):
            key = objects.identity(obj)
            histories[key] = flapping.record(histories.get(key), form, model.now, Flapping(window="1h"))

    model = fleet_of(1)
    model.change_driver("595")
    pass_time(model, 8)
    model.on_write = look
    undone(model, "default-1", back_to="595")  # The operator has yet to follow.
    for version in ("595", "580", "595"):
        model.change_driver(version)
        look()
    pass_time(model, 10)
    assert (versions(model), phases(model)) == (["580"], {"default-3": Phase.AWAITING_APPROVAL})
    assert not histories[f"op/{DRIVER}"].flap


def test_promise_9_a_canary_that_has_yet_to_start_over_keeps_the_change_unproven():
    model = fleet_of(3, maxUnavailable=2, canary={"nodes": 2, "soak": "5m"})
    model.change_driver("595")
    pass_time(model, 5)
    ill = model.hosts["default0"]
    ill.broken = True
    model._put(ill, builders.patched(model.driver_of(ill), {"status": builders.readiness(False)}))
    pass_time(model, 1)
    assert model.rollout.status.halt

    edit(model, POLICY, "default", {"paused": True})
    edit(model, ROLLOUT, "default-1", {"retries": 1})
    pass_time(model, 8)
    assert verdicts(model) == {"595": "Unproven"}


def test_a_later_pools_toolkit_waits_for_a_pool_whose_nodes_left_without_trying_it():
    model = ToolkitModel(1, approval="Manual", nodeSelector={"matchExpressions": [NOT_PRODUCTION]})
    model.join("prod", labels={"pool": "production"})
    model.add_policy(name="production", nodeSelector={"matchLabels": {"pool": "production"}}, after=["default"])
    model.reconcile()
    model.change(TOOLKIT, NEW)
    model.pass_minutes(2)
    model.delete_node(model.nodes[0])
    model.pass_minutes(3)
    model.edit("default-toolkit-1", approved=True)
    model.pass_minutes(3)
    assert (model.toolkit_rollout().status.phase, model.versions()[-1]) == (Phase.BLOCKED, OLD)

    model.join("fresh")
    model.pass_minutes(10)
    assert model.versions()[-2:] == [NEW, NEW]


@pytest.mark.parametrize("tries", [["595"], ["595", "600"]], ids=" then ".join)
def test_an_undo_goes_back_to_what_ran_though_the_operator_was_behind_when_the_policy_came(tries):
    model = Model()
    model.add_node("a")
    owners = model.snapshot.resources["ClusterPolicy"]
    model.snapshot.put(builders.patched(owners["cluster-policy"], {"spec": {"driver": {"version": "595"}}}))
    model.add_policy({"approval": "Manual"})
    pass_time(model, 2)
    for version in tries:
        model.change_driver(version)
        pass_time(model, 2)

    patch = undo.settings_patch(model.rollout, owners["cluster-policy"], model.snapshot)

    assert patch == {"driver": {"version": "580"}}
