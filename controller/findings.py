"""Publishes the findings as a metric, and hands each policy's problems to the pass that writes its conditions."""

import collections
import time

from prometheus_client import Gauge

from gpuguard.cluster.snapshot import POLICY, Changes
from gpuguard.controller.cluster.context import Context
from gpuguard.explain import findings, policy_status
from gpuguard.explain.findings.base import Inspection, Kind
from gpuguard.rollout.fleet import Fleet

LOOK_SECONDS = 5
REST_FACTOR = 50  # A look covers every node, so on a large fleet this keeps it to 2% of a core.

FINDINGS = Gauge(
    "gpuguard_findings",
    "What `gpuguard doctor` finds in the fleet, by kind. A finding counts once for each node that it is about.",
    ["finding", "level"],
)


class Findings:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._next_look = 0.0
        self._seen: set[Kind] | None = None

    async def reconcile(self, changes: Changes) -> float:
        if time.monotonic() >= self._next_look:
            began, used = time.monotonic(), time.thread_time()
            self._next_look = began + LOOK_SECONDS  # Also if the look fails.
            self.look()
            self._next_look = max(self._next_look, began + REST_FACTOR * (time.thread_time() - used))
        return max(self._next_look - time.monotonic(), 0)

    def look(self) -> None:
        """A finding counts once it has been seen twice running: the controller mends many within a second."""
        snapshot, fleet = self._context.snapshot, Fleet(self._context.snapshot)
        is_uncalled = snapshot.missed_probes > 1  # At an install the controller is often up before the webhook.
        webhook_trouble = "the API server does not call gpuguard's webhook" if is_uncalled else None
        inspection = Inspection(fleet, self._context.clock(), webhook_trouble=webhook_trouble)
        found = findings.merged(findings.gather(inspection))
        seen_before, self._seen = self._seen, {each.kind for each in found}
        if seen_before is None:
            return
        lasting = [each for each in found if each.kind in seen_before]

        counts: collections.Counter[tuple[str, str]] = collections.Counter()
        for each in lasting:
            counts[each.kind.name, each.kind.level] += len(each.nodes) or 1
        FINDINGS.clear()
        for labels, count in counts.items():
            FINDINGS.labels(*labels).set(count)

        before, snapshot.problems = snapshot.problems, policy_status.problems(fleet, lasting)
        if snapshot.problems != before:
            self._context.cluster.announce(Changes({POLICY}))
