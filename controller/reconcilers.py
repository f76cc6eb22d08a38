"""Everything that the leader runs."""

from controller.context import Context
from controller.loop import Reconciler


def of(context: Context) -> list[Reconciler]:
    return []
