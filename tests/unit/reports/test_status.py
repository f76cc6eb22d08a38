import pytest

from gpuguard.api import names
from gpuguard.api.record import Waiting
from gpuguard.basics import messages, objects
from gpuguard.cli.views import status as view
from gpuguard.explain import activity, status
from gpuguard.explain.findings.base import Inspection
from gpuguard.rollout.fleet import Fleet
from tests.support import builders, fleets
from tests.support.reports import advance, fleet, fleet_of, prose, text


def report(model):
    return status.build(Inspection(fleet(model), model.now))


def test_a_rollout_shows_its_progress_versions_and_nodes_in_flight():
    model = advance(fleet_of(8, {"maxUnavailable": 2}), lambda rollout: rollout.updated == 2)
    model.tick()

    assert text(view.draw, report(model)).splitlines() == [
        "8 GPU nodes, 6 in service; policy: default",
        "",
        "Rollout default-1  NVIDIA driver 580 -> 595  Progressing",
        "  ########>>>>>>>>------------------  2/8 done, about 11m left",
        "  2 in flight, 4 to come",
        "  0 jobs killed, 0 GPU-hours lost, 1.3 GPU-hours withheld",
        "",
        "Drivers",
        "  NVIDIA 595  2 nodes",
        "  NVIDIA 580  6 nodes  outdated",
        "",
        "Nodes",
        "  n2  StopOperands  1m",
        "  n3  StopOperands  1m",
    ]


@pytest.mark.parametrize(
    "policy",
    [{}, {"maxUnavailable": 3}, {"maxUnavailable": 4, "canary": {"soak": "30m"}}],
    ids=["one", "three", "canary"],
)
def test_the_time_remaining_is_what_it_then_takes(policy):
    model = advance(fleet_of(10, policy), lambda rollout: rollout.updated)
    promised = model.now + report(model).rollouts[0].seconds_remaining

    assert model.run() == "Complete"
    assert model.now == pytest.approx(promised, abs=model.step)


def test_no_time_is_promised_before_a_node_has_been_timed():
    assert report(advance(fleet_of(3, {}), lambda rollout: rollout.in_flight)).rollouts[0].seconds_remaining is None


def test_a_rollout_that_awaits_approval_shows_its_diff():
    shown = prose(view.draw, report(advance(fleet_of(2, {"approval": "Manual"}), lambda _: True)))

    assert "spec.containers[main].image: nvidia/driver:580 -> nvidia/driver:595" in shown
    assert "$ gpuguard rollout approve default-1" in shown


def test_promise_8_a_failed_node_comes_first_with_the_commands_that_go_on():
    model = fleet_of(4, {})
    model.hosts["n0"].broken = True
    model.set_ready(model.hosts["n3"], False)
    model.add_policy({"maxUnavailable": 2})
    assert model.run() == "Halted"

    assert [(node.name, node.stage) for node in report(model).nodes] == [("n0", "Failed"), ("n3", "Blocked")]
    shown = prose(view.draw, report(model))
    assert "Load timed out" in shown
    assert "$ gpuguard rollout retry default-1 or $ gpuguard rollout undo default-1" in shown


@pytest.mark.parametrize(
    ("tag", "version"),
    [
        ("595.91.07-ubuntu22.04", "595.91.07"),
        ("595.91.07-bad-ubuntu22.04", "595.91.07-bad"),
        ("580.95.05-grid-rhcos4.18", "580.95.05-grid"),
        ("580.95.05-sl-micro6.1", "580.95.05"),
        ("580-6.8.0-1-generic-ubuntu24.04", "580"),
        ("580@sha256:ab", "sha256:ab"),
    ],
)
def test_a_drivers_version_is_its_tag_without_the_kernel_and_the_os(tag, version):
    one = fleets.Fleet(fleets.DRIVER).revise(fleets.DRIVER, image=tag).start(fleets.DRIVER)

    assert [each.version for each in status.build(Inspection(Fleet(one.snapshot()), fleets.NOW)).drivers] == [version]


@pytest.mark.parametrize("version", [None, "595"], ids=["idle", "in a rollout"])
def test_a_pause_is_shown_once_even_with_nothing_to_roll_out(version):
    model = fleet_of(1, {"paused": True}, version=version)
    model.reconcile()

    assert prose(view.draw, report(model)).count("$ gpuguard rollout resume default") == 1


def test_a_forged_journal_is_named_and_not_believed():
    model = fleet_of(1, version=None)
    model.patch(model.hosts["n0"], {"metadata": {"annotations": {names.JOURNAL: "\x1b[2J"}}})

    assert "$ gpuguard release --node n0" in prose(view.draw, report(model))


@pytest.mark.exhaustive
def test_two_thousand_nodes_take_one_screen():
    model = fleet_of(2000, {"maxUnavailable": 60})
    for number in range(1900, 1940):
        model.set_ready(model.hosts[f"n{number}"], False)
    model.reconcile()
    blocked = [Waiting(node=f"n{n}", reason=f"pod jobs/p-{n} cannot be evicted") for n in range(1990, 2000)]
    rollout = model.rollout.with_status(blocked=(*model.rollout.status.blocked, *blocked), blocked_count=500)
    model.snapshot.put(rollout.obj | {"status": rollout.status.as_json()})

    shown = text(view.draw, report(model))

    assert len(shown.splitlines()) <= 24
    assert "20 StopOperands, 500 Blocked" in shown
    assert "n1900 +39" in shown
    assert "n1990 +9" in shown


def test_what_no_rollout_covers_is_reported_too():
    one = fleets.Fleet(fleets.DRIVER, fleets.PLUGIN).revise(fleets.DRIVER, image="2").revise(fleets.PLUGIN, image="2")
    held = f'{{"version":1,"labels":{{"{fleets.GPU}":"{objects.timestamp(fleets.NOW)}"}}}}'
    one.node["metadata"]["annotations"][names.HELD_LABELS] = held
    snapshot = one.snapshot()
    snapshot.unsettled["gpu/driver"] = messages.typed(messages.Kind.FLAPPING, "It is flapping")

    found = status.build(Inspection(Fleet(snapshot), fleets.NOW))

    assert [notice.kind for notice in found.notices] == ["Flapping", "Held", "Pending", "Operands"]
    assert "| kubectl create -f -" in prose(view.draw, found)
    assert "$ gpuguard why n1" in prose(view.draw, found)


@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
def test_a_change_that_the_vendors_upgrader_has_is_not_called_pending(vendor):
    one = fleets.Fleet(fleets.DRIVER if vendor == "nvidia" else fleets.PLUGIN, vendor=vendor, upgrader=True)
    one.owner["spec"]["driver"]["version"] = "2"
    if vendor == "nvidia":
        one.revise(fleets.DRIVER, image="2")

    found = status.build(Inspection(Fleet(one.snapshot()), fleets.NOW))

    assert [notice.kind for notice in found.notices] == ["Upgrader", "Policy"]
    assert [(each.version, each.outdated) for each in found.drivers] == [("1", True)]


@pytest.mark.parametrize(
    ("holder", "age", "cause"), [("a", 40, None), ("a", 300, "renewed its Lease 5m ago"), ("", 0, "no controller")]
)
def test_a_dead_controller_shows_in_its_lease(holder, age, cause):
    spec = {"holderIdentity": holder, "leaseDurationSeconds": 15, "renewTime": objects.timestamp(fleets.NOW - age)}

    trouble = activity.controller_trouble({"spec": spec}, fleets.Fleet().snapshot(), fleets.NOW)

    assert trouble is None if cause is None else cause in trouble


def flap(key, at):
    namespace, name = key.split("/")
    return {
        "metadata": {"creationTimestamp": objects.timestamp(0)},
        "regarding": {"namespace": namespace, "name": name},
        "series": {"count": 9, "lastObservedTime": objects.timestamp(at)},
        "reason": "Flapping",
        "note": "It is flapping: it changes (a: 1 -> 2; b: (none) -> 3); nothing rolls",
    }


@pytest.mark.parametrize(
    ("age", "leading_for", "lasts"), [(599, 9000, True), (601, 9000, False), (60, 60, True), (60, 30, False)]
)
def test_a_flap_ends_with_the_window_or_with_the_controller_that_saw_it(age, leading_for, lasts):
    lease = {"spec": {"acquireTime": objects.timestamp(fleets.NOW - leading_for)}}

    found = activity.flapping(
        [flap("gpu/driver", fleets.NOW - age)], lease, Fleet(fleets.Fleet().snapshot()), fleets.NOW
    )

    assert found == (
        {"gpu/driver": "It is flapping: it changes (a: 1 -> 2; b: (none) -> 3); nothing rolls"} if lasts else {}
    )


@pytest.mark.parametrize(("after_opening", "lasts"), [(-20, False), (20, True)])
def test_a_flap_is_over_once_a_rollout_has_opened(after_opening, lasts):
    model = advance(fleet_of(1, {}), lambda _: True)
    opened, record = model.now, model.rollout.obj
    model.snapshot.put(record | {"metadata": record["metadata"] | {"creationTimestamp": objects.timestamp(opened)}})

    found = activity.flapping([flap("op/driver", opened + after_opening)], None, fleet(model), opened + 60)

    assert bool(found) == lasts


def test_an_expedited_rollout_says_by_when():
    model = advance(fleet_of(1, {"strategy": "Auto"}, busy=[0]), lambda _: True)
    order = {"by": "2030-01-02T00:00:00Z", "cutOff": "2030-01-01T23:00:00Z", "requestedAt": "2030-01-01T00:00:00Z"}
    model.snapshot.put(builders.patched(model.rollout.obj, {"spec": {"expedites": [order]}}))

    assert "Expedited, to finish by 2030-01-02T00:00:00Z" in prose(view.draw, report(model))


def test_a_soak_is_shown_while_other_nodes_wait_for_jobs():
    model = fleet_of(2, {"strategy": "Auto", "canary": {"soak": "2h"}}, busy=[1])
    model.run(hours=1)

    assert "canary n0 must stay healthy until" in prose(view.draw, report(model))
