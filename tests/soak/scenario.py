"""What a seed stands for: a fleet, a policy, and the faults that strike its rollouts."""

import random
from dataclasses import dataclass

from sandbox.sim import Times

ZONE = "topology.kubernetes.io/zone"
WRITES_PER_NODE = 10  # About how often a rollout patches each node.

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
}
# After these a node may rightly be drained twice, or go without its reboot.
DISTURBING = {
    "delete-node",
    "cordon-node",
    "power-off-node",
    "pause-policy",
    "change-target",
    "delete-driver-pod",
    "join-node",
}
# During these a new pod may get past the webhook, which fails open.
UNPINNING = {"restart-api-server", "restart-webhook", "rotate-certificate"}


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

    @classmethod
    def draw(cls, seed):
        chance = random.Random(seed)
        nvidia_nodes, amd_nodes, processes = chance.choice([2, 2, 3]), 2, chance.random() < 0.1
        writes = (nvidia_nodes + amd_nodes - 1) * WRITES_PER_NODE
        names = {name for name, share in CHANCES.items() if chance.random() < share}
        if processes:  # A process takes a minute to notice a stalled watch.
            names = (names | {"pause-leader"}) - {"stall-watches"}
        return cls(
            seed=seed,
            nvidia_nodes=nvidia_nodes,
            amd_nodes=amd_nodes,
            flavour=chance.choice(["cluster-policy", "cluster-policy", "nvidia-driver"]),
            amd_dra=chance.random() < 0.3,
            times=Times(
                **{stage: chance.choice([0, 0.1]) for stage in ("manager", "build", "stop", "shutdown", "boot")}
            ),
            policy=_policy(chance),
            faults={name: chance.randrange(writes) for name in sorted(names)},
            processes=processes,
            standby="pause-leader" in names or ("kill-leader" in names and chance.random() < 0.3),
            strategy=chance.choice(["Evict", "Evict", "WhenIdle"]),
        )

    @property
    def is_disturbed(self):
        return not DISTURBING.isdisjoint(self.faults)


def _policy(chance):
    optional = {
        "canary": {"soak": "1s"},
        "topology": [{"key": ZONE, "maxUnavailable": 1}],
        "verify": {"template": {"spec": {"containers": [{"name": "smoke", "image": "smoke"}]}}},
    }
    return {
        "maxUnavailable": chance.choice([1, 2, 2, "50%", 3]),
        "reboot": chance.choice(["Auto", "Always", "Never"]),
        **{field: value for field, value in optional.items() if chance.random() < 0.2},
    }
