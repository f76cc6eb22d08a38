"""Operands that keep failing, and outdated ones that are yet to be replaced."""

from collections.abc import Iterator

from gpuguard.explain import operands
from gpuguard.explain.findings.base import Finding, Inspection, Kind, Level, on

STOPPED = Kind("RefreshStopped", Level.PROBLEM, "operands", "Operands", "Operands")
OPERAND_FAILING = Kind("OperandFailing", Level.PROBLEM, "operands", "Operands", is_state=True)
OUTDATED = Kind("OperandsOutdated", Level.NOTE, "operands", "Operands", is_state=True)


def check(inspection: Inspection) -> Iterator[Finding]:
    outlook = operands.Outlook(inspection.fleet, inspection.now)
    for stop in outlook.stops.values():
        yield Finding(STOPPED, stop.message, nodes=(stop.node,))
    for node in inspection.fleet.nodes:
        for failure in outlook.broken(node):
            yield on(node, OPERAND_FAILING, failure)
        if not outlook.step(node).outdated:
            continue
        if wait := outlook.wait(node):
            yield on(node, OUTDATED, "outdated operand pods wait, because " + wait)
        else:
            yield on(node, OUTDATED, "outdated operand pods are replaced in turn, with no drain")
