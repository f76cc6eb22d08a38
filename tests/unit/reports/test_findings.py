"""Whatever is broken shows in every view, and a healthy fleet raises nothing in any."""

from types import SimpleNamespace

import pytest
from prometheus_client import REGISTRY

from gpuguard.api import names
from gpuguard.basics import messages, objects
from gpuguard.cli.views import doctor as doctor_view
from gpuguard.cli.views import status as status_view
from gpuguard.controller.findings import Findings
from gpuguard.explain import doctor, node, policy_status, status
from gpuguard.explain.findings.base import Inspection
from gpuguard.explain.reasons import Evidence
from gpuguard.rollout.fleet import Fleet
from gpuguard.vendors.nvidia import names as nvidia
from tests.support import fleets
from tests.support.fleets import DRIVER, NOW, PLUGIN, VALIDATOR
from tests.support.reports import diagnosed, fleet, fleet_of, planned, prose


def governed(**options):
    one = fleets.Fleet(DRIVER, PLUGIN, **options)
    one.add_policy(name="default")
    return one


def looked_at(snapshot, times=2):
    """As the controller does."""
    cluster = SimpleNamespace(announce=lambda changes: None)
    reconciler = Findings(SimpleNamespace(snapshot=snapshot, clock=lambda: NOW, cluster=cluster))
    for _ in range(times):
        reconciler.look()
    return snapshot


def degraded(snapshot):
    whole = Fleet(snapshot)
    state = policy_status.status(whole, whole.policies["default"], NOW)
    return next(each for each in state.conditions if each.type == "Degraded")


def crashing_driver():
    one = governed()
    one.set(DRIVER, ready=False, restarts=5)
    return one.snapshot()


def rolling_update():
    one = governed()
    one.daemon_sets[DRIVER]["spec"]["updateStrategy"] = {"type": "RollingUpdate"}
    return one.snapshot()


def stray_fence():
    one = governed()
    one.node["metadata"]["annotations"][names.FENCED] = objects.timestamp(NOW)
    return one.snapshot()


def left_paused():
    one = governed()
    one.labels[nvidia.DEPLOY + "dcgm-exporter"] = "paused-for-driver-upgrade"
    return one.snapshot()


def flapping():
    snapshot = governed().snapshot()
    snapshot.unsettled["gpu/driver"] = messages.typed(messages.Kind.FLAPPING, "it is flapping")
    return snapshot


@pytest.mark.parametrize(
    ("broken", "kind", "words"),
    [
        (crashing_driver, "NoWorkingGPU", "is not ready"),
        (rolling_update, "RollingUpdate", "still on RollingUpdate"),
        (stray_fence, "StrayFence", "no rollout wants"),
        (left_paused, "PauseLabels", "operands are paused"),
        (flapping, "Flapping", "is flapping"),
        (lambda: governed(upgrader=True).snapshot(), "TwoUpgraders", "own upgrader is on"),
    ],
)
def test_promise_8_a_problem_shows_in_every_view(broken, kind, words):
    snapshot = looked_at(broken())
    inspection = Inspection(Fleet(snapshot), NOW)
    checkup, glance = doctor.build(inspection), status.build(inspection)
    answers = node.why(inspection, snapshot.node("n1"), Evidence()).reasons

    assert [each.kind for each in checkup.findings if each.level == "problem"] == [kind]
    assert "1 problem" in prose(doctor_view.draw, checkup)
    assert "1 problem" in prose(status_view.draw, glance)
    assert words in prose(status_view.draw, glance)
    assert any(words in each.message for each in answers)
    assert (degraded(snapshot).status, degraded(snapshot).reason) == ("True", kind)
    assert "NODE" not in degraded(snapshot).message
    assert REGISTRY.get_sample_value("gpuguard_findings", {"finding": kind, "level": "problem"}) == 1


def test_a_healthy_fleet_raises_nothing():
    snapshot = looked_at(governed().snapshot())
    glance = status.build(Inspection(Fleet(snapshot), NOW))

    assert doctor.build(Inspection(Fleet(snapshot), NOW)).healthy
    assert (glance.problems, glance.nodes, glance.notices) == (0, (), ())
    assert degraded(snapshot).status == "False"


def test_a_healthy_rollout_is_at_no_moment_a_problem():
    model = fleet_of(3, {"canary": {"soak": "5m"}}, busy=[0])
    for minute in range(60):
        model.reconcile()
        assert [each for each in diagnosed(fleet(model), model.now) if each.level == "problem"] == []
        if minute == 20:
            model.finish(model.jobs["job0"])
        model.tick()
    assert model.rollout.status.phase == "Complete"


@pytest.mark.parametrize(("age", "kind", "level"), [(60, "Starting", "advice"), (1300, "NoWorkingGPU", "problem")])
def test_a_driver_that_is_starting_is_named_and_is_a_problem_only_once_it_is_overdue(age, kind, level):
    one = governed()
    one.set(DRIVER, ready=False)
    snapshot = one.snapshot()
    made = next(pod.created for daemon, pod in snapshot.node("n1").operands if daemon.name == DRIVER)

    [found] = (each for each in diagnosed(Fleet(snapshot), made + age) if each.check == "drivers")

    assert (found.kind, found.level, found.items) == (kind, level, ("n1",))


@pytest.mark.parametrize(("validated", "kind"), [(NOW - 30, "NoWorkingGPU"), (NOW - 900, "Starting")])
def test_a_new_driver_that_has_worked_and_failed_is_not_starting(validated, kind):
    one = fleets.Fleet(DRIVER, PLUGIN, VALIDATOR)
    one.set(DRIVER, ready=False, created=NOW - 100, started=NOW - 90)
    one.set(VALIDATOR, started=validated)

    assert [each.kind for each in diagnosed(Fleet(one.snapshot()), NOW) if each.check == "drivers"] == [kind]


def test_a_problem_on_one_pool_does_not_degrade_another():
    model = fleet_of(2, {"nodeSelector": {"matchLabels": {"pool": "a"}}}, version=None)
    model.patch(model.hosts["n0"], {"metadata": {"labels": {"pool": "a"}}})
    model.patch(model.hosts["n1"], {"metadata": {"annotations": {names.FENCED: objects.timestamp(NOW)}}})

    assert not doctor.build(Inspection(fleet(model), model.now)).healthy
    assert degraded(looked_at(model.snapshot)).status == "False"


def test_a_new_leader_keeps_the_condition_until_it_has_looked():
    snapshot = looked_at(crashing_driver())
    whole = Fleet(snapshot)
    policy = whole.policies["default"]
    restarted = crashing_driver()
    restarted.put(policy.obj | {"status": policy_status.status(whole, policy, NOW).as_json()})

    assert degraded(looked_at(restarted, times=1)).status == "True"


def test_every_command_says_that_the_controller_is_down():
    snapshot = governed().snapshot()
    inspection = Inspection(Fleet(snapshot), NOW, controller_trouble=messages.run("no controller", "kubectl get pods"))
    probed = [doctor.result("controller", "ok", "a controller holds the Lease")]

    assert [each.level for each in doctor.build(inspection, probed).findings if each.check == "controller"] == [
        "problem"
    ]
    assert [each.kind for each in status.build(inspection).notices] == ["Controller"]
    assert "Controller" in [each.topic for each in node.why(inspection, snapshot.node("n1"), Evidence()).reasons]


def test_a_plan_names_what_will_hold_its_rollout_up():
    assert any("is flapping" in note for note in planned(flapping(), NOW).notes)


@pytest.mark.parametrize(("state", "is_offered"), [("upgrade-done", True), ("pod-restart-required", False)])
def test_no_view_advises_switching_an_upgrader_off_in_mid_upgrade(state, is_offered):
    one = governed(upgrader=True).revise(DRIVER, image="2")
    one.labels[nvidia.UPGRADE_STATE] = state
    snapshot = one.snapshot()

    [rollout] = planned(snapshot, NOW).rollouts
    advised = " ".join(command for each in diagnosed(Fleet(snapshot)) for command in each.commands)

    assert ("autoUpgrade" in rollout.hold, "autoUpgrade" in advised) == (is_offered, is_offered)
