"""Nodes, a queue and a scheduler that replay a trace in virtual time, and count what an upgrade costs."""

import heapq
import itertools
import math
from collections import defaultdict, deque
from dataclasses import dataclass, field

GPUS = 8
HOUR, DAY = 3600, 86400


@dataclass(eq=False)
class Node:
    name: str
    free: int = GPUS
    runs: list = field(default_factory=list)
    avoided: bool = False
    """Whether the scheduler prefers any other node."""


@dataclass(eq=False)
class Run:
    """One attempt at a job, which has the same number of GPUs on each of its nodes."""

    serial: int
    job: tuple
    started: float
    gpus: int
    nodes: list


@dataclass
class Bill:
    killed: int = 0
    lost: float = 0
    """GPU-hours, if no job checkpoints."""
    lost_since_checkpoint: float = 0
    """GPU-hours, if each does so every hour."""
    withheld: float = 0
    """GPU-hours for which GPUs were free on nodes that were closed to new work."""


class Cluster:
    def __init__(self, size, trace):
        self.nodes = [Node(f"node-{index:03}") for index in range(size)]
        self.now, self.bill = 0, Bill()
        self.closed = set()
        self.upgraded = {}  # When, by node.
        self.changed = set()  # The nodes on which a job began or ended, until an upgrader clears it.
        self._to_come, self._queues = deque(trace), defaultdict(deque)
        self._ends, self._serial = [], itertools.count()

    def run(self, until, upgrader=None):
        """Stops early once every node is upgraded. The scheduler always moves before the upgrader does."""
        while self.now < until and len(self.upgraded) < len(self.nodes):
            arrival = self._to_come[0].submitted if self._to_come else math.inf
            end = self._ends[0][0] if self._ends else math.inf
            self._advance(min(until, arrival, end, upgrader.wake_at if upgrader else math.inf))
            self._schedule()
            if upgrader:
                upgrader.act()
                self._schedule()

    def kill(self, run):
        """The job starts again from nothing, ahead of the others of its size."""
        ran = self.now - run.started
        self.bill.killed += 1
        self.bill.lost += run.job.gpus * ran / HOUR
        self.bill.lost_since_checkpoint += run.job.gpus * (ran % HOUR) / HOUR
        self._stop(run)
        self._queues[run.job.gpus].appendleft(run.job)

    def _advance(self, to):
        self.bill.withheld += sum(node.free for node in self.closed) * (to - self.now) / HOUR
        self.now = to
        while self._ends and self._ends[0][0] <= to:
            self._stop(heapq.heappop(self._ends)[-1])
        while self._to_come and self._to_come[0].submitted <= to:
            job = self._to_come.popleft()
            self._queues[job.gpus].append(job)

    def _schedule(self):
        """Larger jobs first, and smaller ones into whatever room is left. Each gets the fullest nodes that fit."""
        if not any(self._queues.values()):
            return
        with_room = [node for node in self.nodes if node.free and node not in self.closed]
        for size, queue in sorted(self._queues.items(), reverse=True):
            ranks = math.ceil(size / GPUS)
            gpus = math.ceil(size / ranks)
            while queue and len(fitting := [node for node in with_room if node.free >= gpus]) >= ranks:
                fitting.sort(key=lambda node: (node.avoided, node.free))
                self._start(Run(next(self._serial), queue.popleft(), self.now, gpus, fitting[:ranks]))

    def _start(self, run):
        heapq.heappush(self._ends, (self.now + run.job.duration, run.serial, run))
        self.changed.update(run.nodes)
        for node in run.nodes:
            node.free -= run.gpus
            node.runs.append(run)

    def _stop(self, run):
        self.changed.update(run.nodes)
        for node in run.nodes:
            node.free += run.gpus
            node.runs.remove(run)
        run.nodes = []
