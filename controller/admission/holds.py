"""Ends the label holds that admission began."""

from prometheus_client import Counter, Gauge

from gpuguard.admission import holds
from gpuguard.api import durations, names
from gpuguard.basics import objects
from gpuguard.cluster.nodes import NodeView
from gpuguard.cluster.snapshot import Changes
from gpuguard.controller.cluster import faults, scope
from gpuguard.controller.cluster.context import Context

HOLDING = Gauge("gpuguard_label_hold_nodes", "Nodes on which Node Feature Discovery's labels are being held.")
ENDED = Counter("gpuguard_label_holds_ended_total", "Held labels that came back, or were removed.", ["outcome"])
_ASSERTED, _REMOVED = (ENDED.labels(outcome) for outcome in ("asserted", "removed"))


class LabelHolds:
    """Runs even when holding is switched off, as earlier holds must still end."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._grace = durations.seconds(context.settings.label_hold.grace)
        self._due: dict[str, float | None] = {}  # Each node with a hold. None: only a change to it can end one.
        self._reported_overdue: set[str] = set()

    async def reconcile(self, changes: Changes) -> float | None:
        if not self._context.settings.enforcing:
            return None
        now = self._context.clock()
        fallen_due = {name for name, due in self._due.items() if due is not None and due <= now}
        for name in sorted(fallen_due.union(scope.nodes(self._context.snapshot, changes, self._due))):
            with self._context.cluster.faults.contained(name):
                await self._settle(name)
                continue
            self._due[name] = now + faults.RETRY_SECONDS
        HOLDING.set(len(self._due))
        soonest = min((due for due in self._due.values() if due is not None), default=None)
        return None if soonest is None else max(soonest - self._context.clock(), 0)

    async def _settle(self, name: str) -> None:
        context = self._context
        cached = context.snapshot.resources["Node"].get(name, {})
        node = context.snapshot.node(name) if names.HELD_LABELS in objects.annotations(cached) else None
        if node and (foreseen := self._decide(node)).patch:
            node = await context.fresh_node(name, with_pods=bool(foreseen.removed))
        if node is None:
            self._due.pop(name, None)
            self._reported_overdue.discard(name)
            return
        settlement = self._decide(node)
        if settlement.removed and not foreseen.removed:  # It fell due just now, and its pods are from the cache.
            self._due[name] = context.clock()
            return
        if settlement.patch:
            await context.patch_node(node, settlement.patch)
        self._due[name] = settlement.next_due
        self._report(node, settlement)

    def _decide(self, node: NodeView) -> holds.Settlement:
        busy = bool(node.gpu_users) or node.in_flight
        return holds.settle(node.obj, self._grace, self._context.clock(), busy=busy)

    def _report(self, node: NodeView, settlement: holds.Settlement) -> None:
        emit = self._context.events.emit
        if settlement.asserted:
            _ASSERTED.inc(len(settlement.asserted))
            emit(
                node.obj, "LabelsAsserted", f"Node Feature Discovery asserts {holds.listed(settlement.asserted)} again"
            )
        for label, cause in settlement.removed.items():
            _REMOVED.inc()
            note = f"Removed the held label {label}: {cause}. See what NFD finds: kubectl get nodefeatures -A"
            emit(node.obj, "LabelsRemoved", note, warning=True)
        if settlement.overdue and node.name not in self._reported_overdue:
            self._reported_overdue.add(node.name)
            user = f"pod {node.gpu_users[0].key} uses a GPU" if node.gpu_users else "a rollout has the node in flight"
            note = (
                f"Still holding {holds.listed(settlement.overdue)} past the grace period, as {user}. "
                "See whether Node Feature Discovery runs: kubectl get nodefeatures -A"
            )
            emit(node.obj, "LabelsOverdue", note, warning=True)
