"""The outcome of `gpuguard check`, for people, for scripts and for code scanning."""

from collections import Counter
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from urllib.parse import quote

from rich.text import Text

from cli.judging import Outcome, Place
from policy import names
from policy.rules import catalogue
from policy.rules.verdicts import counted, printable
from vendors import objects
from vendors.objects import Obj

STYLES = {"deny": "red", "warn": "yellow", "audit": "cyan", "off": "dim"}

_LEVELS = {"deny": "error", "warn": "warning", "audit": "note"}


def as_text(outcome: Outcome) -> Iterator[Text]:
    for place, note in outcome.notices:
        yield Text.assemble(_where(place), ("warn", STYLES["warn"]), f": {note}\n")
    for place, _, finding in outcome.findings:
        yield Text.assemble(_where(place), (finding.action, STYLES[finding.action]), f": {finding.label}")
        yield Text(f"  {finding.field} is {finding.value}")
        yield Text(f"  Why: {finding.consequence}.")
        yield Text(f"  Fix: {finding.fix}.\n")
    if denied := sorted({each.finding.rule for each in outcome.findings if each.finding.action == "deny"}):
        yield Text(f"To accept the risk instead, annotate the object: {names.ALLOW}={','.join(denied)}")
    if outcome.checked:
        yield Text(_summary(outcome))
    elif not outcome.errors and not outcome.notices:
        yield Text("Nothing to check: no GPU operator resources, rollout policies or Helm values for them.")


def as_data(outcome: Outcome) -> Obj:
    return {
        "allowed": outcome.exit_code == 0,
        "checked": outcome.checked,
        "findings": [
            place._asdict()
            | {"kind": obj["kind"], "namespace": objects.namespace(obj), "name": objects.name(obj)}
            | {
                key: getattr(finding, key)
                for key in ("rule", "action", "excuse", "field", "value", "consequence", "fix")
            }
            for place, obj, finding in outcome.findings
        ],
        "notices": [place._asdict() | {"message": note} for place, note in outcome.notices],
        "errors": [{"file": error.file, "line": error.line, "message": error.problem} for error in outcome.errors],
    }


def as_sarif(outcome: Outcome) -> Obj:
    rules = [
        {
            "id": rule.name,
            "shortDescription": {"text": f"{rule.finds}."},
            "fullDescription": {"text": f"{rule.finds}: {rule.consequence}."},
            "help": {"text": f"Fix: {rule.fix}."},
            "defaultConfiguration": {"level": _LEVELS[rule.action]},
        }
        for rule in catalogue.RULES.values()
    ]
    results = [
        {"ruleId": finding.rule}
        | _entry(_LEVELS[finding.action], f"{finding.problem}. Fix: {finding.fix}.", place)
        | ({"suppressions": [{"kind": "inSource"}]} if finding.excuse == "accepted" else {})
        for place, _, finding in outcome.findings
    ]
    notifications = [_entry("warning", note, place) for place, note in outcome.notices]
    notifications += [_entry("error", error.problem, Place(error.file, error.line or 1)) for error in outcome.errors]
    run = {
        "tool": {"driver": {"name": "gpuguard", "version": metadata.version("gpuguard"), "rules": rules}},
        "invocations": [{"executionSuccessful": not outcome.errors, "toolExecutionNotifications": notifications}],
        "results": results,
    }
    return {"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]}


def _entry(level: str, message: str, place: Place) -> Obj:
    path = Path(place.file)
    uri = path.as_uri() if path.is_absolute() else quote(path.as_posix(), errors="surrogateescape")
    location = {"artifactLocation": {"uri": uri}, "region": {"startLine": place.line}}
    return {"level": level, "message": {"text": message}, "locations": [{"physicalLocation": location}]}


def _where(place: Place) -> tuple[str, str]:
    return f"{printable(place.file)}:{place.line}: ", "bold"


def _summary(outcome: Outcome) -> str:
    actions = Counter(each.finding.action for each in outcome.findings)
    counts = {"denial": actions["deny"], "warning": actions["warn"] + len(outcome.notices), "note": actions["audit"]}
    found = ", ".join(counted(count, noun) for noun, count in counts.items() if count)
    return f"Checked {counted(outcome.checked, 'object')}: {found or 'no findings'}."
