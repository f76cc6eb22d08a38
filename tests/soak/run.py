"""One seed: a fresh fleet, a driver change for both vendors, its faults, and the checks."""

import asyncio
import collections
import contextlib
import json
import random
import time

from gpuguard.kube import resources
from gpuguard.sandbox.referee import PromiseBroken, Referee, reports
from gpuguard.sandbox.referee.record import ENDED
from gpuguard.sandbox.sim import Simulation
from tests.soak import breakdowns, expediting, faults, halts, verdict
from tests.soak.replicas import Replicas, pausable_leases
from tests.soak.scenario import ZONE
from tests.soak.site import commands_in_this_process
from tests.soak.users import Users
from tests.support import driving, eventually

QUIET_SECONDS = 2.5  # A fault that waits for a write that is not coming strikes after this long.
MAX_SECONDS = 1800  # For a wait that nothing else would end.
MAX_WRITES = 400  # To nodes. A node's turn takes about 15, so this many mean that it goes round in circles.


class Run:
    def __init__(self, site, scenario, patience):
        self.cluster, self.gpuguard, self.proxy = self._site = site
        self.scenario = scenario
        self._patience = patience
        self.labels, self.victims = {}, set()
        self.targets = {"nvidia": driving.OLD, "amd": driving.AMD_OLD}
        """By vendor, the driver that people have asked for."""
        self.restarted = set()
        """The nodes whose driver pod a fault deleted."""
        self.obstacles = {}
        """By node, how to take away what a fault left there."""
        self.struck = []
        """The faults that struck before the rollouts were over."""
        self.stopped = []
        """What each rollout said when the obstacles had stopped it."""
        self.writes, self._wrote_at = 0, time.monotonic()
        self.joined, self.moved = set(), []
        """The nodes that faults have added, and those that they have given a policy of their own."""
        # Faults that would undo each other's work take turns.
        self.leadership, self.policies, self.webhooks = asyncio.Lock(), asyncio.Lock(), asyncio.Lock()
        self._interruptions, self._has_retried = 0, False
        self._looking, self._looked_at = asyncio.Lock(), 0

    async def play(self):
        """Raises if a promise is broken, or a rollout stops without a true reason, or does not end after all."""
        async with contextlib.AsyncExitStack() as exits:
            exits.push_async_callback(self._site.clear)
            self.sim = await exits.enter_async_context(Simulation(self.cluster.client, crds=False))
            self.admin = self.sim.world.user  # It waits for an API server that is away.
            await self._build_fleet()
            self.referee = await exits.enter_async_context(Referee(self.cluster, self.sim.log))
            self.proxy.random.seed(self.scenario.seed)
            self.proxy.on_answer = self._count
            await faults.free_lease(self.admin)
            exits.enter_context(pausable_leases())
            before = await driving.marks(self.cluster)
            self.replicas = Replicas(self._site, self.admin, self.scenario)
            exits.push_async_callback(self.replicas.close)
            try:
                async with asyncio.timeout(MAX_SECONDS), asyncio.TaskGroup() as tasks:
                    supervisor = tasks.create_task(self.replicas.supervise())
                    await self.replicas.leader()
                    people = [tasks.create_task(self.users.work())]
                    if self.scenario.work.is_expedited:
                        people.append(tasks.create_task(expediting.work(self)))
                    await self._roll(before)
                    for task in people:
                        task.cancel()
                    await self._break_down()
                    await self.referee.check(finished=True)
                    supervisor.cancel()
            except (ExceptionGroup, TimeoutError) as failure:
                failure.add_note(await self._evidence())
                raise

    async def ask_for(self, **versions):
        self.targets |= versions
        self._wrote_at = time.monotonic()
        for vendor, version in versions.items():
            await getattr(self.sim, vendor).set_driver(version=version)

    async def progress(self, writes, quiet=QUIET_SECONDS):
        """Wait until the controllers have written to nodes this often, or have stopped doing so."""
        since = time.monotonic()
        await self.sim.until(
            lambda: self.writes >= writes or min(self.quiet_for, time.monotonic() - since) > quiet, 600
        )

    @contextlib.contextmanager
    def interruption(self):
        """While no controller can work, its silence does not mean that it has nothing to do."""
        self._interruptions += 1
        try:
            yield
        finally:
            self._interruptions -= 1
            self._wrote_at = time.monotonic()

    async def check_reports(self):
        """Faults that end at about the same time share one look."""
        asked_at = time.monotonic()
        async with self._looking:
            if self._looked_at < asked_at:
                self._looked_at = time.monotonic()
                await self.referee.check_reports(self.sim, self.targets, self._patience, commands_in_this_process)

    @property
    def quiet_for(self):
        """Seconds since the controllers last wrote to a node, or were given a reason to."""
        return 0 if self._interruptions else time.monotonic() - self._wrote_at

    async def _build_fleet(self):
        sim, scenario, chance = self.sim, self.scenario, random.Random(self.scenario.seed)
        fleet = {f"gpu-{number + 1}": "nvidia" for number in range(scenario.nvidia_nodes)}
        fleet |= {f"amd-{number + 1}": "amd" for number in range(scenario.amd_nodes)}
        self.labels = {name: {ZONE: chance.choice("ab")} for name in fleet}
        await asyncio.gather(*(sim.add_nodes(vendor=fleet[n], names=[n], labels=self.labels[n]) for n in fleet))
        await sim.install_nvidia(driving.OLD, flavour=scenario.flavour, wait=False)
        await sim.install_amd(driving.AMD_OLD, dra=scenario.amd_dra, wait=False)
        await sim.settled(ready=True)
        await self.cluster.namespace("jobs")
        self.users = Users(self, fleet)
        await self.users.start()
        await self.admin.create(resources.POLICIES, {"metadata": {"name": "default"}, "spec": scenario.policy})
        vars(sim.times).update(vars(scenario.times))

    async def _roll(self, before):
        if self.scenario.halt:
            await halts.play(self)
        await self.ask_for(nvidia=driving.NEW, amd=driving.AMD_NEW)
        async with asyncio.TaskGroup() as tasks:
            for name, writes in self.scenario.faults.items():
                tasks.create_task(self._strike(name, self.writes + writes))
        self.stopped = await self.unless_stuck(self._at_rest)
        if self.obstacles or self.stopped != ["Complete"]:
            await self.check_reports()
        for remove in self.obstacles.values():
            await remove()
        await self.unless_stuck(self._finished)
        await self.unless_stuck(self.users.assert_none_is_suspended)
        await self.check_reports()
        after = await driving.marks(self.cluster)
        original = before.keys() & after.keys()
        assert {name: after[name] for name in original} == {name: before[name] for name in original}
        if not self.scenario.is_disturbed and not self._has_retried:
            self._assert_nothing_was_done_twice()
            await self.unless_stuck(self.users.assert_moves_cost_nothing)

    async def _break_down(self):
        self.struck.append(self.scenario.breakdown)
        await breakdowns.strike(self, random.Random(f"{self.scenario.seed} breakdown"))
        await self.referee.check_reports(self.sim, self.targets, self._patience)  # By the commands themselves.

    async def unless_stuck(self, check):
        """Wait for as long as nodes keep moving: on a busy machine, slow is not stuck."""
        while True:
            before = self.writes
            try:
                return await eventually(check, self._patience, interval=0.5)
            except AssertionError:
                if self.writes == before or self.writes > MAX_WRITES:
                    raise

    async def _strike(self, name, writes):
        await self.progress(writes)
        if self.unfinished_nodes():
            self.struck.append(name)
            await faults.BY_NAME[name](self, random.Random(f"{self.scenario.seed} {name}"))
            await self.check_reports()

    async def _at_rest(self):
        active = await self._active()
        phases = {each["metadata"]["name"]: each.get("status", {}).get("phase") for each in active}
        for rollout in active:
            verdict.assert_explained(self, rollout, phases)
        rolling = {rollout["spec"]["vendor"] for rollout in active}
        for name in self.unfinished_nodes():
            assert self.sim.host(name).vendor in rolling or name in self.obstacles, f"no rollout is seeing to {name}"
        return [rollout["status"]["phase"] for rollout in active] or ["Complete"]

    async def _finished(self):
        """With the obstacles gone it has to end. It gets the retries that it rightly asks for."""
        active = await self._active()
        for rollout in active:
            status = rollout.get("status", {})
            if is_halted := status.get("phase") == "Halted":
                verdict.assert_halted_by_a_fault(self, status["halt"])
            if is_halted or (status.get("phase") == "Blocked" and verdict.has_a_spoilt_drain(self, status)):
                self._has_retried = True
                retry = {"spec": {"retries": status["retries"] + 1}}
                await self.admin.patch(resources.ROLLOUTS, rollout["metadata"]["name"], retry)
        assert not active, [rollout.get("status", {}).get("message") for rollout in active]
        assert not self.unfinished_nodes(), self.unfinished_nodes()
        out = [each.name for each in reports.machines(self.sim, self.targets) if not each.is_in_service]
        assert not out, f"not in service: {out}"

    def _assert_nothing_was_done_twice(self):
        mode = self.scenario.policy["reboot"]
        stopped = self.sim.facts("workload-stopped")
        evictions = collections.Counter(fact.node for fact in stopped if fact.subject.startswith(("train", "queued")))
        for name, host in self.sim.world.hosts.items():
            reboots = int(mode == "Always" or (mode == "Auto" and host.vendor == "amd"))
            assert host.reboots == reboots, f"{name} rebooted {host.reboots} times"
            assert evictions[name] <= 1, f"{name} was drained {evictions[name]} times"

    async def _active(self):
        rollouts = await self.admin.list(resources.ROLLOUTS)
        return [rollout for rollout in rollouts if rollout.get("status", {}).get("phase") not in ENDED]

    def unfinished_nodes(self):
        return [
            name
            for name, host in self.sim.world.hosts.items()
            if host.driver != self.targets[host.vendor]
            or faults.STAGE in host.node["metadata"]["labels"]
            or host.node["spec"].get("taints")
        ]

    def _count(self, request, code):
        if request.verb == "PATCH" and "/nodes/" in request.path and code == 200:
            self.writes, self._wrote_at = self.writes + 1, time.monotonic()

    async def _evidence(self):
        await self.cluster.plane.start_api_server()
        lines = [str(self.scenario), f"struck {self.struck}; victims {self.victims}; obstacles {list(self.obstacles)}"]
        try:
            await self.referee.check()
        except PromiseBroken as broken:
            lines.append(str(broken))
        for rollout in await self.admin.list(resources.ROLLOUTS):
            lines.append(json.dumps([rollout["metadata"]["name"], rollout.get("status", {}) | {"conditions": None}]))
        for name, host in self.sim.world.hosts.items():
            journal = host.node["metadata"].get("annotations", {}).get("gpuguard.io/journal")
            lines.append(f"{name}: up {host.up}, driver {host.driver}, {host.node['spec']}, {journal}")
            lines += [f"  {pod['metadata']['name']} {pod['status'].get('phase')}" for pod in self.sim.pods(name)]
        lines += [f"{time.strftime('%X', time.localtime(f.at))} {f.node} {f.kind} {f.subject}" for f in self.sim.log]
        return "\n".join([*lines, self.replicas.output()])
