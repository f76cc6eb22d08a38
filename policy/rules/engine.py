"""Judging an object, or a write to one: which rules it breaks, and what follows."""

from collections.abc import Hashable, Iterable
from typing import Any

from policy import names
from policy.rules import catalogue, verdicts
from policy.rules.verdicts import Excuse, Finding, Verdict
from policy.settings import Settings
from vendors import RULEBOOKS, VENDORS, objects
from vendors.base import Resources
from vendors.fields import UnknownShape
from vendors.objects import Obj
from vendors.rules import Rule, Subject, Violation

_MAX_ALLOWED_NAMES = 64  # More than there are rules. Suggesting a name for each of thousands would be slow.


def judge(new: Any, old: Any, settings: Settings, cluster: Resources | None = None) -> Verdict:
    """With no `old` the object is judged as if new. Never raises, whatever the objects hold."""
    kind = catalogue.kind_of(new)
    if kind is None or objects.is_deleting(new):
        return Verdict()
    subject = Subject(new, old if catalogue.kind_of(old) == kind else {}, cluster or {})
    found: list[tuple[Rule, Violation, bool]] = []
    oddities = [] if new["apiVersion"] == kind.api_version else [f"its apiVersion is not {kind.api_version}"]
    for rule in catalogue.RULES.values():
        if kind in rule.kinds and settings.rules.get(rule.name) != "off" and (subject.old or not rule.on_change):
            try:
                found += [(rule, *result) for result in _violations(rule, subject)]
            except UnknownShape as error:
                oddities.append(str(error))
            except Exception as error:  # A rule's own fault must not lock anyone out.
                oddities.append(f"{rule.name} failed with {type(error).__name__}")

    # Rules written for another shape may misread this one, so none of them denies.
    excuse: Excuse = "unknown-shape" if oddities else "rollback" if found and _is_rollback(subject) else ""
    accepted, notices = _accepted(new)
    if oddities:
        notices.append(verdicts.printable(f"gpuguard cannot fully judge this {kind.kind}: {oddities[0]}"))
    findings = (
        _finding(rule, violation, "existing" if existing else excuse, accepted, settings)
        for rule, violation, existing in found
    )
    target = objects.kubectl_name(new) if subject.old else ""
    return Verdict(tuple(dict.fromkeys(findings)), tuple(notices), target, accepted, is_complete=not oddities)


def decide(rule: Rule, violation: Violation, obj: Obj, settings: Settings) -> Verdict:
    """What follows from a violation that the caller found itself."""
    if settings.rules.get(rule.name) == "off":
        return Verdict()
    accepted, notices = _accepted(obj)
    finding = _finding(rule, violation, "", accepted, settings)
    return Verdict((finding,), tuple(notices), objects.kubectl_name(obj), accepted)


def _violations(rule: Rule, subject: Subject) -> Iterable[tuple[Violation, bool]]:
    """Each violation, and whether the old object had it too."""
    violations = list(rule.check(subject))
    before = set()
    if violations and subject.old and not rule.on_change:
        before = {_identity(violation) for violation in rule.check(Subject(subject.old, {}, subject.cluster))}
    return [(violation, _identity(violation) in before) for violation in violations]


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
    books = (RULEBOOKS[name] for name, vendor in VENDORS.items() if vendor.owner_kind(subject.obj))
    try:
        return any(book.is_rollback(subject) for book in books)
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


def _finding(
    rule: Rule, violation: Violation, excuse: Excuse, accepted: tuple[str, ...], settings: Settings
) -> Finding:
    action = settings.rules.get(rule.name, rule.action)
    assert action != "off"
    if rule.name in accepted:
        # An annotation outlives the day it was meant for, so a write that relies on it is told.
        action = "warn" if action == "deny" and excuse != "existing" else "audit"
        excuse = "existing" if excuse == "existing" else "accepted"
    elif action == "deny" and (excuse or not settings.enforcing):
        action, excuse = "warn", excuse or "audit-mode"
    elif excuse != "existing":
        excuse = ""
    consequence, fix = violation.consequence or rule.consequence, violation.fix or rule.fix
    value = verdicts.shown(violation.value, violation.path)
    consequence, fix = verdicts.printable(consequence).rstrip("."), verdicts.printable(fix).rstrip(".")
    return Finding(rule.name, violation.path, value, consequence, fix, action, excuse)
