"""The checks of `gpuguard doctor` that need only the snapshot."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal

from gpuguard.admission.rules import catalogue, engine, upgraders
from gpuguard.api import names
from gpuguard.api.model import Model
from gpuguard.api.record import Phase, Stage
from gpuguard.basics import helm_releases, objects
from gpuguard.basics.objects import Obj
from gpuguard.basics.words import counted
from gpuguard.cluster import helm, strategy, templates
from gpuguard.cluster.daemons import OperandDaemonSet
from gpuguard.cluster.handover import Handover
from gpuguard.cluster.nodes import NodeView
from gpuguard.cluster.snapshot import Snapshot
from gpuguard.explain import findings as shared
from gpuguard.explain import look_alikes, phrases, unsupported
from gpuguard.operands import pending
from gpuguard.rollout.drivers import stray_unloader
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.scheduler import withheld
from gpuguard.rollout.state import cordoned
from gpuguard.vendors import ADVISORS, VENDORS, vendor_of
from gpuguard.vendors.advice import Host
from gpuguard.vendors.base import Resources

Level = Literal["ok", "advice", "problem", "skipped"]

_CHECK_FOR = {
    shared.Kind.MIXED_OS: "drivers",
    shared.Kind.TWO_UPGRADERS: "upgraders",
    shared.Kind.NO_POLICY: "upgraders",
}


class Finding(Model):
    check: str
    level: Level
    message: str
    items: tuple[str, ...] = ()
    """The nodes, DaemonSets or images that it is about."""
    commands: tuple[str, ...] = ()
    reminder: bool = False
    """Advice that a fleet may never be rid of. Text shows it only on request."""


class Checkup(Model):
    healthy: bool
    findings: tuple[Finding, ...]


def finding(check: str, level: Level, message: str, *commands: str, items: Iterable[str] = ()) -> Finding:
    return Finding(check=check, level=level, message=message, commands=commands, items=tuple(items))


def checkup(findings: Iterable[Finding]) -> Checkup:
    found = tuple(findings)
    return Checkup(healthy=all(each.level != "problem" for each in found), findings=found)


def of_fleet(fleet: Fleet, for_rules: Resources, handovers: Iterable[Handover] = ()) -> Iterator[Finding]:
    """`for_rules` has whole DaemonSets, whose status some rules read."""
    found = shared.gather(fleet)
    checks = {
        "mode": (_mode(fleet), "gpuguard enforces its rules"),
        "daemonsets": (_daemon_sets(fleet), f"{counted(len(fleet.snapshot.daemons), 'operand DaemonSet')} on OnDelete"),
        "drivers": (
            (*_under("drivers", found), *_lost_drivers(fleet), *_down_or_failed(fleet), *_unsupported(fleet)),
            "no driver is missing, orphaned or for another OS",
        ),
        "upgraders": (
            (*_under("upgraders", found), *_kured(fleet), *_taken(fleet), *_undrainable(fleet)),
            "no node has two upgraders, and none runs kured",
        ),
        "rollouts": (
            (*_rollouts(fleet), *map(_handover, handovers)),
            "no rollout is stalled, and no change is left waiting",
        ),
        "rules": (_rules(fleet, for_rules), "no existing resource breaks a rule"),
    }
    for check, (findings, fine) in checks.items():
        yield from list(findings) or [finding(check, "ok", fine)]
    yield from _vendors(fleet)


def _under(check: str, found: Iterable[shared.Finding]) -> Iterator[Finding]:
    for each in found:
        if _CHECK_FOR[each.kind] == check:
            level: Level = "problem" if each.is_problem else "advice"
            yield finding(check, level, each.message, *each.commands, items=each.nodes)


def _mode(fleet: Fleet) -> Iterator[Finding]:
    if not fleet.snapshot.settings.enforcing:
        message = "gpuguard is in audit mode: it reports, and protects nothing"
        yield finding("mode", "advice", message, helm.upgrade(fleet.snapshot, "mode=enforce"))


def _daemon_sets(fleet: Fleet) -> Iterator[Finding]:
    snapshot, check = fleet.snapshot, "daemonsets"
    if not snapshot.daemons:
        yield finding(check, "advice", "no GPU operator's DaemonSet is here to protect", "kubectl get daemonsets -A")
    guarded = [daemon for daemon in snapshot.daemons.values() if not daemon.ignored]
    yield from _untrusted(snapshot)
    yield from _not_on_delete(snapshot, guarded)
    yield from _without_tolerations(snapshot, guarded)
    if ignored := [daemon for daemon in snapshot.daemons.values() if daemon.ignored]:
        commands = [phrases.opt_in_command(daemon.obj) for daemon in ignored]
        message = "these opt out, so nothing protects them"
        yield finding(check, "advice", message, *commands, items=(daemon.key for daemon in ignored))


def _untrusted(snapshot: Snapshot) -> Iterator[Finding]:
    """Only advice: as a problem, it would let any team fail the check."""
    for namespace, found in look_alikes.by_namespace(snapshot).items():
        message = (
            f"these look like GPU software, but nothing vouches for namespace {namespace}, so they are not guarded. "
            "If they are yours, and no team can write there, trust it"
        )
        command = look_alikes.trust_command(snapshot, namespace)
        yield finding("daemonsets", "advice", message, command, items=map(objects.identity, found))


def _not_on_delete(snapshot: Snapshot, guarded: list[OperandDaemonSet]) -> Iterator[Finding]:
    rolling = [daemon.key for daemon in guarded if not strategy.is_on_delete(daemon.obj)]
    if not rolling:
        return
    message = "not yet on OnDelete, so any change restarts their pods at once"
    if snapshot.settings.enforcing:
        logs = f"kubectl logs {phrases.pods_of('controller', snapshot.namespace)}"
        yield finding("daemonsets", "problem", message, logs, items=rolling)
    else:
        enforce = helm.upgrade(snapshot, "mode=enforce")
        yield finding("daemonsets", "advice", message, enforce, items=rolling)


def _without_tolerations(snapshot: Snapshot, guarded: list[OperandDaemonSet]) -> Iterator[Finding]:
    precompiled = (daemon for daemon in guarded if daemon.operand.kernel)
    bare = [d for d in precompiled if templates.missing_tolerations(d.template, templates.NODE_DOWN_TOLERATIONS)]
    if not bare:
        return
    message = (
        "these precompiled drivers do not tolerate an unreachable node yet, and only the deletion guard protects "
        "them. The tolerations come with their next change, or at once if the vendor's upgrader is off"
    )
    commands = []
    for vendor in VENDORS.values():
        owners = (vendor.owner_of(daemon.obj, snapshot.resources) for daemon in bare)
        commands += shared.upgrader_off_commands(vendor, filter(None, owners), snapshot)
    commands = commands or [f"gpuguard why {bare[0].key}"]
    yield finding("daemonsets", "advice", message, *commands, items=(daemon.key for daemon in bare))


def _lost_drivers(fleet: Fleet) -> Iterator[Finding]:
    nodes = [node for node in fleet.nodes if not node.in_flight]
    found = {
        "a job holds the old module on these, so their driver cannot load": [n for n in nodes if n.holders],
        "the driver of these will be unloaded as soon as their jobs end": [n for n in nodes if stray_unloader(n)],
        "these run an orphaned driver pod, which nothing would recreate": [n for n in nodes if n.orphans],
        "these have no allocatable GPU, and no driver of the operator's": [n for n in nodes if n.driver_missing],
        "these have no working driver, or no allocatable GPU": [n for n in nodes if _has_no_gpus(n)],
    }
    for message, these in found.items():
        if these:
            yield finding("drivers", "problem", message, f"gpuguard why {these[0].name}", items=(n.name for n in these))


def _down_or_failed(fleet: Fleet) -> Iterator[Finding]:
    """A large fleet always has a machine that is down, so that is only advice."""
    if down := [node.name for node in fleet.nodes if not node.ready and not node.in_flight]:
        message = "these are not ready, so they offer no GPU, and count against the node budget"
        yield finding("drivers", "advice", message, f"gpuguard why {down[0]}", items=down)
    if failed := [node.name for node in fleet.nodes if node.labels.get(names.STAGE) == Stage.FAILED]:
        message = "these failed in a rollout, and stay out of service"
        yield finding("drivers", "problem", message, f"gpuguard why {failed[0]}", items=failed)


def _unsupported(fleet: Fleet) -> Iterator[Finding]:
    for state, nodes in unsupported.by_state(fleet).items():
        message = f"{state}. Give such nodes a driver of their own"
        yield finding("drivers", "advice", message, f"gpuguard why {nodes[0]}", items=nodes)


def _has_no_gpus(node: NodeView) -> bool:
    is_explained = not node.ready or node.activity or node.holders or node.driver_missing
    return not is_explained and bool(node.driver_trouble or node.gpus_missing)


def _taken(fleet: Fleet) -> Iterator[Finding]:
    nodes = defaultdict(list)
    for node in fleet.nodes:
        if node.taken:
            nodes[node.marks[0].owner].append(node.name)
        elif cordoned.obstacle(node):
            nodes[node.cordon_kept_for or "whoever cordoned them"].append(node.name)
    for owner, these in nodes.items():
        message = f"{owner} has these out of service. They count against budgets, and rollouts wait for them"
        yield finding("upgraders", "advice", message, f"gpuguard why {these[0]}", items=these)


def _undrainable(fleet: Fleet) -> Iterator[Finding]:
    if these := [node.name for node in fleet.nodes if not node.tolerates_cordon and cordoned.hides_jobs(node)]:
        message = (
            "Slurm drains only a cordoned node, and a cordon would unload the driver of these, so each waits for a gap "
            f"between jobs. Before the next driver change, add {objects.CORDON['key']} to driver.tolerations"
        )
        yield finding("upgraders", "advice", message, f"gpuguard why {these[0]}", items=these)


def _kured(fleet: Fleet) -> Iterator[Finding]:
    snapshot = fleet.snapshot
    for daemon_set in (snapshot.resources["DaemonSet"] | snapshot.outside["DaemonSet"]).values():
        spec, uid = daemon_set["spec"]["template"]["spec"], objects.uid(daemon_set)
        if not any("/kured" in f"/{container.get('image')}" for container in spec["containers"]):
            continue
        if nodes := [node for node in fleet.nodes if any(pod.owner and pod.owner.uid == uid for pod in node.workloads)]:
            message = (
                "kured drains and reboots these GPU nodes, outside any policy's budget and even in mid-rollout. "
                "Keep it off them, and reboot them with gpuguard reboot or the annotation gpuguard.io/reboot-requested"
            )
            level: Level = "problem" if snapshot.trust.covers(daemon_set) else "advice"  # Any team can name an image.
            yield finding(
                "upgraders", level, message, _keep_off(daemon_set, nodes), items=(node.name for node in nodes)
            )


def _keep_off(daemon_set: Obj, nodes: list[NodeView]) -> str:
    """The command that keeps a DaemonSet off GPU nodes like these."""
    labels = {key for node in nodes for vendor in node.vendors for key in vendor.presence_labels if key in node.labels}
    if not labels or "affinity" in daemon_set["spec"]["template"]["spec"]:  # The patch would replace its own terms.
        return helm_releases.edit(daemon_set)
    term = {"matchExpressions": [{"key": key, "operator": "DoesNotExist"} for key in sorted(labels)]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}
    return helm_releases.change(daemon_set, {"template": {"spec": {"affinity": affinity}}}, {"affinity": affinity})


def _rollouts(fleet: Fleet) -> Iterator[Finding]:
    check = "rollouts"
    for name, policy in fleet.policies.items():
        edit = f"kubectl edit gpurolloutpolicy {name}"
        if policy.problem:
            yield finding(check, "problem", f"policy {name} rolls nothing, because {policy.problem}", edit)
        elif shared := len(fleet.selected[name]) - len(fleet.governed[name]):
            yield finding(check, "advice", f"{counted(shared, 'node')} of policy {name} follow an older policy", edit)
        elif fleet.nodes and not fleet.selected[name]:
            yield finding(check, "advice", f"policy {name} selects no GPU node", edit)
        if policy.spec.strategy == "Evict":
            message = f"policy {name} has strategy Evict, which kills running jobs. To wait for them instead"
            yield finding(check, "advice", message, objects.patch_command(policy.obj, {"strategy": "Auto"}))
    for rollout in (*fleet.rollouts, *fleet.toolkit_rollouts):
        if rollout.status.phase in (Phase.HALTED, Phase.BLOCKED):
            message = f"rollout {rollout.name} is {rollout.status.phase}, at {rollout.status.progress}"
            yield finding(check, "problem", message, "gpuguard status")
    if strays := [node.name for node in fleet.nodes if node.in_flight and node.name not in fleet.slots]:
        message = "these carry the marks of a rollout that does not know them"
        yield finding(check, "problem", message, f"gpuguard why {strays[0]}", items=strays)
    if fenced := [node.name for node in withheld.strays(fleet)]:
        message = "these take no new work, behind a fence that no rollout wants"
        yield finding(check, "problem", message, " --node ".join(["gpuguard release", *fenced]), items=fenced)
    refreshing = fleet.snapshot.settings.refresh.enabled
    if waiting := [node.name for node in fleet.nodes if any(pending.on(node, refreshing=refreshing))]:
        yield finding(check, "advice", "nobody will roll out a pending change", "gpuguard plan", items=waiting)
    for key in sorted(fleet.snapshot.unsettled):
        command = f"gpuguard why {key}" if key in fleet.snapshot.resources["DaemonSet"] else "gpuguard status"
        yield finding(check, "problem", f"{key} is flapping, so nothing rolls", command)


def _handover(handover: Handover) -> Finding:
    return finding("rollouts", "problem" if handover.is_stalled else "advice", handover.state, handover.command)


def _rules(fleet: Fleet, cluster: Resources) -> Iterator[Finding]:
    for kind in catalogue.KINDS:
        for obj in cluster.get(kind.kind, {}).values():
            for broken in engine.judge(obj, None, fleet.snapshot.settings, cluster).findings:
                is_said_elsewhere = broken.rule == upgraders.policy_under_vendor_upgrader.name
                if broken.excuse != "accepted" and not is_said_elsewhere:
                    level: Level = "problem" if broken.action == "deny" else "advice"
                    message = f"{kind.kind} {objects.name(obj)} breaks {broken.message.removesuffix('.')}"
                    yield finding("rules", level, message, _edit_command(obj))


def _edit_command(obj: Obj) -> str:
    vendor = vendor_of(obj)
    return vendor.edit_command(obj) if vendor else helm_releases.edit(obj)


def _vendors(fleet: Fleet) -> Iterator[Finding]:
    snapshot = fleet.snapshot
    when_fine: dict[str, str] = {}
    found = []
    for name, advisor in ADVISORS.items():
        if hosts := [_host(fleet, node, name) for node in fleet.nodes if VENDORS[name] in node.vendors]:
            when_fine |= advisor.checks
            for each in advisor.advice(hosts, snapshot.resources):
                level: Level = "problem" if each.is_problem else "advice"
                advised = finding(each.check, level, each.message, *each.commands, items=each.items)
                found.append(advised.but(reminder=each.is_reminder))
    compiles = any(daemon.operand.builds_in for daemon in snapshot.daemons.values())
    if compiles and not snapshot.settings.build_cache.enabled:
        message = "without precompiled images, the compiler cache shortens the build after a reboot"
        found.append(finding("rebuilds", "advice", message, helm.upgrade(snapshot, "buildCache.enabled=true")))
    for check, message in when_fine.items():
        yield from [each for each in found if each.check == check] or [finding(check, "ok", message)]


def _host(fleet: Fleet, node: NodeView, vendor: str) -> Host:
    busy = node.in_flight or node.fenced or node.manager_running or not node.ready
    return Host(node.obj, busy, fleet.policy_of(node) is not None, [daemon.obj for daemon in node.drivers(vendor)])
