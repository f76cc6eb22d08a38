"""The referee's checks of promise 8, on reports written by hand."""

import pytest

from gpuguard.sandbox.referee import reports
from gpuguard.sandbox.referee.record import SKIP, STAGE
from gpuguard.sandbox.referee.reports import Machine, Reports


def machine(name="gpu-1", labels=None, driver="595", **state):
    return Machine({"metadata": {"name": name, "labels": labels or {}}, "spec": {}}, "nvidia", driver, "595", **state)


def stored(name, *conditions, phase=None, **spec):
    status = {"phase": phase, "conditions": [{"type": each, "status": "True"} for each in conditions]}
    return {"metadata": {"name": name}, "spec": spec, "status": status}


def finding(level, *items, message=""):
    return {"check": "drivers", "level": level, "message": message, "items": items}


def verdict(first, findings=(), policy=("Ready",), rollout=None, **status):
    """On a fleet whose second node is healthy. By default every report says that all is well."""
    doctor = {"healthy": all(each["level"] != "problem" for each in findings), "findings": findings}
    drivers = [{"vendor": "nvidia", "version": "595", "ready": True, "outdated": False, "nodes": 2}]
    well = {"gpuNodes": 2, "inService": 2, "rollouts": [], "drivers": drivers, "nodes": [], "notices": []}
    well["problems"] = int(not doctor["healthy"])
    said = Reports([stored("default", *policy)], [rollout] if rollout else [], doctor, well | status)
    return [breach.text for breach in reports.breaches([first, machine("gpu-10")], said)]


UNAVAILABLE = {"inService": 1, "nodes": [{"name": "gpu-1", "stage": "Unavailable"}]}
UNNAMED = "gpu-1 has no working GPU, and doctor does not name it"
NO_PROBLEM = "gpu-1 has no working GPU, and doctor or status finds no problem"


def test_a_node_without_a_gpu_cannot_pass_for_well():
    assert verdict(machine()) == []
    assert verdict(machine(has_gpus=False)) == [
        "gpu-1 has no working GPU, and status does not say so",
        UNNAMED,
        NO_PROBLEM,
        "policy default is not Degraded, though gpu-1 has no working GPU",
        "status counts more nodes in service than there are",
    ]


@pytest.mark.parametrize(
    ("state", "said", "breaches"),
    [
        ({}, finding("problem", "gpu-1"), []),
        ({}, finding("problem", message="look at gpu-1."), []),
        ({}, finding("problem", "gpu-10", message="gpu-10 is broken"), [UNNAMED]),
        ({}, finding("advice", "gpu-1"), [NO_PROBLEM]),
        ({"is_up": False}, finding("advice", "gpu-1"), []),
        ({"is_up": False}, finding("ok", "gpu-1"), [UNNAMED]),
        ({"labels": {STAGE: "Load"}}, finding("ok"), []),
        ({"labels": {STAGE: "Failed"}}, finding("ok"), [UNNAMED]),
    ],
)
def test_doctor_names_it_unless_a_visit_is_under_way(state, said, breaches):
    assert verdict(machine(has_gpus=False, **state), [said], policy=("Degraded",), **UNAVAILABLE) == breaches


@pytest.mark.parametrize(
    ("said", "alarm"),
    [
        ({"findings": [finding("problem")]}, "doctor has a problem with drivers"),
        ({"notices": [{"kind": "Pending"}]}, "status has a notice of kind Pending"),
        ({"inService": 1}, "status counts too few nodes in service"),
        ({"nodes": [{"name": "gpu-1", "stage": "Fenced"}]}, "status lists gpu-1 as Fenced"),
        ({"drivers": []}, "status counts other drivers than are loaded"),
        ({"problems": 1}, "doctor or status finds a problem"),
        ({"policy": ()}, "default is Stalled, Degraded or not Ready"),
        ({"policy": ("Ready", "Degraded")}, "default is Stalled, Degraded or not Ready"),
    ],
)
def test_a_healthy_fleet_raises_no_alarm(said, alarm):
    assert f"the fleet is healthy, and {alarm}" in verdict(machine(), **said)


def test_every_view_names_a_stalled_rollout():
    def halted(*conditions):
        return stored("default-1", *conditions, phase="Halted", policy="default", vendor="nvidia")

    shown = [{"name": "default-1", "phase": "Halted", "message": "gpu-1 failed"}]
    named = [finding("problem", message="rollout default-1 is Halted")]
    outdated = machine(driver="580")

    assert verdict(outdated, named, ("Stalled",), halted("Stalled"), rollouts=shown) == []
    assert verdict(outdated, rollout=halted()) == [
        "default-1 is stalled, and its conditions do not say so",
        "policy default is not Stalled, though a rollout of it is",
        "policy default is Ready, though gpu-1 is not done",
        "default-1 is held up, and status does not say why",
        "default-1 is stalled, and doctor does not name it",
    ]


@pytest.mark.parametrize(
    ("state", "is_stuck"), [({}, True), ({"has_jobs": True}, False), ({"labels": {SKIP: "true"}}, False)]
)
def test_a_rollout_with_nothing_to_wait_for_has_to_get_on_or_say_that_it_cannot(state, is_stuck):
    waiting = stored("default-1", phase="Waiting", policy="default", vendor="nvidia")
    breach = "no outdated nvidia node is being upgraded or has a job, and no rollout says that it is held up"

    assert verdict(machine(driver="580", **state), policy=(), rollout=waiting) == [breach] * is_stuck


def test_a_wait_for_approval_is_a_reason_too():
    awaiting = stored("default-1", phase="AwaitingApproval", policy="default", vendor="nvidia")
    shown = [{"name": "default-1", "phase": "AwaitingApproval", "message": "it repeats a change that was undone"}]

    assert verdict(machine(driver="580"), policy=(), rollout=awaiting, rollouts=shown) == []
