"""A fleet in memory and in virtual time, driven by the rollout's own decisions.

It has only what those decisions read: a driver and a validator on each node, jobs, and a scheduler.
"""

import contextlib
import itertools
import random
from dataclasses import dataclass, field

from gpuguard.api import names
from gpuguard.api.settings import Settings
from gpuguard.basics import objects
from gpuguard.cluster import pauses, templates
from gpuguard.cluster.snapshot import Snapshot
from gpuguard.explain import policy_status
from gpuguard.rollout import in_memory, passes
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.node import stages
from gpuguard.rollout.node.instructions import for_node
from gpuguard.rollout.node.visit import Visit
from gpuguard.rollout.passes import Report
from gpuguard.rollout.scheduler import moves, steering
from gpuguard.rollout.state import fences, journal, pins, reboot_requests
from gpuguard.rollout.state.steps import Delete, Evict, Run, Write
from tests.support import builders
from tests.support.fleets import DRIVER, GPUS, VALIDATOR, Builder

MONDAY = 1_799_020_800  # 2027-01-04, midnight UTC.
AS_ADMITTED = {"spec": {"template": {"spec": {"tolerations": list(templates.TOLERATIONS)}}}}


@dataclass(eq=False)
class Job:
    name: str
    ranks: int = 1
    gpus: int = GPUS
    started: float = MONDAY
    pods: dict = field(default_factory=dict)
    obj: dict | None = None
    """Its batch Job, if it is restartable."""
    moves: int = 0


class Model(Builder):
    def __init__(self, seed=0, tick=60, build=120, boot=180):
        self.snapshot = Snapshot(Settings(host_tasks={"enabled": True}), "gpuguard")
        super().__init__(builders.cluster_policy(), "op", "default", self.snapshot.put)
        self.random, self.now, self.step, self.build, self.boot = random.Random(seed), MONDAY, tick, build, boot
        self.jobs, self.queue, self.evictions, self.gpu_seconds_lost = {}, [], 0, 0
        self.bad, self.pinning = set(), True  # The versions that never load, and whether admission is up.
        self.notes = {}  # What the controller remembers having written on the jobs that it moves.
        self.awake_since = 0  # When the controller last started.
        self.on_start = self.on_reboot = self.on_driver_stop = lambda host: None
        self.on_write = lambda: None  # After each write by the controller.
        self._kept, self._serial = {}, itertools.count(1)
        self.install(VALIDATOR, "v1", next(self._serial), AS_ADMITTED)
        self.change_driver("580")

    def change_driver(self, version):
        self.version = version
        owner = self.snapshot.resources["ClusterPolicy"]["cluster-policy"]
        self.snapshot.put(builders.patched(owner, {"spec": {"driver": {"version": version}}}))
        self.install(DRIVER, version, next(self._serial), AS_ADMITTED)

    def add_job(self, job, hosts, restartable=False):
        self.jobs[job.name] = job
        if restartable:
            metadata = {"namespace": "jobs", "annotations": {names.RESTARTABLE: "true"}}
            job.obj = builders.made("batch/v1", "Job", job.name, metadata, spec={"backoffLimit": 0})
            self.snapshot.put(job.obj)
        for host in hosts:
            labels = {"training.kubeflow.org/job-name": job.name} if job.ranks > 1 else {}
            pod = builders.job(f"{job.name}-{next(self._serial)}", host.name, job.gpus, job.started, labels=labels)
            if job.obj:
                pod["metadata"]["ownerReferences"] = builders.owned_by("Job", job.name, "batch/v1")
            job.pods[objects.name(pod)] = host
            host.free -= job.gpus
            self._put(host, pod)

    def patch(self, host, patch):
        host.obj = builders.patched(host.obj, patch)
        self.snapshot.put(host.obj)

    def unsettle(self, reasons):
        self.snapshot.unsettled = reasons

    def set_ready(self, host, ready):
        self.patch(host, {"status": builders.readiness(ready)})

    def driver_of(self, host):
        return next((pod for name, pod in host.pods.items() if name.startswith(DRIVER)), None)

    def version_of(self, host):
        return objects.labels(self.driver_of(host) or {}).get("controller-revision-hash")

    @property
    def rollout(self):
        return Fleet(self.snapshot).rollouts[-1]

    def run(self, hours=72, each_tick=lambda: None):
        """Until the rollout ends or halts. Returns its phase."""
        for _ in range(int(hours * 3600 / self.step)):
            each_tick()
            self.reconcile()
            if self.rollout.status.phase.is_final or self.rollout.status.halt:
                break
            self.tick()
        return self.rollout.status.phase

    def reconcile(self):
        """The controller's pass, with every write landing at once."""
        for _ in range(3):  # A release, and then a start, each wait for the record.
            before = self._state()
            in_memory.at_once(ModelPass(self).run())
            if self._state() == before:  # The next pass would be the same again.
                return

    def tick(self):
        """Time passes: hosts boot, pods start, and queued jobs find room."""
        self.now += self.step
        for host in self.hosts.values():
            if host.back_at is not None and self.now >= host.back_at:
                self._boot(host)
            if objects.is_ready(host.obj):
                self._run_operands(host)
        self.queue = [job for job in self.queue if not self._schedule(job)]

    def evict(self, name):
        """Evicting one rank ends them all."""
        for job in [job for job in self.jobs.values() if name in job.pods]:
            self.evictions += len(job.pods)
            self.gpu_seconds_lost += job.ranks * job.gpus * (self.now - job.started)
            self.finish(job)
            self.queue.append(job)

    def patch_job(self, job, patch):
        """As the Job controller does, stop the pods of one that is suspended, and queue one that is resumed."""
        was_suspended = job.obj["spec"].get("suspend", False)
        job.obj = builders.patched(job.obj, patch)
        self.snapshot.put(job.obj)
        outline = pauses.outline(job.obj)
        self.notes[outline.switch] = outline.note
        if job.obj["spec"].get("suspend") and not was_suspended:
            job.moves += 1
            self.stop_pods(job)
        elif was_suspended and not job.obj["spec"].get("suspend"):
            self.queue.insert(0, job)

    def stop_pods(self, job):
        self.finish(job)

    def finish(self, job):
        for pod, host in job.pods.items():
            host.free += job.gpus
            self.remove(host, pod)
        job.pods = {}

    def remove(self, host, name):
        if name.startswith(DRIVER):
            self.on_driver_stop(host)
        del host.pods[name]
        self.snapshot.update(self._kept.pop(name), None)

    def _state(self):
        return self.now, dict(self._kept), {kind: dict(items) for kind, items in self.snapshot.resources.items()}

    def _advance_node(self, fleet, host):
        while True:
            node = self.snapshot.node(host.name)
            instructions = for_node(fleet, node, self.now, self.awake_since)
            step = stages.decide(fleet, node, instructions, self.now)
            match step:
                case Write():
                    if not node.in_flight:
                        self.on_start(host)
                    self.patch(host, step.patch)
                case Evict():
                    self._stop(step.pods, Visit(node, journal.read(node), instructions, self.now))
                case Delete():
                    for pod in step.pods:
                        self.remove(host, pod.name)
                case Run():
                    self._put(host, builders.task(step.task, host.obj, finished=step.task != "reboot"))
                    if step.task == "reboot":
                        self.on_reboot(host)
                        self.set_ready(host, False)
                        host.back_at = self.now + self.boot
                case _:
                    return step is not None and journal.peek(node) is not None
            self.on_write()

    def _stop(self, pods, visit):
        pauses = {pod.uid: each.pause for each in visit.drain.treatments for pod in each.evicts}
        for pod in pods:
            if restart := pauses.get(pod.uid):
                for switch in restart.switches:
                    patch = moves.pausing_patch(switch, restart, visit.instructions.rollout, visit.node, self.now)
                    self.patch_job(self.jobs[switch.name], patch)
            else:
                self.evict(pod.name)

    def _boot(self, host):
        host.back_at, host.reboots = None, host.reboots + 1
        self.patch(host, {"status": {"nodeInfo": {"bootID": f"boot-{host.reboots + 1}"}}})
        self.set_ready(host, True)
        for pod in [pod for pod in host.pods.values() if names.TASK in objects.labels(pod)]:
            self._put(host, builders.patched(pod, {"status": {"phase": "Succeeded"}}))
        if driver := self.driver_of(host):
            driver["status"]["containerStatuses"][0]["restartCount"] += 1
            self._put(host, driver)

    def _run_operands(self, host):
        serial = next(self._serial)
        if not self.driver_of(host):
            host.driver_ready_at = self.now + self.build - self.step
            self.start_pod(host, DRIVER, False, serial)
        driver, loads = self.driver_of(host), not host.broken and self.version_of(host) not in self.bad
        if not objects.is_ready(driver) and self.now >= host.driver_ready_at and loads:
            self._put(host, builders.patched(driver, {"status": builders.readiness(True)}))
        validator = next((name for name in host.pods if name.startswith(VALIDATOR)), None)
        wanted = objects.labels(host.obj)[builders.switch(VALIDATOR)] == "true"
        if validator and not wanted:
            self.remove(host, validator)
        elif wanted and not validator:
            self.start_pod(host, VALIDATOR, True, serial)

    def _admitted(self, host, operand):
        pinned = self.pinning and operand == DRIVER and pins.for_new_pod(self.snapshot.node(host.name), f"uid-{DRIVER}")
        return pinned or super()._admitted(host, operand)

    def _schedule(self, job):
        """As kube-scheduler scores: away from PreferNoSchedule taints, then to the emptiest node."""
        fitting = [host for host in self.hosts.values() if host.free >= job.gpus and host.schedulable]
        if len(fitting) < job.ranks:
            return False
        fitting.sort(key=lambda host: (bool(objects.taints(host.obj)), -host.free, self.random.random()))
        job.started = self.now
        self.add_job(job, fitting[: job.ranks])
        return True

    def _steer(self, wanted):
        for host in self.hosts.values():
            if (names.STEERING_TAINT in objects.taints(host.obj)) != (host.name in wanted):
                steering = [names.STEERING_TAINT] if host.name in wanted else []
                self.patch(host, {"spec": {"taints": objects.barring_taints(host.obj) + steering or None}})

    def _put(self, host, pod):
        name, kept = objects.name(pod), builders.kept(pod)
        super()._put(host, pod)
        self.snapshot.update(self._kept.get(name), kept)
        self._kept[name] = kept


class ModelRecords(in_memory.Records):
    def __init__(self, model):
        super().__init__(model.snapshot, lambda: model.now)
        self.model = model

    async def open(self, fleet, move):
        self.snapshot.put(builders.rollout(move.name, move.spec))
        self.model.on_write()
        return True

    async def save(self, fleet, before, after):
        await super().save(fleet, before, after)
        if after.status != before.status:
            self.model.on_write()


class ModelPass:
    def __init__(self, model):
        self.model = model

    async def run(self):
        return await passes.run(ModelRecords(self.model), self, in_memory.Checks())

    def fleet(self):
        return Fleet(self.model.snapshot)

    def note_joining(self, rollout, choice):
        pass

    async def follow_up(self, fleet, rollout, choice):
        return [node.name for node in steering.wanted(fleet, rollout, choice)]

    async def note_requests(self):
        for node in self.fleet().nodes:
            if due := reboot_requests.next_note(node):
                self.model.patch(self.model.hosts[node.name], due.patch)
                self.model.on_write()

    async def move_nodes(self):
        fleet, model = self.fleet(), self.model
        in_flight = dict.fromkeys([*fleet.slots, *(node.name for node in fleet.nodes if node.in_flight)])
        hosts = filter(None, map(model.hosts.get, in_flight))
        return Report(ended={host.name for host in hosts if not model._advance_node(fleet, host)})

    async def fence(self, fleet, wanted):
        services = fences.node_services(fleet.snapshot)
        for node in fleet.nodes:
            if patch := fences.patch(node, node.name in wanted, self.model.now, services):
                self.model.patch(self.model.hosts[node.name], patch)

    async def tidy(self, fleet, steered):
        self.model._steer(steered)
        for step in moves.next_steps(self.fleet(), self.model.now, self.model.notes):
            self.model.patch_job(self.model.jobs[step.move.job.switch.name], step.patch(self.model.now))
        for policy in fleet.policies.values():
            fleet.snapshot.put(policy.obj | {"status": policy_status.status(fleet, policy, self.model.now).as_json()})


def rolling(count, **spec):
    """A fleet under one policy, whose driver has just been changed."""
    model = Model()
    hosts = [model.add_node(f"n{index}") for index in range(count)]
    model.add_policy(spec)
    model.change_driver("595")
    return model, hosts


def stage_of(host):
    return host.obj["metadata"]["labels"].get("gpuguard.io/stage")


def run_until(model, host, stage):
    for _ in range(10):
        model.reconcile()
        if stage_of(host) == stage:
            return
        model.tick()
    raise AssertionError(f"{host.name} never waited in {stage}")


def interrupt_in(model, host, stage):
    """Like `run_until`, for a stage in which nothing waits: the pass is cut off at the write that enters it."""

    def interrupt():
        if stage_of(host) == stage:
            raise InterruptedError

    before, model.on_write = model.on_write, interrupt
    with contextlib.suppress(InterruptedError):
        run_until(model, host, stage)
    model.on_write = before
