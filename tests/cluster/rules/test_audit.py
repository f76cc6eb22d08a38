import dataclasses

import pytest
from prometheus_client import REGISTRY

from gpuguard.api.settings import Settings
from gpuguard.cluster.snapshot import Changes
from gpuguard.controller.admission import audit, reachability
from gpuguard.controller.cluster.context import Context
from gpuguard.controller.upkeep import uninstall
from gpuguard.kube import errors, resources
from gpuguard.sandbox.sim import crds
from tests.support import eventually, vendor_resources
from tests.support.vendor_resources import changed

ZERO = "nvidia-max-unavailable-zero"
STALLED = changed(vendor_resources.CLUSTER_POLICY, {"driver.upgradePolicy.maxUnavailable": 0}, uid=None)
HASTY = changed(vendor_resources.DEVICE_CONFIG, {"driver.upgradePolicy.rebootRequired": False}, uid=None)
INTERVAL = 300


@dataclasses.dataclass
class Clock:
    now: float = 1e9

    def __call__(self):
        return self.now


def report_crd(resource):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "metadata": {"name": f"{resource.plural}.wgpolicyk8s.io"},
        "spec": {
            "group": "wgpolicyk8s.io",
            "scope": "Namespaced" if resource.namespaced else "Cluster",
            "names": {"kind": resource.kind, "plural": resource.plural},
            "versions": [{"name": "v1alpha2", "served": True, "storage": True, "schema": schema}],
        },
    }


def violations(rule, action, obj):
    labels = {"kind": obj["kind"], "object_namespace": obj["metadata"].get("namespace", ""), "object_name": "gpus"}
    return REGISTRY.get_sample_value("gpuguard_audit_violations", labels | {"rule": rule, "action": action})


def outcomes(report):
    return {result["policy"]: result["result"] for result in report["results"] if result["result"] != "pass"}


async def test_the_audit_reports_what_slipped_through_once_and_is_then_silent(cluster, proxy):
    admin, clock = cluster.client, Clock()
    await crds.install(admin)
    await cluster.namespace("amd")
    await admin.create(crds.CLUSTER_POLICIES, STALLED)
    await admin.create(crds.DEVICE_CONFIGS, HASTY)
    await cluster.install(webhook=False, controller=False)
    client = await cluster.client_from(await cluster.kubeconfig_for("gpuguard-controller", "gpuguard", proxy.url))
    context = Context.create(client, Settings(mode="audit"), "gpuguard", clock)
    auditor = audit.Audit(context)

    async def writes_of_a_pass(later=0):
        clock.now += later
        await context.cluster.load()
        proxy.requests.clear()
        await auditor.reconcile(Changes(everything=True))
        await context.events.flush()
        return [request for request in proxy.requests if request.is_write]

    async def notes():
        events = await admin.list(resources.EVENTS, fields="reason=PolicyViolation")
        return sorted((event["regarding"]["kind"], event["note"].split(":")[0]) for event in events)

    assert len(await writes_of_a_pass()) == 2  # Without the reports' CRDs there are only Events.
    assert await notes() == [("ClusterPolicy", ZERO), ("DeviceConfig", "amd-reboot-skipped")]
    assert (violations(ZERO, "deny", STALLED), violations("amd-reboot-skipped", "warn", HASTY)) == (1, 1)

    for resource in (audit.REPORTS, audit.CLUSTER_REPORTS):
        crd = await admin.create(resources.CRDS, report_crd(resource))
        cluster.exits.push_async_callback(admin.delete, resources.CRDS, crd["metadata"]["name"])

    async def published():
        await writes_of_a_pass(later=INTERVAL)
        return [outcomes(each) for kind in (audit.CLUSTER_REPORTS, audit.REPORTS) for each in await admin.list(kind)]

    async def both_are_published():
        assert await published() == [{ZERO: "fail"}, {"amd-reboot-skipped": "warn"}]

    await eventually(both_are_published)
    assert await writes_of_a_pass(later=INTERVAL) == []
    assert await writes_of_a_pass() == proxy.requests == []

    await admin.patch(crds.CLUSTER_POLICIES, "gpus", {"metadata": {"annotations": {"gpuguard.io/allow": ZERO}}})
    await admin.delete(crds.DEVICE_CONFIGS, "gpus", "amd")
    assert await published() == [{ZERO: "skip"}]
    assert (violations(ZERO, "accepted", STALLED), violations(ZERO, "deny", STALLED)) == (1, None)
    assert violations("amd-reboot-skipped", "warn", HASTY) is None
    assert len(await notes()) == 2

    # A report that someone else changed is put right, even after the API server has failed once.
    await admin.patch(audit.CLUSTER_REPORTS, "gpuguard-clusterpolicy-gpus", {"results": []})
    proxy.inject(500, "PATCH", "clusterpolicyreports")
    with pytest.raises(errors.ApiError):
        await writes_of_a_pass(later=INTERVAL)
    assert len(await writes_of_a_pass()) == 1
    assert await published() == [{ZERO: "skip"}]

    # An uninstall takes ours with it, in every namespace, and nobody else's.
    await admin.create(crds.DEVICE_CONFIGS, HASTY)
    assert len(await published()) == 2
    await admin.create(audit.REPORTS, {"metadata": {"name": "kyverno", "namespace": "amd"}})
    hooks = await cluster.client_from(await cluster.kubeconfig_for("gpuguard-release", "gpuguard", proxy.url))
    hook, said = Context.create(hooks, Settings(), "gpuguard"), []
    proxy.inject(403, "DELETE", "policyreports")
    await uninstall.everything(hook, said.append, force=False, timeout=30)
    assert "Run: kubectl delete policyreports" in said[-2]
    await uninstall.everything(hook, said.append, force=False, timeout=30)
    left = [each for kind in (audit.CLUSTER_REPORTS, audit.REPORTS) for each in await admin.list(kind)]
    assert [each["metadata"]["name"] for each in left] == ["kyverno"]


async def test_the_probe_notices_a_webhook_that_fails_open(cluster):
    gpuguard = await cluster.install({"mode": "audit"}, controller=False)
    client, clock = await gpuguard.client("controller"), Clock()
    context = Context.create(client, Settings(), "gpuguard", clock)
    reconciler = reachability.Reachability(context)

    async def after(seconds):
        clock.now += seconds
        return await reconciler.reconcile(Changes()), REGISTRY.get_sample_value("gpuguard_webhook_reachable")

    await eventually(lambda: _answers(client, True))
    assert await after(0) == (INTERVAL, 1)
    gpuguard.webhook.kill()
    assert await after(INTERVAL - 1) == (1, 1)
    assert await after(1) == (reachability.RETRY_SECONDS, 0)
    await after(reachability.RETRY_SECONDS)
    assert context.snapshot.missed_probes == 2
    assert await cluster.client.list(resources.POLICIES) == []

    hooks = await cluster.client.get(resources.VALIDATING_WEBHOOKS, "gpuguard")
    closed = [hook | {"failurePolicy": "Fail"} for hook in hooks["webhooks"]]
    await cluster.client.replace(resources.VALIDATING_WEBHOOKS, hooks | {"webhooks": closed})
    await eventually(lambda: _answers(client, False, "failed calling webhook"))

    stranger = await cluster.client_for("stranger", "default")
    assert await _answers(stranger, None, "forbidden")
    await reachability.Reachability(Context.create(stranger, Settings(), "gpuguard", clock)).reconcile(Changes())
    assert REGISTRY.get_sample_value("gpuguard_webhook_reachable") is None


async def _answers(client, reachable, detail=""):
    result = await reachability.probe(client)
    return result.reachable is reachable and detail in result.detail
