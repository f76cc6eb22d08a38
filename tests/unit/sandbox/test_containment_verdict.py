"""The referee's check of promise 9, on evidence written by hand."""

import pytest

from gpuguard.sandbox.referee import containment
from gpuguard.sandbox.referee.record import STAGE, Record, Version

MODULE = "kmm.node.kubernetes.io/version-module.amd.gpus"


def node(name, labels=None, **metadata):
    return {"kind": "Node", "metadata": {"name": name, "uid": name, "labels": labels or {}, **metadata}}


def driver(version, name=None, env=None):
    container = {"name": "nvidia-driver-ctr", "image": f"driver:{version}-ubuntu22.04", "env": env}
    return {"kind": "Pod", "metadata": {"name": "driver"}, "spec": {"nodeName": name, "containers": [container]}}


def rollout(phase, updated=0, vendor="nvidia", name="default-1", **own):
    spec = {"policy": "default", "vendor": vendor, "toVersion": "595", "targets": {"op/driver": "x"}, **own}
    status = {"phase": phase, "updated": updated}
    return {"kind": "GPURollout", "metadata": {"name": name}, "spec": spec, "status": status}


def policy(name="default", is_noted=True, **spec):
    return {"kind": "GPURolloutPolicy", "metadata": {"name": name}, "spec": spec, "status": is_noted and {"nodes": 1}}


def gone(obj):
    return obj | {"gone": True}


PROVEN = [rollout("Progressing"), node("old", {STAGE: "Load"}), driver("595", "old"), node("old")]


def verdict(*then, seconds_apart=10):
    selector = {"matchExpressions": [{"key": "unmanaged", "operator": "DoesNotExist"}]}
    story = [
        policy(nodeSelector=selector),
        node("old"),
        driver("580", "old"),
        node("amd", {MODULE: "580"}),
        {"kind": "DaemonSet", "metadata": {"name": "driver", "namespace": "op"}, "spec": {"template": driver("595")}},
        *then,
    ]
    versions = [Version(number, number * seconds_apart, obj, "gone" in obj) for number, obj in enumerate(story)]
    return [str(breach) for breach in containment.breaches(Record(versions, [], {}))]


@pytest.mark.parametrize("phase", ["AwaitingApproval", "Paused", "Halted"])
@pytest.mark.parametrize("name", ["old", "joining"])
def test_a_held_driver_on_a_node_that_was_not_taken(phase, name):
    assert verdict(rollout(phase), node(name), driver("595", name), seconds_apart=0) == [
        f"promise 9: {name} got driver 595 by itself, while default-1 was {phase}"
    ]


@pytest.mark.parametrize(
    "story",
    [
        [rollout("Halted"), driver("580", "old")],
        [driver("595", "listed late"), node("listed late"), rollout("Paused"), driver("595", "listed late")],
        [rollout("Progressing"), node("old", {STAGE: "Load"}), node("old"), rollout("Paused"), driver("595", "old")],
        [*PROVEN, node("new"), driver("595", "new"), rollout("Halted"), driver("595", "new")],
        [rollout("Halted"), node("old", {"unmanaged": "true"}), driver("595", "old")],
        [
            rollout("Paused"),
            node("old", annotations={"nvidia.com/gpu-driver-upgrade-enabled": "true"}),
            driver("595", "old"),
        ],
        [rollout("Halted"), driver("595", "old", env=[{"name": "EARLIER", "value": "settings"}])],
        [rollout("Paused", vendor="amd"), node("new", {MODULE: "595"})],
    ],
    ids=[
        "pinned",
        "had it from the start",
        "taken",
        "had it",
        "no policy",
        "vendor's upgrader",
        "same version",
        "AMD has no other",
    ],
)
def test_what_is_no_breach(story):
    assert verdict(*story) == []


@pytest.mark.parametrize(("seconds", "breaches"), [(0.1, 0), (10, 1)])
def test_joining_nodes_get_a_proven_driver_for_a_moment_after_a_pause(seconds, breaches):
    story = [*PROVEN, rollout("Paused", updated=1), node("new"), driver("595", "new")]
    assert len(verdict(*story, seconds_apart=seconds)) == breaches


@pytest.mark.parametrize(("phase", "name"), [("Halted", "new"), ("Paused", "amd")])
def test_a_held_module_version(phase, name):
    assert len(verdict(rollout(phase, vendor="amd"), node(name, {MODULE: "595"}))) == 1


HALTED = rollout("Halted")
RESTORE = [gone(HALTED), gone(policy()), policy(is_noted=False), rollout("", approved=True), policy()]
TAKEN = [node("old", {STAGE: "Load"}), driver("595", "old")]


@pytest.mark.parametrize(
    "story",
    [
        [HALTED, rollout("Superseded"), rollout("Progressing", name="default-2"), *TAKEN],
        [HALTED, *RESTORE, rollout("Progressing", approved=True), *TAKEN],
        [HALTED, gone(HALTED), driver("595", "old")],
        [HALTED, policy("later"), node("old", {"unmanaged": "true"}), driver("595", "old")],
        [rollout("Progressing"), rollout("Undone", undo=True), rollout("Progressing", name="default-3"), *TAKEN],
    ],
    ids=["superseded", "restored", "deleted", "new policy", "written back after an undo"],
)
def test_a_failure_outlives_its_record(story):
    assert verdict(*story) == ["promise 9: old got driver 595 after that had failed"]


@pytest.mark.parametrize(
    "story",
    [
        [HALTED, rollout("Halted", retries=1), rollout("Progressing", retries=1), *TAKEN],
        [HALTED, rollout("", name="default-2"), rollout("Progressing", name="default-2", approved=True), *TAKEN],
        [rollout("Progressing"), TAKEN[0], HALTED, TAKEN[1]],
        [HALTED, gone(policy()), policy(is_noted=False), driver("595", "old")],
    ],
    ids=["retried", "approved", "already in flight", "the controller has yet to see the policy"],
)
def test_what_lets_a_failed_driver_through(story):
    assert verdict(*story) == []


@pytest.mark.parametrize("canary_returns", [True, False])
def test_only_a_node_that_comes_back_proves_a_driver(canary_returns):
    ending = node("old") if canary_returns else gone(node("old", {STAGE: "Load"}))

    assert verdict(rollout("Progressing"), *TAKEN, ending, node("new"), driver("595", "new")) == [
        "promise 9: new got driver 595 by itself, with nothing to prove it"
    ] * (not canary_returns)
