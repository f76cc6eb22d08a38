import functools
import json
import subprocess

import jsonschema
import pytest
import yaml

from gpuguard.api import names
from gpuguard.api.settings import Settings
from gpuguard.sandbox import tools
from gpuguard.sandbox.install import CHART
from gpuguard.vendors import VENDORS
from scripts.generate.chart import VERSION

DEFAULTS = yaml.safe_load((CHART / "values.yaml").read_text())
SCHEMA = jsonschema.Draft7Validator(json.loads((CHART / "values.schema.json").read_text()))


def helm(*arguments, values=""):
    command = [tools.find("helm"), *arguments, CHART, "--namespace", "ops", "--kube-version", "1.30.0", "-f", "-"]
    return subprocess.run(command, input=values, capture_output=True, text=True)


@functools.cache
def render(values="", release="gpuguard"):
    result = helm("template", release, values=values)
    assert result.returncode == 0, result.stderr
    return {(obj["kind"], obj["metadata"]["name"]): obj for obj in yaml.safe_load_all(result.stdout) if obj}


def pod_specs(objects):
    return [obj["spec"]["template"]["spec"] for (kind, _), obj in objects.items() if kind in ("Deployment", "Job")]


def settings_of(objects):
    (text,) = {spec["containers"][0]["env"][0]["value"] for spec in pod_specs(objects)}
    return json.loads(text)


def failure_policies(objects):
    return {hook["name"]: hook["failurePolicy"] for obj in objects.values() for hook in obj.get("webhooks", ())}


def test_the_chart_lints():
    result = helm("lint", "--strict")
    assert result.returncode == 0, result.stdout


def test_rendering_is_deterministic_and_holds_no_certificate():
    assert helm("template", "gpuguard").stdout == helm("template", "gpuguard").stdout
    assert "caBundle" not in json.dumps(list(render().values()))
    assert not render()["Secret", "gpuguard-tls"].keys() & {"data", "stringData"}


def test_every_setting_is_a_value_with_the_same_default():
    assert settings_of(render()) == Settings(install={"image": f"gpuguard:{VERSION}", "version": VERSION}).as_json()


def test_values_reach_the_programs_as_written():
    digest = f"sha256:{'a' * 64}"
    objects = render(f"""
        image: {{repository: example.com/gpuguard, digest: "{digest}"}}
        imagePullSecrets: [{{name: pull}}]
        rules: {{needed-driver-deleted: off}}
        bookkeepingKeys: ["it's \\"quoted\\": {{{{ x }}}}"]
        buildCache: {{maxSizeMi: 2000000}}
    """)

    settings = Settings.model_validate(settings_of(objects))
    assert settings.rules == {"needed-driver-deleted": "off"}
    assert settings.bookkeeping_keys == ('it\'s "quoted": {{ x }}',)
    assert settings.build_cache.max_size_mi == 2_000_000
    assert (settings.install.image, settings.install.image_pull_secrets) == (
        f"example.com/gpuguard@{digest}",
        ("pull",),
    )


def test_the_longest_release_name_gives_valid_distinct_names():
    objects = render(release="x" * 53)

    assert len(objects) == len(render())
    assert max(len(name) for _, name in objects) <= 63
    assert ("Secret", f"{settings_of(objects)['install']['name']}-tls") in objects


def test_promise_2_hooks_fail_open_unless_asked_and_node_updates_always_do():
    assert set(failure_policies(render()).values()) == {"Ignore"}
    assert set(failure_policies(render("{mode: audit, webhook: {failurePolicy: Fail}}")).values()) == {"Ignore"}
    closed = failure_policies(render("webhook: {failurePolicy: Fail}"))
    assert [name for name, policy in closed.items() if policy == "Ignore"] == [
        f"{name}.gpuguard.io"
        for name in ("decisions", "cordons", "labels", "pods", "modules", "revisions", "assignments")
    ]


def test_the_controller_can_run_on_a_node_that_it_has_isolated():
    taints = {"node.kubernetes.io/unschedulable", *(vendor.taint["key"] for vendor in VENDORS.values())}
    taints.add(names.FENCE_TAINT["key"])
    for key in (("Deployment", "gpuguard-controller"), ("Job", "gpuguard-release")):
        assert {toleration["key"] for toleration in render()[key]["spec"]["template"]["spec"]["tolerations"]} == taints


def test_no_pod_fixes_its_user_id_which_openshift_assigns():
    assert not any(field in json.dumps(pod_specs(render())) for field in ("runAsUser", "runAsGroup", "fsGroup"))


def test_with_cert_manager_the_webhook_reads_files_and_loses_its_rights_to_certificates():
    objects = render("{certManager: {enabled: true}, webhook: {url: 'https://[2001:db8::1]:8443'}}")

    certificate = objects["Certificate", "gpuguard-serving"]["spec"]
    assert (certificate["dnsNames"], certificate["ipAddresses"]) == (["gpuguard-webhook.ops.svc"], ["2001:db8::1"])
    assert ("Issuer", certificate["issuerRef"]["name"]) in objects
    pod = objects["Deployment", "gpuguard-webhook"]["spec"]["template"]["spec"]
    assert pod["volumes"][0]["secret"]["secretName"] == certificate["secretName"]
    assert f"--tls-cert={pod['containers'][0]['volumeMounts'][0]['mountPath']}/tls.crt" in pod["containers"][0]["args"]
    for kind in ("MutatingWebhookConfiguration", "ValidatingWebhookConfiguration"):
        annotations = objects[kind, "gpuguard"]["metadata"]["annotations"]
        assert annotations == {"cert-manager.io/inject-ca-from": "ops/gpuguard-serving"}
    assert not objects.keys() & {("Secret", "gpuguard-tls"), ("Role", "gpuguard-webhook")}
    assert "webhookconfigurations" not in json.dumps(objects["ClusterRole", "gpuguard-webhook"])


def test_an_issuer_of_your_own_replaces_the_private_ca():
    objects = render("certManager: {enabled: true, issuerRef: {kind: ClusterIssuer, name: corporate}}")

    assert [key for key in objects if key[0] in ("Certificate", "Issuer")] == [("Certificate", "gpuguard-serving")]
    assert objects["Certificate", "gpuguard-serving"]["spec"]["issuerRef"]["name"] == "corporate"


def test_switching_things_off_takes_their_rights_away():
    objects = render("{hostTasks: {enabled: false}, labelHold: {enabled: false}, controller: {readableSecrets: []}}")

    assert [kind for kind, name in objects if name == "gpuguard-node-task"] == ["ServiceAccount"]
    assert "secrets" not in json.dumps(objects["Role", "gpuguard-controller"])
    assert "labels.gpuguard.io" not in failure_policies(objects)


@pytest.mark.parametrize(
    "values",
    [
        "mode: dry-run",
        "cleanup: {grace: 300}",
        "cleanup: {grace: 5 minutes}",
        "cleanup: {enable: false}",
        "refresh: {maxUnavailable: 0}",
        "rules: {needed-driver-deleted: block}",
        "rules: {needed-driver-deleted: true}",
        "rules: {no-such-rule: warn}",
        "extraOperands: {gpu: true}",
        "buildCache: {path: /}",
        "buildCache: {path: /var/../etc}",
        "webhook: {failurePolicy: ignore}",
        "webhook: {port: 443}",
        "webhook: {url: 'http://example.com'}",
        "imagePullSecrets: [pull]",
        "replicaCount: 3",
    ],
)
def test_the_schema_refuses(values):
    assert SCHEMA.is_valid(DEFAULTS)
    assert not SCHEMA.is_valid(yaml.safe_load(values))


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ("cleanup: {grace: 300}", "grace"),
        ("{buildCache: {enabled: true}, hostTasks: {enabled: false}}", "buildCache.enabled needs hostTasks.enabled"),
    ],
)
def test_helm_names_the_bad_value(values, cause):
    result = helm("template", "gpuguard", values=values)

    assert result.returncode == 1
    assert cause in result.stderr
