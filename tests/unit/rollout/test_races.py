"""What can change between a decision and its step, or between one leader and the next."""

import pytest

from gpuguard.api import names
from gpuguard.api.record import Rollout
from gpuguard.basics import messages
from gpuguard.cluster import flapping
from gpuguard.rollout import in_memory
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.lifecycle import stop_reasons, undo
from gpuguard.rollout.node import instructions, stages
from gpuguard.rollout.scheduler import progress
from gpuguard.rollout.scheduler.budget import Budget
from gpuguard.rollout.state.steps import Delete, Wait, Write
from tests.support import builders
from tests.support.jobs import hold_in_evict
from tests.support.model import Job, interrupt_in, rolling, run_until, stage_of
from tests.unit.rollout.test_pins import pass_time


def next_step(model, host, awake_since=0):
    fleet, node = Fleet(model.snapshot), model.snapshot.node(host.name)
    return stages.decide(fleet, node, instructions.for_node(fleet, node, model.now, awake_since), model.now)


def test_promise_4_a_slot_is_given_up_if_another_node_goes_down_before_its_node_is_touched(monkeypatch):
    model, hosts = rolling(2)
    with monkeypatch.context() as crashed:
        crashed.setattr(model, "_advance_node", lambda fleet, host: True)
        model.reconcile()
    assert [slot.node for slot in model.rollout.status.in_flight] == ["n0"]

    model.set_ready(hosts[1], False)
    model.reconcile()

    assert (stage_of(hosts[0]), model.rollout.status.in_flight) == (None, ())
    assert "used up by n1 (it is not ready)" in model.rollout.status.message


def test_promise_4_a_driver_pod_that_has_no_node_yet_counts_against_the_budget():
    model, hosts = rolling(2)
    model.remove(hosts[1], model.driver_of(hosts[1])["metadata"]["name"])
    pinned = {"nodeSelectorTerms": [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n1"]}]}]}
    spec = {"nodeName": None, "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": pinned}}}
    model.snapshot.put(builders.patched(builders.operand_pod("driver", "n1", "595", ready=False), {"spec": spec}))

    model.reconcile()

    assert stage_of(hosts[0]) is None
    assert "used up by n1 (driver pod op/driver-n1-0 is not ready)" in model.rollout.status.message


def test_promise_6_a_new_leader_keeps_a_node_in_flight_while_it_waits_for_the_target_to_settle():
    model, hosts = rolling(1)
    model.add_job(Job("train"), hosts)
    hold_in_evict(model, hosts[0])
    model.snapshot.unsettled["op/driver"] = messages.typed(messages.Kind.FLAPPING, "it is flapping")

    assert isinstance(next_step(model, hosts[0], awake_since=model.now - 14), Wait)
    assert "Standing down" in next_step(model, hosts[0], awake_since=model.now - 60).note


def edit_cosmetically(model):
    """The DaemonSet controller takes a moment to make the revision."""
    tolerating = {"spec": {"template": {"spec": {"tolerations": [{"key": "team", "operator": "Exists"}]}}}}
    model.snapshot.put(builders.patched(model.daemon_sets["driver"], tolerating))
    return lambda: model.install("driver", "595", 99, tolerating)


def touch(model):
    model.unsettle({"op/driver": flapping.settling(model.snapshot.settings.flapping)})
    return lambda: model.unsettle({})


def change_the_target(model):
    model.change_driver("600")
    return touch(model)


def replace_the_operator(model):
    model.unsettle({"op/driver": "waiting for the new operator to lead"})
    return lambda: model.unsettle({})


def disturbed_in(stage, disturb):
    """A node whose job has been evicted, and what ends the disturbance."""
    model, (host,) = rolling(1, reboot="Always")
    model.add_job(Job("train"), [host])
    endings = []

    def disturb_once():
        if model.evictions and stage_of(host) == stage and not endings:
            endings.append(disturb(model))

    model.on_write = disturb_once
    run_until(model, host, stage)
    return model, host, endings[0]


@pytest.mark.parametrize("disturb", [edit_cosmetically, touch, change_the_target, replace_the_operator])
@pytest.mark.parametrize("stage", ["StopOperands", "Unload", "Reboot"])
def test_a_drained_node_waits_out_a_change_that_is_settling_and_is_drained_once(stage, disturb):
    model, host, end = disturbed_in(stage, disturb)
    for _ in range(3):
        model.tick()
        model.reconcile()
    assert (stage_of(host), host.reboots) == (stage, 0)

    end()

    assert model.run(hours=1) == "Complete"
    assert (model.evictions, host.reboots, model.version_of(host)) == (1, 1, model.version)


def test_a_drained_node_is_kept_when_a_new_target_settles_in_the_middle_of_a_pass():
    model, host, end = disturbed_in("StopOperands", change_the_target)

    end()

    assert next_step(model, host).reason == "the target has changed"


@pytest.mark.parametrize("disturb", [edit_cosmetically, touch])
def test_a_drained_node_is_given_back_if_nothing_settles(disturb):
    model, host, _ = disturbed_in("StopOperands", disturb)

    assert model.run(hours=0.25) == "Waiting"
    assert (stage_of(host), model.version_of(host), model.queue) == (None, "580", [])


def test_a_driver_pod_that_is_newer_than_the_reboot_is_not_expected_to_restart():
    model, (host,) = rolling(1, reboot="Always")
    run_until(model, host, "Reboot")

    model.change_driver("600")

    assert model.run(hours=2) == "Complete", model.rollout.status.message
    assert (model.version_of(host), host.reboots) == ("600", 1)


def test_a_node_on_which_a_daemon_never_finishes_starting_is_passed_over_for_a_reboot():
    model, hosts = rolling(2, reboot="Always")
    agent = builders.pod("agent", "n0", metadata={"ownerReferences": builders.owned_by("DaemonSet", "agent")})
    model.snapshot.put(builders.patched(agent, {"status": {"phase": "Pending"}}))

    assert model.run(hours=1) == "Blocked"
    assert "n0: pod jobs/agent is still starting" in model.rollout.status.message
    assert [host.reboots for host in hosts] == [0, 1]


def test_a_stage_whose_deletion_never_takes_times_out():
    model, (host,) = rolling(1)
    run_until(model, host, "Verify")
    validator = builders.operand_pod("operator-validator", "n0", "v1", created=0)
    model.snapshot.put(validator)
    model.driver_of(host)["status"]["containerStatuses"][0]["restartCount"] += 1
    model.snapshot.put(model.driver_of(host))
    model.patch(host, next_step(model, host).patch)
    assert (stage_of(host), type(next_step(model, host))) == ("Verify", Delete)

    model.now += 901
    step = next_step(model, host)

    assert isinstance(step, Write)
    assert "Verify timed out: op/operator-validator-n0-0 had still to be deleted" in step.note


def test_a_node_that_takes_a_soaking_canarys_name_is_not_mistaken_for_it():
    model, hosts = rolling(2, canary={"soak": "1h"})
    assert model.run(hours=0.5) == "Waiting"

    hosts[0].obj["metadata"]["uid"] = "its-replacement"
    model.patch(hosts[0], {"status": {"nodeInfo": {"bootID": "first-boot"}}})

    assert model.run(hours=2) == "Complete", model.rollout.status.message
    assert [each.node for each in model.rollout.status.canaries] == ["n1"]


def test_an_undo_is_not_taken_for_that_of_an_earlier_rollout_of_the_same_name():
    model, _ = rolling(1)
    model.reconcile()
    earlier = model.rollout
    owner = builders.patched(builders.cluster_policy(), {"metadata": {"annotations": {names.UNDO: undo.mark(earlier)}}})
    later = Rollout.read(builders.patched(earlier.obj, {"metadata": {"uid": "another"}}))

    assert (undo.is_written(earlier, owner), undo.is_written(later, owner)) == (True, False)


def test_promise_8_a_node_that_is_out_is_told_to_wait_for_the_one_in_flight_and_not_for_itself():
    model, (down, waiting) = rolling(2)
    model.add_job(Job("long", started=model.now - 3600), [down])
    model.add_job(Job("short"), [waiting])
    hold_in_evict(model, waiting)

    model.set_ready(down, False)
    fleet = Fleet(model.snapshot)

    assert "used up by n1 (it is in stage Evict) and 1 more" in Budget(fleet).refusal([model.snapshot.node("n0")])


def test_promise_8_a_budget_that_is_only_too_small_for_a_group_is_not_called_used_up():
    model, (down, *_) = rolling(3, maxUnavailable=2)
    model.set_ready(down, False)

    refusal = Budget(Fleet(model.snapshot)).refusal([model.snapshot.node("n1"), model.snapshot.node("n2")])

    assert refusal.startswith("2 nodes must go together, and part of the maxUnavailable of 2 is used up by n0 (")


def test_promise_4_a_node_that_goes_down_during_the_dry_runs_takes_the_room_of_the_one_chosen(monkeypatch):
    model, hosts = rolling(2)

    async def ask_about(self, fleet, rollout, choice, asked):
        if not choice.start or asked:
            return False
        asked.add(choice.start[0].name)
        model.set_ready(hosts[1], False)
        return True

    monkeypatch.setattr(in_memory.Checks, "ask_about", ask_about)
    monkeypatch.setattr(model, "_advance_node", lambda fleet, host: True)
    model.reconcile()

    assert model.rollout.status.in_flight == ()


def test_each_node_in_flight_learns_of_a_standstill_that_began_while_the_others_were_moved():
    model, _ = rolling(1)
    model.reconcile()
    fleet = Fleet(model.snapshot)
    [rollout] = fleet.active
    assert stop_reasons.find(fleet, rollout) is None

    model.snapshot.unsettled["op/driver"] = "it keeps changing"

    assert "it keeps changing" in stop_reasons.find(fleet, rollout).reason


@pytest.mark.parametrize("version", ["580", "600"], ids=["back", "onward"])
@pytest.mark.parametrize("away", [0, 1, 5], ids="away-{}-minutes".format)
@pytest.mark.parametrize("stage", ["Reboot", "Load"])
def test_promise_6_a_visit_follows_a_change_made_while_the_controller_was_away(stage, away, version, monkeypatch):
    model, [host] = rolling(1, reboot="Always")
    run_until(model, host, stage)
    for _ in range(away):
        model.tick()
    model.change_driver(version)
    with monkeypatch.context() as held_up:  # The records get ahead of the node, as when its writes meet conflicts.
        held_up.setattr(model, "_advance_node", lambda fleet, host: True)
        model.reconcile()

    pass_time(model, 15)

    assert (model.version_of(host), stage_of(host), model.rollout.status.phase) == (version, None, "Complete")


def test_promise_8_a_new_attempt_says_what_the_earlier_one_is_still_waiting_for():
    model, [host] = rolling(1, reboot="Always")
    run_until(model, host, "Reboot")
    model.change_driver("600")
    pass_time(model, 1)
    reason = next_step(model, host).reason

    rollout = progress.follow(Fleet(model.snapshot), model.rollout, {host.name: reason}, set(), model.now)

    assert [(slot.attempt, slot.message) for slot in rollout.status.in_flight] == [(2, reason)]


@pytest.mark.parametrize("minutes", [1, 90])
def test_a_pause_in_a_repair_does_not_blame_the_remedy_for_the_driver_that_had_failed(minutes):
    model, [host] = rolling(1)
    model.bad.add("595")
    assert model.run(hours=2) == "Halted"
    model.change_driver("600")
    interrupt_in(model, host, "Evict")
    model.add_policy({"paused": True})
    pass_time(model, minutes)
    assert (model.version_of(host), stage_of(host) in ("Load", "Failed")) == ("595", True)
    model.add_policy({})
    pass_time(model, 90)

    assert (model.version_of(host), stage_of(host), model.rollout.status.phase) == ("600", None, "Complete")
