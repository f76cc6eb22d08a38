"""Whether a node's GPUs are fit for work."""

from collections.abc import Collection, Sequence

from gpuguard.basics import messages, words
from gpuguard.cluster.daemons import OperandDaemonSet
from gpuguard.cluster.nodes import NodeView
from gpuguard.cluster.pods import Pod, describe
from gpuguard.rollout.drain import drain
from gpuguard.vendors.base import Role, Vendor


def driver_pods(node: NodeView) -> list[Pod]:
    return [operand.pod for operand in node.operands if operand.role == Role.DRIVER]


def driver_run(node: NodeView) -> str:
    """Changes whenever the node or its driver restarts."""
    return " ".join([node.boot_id, *sorted(f"{pod.uid}/{pod.restarts}" for pod in driver_pods(node))])


def validators(node: NodeView) -> list[Pod]:
    return [operand.pod for operand in node.operands if operand.role == Role.VALIDATOR and not operand.pod.terminating]


def early_validators(node: NodeView, noted: Collection[str] | None = None) -> list[Pod]:
    """Validators that passed a driver other than the one that runs now.

    Those are `noted` by UID, since a node's clock can step back. Only an earlier release's journal notes none.
    """
    if noted is not None:
        return [pod for pod in validators(node) if pod.uid in noted]
    started = max((pod.started or 0 for pod in driver_pods(node)), default=0)
    return [pod for pod in validators(node) if pod.admitted is not None and pod.admitted < started]


def cordoned_out(node: NodeView) -> str:
    owner = f" by {node.cordon_kept_for}" if node.cordon_kept_for else ""
    harm = f"it is cordoned{owner}, which keeps its kernel module from loading"
    return messages.run(harm, f"kubectl describe node {node.name}")


def trouble(node: NodeView, vendors: Sequence[Vendor], known_fault: str = "") -> str | None:
    if not node.ready:
        return "the node is not ready"
    if node.driver_trouble:
        return node.driver_trouble
    for vendor in vendors:
        if found := _operand_trouble(node, vendor):
            return found
        if (fault := vendor.fault(node.obj)) and fault != known_fault:
            return fault
    return None


def fewer_gpus(node: NodeView, before: int) -> str:
    loss = f"it offers {words.counted(node.gpus_offered, 'GPU')}, and had {before}"
    return messages.see(loss, f"kubectl describe node {node.name}")


def expected_operands(node: NodeView, vendors: Sequence[Vendor]) -> list[OperandDaemonSet]:
    own = (daemon for daemon in node.wanted if any(daemon.operand.vendor == vendor.name for vendor in vendors))
    return [daemon for daemon in own if not drain.repelling_taint(daemon, node, vendors)]


def _operand_trouble(node: NodeView, vendor: Vendor) -> str | None:
    for daemon in expected_operands(node, [vendor]):
        pod = node.pod_of(daemon)
        if pod is None:
            return f"{daemon.name} has no pod there yet"
        if not pod.ready:
            state = f" ({pod.trouble})" if pod.trouble else ""
            return messages.see(f"pod {pod.key} is not ready{state}", describe(pod))
        if daemon.operand.role == Role.DEVICE_PLUGIN and not node.allocatable(vendor):
            return "no GPU is allocatable"
        should_publish = daemon.operand.role == Role.DRA_PLUGIN and node.has_readable_slices
        if should_publish and (driver := daemon.operand.publishes or vendor.dra_driver) not in node.published:
            return f"{driver} publishes no device"
    return None
