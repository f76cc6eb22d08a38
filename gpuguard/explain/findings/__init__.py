"""Everything that is wrong, or worth knowing, about a fleet, found once.

`status`, `doctor`, `why`, `plan`, a policy's conditions and the metrics are views of this one list, so they cannot
disagree. To add a finding, give it a `Kind` and yield it from the `check` of the module that it belongs to. A problem
then shows in every view.
"""

from collections.abc import Iterable
from dataclasses import replace

from gpuguard.basics import objects
from gpuguard.cluster.daemons import OperandDaemonSet
from gpuguard.cluster.nodes import NodeView
from gpuguard.explain import reasons
from gpuguard.explain.findings import (
    daemon_sets,
    gpus,
    installation,
    queues,
    refresh,
    rollouts,
    side_effects,
    upgraders,
)
from gpuguard.explain.findings.base import Finding, Inspection
from gpuguard.rollout import drivers
from gpuguard.rollout.fleet import Fleet

_CHECKS = (
    installation.check,
    daemon_sets.check,
    gpus.check,
    rollouts.check,
    refresh.check,
    upgraders.check,
    side_effects.check,
    queues.check,
)


def gather(inspection: Inspection) -> list[Finding]:
    """Problems first."""
    found = [finding for check in _CHECKS for finding in check(inspection)]
    return sorted(found, key=lambda finding: not finding.is_problem)


def merged(found: Iterable[Finding]) -> list[Finding]:
    """Those that say the same of different nodes become one."""
    nodes: dict[Finding, set[str]] = {}
    for finding in found:
        nodes.setdefault(replace(finding, nodes=(), since=None), set()).update(finding.nodes)
    return [replace(finding, nodes=tuple(sorted(names, key=_by_number))) for finding, names in nodes.items()]


def about_nodes(found: Iterable[Finding], fleet: Fleet, nodes: list[NodeView]) -> list[Finding]:
    """Those about the nodes, about what runs their GPUs, or about the whole installation."""
    daemons = {daemon.key: daemon for node in nodes for daemon in node.wanted}
    sources = [obj for daemon in daemons.values() for obj in reasons.sources(fleet, daemon)]
    sources += [obj for node in nodes for driver in drivers.on_node(node) for obj in driver.sources()]
    return _about(found, {node.name for node in nodes}, set(map(objects.identity, sources)))


def about_daemon_set(found: Iterable[Finding], fleet: Fleet, daemon: OperandDaemonSet) -> list[Finding]:
    return _about(found, set(), set(map(objects.identity, reasons.sources(fleet, daemon))))


def about_policy(found: list[Finding], fleet: Fleet, name: str) -> list[Finding]:
    return [finding for finding in found if finding.policy == name] + about_nodes(found, fleet, fleet.selected[name])


def _about(found: Iterable[Finding], nodes: set[str], identities: set[str]) -> list[Finding]:
    return [
        finding
        for finding in found
        if not nodes.isdisjoint(finding.nodes)
        or not identities.isdisjoint(finding.objects)
        or not (finding.nodes or finding.objects or finding.policy)
    ]


def _by_number(name: str) -> tuple[int, str]:
    """Puts gpu-9 before gpu-10."""
    return len(name), name
