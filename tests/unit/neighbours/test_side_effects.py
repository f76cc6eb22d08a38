"""Our marks on nodes do not mislead autoscalers or move databases, or else `doctor` says that they do."""

import pytest

from gpuguard.api import names
from gpuguard.basics import objects
from gpuguard.explain.findings import side_effects
from gpuguard.rollout.fleet import Fleet
from tests.support import builders
from tests.support.amd_model import AmdModel
from tests.support.model import Job, Model
from tests.support.reports import diagnosed

KARPENTERS = {"karpenter.sh/nodepool": "gpus"}
WINDOWS = {"windows": [{"days": ["Sat"], "start": "01:00", "end": "05:00"}]}


def advice(model, autoscalers=()):
    return [
        each
        for each in diagnosed(Fleet(model.snapshot), autoscalers=autoscalers)
        if each.check == "side-effects" and each.level != "ok"
    ]


@pytest.mark.parametrize("strategy", ["Auto", "Evict"])
def test_no_node_that_karpenter_launched_is_steered(strategy):
    model, steered = Model(), set()
    hosts = [model.add_node(f"n{index}", labels=KARPENTERS if index % 2 else {}) for index in range(8)]
    for host in hosts[1:]:
        model.add_job(Job(f"on-{host.name}", gpus=1), [host])
    model.add_policy(strategy=strategy)
    model.change_driver("595")

    def look():
        steered.update(host.name for host in hosts if names.STEERING_TAINT in objects.taints(host.obj))

    model.run(hours=0.3, each_tick=look)
    assert steered
    assert steered <= {"n0", "n2", "n4", "n6"}


def test_cluster_autoscaler_leaves_our_fence_out_of_a_groups_pattern_by_itself():
    assert names.FENCE_TAINT["key"].startswith("status-taint.cluster-autoscaler.kubernetes.io/")


@pytest.mark.parametrize(
    ("fleet", "command", "is_named"),
    [
        (AmdModel, [], True),
        (AmdModel, ["--status-taint=another"], True),
        (AmdModel, ["--status-taint=amd-gpu-driver-upgrade"], False),
        (AmdModel, ["--status-taint", "amd-gpu-driver-upgrade"], False),
        (Model, [], False),
    ],
)
def test_doctor_names_a_cluster_autoscaler_that_would_copy_amds_taint(fleet, command, is_named):
    model = fleet()
    host = model.add_node("n")
    model.add_policy()
    spec = {"containers": [{"name": "main", "command": ["./cluster-autoscaler", *command]}]}
    pod = builders.pod("cluster-autoscaler-1", "n", metadata={"namespace": "kube-system"}, spec=spec)
    model._put(host, pod)
    assert [each.name for each in side_effects.autoscaler_pods(model.snapshot)] == ["cluster-autoscaler-1"]
    found = advice(model, [pod])
    assert ["--status-taint=amd-gpu-driver-upgrade" in each.message for each in found] == [True] * is_named


@pytest.mark.parametrize(
    ("labels", "steer", "named"),
    [
        ([KARPENTERS, {}], True, [("n1",)]),
        ([KARPENTERS, {}], False, []),
        ([KARPENTERS, KARPENTERS], True, []),
        ([{}, {}], True, []),
    ],
)
def test_doctor_names_the_steered_nodes_of_a_cluster_with_karpenter(labels, steer, named):
    model = Model()
    for index, each in enumerate(labels):
        model.add_node(f"n{index}", labels=each)
    model.add_policy(drain={"steer": steer})
    assert [each.items for each in advice(model)] == named


@pytest.mark.parametrize(
    ("spec", "is_tolerant", "says"),
    [({}, True, ["at any hour"]), (WINDOWS, True, []), (WINDOWS, False, ["outside any window"])],
)
def test_doctor_names_a_database_that_a_cordon_would_move_outside_a_window(spec, is_tolerant, says):
    model = Model()
    host = model.add_node("n")
    model.add_node("other")
    model._put(host, builders.pod("db-1", "n", metadata={"labels": {"cnpg.io/instanceRole": "primary"}}))
    model.add_policy(spec)
    if not is_tolerant:
        model.install("driver", "580", 99)
    found = advice(model)
    assert [each.items for each in found] == [("n",)] * len(says)
    assert all(each.message.endswith(ending) for each, ending in zip(found, says, strict=True))
