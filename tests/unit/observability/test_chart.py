import json
import re

import pytest

from scripts.generate import metrics
from tests.support import chart


def test_values_reach_the_monitoring_objects():
    objects = chart.render(
        {"mode": "audit", "webhook": {"failurePolicy": "Fail"}, "certManager": {"enabled": True}},
        release="ops",
        serviceMonitors={"labels": {"release": "stack"}, "verifyCertificate": True},
        alerts={
            "labels": {"release": "stack"},
            "alertLabels": {"team": "gpu"},
            "disabled": ["GpuguardFlapping"],
            "runbookUrl": "https://wiki.example/runbooks",
        },
        dashboard={"namespace": "grafana"},
    )
    rules = {rule["alert"]: rule for rule in chart.rules(objects)}
    assert not rules.keys() & {"GpuguardFlapping", "GpuguardRolloutBlocked"}
    assert "${" not in json.dumps(rules)
    unreachable = rules["GpuguardWebhookUnreachable"]
    assert unreachable["labels"] == {"severity": "critical", "namespace": "gpuguard", "team": "gpu"}
    assert unreachable["annotations"]["runbook_url"] == "https://wiki.example/runbooks#gpuguardwebhookunreachable"
    assert "failing closed" in unreachable["annotations"]["description"]

    _, monitor = objects["ServiceMonitor"]
    assert f'job="{chart.service_of(monitor, objects)["metadata"]["name"]}"' in rules["GpuguardWebhookDown"]["expr"]
    tls = monitor["spec"]["endpoints"][0]["tlsConfig"]
    [serving] = (each["spec"] for each in objects["Certificate"] if "dnsNames" in each["spec"])
    assert (tls["ca"]["secret"]["name"], [tls["serverName"]]) == (serving["secretName"], serving["dnsNames"])
    for obj in (*objects["ServiceMonitor"], *objects["PrometheusRule"]):
        assert obj["metadata"]["labels"]["release"] == "stack"
    [dashboard] = (obj["metadata"] for obj in objects["ConfigMap"])
    assert (dashboard["namespace"], dashboard["labels"]["grafana_dashboard"]) == ("grafana", "1")


def test_a_mistyped_alert_is_refused():
    with pytest.raises(AssertionError, match=r"monitoring.alerts.disabled"):
        chart.render(alerts={"disabled": ["Flapping"]})


def test_metrics_follow_prometheus_conventions():
    for metric in metrics.declared("webhook", "certs", "controller"):
        assert re.fullmatch(r"gpuguard(_[a-z]+)+", metric.name)
        assert re.fullmatch(r"[A-Z1].*\.", metric.meaning)
        assert metric.type != "histogram" or metric.name.endswith("_seconds")
        # Prometheus would rename these, since it puts them on every series itself.
        assert not {"namespace", "pod", "job", "instance", "service", "container", "endpoint"} & set(metric.labels)
