"""What is said of a node whose GPU cannot run the newest driver."""

from collections.abc import Iterator

from gpuguard.api import names
from gpuguard.cluster import adoption
from gpuguard.cluster.nodes import NodeView
from gpuguard.rollout.fleet import Fleet


def states(fleet: Fleet, node: NodeView) -> Iterator[str]:
    for daemon, reason in node.unsupported.items():
        settings, is_ours = fleet.snapshot.settings, not adoption.wakes_upgrader(daemon, node.resources)
        is_pinned = settings.enforcing and settings.pin.enabled and is_ours and fleet.policy_of(node)
        if (pod := node.pod_of(daemon)) and daemon.is_met_by(pod):
            yield f"it has the newest driver, which cannot work there, because {reason}"
        elif is_pinned:
            yield f"it keeps its driver, because {reason}"
        else:
            yield f"nothing pins its driver, and the next one cannot work there, because {reason}"


def override_command(node: str) -> str:
    return f"kubectl label --overwrite node {node} {names.DESPITE_GPU}=true"
