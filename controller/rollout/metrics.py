"""Rollout metrics. Only a node in flight has a series of its own."""

from collections.abc import Iterable

from prometheus_client import Counter, Gauge, Histogram

from policy.rollout.record import Rollout
from vendors import objects

MAX_LABEL_LENGTH = 200

EVICTIONS = Counter("gpuguard_evictions_total", "Pods evicted by rollouts.")
STAGE_SECONDS = Histogram(
    "gpuguard_stage_duration_seconds",
    "Time that nodes spent in each stage.",
    ["stage"],
    buckets=(1, 5, 15, 60, 180, 600, 1800, 7200, 86400),
)
PHASE = Gauge("gpuguard_rollout_phase", "1 for the phase of each unfinished rollout.", ["policy", "rollout", "phase"])
NODES = Gauge("gpuguard_rollout_nodes", "The nodes of each unfinished rollout.", ["policy", "rollout", "state"])
STALLED_SINCE = Gauge(
    "gpuguard_rollout_stalled_timestamp_seconds",
    "When a rollout became blocked or halted, and why.",
    ["policy", "rollout", "blocker"],
)
STAGE_SINCE = Gauge(
    "gpuguard_node_stage_timestamp_seconds",
    "When a node in flight entered its stage, and what it waits for.",
    ["rollout", "node", "stage", "blocker"],
)


def publish(active: Iterable[Rollout]) -> None:
    for gauge in (PHASE, NODES, STALLED_SINCE, STAGE_SINCE):
        gauge.clear()
    for rollout in active:
        status, identity = rollout.status, (rollout.spec.policy, rollout.name)
        PHASE.labels(*identity, status.phase).set(1)
        counts = {
            "updated": status.updated,
            "in_flight": len(status.in_flight) - status.failed,
            "failed": status.failed,
            "blocked": status.blocked_count,
            "pending": status.total - status.updated - len(status.in_flight) - status.blocked_count,
        }
        for state, count in counts.items():
            NODES.labels(*identity, state).set(count)
        for condition in status.conditions:
            if (condition.type, condition.status) == ("Stalled", "True"):
                since = objects.seconds(condition.last_transition_time) or 0
                STALLED_SINCE.labels(*identity, status.message[:MAX_LABEL_LENGTH]).set(since)
        for slot in status.in_flight:
            blocker = slot.message[:MAX_LABEL_LENGTH]
            STAGE_SINCE.labels(rollout.name, slot.node, slot.stage, blocker).set(objects.seconds(slot.since) or 0)
