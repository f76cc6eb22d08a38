"""What the rules found, and the words in which people are told."""

import json
import shlex
from dataclasses import dataclass
from typing import Any, Literal

from gpuguard.api import names
from gpuguard.basics import fields, words
from gpuguard.cluster import diff

Effect = Literal["deny", "warn", "audit"]
Excuse = Literal["", "existing", "accepted", "rollback", "unknown-shape", "audit-mode"]

EXCUSES: dict[Excuse, str] = {
    "existing": "not new",
    "accepted": "risk accepted",
    "rollback": "allowed as a rollback",
    "unknown-shape": "not enforced",
    "audit-mode": "allowed in audit mode",
}
# Once a response's warnings pass 4,096 characters, the API server cuts each to 256 and drops the rest.
WARNING_LENGTH = 256
MAX_WARNINGS = 16
MAX_DENIALS = 50


@dataclass(frozen=True)
class Finding:
    rule: str
    path: fields.Path
    value: str
    """Masked, printable and short."""
    consequence: str
    fix: str
    action: Effect
    """What happens to this write."""
    excuse: Excuse = ""
    """Why that may be milder than the rule's action."""
    is_a_risk: bool = True
    """Whether there is something to accept. A value that cannot work would not work if it were let through."""

    @property
    def field(self) -> str:
        return printable(fields.dotted(self.path))

    @property
    def label(self) -> str:
        return f"{self.rule} ({EXCUSES[self.excuse]})" if self.excuse else self.rule

    @property
    def problem(self) -> str:
        return f"{self.field} is {self.value}: {self.consequence}"

    @property
    def problem_and_fix(self) -> str:
        return f"{self.problem}. Fix: {self.fix}."

    @property
    def message(self) -> str:
        return f"{self.label}: {self.problem_and_fix}"

    @property
    def warning(self) -> str:
        return self.message if len(self.message) <= WARNING_LENGTH else f"{self.label}: {self.problem}."


@dataclass(frozen=True)
class Verdict:
    findings: tuple[Finding, ...] = ()
    notices: tuple[str, ...] = ()
    """Trouble that is no rule's: a shape we do not know, or an unknown name in the allow annotation."""
    target: str = ""
    """The object as kubectl arguments, if it exists already."""
    accepted: tuple[str, ...] = ()
    is_complete: bool = True
    """Whether every rule could read the object."""

    @property
    def allowed(self) -> bool:
        return all(finding.action != "deny" for finding in self.findings)

    @property
    def denial(self) -> str:
        denied = [finding for finding in self.findings if finding.action == "deny"]
        if not denied:
            return ""
        lines = [f"gpuguard found {words.counted(len(denied), 'violation')}:"]
        lines += [f"- {finding.message}" for finding in denied[:MAX_DENIALS]]
        if len(denied) > MAX_DENIALS:
            lines.append(f"- and {len(denied) - MAX_DENIALS} more, which `gpuguard check` lists.")
        if all(finding.is_a_risk for finding in denied):
            lines.append(self._how_to_accept(denied))
        return "\n".join(lines)

    @property
    def warnings(self) -> list[str]:
        texts = [*self.notices, *(finding.warning for finding in self.findings if finding.action == "warn")]
        if len(texts) > MAX_WARNINGS:
            texts[MAX_WARNINGS - 1 :] = [f"and {len(texts) - MAX_WARNINGS + 1} more, which `gpuguard check` lists"]
        return [words.clipped(text, WARNING_LENGTH) for text in texts]

    def _how_to_accept(self, denied: list[Finding]) -> str:
        rules = dict.fromkeys((*self.accepted, *(finding.rule for finding in denied)))
        annotation = f"{names.ALLOW}={','.join(rules)}"
        if not self.target:
            return f"Test a fix with `gpuguard check FILE`, or accept the risk by annotation: {annotation}"
        target = shlex.join(printable(self.target).split())
        return f"To accept the risk instead: kubectl annotate --overwrite {target} {annotation}"


def shown(value: Any, path: fields.Path) -> str:
    """A value as JSON, which tells `"2"` from 2."""
    if value is None:
        return "unset"
    masked = diff.mask(value, str(path[-1]) if path else "")
    return words.clipped(printable(json.dumps(masked, ensure_ascii=False, default=str)), diff.MAX_VALUE_LENGTH)


def printable(text: str) -> str:
    """Text with its control characters spelled out, so that they cannot act on a terminal or a header."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
