"""Gathers the evidence, from watches and from the API server's audit log."""

import asyncio
import contextlib
import time
from urllib.parse import parse_qs, urlsplit

import orjson

from gpuguard.basics import objects
from gpuguard.basics.objects import Kind, Obj
from gpuguard.kube import cache, errors, resources
from gpuguard.kube.client import Client
from gpuguard.sandbox.cluster import Cluster
from gpuguard.sandbox.referee.record import CORDONED_BY, Record, Version, Write, is_driver, is_workload

_CLASSES = (resources.RUNTIME_CLASSES, resources.PRIORITY_CLASSES)
_OF_THE_FLEET = (resources.NODES, resources.DAEMON_SETS, resources.POLICIES, resources.ROLLOUTS)
_OF_WORKLOADS = (resources.JOBS, resources.REPLICA_SETS, resources.NAMESPACES, *_CLASSES)


class _History(cache.Store[Obj]):
    """A cache that forgets nothing."""

    def __init__(self, client: Client, resource: Kind) -> None:
        super().__init__(client, resource, self._keep, on_change=self._keep_deletion, optional=True)
        self.versions: dict[tuple[str, int, bool], Version] = {}
        self.latest: dict[str, Obj] = {}

    def _keep(self, obj: Obj, deleted: bool = False) -> Obj:
        writers = obj["metadata"].pop("managedFields", ())
        if objects.dig(obj, "spec", "unschedulable"):
            owning = (each for each in writers if "f:unschedulable" in each.get("fieldsV1", {}).get("f:spec", {}))
            obj[CORDONED_BY] = [each["manager"] for each in owning]
        revision = self._position if deleted else int(obj["metadata"]["resourceVersion"])
        self.latest[obj["metadata"]["uid"]] = obj
        if self.resource != resources.PODS or is_driver(obj) or is_workload(obj):
            version = Version(revision, time.time(), obj, deleted)
            self.versions.setdefault((version.uid, revision, deleted), version)
        return obj

    def _keep_deletion(self, old: Obj | None, new: Obj | None) -> None:
        if old and (not new or new["metadata"]["uid"] != old["metadata"]["uid"]):
            self._keep(old, deleted=True)

    async def run(self) -> None:
        while not self._position:  # A cache's own wait for a new CRD would miss the first policies.
            await asyncio.sleep(0.2)
            with contextlib.suppress(errors.KubeError):
                await self.load()
        await super().run()

    async def catch_up(self) -> None:
        """Wait for the watch to deliver all that a list shows now."""
        if not self._position:
            return
        known = self._live()
        listed = await self._client.list(self.resource)
        gone = known - {obj["metadata"]["uid"] for obj in listed}
        newest = max((int(obj["metadata"]["resourceVersion"]) for obj in listed), default=0)
        while self._position < newest or gone & self._live():  # noqa: ASYNC110
            await asyncio.sleep(0.02)

    def _live(self) -> set[str]:
        return {obj["metadata"]["uid"] for obj in self.items.values()}


class Witness:
    def __init__(self, cluster: Cluster) -> None:
        self._audit_log = cluster.plane.audit_log
        self._audit_start = self._audit_log.stat().st_size
        self._pods = _History(cluster.client, resources.PODS)
        self._histories = [self._pods, *(_History(cluster.client, kind) for kind in (*_OF_THE_FLEET, *_OF_WORKLOADS))]
        self._skips = cluster.skips
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        for history in self._histories:
            await history.load()
            self._tasks.append(asyncio.create_task(history.run()))

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def record(self) -> Record:
        for history in self._histories:
            await history.catch_up()
        versions = [version for history in self._histories for version in history.versions.values()]
        versions.sort(key=lambda version: (version.revision, not version.deleted))
        fleet = [version for version in versions if not _is_about_a_workload(version)]
        workloads = list(filter(_is_about_a_workload, versions))
        return Record(fleet, self._writes(), self._pods.latest, workloads, self._skips)

    def _writes(self) -> list[Write]:
        with self._audit_log.open("rb") as log:
            log.seek(self._audit_start)
            entries = [orjson.loads(line) for line in log if line.endswith(b"\n")]
        entries.sort(key=lambda entry: entry["requestReceivedTimestamp"])
        return [write for entry in entries if (write := _write(entry))]


def _is_about_a_workload(version: Version) -> bool:
    if version.kind == "Pod":
        return not is_driver(version.obj)
    return any(version.kind == each.kind for each in _OF_WORKLOADS)


def _write(entry: Obj) -> Write | None:
    target, sent = entry["objectRef"], entry.get("requestObject")
    options = sent.get("deleteOptions", sent) if isinstance(sent, dict) else {}
    dry_run = options.get("dryRun") or "dryRun" in parse_qs(urlsplit(entry["requestURI"]).query)
    if dry_run or entry["responseStatus"]["code"] >= 300:
        return None
    resource = "/".join(filter(None, (target["resource"], target.get("subresource"))))
    uid = (options.get("preconditions") or {}).get("uid")
    answer = entry.get("responseObject") or {}
    namespace, name = target.get("namespace", ""), target.get("name", "")
    at = objects.seconds(entry["requestReceivedTimestamp"]) or 0
    return Write(entry["verb"], resource, namespace, name, uid, answer, at, options.get("gracePeriodSeconds"))
