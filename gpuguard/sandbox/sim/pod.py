"""One pod on a host, from its first init container to its removal from the API server."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Literal

from gpuguard.basics.objects import Obj
from gpuguard.kube import errors
from gpuguard.kube.resources import PODS
from gpuguard.sandbox.sim import activity, dra, jobs, objects
from gpuguard.sandbox.sim.container import Container, Program
from gpuguard.sandbox.sim.host import Host

Role = Literal["driver", "operand", "workload", "other"]


class Pod:
    def __init__(
        self, host: Host, obj: Obj, role: Role, program: Callable[[Obj, Obj], Program], report: Callable[["Pod"], None]
    ) -> None:
        self.host, self.obj, self.role = host, obj, role
        self.name = objects.name(obj)
        self.namespace: str = obj["metadata"]["namespace"]
        self.uid: str = obj["metadata"]["uid"]
        self.done = False
        self.deleted = False
        self.stopping_gracefully = False
        self.reported: Obj = {}
        self._report = report
        self._init = [Container(self, c, program(obj, c), init=True) for c in obj["spec"].get("initContainers", [])]
        self._main = [Container(self, c, program(obj, c), init=False) for c in obj["spec"]["containers"]]
        self._containers = self._init + self._main
        self.creating = "PodInitializing" if self._init else "ContainerCreating"
        self._start_time = objects.now()
        self._final_phase: str | None = None
        self._reason: str | None = None
        self._conditions: dict[str, Obj] = {}
        self._running: asyncio.Task[None] | None = None
        self._stopping: asyncio.Task[None] | None = None

    @property
    def is_running(self) -> bool:
        return any(container.is_running for container in self._containers)

    @property
    def is_starting(self) -> bool:
        """Whether it is on its way up, init containers included. Backing off is not starting."""
        reasons = {container.waiting_for for container in self._containers} - {None}
        return reasons == {self.creating} and _is_alive(self._running)

    @property
    def tasks(self) -> list[asyncio.Task[None] | None]:
        return [self._running, self._stopping]

    @property
    def _has_started(self) -> bool:
        return any(container.starts for container in self._containers)

    @property
    def _has_claims(self) -> bool:
        return bool(self.obj["spec"].get("resourceClaims"))

    def changed(self) -> None:
        self._report(self)
        self.host.changed()

    def resume(self) -> None:
        """Start or stop the pod, whichever it calls for, unless that is under way."""
        if _is_alive(self._stopping if self.deleted else self._running):
            return
        if self.deleted:
            self._stopping = self.host.world.activity.spawn(self._stop())
        elif self._final_phase or objects.has_finished(self.obj):
            self.changed()
        elif self.host.is_shutting_down:
            self._fail("NodeShutdown")
        elif self._has_started and self.obj["spec"]["restartPolicy"] == "Never":
            self._finish()
        else:
            for container in self._containers:
                container.wait(self.creating)
            self._running = self.host.world.activity.spawn(self._run())

    def delete(self) -> None:
        if not self.deleted:
            self.deleted = True
            if self.host.up:
                self.resume()

    async def shut_down(self) -> None:
        """End it for good, as the kubelet does before its host goes down."""
        if not (self.deleted or self._final_phase):
            await self.host.world.stages.run("stop", self.host.name, self.name)
            self.stopping_gracefully = True
            await activity.cancel(self._running)
            self._fail("Terminated")

    def _fail(self, reason: str) -> None:
        self._final_phase, self._reason = "Failed", reason
        self.changed()

    def status(self) -> Obj:
        ready = all(container.ready for container in self._main)
        initialized = all(container.succeeded for container in self._init if container.init)
        conditions = {"Initialized": initialized, "ContainersReady": ready, "Ready": ready}
        return {
            "phase": self._final_phase or ("Running" if any(c.starts for c in self._main) else "Pending"),
            "reason": self._reason,
            "startTime": self._start_time,
            "conditions": [self.condition(kind, holds) for kind, holds in conditions.items()],
            "initContainerStatuses": [container.status() for container in self._init],
            "containerStatuses": [container.status() for container in self._main],
        }

    def condition(self, kind: str, holds: bool) -> Obj:
        if self._conditions.get(kind, {}).get("status") != str(holds):
            self._conditions[kind] = {"type": kind, "status": str(holds), "lastTransitionTime": objects.now()}
        return self._conditions[kind]

    async def _run(self) -> None:
        if self._has_claims:
            await self.host.until(lambda: dra.PLUGIN in self.host.services)
        if self.role == "workload":
            await self.host.until(lambda: self.host.gpu_works)
        for container in self._containers:
            if container.init:
                await container.run()
                if not container.succeeded:
                    return self._finish()
        async with asyncio.TaskGroup() as group:
            for container in self._containers:
                if not container.init:
                    group.create_task(container.run())
        return self._finish()

    def _finish(self) -> None:
        self._final_phase = "Succeeded" if all(container.succeeded for container in self._main) else "Failed"
        self.changed()

    async def _stop(self) -> None:
        if self.is_running:
            await self.host.world.stages.run("stop", self.host.name, self.name)
            if saving := float(objects.annotations(self.obj).get(jobs.STOP_SECONDS, 0)):
                grace = objects.dig(self.obj, "metadata.deletionGracePeriodSeconds", 0)
                await self.host.world.activity.sleep(min(saving, grace))
            if self.role == "workload":
                self.host.record("workload-stopped", self.name)
        elif self.role == "workload":
            self.host.record("workload-found-stopped", self.name)  # A power cut may have ended it.
        self.stopping_gracefully = True
        await activity.cancel(self._running)
        if self._has_claims and self._has_started:  # Only the plugin that prepared a device can release it.
            await self.host.until(lambda: dra.PLUGIN in self.host.services)
        client = self.host.world.client
        with contextlib.suppress(errors.Conflict, errors.NotFound):
            if objects.dig(self.obj, "metadata.finalizers") and not objects.has_finished(self.obj):
                self._final_phase = "Failed"  # Whoever holds the pod back waits to see how it ended.
                ended = {"metadata": {"uid": self.uid}, "status": {"phase": self._final_phase}}
                await client.patch(PODS, self.name, ended, self.namespace, subresource="status")
            await client.delete(PODS, self.name, self.namespace, uid=self.uid, grace_seconds=0)
        del self.host.pods[self.uid]
        self.host.changed()


def _is_alive(task: asyncio.Task[None] | None) -> bool:
    return task is not None and not task.done()
