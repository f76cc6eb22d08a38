"""Why a DaemonSet's pods are outdated, who is going to replace them, and what last changed."""

from collections import defaultdict
from collections.abc import Iterator

from gpuguard.basics import objects
from gpuguard.basics.words import counted, some
from gpuguard.cluster import adoption
from gpuguard.cluster.daemons import Change, OperandDaemonSet
from gpuguard.cluster.nodes import NodeView
from gpuguard.cluster.pods import Pod
from gpuguard.explain import answers, findings, operands, phrases, reasons
from gpuguard.explain.findings.base import Inspection
from gpuguard.explain.reasons import Answer, Evidence, Why, with_command
from gpuguard.operands import pending, toolkit_records
from gpuguard.rollout.fleet import Fleet
from gpuguard.vendors import VENDORS

MAX_REVISIONS = 3
MAX_REASONS = 3


def why(inspection: Inspection, daemon: OperandDaemonSet, evidence: Evidence) -> Why:
    fleet, now = inspection.fleet, inspection.now
    about_it = findings.about_daemon_set(findings.gather(inspection), fleet, daemon)
    pods = [(node, pod) for node in fleet.snapshot.nodes() if (pod := node.pod_of(daemon))]
    behind: dict[str, list[NodeView]] = defaultdict(list)
    for node, pod in pods:
        if daemon.change_for(pod) in (Change.OPERAND, Change.DISRUPTIVE):
            behind[pod.revision].append(node)
    outdated = [node for nodes in behind.values() for node in nodes]
    vendor = VENDORS.get(daemon.operand.vendor)
    what = f"{vendor.title} {daemon.operand.name}" if vendor else "an extra operand"
    return Why(
        time=objects.timestamp(now),
        kind="DaemonSet",
        name=daemon.key,
        summary=f"{what}, {counted(len(pods), 'pod')}, {len(outdated) or 'none'} outdated",
        reasons=(
            *answers.from_findings(about_it, daemon.key, now),
            *_unneeded(fleet, daemon),
            *_who_rolls(fleet, daemon, outdated, now),
            *_unready(pods),
            *_changes(fleet, daemon, behind, evidence),
        ),
        events=evidence.history,
    )


def _unneeded(fleet: Fleet, daemon: OperandDaemonSet) -> Iterator[Answer]:
    kernel = daemon.operand.kernel
    if kernel and not any(daemon in node.wanted or node.kernel == kernel for node in fleet.snapshot.nodes()):
        cleanup = fleet.snapshot.settings.cleanup
        fate = f"gpuguard deletes it once that has held for {cleanup.grace}" if cleanup.enabled else "cleanup is off"
        yield Answer(topic="Unneeded", message=f"no node runs kernel {kernel}; {fate}")


def _who_rolls(fleet: Fleet, daemon: OperandDaemonSet, outdated: list[NodeView], now: float) -> Iterator[Answer]:
    for rollout in (*fleet.active, *toolkit_records.active(fleet)):
        if daemon.key in rollout.spec.targets and outdated:
            message = f"rollout {rollout.name} is {rollout.status.phase}, at {rollout.status.progress or '0'}"
            yield with_command("Queued", message, "gpuguard status")
    on = fleet.snapshot.settings.refresh.enabled
    waiting = ((node, each) for node in outdated for each in pending.on(node, refreshing=on))
    if stranded := [node.name for node, each in waiting if each.source is daemon.obj]:
        message = f"nobody will roll the change out on {some(stranded)}"
        yield Answer(topic="Pending", message=f"{message}. To start, " + pending.command(fleet.snapshot.resources))
    for label in sorted({node.skip_label for node in outdated if node.skip_label}):
        skipped = [node.name for node in outdated if node.skip_label == label]
        command = phrases.unskip_command(skipped[0], label)
        yield with_command("Skipped", f"{label} keeps it from {some(skipped)}", command)
    ungoverned = [node for node in outdated if not fleet.policy_of(node)]
    if ungoverned and adoption.wakes_upgrader(daemon, fleet.snapshot.resources):
        yield Answer(topic="Pending", message=phrases.LEFT_TO_THE_VENDOR)
    if outdated and not daemon.operand.is_disruptive:
        how = "gpuguard replaces them node by node, with no drain" if on else "refresh.enabled is off: delete them"
        yield with_command("Operands", how, f"gpuguard why {outdated[0].name}", "If one stays")
    outlook, held = operands.Outlook(fleet, now), defaultdict(list)
    for node in outdated:
        for reason in filter(None, (reason for each, reason in outlook.holds(node) if each.daemon is daemon)):
            held[reason].append(node.name)
    for reason, nodes in sorted(held.items(), key=lambda each: -len(each[1]))[:MAX_REASONS]:
        yield Answer(topic="Operands", message=f"on {some(nodes)} it waits, because " + reason)


def _unready(pods: list[tuple[NodeView, Pod]]) -> Iterator[Answer]:
    if nodes := [node.name for node, pod in pods if not pod.ready and not node.in_flight]:
        yield with_command("Unavailable", f"not ready on {some(nodes)}", f"gpuguard why {nodes[0]}")


def _changes(
    fleet: Fleet, daemon: OperandDaemonSet, behind: dict[str, list[NodeView]], evidence: Evidence
) -> Iterator[Answer]:
    """`behind` has the nodes of each outdated revision."""
    writers = reasons.writers(reasons.sources(fleet, daemon), evidence)
    for revision in sorted(behind, key=lambda each: -len(behind[each]))[:MAX_REVISIONS]:
        nodes = some([node.name for node in behind[revision]])
        if own := daemon.revisions.get(revision):
            message = f"it has changed since revision {own['revision']}, which runs on {nodes}"
        else:
            message = f"it differs from the deleted DaemonSet that left orphaned pods on {nodes}"
        changes = reasons.changes_since(daemon, revision)
        yield Answer(topic="Outdated", message=message, changes=changes, writers=writers)
    if not behind:
        changes = reasons.last_change(daemon)
        message = "no pod is behind it" if changes else "none that its revisions remember"
        yield Answer(topic="LastChange", message=message, changes=changes, writers=writers)
