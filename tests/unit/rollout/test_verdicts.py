"""A verdict on a driver sticks, survives a restore, and needs evidence."""

import json
from pathlib import Path

import pytest

from gpuguard.api import names
from gpuguard.api.record import Phase
from gpuguard.cluster.snapshot import POLICY, ROLLOUT, VERDICT, Snapshot
from gpuguard.explain import status
from gpuguard.explain.findings.base import Inspection
from gpuguard.rollout import in_memory
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.lifecycle import opening, stop_reasons, undo
from tests.support import builders
from tests.support.amd_model import IDENTITY, READY, AmdModel
from tests.support.fleets import DRIVER, VALIDATOR
from tests.support.model import interrupt_in, run_until, stage_of
from tests.unit.rollout.test_pins import edit, fleet_of, halted, joining, pass_time, record, recreated, versions

MPS = {"spec": {"template": {"spec": {"nodeSelector": {"nvidia.com/mps.capable": "true"}}}}}


def verdicts(model):
    return {each["spec"]["toVersion"]: each["spec"]["state"] for each in model.snapshot.resources[VERDICT].values()}


def phases(model):
    return {each.name: each.status.phase for each in Fleet(model.snapshot).active}


def delete(model, kind, name):
    model.snapshot.update(model.snapshot.resources[kind][name], None)


def delete_node(model, host):
    for name in list(host.pods):
        model.remove(host, name)
    del model.hosts[host.name]
    delete(model, "Node", host.name)


def undone(model, name, back_to="580"):
    """As `gpuguard rollout undo` leaves the record and the vendor's resource."""
    edit(model, ROLLOUT, name, {"undo": True, "undoPatch": "{}", "undoFrom": "uid-cluster-policy/-1"})
    marked = {"metadata": {"annotations": {names.UNDO: undo.mark(record(model, name))}}}
    model.snapshot.put(builders.patched(model.snapshot.resources["ClusterPolicy"]["cluster-policy"], marked))
    model.change_driver(back_to)


def restore(model, *kinds):
    """As a backup tool does by default: names and specs alone."""
    for rollout in Fleet(model.snapshot).rollouts:
        if not rollout.is_active:
            edit(model, ROLLOUT, rollout.name, {"outcome": opening.outcome(rollout).as_json()})
    for kind in (POLICY, ROLLOUT, VERDICT):
        for name, obj in list(model.snapshot.resources[kind].items()):
            delete(model, kind, name)
            if kind in (kinds or (kind,)):
                model.snapshot.put({"kind": kind, "metadata": {"name": name, "uid": "new"}, "spec": obj["spec"]})


def rewrite_driver(model, revision, patch):
    """Another template, with the same version."""
    model.snapshot.put(changed := builders.patched(model.daemon_sets[DRIVER], {"spec": {"template": patch}}))
    model.daemon_sets[DRIVER] = changed
    model.record(DRIVER, revision, 100 + len(model.revisions))


def bump_device_plugin(model, version):
    """NVIDIA's MPS DaemonSet has the plugin's image, and no pods unless a node asks for MPS."""
    daemon_set = builders.patched(builders.daemon_set("device-plugin", version), MPS)
    model.snapshot.put(daemon_set)
    model.snapshot.put(builders.revision("device-plugin", version, int(version), daemon_set))


def with_mps(count=4, **spec):
    model = fleet_of(count, **spec)
    bump_device_plugin(model, "1")
    model.reconcile()
    return model


def test_promise_9_a_device_plugin_bump_lifts_no_halt_and_rolls_no_undone_driver():
    model = halted(with_mps())
    bump_device_plugin(model, "2")
    pass_time(model)
    assert (phases(model), versions(model).count("bad")) == ({"default-1": Phase.HALTED}, 1)

    undone(model, "default-1")
    pass_time(model)
    model.change_driver("bad")
    bump_device_plugin(model, "3")
    pass_time(model)
    assert (phases(model), versions(model)) == ({"default-3": Phase.AWAITING_APPROVAL}, ["580"] * 4)


def test_a_device_plugin_bump_does_not_start_a_healthy_rollout_again():
    model = with_mps()
    model.change_driver("595")
    pass_time(model, 5)
    bump_device_plugin(model, "2")
    assert (model.run(), model.rollout.name, model.rollout.status.progress) == (Phase.COMPLETE, "default-1", "4/4")
    assert verdicts(model) == {"595": "Proven"}


@pytest.mark.parametrize("failing", ["version", "setting"])
def test_promise_9_another_edit_to_a_failed_drivers_template_awaits_approval(failing):
    model = fleet_of(3, maxUnavailable=2, canary={})
    if failing == "version":
        halted(model)
    else:
        model.bad.add("bad")
        rewrite_driver(model, "bad", {"spec": {"hostPID": True}})
        pass_time(model, 40)
    rewrite_driver(model, "relabelled", {"metadata": {"labels": {"team": "a"}}})
    pass_time(model)
    assert (phases(model), "relabelled" in versions(model)) == ({"default-2": Phase.AWAITING_APPROVAL}, False)

    edit(model, ROLLOUT, "default-2", {"approved": True})
    assert (model.run(), versions(model)) == (Phase.COMPLETE, ["relabelled"] * 3)


@pytest.mark.parametrize("kind", [ROLLOUT, VERDICT])
def test_promise_9_losing_one_object_lifts_no_failure(kind):
    model = halted(fleet_of(3, maxUnavailable=2, canary={}))
    delete(model, kind, next(iter(model.snapshot.resources[kind])))
    pass_time(model)
    assert (verdicts(model), versions(model).count("bad"), joining(model)) == ({"bad": "Failed"}, 1, "580")
    assert list(phases(model).values()) == [Phase.HALTED]


@pytest.mark.parametrize("state", ["failed", "unapproved"])
def test_promise_9_a_pool_that_comes_later_gets_the_earlier_driver(state):
    model = fleet_of(2, approval="Automatic" if state == "failed" else "Manual")
    halted(model)
    model.add_policy({"nodeSelector": {"matchLabels": {"pool": "late"}}, "approval": "Manual"}, "late")
    model.reconcile()
    assert joining(model, "late") == "580"
    pass_time(model)
    assert (versions(model, "late"), joining(model, "late")) == (["580"], "580")


def test_promise_9_a_pool_that_has_finished_gives_no_new_node_a_driver_that_then_fails_elsewhere():
    model = fleet_of(2, {"a": {}, "b": {"after": ["a"]}})
    model.hosts["b0"].broken = True
    model.change_driver("595")
    pass_time(model, 50)
    assert (phases(model), joining(model, "a")) == ({"b-1": Phase.HALTED}, "580")
    assert recreated(model, model.hosts["a0"]) == "595", "it keeps what it runs"


def test_promise_9_a_halt_survives_a_restore_and_can_still_be_undone():
    model = halted(fleet_of(3, maxUnavailable=2, canary={}))
    before = model.rollout.status
    restore(model)
    pass_time(model)
    assert (model.rollout.status.message, model.rollout.status.failed) == (before.message, 1)
    assert (versions(model), joining(model)) == (["bad", "580", "580"], "580")

    undone(model, "default-1")
    pass_time(model)
    assert (versions(model), any(map(stage_of, model.hosts.values()))) == (["580"] * 4, False)


@pytest.mark.parametrize("policy", [{"canary": {}}, {"canary": {}, "maxUnavailable": 2}, {}])
def test_promise_9_a_driver_that_fails_on_a_node_that_was_in_flight_at_a_restore_halts_its_rollout(policy):
    model = fleet_of(3, **policy)
    model.bad.add("bad")
    model.change_driver("bad")
    run_until(model, model.hosts["default0"], "Load")
    restore(model)
    pass_time(model, 60)
    assert (model.rollout.status.phase, verdicts(model)) == (Phase.HALTED, {"bad": "Failed"})
    assert versions(model) == ["bad", "580", "580"]


@pytest.mark.parametrize("stage", ["Load", "Failed"])
def test_promise_9_a_deleted_rollout_opens_again_with_its_node_in_flight_and_can_be_undone(stage):
    model = fleet_of(3, maxUnavailable=2, canary={})
    model.bad.add("bad")
    model.change_driver("bad")
    while stage_of(model.hosts["default0"]) != stage:
        pass_time(model, 1)
    delete(model, ROLLOUT, "default-1")
    pass_time(model, 60)
    assert (model.rollout.status.phase, model.rollout.status.failed) == (Phase.HALTED, 1)
    assert versions(model) == ["bad", "580", "580"]

    undone(model, model.rollout.name)
    pass_time(model)
    assert (versions(model), any(map(stage_of, model.hosts.values()))) == (["580"] * 3, False)


def test_a_node_that_loses_its_old_module_on_its_way_back_from_a_restore_gets_the_new_one_at_once():
    model = AmdModel()
    host = model.add_node("n1")
    model.add_policy({"imageCheck": False, "reboot": "Never"})
    model.change_module("595")
    interrupt_in(model, host, "Unload")
    restore(model)

    def unload_as_under_a_cordon():
        if stage_of(host) == "Verify" and model.module_of(host) == "580":
            model.snapshot.put(builders.loaded_module(host.name, None, **IDENTITY))
            model.patch(host, {"metadata": {"labels": {READY: None}}})

    model.on_write = unload_as_under_a_cordon
    pass_time(model, 2)

    assert (model.rollout.status.phase, model.module_of(host), stage_of(host)) == (Phase.COMPLETE, "595", None)


def test_a_rollout_names_the_fault_that_keeps_a_node_from_coming_back_after_a_restore():
    model = fleet_of(1)
    host = model.hosts["default0"]
    model.change_driver("595")
    interrupt_in(model, host, "Unload")
    restore(model)
    interrupt_in(model, host, "Verify")
    model.start_pod(host, VALIDATOR, False, 99)
    pass_time(model, 5)

    status = model.rollout.status
    assert (status.phase, model.version_of(host), stage_of(host)) == (Phase.BLOCKED, "580", "Verify")
    assert f"cannot return to service: pod op/{VALIDATOR}" in status.message
    assert "gpuguard why default0" in status.commands


def test_a_canary_that_was_in_flight_at_a_restore_is_still_the_canary():
    model = fleet_of(3, canary={"soak": "30m"})
    model.change_driver("595")
    run_until(model, model.hosts["default0"], "Load")
    restore(model)
    pass_time(model)
    assert versions(model) == ["595", "580", "580"]
    assert (model.run(hours=1), model.rollout.status.progress) == (Phase.COMPLETE, "3/3")


def test_promise_9_a_halt_is_in_its_verdict_before_anyone_can_see_it():
    def check():
        assert not model.rollout.status.halt or verdicts(model) == {"bad": "Failed"}

    model = fleet_of(2)
    model.on_write = check
    assert halted(model).rollout.status.phase == Phase.HALTED


def test_a_proof_survives_a_restore_and_no_second_soak_is_sat_out():
    model = fleet_of(4, canary={"soak": "30m"})
    model.change_driver("595")
    while model.rollout.status.updated < 2 if model.snapshot.resources[ROLLOUT] else True:
        pass_time(model, 1)
        edit(model, POLICY, "default", {"paused": versions(model).count("595") == 2})
    restore(model)
    edit(model, POLICY, "default", {"paused": False})
    assert (model.run(hours=0.3), model.rollout.status.progress) == (Phase.COMPLETE, "4/4")


@pytest.mark.parametrize("kinds", [(), (POLICY, ROLLOUT)], ids=["whole", "without-verdicts"])
def test_a_restore_reopens_nothing_and_forgets_no_undo(kinds):
    model = halted(fleet_of(2))
    undone(model, "default-1")
    pass_time(model)
    model.change_driver("600")
    pass_time(model)
    before = [(each.name, each.status.phase, each.status.progress) for each in Fleet(model.snapshot).rollouts]
    restore(model, *kinds)
    fleet = Fleet(model.snapshot)
    assert [(each.name, each.status.phase, each.status.progress) for each in fleet.rollouts] == before
    assert not any(undo.is_due(fleet, each) for each in fleet.rollouts)

    model.change_driver("bad")
    pass_time(model)
    assert (phases(model), versions(model)) == ({"default-4": Phase.AWAITING_APPROVAL}, ["600"] * 2)


def test_promise_9_an_undo_that_was_overruled_lets_no_later_edit_skip_approval():
    model = fleet_of(2)
    model.change_driver("595")
    pass_time(model)
    undone(model, "default-1")
    pass_time(model)
    model.change_driver("595")
    pass_time(model)
    edit(model, ROLLOUT, "default-3", {"approved": True})
    assert (model.run(), verdicts(model)["595"]) == (Phase.COMPLETE, "Proven")

    edit(model, POLICY, "default", {"approval": "Manual"})
    model.change_driver("580")
    pass_time(model)
    assert (phases(model), versions(model)) == ({"default-4": Phase.AWAITING_APPROVAL}, ["595"] * 2)


@pytest.mark.parametrize("ticks", [0, 1, 4], ids=["at-once", "first-node", "midway"])
def test_an_undo_holds_when_gitops_writes_the_bad_driver_back(ticks):
    model = fleet_of(4)
    model.hosts["default3"].broken = True
    model.change_driver("595")
    assert model.run() == Phase.HALTED
    model.hosts["default3"].broken = False
    undone(model, "default-1")
    for _ in range(ticks):
        pass_time(model, 1)
    model.change_driver("595")
    pass_time(model, 30)

    assert (versions(model), joining(model)) == (["580"] * 4, "580")
    assert (record(model, "default-2").status.progress, phases(model)) == (
        "4/4",
        {"default-3": Phase.AWAITING_APPROVAL},
    )
    [notice] = (
        each for each in status.build(Inspection(Fleet(model.snapshot), model.now)).notices if each.kind == "Undo"
    )
    assert notice.message.startswith("the undo of default-1 was overwritten")


def test_an_undo_that_has_finished_takes_no_node_back_later():
    model = fleet_of(2)
    model.change_driver("595")
    pass_time(model)
    undone(model, "default-1")
    pass_time(model)
    model.change_driver("595")
    model.pinning = False  # As if the vendor's upgrader had rolled it.
    assert [recreated(model, host) for host in model.hosts.values()] == ["595"] * 2
    model.pinning = True
    pass_time(model)
    assert (phases(model), versions(model)) == ({}, ["595"] * 2)

    edit(model, POLICY, "default", {"approval": "Manual"})
    model.change_driver("580")
    pass_time(model)
    assert (phases(model), versions(model)) == ({"default-3": Phase.AWAITING_APPROVAL}, ["595"] * 2)


def test_a_backup_from_the_middle_of_an_undo_drains_no_fleet_that_has_since_gone_on():
    model = fleet_of(2)
    model.change_driver("595")
    pass_time(model)
    edit(model, POLICY, "default", {"paused": True})
    undone(model, "default-1")
    pass_time(model, 2)
    model.change_driver("595")
    restore(model)
    edit(model, POLICY, "default", {"paused": False})
    pass_time(model)
    assert versions(model) == ["595"] * 2


@pytest.mark.parametrize("restored", [False, True], ids=["upgraded", "from-a-backup"])
def test_what_0_2_0_stored_still_counts_and_causes_no_write(restored):
    """That release undid 595 and later approved it, undid 600.1, and halted on 610.bad."""
    stored = json.loads((Path(__file__).parent / "released/halted-0.2.0.json").read_text())
    for obj in (each for each in stored if restored and each["kind"] in (POLICY, ROLLOUT)):
        del obj["status"]
        obj["metadata"] = {"name": obj["metadata"]["name"], "uid": "new"}
    snapshot = Snapshot.from_objects(stored)
    assert not any(undo.is_due(Fleet(snapshot), each) for each in Fleet(snapshot).active)
    in_memory.at_once(in_memory.Records(snapshot, lambda: 0).open_and_close())

    fleet, found = Fleet(snapshot), [each["spec"] for each in snapshot.resources[VERDICT].values()]
    failed = {each["toVersion"] for each in found if each["state"] == "Failed"}
    assert failed == ({"600.1"} if restored else {"600.1", "610.bad"}), "its halts were in a status alone"
    assert [each.name for each in fleet.active] == ["default-6"]
    assert restored or stop_reasons.find(fleet, fleet.active[0]).phase == Phase.HALTED
    assert not any(each["returnsTo"] for each in found)


def test_a_retry_goes_on_with_a_change_whose_undo_is_under_way():
    model = fleet_of(3)
    model.change_driver("595")
    pass_time(model)
    undone(model, "default-1")
    pass_time(model, 4)
    model.change_driver("595")
    edit(model, ROLLOUT, "default-1", {"undo": False, "retries": 1})
    pass_time(model)
    assert (versions(model), phases(model)) == (["595"] * 3, {})


def test_an_undo_that_the_pin_cannot_hold_is_said_to_be_overwritten():
    model = halted(fleet_of(2))
    model.snapshot.settings = model.snapshot.settings.but(pin=model.snapshot.settings.pin.but(enabled=False))
    undone(model, "default-1")
    model.change_driver("bad")
    pass_time(model)
    assert "was overwritten: clusterpolicy/cluster-policy asks for driver bad again" in model.rollout.status.message


def test_an_overwritten_undo_of_a_kernel_module_is_named_and_the_module_reaches_no_further_node():
    model = AmdModel()
    hosts = [model.add_node(f"n{index}") for index in range(3)]
    model.add_policy({"canary": {"soak": "1h"}, "imageCheck": False, "reboot": "Never"})
    model.reconcile()
    model.change_module("595")
    pass_time(model)
    edit(model, ROLLOUT, "default-1", {"undo": True, "undoPatch": "{}", "undoFrom": "uid-amd/-1"})
    pass_time(model, 70)
    assert list(map(model.module_of, hosts)) == ["595", "580", "580"]
    assert model.rollout.status.message.startswith("the undo of default-1 was overwritten")


def test_an_undone_rollout_never_counts_more_nodes_than_there_are():
    model = fleet_of(4, maxUnavailable=3)
    model.change_driver("595")
    run_until(model, model.hosts["default0"], "Load")
    edit(model, POLICY, "default", {"paused": True})
    pass_time(model)
    model.unsettle({"op/driver": "it has just changed"})
    undone(model, "default-1")
    model.reconcile()
    assert (model.rollout.status.progress, undo.pools(Fleet(model.snapshot), model.rollout)) == (
        "3/4",
        [("default", 3)],
    )


@pytest.mark.parametrize(
    ("spec", "lost"), [({"canary": {}}, 1), ({}, 1), ({"failures": {"limit": 2}}, 2)], ids=["canary", "plain", "limit"]
)
def test_promise_9_nodes_that_are_deleted_while_the_driver_loads_have_failed(spec, lost):
    model = fleet_of(4, **spec)
    model.bad.add("bad")
    model.change_driver("bad")
    for _ in range(12):
        pass_time(model, 1)
        for host in [host for host in model.hosts.values() if stage_of(host) == "Load"]:
            delete_node(model, host)
    assert (model.rollout.status.phase, versions(model)) == (Phase.HALTED, ["580"] * (4 - lost))
    assert "failed: the node was deleted in stage Load" in model.rollout.status.halt


@pytest.mark.parametrize(("nodes", "left"), [(4, 2), (1, 0)])
def test_promise_9_a_canary_that_is_deleted_in_its_soak_proves_nothing_and_is_replaced_once(nodes, left):
    model = fleet_of(nodes, canary={"soak": "10m"})
    model.change_driver("595")
    for _ in range(30):
        pass_time(model, 1)
        for each in (each for each in model.rollout.status.canaries if each.finished_at):
            delete_node(model, model.hosts[each.node])
            model.reconcile()
    assert (model.rollout.status.phase, versions(model)) == (Phase.HALTED, ["580"] * left)


def staged():
    model = fleet_of(1, {"staging": {"canary": {"soak": "1h"}}, "prod": {"after": ["staging"]}})
    model.change_driver("595")
    pass_time(model, 30)
    return model


@pytest.mark.parametrize("mishap", ["none", "restore", "record-lost"])
def test_promise_9_later_pools_wait_out_the_soak_of_a_pool_that_is_all_canaries(mishap):
    model = staged()
    if mishap == "restore":
        restore(model)
    elif mishap == "record-lost":
        delete(model, ROLLOUT, "staging-1")
    pass_time(model, 25)
    assert (versions(model), verdicts(model)) == (["595", "580"], {})
    assert "canary staging0 must stay healthy until" in record(model, "staging-1").status.message

    pass_time(model, 45)
    assert (versions(model), verdicts(model), phases(model)) == (["595", "595"], {"595": "Proven"}, {})


def test_promise_9_a_lone_canary_that_falls_ill_stops_the_later_pools():
    model = staged()
    model.set_ready(model.hosts["staging0"], False)
    pass_time(model, 60)
    assert (phases(model), versions(model, "prod")) == ({"staging-1": Phase.HALTED, "prod-1": Phase.BLOCKED}, ["580"])


@pytest.mark.parametrize("holding", [{}, {"strategy": "WhenIdle"}, {"drain": {"waitFor": {}}}], ids=str)
@pytest.mark.parametrize(("nodes", "later"), [(3, "595"), (1, "580")], ids=["proven", "unproven"])
def test_promise_10_once_a_change_is_proven_a_teams_pod_holds_up_no_later_pool(holding, nodes, later):
    model = fleet_of(nodes, {"first": holding, "later": {"after": ["first"]}})
    pod = builders.job("notebook", "first0", started=model.now, **({} if holding else {"ownerReferences": []}))
    model._put(model.hosts["first0"], pod)
    model.change_driver("595")
    pass_time(model, 30)
    assert (versions(model, "first")[0], versions(model, "later")) == ("580", [later] * nodes)


def test_a_node_that_comes_back_with_fewer_gpus_fails_verify():
    model = fleet_of(2)
    model.change_driver("595")
    run_until(model, model.hosts["default0"], "Load")
    model.patch(model.hosts["default0"], {"status": {"allocatable": {"nvidia.com/gpu": "7"}}})
    assert (model.run(), versions(model)) == (Phase.HALTED, ["595", "580"])
    assert "Verify timed out: it offers 7 GPUs, and had 8" in model.rollout.status.halt


def test_the_canaries_are_chosen_by_their_selector_and_none_is_taken_if_it_selects_no_node():
    model = fleet_of(3, canary={"nodeSelector": {"matchLabels": {"canary": "true"}}})
    model.change_driver("595")
    pass_time(model, 5)
    assert (model.rollout.status.phase, versions(model)) == (Phase.BLOCKED, ["580"] * 3)
    assert "canary.nodeSelector selects no node" in model.rollout.status.message

    model.patch(model.hosts["default2"], {"metadata": {"labels": {"canary": "true"}}})
    pass_time(model, 8)
    assert versions(model) == ["580", "580", "595"]
    assert model.run() == Phase.COMPLETE


def test_the_soak_waits_for_its_jobs_and_status_counts_them():
    def counted():
        return status.build(Inspection(Fleet(model.snapshot), model.now)).rollouts[0].canary_jobs

    model = fleet_of(2, canary={"soak": "5m", "jobs": 2})
    canary = model.hosts["default0"]
    model.change_driver("595")
    pass_time(model)
    assert (counted(), versions(model)) == (0, ["595", "580"])
    assert "must stay healthy, and run 2 more GPU workloads" in model.rollout.status.message

    def run(name, job, ready=True):
        pod = builders.job(name, canary.name, started=model.now, ownerReferences=builders.owned_by("Job", job))
        model._put(canary, builders.patched(pod, {"status": builders.readiness(ready)}))
        pass_time(model, 2)
        model.remove(canary, name)

    run("a-0", "a")
    run("a-1", "a")
    run("crashing", "b", ready=False)
    assert (counted(), versions(model)) == (1, ["595", "580"])
    run("c-0", "c")
    assert (model.run(), counted()) == (Phase.COMPLETE, 2)
