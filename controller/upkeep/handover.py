"""Finds the vendors' operators that are being replaced. That is rare, so it is read on demand and not watched."""

import logging

from prometheus_client import Gauge

from gpuguard.basics import objects
from gpuguard.cluster import handover
from gpuguard.cluster.handover import Handover
from gpuguard.controller.cluster.context import Context
from gpuguard.kube import errors, resources

log = logging.getLogger(__name__)

STALLED = Gauge("gpuguard_stalled_handovers", "Upgraded vendor operators that are overdue to take over.")


async def read(context: Context) -> list[Handover]:
    found = []
    for vendor, namespace in list(handover.places(context.snapshot)):
        try:
            sets = await context.client.list(resources.REPLICA_SETS, namespace, labels=vendor.operator_selector)
            lease = await context.client.find(resources.LEASES, vendor.operator_lease, namespace) if sets else None
        except errors.Forbidden as error:
            log.warning("cannot tell whether %s's operator is being replaced: %s", vendor.title, error)
            continue
        found.append(handover.find(vendor, sets, lease, context.settings.flapping.window, context.clock()))
    return list(filter(None, found))


class Handovers:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._reported: set[str] = set()

    async def waits(self) -> dict[str, str]:
        """Why a vendor's resource has to wait, by its identity."""
        found = await read(self._context)
        STALLED.set(sum(each.is_stalled for each in found))
        reported, self._reported = self._reported, {each.message for each in found}
        reasons = {}
        for each in found:
            for owner in each.vendor.owners(self._context.snapshot.resources):
                reasons[objects.identity(owner)] = each.message
                if each.message not in reported:
                    event = "HandoverStalled" if each.is_stalled else "Handover"
                    self._context.events.emit(owner, event, each.message, warning=each.is_stalled)
        return reasons
