"""DaemonSets that gpuguard does not protect, or whose changes cannot roll."""

from collections.abc import Iterator

from gpuguard.basics import messages, objects
from gpuguard.cluster import flapping, helm, strategy, templates
from gpuguard.cluster.daemons import OperandDaemonSet
from gpuguard.cluster.handover import Handover
from gpuguard.explain import look_alikes, phrases
from gpuguard.explain.findings.base import Finding, Inspection, Kind, Level
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.lifecycle import takeover
from gpuguard.vendors import VENDORS

NO_OPERATOR = Kind("NoOperator", Level.ADVICE, "daemonsets")
UNTRUSTED = Kind("UntrustedNamespace", Level.ADVICE, "daemonsets")
ROLLING_UPDATE = Kind("RollingUpdate", Level.PROBLEM, "daemonsets", topic="Unprotected")
NO_TOLERATIONS = Kind("NoTolerations", Level.ADVICE, "daemonsets")
OPTED_OUT = Kind("OptedOut", Level.ADVICE, "daemonsets", topic="Unprotected")
FLAPPING = Kind("Flapping", Level.PROBLEM, "rollouts", "Flapping", "Flapping")
HANDOVER = Kind("Handover", Level.ADVICE, "rollouts", "Handover", "Handover")
HANDOVER_STALLED = Kind("HandoverStalled", Level.PROBLEM, "rollouts", "Handover", "Handover")


def check(inspection: Inspection) -> Iterator[Finding]:
    fleet, daemons = inspection.fleet, list(inspection.fleet.snapshot.daemons.values())
    if not daemons:
        yield Finding(NO_OPERATOR, "no GPU operator's DaemonSet is here to protect", ("kubectl get daemonsets -A",))
    guarded = [daemon for daemon in daemons if not daemon.ignored]
    yield from _untrusted(fleet)
    yield from _not_on_delete(fleet, guarded)
    yield from _without_tolerations(fleet, guarded)
    for daemon in daemons:
        if daemon.ignored:
            text = "the DaemonSet opts out, so nothing protects it. To end that, remove its annotation"
            yield Finding(OPTED_OUT, text, (phrases.opt_in_command(daemon.obj),), objects=(daemon.key,))
    yield from _flapping(fleet)
    yield from (_handover(fleet, each) for each in inspection.handovers)


def _untrusted(fleet: Fleet) -> Iterator[Finding]:
    for namespace, found in look_alikes.by_namespace(fleet.snapshot).items():
        text = (
            f"these look like GPU software, but nothing vouches for namespace {namespace}, so they are not guarded. "
            "If they are yours, and no team can write there, trust it"
        )
        command = look_alikes.trust_command(fleet.snapshot, namespace)
        yield Finding(UNTRUSTED, text, (command,), objects=tuple(map(objects.identity, found)))


def _not_on_delete(fleet: Fleet, guarded: list[OperandDaemonSet]) -> Iterator[Finding]:
    rolling = tuple(daemon.key for daemon in guarded if not strategy.is_on_delete(daemon.obj))
    if not rolling:
        return
    text = "the DaemonSet is still on RollingUpdate, so any change restarts its pods at once"
    if fleet.snapshot.settings.enforcing:
        logs = f"kubectl logs {phrases.pods_of('controller', fleet.snapshot.namespace)}"
        yield Finding(ROLLING_UPDATE, text, (logs,), objects=rolling)
    else:
        enforce = helm.upgrade(fleet.snapshot, "mode=enforce")
        yield Finding(ROLLING_UPDATE._replace(level=Level.ADVICE), text, (enforce,), objects=rolling)


def _without_tolerations(fleet: Fleet, guarded: list[OperandDaemonSet]) -> Iterator[Finding]:
    precompiled = (daemon for daemon in guarded if daemon.operand.kernel)
    bare = [d for d in precompiled if templates.missing_tolerations(d.template, templates.NODE_DOWN_TOLERATIONS)]
    if not bare:
        return
    text = (
        "these precompiled drivers do not tolerate an unreachable node yet, and only the deletion guard protects "
        "them. The tolerations come with their next change, or at once if the vendor's upgrader is off"
    )
    commands: list[str] = []
    for vendor in VENDORS.values():
        owners = (vendor.owner_of(daemon.obj, fleet.snapshot.resources) for daemon in bare)
        commands += takeover.next_step(fleet, vendor, filter(None, owners)).commands
    commands = commands or [f"gpuguard why {bare[0].key}"]
    yield Finding(NO_TOLERATIONS, text, tuple(commands), objects=tuple(daemon.key for daemon in bare))


def _flapping(fleet: Fleet) -> Iterator[Finding]:
    snapshot = fleet.snapshot
    subjects = [*(daemon.obj for daemon in snapshot.daemons.values()), *(owner for _, owner in snapshot.owners())]
    commands = {objects.identity(obj): (flapping.writers_command(obj),) for obj in subjects}
    for key, reason in sorted(snapshot.unsettled.items()):
        if messages.kind_of(reason) == messages.Kind.FLAPPING:
            yield Finding(FLAPPING, reason, commands.get(key, ("gpuguard doctor",)), objects=(key,))


def _handover(fleet: Fleet, handover: Handover) -> Finding:
    owners = tuple(map(objects.identity, handover.vendor.owners(fleet.snapshot.resources)))
    kind = HANDOVER_STALLED if handover.is_stalled else HANDOVER
    return Finding(kind, handover.state, (handover.command,), objects=owners)
