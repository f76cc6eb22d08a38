"""Replays a trace under each way to upgrade, and holds gpuguard to its targets."""

import argparse
import csv
import functools
import math
import statistics
from dataclasses import astuple
from pathlib import Path
from typing import NamedTuple

from benchmarks.lost_work import peers, traces
from benchmarks.lost_work.cluster import DAY, Cluster
from benchmarks.lost_work.planner import Gpuguard

FLEETS = {"roomy": 100, "full": 72}
START_DAYS, FOLLOWED_DAYS, DEADLINE_DAYS = [25, 40, 55, 70], 28, 7
DEADLINE_TARGETS = {"roomy": 0.55, "full": 0.7}
WAYS = {
    "vendor, evict": peers.VendorEvicts,
    "vendor, wait": peers.VendorWaits,
    "cordon all": peers.CordonAll,
    "WhenIdle": functools.partial(Gpuguard, strategy="WhenIdle"),
    "with deadline": functools.partial(Gpuguard, strategy="WhenIdle", deadline=f"{DEADLINE_DAYS}d"),
}
HEADINGS = ("killed", "lost", "lost, hourly", "withheld", "50% done", "90% done", "all done", "nodes left")


class Outcome(NamedTuple):
    """A `Bill`, and the days until so many nodes were done. One that never was counts as done on the last day."""

    killed: float
    lost: float
    lost_since_checkpoint: float
    withheld: float
    half: float
    most: float
    whole: float
    nodes_left: float

    @property
    def cost(self):
        return self.lost + self.withheld


def roll(size, trace, start_day, way):
    cluster = Cluster(size, trace)
    cluster.run(start_day * DAY)
    cluster.run((start_day + FOLLOWED_DAYS) * DAY, way(cluster))
    left = size - len(cluster.upgraded)
    days = sorted(at / DAY - start_day for at in cluster.upgraded.values()) + [FOLLOWED_DAYS] * left
    return Outcome(*astuple(cluster.bill), *(days[math.ceil(size * share) - 1] for share in (0.5, 0.9, 1)), left)


def mean(outcomes):
    return Outcome(*map(statistics.fmean, zip(*outcomes, strict=True)))


def targets(fleet, outcomes):
    """Each as what is measured, its figure, and the most that it may be."""
    evict, wait, _, idle, deadline = map(mean, outcomes.values())
    yield "jobs killed with no deadline", idle.killed, 0
    yield "lost and withheld, to the wait mode's", idle.cost / wait.cost, 0.05
    yield "time to 50%, to the wait mode's", idle.half / wait.half, 0.7
    yield "time to 90%, to the wait mode's", idle.most / wait.most, 1
    yield "lost and withheld with a deadline, to the evict mode's", deadline.cost / evict.cost, DEADLINE_TARGETS[fleet]
    # Nothing is evicted before the deadline, so the nodes that are left then still need their visits.
    overrun = (max(each.whole for each in outcomes["with deadline"]) - DEADLINE_DAYS) * 24
    yield "hours from the deadline to the last node, to the evict mode's whole time", overrun / (evict.whole * 24), 1


def report(fleet, trace, start_days):
    print(f"\n{f'{fleet}: {FLEETS[fleet]} nodes':16}" + "".join(f"{heading:>13}" for heading in HEADINGS))
    outcomes = {}
    for name, way in WAYS.items():
        outcomes[name] = [roll(FLEETS[fleet], trace, day, way) for day in start_days]
        print(f"{name:16}" + "".join(f"{figure:13,.1f}" for figure in mean(outcomes[name])), flush=True)
    for what, figure, most in targets(fleet, outcomes):
        print(f"{'met' if figure <= most else 'MISSED':7}{what}: {figure:.3f} (at most {most})")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.lost_work", description=__doc__)
    parser.add_argument("trace", nargs="?", type=Path, help=f"CSV of {','.join(traces.COLUMNS)}; made up by default")
    parser.add_argument("--fleets", nargs="+", choices=FLEETS, default=list(FLEETS))
    parser.add_argument("--start-days", nargs="+", type=int, default=START_DAYS, metavar="DAY")
    arguments = parser.parse_args()
    try:
        trace = traces.read(arguments.trace) if arguments.trace else traces.generated()
    except (OSError, ValueError, csv.Error) as error:
        parser.error(f"cannot read {arguments.trace}: {error}")
    print(f"{len(trace):,} jobs; GPU-hours and days; means of rollouts begun on days {arguments.start_days}")
    for fleet in arguments.fleets:
        report(fleet, trace, arguments.start_days)


if __name__ == "__main__":
    main()
