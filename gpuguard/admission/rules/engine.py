"""Judging an object, or a write to one: which rules it breaks, and what follows."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from gpuguard.admission.rules import catalogue, verdicts
from gpuguard.admission.rules.verdicts import Effect, Excuse, Finding, Verdict
from gpuguard.api import names
from gpuguard.api.settings import Settings
from gpuguard.basics import objects
from gpuguard.basics.fields import UnknownShape
from gpuguard.basics.objects import Kind, Obj
from gpuguard.vendors import RULEBOOKS, vendor_of
from gpuguard.vendors.base import Resources
from gpuguard.vendors.rules import Rule, Subject, Violation

_MAX_ALLOWED_NAMES = 64  # More than there are rules. Suggesting a name for each of thousands would be slow.


class _Breach(NamedTuple):
    rule: Rule
    violation: Violation
    is_existing: bool = False
    """Whether the old object had it too."""


def judge(new: Any, old: Any, settings: Settings, cluster: Resources | None = None) -> Verdict:
    """With no `old` the object is judged as if new. Never raises, whatever the objects hold."""
    kind = catalogue.kind_of(new)
    if kind is None or objects.is_deleting(new):
        return Verdict()
    subject = Subject(new, old if catalogue.kind_of(old) == kind else {}, cluster or {})
    breaches, oddities = _run_rules(kind, subject, settings)
    accepted, notices = _accepted(new)
    excuse: Excuse = ""
    if oddities:  # Rules written for another shape may misread this one, so none of them denies.
        excuse = "unknown-shape"
        notices.append(verdicts.printable(f"gpuguard cannot fully judge this {kind.kind}: {oddities[0]}"))
    elif breaches and _is_rollback(subject):
        excuse = "rollback"
    findings = dict.fromkeys(_finding(breach, excuse, accepted, settings) for breach in breaches)
    target = objects.kubectl_name(new) if subject.old else ""
    return Verdict(tuple(findings), tuple(notices), target, accepted, is_complete=not oddities)


def decide(rule: Rule, violation: Violation, obj: Obj, settings: Settings) -> Verdict:
    """What follows from a violation that the caller found itself."""
    if settings.rules.get(rule.name) == "off":
        return Verdict()
    accepted, notices = _accepted(obj)
    finding = _finding(_Breach(rule, violation), "", accepted, settings)
    return Verdict((finding,), tuple(notices), objects.kubectl_name(obj), accepted)


def accepted_by(obj: Obj) -> tuple[str, ...]:
    """The rules whose risk the object's annotation accepts."""
    return _accepted(obj)[0]


def rules_for(kind: Kind | None, settings: Settings, *, has_old: bool) -> list[Rule]:
    """The rules that run on an object of this kind."""
    return [
        rule
        for rule in catalogue.RULES.values()
        if kind in rule.kinds and settings.rules.get(rule.name) != "off" and (has_old or not rule.on_change)
    ]


def _run_rules(kind: Kind, subject: Subject, settings: Settings) -> tuple[list[_Breach], list[str]]:
    """What the rules find, and whatever kept them from reading the object."""
    breaches = []
    oddities = [] if subject.obj["apiVersion"] == kind.api_version else [f"its apiVersion is not {kind.api_version}"]
    for rule in rules_for(kind, settings, has_old=bool(subject.old)):
        try:
            breaches += _breaches(rule, subject)
        except UnknownShape as error:
            oddities.append(str(error))
        except Exception as error:  # A rule's own fault must not lock anyone out.
            oddities.append(f"{rule.name} failed with {type(error).__name__}")
    return breaches, oddities


def _breaches(rule: Rule, subject: Subject) -> list[_Breach]:
    violations = list(rule.check(subject))
    before = set()
    if violations and subject.old and not rule.on_change:
        before = {_identity(violation) for violation in rule.check(Subject(subject.old, {}, subject.cluster))}
    return [_Breach(rule, violation, _identity(violation) in before) for violation in violations]


def _identity(violation: Violation) -> Hashable:
    # Without list indexes: an item that moves down its list is the same item.
    keys = tuple(step for step in violation.path if isinstance(step, str))
    return keys, repr(violation.value) if violation.value_matters else None


def _is_rollback(subject: Subject) -> bool:
    if not subject.old:
        return False
    undo, previous = (objects.dig(obj, "metadata", "annotations", names.UNDO) for obj in (subject.obj, subject.old))
    if undo and undo != previous:
        return True
    try:
        return (vendor := vendor_of(subject.obj)) is not None and RULEBOOKS[vendor.name].is_rollback(subject)
    except Exception:
        return True  # It may be one, and a rollback always passes.


def _accepted(obj: Obj) -> tuple[tuple[str, ...], list[str]]:
    """The rules that the allow annotation names, and a notice for each name that is no rule's."""
    text = objects.dig(obj, "metadata", "annotations", names.ALLOW, default="")
    if not isinstance(text, str):
        return (), [f"{names.ALLOW} must be one string of rule names, separated by commas"]
    listed = list(dict.fromkeys(text.replace(",", " ").split()))[:_MAX_ALLOWED_NAMES]
    notices = [verdicts.printable(f"{names.ALLOW}: {sentence}") for sentence in catalogue.unknown(listed)]
    return tuple(name for name in listed if name in catalogue.RULES), notices


def _finding(breach: _Breach, excuse: Excuse, accepted: tuple[str, ...], settings: Settings) -> Finding:
    rule, violation, _ = breach
    action, excuse = _effect(breach, excuse, accepted, settings)
    return Finding(
        rule=rule.name,
        path=violation.path,
        value=verdicts.shown(violation.value, violation.path),
        consequence=verdicts.printable(violation.consequence or rule.consequence).rstrip("."),
        fix=verdicts.printable(violation.fix or rule.fix).rstrip("."),
        action=action,
        excuse=excuse,
        is_a_risk=rule is not catalogue.invalid_rollout_policy,
    )


def _effect(breach: _Breach, excuse: Excuse, accepted: tuple[str, ...], settings: Settings) -> tuple[Effect, Excuse]:
    """What happens to this write, and why that may be milder than the rule's action."""
    action, is_accepted = settings.rules.get(breach.rule.name, breach.rule.action), breach.rule.name in accepted
    assert action != "off"
    if breach.is_existing:
        return "audit" if is_accepted or action == "audit" else "warn", "existing"
    if is_accepted:
        # An annotation outlives the day it was meant for, so a write that relies on it is told.
        return "warn" if action == "deny" else "audit", "accepted"
    if action == "deny" and (excuse or not settings.enforcing):
        return "warn", excuse or "audit-mode"
    return action, ""
