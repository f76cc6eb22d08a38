"""Findings as `gpuguard why` gives them."""

from collections.abc import Iterable, Iterator

from gpuguard.explain import phrases
from gpuguard.explain.findings.base import Finding
from gpuguard.explain.reasons import Answer


def from_findings(found: Iterable[Finding], subject: str, now: float) -> Iterator[Answer]:
    """`subject` is the node or DaemonSet that was asked about."""
    for each in found:
        if each.kind.topic or (each.is_problem and not each.kind.is_state):
            when = "" if each.since is None else f"{phrases.ago(each.since, now)}, "
            yield Answer(topic=each.kind.topic or "Problem", message=when + each.sentence(subject, subject=subject))
