"""Judges existing objects by the admission rules, which finds what is older than the webhook or slipped past it."""

import contextlib
import logging

from prometheus_client import Gauge

from gpuguard.admission.rules import catalogue, engine, reports
from gpuguard.admission.rules.verdicts import Verdict
from gpuguard.api import durations
from gpuguard.basics import objects
from gpuguard.basics.objects import Kind, Obj
from gpuguard.cluster.snapshot import Changes
from gpuguard.controller.cluster.context import Context
from gpuguard.kube import errors
from gpuguard.kube.client import Client

log = logging.getLogger(__name__)

REPORTS = Kind("wgpolicyk8s.io/v1alpha2", "PolicyReport", "policyreports", True)
CLUSTER_REPORTS = Kind("wgpolicyk8s.io/v1alpha2", "ClusterPolicyReport", "clusterpolicyreports", False)
OURS = f"{reports.MANAGED_BY}={reports.SOURCE}"

VIOLATIONS = Gauge(
    "gpuguard_audit_violations",
    "Rule violations that the scan found. The action is the rule's, or `accepted` for a risk that you have accepted.",
    ["rule", "action", "kind", "object_namespace", "object_name"],
)
OBJECTS = Gauge("gpuguard_audit_objects", "Objects that the scan checked against the rules.", ["kind"])

_KINDS = [kind.kind for kind in catalogue.KINDS]


class Audit:
    def __init__(self, context: Context) -> None:
        self._context = context
        # The audit denies nothing in either mode, so it reports each rule's action as configured.
        self._settings = context.settings.but(mode="enforce")
        self._reported: set[tuple[str, str]] = set()
        self._published: list[Obj] | None = None
        self._due = 0.0

    async def reconcile(self, changes: Changes) -> float | None:
        now = self._context.clock()
        # A node's change alone waits for the interval: judging costs a walk over every node.
        if now >= self._due or changes.everything or changes.kinds.intersection(_KINDS):
            cluster, outside = self._context.snapshot.resources, self._context.snapshot.outside
            everywhere = (obj for kind in _KINDS for obj in (cluster[kind] | outside[kind]).values())
            found = [obj for obj in everywhere if not objects.is_deleting(obj)]
            judged = []
            for obj in found:
                with self._context.cluster.faults.contained(obj):
                    judged.append((obj, engine.judge(obj, None, self._settings, cluster)))
            self._report(judged)
            _count(judged)
            wanted = [reports.policy_report(obj, verdict, self._settings) for obj, verdict in judged]
            if now >= self._due or wanted != self._published:
                self._published = None
                for resource in (REPORTS, CLUSTER_REPORTS):
                    await self._publish(resource, wanted)
                self._published, self._due = wanted, now + durations.seconds(self._settings.audit.interval)
        return self._due - now

    def _report(self, judged: list[tuple[Obj, Verdict]]) -> None:
        """One Event for a violation, however long it stays."""
        standing = set()
        for obj, verdict in judged:
            notes = [finding.message for finding in verdict.findings if finding.excuse != "accepted"]
            for note in (*notes, *verdict.notices):
                standing.add((objects.uid(obj), note))
                if (objects.uid(obj), note) not in self._reported:
                    self._context.events.emit(obj, "PolicyViolation", note, warning=True, action="Audit")
        self._reported = standing

    async def _publish(self, resource: Kind, everything: list[Obj]) -> None:
        wanted = [each for each in everything if bool(objects.namespace(each)) == resource.namespaced]
        try:
            await _replace_reports(self._context.client, resource, wanted)
        except errors.ApiError as error:
            if error.code >= 500 or isinstance(error, errors.Throttled):
                raise
            log.warning("cannot write %s, and will try again after audit.interval: %s", resource.plural, error)


async def remove_reports(client: Client) -> None:
    for resource in (REPORTS, CLUSTER_REPORTS):
        await _replace_reports(client, resource, [])


async def _replace_reports(client: Client, resource: Kind, wanted: list[Obj]) -> None:
    missing = {objects.key(each): each for each in wanted}
    with contextlib.suppress(errors.NotFound):  # The CRD is optional. Each interval looks for it again.
        for existing in await client.list(resource, labels=OURS):
            name, namespace = objects.name(existing), objects.namespace(existing)
            if not (report := missing.pop(objects.key(existing), None)):
                await client.delete(resource, name, namespace, uid=objects.uid(existing))
            elif not reports.is_current(existing, report):
                await client.patch(resource, name, report, namespace)
        for report in missing.values():
            await client.create(resource, report)


def _count(judged: list[tuple[Obj, Verdict]]) -> None:
    VIOLATIONS.clear()
    OBJECTS.clear()
    for obj, verdict in judged:
        OBJECTS.labels(obj["kind"]).inc()
        for finding in verdict.findings:
            action = "accepted" if finding.excuse == "accepted" else finding.action
            VIOLATIONS.labels(finding.rule, action, obj["kind"], objects.namespace(obj), objects.name(obj)).inc()
