"""Whether a node's GPUs are fit for work."""

from collections.abc import Sequence

from policy.nodes import NodeView
from policy.pods import Pod
from policy.rollout import drain
from vendors import messages
from vendors.base import Role, Vendor


def driver_pods(node: NodeView) -> list[Pod]:
    return [operand.pod for operand in node.operands if operand.role == Role.DRIVER]


def driver_run(node: NodeView) -> str:
    """Changes whenever the node or its driver restarts."""
    return " ".join([node.boot_id, *sorted(f"{pod.uid}/{pod.restarts}" for pod in driver_pods(node))])


def early_validators(node: NodeView) -> list[Pod]:
    """Validators that passed a driver other than the one that runs now."""
    started = max((pod.started or 0 for pod in driver_pods(node)), default=0)
    validators = (operand.pod for operand in node.operands if operand.role == Role.VALIDATOR)
    return [pod for pod in validators if not pod.terminating and pod.admitted is not None and pod.admitted < started]


def cordoned_out(node: NodeView) -> str:
    return messages.run("it is cordoned, which keeps its kernel module from loading", f"kubectl uncordon {node.name}")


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


def _operand_trouble(node: NodeView, vendor: Vendor) -> str | None:
    for daemon in node.wanted:
        if daemon.operand.vendor != vendor.name or drain.repelling_taint(daemon, node, [vendor]):
            continue
        pod = node.pod_of(daemon)
        if pod is None:
            return f"{daemon.name} has no pod there yet"
        if not pod.ready:
            state = f" ({pod.trouble})" if pod.trouble else ""
            return messages.see(
                f"pod {pod.key} is not ready{state}", f"kubectl describe pod -n {pod.namespace} {pod.name}"
            )
        if daemon.operand.role == Role.DEVICE_PLUGIN and not node.allocatable(vendor):
            return "no GPU is allocatable"
        # Before 1.34 the slices have another API version, which we do not read.
        if daemon.operand.role == Role.DRA_PLUGIN and node.resources.get("ResourceSlice"):  # noqa: SIM102
            if vendor.dra_driver not in node.published:
                return f"{vendor.dra_driver} publishes no device"
    return None
