"""Rollout metrics. Only a node in flight has a series of its own."""

from prometheus_client import Counter, Gauge, Histogram

from basics import objects
from policy.rollout import journal
from policy.rollout.fleet import Fleet
from policy.rollout.record import Rollout, Slot, Stage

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
    "The nodes of each unfinished rollout, by state: updated, in-flight, failed, blocked, ahead or pending.",
    ["policy", "rollout", "state"],
)
STALLED_SINCE = Gauge(
    "gpuguard_rollout_stalled_timestamp_seconds",
    "When a rollout became blocked or halted, and why.",
    ["policy", "rollout", "blocker"],
)
STAGE_SINCE = Gauge(
    "gpuguard_node_stage_timestamp_seconds",
    "When a node in flight entered its stage, or stopped awaiting jobs in it, and what it waits for.",
    ["rollout", "node", "stage", "awaiting_jobs", "blocker"],
)
ORPHANED = Gauge("gpuguard_orphaned_nodes", "Nodes that are marked as in flight, but belong to no rollout.")

for _stage in set(Stage) - {Stage.PREFLIGHT}:  # A rate misses what a series is born with.
    STAGE_SECONDS.labels(_stage)


def publish(fleet: Fleet) -> None:
    for gauge in (PHASE, NODES, STALLED_SINCE, STAGE_SINCE):
        gauge.clear()
    ORPHANED.set(sum(node.in_flight and node.name not in fleet.slots for node in fleet.nodes))
    for rollout in fleet.active:
        status, identity = rollout.status, (rollout.spec.policy, rollout.name)
        PHASE.labels(*identity, status.phase).set(1)
        counts = {
            "updated": status.updated,
            "in-flight": len(status.in_flight) - status.failed,
            "failed": status.failed,
            "blocked": status.blocked_count,
            "ahead": status.ahead,
        }
        counts["pending"] = status.total - sum(counts.values())
        for state, count in counts.items():
            NODES.labels(*identity, state).set(count)
        for condition in status.conditions:
            if (condition.type, condition.status) == ("Stalled", "True"):
                since = objects.seconds(condition.last_transition_time) or 0
                STALLED_SINCE.labels(*identity, status.message[:MAX_LABEL_LENGTH]).set(since)
        for slot in status.in_flight:
            _publish_node(fleet, rollout, slot)


def _publish_node(fleet: Fleet, rollout: Rollout, slot: Slot) -> None:
    """A node may await jobs for days. That is not being stuck, and does not count against the evictions after it."""
    since, awaiting, node = objects.seconds(slot.since) or 0, False, fleet.snapshot.node(slot.node)
    found = journal.peek(node) if node else None
    if slot.stage == Stage.VERIFY and found:
        awaiting = found.verified  # It waits for its domain, where the node that is stuck has an alert of its own.
    if slot.stage == Stage.EVICT and node and found:
        since = found.evicting_since or since
        awaiting = found.evicting_since is None and bool(fleet.drain_of(rollout, node).awaited)
    blocker = slot.message[:MAX_LABEL_LENGTH]
    STAGE_SINCE.labels(rollout.name, slot.node, slot.stage, str(awaiting).lower(), blocker).set(since)
