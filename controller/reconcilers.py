"""Everything that the leader runs."""

from controller import (
    adoption,
    audit,
    build_cache,
    canary,
    cleanup,
    flapping,
    holds,
    pending,
    readiness,
    refresh,
    restarts,
)
from controller.context import Context
from controller.loop import Reconciler
from controller.rollout.reconciler import Rollouts


def of(context: Context) -> list[Reconciler]:
    auditors: list[Reconciler] = (
        [audit.Audit(context), canary.Canary(context)] if context.settings.audit.enabled else []
    )
    return [
        flapping.Flapping(context),
        Rollouts(context),
        adoption.Adoption(context),
        refresh.Refresh(context),
        pending.Pending(context),
        cleanup.Cleanup(context),
        restarts.Restarts(context),
        readiness.Readiness(context),
        holds.LabelHolds(context),
        build_cache.BuildCache(context),
        *auditors,
    ]
