"""Everything that the leader runs."""

from controller import holds
from controller.context import Context
from controller.loop import Reconciler


def of(context: Context) -> list[Reconciler]:
    return [
        holds.LabelHolds(context),
    ]
