"""The users' side of a run: their jobs, their queue, and when a job ends."""

import asyncio
import itertools
import random

from gpuguard.basics import objects
from gpuguard.kube import resources
from gpuguard.sandbox.referee.record import FENCED
from gpuguard.sandbox.referee.scene import RESTARTABLE
from gpuguard.sandbox.sim import jobs
from tests.soak.scenario import SLOW_STOP_SECONDS

QUEUE_LENGTH = 2  # For each vendor.
PATIENCE_SECONDS = 3  # A job that nothing else will end ends after the rollouts have stood still this long.
_RESTARTABLE = ("train-restartable", "ranks")  # By the label `app`.


class Users:
    def __init__(self, run, fleet):
        self._run, self._sim, self._work, self._fleet = run, run.sim, run.scenario.work, fleet
        self._chance = random.Random(f"{run.scenario.seed} jobs")
        self._serial = itertools.count(1)
        self._waits = run.scenario.strategy != "Evict"

    async def start(self):
        sim, work, chance, nodes = self._sim, self._work, self._chance, list(self._fleet)
        if work.has_multi_node_job:
            indexed = {"completionMode": "Indexed", "completions": 2}
            await self._submit(chance.choice(nodes), "ranks", count=2, owner_spec=indexed, spec=_apart("ranks"))
            nodes = [name for name in nodes if not (work.is_full and sim.host(name).workloads)]
        busy = [name for name in nodes if work.is_full or chance.random() < 0.75]
        last_try = chance.choice(busy) if busy and work.has_last_try else None
        submissions = []
        for name in busy:
            if name == last_try:
                submissions.append(self._submit(name, "last-try", owner_spec={"backoffLimit": 0}))
            elif work.has_restartable_jobs and chance.random() < 0.6:
                submissions.append(self._submit(name, "train-restartable"))
            else:
                submissions.append(self._submit(name, "train"))
        await asyncio.gather(*submissions)
        if work.has_cpu_job:
            await sim.run_jobs([chance.choice(nodes)], name="prepare", gpus=0)
        if work.has_replicas:
            await sim.run_jobs(["gpu-1"], name="serve", count=2, owner="Deployment", spec=_apart("serve"))
        await self._fill_queue()

    async def work(self):
        while True:
            await asyncio.sleep(self._chance.uniform(0.3, 1.5))
            if ending := [pod for pod in self._running() if self._may_end(pod)]:
                self._sim.finish(self._chance.choice(ending))
            await self._fill_queue()

    async def assert_none_is_suspended(self):
        for job in await self._run.admin.list(resources.JOBS):
            assert not job["spec"]["suspend"], f"{objects.name(job)} is suspended"

    async def assert_moves_cost_nothing(self):
        """No retry was used, nothing reads as complete, and each job has all its pods again."""
        for job in await self._run.admin.list(resources.JOBS):
            if objects.labels(job["spec"]["template"])["app"] in _RESTARTABLE:
                counts = {key: job["status"].get(key, 0) for key in ("failed", "succeeded", "active")}
                expected = {"failed": 0, "succeeded": 0, "active": job["spec"]["parallelism"]}
                assert counts == expected, f"{objects.name(job)} has {counts}"

    @property
    def _is_troubled(self):
        """Once a fault has had a node, a fence may rightly be unable to help, and the work has to run out."""
        return bool(self._run.victims or self._run.restarted)

    def _may_end(self, pod):
        """On a full cluster a job ends only behind a fence, so a rollout that does not fence never gets on."""
        work, is_stalled = self._work, self._run.quiet_for > PATIENCE_SECONDS
        if objects.labels(pod)["app"] in _RESTARTABLE:
            return False
        if objects.labels(pod)["app"] in ("last-try", "prepare"):
            return is_stalled
        if not self._waits or work.has_deadline or work.is_expedited:
            # A node that a fault kept past its drain's timeout is tried again once it is idle.
            return work.stops_slowly and self._run.quiet_for > 2 * SLOW_STOP_SECONDS
        is_fenced = FENCED in objects.annotations(self._sim.node(pod["spec"]["nodeName"]))
        return is_fenced or (is_stalled and (self._is_troubled or not work.is_full))

    def _running(self):
        at_work = {uid for host in self._sim.world.hosts.values() for uid, pod in host.pods.items() if pod.is_running}
        return [pod for pod in self._job_pods() if objects.uid(pod) in at_work and not objects.is_deleting(pod)]

    def _job_pods(self):
        return [pod for pod in self._sim.pods() if (objects.controller(pod) or {}).get("kind") == "Job"]

    async def _fill_queue(self):
        if self._work.is_full and not self._is_troubled:
            waiting = [objects.name(pod) for pod in self._job_pods() if not pod["spec"].get("nodeName")]
            for node in ("gpu-1", "amd-1"):
                vendor = self._fleet[node]
                if sum(name.startswith(f"queued-{vendor}") for name in waiting) < QUEUE_LENGTH:
                    await self._submit(node, f"queued-{vendor}-{next(self._serial)}", count=1, wait=False)

    async def _submit(self, node, name, **options):
        """A job for this node or, with a `count`, for any of its vendor's."""
        annotations = {jobs.STOP_SECONDS: str(SLOW_STOP_SECONDS)} if self._work.stops_slowly else {}
        annotations |= {RESTARTABLE: "true"} if name in _RESTARTABLE else {}
        await self._sim.run_jobs(
            [node],
            name=name,
            gpus=8 if self._work.is_full else 1,
            claim=self._run.scenario.amd_dra and self._fleet[node] == "amd",
            annotations=annotations,
            **options,
        )


def _apart(app):
    term = {"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": "kubernetes.io/hostname"}
    return {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}
