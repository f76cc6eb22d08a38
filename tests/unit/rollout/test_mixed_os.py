"""A ClusterPolicy has one driver image for all nodes, built for the OS of whichever node the operator asks."""

import pytest

from gpuguard.cluster import platforms
from gpuguard.rollout.fleet import Fleet
from gpuguard.vendors import nfd
from tests.support import fleets
from tests.support.model import Model, run_until, stage_of
from tests.support.reports import diagnosed


def running(version):
    return {nfd.OS_ID: "ubuntu", nfd.OS_VERSION: version}


def mixed():
    model = Model()
    hosts = [model.add_node(f"n{index}", labels=running(os)) for index, os in enumerate(["22.04", "22.04", "20.04"])]
    model.add_policy({"maxUnavailable": 3})
    return model, hosts


@pytest.mark.parametrize(
    ("tag", "os", "fits"),
    [
        ("580.95.05-ubuntu24.04", ("ubuntu", "24.04"), True),
        ("580.95.05-ubuntu22.04", ("ubuntu", "24.04"), False),
        ("580-6.8.0-45-generic-ubuntu22.04", ("ubuntu", "24.04"), False),
        ("580.95.05-rhel9", ("rhel", "9.6"), True),
        ("580.95.05-rhel9.6", ("rhel", "9.6"), True),
        ("580.95.05-rhel8", ("rhel", "9.6"), False),
        ("580.95.05-rocky9", ("rhel", "9.6"), False),
        ("580.95.05-sl-micro6.0", ("sl-micro", "6.0"), True),
        ("580.95.05-grid", ("ubuntu", "24.04"), True),
        ("x@sha256:abc1", ("ubuntu", "24.04"), True),
        ("580.95.05-ubuntu22.04", ("", ""), True),
    ],
)
def test_an_image_fits_unless_its_tag_names_another_os(tag, os, fits):
    fleet = fleets.Fleet(fleets.DRIVER).revise(fleets.DRIVER, image=tag)
    fleet.labels[nfd.OS_ID], fleet.labels[nfd.OS_VERSION] = os
    assert (platforms.misfit(fleet.view(), "nvidia") is None) is fits


def test_an_image_rolls_only_to_its_own_os_and_the_odd_node_is_named():
    model, hosts = mixed()
    model.change_driver("595-ubuntu20.04")

    assert model.run(hours=1) == "Blocked"
    assert [model.version_of(host) for host in hosts] == ["580", "580", "595-ubuntu20.04"]
    assert "is for ubuntu20.04, and it runs ubuntu22.04. Unlike most nodes, n2 " in model.rollout.status.message
    [pin] = model.snapshot.resources["GPURolloutPolicy"]["default"]["status"]["pins"]
    assert pin["joining"] == "580"
    [problem] = [each for each in diagnosed(Fleet(model.snapshot)) if each.check == "drivers"]
    assert (problem.level, problem.items) == ("problem", ("n2",))


def test_a_node_in_flight_keeps_its_driver_when_the_image_changes_to_another_os():
    model = Model()
    host = model.add_node("n0", labels=running("22.04"))
    model.add_policy({})
    model.change_driver("595-ubuntu22.04")
    run_until(model, host, "StopOperands")
    model.change_driver("595-ubuntu20.04")

    assert model.run(hours=1) == "Blocked"
    assert (model.version_of(host), stage_of(host)) == ("580", None)
