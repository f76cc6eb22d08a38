"""A real Prometheus scrapes the installed servers, as the ServiceMonitors say, while a rollout meets trouble."""

import asyncio
import base64
import json
import re
import time

import httpx
import pytest
from aiohttp import web

from gpuguard.kube import errors, resources
from gpuguard.sandbox.processes import HOST
from tests.support import chart, driving, eventually
from tests.support.driving import NEW, OLD

URL_SECRET = "T0000/B0000/swordfish"
SELECTOR = re.compile(r"\b(?:gpuguard_\w+|up|ALERTS){[^}]*}")
NO_PATIENCE = {"nodeStuckMinutes": 0, "nodeWaitingHours": 0, "rolloutBlockedHours": 0, "certificateExpiryDays": 91}


async def scrape_job(cluster, gpuguard, monitor, objects):
    """What the Prometheus Operator makes of a ServiceMonitor."""
    service, [endpoint] = chart.service_of(monitor, objects), monitor["spec"]["endpoints"]
    assert endpoint["port"] in [port["name"] for port in service["spec"]["ports"]]
    server = getattr(gpuguard, service["metadata"]["labels"]["app.kubernetes.io/component"])
    targets = [f"{HOST}:{replica.port}" for replica in server.replicas]
    job = {
        "job_name": service["metadata"]["name"],
        "scheme": endpoint["scheme"],
        "scrape_interval": "500ms",
        "static_configs": [{"targets": targets, "labels": {"namespace": gpuguard.namespace}}],
    }
    if tls := endpoint.get("tlsConfig"):
        secret = await cluster.client.get(resources.SECRETS, tls["ca"]["secret"]["name"], gpuguard.namespace)
        ca_file = cluster.plane.workspace.directory / "scraped-ca.crt"
        ca_file.write_bytes(base64.b64decode(secret["data"][tls["ca"]["secret"]["key"]]))
        job["tls_config"] = {"ca_file": str(ca_file), "server_name": tls["serverName"]}
    return job


@pytest.mark.usefixtures("cold_start")
async def test_a_rollout_as_prometheus_the_logs_and_slack_see_it(cluster, sim, prometheus, serve, put_secret):
    messages = []

    async def slack(request):
        messages.append((await request.json())["text"])
        return web.Response(text="ok", headers={"Content-Location": str(request.url)})

    async def told(alert, text):
        def fires():
            descriptions = [each["annotations"]["description"] for each in prometheus.firing(f"Gpuguard{alert}")]
            assert any(re.search(text, description) for description in descriptions), descriptions

        await eventually(fires)

    await sim.add_nodes(4)
    unsafe = {"manager": {"env": [{"name": "DRAIN_TIMEOUT_SECONDS", "value": "300"}]}}
    await sim.install_nvidia(OLD, spec={"driver": unsafe})
    rendering = asyncio.to_thread(chart.render, serviceMonitors={"verifyCertificate": True}, alerts=NO_PATIENCE)
    values = {"logLevel": "debug", "controller": {"replicas": 2}, "audit": {"interval": "1s"}}
    objects, gpuguard = await asyncio.gather(rendering, cluster.install(values))
    born = await gpuguard.webhook.metrics()  # A rate misses what a series is born with.
    assert 'gpuguard_admission_restarts_avoided_total{cause="bookkeeping"} 0.0' in born
    rules, started = chart.rules(objects), time.time()
    jobs = [await scrape_job(cluster, gpuguard, monitor, objects) for monitor in objects["ServiceMonitor"]]
    prometheus.spawn([rule | {"for": "0s"} for rule in rules], jobs)
    await put_secret("gpuguard-notifications", {"url": f"{await serve(slack)}/{URL_SECRET}\n"})
    await sim.run_jobs(["gpu-1", "gpu-2"], name="evictable")
    [job] = await sim.run_jobs(["gpu-2"], name="long", owner="Job")
    await sim.run_jobs(["gpu-3", "gpu-4"], name="guarded")
    await driving.disruption_budget(cluster, "guarded")
    drain = {"waitFor": {"matchLabels": {"app": "long"}}}
    await driving.policy(cluster, drain=drain, notifications={})
    with pytest.raises(errors.ApiError, match="time zone"):
        await driving.edit_policy(cluster, windows=[{"start": "01:00", "end": "02:00", "timeZone": "Mars"}])
    await sim.nvidia.bump_chart("v26.7.1")
    await sim.settled(ready=True)
    unreadable = {"uid": "1", "operation": "CREATE", "object": {"kind": "ClusterPolicy", "spec": []}}
    async with httpx.AsyncClient(verify=False, trust_env=False) as http:
        await http.post(f"{gpuguard.webhook.url}/validate", json={"request": unreadable})

    with sim.hold("build", node="gpu-1") as building:
        await sim.nvidia.set_driver(version=NEW)
        await building.reached()
        await prometheus.ready()
        await told("NodeStuck", r"^gpu-1 has been in stage Load for \S+.*: .*driver.*\. Run: gpuguard why gpu-1$")
    await told("NodeWaiting", r"^gpu-2 .*: waiting for .*jobs/long.* to finish")
    await eventually(lambda: not prometheus.query('gpuguard_node_stage_timestamp_seconds{node="gpu-1"}'))
    nodes = prometheus.query('{__name__=~"gpuguard_.+",node!=""}')
    assert [(each["metric"]["node"], each["metric"]["awaiting_jobs"]) for each in nodes] == [("gpu-2", "true")]
    assert sorted(each["value"][1] for each in prometheus.query("gpuguard_leader")) == ["0", "1"]

    with sim.hold("stop", node="gpu-2", subject="evictable"):
        finished = time.time()
        sim.finish(job)
        evicting = 'gpuguard_node_stage_timestamp_seconds{node="gpu-2",stage="Evict",awaiting_jobs="false"}'
        await eventually(lambda: prometheus.query(f"{evicting} >= {finished}"))  # The wait does not count as stuck.
    await told(
        "RolloutBlocked", r"default-1 has been blocked for .*: gpu-3 .*disruption budget guarded.*kubectl get pdb"
    )
    counts = {each["metric"]["state"]: each["value"][1] for each in prometheus.query("gpuguard_rollout_nodes")}
    assert {state: count for state, count in counts.items() if count != "0"} == {"updated": "2", "blocked": "2"}
    for cost in ("killed_jobs", "lost_gpu_seconds", "withheld_gpu_seconds"):
        assert prometheus.query(f"gpuguard_rollout_{cost} > 0")

    sim.host("gpu-3").fail_verify = sim.host("gpu-4").fail_verify = True
    smoke_test = {"spec": {"containers": [{"name": "smoke", "image": "smoke"}]}}
    await driving.edit_policy(cluster, verify={"template": smoke_test})
    await cluster.client.delete(resources.DISRUPTION_BUDGETS, "guarded", "jobs")
    await told("RolloutHalted", r"default-1 has halted: gpu-\d failed: the verify pod failed.*gpuguard rollout retry")
    await eventually(lambda: prometheus.query('gpuguard_findings{finding="NodeFailed",level="problem"} == 1'))
    await told("CertificateExpiring", r"^The serving certificate has 89d")
    await told("UnsafeConfiguration", r"^ClusterPolicy cluster-policy .* gpuguard rules nvidia-drain-timeout-invalid$")
    for quiet in ("WebhookUnreachable", "WebhookDown", "WritesUnchecked", "NodesOrphaned", "DriversRestarting"):
        assert not prometheus.firing(f"Gpuguard{quiet}")

    check_queries(prometheus, rules, chart.dashboard_queries(objects), started)
    await eventually(lambda: len(messages) == 2)
    assert messages[0] == f"GPURollout default-1 (driver {OLD} to {NEW}) started on 4 nodes"
    assert "halted at 2/4: gpu-" in messages[1]

    await gpuguard.webhook.stop()
    await eventually(lambda: prometheus.query("gpuguard_webhook_reachable == 0"))
    for server in (gpuguard.webhook, gpuguard.controller):
        entries = [json.loads(line) for line in server.output().splitlines()]
        assert entries
        assert all(entry.keys() >= {"time", "level", "logger", "message"} for entry in entries)
    assert any(entry.get("node") == "gpu-1" for entry in entries)
    assert URL_SECRET not in gpuguard.controller.output()


def check_queries(prometheus, rules, targets, started):
    [group] = prometheus.get("rules")["groups"]
    assert [(rule["name"], rule["health"]) for rule in group["rules"]] == [(rule["alert"], "ok") for rule in rules]
    assert "error expanding template" not in json.dumps(group)
    assert not prometheus.query('{__name__=~"gpuguard_.+_created"}')

    for target in targets:
        target["expr"] = target["expr"].replace("$namespace", "gpuguard").replace("$__rate_interval", "1m")
    selectors = {selector for each in (*rules, *targets) for selector in SELECTOR.findall(each["expr"])}
    # This rollout needs no approval, has no deadline, and meets no problem that lacks an alert of its own.
    empty = {selector for selector in selectors if not prometheus.query(f"{selector}[10m]")}
    assert {selector for selector in empty if not selector.startswith("gpuguard_findings")} == {
        'gpuguard_rollout_deadline_at_risk{namespace="gpuguard"}',
        'gpuguard_rollout_phase{namespace="gpuguard",phase="AwaitingApproval"}',
    }
    for target in targets:
        found = prometheus.get("query_range", query=target["expr"], start=started, end=time.time(), step=0.25)["result"]
        assert found, target["expr"]
        for series in found:
            assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= series["metric"].keys()
