"""The referee's check of promise 9, on evidence written by hand."""

import pytest

from sandbox.referee import containment
from sandbox.referee.record import STAGE, Record, Version

MODULE = "kmm.node.kubernetes.io/version-module.amd.gpus"


def node(name, labels=None, **metadata):
    return {"kind": "Node", "metadata": {"name": name, "uid": name, "labels": labels or {}, **metadata}}


def driver(version, name=None, env=None):
    container = {"name": "nvidia-driver-ctr", "image": f"driver:{version}-ubuntu22.04", "env": env}
    return {"kind": "Pod", "metadata": {"name": "driver"}, "spec": {"nodeName": name, "containers": [container]}}


def rollout(phase, updated=0, vendor="nvidia"):
    spec = {"policy": "default", "vendor": vendor, "toVersion": "595", "targets": {"op/driver": "x"}}
    status = {"phase": phase, "updated": updated}
    return {"kind": "GPURollout", "metadata": {"name": "default-1"}, "spec": spec, "status": status}


def verdict(*then, seconds_apart=10):
    selector = {"matchExpressions": [{"key": "unmanaged", "operator": "DoesNotExist"}]}
    story = [
        {"kind": "GPURolloutPolicy", "metadata": {"name": "default"}, "spec": {"nodeSelector": selector}},
        node("old"),
        driver("580", "old"),
        node("amd", {MODULE: "580"}),
        {"kind": "DaemonSet", "metadata": {"name": "driver", "namespace": "op"}, "spec": {"template": driver("595")}},
        *then,
    ]
    versions = [Version(number, number * seconds_apart, obj) for number, obj in enumerate(story)]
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
        [rollout("Progressing"), node("old", {STAGE: "Load"}), node("old"), rollout("Halted"), driver("595", "old")],
        [rollout("Progressing"), node("new"), driver("595", "new"), rollout("Halted"), driver("595", "new")],
        [rollout("Halted"), node("old", {"unmanaged": "true"}), driver("595", "old")],
        [
            rollout("Paused"),
            node("old", annotations={"nvidia.com/gpu-driver-upgrade-enabled": "true"}),
            driver("595", "old"),
        ],
        [rollout("Halted"), driver("595", "old", env=[{"name": "EARLIER", "value": "settings"}])],
        [rollout("Paused", vendor="amd"), node("new", {MODULE: "595"})],
    ],
    ids=["pinned", "taken", "had it", "no policy", "vendor's upgrader", "same version", "AMD has no other"],
)
def test_what_is_no_breach(story):
    assert verdict(*story) == []


@pytest.mark.parametrize(("seconds", "breaches"), [(0.1, 0), (10, 1)])
def test_joining_nodes_get_a_proven_driver_for_a_moment_after_a_pause(seconds, breaches):
    story = [rollout("Paused", updated=1), node("new"), driver("595", "new")]
    assert len(verdict(*story, seconds_apart=seconds)) == breaches


@pytest.mark.parametrize(("phase", "name"), [("Halted", "new"), ("Paused", "amd")])
def test_a_held_module_version(phase, name):
    assert len(verdict(rollout(phase, vendor="amd"), node(name, {MODULE: "595"}))) == 1
