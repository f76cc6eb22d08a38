"""When each alert fires. A real Prometheus evaluates the chart's expressions over hours of written history."""

import asyncio
import contextlib
import re
from pathlib import Path

import pytest

from gpuguard.api import durations
from gpuguard.sandbox.processes import Workspace
from scripts.generate import metrics
from tests.support import chart
from tests.support.prometheus import Prometheus, labels_of

START, END = 1_800_000_000, 480  # In seconds, and in minutes after that.
DAY = 1440


def during(value, first=0, last=END):
    """Samples by minute."""
    return {minute: value(minute) if callable(value) else value for minute in range(first, last + 1)}


def flag(first, last):
    return during(0) | during(1, first, last)


def counting(first=0, last=END):
    return during(lambda minute: max(min(minute, last) - first, 0))


def at(minute):
    return START + minute * 60


def phase(name, pod="a"):
    return f'gpuguard_rollout_phase{{pod="{pod}",policy="default",rollout="default-1",phase="{name}"}}'


def stalled(blocker="a budget", pod="a"):
    labels = f'pod="{pod}",policy="default",rollout="default-1",blocker="{blocker}"'
    return f"gpuguard_rollout_stalled_timestamp_seconds{{{labels}}}"


def stage(name, blocker="a pod", jobs="false", pod="a"):
    labels = f'pod="{pod}",rollout="default-1",node="gpu-1",stage="{name}",awaiting_jobs="{jobs}",blocker="{blocker}"'
    return f"gpuguard_node_stage_timestamp_seconds{{{labels}}}"


def restarts(cause):
    return f'gpuguard_driver_restarts_total{{vendor="nvidia",cause="{cause}"}}'


def violation(action):
    labels = f'rule="r",action="{action}",kind="ClusterPolicy",object_name="cluster-policy"'
    return f"gpuguard_audit_violations{{{labels}}}"


UP_A, UP_B = (f'up{{job="gpuguard-webhook",pod="{pod}"}}' for pod in "ab")
LEADER_A, LEADER_B = (f'gpuguard_leader{{pod="{pod}"}}' for pod in "ab")
REACHABLE = 'gpuguard_webhook_reachable{pod="a"}'
EXPIRY = 'gpuguard_certificate_expiry_timestamp_seconds{pod="a",certificate="serving"}'
PASSES = 'gpuguard_reconciles_total{pod="a",reconciler="Rollouts",outcome="ok"}'
UNCHECKED = 'gpuguard_admission_reviews_total{route="validate",kind="DeviceConfig",outcome="unchecked"}'
BUGS = 'gpuguard_internal_errors_total{pod="a"}'
GAUGES = ("refresh_stopped", "flapping_objects", "pending_nodes", "orphaned_nodes", "stalled_handovers")

# Two replicas of each server. Controller `a` leads, and is idle.
HEALTHY = {
    UP_A: during(1),
    UP_B: during(1),
    LEADER_A: during(1),
    LEADER_B: during(0),
    REACHABLE: during(1),
    EXPIRY: during(at(31 * DAY)),
    PASSES: during(lambda minute: minute // 5),
    **{f'gpuguard_{gauge}{{pod="{pod}"}}': during(0) for gauge in GAUGES for pod in "ab"},
}

# What differs from HEALTHY, and the first and last minute of the one time that an alert fires.
CASES = {
    "healthy": ({}, {}),
    "firewall": ({REACHABLE: during(1) | during(0, 60, 119)}, {"WebhookUnreachable": (67, 119)}),
    "webhook restarts": ({REACHABLE: during(1) | during(0, 60, 62), UP_A: flag(0, 59), UP_B: flag(63, END)}, {}),
    "webhook down is told once": (
        {REACHABLE: flag(0, 59), UP_A: flag(0, 59), UP_B: flag(0, 59)},
        {"WebhookUnreachable": (67, END)},
    ),
    "webhook down without a probe": ({REACHABLE: {}, UP_A: during(1, 0, 59), UP_B: {}}, {"WebhookDown": (70, END)}),
    "one unchecked write": ({UNCHECKED: counting(60, 61)}, {}),
    "unchecked writes": ({UNCHECKED: counting(60, 120)}, {"WritesUnchecked": (76, 129)}),
    "one internal error": ({BUGS: counting(60, 61)}, {}),
    "internal errors": ({BUGS: counting(60, 120)}, {"InternalErrors": (76, 129)}),
    "certificate renewed late": (
        {EXPIRY: during(at(14 * DAY + 59)) | during(at(90 * DAY), 120)},
        {"CertificateExpiring": (75, 119)},
    ),
    "just installed": (
        {series: {m: v for m, v in samples.items() if m > 2} for series, samples in HEALTHY.items()},
        {},
    ),
    "failover": ({LEADER_A: during(1, 0, 59), LEADER_B: flag(62, END)}, {}),
    "both stand by": ({LEADER_A: flag(0, 59)}, {"NoLeader": (75, END)}),
    "no controller": ({LEADER_A: during(1, 0, 59), LEADER_B: {}}, {"NoLeader": (75, END)}),
    "crash loop": ({LEADER_A: during(1, 0, 59) | dict.fromkeys(range(66, END, 6), 1)}, {"NoLeader": (75, END)}),
    "passes stop": ({PASSES: counting(0, 60)}, {"ControllerStalled": (80, END)}),
    "no pass ever succeeds": (
        {PASSES: {}, PASSES.replace("ok", "retry"): counting()},
        {"ControllerStalled": (10, END)},
    ),
    "halted, through a failover, is told once": (
        {
            phase("Halted"): during(1, 60, 99),
            phase("Halted", "b"): during(1, 101, 400),
            stalled(): during(at(60), 60, 400),
            stage("Failed"): during(at(60), 60, 400),
        },
        {"RolloutHalted": (65, 402)},
    ),
    "halted and undone at once": ({phase("Halted"): during(1, 60, 60)}, {}),
    "blocked for an hour": ({phase("Blocked"): during(1, 60, 120), stalled(): during(at(60), 60, 120)}, {}),
    "blocked for long, in changing words": (
        {
            phase("Blocked"): during(1, 60, 400),
            stalled(): during(at(60), 60, 349),
            stalled("another", "b"): during(at(60), 351, 400),
        },
        {"RolloutBlocked": (306, 402)},
    ),
    "paused or waiting": ({phase(name): during(1) for name in ("Paused", "Waiting")}, {}),
    "approved within hours": ({phase("AwaitingApproval"): during(1, 60, 200)}, {}),
    "unapproved": ({phase("AwaitingApproval"): during(1, 60, 400)}, {"AwaitingApproval": (300, 402)}),
    "deadline at risk": (
        {'gpuguard_rollout_deadline_at_risk{pod="a",policy="default",rollout="default-1"}': during(1, 60, 400)},
        {"DeadlineAtRisk": (75, 402)},
    ),
    "gate closed": ({'gpuguard_gate_checks_total{outcome="closed"}': counting()}, {}),
    "gate's Prometheus restarts": ({'gpuguard_gate_checks_total{outcome="failed"}': counting(60, 70)}, {}),
    "gate broken": ({'gpuguard_gate_checks_total{outcome="failed"}': counting(60, 120)}, {"GateFailing": (91, 129)}),
    "slow node": ({stage("Reboot"): during(at(0), 0, 45), stage("Load"): during(at(45), 46, 90)}, {}),
    "stuck node, through a failover": (
        {stage("Load"): during(at(10), 10, 99), stage("Load", "another", pod="b"): during(at(10), 101, 150)},
        {"NodeStuck": (76, 152)},
    ),
    "failed node in a rollout that goes on": (
        {phase("Progressing"): during(1), stage("Failed"): during(at(10), 10)},
        {"NodeStuck": (76, END)},
    ),
    "node awaits jobs for a day, then evicts": (
        {stage("Evict", jobs="true"): during(at(-DAY), 0, 299), stage("Evict"): during(at(300), 300, 309)},
        {},
    ),
    "node awaits jobs for days": ({stage("Evict", jobs="true"): during(at(59 - 3 * DAY))}, {"NodeWaiting": (65, END)}),
    "a problem that lasts": (
        {'gpuguard_findings{pod="a",finding="NoWorkingGPU",level="problem"}': flag(60, 200)},
        {"ProblemFound": (90, 202)},
    ),
    "advice, and a problem that has its own alert": (
        {
            'gpuguard_findings{pod="a",finding="NoPolicy",level="advice"}': flag(60, 200),
            'gpuguard_findings{pod="a",finding="RolloutStalled",level="problem"}': flag(60, 200),
        },
        {},
    ),
    "orphan": ({'gpuguard_orphaned_nodes{pod="a"}': flag(60, 200)}, {"NodesOrphaned": (120, 202)}),
    "refresh stopped": ({'gpuguard_refresh_stopped{pod="a"}': flag(60, 120)}, {"RefreshStopped": (75, 122)}),
    "flapping": ({'gpuguard_flapping_objects{pod="a"}': flag(60, 120)}, {"Flapping": (90, 122)}),
    "operator stuck": ({'gpuguard_stalled_handovers{pod="a"}': flag(60, 120)}, {"HandoverStalled": (75, 122)}),
    "change pending": ({'gpuguard_pending_nodes{pod="a"}': flag(60, END)}, {"ChangePending": (420, END)}),
    "passing trouble": ({f'gpuguard_{gauge}{{pod="a"}}': flag(60, 70) for gauge in GAUGES}, {}),
    "rollouts restart drivers": ({restarts("change"): counting(), restarts("reboot"): counting()}, {}),
    "two drivers deleted": ({restarts("pod-deleted"): counting(60, 62)}, {}),
    "labels lost": ({restarts("label-lost"): counting(60, 70)}, {"DriversRestarting": (64, 97)}),
    "lesser violations": ({violation(action): during(1) for action in ("warn", "audit", "accepted")}, {}),
    "standing denial": ({violation("deny"): during(1, 60, 200)}, {"UnsafeConfiguration": (120, 202)}),
}


@pytest.fixture(scope="module")
def rules():
    return chart.rules(chart.render())


@pytest.fixture(scope="module")
def history(rules):
    """Each case is written to a namespace of its own."""
    with contextlib.closing(Workspace()) as workspace, contextlib.closing(Prometheus(workspace)) as prometheus:
        prometheus.spawn()
        asyncio.run(prometheus.ready())
        yield prometheus


def scraped(samples):
    ends = {minute + 1: None for minute in samples if minute + 1 not in samples}
    return [(at(minute), value) for minute, value in sorted((samples | ends).items())]


def firings(prometheus, rule, namespace):
    """An alert fires from `for` after its expression first returns a series until that series is gone."""
    expression = rule["expr"].replace('namespace="gpuguard"', f'namespace="{namespace}"')
    pending = durations.seconds(rule["for"]) // 60
    for series in prometheus.get("query_range", query=expression, start=START, end=at(END), step=60)["result"]:
        assert set(re.findall(r"\$labels\.(\w+)", str(rule["annotations"]))) <= series["metric"].keys()
        minutes = {(seconds - START) // 60 for seconds, _ in series["values"]}
        firsts, lasts = (sorted(minute for minute in minutes if minute + step not in minutes) for step in (-1, 1))
        yield from (
            (first + pending, last) for first, last in zip(firsts, lasts, strict=True) if first + pending <= last
        )


@pytest.mark.parametrize("case", CASES)
def test_alerts_fire_once_and_only_when_they_should(history, rules, case):
    changes, expected = CASES[case]
    series = {name: samples for name, samples in (HEALTHY | changes).items() if samples}
    history.write({name.replace("{", f'{{namespace="{case}",'): scraped(samples) for name, samples in series.items()})

    fired = {rule["alert"]: times for rule in rules if (times := list(firings(history, rule, case)))}

    assert fired == {f"Gpuguard{name}": [minutes] for name, minutes in expected.items()}


def test_the_cases_use_only_metrics_and_labels_that_the_code_declares():
    declared = {metric.name: set(metric.labels) for metric in metrics.declared("webhook", "certs", "controller")}
    for selector in {name for changes, _ in CASES.values() for name in changes} - {UP_A, UP_B}:
        labels = labels_of(selector)
        assert labels.keys() - {"__name__", "pod"} == declared[labels["__name__"]] - {"object_namespace"}, selector


def test_every_alert_has_a_case_and_a_runbook(rules):
    runbooks = (Path(__file__).parents[3] / "docs/runbooks.md").read_text()
    names = [rule["alert"] for rule in rules]
    assert set(names) == {f"Gpuguard{name}" for _, expected in CASES.values() for name in expected}
    assert names == re.findall(r"^## (\w+)$", runbooks, re.MULTILINE)
