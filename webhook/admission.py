"""A review in, an answer out: gathers what the decisions in `policy` need, and reports what they decided."""

import time
from collections.abc import Callable

from prometheus_client import Counter

from gpuguard.admission import deletion, holds, mutation, uncordons, writers
from gpuguard.admission.rules import catalogue, dry_run, engine
from gpuguard.admission.rules.verdicts import Verdict
from gpuguard.api import names
from gpuguard.api.settings import Settings
from gpuguard.basics import objects
from gpuguard.basics.objects import Obj
from gpuguard.cluster import cordons, kueue, operands, patches, templates
from gpuguard.history import decisions
from gpuguard.webhook import workloads
from gpuguard.webhook.pins import Pins
from gpuguard.webhook.reports import Report, Reporter
from gpuguard.webhook.reviews import Answer, Review
from gpuguard.webhook.state import State

KINDS = frozenset(
    {"ControllerRevision", "DaemonSet", "GPURollout", "Node", "Pod", kueue.KIND}
    | {kind.kind for kind in catalogue.KINDS}
)

VIOLATIONS = Counter("gpuguard_admission_violations_total", "Rule violations in writes.", ["rule", "action"])
RESTARTS_AVOIDED = Counter(
    "gpuguard_admission_restarts_avoided_total",
    "Pods spared a restart for a cosmetic change (bookkeeping), and nodes whose labels were held (label-hold).",
    ["cause"],
)
# Named now, so that they start at zero: a rate misses what a series is born with.
_SPARED_PODS, _SPARED_NODES = (RESTARTS_AVOIDED.labels(cause) for cause in ("bookkeeping", "label-hold"))


class UnknownShape(Exception):
    pass


class Admission:
    """Without a `state` it serves standalone, judging each review by itself."""

    def __init__(
        self,
        settings: Settings,
        namespace: str,
        reporter: Reporter,
        state: State | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._settings = settings
        self._namespace = namespace
        self._reporter = reporter
        self._state = state
        self._clock = clock
        self._pins = Pins(settings, reporter, state) if state and settings.pin.enabled else None

    async def mutate(self, review: Review) -> Answer:
        if _is_checked(review) and review.operation != "DELETE":
            if review.kind == "DaemonSet":
                return await self._mutate_daemon_set(review)
            if review.kind == "GPURollout":
                signed = decisions.signed(review.new, review.old, review.username, self._clock())
                return Answer(patch=patches.between(review.new, signed))
            if review.kind == "Node" and review.old:
                withheld = self._pins and self._pins.node(review)
                return withheld or self._guard_cordon(review) or self._hold_labels(review)
            if review.kind == "Pod" and review.operation == "CREATE" and self._pins:
                return await self._pins.pod(review)
        return Answer()

    async def validate(self, review: Review) -> Answer:
        if review.dry_run and dry_run.is_probe(review.new):
            return Answer(denial=dry_run.ANSWER)
        if review.kind == kueue.KIND:
            return await self._state.doors.judge(review.new) if self._state and self._settings.enforcing else Answer()
        if not _is_checked(review):
            return Answer()
        if review.operation == "DELETE":
            return await self._guard_deletion(review)
        if self._state:
            return self._follow(review, await workloads.judge_write(review, self._settings, self._state))
        return self._follow(review, engine.judge(review.new, review.old or None, self._settings))

    async def _mutate_daemon_set(self, review: Review) -> Answer:
        new, old, settings = review.new, review.old or None, self._settings
        if not isinstance(objects.dig(new, "spec", "template", "spec"), dict):
            raise UnknownShape("it has no pod template")
        operand = operands.identify(new, settings)
        if not operand or (self._state and not await self._state.trusted.covers(new)):
            return Answer()
        earlier = await self._earlier_template(new, old) if old else None
        by_operator = writers.is_operator(review.username, new, settings, self._namespace)
        is_ours = writers.is_gpuguard(review.username, settings, self._namespace)
        result = mutation.mutate(
            new, old, operand, settings, earlier=earlier, by_operator=by_operator, by_gpuguard=is_ours
        )
        if result.news:
            note = f"{'; '.join(result.news)}. See: gpuguard why {objects.name(new)}"
            if self._reporter.mutation(review, "Mutated", note, enforcing=settings.enforcing):
                _SPARED_PODS.inc(result.spared_pods)
        mutated = await self._pins.with_history(result.daemon_set, old) if self._pins and old else result.daemon_set
        return Answer(patch=patches.between(new, mutated) if settings.enforcing else ())

    async def _earlier_template(self, new: Obj, old: Obj) -> Obj | None:
        if self._state and (alike := self._state.revisions_like(new["spec"]["template"], old)):
            targets = mutation.rollback_targets(new, old, alike, self._settings)
            if targets and (revision := await self._state.first_running(targets)):
                return templates.of_revision(revision)
        return None

    def _guard_cordon(self, review: Review) -> Answer | None:
        node = uncordons.admitted(review.new, review.old, review.username, self._settings)
        if node is review.new:
            return None
        if cordons.is_cordoned(node) != cordons.is_cordoned(review.new):
            note = (
                "kept the driver manager from lifting a cordon that is not its own. "
                f"See: gpuguard why {objects.name(node)}"
            )
            self._reporter.mutation(review, "CordonKept", note, enforcing=self._settings.enforcing)
        return Answer(patch=patches.between(review.new, node)) if self._settings.enforcing else None

    def _hold_labels(self, review: Review) -> Answer:
        known = self._state.resources().get("DaemonSet") if self._state else None
        guarded = None if known is None else [each for each in known.values() if not operands.is_ignored(each)]
        node, kept = holds.hold(review.new, review.old, guarded, self._clock())
        if not kept or not self._settings.label_hold.enabled:
            return Answer()
        remedy = f"kubectl annotate node {objects.name(node)} {names.IGNORE}=true"
        note = (
            f"held the labels {holds.listed(kept)}, whose loss would stop the node's GPU operands. "
            f"Unless Node Feature Discovery asserts them again, they go after {self._settings.label_hold.grace}, "
            f"once no GPU workload runs here. To remove them sooner, first run: {remedy}"
        )
        if self._reporter.mutation(review, "LabelsHeld", note, enforcing=self._settings.enforcing):
            _SPARED_NODES.inc()
        if not self._settings.enforcing:
            return Answer()
        warning = f"gpuguard holds this node's GPU labels for now. To remove them at once, first run: {remedy}"
        return Answer(patch=patches.between(review.new, node), warnings=[warning])

    async def _guard_deletion(self, review: Review) -> Answer:
        if self._state and catalogue.kind_of(review.old) in catalogue.DRIVER_OWNER_DELETED.kinds:
            return self._follow(review, await workloads.judge_owner_deletion(review, self._settings, self._state))
        if review.kind == "ControllerRevision":
            return self._guard_revision(review)
        daemon_set, settings = review.old, self._settings
        if review.kind != "DaemonSet" or not self._state or not self._state.trusted.has(daemon_set):
            return Answer()
        if writers.is_gpuguard(review.username, settings, self._namespace):
            return Answer()
        if not writers.is_operator(review.username, daemon_set, settings, self._namespace):
            return self._follow(review, await workloads.judge_daemon_set_deletion(review, settings, self._state))
        if violation := deletion.violation(daemon_set, self._state.resources(), settings):
            return self._follow(review, engine.decide(catalogue.NEEDED_DRIVER_DELETED, violation, daemon_set, settings))
        return Answer()

    def _guard_revision(self, review: Review) -> Answer:
        revision, settings = review.old, self._settings
        if not self._state or not settings.pin.enabled or writers.is_garbage_collection(review.username):
            return Answer()
        owner, cluster = objects.controller(revision) or {}, self._state.resources()
        daemon_set = cluster.get("DaemonSet", {}).get(f"{objects.namespace(revision)}/{owner.get('name')}")
        if not daemon_set or objects.uid(daemon_set) != owner.get("uid") or objects.is_deleting(daemon_set):
            return Answer()
        newest = self._state.revisions_like(daemon_set["spec"]["template"], daemon_set)
        if violation := deletion.revision_violation(revision, daemon_set, newest, cluster):
            return self._follow(review, engine.decide(catalogue.PINNED_REVISION_DELETED, violation, revision, settings))
        return Answer()

    def _follow(self, review: Review, verdict: Verdict) -> Answer:
        # The audit reports the rest.
        introduced = [finding for finding in verdict.findings if finding.excuse != "existing"]
        if not review.dry_run:
            for finding in introduced:
                VIOLATIONS.labels(finding.rule, finding.action).inc()
        reports = [Report("PolicyViolation", finding.message, warning=True) for finding in introduced]
        self._reporter.report(review, reports, denied=not verdict.allowed)
        return Answer(denial=verdict.denial, warnings=verdict.warnings)


def _is_checked(review: Review) -> bool:
    """Whether this is a write to an object itself. Raises if the review lacks what its operation needs."""
    if review.subresource:
        return False
    if review.kind not in KINDS:
        raise UnknownShape("its kind is not one that gpuguard knows")
    needed = {"CREATE": [review.new], "UPDATE": [review.new, review.old], "DELETE": [review.old]}.get(review.operation)
    if not needed or not all(isinstance(obj.get("metadata"), dict) for obj in needed):
        raise UnknownShape("the review lacks its operation or its object")
    return True
