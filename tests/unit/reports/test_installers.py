"""What `plan` and `doctor` say about the tool and the chart that install the operator."""

import pytest

from gpuguard.cli.views import plan as view
from gpuguard.explain import edits
from gpuguard.rollout.fleet import Fleet
from tests.support import fleets
from tests.support.reports import diagnosed, planned, prose

HELM = {"annotations": {"meta.helm.sh/release-name": "gpus"}}
FOLLOW = "kubectl wait --for=condition=Ready gpurolloutpolicy --all --timeout=24h"
VALUES = {"driver": {"version": "2"}}


def flux(controller):
    group = f"{controller}.toolkit.fluxcd.io"
    return {"labels": {f"{group}/name": "gpus", f"{group}/namespace": "flux"}}


def installed_by(metadata, governed=True):
    fleet = fleets.Fleet(fleets.DRIVER)
    fleet.owner["metadata"] |= metadata
    if governed:
        fleet.add_policy()
    return fleet.snapshot()


def finding(snapshot):
    (found,) = (each for each in diagnosed(Fleet(snapshot)) if each.check == "installer-wait")
    return found


@pytest.mark.parametrize(
    ("metadata", "setting"),
    [
        (HELM, "--wait=legacy"),
        (HELM | flux("helm"), """helmrelease gpus -n flux --type merge -p '{"spec":{"upgrade":{"disableWait":true}"""),
        (flux("kustomize"), """kustomization gpus -n flux --type merge -p '{"spec":{"wait":false}}'"""),
    ],
)
def test_an_installer_that_may_wait_is_given_its_setting_and_a_command_that_works(metadata, setting):
    snapshot = installed_by(metadata)
    found, plan = finding(snapshot), planned(snapshot, fleets.NOW, VALUES)

    assert found.level == "advice"
    assert found.commands[-1] == FOLLOW
    assert setting in " ".join([found.message, *found.commands])
    assert any(setting in note for note in plan.notes)
    assert f"$ {FOLLOW}" in prose(view.draw, plan)


@pytest.mark.parametrize(("metadata", "governed"), [({}, True), (HELM, False)])
def test_without_an_installer_or_a_policy_there_is_nothing_to_advise(metadata, governed):
    assert finding(installed_by(metadata, governed)).level == "ok"


@pytest.mark.parametrize(("chart", "warns"), [("gpu-operator-v1", False), ("gpu-operator-v2", True), (None, True)])
def test_a_plan_says_what_it_cannot_foresee_of_values_or_of_another_charts_resource(chart, warns):
    snapshot = installed_by({"labels": {"helm.sh/chart": "gpu-operator-v1"}})
    metadata = {"name": "cluster-policy", "labels": {"helm.sh/chart": chart}}
    resource = {"apiVersion": "nvidia.com/v1", "kind": "ClusterPolicy", "metadata": metadata, "spec": VALUES}

    assert (edits.UNFORESEEN in planned(snapshot, fleets.NOW, resource if chart else VALUES).notes) == warns


@pytest.mark.parametrize(("values", "waits"), [({}, False), (VALUES, True)])
def test_a_plan_leaves_an_operand_that_changes_with_the_driver_to_the_drain(values, waits):
    fleet = fleets.Fleet(fleets.DRIVER, fleets.PLUGIN)
    fleet.owner["spec"]["devicePlugin"] = {"version": "1"}

    plan = planned(fleet.snapshot(), fleets.NOW, values | {"devicePlugin": {"version": "2"}})

    assert any("by each node's drain" in note for note in plan.notes) == waits
