"""What status, why, plan and doctor say of operands that wait, and of a refresh that has stopped."""

import pytest

from gpuguard.basics import objects
from gpuguard.cli.views import plan as plan_view
from gpuguard.cli.views import status as status_view
from gpuguard.explain import daemon_set, node, status
from gpuguard.explain.findings.base import Inspection
from gpuguard.explain.reasons import Evidence
from tests.support import builders
from tests.support.fleets import PLUGIN, TOOLKIT
from tests.support.reports import diagnosed, fleet, planned, prose
from tests.support.toolkit_model import NEW, TEST, ToolkitModel

HOLDS = [
    (PLUGIN, {"paused": True}, "is paused", "gpuguard rollout resume default"),
    (
        PLUGIN,
        {"windows": [{"start": "12:00"}]},
        "window opens at 2027-01-05T12:00",
        "kubectl edit gpurolloutpolicy default",
    ),
    (TOOLKIT, {"paused": True}, "is paused", "gpuguard rollout resume default"),
    (TOOLKIT, {"windows": [{"start": "12:00"}]}, "window opens at", "kubectl edit gpurolloutpolicy default"),
    (TOOLKIT, {"approval": "Manual"}, "approval is Manual", "gpuguard rollout approve default-toolkit-1"),
]


def about_operands(model):
    return [each for each in status.build(Inspection(fleet(model), model.now)).notices if each.kind == "Operands"]


def reasons(why):
    return [each for each in why.reasons if each.topic == "Operands"]


@pytest.mark.parametrize(("operand", "spec", "cause", "command"), HOLDS)
def test_every_report_says_what_an_operand_waits_for_and_what_lets_it_go_on(operand, spec, cause, command):
    model = ToolkitModel(2, **spec)
    model.change(operand, NEW)
    model.pass_minutes(1)
    found, daemon = fleet(model), model.snapshot.daemons[f"uid-{operand}"]
    [refresh] = planned(model.snapshot, model.now).refreshes

    for said in (
        about_operands(model),
        reasons(node.why(Inspection(found, model.now), model.snapshot.node("n0"), Evidence())),
        reasons(daemon_set.why(Inspection(found, model.now), daemon, Evidence())),
        refresh.waiting,
    ):
        assert any(cause in each.message and command in each.commands for each in said), said
    assert (refresh.pods, refresh.waiting[0].pods) == (2, 2)


def test_status_shows_a_toolkits_rollout_and_what_awaits_approval():
    model = ToolkitModel(2, approval="Manual")
    model.change(TOOLKIT, NEW)
    model.pass_minutes(1)
    text = prose(status_view.draw, status.build(Inspection(fleet(model), model.now)))
    for words in ("NVIDIA toolkit t1 -> t2 AwaitingApproval", "0/2 done", "container-toolkit:t2"):
        assert words in text


def problems(model):
    return [
        each.items
        for each in diagnosed(fleet(model), model.now)
        if each.check == "operands" and each.level == "problem"
    ]


def test_a_plan_foresees_what_a_toolkit_edit_will_need():
    model = ToolkitModel(2, approval="Manual", canary={"soak": "1h"}, verify=TEST)
    edited = builders.patched(
        model.snapshot.resources["ClusterPolicy"]["cluster-policy"], {"spec": {"toolkit": {"version": "9"}}}
    )
    text = prose(plan_view.draw, planned(model.snapshot, model.now, edited))
    for words in ("container-toolkit: 2 pods Held:", "approval is Manual", "container runtime", "for 1h", "verify pod"):
        assert words in text


def test_a_plan_holds_nothing_that_only_awaits_its_turn():
    model = ToolkitModel(2)
    model.change(TOOLKIT, NEW)
    model.change(PLUGIN, "p2")
    assert [(each.pods, each.waiting) for each in planned(model.snapshot, model.now).refreshes] == [(2, ())] * 2


def stopped(nodes, minutes=15):
    model = ToolkitModel(nodes)
    model.bad.add("p2")
    model.change(PLUGIN, "p2")
    model.pass_minutes(1)
    waiting = [{"name": "main", "state": {"waiting": {"reason": "ImagePullBackOff"}}}]
    first = model.nodes[0]
    model._put(first, builders.patched(model.pod_of(first, PLUGIN), {"status": {"containerStatuses": waiting}}))
    model.pass_minutes(minutes)
    return model


def test_a_stopped_refresh_is_named_with_its_node_and_nothing_is_said_to_be_replaced():
    stop, others = about_operands(model := stopped(3))
    assert problems(model) == [("n0",)]
    assert "has stopped: device-plugin is not ready on n0 (ImagePullBackOff)" in stop.message
    assert stop.commands[-1] == "kubectl label node n0 gpuguard.io/skip=true"
    assert (others.nodes, "the refresh has stopped at n0" in others.message) == (("n1", "n2"), True)
    assert stop.message in [
        each.message
        for each in node.why(Inspection(fleet(model), model.now), model.snapshot.node("n0"), Evidence()).reasons
    ]


def test_a_pod_that_still_has_time_stops_nothing():
    [notice] = about_operands(model := stopped(3, minutes=5))
    assert not problems(model)
    assert "replaced in turn" in notice.message


@pytest.mark.parametrize(("seconds", "expected"), [(5, []), (601, [("n0",)])])
def test_a_pod_that_will_not_stop_counts_from_its_deletion_however_long_the_change_had_waited(seconds, expected):
    model = ToolkitModel(2, paused=True)
    model.change(PLUGIN, "p2")
    model.now += 86400
    going = {"metadata": {"deletionTimestamp": objects.timestamp(model.now - seconds + 30)}}
    model._put(model.nodes[0], builders.patched(model.pod_of(model.nodes[0], PLUGIN), going))
    assert problems(model) == expected


def test_an_operand_that_failed_on_the_last_node_is_named_too():
    [notice] = about_operands(model := stopped(1))
    assert problems(model) == [("n0",)]
    assert (notice.nodes, "device-plugin is not ready (ImagePullBackOff)" in notice.message) == (("n0",), True)
