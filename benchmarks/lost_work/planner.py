"""gpuguard's own pass, on the tests' fleet in memory. It is shown jobs as pods that say nothing of their end."""

import math

from benchmarks.lost_work.peers import BUDGET_PERCENT, VISIT_SECONDS
from gpuguard.api import names
from gpuguard.basics import objects
from gpuguard.rollout import in_memory
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.lifecycle import deadlines
from gpuguard.rollout.scheduler import moves, waiting
from tests.support import builders
from tests.support.model import MONDAY, Job, Model, ModelPass

REACTION_SECONDS = 5
# The controller weighs its fences at every change, which would take hours here.
FENCE_EVERY_SECONDS = 300


class Gpuguard(Model):
    def __init__(self, cluster, **policy):
        super().__init__(tick=0, build=VISIT_SECONDS)
        self._cluster, self._pass_at, self._fence_at = cluster, cluster.now, cluster.now
        self._unseen = set(cluster.nodes)
        self._pending = {node.name: node for node in cluster.nodes}
        self._runs = {}  # By pod.
        self._paused = {}  # By name, what is left of each job.
        self._queued_pod, self._is_working = None, False
        for node in cluster.nodes:
            self.add_node(node.name)
        usual = {"strategy": "Auto", "maxUnavailable": f"{BUDGET_PERCENT}%", "drain": {"evictMultiNodeJobs": True}}
        self.add_policy(usual | policy)
        self.change_driver("595")

    @property
    def wake_at(self):
        return min(self._pass_at, self._fence_at)

    def act(self):
        cluster = self._cluster
        self.now = MONDAY + cluster.now
        changed = self._take_changes()
        may_be_taken = any(node.name in self._pending and _holds_nothing_back(node) for node in changed)
        if may_be_taken or (changed and self._paused):
            self._pass_at = self._fence_at = min(self._pass_at, cluster.now + REACTION_SECONDS)
        if cluster.now < self.wake_at:
            return
        self._show_jobs()
        if cluster.now >= self._pass_at or self._is_working:
            fleet = self._settle()
            self._is_working = bool(fleet.slots)
            self._pass_at = min(self._reasons_for_a_pass(fleet), default=math.inf) - MONDAY
        else:
            fleet = self._move_fences()
        self._fence_at = cluster.now + FENCE_EVERY_SECONDS
        self._tell_scheduler(fleet)

    def evict(self, name):
        if name in self._runs:  # Unless it has gone with another rank.
            self._cluster.evict(self._runs[name])
            self._show_jobs()

    def patch_job(self, job, patch):
        job.obj = builders.patched(job.obj, patch)
        self.snapshot.put(job.obj)
        is_suspended = job.obj["spec"].get("suspend")
        if is_suspended and job.name not in self._paused:
            run = next(run for run in self._runs.values() if _name(run) == job.name)
            self._paused[job.name] = self._cluster.pause(run)
            self._show_jobs()
        elif not is_suspended and job.name in self._paused:
            self._cluster.resume(self._paused.pop(job.name))

    def _take_changes(self):
        changed = list(self._cluster.changed)
        self._cluster.changed.clear()
        self._unseen.update(changed)
        return changed

    def _show_jobs(self):
        """What runs on upgraded nodes bears only on when a job is resumed, so it is shown only during a move."""
        self._take_changes()
        is_moving = bool(self.snapshot.moved)
        due = sorted((node for node in self._unseen if is_moving or node.name in self._pending), key=lambda n: n.name)
        self._unseen.difference_update(due)
        for node in due:
            host, runs = self.hosts[node.name], {f"run-{run.serial}-{node.name}": run for run in node.runs}
            for name in [name for name in host.pods if name in self._runs and name not in runs]:
                self.remove(host, name)
                if (run := self._runs.pop(name)).finished and self.jobs.pop(_name(run), None):
                    self.snapshot.update(self.snapshot.resources["Job"][f"jobs/{_name(run)}"], None)
            for name in [name for name in runs if name not in host.pods]:
                self._show_mark(runs[name])
                self._put(host, _pod(name, node, runs[name]))
            self._runs |= runs
        self._show_queue()

    def _show_mark(self, run):
        if run.job.restartable and _name(run) not in self.jobs:
            self.add_job(Job(_name(run)), hosts=(), restartable=True)

    def _show_queue(self):
        """One pod stands for the queue: the planner asks only whether there is one."""
        if bool(self._cluster.queued_gpus) != bool(self._queued_pod):
            pod = (
                None
                if self._queued_pod
                else builders.kept(builders.job("queued", "") | {"status": {"phase": "Pending"}})
            )
            self.snapshot.update(self._queued_pod, pod)
            self._queued_pod = pod

    def _settle(self):
        """Passes and operands take turns until the nodes in flight all have to wait."""
        before = self._flight(ModelPass(self).fleet())
        while True:
            fleet, _ = in_memory.at_once(ModelPass(self).run())
            for name in fleet.slots:
                self._run_operands(self.hosts[name])
            if before == (before := self._flight(fleet)):
                return fleet

    def _move_fences(self):
        """The only part of a pass that has work to do while no node is in flight, or can be taken."""
        fleet = Fleet(self.snapshot)
        busy = [self.snapshot.node(name) for name in self._pending if name not in fleet.slots]
        claim = waiting.claim(fleet, fleet.rollouts[-1], ([node] for node in busy), (), self.now)
        in_memory.at_once(ModelPass(self).fence(fleet, waiting.granted([claim])))
        return fleet

    def _flight(self, fleet):
        return [(slot.stage, self.snapshot.node(name)) for name, (_, slot) in fleet.slots.items()]

    def _tell_scheduler(self, fleet):
        cluster = self._cluster
        cluster.closed = {node for name, node in self._pending.items() if not self.hosts[name].schedulable}
        for name, node in list(self._pending.items()):
            host = self.hosts[name]
            node.avoided = names.STEERING_TAINT in objects.taints(host.obj)
            if name not in fleet.slots and self.version_of(host) == self.version:
                cluster.upgraded[self._pending.pop(name)] = cluster.now

    def _reasons_for_a_pass(self, fleet):
        yield from (max(self.hosts[name].driver_ready_at, self.now + REACTION_SECONDS) for name in fleet.slots)
        yield from (deadlines.next_change(fleet, rollout, self.now) or math.inf for rollout in fleet.active)
        for move in moves.under_way(self.snapshot):
            resumed_at = move.note.resumed_at
            at = resumed_at + moves.KEEPS_ITS_ROOM_SECONDS if resumed_at else move.resumes_by
            if at > self.now:
                yield at


def _holds_nothing_back(node):
    return all(run.job.restartable for run in node.runs)


def _name(run):
    return f"restartable-{run.job.number}" if run.job.restartable else f"job-{run.serial}"


def _pod(name, node, run):
    job = _name(run)
    labels = {"training.kubeflow.org/job-name": job} if len(run.nodes) > 1 else {}
    owner = builders.owned_by("Job", job, "batch/v1") if run.job.restartable else builders.owned_by("Job", job)
    return builders.job(name, node.name, run.gpus, MONDAY + run.started, labels=labels, ownerReferences=owner)
