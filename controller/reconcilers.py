"""Everything that the leader runs."""

from gpuguard.controller.admission import audit, backstop, holds, reachability
from gpuguard.controller.cluster.context import Context
from gpuguard.controller.findings import Findings
from gpuguard.controller.loop import Reconciler
from gpuguard.controller.rollout.assigned_fences import AssignedFences
from gpuguard.controller.rollout.reconciler import Rollouts
from gpuguard.controller.rollout.toolkit import ToolkitRollouts
from gpuguard.controller.upkeep import (
    adoption,
    build_cache,
    cleanup,
    flapping,
    gpu_notes,
    missing_drivers,
    pending,
    readiness,
    refresh,
    restarts,
)


def create(context: Context) -> list[Reconciler]:
    auditors: list[Reconciler] = (
        [audit.Audit(context), reachability.Reachability(context)] if context.settings.audit.enabled else []
    )
    return [
        flapping.Flapping(context),
        AssignedFences(context),
        Rollouts(context),
        ToolkitRollouts(context),
        backstop.Backstop(context),
        missing_drivers.MissingDrivers(context),
        gpu_notes.GpuNotes(context),
        adoption.Adoption(context),
        refresh.Refresh(context),
        pending.Pending(context),
        cleanup.Cleanup(context),
        restarts.Restarts(context),
        readiness.Readiness(context),
        holds.LabelHolds(context),
        build_cache.BuildCache(context),
        Findings(context),
        *auditors,
    ]
