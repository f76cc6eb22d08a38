"""Deletes precompiled driver DaemonSets that no node can need. A restart only begins the grace period again."""

import collections
import logging

from prometheus_client import Counter

from gpuguard.api import durations, names
from gpuguard.basics import objects
from gpuguard.cluster import trim
from gpuguard.cluster.daemons import OperandDaemonSet
from gpuguard.cluster.nodes import NodeView
from gpuguard.cluster.snapshot import Changes
from gpuguard.controller.cluster import scope
from gpuguard.controller.cluster.context import Context
from gpuguard.kube import resources
from gpuguard.operands import cleanup

log = logging.getLogger(__name__)

PASS_SECONDS = 60  # The rest after deleting as many as one pass may.

DELETED = Counter(
    "gpuguard_stale_daemonsets_deleted_total",
    "Precompiled driver DaemonSets that were deleted because no node needed them.",
)


class Cleanup:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._settings = context.settings.cleanup
        self._grace = durations.seconds(self._settings.grace)
        self._needed_by: dict[str, set[str]] = {}  # These two by UID.
        self._unneeded_since: dict[str, float] = {}
        self._deletions: collections.Counter[str] = collections.Counter()  # By key, which a recreated one shares.
        self._finished: set[str] = set()
        self._rest_until = 0.0

    async def reconcile(self, changes: Changes) -> float | None:
        if not self._settings.enabled:
            return None
        due = self._survey(changes)
        ripe = [daemon for daemon, at in due.items() if at <= self._context.clock()]
        for daemon in ripe[: self._settings.max_per_pass]:
            with self._context.cluster.faults.contained(daemon.obj):
                await self._remove(daemon)
            self._rest_until = self._context.clock() + min(self._grace, PASS_SECONDS)
        return min((at - self._context.clock() for at in due.values()), default=None)

    def _survey(self, changes: Changes) -> dict[OperandDaemonSet, float]:
        """Each unneeded DaemonSet, and when it may go."""
        snapshot, now = self._context.snapshot, self._context.clock()
        self._finished &= snapshot.daemons.keys()
        daemons = {
            uid: d for uid, d in snapshot.daemons.items() if cleanup.is_candidate(d) and uid not in self._finished
        }
        if changes.everything or daemons.keys() != self._needed_by.keys():
            self._needed_by, changes = {uid: set() for uid in daemons}, Changes(everything=True)
        for name in scope.nodes(snapshot, changes) if daemons else ():
            node = snapshot.node(name)
            for uid, nodes in self._needed_by.items():
                nodes.add(name)  # Until it is known not to.
                with self._context.cluster.faults.contained(name):
                    scope.include(nodes, name, node is not None and cleanup.may_need(node, daemons[uid]))
        known, self._unneeded_since, due = self._unneeded_since, {}, {}
        for uid, daemon in daemons.items():
            if self._needed_by[uid]:
                del self._deletions[daemon.key]
                continue
            since = self._unneeded_since[uid] = known.get(uid, now)
            wait = cleanup.wait_seconds(self._grace, self._deletions[daemon.key])
            due[daemon] = max(since + wait, self._rest_until)
            if uid not in known and self._deletions[daemon.key]:
                note = (
                    f"No node needs this driver, but it was created again after we deleted it. The next try is in "
                    f"{durations.describe(wait)}. To keep it: {_keep_command(daemon)}"
                )
                self._context.events.emit(daemon.obj, "CleanupBackedOff", note, warning=True)
        return due

    async def _remove(self, daemon: OperandDaemonSet) -> None:
        context, uid, namespace = self._context, objects.uid(daemon.obj), daemon.namespace
        obj = await context.reread(resources.DAEMON_SETS, daemon.name, namespace)
        current = context.snapshot.daemons.get(uid) if obj and objects.uid(obj) == uid else None
        if not (obj and current and cleanup.is_candidate(current)) or await self._is_needed(current):
            self._unneeded_since[uid] = context.clock()
            return
        cause = f"no node has matched it or run kernel {daemon.operand.kernel} for {self._settings.grace}"
        if context.settings.enforcing:
            version = obj["metadata"]["resourceVersion"]
            await context.client.delete(
                resources.DAEMON_SETS, daemon.name, namespace, uid=uid, resource_version=version
            )
            DELETED.inc()
            log.info("deleted DaemonSet %s: %s", daemon.key, cause)
            self._deletions[daemon.key] += 1
            note = f"Deleted this driver: {cause}. See those that remain: kubectl get daemonsets -n {namespace}"
            context.events.emit(obj, "StaleDaemonSetDeleted", note)
        else:
            note = f"Outside of audit mode this driver would be deleted: {cause}. To keep it: {_keep_command(daemon)}"
            context.events.emit(obj, "StaleDaemonSet", note)
        self._finished.add(uid)

    async def _is_needed(self, daemon: OperandDaemonSet) -> bool:
        """By complete lists from the API server. An error in any page ends the pass."""
        client, snapshot = self._context.client, self._context.snapshot
        async for page in client.pages(resources.PODS, daemon.namespace):
            if any(objects.controller_uid(pod) == objects.uid(daemon.obj) for pod in page["items"]):
                return True
        async for page in client.pages(resources.NODES):
            for node in page["items"]:
                pods = cached.pods if (cached := snapshot.node(objects.name(node))) else ()
                if cleanup.may_need(NodeView(trim.trimmed(node), pods, snapshot.resources, snapshot.daemons), daemon):
                    return True
        return False


def _keep_command(daemon: OperandDaemonSet) -> str:
    return f"kubectl annotate {objects.kubectl_name(daemon.obj)} {names.IGNORE}=true"
