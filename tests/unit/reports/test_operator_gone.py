"""Once the vendor's resource is deleted and its operands have gone with it, the nodes are not reported as well."""

import pytest

from gpuguard.cluster.snapshot import Snapshot
from gpuguard.explain import drivers
from gpuguard.rollout.fleet import Fleet
from tests.support import builders, fleets
from tests.support.reports import diagnosed

AMD, NVIDIA = "feature.node.kubernetes.io/amd-gpu", "nvidia.com/gpu.present"


@pytest.mark.parametrize(
    ("labels", "allocatable", "is_out"),
    [
        pytest.param([NVIDIA], {"nvidia.com/gpu": "0"}, True, id="the plugin has gone"),
        pytest.param([NVIDIA, builders.switch("dra-driver")], {}, True, id="the DRA driver has gone"),
        pytest.param([AMD], {"amd.com/gpu": "0"}, True, id="AMD's plugin has gone"),
        pytest.param([AMD], {}, True, id="AMD's DRA driver has gone"),
        pytest.param([NVIDIA], {"nvidia.com/gpu": "8"}, False, id="another plugin serves it"),
        pytest.param([NVIDIA, AMD], {"nvidia.com/gpu": "8"}, False, id="a second GPU was never offered"),
    ],
)
def test_a_node_that_has_lost_its_gpus_with_the_operands_is_out_of_service(labels, allocatable, is_out):
    node = builders.node("n")
    node["metadata"]["labels"], node["status"]["allocatable"] = dict.fromkeys(labels, "true"), allocatable
    snapshot = Snapshot.from_objects([node])
    problems = [each.items for each in diagnosed(Fleet(snapshot)) if each.level == "problem"]
    assert (snapshot.node("n").outage is not None, problems) == (is_out, [("n",)] * is_out)
    assert any(each.ready for each in drivers.on(snapshot.node("n"))) != is_out


@pytest.mark.parametrize(("kubelet", "is_out"), [("v1.34.1-eks-113cf36", True), ("v1.33.5", False)])
def test_a_cluster_with_no_resource_slice_left_has_no_gpus_if_slices_can_be_read(kubelet, is_out):
    one = fleets.Fleet("dra-driver", vendor="amd")
    one.node["status"]["allocatable"], one.node["status"]["nodeInfo"]["kubeletVersion"] = {}, kubelet

    assert one.snapshot().node("n1").outage == ("no GPU is allocatable" if is_out else None)
