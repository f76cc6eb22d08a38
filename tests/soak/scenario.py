"""What a seed stands for: a fleet, a policy, and the faults that strike its rollouts."""

import random
from dataclasses import dataclass

from gpuguard.sandbox.sim import Times

ZONE = "topology.kubernetes.io/zone"
WRITES_PER_NODE = 10  # About how often a rollout patches each node.
DRAIN_SECONDS, SLOW_STOP_SECONDS = 7, 9  # A refused eviction is tried again after five.

# The share of seeds that have each fault. Those that start a process, or wait for a timeout, are the rarer ones.
CHANCES = {
    "kill-leader": 0.4,
    "pause-leader": 0.2,
    "restart-api-server": 0.04,
    "restart-webhook": 0.08,
    "compact-etcd": 0.3,
    "stall-watches": 0.2,
    "inject-409": 0.4,
    "inject-429": 0.4,
    "inject-500": 0.4,
    "lose-responses": 0.4,
    "rotate-token": 0.3,
    "rotate-certificate": 0.15,
    "delete-node": 0.2,
    "cordon-node": 0.25,
    "power-off-node": 0.25,
    "refuse-evictions": 0.1,
    "pause-policy": 0.1,
    "change-target": 0.15,
    "delete-driver-pod": 0.25,
    "join-node": 0.25,
    "restore-backup": 0.15,
    "add-policy": 0.15,
    "webhook-outage": 0.15,
    "change-operand": 0.2,
    "lose-driver": 0.12,
    "crash-plugin": 0.12,
}
# The same for what happens while a bad driver is halted, among the seeds that begin with one.
CHANCES_IN_A_HALT = {
    "change-operand": 0.6,
    "restore-backup": 0.5,
    "add-policy": 0.5,
    "webhook-outage": 0.5,
    "undo": 0.6,
    "skip-node": 0.4,
}
# One of these ends each seed.
BREAKDOWNS = ("lost-driver", "crashing-plugin", "lost-power", "deleted-vendor-resource")
# Each has a node of its own, so a seed has no more of them than it has nodes.
WITH_A_VICTIM = ("delete-node", "cordon-node", "power-off-node", "refuse-evictions", "lose-driver", "crash-plugin")
FEWEST_NODES = 4
# After these a node may rightly be drained twice, or go without its reboot.
DISTURBING = {
    "delete-node",
    "cordon-node",
    "power-off-node",
    "pause-policy",
    "change-target",
    "delete-driver-pod",
    "join-node",
    "restore-backup",
    "add-policy",
    "webhook-outage",
    "lose-driver",
    "crash-plugin",
}


@dataclass(frozen=True)
class Work:
    """What the users run."""

    is_full: bool
    """A job fills each node and ends only behind a fence, and a queue has the next one ready."""
    stops_slowly: bool
    """Jobs take longer to stop than `drain.timeout`."""
    has_deadline: bool
    """Jobs outlast the policy's deadline."""
    is_expedited: bool
    """Jobs outlast an administrator's patience."""
    has_restartable_jobs: bool
    """Some jobs are marked restartable, and never end."""
    has_multi_node_job: bool
    """A restartable job has a rank on each of two nodes."""
    has_last_try: bool
    """One job has no retry left."""
    has_cpu_job: bool
    has_replicas: bool


@dataclass(frozen=True)
class Halt:
    """A bad NVIDIA driver that comes before the good one."""

    is_repaired: bool
    """Node repair deletes the first node that loads it."""
    self_heals: bool
    """A GitOps tool writes it back after an undo."""
    events: tuple[str, ...]


@dataclass(frozen=True)
class Scenario:
    seed: int
    nvidia_nodes: int
    amd_nodes: int
    flavour: str
    amd_dra: bool
    times: Times
    policy: dict
    faults: dict
    """By name, after how many of the controller's writes to nodes each one strikes."""
    processes: bool
    """Whether the controllers are real processes. Threads cost far less."""
    standby: bool
    strategy: str
    work: Work
    halt: Halt | None
    breakdown: str

    @classmethod
    def draw(cls, seed):
        chance = random.Random(seed)
        nvidia_nodes, amd_nodes, processes = chance.choice([2, 2, 3]), 2, chance.random() < 0.1
        writes = (nvidia_nodes + amd_nodes - 1) * WRITES_PER_NODE
        names = {name for name, share in CHANCES.items() if chance.random() < share}
        names -= set([name for name in WITH_A_VICTIM if name in names][FEWEST_NODES:])
        if processes:  # A process takes a minute to notice a stalled watch.
            names = (names | {"pause-leader"}) - {"stall-watches"}
        strategy = chance.choice(["Auto", "Auto", "WhenIdle", "Evict", "Evict"])
        work, halt = _work(chance, strategy, names), _halt(chance)
        policy = _policy(chance, strategy, work)
        if halt:  # Some nodes have to be left for the bad driver to reach.
            nvidia_nodes = 3
            policy |= {"canary": {"soak": "1s"}} if policy["maxUnavailable"] != 1 else {}
        return cls(
            seed=seed,
            nvidia_nodes=nvidia_nodes,
            amd_nodes=amd_nodes,
            flavour=chance.choice(["cluster-policy", "cluster-policy", "nvidia-driver"]),
            amd_dra=chance.random() < 0.3,
            times=Times(
                **{stage: chance.choice([0, 0.1]) for stage in ("manager", "build", "stop", "shutdown", "boot")}
            ),
            policy=policy,
            faults={name: chance.randrange(writes) for name in sorted(names)},
            processes=processes,
            standby="pause-leader" in names or ("kill-leader" in names and chance.random() < 0.3),
            strategy=strategy,
            work=work,
            halt=halt,
            breakdown=chance.choice(BREAKDOWNS),
        )

    @property
    def is_disturbed(self):
        return bool(self.halt) or not DISTURBING.isdisjoint(self.faults)

    @property
    def traits(self):
        """What the tally counts, besides faults."""
        work = [name for name, has in vars(self.work).items() if has]
        return [self.strategy, *work, *["real processes"] * self.processes]


def _work(chance, strategy, faults):
    is_full, has_deadline = chance.random() < 0.4, strategy != "Evict" and chance.random() < 0.3
    is_expedited = strategy != "Evict" and not has_deadline and chance.random() < 0.3
    # A replica whose stand-in a fault has taken is rightly never moved.
    can_move = strategy != "WhenIdle" and not is_full and DISTURBING.isdisjoint(faults - {"pause-policy"})
    return Work(
        is_full=is_full,
        stops_slowly=(strategy == "Evict" or has_deadline) and chance.random() < 0.4,
        has_deadline=has_deadline,
        is_expedited=is_expedited,
        has_restartable_jobs=chance.random() < 0.4,
        has_multi_node_job=chance.random() < 0.3,
        has_last_try=chance.random() < 0.3,
        has_cpu_job=chance.random() < 0.3,
        has_replicas=can_move and chance.random() < 0.7,
    )


def _halt(chance):
    if chance.random() >= 0.35:
        return None
    events = [name for name, share in CHANCES_IN_A_HALT.items() if chance.random() < share]
    chance.shuffle(events)
    return Halt(is_repaired=chance.random() < 0.3, self_heals=chance.random() < 0.7, events=tuple(events))


def _policy(chance, strategy, work):
    optional = {
        "canary": {"soak": "1s"},
        "topology": [{"key": ZONE, "maxUnavailable": 1}],
        "verify": {"template": {"spec": {"containers": [{"name": "smoke", "image": "smoke"}]}}},
    }
    return {
        **({} if strategy == "Auto" else {"strategy": strategy}),
        **({"deadline": "8s"} if work.has_deadline else {}),
        "drain": {"notice": "5s", **({"timeout": f"{DRAIN_SECONDS}s"} if work.stops_slowly else {})},
        "maxUnavailable": chance.choice([1, 2, 2, "50%", 3]),
        "reboot": chance.choice(["Auto", "Always", "Never"]),
        **{field: value for field, value in optional.items() if chance.random() < 0.2},
    }
