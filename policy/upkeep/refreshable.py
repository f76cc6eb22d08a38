"""The line between the operand refresh and the staged rollout."""

from policy.cluster.daemons import Change
from policy.cluster.nodes import NodeView
from vendors.base import Role


def handles(node: NodeView, role: Role, change: Change, *, enabled: bool) -> bool:
    """Whether the refresh replaces a pod that is behind by this change. `enabled` is the setting `refresh.enabled`."""
    if not enabled or role == Role.DRIVER or node.in_flight:
        return False
    return change == Change.OPERAND or (change == Change.DISRUPTIVE and not node.gpu_users)
