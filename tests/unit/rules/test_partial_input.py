"""`check` passes nothing that it did not read, and denies nothing that a file does not ask for."""

import json
from pathlib import Path

import pytest

FLEET = "nvidia-whole-fleet-at-once"
UNLIMITED = {"autoUpgrade": True, "podDeletion": {}, "maxParallelUpgrades": 0, "maxUnavailable": "100%"}


@pytest.fixture
def check(run):
    """The rules that deny the document, and the notices."""

    def check(document, options="", **files):
        texts = {name: json.dumps(each) for name, each in files.items()}
        report = json.loads(run(f"check a.yaml -o json {options}", a=json.dumps(document), **texts).stdout)
        denied = {each["rule"] for each in report["findings"] if each["action"] == "deny"}
        assert report["allowed"] is not bool(denied)
        assert report["unjudged"] == len(report["notices"])
        return sorted(denied), [each["message"] for each in report["notices"]]

    return check


def cluster_policy(**driver):
    return {
        "apiVersion": "nvidia.com/v1",
        "kind": "ClusterPolicy",
        "metadata": {"name": "a"},
        "spec": {"driver": driver},
    }


def device_config(**spec):
    return {"apiVersion": "amd.com/v1alpha1", "kind": "DeviceConfig", "metadata": {"name": "a"}, "spec": spec}


def wrapped(obj, **manner):
    return {"kind": "Wrapper", "spec": {"objects": [manner | {"definition": obj}]}}


def release(values, chart="gpu-operator", **version):
    return {"kind": "HelmRelease", "spec": {"chart": {"spec": {"chart": chart, **version}}, "values": values}}


PROGRAMS = {
    "main.tf": ('resource "helm_release" "a" {\n  chart = "gpu-operator"\n}\n', 2, "terraform show -json"),
    "site.tfvars": ("limits = {\n  max_parallel_upgrades = 0\n}\n", 2, "terraform show -json"),
    "__main__.py": ('import pulumi\n\nhelm.Release("a", chart="gpu-operator-charts")\n', 3, "pulumi preview --json"),
    "index.ts": ('// pulumi\nnew Custom({apiVersion: "amd.com/v1alpha1", kind: "DeviceConfig"});\n', 2, "pulumi"),
    "install": ("#!/bin/sh\nhelm install a nvidia/gpu-operator\n", 2, "helm template"),
    "values.yaml.j2": ("driver:\n  usePrecompiled: {{ precompiled }}\n", 2, "helm template"),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_that_sets_up_an_operator_is_named_with_a_way_to_check_it(run, name):
    text, line, advice = PROGRAMS[name]
    Path(name).write_text(text)
    found = run("check --strict .", values="driver: {upgradePolicy: {autoUpgrade: true}}")
    assert (found.exit_code, run("check .").exit_code) == (1, 0)
    assert found.stdout.startswith(f"{name}:{line}: warn: not judged: ")
    assert advice in found.stdout

    named = run(f"check {name}")
    assert named.exit_code == 2
    assert named.stderr.startswith(f"error: {name}:{line}: not judged: ")


def test_files_that_only_mention_an_operator_pass_a_strict_check(run):
    for name, text in {
        "README.md": "helm install a nvidia/gpu-operator",
        "logs.sh": "kubectl -n gpu-operator logs ds/driver",
        "dns.tf": '# Before gpu-operator.\nresource "helm_release" "dns" {}',
        "chart.tgz": "\0helm gpu-operator",
        "node_modules/a/index.js": 'chart: "gpu-operator"',
        "venv/pyvenv.cfg": "",
        "venv/lib/a.py": 'chart = "gpu-operator"',
    }.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    assert run("check --strict .", values="driver: {version: '1'}").stdout == "Checked 1 object: no findings.\n"


AMD_UNLIMITED = {"maxParallelUpgrades": 0, "maxUnavailableNodes": "100%"}
AMD_VALUES = {"deviceConfig": {"spec": {"driver": {"enable": True, "upgradePolicy": AMD_UNLIMITED}}}}


@pytest.mark.parametrize(
    "naming",
    [
        lambda version: release(AMD_VALUES, version=version),
        lambda version: {"chart": "gpu-operator-charts", "targetRevision": version, "helm": {"values": AMD_VALUES}},
        lambda version: {"chart_ref": "rocm/gpu-operator-charts", "chart_version": version, "values": AMD_VALUES},
        lambda version: {"name": "gpu-operator-charts", "repo": "r", "version": version, "valuesInline": AMD_VALUES},
    ],
)
def test_values_are_judged_over_the_defaults_of_their_chart_s_version(check, naming):
    assert check(naming("v1.4.1")) == check(naming("1.3.x")) == (["amd-whole-fleet-at-once"], [])
    assert check(naming("v1.5.1")) == ([], [])


@pytest.mark.parametrize("version", ["v99.1.0", "v1.11.1", ">=25.3.0", "26.7.x", "${VERSION}"])
def test_a_chart_version_with_unknown_defaults_is_said_to_be_so(check, version):
    denied, (notice,) = check(release({"driver": {"upgradePolicy": UNLIMITED}}, version=version))
    assert denied == [FLEET]
    assert f"the defaults of chart version {version} are unknown" in notice


def test_an_umbrella_chart_s_version_is_not_the_operator_s(check):
    assert check(release({"gpu-operator": {"driver": {"version": "1"}}}, "platform", version="0.1.0")) == ([], [])


@pytest.mark.parametrize("name", ["gpus", "${app}-values"])
def test_values_in_another_object_are_judged_for_the_release_that_takes_them(check, name):
    def taking(values):
        taker = release({}, version="v1.4.1") | {"metadata": {"name": name}}
        taker["spec"]["valuesFrom"] = [{"kind": "ConfigMap", "name": name}]
        return [taker, {"kind": "ConfigMap", "metadata": {"name": name}, "data": {"values.yaml": json.dumps(values)}}]

    assert check(taking(AMD_VALUES)) == (["amd-whole-fleet-at-once"], [])
    assert check(taking({"crds": {"defaultCR": {"upgrade": True}}})) == ([], [])
    taker, _ = taking({})
    taker["spec"]["values"] = {"driver": {"version": "1"}}
    assert "are not among the files" in check(taker)[1][0]


@pytest.mark.parametrize(
    "document",
    [
        wrapped(cluster_policy(enabled="{{ .on }}", upgradePolicy=UNLIMITED)),
        wrapped(cluster_policy(upgradePolicy=UNLIMITED | {"autoUpgrade": "{{ .on }}"})),
        wrapped(cluster_policy(upgradePolicy=UNLIMITED | {"podDeletion": "{{ .section }}"})),
        wrapped(cluster_policy(upgradePolicy=UNLIMITED | {"podDeletion": {"timeoutSeconds": "${SECONDS}"}})),
        cluster_policy(enabled="${ON}", upgradePolicy=UNLIMITED),
        release({"driver": {"enabled": "${ON}", "upgradePolicy": UNLIMITED}}),
        release({"driver": {"nvidiaDriverCRD": {"enabled": "${ON}"}, "upgradePolicy": UNLIMITED}}),
    ],
)
def test_a_placeholder_in_one_field_switches_off_no_rule_about_others(check, document):
    denied, (notice,) = check(document)
    assert denied == [FLEET]
    assert " is a template" in notice


@pytest.mark.parametrize(
    "document",
    [
        wrapped(cluster_policy(upgradePolicy=UNLIMITED | {"maxParallelUpgrades": "{{ .count }}"})),
        release({"driver": {"upgradePolicy": UNLIMITED | {"maxParallelUpgrades": "${COUNT}"}}}),
        release({"deviceConfig": {"spec": "${SPEC}"}}),
        device_config(draDriver={"enable": True}, devicePlugin={"enableDevicePlugin": "${ON}"}),
    ],
)
def test_nothing_is_denied_for_what_a_placeholder_may_become(check, document):
    denied, (notice,) = check(document)
    assert (denied, " is a template" in notice) == ([], True)


def test_a_placeholder_in_the_old_version_is_no_change(check):
    old, new = (release({"driver": {"usePrecompiled": each}}) for each in ("${ON}", True))
    assert check(new, "--old old.yaml", old=old)[0] == []


def test_a_thousand_placeholders_are_not_each_tried(check):
    many = cluster_policy(upgradePolicy=UNLIMITED, manager={"env": ["${VARIABLE}"] * 1000})
    assert any("cannot fully judge" in notice for notice in check(wrapped(many))[1])


@pytest.mark.parametrize("manner", [{"complianceType": "musthave"}, {"state": "patched"}, {"mergeStrategy": "merge"}])
def test_a_fragment_is_denied_only_for_what_it_states(check, manner):
    for fragment in (
        cluster_policy(upgradePolicy={"autoUpgrade": True}),
        device_config(draDriver={"enable": True}, devicePlugin={"enableNodeLabeller": True}),
    ):
        denied, (notice,) = check(wrapped(fragment, **manner))
        assert (denied, "gpuguard check --old - a.yaml" in notice) == ([], True)
        assert check(wrapped(fragment, complianceType="mustonlyhave"))[0]
    assert check(wrapped(cluster_policy(upgradePolicy=UNLIMITED), **manner))[0] == [FLEET]


def test_a_fragment_is_judged_whole_once_its_base_is_given(check):
    fragment = wrapped(cluster_policy(upgradePolicy={"maxUnavailable": "100%"}), complianceType="musthave")
    base = cluster_policy(usePrecompiled=True, upgradePolicy=UNLIMITED | {"maxUnavailable": 1})
    assert check(fragment, "--old base.yaml", base=base) == ([FLEET], [])


@pytest.mark.parametrize("manner", [{"complianceType": "mustnothave"}, {"state": "absent"}])
def test_what_must_not_exist_is_not_denied(check, manner):
    assert check(wrapped(cluster_policy(upgradePolicy=UNLIMITED), **manner)) == ([], [])


def helm_release(**settings):
    names = {"parallel": "driver.upgradePolicy.maxParallelUpgrades", "precompiled": "driver.usePrecompiled"}
    given = [{"name": names[name], "value": value, "type": ""} for name, value in settings.items()]
    return {"chart": "gpu-operator", "version": "v26.7.0", "values": [BUDGET], "set": given}


def terraform(before, after, unknown=None):
    def state(values):
        return {"root_module": {"resources": [{"type": "helm_release", "values": values}]}}

    return {
        "planned_values": state(after),
        "resource_drift": [{"change": {"before": helm_release(), "after": before}}],
        "resource_changes": [{"change": {"before": before, "after": after, "after_unknown": unknown or {}}}],
        "prior_state": {"values": state(before)},
    }


def pulumi(before, after):
    states = {"oldState": before, "newState": after}
    return {"steps": [{"op": "update"} | {key: {"inputs": each} for key, each in states.items() if each}]}


BUDGET = "driver:\n  upgradePolicy:\n    maxUnavailable: 100%\n"
SAFE, UNSAFE = helm_release(parallel="1"), helm_release(parallel="0")


@pytest.mark.parametrize("plan", [terraform, pulumi])
@pytest.mark.parametrize(
    ("before", "after", "denied"),
    [
        (UNSAFE, SAFE, []),
        (UNSAFE, None, []),
        (UNSAFE, UNSAFE, []),
        (SAFE, UNSAFE, [FLEET]),
        (None, UNSAFE, [FLEET]),
        (SAFE, helm_release(precompiled="true"), ["nvidia-precompiled-switched"]),
        (helm_release(precompiled="true"), {"chart": "gpu-operator"}, ["nvidia-precompiled-switched"]),
    ],
)
def test_a_plan_is_judged_as_the_change_that_it_makes(check, plan, before, after, denied):
    assert check(plan(before, after)) == (denied, [])


def test_values_that_a_plan_has_yet_to_compute_are_not_passed(check):
    _, (notice,) = check(terraform(None, {"chart": "gpu-operator"}, unknown={"id": True, "values": [True]}))
    assert "yet to compute" in notice
    assert check(terraform(None, SAFE, unknown={"id": True, "manifest": True, "values": [False]})) == ([], [])


@pytest.mark.parametrize(
    "blank",
    [
        "${MAX}",
        "$MAX",
        "$(MAX)",
        "__MAX__",
        "<path:kv/gpu#max>",
        "ref+vault://kv#max",
        "ENC[AES256_GCM,data:x,type:int]",
    ],
)
def test_a_placeholder_is_known_however_its_tool_spells_it(check, blank):
    values = {"driver": {"upgradePolicy": UNLIMITED | {"maxUnavailable": blank}}}
    for document in (values, release(values), cluster_policy(**values["driver"])):
        denied, (notice,) = check(document)
        assert (denied, "maxUnavailable is a template" in notice) == ([], True)


def test_a_value_that_a_comment_fills_in_is_not_taken_for_unset(run):
    found = run("check --strict a.yaml", a="driver:\n  upgradePolicy:\n    maxUnavailable: #@ data.values.limit\n")
    assert (found.exit_code, found.stdout.startswith("a.yaml:3: warn: not judged")) == (1, True)


def versions_elsewhere(version):
    source = {"url": "oci://example.com/charts/gpu-operator", "ref": {"tag": version}}
    return [
        {"name": "platform", "version": "0.1.0", "dependencies": [{"name": "gpu-operator", "version": version}]},
        {"kind": "OCIRepository", "spec": source},
        {"kind": "HelmRelease", "spec": {"chart": {"spec": {"chart": "gpu-operator", "version": version}}}},
    ]


@pytest.mark.parametrize("way", range(3))
def test_a_chart_s_version_counts_where_it_stands_apart_from_the_values(check, way):
    values = {"gpu-operator": AMD_VALUES}
    assert check(versions_elsewhere("v1.4.1")[way], "b.yaml", b=values) == (["amd-whole-fleet-at-once"], [])
    assert check(versions_elsewhere("v1.5.1")[way], "b.yaml", b=values) == ([], [])
    assert check(versions_elsewhere("v25.10.1")[way], "b.yaml", b=values) == ([], [])  # The other vendor's.
    for others in ("", "b.yaml"):
        _, (notice,) = check(versions_elsewhere("v99.1.0")[way], others, b=values)
        assert "the defaults of chart version v99.1.0 are unknown" in notice


def test_values_that_are_layered_over_other_files_are_not_taken_for_the_whole(check):
    def layered(**helm):
        return {"chart": "gpu-operator", "helm": helm}

    everything, unlimited = ({"driver": {"upgradePolicy": {key: UNLIMITED[key]}}} for key in list(UNLIMITED)[2:])
    for taker in (layered(valueFiles=["b.yaml", "c.yaml"]), layered(valueFiles=["b.yaml"], values=unlimited)):
        denied, notices = check(taker, "b.yaml c.yaml", b=everything, c=unlimited)
        assert (denied, "b.yaml are merged with others" in notices[0]) == ([], True)
    assert check(layered(valueFiles=["b.yaml"]), "b.yaml", b=everything) == ([], [])


def test_a_values_file_is_missed_however_it_is_referred_to(check):
    _, (notice,) = check({"chart": "gpu-operator", "valueYamlFiles": [{"fn::fileAsset": "gpus.yaml"}]})
    assert "the values in gpus.yaml are not among the files" in notice


@pytest.mark.parametrize(
    "annotations",
    [
        {"kustomize.toolkit.fluxcd.io/ssa": "merge"},
        {"argocd.argoproj.io/sync-options": "ServerSideApply=true,Validate=false"},
    ],
)
def test_an_object_that_says_it_is_merged_is_a_fragment(check, annotations):
    metadata = {"metadata": {"name": "a", "annotations": annotations}}
    denied, (notice,) = check(cluster_policy(upgradePolicy={"autoUpgrade": True}) | metadata)
    assert (denied, "it is merged with settings that are elsewhere" in notice) == ([], True)
    assert check(cluster_policy(upgradePolicy=UNLIMITED) | metadata)[0] == [FLEET]


def test_a_release_that_is_not_installed_is_not_denied(check):
    listed = {
        "chart": "nvidia/gpu-operator",
        "version": "v99.1.0",
        "values": [{"driver": {"upgradePolicy": UNLIMITED}}],
    }
    assert check({"releases": [listed | {"installed": False}]}) == ([], [])
    assert check({"releases": [listed | {"installed": True}]})[0] == [FLEET]


def test_a_chart_s_templates_do_not_make_its_directory_unusable(run):
    Path("templates").mkdir()
    Path("templates/service.yaml").write_text("{{- if .Values.on }}\nkind: Service\n{{- end }}\n")
    assert run("check --strict .", Chart="name: platform").exit_code == 0
    Path("templates/policy.yaml").write_text("{{- if .Values.on }}\napiVersion: nvidia.com/v1\nkind: ClusterPolicy\n")
    found = run("check --strict .")
    assert (found.exit_code, found.stdout.startswith("templates/policy.yaml:3: warn: not judged")) == (1, True)
    Path("templates/policy.yaml").write_text(json.dumps(cluster_policy(enabled="{{ .on }}", upgradePolicy=UNLIMITED)))
    assert FLEET in run("check .").stdout
