"""Each of the referee's checks, on evidence written by hand. test_referee.py has those that read the audit log."""

import json

import pytest

from gpuguard.sandbox.referee import budget, hosts, restoration
from gpuguard.sandbox.referee.record import (
    CORDONED_BY,
    FENCE_TAINT,
    FENCED,
    JOURNAL,
    SKIP,
    STAGE,
    Record,
    Version,
    Write,
)
from gpuguard.sandbox.sim import Fact

UPGRADE_TAINT = {"key": "amd-gpu-driver-upgrade", "effect": "NoSchedule"}
KEEP_OUT = {"gpuguard.io/keep-out": "true"}


class Story:
    """Changes to GPU nodes, ten seconds apart. `labels` has each node's own."""

    def __init__(self, labels, policy=None):
        self._labels, self._versions, self._writes = labels, [], []
        if policy:
            self._add({"kind": "GPURolloutPolicy", "metadata": {"name": "default"}, "spec": policy})
        for name in labels:
            self.someone_sets(name)

    def someone_sets(self, name, stage=None, annotations=None, ready=True, gpus=None, **spec):
        labels = {"nvidia.com/gpu.present": "true", **self._labels[name], **({STAGE: stage} if stage else {})}
        metadata = {"name": name, "uid": name, "labels": labels, "annotations": annotations}
        status = {"conditions": [{"type": "Ready", "status": str(ready)}]}
        status |= {"allocatable": {"nvidia.com/gpu": gpus}} if gpus else {}
        return self._add({"kind": "Node", "metadata": metadata, "spec": spec, "status": status})

    def gpuguard_sets(self, name, stage=None, **state):
        self._writes.append(Write("patch", "nodes", "", name, None, self.someone_sets(name, stage, **state)))

    def install(self, name, selector):
        template = {"spec": {"nodeSelector": selector}}
        self._add({"kind": "DaemonSet", "metadata": {"name": name, "uid": name}, "spec": {"template": template}})

    def rollout(self, phase, **spec):
        self._add({"kind": "GPURollout", "metadata": {"name": "default-1"}, "spec": spec, "status": {"phase": phase}})

    def record(self):
        return Record(self._versions, self._writes, {})

    def _add(self, obj):
        revision = obj["metadata"]["resourceVersion"] = len(self._versions) + 1
        self._versions.append(Version(revision, 10 * revision, obj))
        return obj


def texts(breaches):
    return [str(breach) for breach in breaches]


def zoned(**limit):
    return {"maxUnavailable": 4, "topology": [{"key": "zone", **limit}]}


ZONES = {name: {"zone": name[0]} for name in ("a1", "a2", "a3", "a4", "b1", "b2")} | {"x1": {}, "x2": {}}
ZONE_A = {"matchExpressions": [{"key": "zone", "operator": "In", "values": ["a"]}]}


@pytest.mark.parametrize(
    ("policy", "taken", "excess"),
    [
        (None, "a1 b1", "2 (a1, b1) in all with a budget of 1"),
        ({"maxUnavailable": "25%"}, "a1 b1 x1", "3 (a1, b1, x1) in all with a budget of 2"),
        ({"maxUnavailable": "25%", "nodeSelector": ZONE_A}, "b1 a1 a2", "2 (a1, a2) in all with a budget of 1"),
        (zoned(maxUnavailable=1), "a1 b1 x1 a2", "2 (a1, a2) in zone=a with a budget of 1"),
        (zoned(maxUnavailable=1), "a1 x1 x2", "2 (x1, x2) in zone= with a budget of 1"),
        (zoned(maxUnavailable="50%"), "a1 a2 b1 b2", "2 (b1, b2) in zone=b with a budget of 1"),
        (zoned(together=True), "a1 a2 a3 a4 b1", "5 (a1, a2, a3, a4, b1) in all with a budget of 4"),
    ],
)
def test_the_last_node_taken_is_one_too_many(policy, taken, excess):
    story = Story(ZONES, policy)
    for name in taken.split():
        story.gpuguard_sets(name, "Isolate")

    assert texts(budget.breaches(story.record())) == [f"promise 4: {name} was taken out, which made {excess}"]


@pytest.mark.parametrize(
    "outage",
    [
        {"ready": False},
        {"unschedulable": True},
        {"taints": [UPGRADE_TAINT]},
        {"taints": [{"key": "karpenter.sh/disrupted", "effect": "NoSchedule"}]},
        {"annotations": KEEP_OUT},
    ],
)
def test_an_outage_uses_up_the_budget_of_its_own_zone_only(outage):
    story = Story(ZONES, zoned(maxUnavailable=1))
    story.someone_sets("a1", **outage)
    for name in ("b1", "a2"):
        story.gpuguard_sets(name, "Isolate")

    assert [breach.node for breach in budget.breaches(story.record())] == ["a2"]


@pytest.mark.parametrize(("phase", "counts"), [("Progressing", False), ("Superseded", True)])
def test_a_skipped_node_uses_up_no_budget_until_its_rollout_ends(phase, counts):
    story = Story(ZONES)
    story.someone_sets("a1", unschedulable=True)
    story.rollout(phase, skipped=["a1"])
    story.gpuguard_sets("a2", "Isolate")

    assert [breach.node for breach in budget.breaches(story.record())] == ["a2"] * counts


def test_a_skipped_node_is_left_alone():
    story = Story({"a1": {SKIP: "true"}})
    story.gpuguard_sets("a1", "Isolate")

    assert texts(budget.breaches(story.record())) == [f"promise 4: a1 was taken out, though it is labelled {SKIP}"]


@pytest.mark.parametrize(
    ("plugin_in", "gpus", "needs_room"), [("a", "8", True), ("a", "0", False), ("a", None, False), ("b", None, True)]
)
def test_a_node_whose_device_plugin_offers_no_gpu_needs_no_room(plugin_in, gpus, needs_room):
    story = Story(ZONES)
    story.install("nvidia-device-plugin-daemonset", {"zone": plugin_in})
    story.someone_sets("b1", ready=False)
    story.someone_sets("a1", gpus=gpus)
    story.gpuguard_sets("a1", "Isolate")

    assert [breach.node for breach in budget.breaches(story.record())] == ["a1"] * needs_room


@pytest.mark.parametrize(
    ("kind", "state", "breach"),
    [
        ("driver-stopped", {"workloads": ("train",)}, "promise 3: the driver on gpu was stopped under train"),
        ("module-busy", {"workloads": ("train",)}, "promise 3: the driver on gpu was stopped under train"),
        ("reboot", {"workloads": ("train",)}, "promise 5: gpu rebooted with train running"),
        ("reboot", {"operands": ("plugin",)}, "promise 5: gpu rebooted with plugin running"),
        ("reboot", {"starting": ("agent",)}, "promise 5: gpu rebooted with agent starting"),
        ("reboot", {"synced": False}, "promise 5: gpu rebooted with its disks not synced"),
    ],
)
def test_what_must_not_happen_on_a_host(kind, state, breach):
    def verdict(**state):
        return texts(hosts.breaches([Fact(kind, "gpu", "task", **{"synced": True, **state})], Story({}).record()))

    assert verdict() == []
    assert verdict(**state) == [breach]


def test_a_node_reboots_once_an_attempt_and_as_its_owner_likes():
    story = Story({"gpu": {}})
    for attempt, stage in ((1, "Reboot"), (1, "Failed"), (2, "Reboot")):
        story.gpuguard_sets("gpu", stage, annotations={JOURNAL: json.dumps({"attempt": attempt})})
    by_task, by_owner = Fact("reboot", "gpu", "task", synced=True), Fact("reboot", "gpu", "", ("train",))

    assert texts(hosts.breaches([by_task, by_task, by_owner], story.record())) == []
    assert texts(hosts.breaches([by_task] * 3, story.record())) == ["promise 5: gpu rebooted 3 times in 2 attempts"]


def test_what_a_harmless_step_must_not_do():
    harmful = ["driver-stopped", "workload-stopped", "reboot"]
    facts = [Fact(kind, "gpu", "pod") for kind in ("driver-started", "file-cleared", *harmful)]

    assert texts(hosts.harm(facts)) == [
        f"promise 1: {kind} on gpu (pod) in a step that must be harmless" for kind in harmful
    ]


@pytest.mark.parametrize(
    ("mark", "difference"),
    [
        ({"unschedulable": True}, "cordon 'on'"),
        ({"taints": [UPGRADE_TAINT]}, "taint amd-gpu-driver-upgrade:NoSchedule ''"),
        ({"annotations": {"karpenter.sh/do-not-disrupt": "true"}}, "annotation karpenter.sh/do-not-disrupt 'true'"),
    ],
)
def test_a_mark_that_gpuguard_made_must_not_outlast_the_release(mark, difference):
    story = Story({"tidy": {}, "gpu": {}})
    story.gpuguard_sets("tidy", "Isolate", **mark)
    story.gpuguard_sets("tidy")
    story.gpuguard_sets("gpu", "Isolate", **mark)
    story.gpuguard_sets("gpu", **mark)

    assert texts(restoration.breaches(story.record())) == [
        f"promise 6: gpu was released with its {difference} (before: absent)"
    ]


@pytest.mark.parametrize(
    ("mark", "left"),
    [
        ({"stage": "Failed"}, f"label {STAGE}"),
        ({"annotations": {JOURNAL: "{}"}}, f"annotation {JOURNAL}"),
        ({"taints": [{"key": "gpuguard.io/rollout", "effect": "NoSchedule"}]}, "taint gpuguard.io/rollout:NoSchedule"),
        ({"taints": [{"key": FENCE_TAINT, "effect": "NoSchedule"}]}, f"taint {FENCE_TAINT}:NoSchedule"),
    ],
)
def test_a_finished_run_holds_no_node(mark, left):
    story = Story({"gpu": {}})
    story.gpuguard_sets("gpu", **mark)

    assert texts(restoration.unfinished(story.record())) == [f"promise 6: gpu still has the {left}"]


@pytest.mark.parametrize("stays", [True, False])
def test_a_cordon_that_someone_took_on_in_flight_must_stay(stays):
    story = Story({"gpu": {}})
    story.gpuguard_sets("gpu", "Load", unschedulable=True)
    story.someone_sets("gpu", "Load", KEEP_OUT, unschedulable=True)
    story.gpuguard_sets("gpu", annotations=KEEP_OUT, unschedulable=stays)

    assert len(list(restoration.breaches(story.record()))) == (not stays)


@pytest.mark.parametrize("stays", [True, False])
def test_a_cordon_that_its_owner_lifted_in_flight_must_go(stays):
    story = Story({"gpu": {}})
    story.someone_sets("gpu", unschedulable=True)
    story.gpuguard_sets("gpu", "Load", annotations={JOURNAL: "theirs"}, unschedulable=True)
    story.someone_sets("gpu", "Load", {JOURNAL: "ours"})
    story.gpuguard_sets("gpu", "Load", annotations={JOURNAL: "ours"}, unschedulable=True)
    story.gpuguard_sets("gpu", unschedulable=stays)

    assert len(list(restoration.breaches(story.record()))) == stays


@pytest.mark.parametrize(("owner", "count"), [("kubectl", 0), ("gpuguard", 1)])
def test_a_cordon_that_outlasts_a_fence_is_charged_to_whoever_made_it(owner, count):
    story = Story({"busy": {}, "fenced": {}})
    story.gpuguard_sets("busy", "Load", unschedulable=True)
    story.someone_sets("fenced", annotations={FENCED: "now"}, unschedulable=True)
    story.gpuguard_sets("fenced", unschedulable=True)
    story.record().versions[-1].obj[CORDONED_BY] = [owner]

    assert len(list(budget.breaches(story.record()))) == count


@pytest.mark.parametrize("is_theirs", [True, False])
def test_a_fence_that_goes_takes_only_its_own_cordon_with_it(is_theirs):
    story, fence = Story({"gpu": {}}), {"annotations": {FENCED: "now"}}
    story.gpuguard_sets("gpu", **fence, unschedulable=not is_theirs)
    story.someone_sets("gpu", **fence, unschedulable=True)
    story.gpuguard_sets("gpu")

    assert len(list(restoration.lifted_cordons(story.record()))) == is_theirs
