"""Slinky on AMD: only a cordon drains Slurm, and KMM unloads under one that it does not tolerate."""

import pytest

from gpuguard.api.record import Rollout
from gpuguard.basics.objects import CORDON
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.lifecycle import undo
from gpuguard.rollout.state import fences
from gpuguard.vendors.amd import names
from tests.support import builders
from tests.support.amd_model import IDENTITY, AmdModel
from tests.support.reports import diagnosed

TOLERANT = {"tolerations": [CORDON | {"operator": "Exists"}]}


def slurm_node(module, entry, pod="slurmd"):
    model = AmdModel()
    host = model.add_node("n")
    model._put(host, builders.job(pod, "n", labels={"app.kubernetes.io/name": pod}))
    model.add_policy({"imageCheck": False})
    model.change_module("595")
    resources = model.snapshot.resources
    model.snapshot.put(builders.patched(resources["Module"]["op/amd"], {"spec": module}))
    status = resources[names.NODE_MODULES.kind]["n"]["status"]
    model.snapshot.put(builders.loaded_module("n", None) | {"spec": {"modules": [IDENTITY | entry]}, "status": status})
    return model, host


@pytest.mark.parametrize(
    ("module", "entry", "pod", "cordons"),
    [
        (TOLERANT, TOLERANT, "slurmd", True),
        (TOLERANT, TOLERANT, "train", False),
        (TOLERANT, {}, "slurmd", False),
        ({}, TOLERANT, "slurmd", False),
        ({}, {}, "slurmd", False),
    ],
)
def test_a_node_is_cordoned_for_slurm_only_if_its_module_stays_loaded(module, entry, pod, cordons):
    model, host = slurm_node(module, entry, pod)
    assert fences.patch(model.snapshot.node("n"), True, 0)["spec"].get("unschedulable", False) == cordons
    advice = [each for each in diagnosed(Fleet(model.snapshot)) if "driver.tolerations" in each.message]
    assert bool(advice) == (pod == "slurmd" and not cordons)

    seen, evict = [], model.evict
    model.evict = lambda name: (seen.append(model.snapshot.node("n").cordoned), evict(name), model.remove(host, name))
    model.reconcile()
    assert seen == [cordons]


@pytest.mark.parametrize(("writer", "lifted"), [("gpuguard", True), ("kubectl", False)])
def test_lifting_the_fence_lifts_only_its_own_cordon(writer, lifted):
    model, host = slurm_node(TOLERANT, TOLERANT)
    model.patch(host, fences.patch(model.snapshot.node("n"), True, 0))
    owner = {"manager": writer, "fieldsV1": {"f:spec": {"f:unschedulable": {}}}}
    model.patch(host, {"metadata": {"managedFields": [owner]}})
    assert (model.snapshot.node("n").outage is None) == lifted

    model.patch(host, fences.patch(model.snapshot.node("n"), False, 0))
    assert host.schedulable == lifted


@pytest.mark.parametrize("recorded", [{}, {"tolerations": []}])
def test_promise_3_an_undo_leaves_the_toleration_that_our_cordon_relies_on(recorded):
    model, host = slurm_node(TOLERANT, TOLERANT)
    model.remove(host, "slurmd")
    model.reconcile()
    previous = {"driver": {"enable": True, "version": "580", **recorded}}
    rollout = Rollout.read(builders.rollout("r", model.rollout.spec.but(previous_settings=previous)))
    owner = builders.patched(model.snapshot.resources["DeviceConfig"]["op/amd"], {"spec": {"driver": TOLERANT}})
    assert undo.settings_patch(rollout, owner, model.snapshot) == {"driver": {"version": "580"}}
