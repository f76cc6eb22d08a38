"""Reports the disruptive changes that nobody is going to roll out."""

from prometheus_client import Gauge

from gpuguard.basics import objects
from gpuguard.cluster.snapshot import POLICY, Changes
from gpuguard.controller.cluster import scope
from gpuguard.controller.cluster.context import Context
from gpuguard.operands import pending
from gpuguard.rollout.drivers import base

PENDING = Gauge("gpuguard_pending_nodes", "Nodes with a change that needs a drain, and that nothing will roll.")


class Pending:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._nodes: set[str] = set()
        self._specs: list[object] = []
        self._reported: set[tuple[str, str]] = set()

    async def reconcile(self, changes: Changes) -> None:
        snapshot = self._context.snapshot
        specs = [policy.get("spec") for policy in snapshot.resources[POLICY].values()]
        if specs != self._specs:
            self._specs, changes = specs, Changes(nodes=changes.nodes, everything=True)
        found: dict[tuple[str, str], base.Pending] = {}
        for name in scope.nodes(snapshot, changes, self._nodes):
            with self._context.cluster.faults.contained(name):
                node = snapshot.node(name)
                items = pending.on(node, refreshing=snapshot.settings.refresh.enabled) if node else ()
                here = {(objects.identity(item.source), item.target): item for item in items}
                scope.include(self._nodes, name, bool(here))
                found |= here
        PENDING.set(len(self._nodes))
        if changes.everything:
            self._reported &= found.keys()
        for (key, target), item in found.items():
            if (key, target) not in self._reported and key not in snapshot.unsettled:
                self._reported.add((key, target))
                note = (
                    "A change is pending: no GPURolloutPolicy selects its nodes, and the vendor's upgrader will not "
                    f"roll it. To start it, {pending.command(snapshot.resources)} (the change: {item.change})"
                )
                self._context.events.emit(item.source, "RolloutPending", note, warning=True)
