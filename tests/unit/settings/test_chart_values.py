"""The values whose effect is in what the chart renders. One rendering has them all set."""

import json

import pytest

from tests.support import chart
from tests.unit.chart.test_rendering import pod_specs, render, settings_of

ZONE = {"topologyKey": "zone", "maxSkew": 2, "whenUnsatisfiable": "DoNotSchedule"}
VALUES = {
    "image": {"repository": "example.com/guard", "tag": "9", "pullPolicy": "Always"},
    "imagePullSecrets": [{"name": "pull"}],
    "priorityClassName": "urgent",
    "podLabels": {"team": "gpu", "app.kubernetes.io/name": "other"},
    "podAnnotations": {"note": "yes"},
    "webhook": {
        "replicas": 3,
        "port": 9443,
        "timeoutSeconds": 7,
        "shutdownDelaySeconds": 11,
        "resources": {"limits": {"memory": "1Mi"}},
        "nodeSelector": {"for": "webhook"},
        "tolerations": [{"key": "webhook"}],
        "affinity": {"podAffinity": {}},
        "topologySpreadConstraints": [ZONE],
    },
    "controller": {
        "replicas": 4,
        "port": 9090,
        "leaseSeconds": 40,
        "readableSecrets": ["mine"],
        "env": [{"name": "HTTPS_PROXY", "value": "http://proxy.example"}],
        "resources": {"limits": {"memory": "2Mi"}},
        "nodeSelector": {"for": "controller"},
        "tolerations": [{"key": "controller"}],
        "affinity": {"podAntiAffinity": {}},
    },
    "uninstallHook": {"timeoutSeconds": 100},
    "monitoring": {
        "serviceMonitors": {"enabled": True, "labels": {"a": "1"}, "interval": "7s", "verifyCertificate": True},
        "alerts": {
            "enabled": True,
            "labels": {"b": "2"},
            "alertLabels": {"route": "gpu"},
            "disabled": ["GpuguardFlapping"],
            "runbookUrl": "https://wiki.example/gpu",
            "nodeStuckMinutes": 101,
            "nodeWaitingHours": 102,
            "rolloutBlockedHours": 103,
            "certificateExpiryDays": 104,
        },
        "dashboard": {"enabled": True, "labels": {"c": "3"}, "annotations": {"folder": "GPU"}, "namespace": "grafana"},
    },
}


@pytest.fixture
def objects():
    return render(json.dumps(VALUES))


def test_every_pod_gets_the_image_and_the_common_values(objects):
    templates = [obj["spec"]["template"] for (kind, _), obj in objects.items() if kind in ("Deployment", "Job")]
    assert len(templates) == 3
    for metadata, spec in ((each["metadata"], each["spec"]) for each in templates):
        [container] = spec["containers"]
        assert (container["image"], container["imagePullPolicy"]) == ("example.com/guard:9", "Always")
        assert (spec["imagePullSecrets"], spec["priorityClassName"]) == ([{"name": "pull"}], "urgent")
        assert (metadata["labels"]["team"], metadata["annotations"]) == ("gpu", {"note": "yes"})
        assert metadata["labels"]["app.kubernetes.io/name"] == "gpuguard", "the selector's labels win"
    assert settings_of(objects)["install"]["imagePullPolicy"] == "Always"


@pytest.mark.parametrize("server", ["webhook", "controller"])
def test_each_server_gets_its_own_size_port_and_place(objects, server):
    deployment, own = objects["Deployment", f"gpuguard-{server}"]["spec"], VALUES[server]
    spec = deployment["template"]["spec"]
    [container] = spec["containers"]
    assert deployment["replicas"] == own["replicas"]
    assert container["ports"][0]["containerPort"] == own["port"]
    assert f"--port={own['port']}" in container["args"]
    assert container["resources"]["limits"] == own["resources"]["limits"]
    assert (spec["nodeSelector"], spec["affinity"]) == (own["nodeSelector"], own["affinity"])
    assert spec["tolerations"][-1:] == own["tolerations"]


def test_the_webhook_gets_its_timeouts_and_spread(objects):
    spec = objects["Deployment", "gpuguard-webhook"]["spec"]["template"]["spec"]
    assert "--shutdown-delay=11" in spec["containers"][0]["args"]
    assert (spec["terminationGracePeriodSeconds"], spec["topologySpreadConstraints"]) == (36, [ZONE])
    assert {hook["timeoutSeconds"] for obj in objects.values() for hook in obj.get("webhooks", ())} == {7}


def test_the_controller_gets_its_lease_environment_and_secrets(objects):
    [container] = objects["Deployment", "gpuguard-controller"]["spec"]["template"]["spec"]["containers"]
    assert "--lease-seconds=40" in container["args"]
    assert container["env"][-1:] == VALUES["controller"]["env"]
    rules = objects["Role", "gpuguard-controller"]["rules"]
    assert [rule["resourceNames"] for rule in rules if "secrets" in rule["resources"]] == [["mine"]]


def test_the_uninstall_hook_ends_before_its_deadline_or_is_left_out(objects):
    job = objects["Job", "gpuguard-release"]["spec"]
    assert job["activeDeadlineSeconds"] == 100
    assert "--timeout=60" in job["template"]["spec"]["containers"][0]["args"]
    without = render("uninstallHook: {enabled: false}")
    assert not [key for key in without if key[1] == "gpuguard-release"]


def test_the_digest_wins_over_the_tag():
    objects = render(json.dumps({"image": {"tag": "9", "digest": f"sha256:{'a' * 64}"}}))
    assert {spec["containers"][0]["image"] for spec in pod_specs(objects)} == {f"gpuguard@sha256:{'a' * 64}"}


def test_monitoring_is_there_only_when_asked_for_and_as_asked(objects):
    assert not {kind for kind, _ in render()} & {"ServiceMonitor", "PrometheusRule", "ConfigMap"}
    monitor, alerts = objects["ServiceMonitor", "gpuguard-webhook"], objects["PrometheusRule", "gpuguard-alerts"]
    [endpoint] = monitor["spec"]["endpoints"]
    assert (endpoint["interval"], endpoint["tlsConfig"]["serverName"]) == ("7s", "gpuguard-webhook.ops.svc")
    dashboard = objects["ConfigMap", "gpuguard-dashboard"]["metadata"]
    assert (dashboard["namespace"], dashboard["annotations"]) == ("grafana", {"folder": "GPU"})
    assert (monitor["metadata"]["labels"]["a"], alerts["metadata"]["labels"]["b"], dashboard["labels"]["c"]) == (
        *"123",
    )

    rules = {rule["alert"].removeprefix("Gpuguard"): rule for rule in chart.rules({"PrometheusRule": [alerts]})}
    assert "Flapping" not in rules
    assert rules["NodeStuck"]["labels"]["route"] == "gpu"
    assert rules["NodeStuck"]["annotations"]["runbook_url"].startswith("https://wiki.example/gpu#")
    limits = {"NodeStuck": 101, "NodeWaiting": 102, "RolloutBlocked": 103, "CertificateExpiring": 104}
    assert all(f" {limit} * " in rules[alert]["expr"] for alert, limit in limits.items())
