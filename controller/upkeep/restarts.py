"""Gives every driver restart a cause, whoever started it."""

import collections

from prometheus_client import Counter, Histogram

from gpuguard.basics import objects
from gpuguard.basics.objects import Obj
from gpuguard.cluster import authors
from gpuguard.cluster.snapshot import Changes
from gpuguard.controller.cluster import scope
from gpuguard.controller.cluster.context import Context
from gpuguard.controller.cluster.watches import VENDOR_RESOURCES
from gpuguard.kube import resources
from gpuguard.operands import restarts
from gpuguard.vendors import VENDORS

RESTARTS = Counter("gpuguard_driver_restarts_total", "Driver restarts, whoever started them.", ["vendor", "cause"])
LOAD_SECONDS = Histogram(
    "gpuguard_driver_load_seconds",
    "The time from a driver's start until it is ready, its build included.",
    ["vendor"],
    buckets=(5, 15, 30, 60, 120, 180, 300, 450, 600, 900, 1260),  # The last is what NVIDIA's startup probe allows.
)


class Restarts:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._traces: dict[tuple[str, str], tuple[str, restarts.Trace]] = {}  # By node and vendor, with the node's UID.
        self._unreported: collections.deque[tuple[Obj, str, restarts.Restart]] = collections.deque()
        for vendor in VENDORS:
            for cause in restarts.Cause:  # So that a rate sees the first one.
                RESTARTS.labels(vendor, cause)
        # A label may be gone and back between two passes.
        context.cluster.listen(lambda changes: self._look(list(changes.nodes)))

    async def reconcile(self, changes: Changes) -> None:
        if changes.everything:
            self._look(scope.nodes(self._context.snapshot, changes))
        while self._unreported:
            with self._context.cluster.faults.contained(self._unreported[0][0]):
                await self._report(*self._unreported[0])
            self._unreported.popleft()

    def _look(self, names: list[str]) -> None:
        for name in names:
            with self._context.cluster.faults.contained(name):
                self._follow(name)

    def _follow(self, name: str) -> None:
        node = self._context.snapshot.node(name)
        for vendor in VENDORS.values():
            uid, trace = self._traces.pop((name, vendor.name), (None, None))
            if node is None or not (trace or vendor in node.vendors):
                continue
            seen = restarts.follow(trace if uid == node.uid else None, node, vendor, self._context.clock())
            if seen.trace:
                self._traces[name, vendor.name] = (node.uid, seen.trace)
            if seen.restart:
                self._unreported.append((node.obj, vendor.name, seen.restart))
            if seen.load_seconds is not None:
                LOAD_SECONDS.labels(vendor.name).observe(seen.load_seconds)

    async def _report(self, node: Obj, vendor: str, restart: restarts.Restart) -> None:
        cached = restart.after.source
        resource = VENDOR_RESOURCES.get(cached["kind"], resources.DAEMON_SETS)
        source = await self._context.client.find(resource, objects.name(cached), objects.namespace(cached)) or cached
        cause, story = restarts.explain(restart, source, authors.last(source))
        RESTARTS.labels(vendor, cause).inc()
        note = f"The {VENDORS[vendor].title} driver restarted: {story}. See: gpuguard why {objects.name(node)}"
        self._context.events.emit(node, "DriverRestarted", note, warning=cause != restarts.Cause.CHANGE, action=cause)
