import dataclasses

import pytest

from gpuguard.admission.rules import catalogue, engine
from gpuguard.api.settings import Settings
from gpuguard.vendors.rules import Violation
from tests.support import builders
from tests.support.vendor_resources import CLUSTER_POLICY, DEVICE_CONFIG, ROLLOUT_POLICY, changed, found, judge, under

ZERO = "nvidia-max-unavailable-zero"
LOSES = "nvidia-eviction-loses-data"
BUDGET = "driver.upgradePolicy.maxUnavailable"
STALLED = changed(CLUSTER_POLICY, {BUDGET: 0})
RISKY = changed(CLUSTER_POLICY, {"driver.upgradePolicy.podDeletion.force": True})


def allowing(obj, names):
    return changed(obj, annotations={"gpuguard.io/allow": names})


def test_promise_8_a_denial_lists_every_violation_with_its_fix_and_the_next_command():
    old = allowing(CLUSTER_POLICY, LOSES)
    verdict = judge(changed(old, {BUDGET: "2", "driver.usePrecompiled": True}), old)
    assert verdict.denial.splitlines() == [
        "gpuguard found 2 violations:",
        '- nvidia-max-unavailable-invalid: spec.driver.upgradePolicy.maxUnavailable is "2": the operator cannot read '
        "it, so every upgrade pass fails. Fix: write a number without quotes, such as 2, or a whole percentage, "
        "such as 25%.",
        "- nvidia-precompiled-switched: spec.driver.usePrecompiled is true: the operator deletes the driver on all "
        "nodes at once, under running jobs and past any upgrade policy. Fix: keep the old value, or move GPU "
        "workloads off every node and accept the risk.",
        "To accept the risk instead: kubectl annotate --overwrite clusterpolicy/gpus "
        f"gpuguard.io/allow={LOSES},nvidia-max-unavailable-invalid,nvidia-precompiled-switched",
    ]
    assert "gpuguard check" in judge(STALLED).denial  # There is nothing to annotate yet.


@pytest.mark.parametrize(
    ("settings", "expected", "warnings"),
    [
        ({}, [f"deny {ZERO}"], 0),
        ({"rules": {ZERO: "warn"}}, [f"warn {ZERO}"], 1),
        ({"rules": {ZERO: "audit"}}, [f"audit {ZERO}"], 0),
        ({"rules": {ZERO: "off"}}, [], 0),
        ({"mode": "audit"}, [f"warn {ZERO}"], 1),
    ],
)
def test_the_action_follows_the_settings(settings, expected, warnings):
    assert found(STALLED, **settings) == expected
    assert len(judge(STALLED, **settings).warnings) == warnings


def test_a_warning_can_be_raised_to_a_denial():
    assert found(RISKY, rules={LOSES: "deny"}) == [f"deny {LOSES}"]
    assert judge(RISKY, rules={LOSES: "deny"}, mode="audit").allowed


def test_the_annotation_accepts_only_the_risks_it_names():
    accepted = allowing(STALLED, f" {LOSES} , {ZERO},")
    assert judge(accepted).allowed
    assert "(risk accepted)" in judge(accepted).warnings[0]
    assert judge(changed(accepted, {"driver.version": "595"}), accepted).warnings == []
    assert judge(allowing(RISKY, LOSES)).warnings == []
    assert not judge(allowing(STALLED, LOSES)).allowed
    assert not judge(allowing(STALLED, "*")).allowed


def test_an_unknown_rule_name_is_reported():
    verdict = judge(allowing(STALLED, "nvidia-max-unavailable-0"))
    assert not verdict.allowed
    assert verdict.warnings == [f"gpuguard.io/allow: there is no rule 'nvidia-max-unavailable-0'; did you mean {ZERO}?"]
    assert catalogue.unknown([ZERO, "x"]) == ["there is no rule 'x'; `gpuguard rules` lists them"]


def test_promise_2_an_unrelated_edit_to_a_violating_object_passes_with_a_warning():
    verdict = judge(changed(STALLED, {"driver.version": "595"}), STALLED)
    assert verdict.allowed
    assert verdict.warnings[0].startswith(f"{ZERO} (not new): spec.{BUDGET} is 0")


@pytest.mark.parametrize("worse", [{BUDGET: -1}, {BUDGET: "2"}, {"driver.upgradePolicy.podDeletion": None}])
def test_what_a_write_adds_to_a_violating_object_is_denied(worse):
    assert not judge(changed(STALLED, worse), STALLED).allowed


def test_turning_the_upgrader_on_introduces_what_lay_dormant():
    assert not judge(STALLED, changed(STALLED, {"driver.upgradePolicy.autoUpgrade": False})).allowed


def test_promise_2_a_partial_repair_passes():
    old = changed(STALLED, {"driver.upgradePolicy.podDeletion": None})
    assert judge(STALLED, old).allowed
    fleet = changed(CLUSTER_POLICY, under("driver.upgradePolicy", {"maxParallelUpgrades": 0, "maxUnavailable": "200%"}))
    assert judge(changed(fleet, {BUDGET: "100%"}), fleet).allowed
    everything = changed(DEVICE_CONFIG, {"metricsExporter.tolerations": [{"operator": "Exists"}]})
    narrower = [{"key": "team"}, {"key": "amd-gpu-driver-upgrade", "operator": "Exists"}]
    assert judge(changed(everything, {"metricsExporter.tolerations": narrower}), everything).allowed


def test_promise_2_finalizers_can_always_be_removed():
    assert judge(STALLED, changed(STALLED, finalizers=["operator"])).allowed
    deleting = {"deletionTimestamp": "2026-01-01T00:00:00Z"}
    assert found(changed(STALLED, **deleting), changed(CLUSTER_POLICY, finalizers=["operator"], **deleting)) == []


def test_a_replace_that_happens_to_drop_a_finalizer_is_still_judged():
    assert not judge(STALLED, changed(CLUSTER_POLICY, finalizers=["operator"])).allowed


@pytest.mark.parametrize(
    ("before", "after", "allowed"), [(None, "a", True), ("a", "b", True), ("a", "a", False), ("a", None, False)]
)
def test_promise_2_an_undo_passes_once(before, after, allowed):
    old = changed(CLUSTER_POLICY, annotations={"gpuguard.io/undo": before})
    new = changed(STALLED, {"driver.usePrecompiled": True}, annotations={"gpuguard.io/undo": after})
    assert judge(new, old).allowed is allowed
    assert not judge(new).allowed


@pytest.mark.parametrize(
    ("obj", "cause"),
    [
        (STALLED | {"spec": []}, "spec is not an object"),
        (changed(STALLED, {"driver.manager.env": {}}), "spec.driver.manager.env is not a list"),
        (changed(STALLED, {"driver.enabled": "yes"}), "spec.driver.enabled is not true or false"),
        (STALLED | {"apiVersion": "nvidia.com/v2"}, "its apiVersion is not nvidia.com/v1"),
    ],
)
def test_promise_2_an_unknown_shape_passes_with_a_warning(obj, cause):
    verdict = judge(obj)
    assert verdict.allowed
    assert verdict.warnings[0] == f"gpuguard cannot fully judge this ClusterPolicy: {cause}"


def test_promise_2_a_rule_that_fails_locks_nobody_out(monkeypatch):
    monkeypatch.setitem(catalogue.RULES, LOSES, dataclasses.replace(catalogue.RULES[LOSES], check=lambda _: 1 / 0))
    verdict = judge(STALLED)
    assert verdict.allowed
    assert f"{LOSES} failed with ZeroDivisionError" in verdict.warnings[0]


def test_another_group_s_kind_of_the_same_name_is_not_judged():
    assert found(STALLED | {"apiVersion": "kyverno.io/v1"}) == []


def test_an_invalid_rollout_policy_is_denied_with_each_field_and_its_fix():
    assert found(ROLLOUT_POLICY) == []
    invalid = changed(ROLLOUT_POLICY, {"maxUnavailable": 0, "topology": [{}], "windows": [{"timeZone": "Mars/Base"}]})
    verdict = judge(invalid)
    assert [(finding.field, finding.value, finding.action) for finding in verdict.findings] == [
        ("spec.maxUnavailable", "0", "deny"),
        ("spec.topology[0].key", "unset", "deny"),
        ("spec.windows[0].timeZone", '"Mars/Base"', "deny"),
    ]
    assert "IANA time zone" in verdict.denial
    assert judge(changed(invalid, {"paused": True}), invalid).allowed


@pytest.mark.parametrize(
    ("new", "old"),
    [
        (changed(ROLLOUT_POLICY, {"gates": {"prometheus": "http://me:hunter2@host", "alerts": ["*"]}}), None),
        (changed(ROLLOUT_POLICY, {"notifications.url": "https://chat.example/hunter2"}), None),
        (changed(ROLLOUT_POLICY, {"gates.token": "hunter2"}), None),
        (changed(DEVICE_CONFIG, {"driver.kernelModuleConfig.parameters": ["token=hunter2"]}), DEVICE_CONFIG),
    ],
)
def test_secrets_are_masked(new, old):
    denial = judge(new, old).denial
    assert "***" in denial
    assert "hunter2" not in denial


def test_warnings_fit_the_api_server_s_limits():
    many = changed(ROLLOUT_POLICY, {f"field{n}{'x' * 300}": "\x1b[2J" for n in range(80)})
    warnings = judge(many, mode="audit").warnings
    assert sum(map(len, warnings)) <= 4096
    assert warnings[-1].startswith("and 65 more")
    assert "and 30 more" in judge(many).denial


@pytest.mark.parametrize(
    ("settings", "annotation", "actions"),
    [
        ({}, "", ["deny"]),
        ({"mode": "audit"}, "", ["warn"]),
        ({"rules": {"needed-driver-deleted": "off"}}, "", []),
        ({}, "needed-driver-deleted", ["warn"]),
    ],
)
def test_the_deletion_guard_has_an_action_like_any_rule(settings, annotation, actions):
    daemon_set = {"kind": "DaemonSet", "metadata": {"name": "driver", "annotations": {"gpuguard.io/allow": annotation}}}
    violation = Violation(("metadata", "name"), "driver")
    verdict = engine.decide(catalogue.NEEDED_DRIVER_DELETED, violation, daemon_set, Settings(**settings))
    assert [finding.action for finding in verdict.findings] == actions


def test_a_policy_that_cannot_work_is_told_its_one_wrong_field_and_offered_no_risk_to_accept():
    policy = builders.policy("default", strategy="Evict", deadline="2d", maxUnavailable="25%")

    _, problem = engine.judge(policy, None, Settings()).denial.splitlines()

    assert problem.startswith('- invalid-rollout-policy: spec.deadline is "2d": nothing rolls')
