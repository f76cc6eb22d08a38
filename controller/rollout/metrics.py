"""Rollout metrics. Only a node that is fenced or in flight has a series of its own."""

import collections
import time
from collections.abc import Callable

from prometheus_client import Counter, Gauge, Histogram

from gpuguard.api.record import Rollout, Slot, Stage
from gpuguard.basics import objects
from gpuguard.cluster.nodes import NodeView
from gpuguard.explain import drivers
from gpuguard.explain import status as status_report
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.lifecycle import phases
from gpuguard.rollout.scheduler import waiting, withheld
from gpuguard.rollout.state import journal

MAX_LABEL_LENGTH = 400  # Room for a blocker and the command that follows it.

EVICTIONS = Counter("gpuguard_rollout_evictions_total", "Pods evicted by rollouts.")
STAGE_SECONDS = Histogram(
    "gpuguard_node_stage_duration_seconds",
    "Time that nodes spent in each stage.",
    ["stage"],
    buckets=(1, 5, 15, 60, 180, 600, 1800, 7200, 86400),
)
PHASE = Gauge("gpuguard_rollout_phase", "1 for the phase of each unfinished rollout.", ["policy", "rollout", "phase"])
NODES = Gauge(
    "gpuguard_rollout_nodes",
    "The nodes of each unfinished rollout, by state: updated, in-flight, failed, blocked, ahead, fenced, "
    "waiting (for jobs, with no fence) or pending.",
    ["policy", "rollout", "state"],
)
STALLED_SINCE = Gauge(
    "gpuguard_rollout_stalled_timestamp_seconds",
    "When a rollout became blocked or halted, and why.",
    ["policy", "rollout", "blocker"],
)
STAGE_SINCE = Gauge(
    "gpuguard_node_stage_timestamp_seconds",
    "Since when a node has been fenced or in its stage. The time starts again when it stops waiting for jobs.",
    ["rollout", "node", "stage", "awaiting_jobs", "blocker"],
)
JOBS_KILLED = Gauge("gpuguard_rollout_killed_jobs", "GPU jobs that each rollout has evicted.", ["policy", "rollout"])
LOST = Gauge(
    "gpuguard_rollout_lost_gpu_seconds",
    "GPU-seconds that the jobs which each rollout evicted had already run.",
    ["policy", "rollout"],
)
WITHHELD = Gauge(
    "gpuguard_rollout_withheld_gpu_seconds",
    "GPU-seconds that went unused on each rollout's nodes while those were fenced or in flight.",
    ["policy", "rollout"],
)
VERSIONS = Gauge("gpuguard_driver_nodes", "GPU nodes, by the driver version that they run.", ["vendor", "version"])
DEADLINE_AT_RISK = Gauge(
    "gpuguard_rollout_deadline_at_risk",
    "1 for each unfinished rollout that is set to miss its deadline, or the time by which it was expedited.",
    ["policy", "rollout"],
)
ORPHANED = Gauge("gpuguard_orphaned_nodes", "Nodes that are marked as in flight, but belong to no rollout.")

for _stage in set(Stage) - {Stage.PREFLIGHT}:  # A rate misses what a series is born with.
    STAGE_SECONDS.labels(_stage)


def publish(fleet: Fleet, clock: Callable[[], float] = time.time) -> None:
    for gauge in (PHASE, NODES, STALLED_SINCE, STAGE_SINCE, JOBS_KILLED, LOST, WITHHELD, VERSIONS, DEADLINE_AT_RISK):
        gauge.clear()
    versions = collections.Counter(each for node in fleet.nodes for each in node.derived(_versions))
    for labels, count in versions.items():
        VERSIONS.labels(*labels).set(count)
    ORPHANED.set(sum(node.in_flight and node.name not in fleet.slots for node in fleet.nodes))
    for rollout in fleet.rollouts:
        _publish_cost(rollout, clock)
    for rollout in (*fleet.active, *(each for each in fleet.toolkit_rollouts if each.is_active)):
        fenced = withheld.fenced(fleet, rollout)
        status, identity = rollout.status, (rollout.spec.policy, rollout.name)
        PHASE.labels(*identity, status.phase).set(1)
        counts = {
            "updated": status.updated,
            "in-flight": len(status.in_flight) - status.failed,
            "failed": status.failed,
            "blocked": status.blocked_count,
            "ahead": status.ahead,
            "fenced": len(fenced),
            "waiting": max(status.waiting - len(fenced), 0),
        }
        counts["pending"] = max(status.total - sum(counts.values()), 0)
        for state, count in counts.items():
            NODES.labels(*identity, state).set(count)
        for condition in status.conditions:
            if (condition.type, condition.status) == (phases.DEADLINE_AT_RISK, "True"):
                DEADLINE_AT_RISK.labels(*identity).set(1)
            if (condition.type, condition.status) == ("Stalled", "True"):
                since = objects.seconds(condition.last_transition_time) or 0
                STALLED_SINCE.labels(*identity, status.message[:MAX_LABEL_LENGTH]).set(since)
        for slot in status.in_flight if rollout.spec.type != "Toolkit" else ():  # Those nodes are in service.
            _publish_node(fleet, rollout, slot, clock())
        for node in fenced:
            _publish_fence(fleet, rollout, node, clock())


def _versions(node: NodeView) -> list[tuple[str, str]]:
    return [(each.vendor, each.version or "unknown") for each in drivers.on(node)]


def _publish_cost(rollout: Rollout, clock: Callable[[], float]) -> None:
    """From the record, so that a restart loses nothing. GPUs go on being withheld between passes."""
    status, identity = rollout.status, (rollout.spec.policy, rollout.name)
    JOBS_KILLED.labels(*identity).set(status.evicted.jobs)
    LOST.labels(*identity).set(status.evicted.gpu_seconds)
    WITHHELD.labels(*identity).set_function(lambda: status.withheld.reading(clock()))


def _publish_fence(fleet: Fleet, rollout: Rollout, node: NodeView, now: float) -> None:
    awaited = fleet.drain_of(rollout, node).awaited(now)
    blocker = waiting.why(node, awaited)[:MAX_LABEL_LENGTH] if awaited else ""
    STAGE_SINCE.labels(rollout.name, node.name, status_report.FENCED, "true", blocker).set(node.fenced_since or now)


def _publish_node(fleet: Fleet, rollout: Rollout, slot: Slot, now: float) -> None:
    """A pod may take hours to save its state. That is not being stuck."""
    since, awaiting, node = objects.seconds(slot.since) or 0, False, fleet.snapshot.node(slot.node)
    found = journal.peek(node) if node else None
    if slot.stage == Stage.VERIFY and found:
        awaiting = found.verified  # It waits for its domain, where the node that is stuck has an alert of its own.
    if slot.stage == Stage.EVICT and node and found:
        since = found.evicting_since or since
        leaving = fleet.drain_of(rollout, node).leaving
        awaiting = bool(leaving) and all(now < pod.stop_by for pod in leaving)
    blocker = slot.message[:MAX_LABEL_LENGTH]
    STAGE_SINCE.labels(rollout.name, slot.node, slot.stage, str(awaiting).lower(), blocker).set(since)
