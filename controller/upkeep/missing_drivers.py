"""Has Kubernetes try again for a driver pod that it could not make.

After each refusal the DaemonSet controller waits twice as long, up to 1,000 seconds. So the longer the webhook was
down, the longer a node would go without its driver afterwards. Any write to the DaemonSet ends that wait.
"""

from gpuguard.admission import backstop
from gpuguard.api import names
from gpuguard.basics import objects
from gpuguard.cluster.daemons import OperandDaemonSet
from gpuguard.cluster.snapshot import Changes
from gpuguard.controller.cluster import scope
from gpuguard.controller.cluster.context import Context
from gpuguard.explain import pins
from gpuguard.kube import resources
from gpuguard.rollout.fleet import Fleet

RETRY_SECONDS = 10


class MissingDrivers:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._due: dict[str, float] = {}  # By node that lacks a driver pod, when to have it tried again.
        self._reported: set[str] = set()

    async def reconcile(self, changes: Changes) -> float | None:
        context, now = self._context, self._context.clock()
        if not context.settings.enforcing:
            return None
        missing: dict[str, list[OperandDaemonSet]] = {}
        for name in {*self._due, *scope.nodes(context.snapshot, changes)}:
            with context.cluster.faults.contained(name):
                if (node := context.snapshot.node(name)) and (daemons := node.derived(backstop.missing_on)):
                    missing[name] = daemons
        self._due = {name: self._due.get(name, now + RETRY_SECONDS) for name in missing}
        self._reported &= missing.keys()
        if overdue := {name: daemons for name, daemons in missing.items() if self._due[name] <= now}:
            self._report(overdue)
            self._due = dict.fromkeys(missing, now + RETRY_SECONDS)
            for daemon in {daemon for daemons in missing.values() for daemon in daemons}:
                await wake(context, daemon)
        return min(self._due.values()) - now if self._due else None

    def _report(self, missing: dict[str, list[OperandDaemonSet]]) -> None:
        context = self._context
        if unreported := missing.keys() - self._reported:
            for node in pins.refused_nodes(Fleet(context.snapshot)):
                if node.name in unreported:
                    self._reported.add(node.name)
                    note = f"This node has no driver pod. {pins.WHY_REFUSED}. See: gpuguard doctor"
                    context.events.emit(node.obj, "DriverRefused", note, warning=True)


async def wake(context: Context, daemon: OperandDaemonSet) -> None:
    """Two writes that leave the DaemonSet as it was."""
    for value in (objects.timestamp(context.clock()), None):
        patch = {"metadata": {"annotations": {names.WAKE: value}}}
        await context.client.patch(resources.DAEMON_SETS, daemon.name, patch, daemon.namespace)
