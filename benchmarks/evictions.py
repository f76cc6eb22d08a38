"""Work lost to a driver rollout on a busy fleet: gpuguard's order beside the vendor's, at the same budget.

Both run in virtual time on the tests' in-memory fleet. No job ends by itself and none checkpoints.
"""

import random
import statistics

from basics import objects
from tests.support.model import GPUS, Job, Model

NODES, BUSY, BUDGET, SEEDS = 200, 0.7, 10, 5


def busy_fleet(seed):
    """Half of the busy nodes run jobs of 2 to 8 nodes. The others run one job, or several small ones."""
    chance, model = random.Random(f"jobs {seed}"), Model(seed, build=300)
    hosts = [model.add_node(f"node-{index:03}") for index in range(NODES)]
    busy = chance.sample(hosts, int(NODES * BUSY))

    def start(ranks, gpus, on):
        model.add_job(Job(f"job-{len(model.jobs)}", ranks, gpus, model.now - chance.uniform(0, 48 * 3600)), on)

    while len(busy) > NODES * BUSY / 2:
        ranks = chance.choice([2, 4, 8])
        start(ranks, GPUS, [busy.pop() for _ in range(ranks)])
    for host in busy:
        gpus = chance.choice([2, 4, GPUS])
        for _ in range(GPUS // gpus):
            start(1, gpus, [host])
    model.change_driver("595")
    return model


def with_gpuguard(model):
    model.add_policy({"maxUnavailable": BUDGET, "drain": {"evictMultiNodeJobs": True}})
    phase = model.run()
    assert phase == "Complete", model.rollout.status.message


def with_vendor(model):
    """NVIDIA's upgrader takes nodes as it lists their driver pods, whose names are random."""
    model.build += 2 * model.step  # What stopping and starting the operands costs gpuguard.
    waiting, taken = model.random.sample(list(model.hosts.values()), NODES), []
    while waiting or taken:
        for host in [host for host in taken if objects.is_ready(model.driver_of(host) or {})]:
            model.patch(host, {"spec": {"unschedulable": None}})
            taken.remove(host)
        while waiting and len(taken) < BUDGET:
            taken.append(host := waiting.pop())
            model.patch(host, {"spec": {"unschedulable": True}})
            for pod in [name for name in host.pods if name.startswith("job-")]:
                model.evict(pod)
            model.remove(host, objects.name(model.driver_of(host)))
        model.tick()


def main():
    print(f"{NODES} nodes, {BUSY:.0%} busy, {BUDGET} at a time; mean of {SEEDS} fleets")
    print(f"{'order':10}{'pods evicted':>14}{'GPU-hours lost':>16}{'minutes':>9}")
    means = {}
    for name, roll in (("vendor", with_vendor), ("gpuguard", with_gpuguard)):
        results = []
        for seed in range(SEEDS):
            model = busy_fleet(seed)
            began, pods = model.now, sum(job.ranks for job in model.jobs.values())
            roll(model)
            results.append((model.evictions, model.gpu_seconds_lost / 3600, (model.now - began) / 60, pods))
        means[name] = evicted, lost, minutes, pods = [statistics.mean(column) for column in zip(*results, strict=True)]
        print(f"{name:10}{evicted:14.0f}{lost:16.0f}{minutes:9.0f}")
    print(
        f"evictions: {means['gpuguard'][0] / means['vendor'][0]:.2f} of the vendor's; the least possible is {pods:.0f}"
    )


if __name__ == "__main__":
    main()
