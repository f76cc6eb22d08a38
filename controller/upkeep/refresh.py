"""Replaces outdated operand pods node by node. What it remembers only spares it a scan of the fleet."""

import collections

from prometheus_client import Counter, Gauge

from gpuguard.api import durations
from gpuguard.cluster import diff
from gpuguard.cluster.nodes import NodeView, OperandPod
from gpuguard.cluster.snapshot import POLICY, ROLLOUT, Changes
from gpuguard.controller.cluster import scope
from gpuguard.controller.cluster.context import Context
from gpuguard.kube import resources
from gpuguard.operands import refresh, stops
from gpuguard.operands.permits import Permits
from gpuguard.operands.refresh import Standing, Step, UnreadyOperand
from gpuguard.rollout.fleet import Fleet

OUTDATED = Gauge("gpuguard_refresh_outdated_nodes", "Nodes with operand pods that are still to be replaced.")
STOPPED = Gauge("gpuguard_refresh_stopped", "1 while the refresh is stopped because a new pod is not ready.")
REPLACED = Counter("gpuguard_operand_restarts_total", "Operand pods deleted outside of a rollout.", ["reason"])
for _reason in ("OperandReplaced", "OperandDrained", "OperandRestarted"):
    REPLACED.labels(_reason)


async def delete(context: Context, node: NodeView, operand: OperandPod, reason: str, cause: str) -> None:
    """Delete an operand's pod, and say why."""
    pod = operand.pod
    if await context.delete_pod(pod):
        REPLACED.labels(reason).inc()
        follow = f"kubectl get pods -n {pod.namespace} --field-selector spec.nodeName={node.name}"
        context.events.emit(node.obj, reason, f"Deleted pod {pod.key}: {cause}. Follow it: {follow}")


class Refresh:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._settings = context.settings.refresh
        self._outdated: dict[str, list[str]] = {}  # By node, the keys of DaemonSets.
        self._rolling: collections.Counter[str] = collections.Counter()
        self._due: dict[str, Step] = {}  # By node, the steps that have something to replace.
        self._repairs: set[str] = set()
        self._permits = Permits(Fleet(context.snapshot), context.clock())
        self._lagging: dict[str, tuple[float, tuple[UnreadyOperand, ...]]] = {}
        self._deleted: dict[str, set[str]] = {}  # By node, the UIDs of pods that the cache may still show as live.
        self._reboots: set[tuple[str, str]] = set()
        self._reported_waiting: set[str] = set()
        self._reported_failed: set[tuple[str, str]] = set()

    async def reconcile(self, changes: Changes) -> float | None:
        if not (self._context.settings.enforcing and self._settings.enabled):
            return None
        if changes.everything or ROLLOUT in changes.kinds:
            known, self._reboots = self._reboots, refresh.queued_reboots(self._context.snapshot)
            changes.nodes |= {name for name, _ in known ^ self._reboots}
        self._renew_permits(changes)
        for name in scope.nodes(self._context.snapshot, changes, [*self._outdated, *self._lagging]):
            with self._context.cluster.faults.contained(name):
                node = self._review(name)
                if node and refresh.left_behind(node):
                    await self._finish_drain(name)
        OUTDATED.set(len(self._outdated))
        standing = self._standing()
        self._report(standing)
        if chosen := self._next(standing):
            with self._context.cluster.faults.contained(chosen):
                await self._replace(chosen)
                return 0
            self._due.pop(chosen, None)  # It met a bug, and waits for its next review.
            self._repairs.discard(chosen)
            return 0
        window = self._permits.next_change if self._outdated else None
        wake_at = min(filter(None, (*standing.busy.values(), window)), default=None)
        return None if wake_at is None else wake_at - self._context.clock()

    def _renew_permits(self, changes: Changes) -> None:
        """Add the nodes whose permit has changed."""
        known, now = self._permits, self._context.clock()
        has_expired = known.next_change is not None and now >= known.next_change
        if not (has_expired or changes.everything or changes.kinds & {POLICY, ROLLOUT}):
            return
        self._permits = new = Permits(Fleet(self._context.snapshot), now)
        changes.everything |= new.selectors != known.selectors
        changes.nodes |= {*known.by_node, *new.by_node, *(self._outdated if new.by_policy != known.by_policy else ())}

    def _step(self, node: NodeView | None) -> Step:
        unsettled = self._context.snapshot.unsettled
        return refresh.step(node, unsettled, self._reboots, self._permits.on(node)) if node else Step()

    def _review(self, name: str) -> NodeView | None:
        node = self._context.snapshot.node(name)
        step = self._step(node)
        deleted = self._deleted.pop(name, set())
        if going := [operand for operand in step.outdated if operand.pod.uid in deleted]:
            self._deleted[name] = deleted
            step = Step(
                step.outdated, unready_operands=tuple(UnreadyOperand(operand.daemon, None) for operand in going)
            )
        self._index(name, step)
        if node and step.outdated and step.wait and name not in self._reported_waiting:
            self._reported_waiting.add(name)
            note = "Its outdated operands stay for now, as " + refresh.waiting_for(step.wait, f"gpuguard why {name}")
            self._context.events.emit(node.obj, "RefreshWaiting", note)
        return node

    def _index(self, name: str, step: Step) -> None:
        self._rolling -= collections.Counter(self._outdated.pop(name, ()))
        if step.outdated:
            self._outdated[name] = [operand.daemon.key for operand in step.outdated]
            self._rolling.update(self._outdated[name])
        else:
            self._reported_waiting.discard(name)
        before = self._lagging.pop(name, None)
        if step.unready_operands:
            self._lagging[name] = (before[0] if before else self._context.clock(), step.unready_operands)
        if step.replace:
            self._due[name] = step
        else:
            self._due.pop(name, None)
        scope.include(self._repairs, name, step.is_repair)

    def _standing(self) -> Standing:
        lagging = self._lagging if self._outdated else {}
        return refresh.standing(
            lagging, self._rolling, durations.seconds(self._settings.timeout), self._context.clock()
        )

    def _next(self, standing: Standing) -> str | None:
        if repair := next((name for name in self._repairs if name not in standing.busy), None):
            return repair
        daemons = self._context.snapshot.daemons.values()
        vendors = {daemon.operand.vendor for daemon in daemons if daemon.key in self._rolling}
        if len(standing.busy) >= self._settings.max_unavailable or vendors <= standing.failed.keys():
            return None
        return refresh.next_node(self._due, standing)

    async def _replace(self, name: str) -> None:
        context, planned = self._context, self._due[name]
        for daemon, _ in planned.replace:
            await context.reread(resources.DAEMON_SETS, daemon.name, daemon.namespace)
        node = await context.fresh_node(name)
        # The policy may have been paused meanwhile. The next pass still finds what that changes elsewhere.
        permits = Permits(Fleet(context.snapshot), context.clock())
        step = refresh.step(node, context.snapshot.unsettled, self._reboots, permits.on(node)) if node else Step()
        if node is None or _outline(step) != _outline(planned):
            self._index(name, step)
            return
        for operand in step.replace:
            changes = diff.summary(operand.daemon.changes_since(operand.pod.revision))
            await delete(context, node, operand, "OperandReplaced", f"its template changed ({changes})")
            self._deleted.setdefault(name, set()).add(operand.pod.uid)
        self._review(name)

    async def _finish_drain(self, name: str) -> None:
        if node := await self._context.fresh_node(name):
            for operand in refresh.left_behind(node):
                cause = "the vendor's upgrader is about to unload the driver, and no pod holds a claim any more"
                await delete(self._context, node, operand, "OperandDrained", cause)

    def _report(self, standing: Standing) -> None:
        STOPPED.set(bool(standing.failed))
        found = stops.by_vendor(standing)
        if found != stops.noted(self._context.snapshot):
            stops.note(self._context.snapshot, found)
            self._context.cluster.announce(Changes({POLICY}))  # For the policies' conditions.
        reported, self._reported_failed = self._reported_failed, set()
        for vendor, (_, unready) in standing.failed.items():
            self._reported_failed.add(occasion := (unready.daemon.key, unready.daemon.fingerprint))
            if occasion not in reported:
                self._context.events.emit(unready.daemon.obj, "RefreshStopped", found[vendor].message, warning=True)


def _outline(step: Step) -> object:
    return {o.pod.uid for o in step.replace}, step.is_repair, {unready.daemon.key for unready in step.unready_operands}
