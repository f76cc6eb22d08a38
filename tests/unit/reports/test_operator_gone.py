"""Once the vendor's resource is deleted and its operands have gone with it, the nodes are not reported as well."""

import pytest

from gpuguard.cluster.snapshot import Snapshot
from gpuguard.rollout.fleet import Fleet
from tests.support import builders
from tests.support.reports import diagnosed

AMD, NVIDIA = "feature.node.kubernetes.io/amd-gpu", "nvidia.com/gpu.present"


@pytest.mark.parametrize(
    ("labels", "allocatable", "is_out"),
    [
        pytest.param([NVIDIA], {"nvidia.com/gpu": "0"}, True, id="the plugin has gone"),
        pytest.param([NVIDIA, builders.switch("dra-driver")], {}, True, id="the DRA driver has gone"),
        pytest.param([AMD], {"amd.com/gpu": "0"}, True, id="AMD's plugin has gone"),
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
