"""The report of `gpuguard doctor`: each check, with its findings or with what was found to be fine."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Literal

from gpuguard.api.model import Model
from gpuguard.basics import messages
from gpuguard.basics.words import counted
from gpuguard.explain import findings
from gpuguard.explain.findings import base
from gpuguard.explain.findings.base import Finding, Inspection
from gpuguard.explain.findings.installation import WEBHOOK_DOWN
from gpuguard.vendors import ADVISORS, VENDORS

Level = Literal["ok", "advice", "problem", "skipped"]


class Result(Model):
    check: str
    level: Level
    message: str
    items: tuple[str, ...] = ()
    """The nodes, DaemonSets or images that it is about."""
    commands: tuple[str, ...] = ()
    reminder: bool = False
    """Advice that a fleet may never be rid of. Text shows it only on request."""
    kind: str = ""
    """The finding's, as in conditions and metrics."""


class Checkup(Model):
    healthy: bool
    findings: tuple[Result, ...]


def result(check: str, level: Level, message: str, *commands: str, items: Iterable[str] = ()) -> Result:
    return Result(check=check, level=level, message=message, commands=commands, items=tuple(items))


def build(inspection: Inspection, probed: Iterable[Result] = ()) -> Checkup:
    """`probed` has what dry runs of the installation showed."""
    probed = list(probed)
    if any(each.check == WEBHOOK_DOWN.check and each.level != "skipped" for each in probed):
        inspection = replace(inspection, webhook_trouble=None)  # A dry run knows better.
    found = [each for each in findings.merged(findings.gather(inspection)) if each.kind.level != base.Level.NOTE]
    results = [*map(_shown, found), *probed, *_when_fine(inspection)]
    troubled = {each.check for each in results if each.level != "ok"}
    kept = tuple(each for each in results if each.level != "ok" or each.check not in troubled)
    return Checkup(healthy=all(each.level != "problem" for each in kept), findings=kept)


def _shown(finding: Finding) -> Result:
    return Result(
        check=finding.kind.check,
        level="problem" if finding.is_problem else "advice",
        message=finding.text,
        items=finding.nodes or finding.objects,
        commands=(*messages.commands_of(finding.text), *finding.commands_for(next(iter(finding.nodes), ""))),
        reminder=finding.kind.level == base.Level.REMINDER,
        kind=finding.kind.name,
    )


def _when_fine(inspection: Inspection) -> Iterator[Result]:
    fleet = inspection.fleet
    fine = {
        "mode": "gpuguard enforces its rules",
        "daemonsets": f"{counted(len(fleet.snapshot.daemons), 'operand DaemonSet')} on OnDelete",
        "drivers": "no driver is missing, orphaned or for another OS",
        "upgraders": "no node has two upgraders, and none runs kured",
        "rollouts": "no rollout is stalled, and no change is left waiting",
        "rules": "no existing resource breaks a rule",
        "operands": "no operand keeps failing, and the refresh has not stopped",
        "side-effects": "no autoscaler or database here is known to misread gpuguard's marks",
    }
    if inspection.flavors:
        fine["kueue"] = "no node needs a setting of Kueue's, and no quota counts one that is out"
    for vendor, advisor in ADVISORS.items():
        if any(VENDORS[vendor] in node.vendors for node in fleet.nodes):
            fine |= advisor.checks
    return (result(check, "ok", message) for check, message in fine.items())
