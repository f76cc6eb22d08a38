import pytest
import typer

from gpuguard.api import names
from gpuguard.basics import objects
from gpuguard.cli import why as command
from gpuguard.cli.views import why as view
from gpuguard.cluster.authors import Author
from gpuguard.explain import daemon_set, node
from gpuguard.explain.findings.base import Inspection
from gpuguard.explain.reasons import Evidence
from gpuguard.rollout.fleet import Fleet
from tests.support import fleets
from tests.support.fleets import DRIVER, NOW, PLUGIN
from tests.support.reports import advance, fleet, fleet_of, prose


def about(one, **evidence):
    snapshot = one.snapshot()
    return node.why(Inspection(Fleet(snapshot), NOW), snapshot.node("n1"), Evidence(**evidence))


def in_model(model, name, **evidence):
    return node.why(Inspection(fleet(model), model.now), model.snapshot.node(name), Evidence(**evidence))


def reason(why, topic):
    return next(each for each in why.reasons if each.topic == topic)


def restarted(at, note):
    return {"metadata": {"creationTimestamp": objects.timestamp(at)}, "reason": "DriverRestarted", "note": note}


def test_promise_8_a_pending_driver_has_its_diff_its_writers_and_the_command():
    one = fleets.Fleet(DRIVER)
    one.template(DRIVER)["spec"]["containers"][0]["env"] = [
        {"name": "HTTPS_PROXY", "value": "http://bob:hunter2@proxy"}
    ]
    one.revise(DRIVER, image="2")
    authors = {"uid-cluster-policy": Author("helm", NOW - 120), "uid-driver": Author("gpu-operator", NOW - 60)}

    shown = prose(view.draw, why := about(one, authors=authors))

    assert "spec.containers[main].image: driver:1 -> driver:2" in shown
    assert "env[HTTPS_PROXY]: (none) -> http://bob:***@proxy" in shown
    assert "helm wrote ClusterPolicy cluster-policy 2m ago gpu-operator wrote DaemonSet driver 1m ago" in shown
    assert "| kubectl create -f -" in shown
    assert "hunter2" not in why.model_dump_json()


def test_an_amd_node_names_the_version_that_it_is_behind():
    one = fleets.Fleet(PLUGIN, vendor="amd")
    one.owner["spec"]["driver"]["version"] = "2"

    assert reason(about(one), "Outdated").changes == ("driver version: 1 -> 2",)


def test_the_controllers_event_gives_the_cause_of_a_restart():
    note = "The NVIDIA driver restarted: the node lost the label pci-10de.present. See: gpuguard why n1"

    found = reason(about(fleets.Fleet(DRIVER), events=[restarted(NOW - 2000, note)]), "Restart")

    assert found.message == "33m20s ago, the NVIDIA driver restarted: the node lost the label pci-10de.present"


def test_an_event_about_an_earlier_restart_is_not_given_for_the_last():
    events = [restarted(NOW - 3000, "The NVIDIA driver restarted: the node rebooted")]

    assert "rebooted" not in reason(about(fleets.Fleet(DRIVER), events=events), "Restart").message


@pytest.mark.parametrize(
    ("arrange", "ready_since", "story"),
    [
        (lambda one: one.set(DRIVER, restarts=1), NOW - 1100, "most likely a reboot"),
        (lambda one: one.set(DRIVER, restarts=3), NOW - 9000, "kubectl logs -n gpu driver-pod"),
        (lambda one: one.revise(DRIVER, image="2").start(DRIVER), None, "It has the last change to driver"),
        (
            lambda one: one.revise(DRIVER, chart="2").start(DRIVER),
            None,
            "the pod was deleted, or the node lost a label",
        ),
        (
            lambda one: one.node["metadata"].update(creationTimestamp=objects.timestamp(NOW - 2050)),
            None,
            "since it was installed",
        ),
    ],
)
def test_once_events_have_expired_the_pod_still_tells(arrange, ready_since, story):
    one = fleets.Fleet(DRIVER)
    arrange(one)

    assert story in reason(about(one, ready_since=ready_since), "Restart").message


def test_a_rollouts_record_outlasts_its_events():
    model = fleet_of(1, {})
    model.run()

    found = reason(in_model(model, "n0"), "Restart")

    assert "during rollout default-1" in found.message
    assert found.changes == ("spec.containers[main].image: nvidia/driver:580 -> nvidia/driver:595",)


def test_a_node_in_flight_shows_its_stage_and_journal():
    model = advance(fleet_of(2, {}), lambda rollout: rollout.in_flight)
    model.tick()

    shown = prose(view.draw, in_model(model, "n0"))

    assert "rollout default-1 has had it in stage StopOperands for 1m" in shown
    assert "gpuguard will put back: the cordon; the labels nvidia.com/gpu.deploy.operator-validator" in shown
    assert "other nodes go first" in reason(in_model(model, "n1"), "Queued").message


def test_promise_8_a_failed_node_and_those_behind_it_name_the_way_on():
    model = fleet_of(2, {})
    model.hosts["n0"].broken = True
    model.run()

    assert "$ gpuguard rollout retry default-1 or $ gpuguard rollout undo default-1" in prose(
        view.draw, in_model(model, "n0")
    )
    assert "n0 failed" in reason(in_model(model, "n1"), "Queued").message


def test_only_the_budget_that_covers_the_pod_is_named():
    def budget(name, selector, allowed=0):
        status = {"disruptionsAllowed": allowed, "currentHealthy": 1, "desiredHealthy": 1, "expectedPods": 1}
        return {"metadata": {"name": name, "namespace": "jobs"}, "spec": {"selector": selector}, "status": status}

    model = advance(fleet_of(1, {"paused": True}, busy=[0]), lambda _: True)
    budgets = [
        budget("all", {}),
        budget("none", None),
        budget("other", {"matchLabels": {"a": "b"}}),
        budget("lax", {}, 1),
    ]

    why = in_model(model, "n0", refusal="refused", budgets=budgets)

    assert [each.topic for each in why.reasons[:3]] == ["Blocked", "Budget", "Outdated"]
    assert why.reasons[1].message.endswith("kubectl edit pdb all -n jobs")


def test_a_held_label_is_named_with_its_age():
    one = fleets.Fleet(DRIVER)
    held = f'{{"version":1,"labels":{{"{fleets.GPU}":"{objects.timestamp(NOW - 90)}"}}}}'
    one.node["metadata"]["annotations"][names.HELD_LABELS] = held

    assert "1m30s ago, Node Feature Discovery dropped pci-10de.present" in reason(about(one), "Held").message


@pytest.mark.parametrize(
    ("name", "arrange", "topics"),
    [
        (DRIVER, lambda one: None, ["LastChange"]),
        (DRIVER, lambda one: one.revise(DRIVER, image="2"), ["Pending", "Outdated"]),
        (DRIVER, lambda one: one.set(DRIVER, ready=False), ["Unavailable", "LastChange"]),
        (PLUGIN, lambda one: one.revise(PLUGIN, image="2"), ["Operands", "Outdated"]),
        (PLUGIN, lambda one: one.ignore(PLUGIN), ["Unprotected", "LastChange"]),
    ],
)
def test_a_daemon_set_says_who_is_going_to_roll_it(name, arrange, topics):
    one = fleets.Fleet(DRIVER, PLUGIN)
    arrange(one)
    snapshot = one.snapshot()

    why = daemon_set.why(Inspection(Fleet(snapshot), NOW), command.find(snapshot, name), Evidence(events=None))

    assert [each.topic for each in why.reasons] == topics
    assert "You may not list them" in prose(view.draw, why)


@pytest.mark.parametrize("wanted", ["n1", "node/n1", "driver", "ds/driver", "daemonset.apps/driver", "gpu/driver"])
def test_names_are_taken_as_kubectl_prints_them(wanted):
    assert command.find(fleets.Fleet(DRIVER).snapshot(), wanted).name == wanted.rpartition("/")[2]


@pytest.mark.parametrize(
    ("wanted", "hint"),
    [("drivr", "Did you mean driver?"), ("\x1b[2Jzz", "[2Jzz'"), ("gone-17", "gpuguard history gone-17")],
)
def test_an_unknown_name_is_one_line(wanted, hint, capsys):
    with pytest.raises(typer.Exit):
        command.find(fleets.Fleet(DRIVER).snapshot(), wanted)

    (line,) = capsys.readouterr().err.splitlines()
    assert line.isprintable()
    assert line.endswith(hint)


@pytest.mark.parametrize("name", ["job/train", "job.batch/train", "pytorchjob/train"])
def test_an_owner_who_names_a_job_is_sent_to_its_pods(name, capsys):
    with pytest.raises(typer.Exit):
        command.command(name, namespace="ml")

    assert capsys.readouterr().err.endswith("as pod/NAME. To list them: kubectl get pods -n ml\n")
