"""Every way of using a GPU is found, and what cannot be evicted is named."""

import pytest

from gpuguard.cluster.snapshot import Snapshot
from tests.support import builders
from tests.support.builders import asking, owned_by
from tests.support.drains import drain_in

BOTH_VENDORS = {"feature.node.kubernetes.io/amd-gpu": "true"}
GPU = {"containers": asking("nvidia.com/gpu")}
DAEMON = {"ownerReferences": owned_by("DaemonSet", "agent")}
OURS = {"namespace": "gpuguard", "labels": {"app.kubernetes.io/name": "gpuguard"}}


def claim(name, driver):
    status = {"allocation": {"devices": {"results": [{"driver": driver, "pool": "n"}]}}}
    return builders.made("resource.k8s.io/v1", "ResourceClaim", name, {"namespace": "jobs"}, status=status)


def node_drain(spec=None, metadata=None, status=None, reboot=False, rules=None, only_node=False, node=None):
    pod = builders.patched(builders.pod("p", "n", 100, metadata=metadata, spec=spec), {"status": status or {}})
    claims = [claim("nv", "gpu.nvidia.com"), claim("amd", "gpu.amd.com"), claim("nic", "dra.net")]
    driver = [builders.cluster_policy(), builders.daemon_set("driver", "1"), builders.operand_pod("driver", "n", "1")]
    snapshot = Snapshot.from_objects([builders.node("n", labels=BOTH_VENDORS, **node or {}), pod, *claims, *driver])
    return drain_in(snapshot, rules, reboot, only_node=only_node, isolated_at=50)


def mounting(path):
    return {"volumes": [{"name": "v", "hostPath": {"path": path}}]}


def visible(devices):
    return {"containers": [{"name": "main", "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": devices}]}]}


@pytest.mark.parametrize(
    ("spec", "status", "uses"),
    [
        (GPU, {}, True),
        ({"initContainers": asking("nvidia.com/gpu")}, {}, True),
        ({"containers": asking("nvidia.com/mig-1g.10gb")}, {}, True),
        ({"containers": asking("nvidia.com/gpu.shared")}, {}, True),
        ({"containers": asking("nvidia.com/GRID_T4-2Q")}, {}, True),
        ({"containers": asking("amd.com/dpx_nps2")}, {}, True),
        ({"runtimeClassName": "nvidia"}, {}, True),
        (visible("all"), {}, True),
        (mounting("/dev/nvidia0"), {}, True),
        (mounting("/dev/kfd"), {}, True),
        ({"resourceClaims": [{"name": "c", "resourceClaimName": "nv"}]}, {}, True),
        ({}, {"resourceClaimStatuses": [{"name": "c", "resourceClaimName": "amd"}]}, True),
        ({}, {"extendedResourceClaimStatus": {"resourceClaimName": "nv"}}, True),
        ({"resourceClaims": [{"name": "c", "resourceClaimName": "unreadable"}]}, {}, True),
        ({"resourceClaims": [{"name": "c", "resourceClaimName": "nic"}]}, {}, False),
        ({"containers": asking("nvidia.com/gpu", 0)}, {}, True),  # The driver manager would evict it.
        ({"containers": asking("amd.com/gpu", 0)}, {}, False),
        ({"containers": asking("nvidia.com/hostdev")}, {}, False),
        (visible("void"), {}, False),
        (GPU, {"phase": "Succeeded"}, False),
        ({}, {}, False),
    ],
)
def test_gpu_users_are_found(spec, status, uses):
    assert bool(node_drain(spec, status=status).leaving) == uses


@pytest.mark.parametrize(
    ("spec", "metadata", "rules", "named"),
    [
        ({"volumes": [{"name": "v", "emptyDir": {"medium": "Memory"}}]}, {}, {}, None),
        ({"volumes": [{"name": "v", "emptyDir": {}}]}, {}, {}, "drain.deleteEmptyDirData"),
        ({"volumes": [{"name": "v", "emptyDir": {}}]}, {}, {"deleteEmptyDirData": True}, None),
        ({}, {"ownerReferences": []}, {}, "drain.evictOwnerless"),
        ({}, {"ownerReferences": []}, {"evictOwnerless": True}, None),
        ({}, {"ownerReferences": []}, {"waitFor": {}}, None),
        ({}, DAEMON, {}, "DaemonSet pod jobs/p"),
        ({}, DAEMON, {"ignore": {}}, None),
        ({"nodeSelector": {"nvidia.com/gpu.deploy.client": "true"}}, DAEMON, {}, None),
        ({}, {"annotations": {"kubernetes.io/config.mirror": "x"}}, {}, "static pod jobs/p"),
    ],
)
def test_what_cannot_be_evicted_is_named(spec, metadata, rules, named):
    blockers = node_drain(GPU | spec, metadata, rules=rules).blockers()
    assert [named in blocker for blocker in blockers] == ([True] if named else [])


def test_a_taint_that_would_keep_the_new_driver_off_blocks_the_node():
    (blocker,) = node_drain(node={"taints": [{"key": "team", "effect": "NoSchedule"}]}).blockers()
    assert "past the taint team" in blocker
    assert "kubectl taint" not in blocker  # It may be another controller's.


@pytest.mark.parametrize(
    ("options", "leaves"),
    [
        ({}, True),
        ({"metadata": DAEMON}, False),
        ({"spec": {"tolerations": [{"operator": "Exists"}]}}, False),
        ({"metadata": OURS}, True),
        ({"metadata": OURS, "only_node": True}, False),
        ({"metadata": builders.patched(OURS, {"labels": {"app.kubernetes.io/component": "controller"}})}, False),
        ({"metadata": {"namespace": "op"}, "only_node": True}, False),
    ],
)
def test_before_a_reboot_every_pod_leaves_that_can_go_elsewhere(options, leaves):
    assert bool(node_drain(reboot=True, **options).leaving) == leaves
