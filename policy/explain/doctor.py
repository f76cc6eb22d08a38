"""The checks of `gpuguard doctor` that need only the snapshot."""

import shlex
from collections.abc import Iterable, Iterator
from typing import Literal

from policy import pending, strategy, templates
from policy.explain import helm, words
from policy.model import Model
from policy.nodes import NodeView
from policy.rollout.fleet import Fleet
from policy.rollout.record import Phase
from policy.rules import catalogue, engine
from policy.rules.verdicts import counted
from vendors import VENDORS, objects
from vendors.advice import Host
from vendors.advisors import ADVISORS
from vendors.base import Resources, Role, Vendor
from vendors.objects import Obj

Level = Literal["ok", "advice", "problem", "skipped"]

POD_SECURITY = "pod-security.kubernetes.io/enforce"


class Finding(Model):
    check: str
    level: Level
    message: str
    items: tuple[str, ...] = ()
    """The nodes, DaemonSets or images that it is about."""
    commands: tuple[str, ...] = ()


class Checkup(Model):
    healthy: bool
    findings: tuple[Finding, ...]


def finding(check: str, level: Level, message: str, *commands: str, items: Iterable[str] = ()) -> Finding:
    return Finding(check=check, level=level, message=message, commands=commands, items=tuple(items))


def checkup(findings: Iterable[Finding]) -> Checkup:
    found = tuple(findings)
    return Checkup(healthy=all(each.level != "problem" for each in found), findings=found)


def of_fleet(fleet: Fleet, for_rules: Resources) -> Iterator[Finding]:
    """`for_rules` has whole DaemonSets, whose status some rules read."""
    checks = {
        "mode": (_mode(fleet), "gpuguard enforces its rules"),
        "daemonsets": (_daemon_sets(fleet), f"{counted(len(fleet.snapshot.daemons), 'operand DaemonSet')} on OnDelete"),
        "upgraders": ((*_upgraders(fleet), *_kured(fleet)), "no node has two upgraders, and none runs kured"),
        "rollouts": (_rollouts(fleet), "no rollout is stalled, and no change is left waiting"),
        "rules": (_rules(fleet, for_rules), "no existing resource breaks a rule"),
    }
    for check, (findings, fine) in checks.items():
        yield from list(findings) or [finding(check, "ok", fine)]
    yield from _vendors(fleet)


def _mode(fleet: Fleet) -> Iterator[Finding]:
    if not fleet.snapshot.settings.enforcing:
        message = "gpuguard is in audit mode: it reports, and protects nothing"
        yield finding("mode", "advice", message, helm.upgrade_gpuguard(fleet.snapshot.namespace, "mode=enforce"))


def _daemon_sets(fleet: Fleet) -> Iterator[Finding]:
    snapshot, check = fleet.snapshot, "daemonsets"
    guarded = [daemon for daemon in snapshot.daemons.values() if not daemon.ignored]
    if not snapshot.daemons:
        yield finding(check, "advice", "no GPU operator's DaemonSet is here to protect", "kubectl get daemonsets -A")
    if rolling := [daemon for daemon in guarded if not strategy.is_on_delete(daemon.obj)]:
        message = "not yet on OnDelete, so any change restarts their pods at once"
        logs = f"kubectl logs -n {snapshot.namespace} -l app.kubernetes.io/component=controller"
        level: Level = "problem" if snapshot.settings.enforcing else "advice"
        command = logs if snapshot.settings.enforcing else helm.upgrade_gpuguard(snapshot.namespace, "mode=enforce")
        yield finding(check, level, message, command, items=(daemon.key for daemon in rolling))
    if bare := [
        daemon for daemon in guarded if daemon.operand.kernel and templates.missing_tolerations(daemon.template)
    ]:
        message = (
            "these precompiled drivers do not tolerate an unreachable node yet, and only the deletion guard protects "
            "them. The tolerations come with their next change, or at once if the vendor's upgrader is off"
        )
        owners = ((VENDORS[daemon.operand.vendor], daemon) for daemon in bare)
        off = (
            v.upgrader_off_command(o, snapshot.resources)
            for v, d in owners
            if (o := v.owner_of(d.obj, snapshot.resources))
        )
        commands = list(dict.fromkeys(filter(None, off))) or [f"gpuguard why {bare[0].key}"]
        yield finding(check, "advice", message, *commands, items=(daemon.key for daemon in bare))
    if ignored := [daemon for daemon in snapshot.daemons.values() if daemon.ignored]:
        commands = [words.opt_in_command(daemon.obj) for daemon in ignored]
        message = "these opt out, so nothing protects them"
        yield finding(check, "advice", message, *commands, items=(daemon.key for daemon in ignored))


def _upgraders(fleet: Fleet) -> Iterator[Finding]:
    governed = [node for nodes in fleet.governed.values() for node in nodes]
    for vendor in VENDORS.values():
        owners = {objects.uid(owner): owner for node in governed for owner in _driver_owners(node, vendor)}
        off = (vendor.upgrader_off_command(owner, fleet.snapshot.resources) for owner in owners.values())
        if commands := list(dict.fromkeys(filter(None, off))):
            message = (
                f"a policy selects nodes on which {vendor.title}'s own upgrader is on. gpuguard stands back there, "
                "so a driver change would roll without the policy's budget and checks"
            )
            yield finding("upgraders", "problem", message, *commands)


def _driver_owners(node: NodeView, vendor: Vendor) -> Iterator[Obj]:
    if module := node.modules.get(vendor.name):
        yield module.owner
    for daemon in node.wanted:
        if daemon.operand.role == Role.DRIVER and (owner := vendor.owner_of(daemon.obj, node.resources)):
            yield owner


def _kured(fleet: Fleet) -> Iterator[Finding]:
    for daemon_set in fleet.snapshot.resources["DaemonSet"].values():
        spec, uid = daemon_set["spec"]["template"]["spec"], objects.uid(daemon_set)
        if not any("/kured" in f"/{container.get('image')}" for container in spec["containers"]):
            continue
        if nodes := [node for node in fleet.nodes if any(pod.owner and pod.owner.uid == uid for pod in node.workloads)]:
            labels = sorted({key for n in nodes for v in n.vendors for key in v.presence_labels if key in n.labels})
            term = {"matchExpressions": [{"key": key, "operator": "DoesNotExist"} for key in labels]}
            affinity = {
                "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
            }
            command = objects.patch_command(daemon_set, {"template": {"spec": {"affinity": affinity}}})
            if not labels or "affinity" in spec:  # The patch would replace its own terms.
                command = f"kubectl edit {objects.kubectl_name(daemon_set)}"
            message = (
                "kured drains and reboots these GPU nodes, outside any policy's budget and even in mid-rollout. "
                "Keep it off them, and reboot them with gpuguard reboot"
            )
            yield finding("upgraders", "problem", message, command, items=(node.name for node in nodes))


def _rollouts(fleet: Fleet) -> Iterator[Finding]:
    check = "rollouts"
    for name, policy in fleet.policies.items():
        edit = f"kubectl edit gpurolloutpolicy {name}"
        if policy.problem:
            yield finding(check, "problem", f"policy {name} selects nothing, because {policy.problem}", edit)
        elif shared := len(fleet.selected[name]) - len(fleet.governed[name]):
            yield finding(check, "advice", f"{counted(shared, 'node')} of policy {name} follow an older policy", edit)
        elif fleet.nodes and not fleet.selected[name]:
            yield finding(check, "advice", f"policy {name} selects no GPU node", edit)
    for rollout in fleet.active:
        if rollout.status.phase in (Phase.HALTED, Phase.BLOCKED):
            message = f"rollout {rollout.name} is {rollout.status.phase}, at {rollout.status.progress}"
            yield finding(check, "problem", message, "gpuguard status")
    if strays := [node.name for node in fleet.nodes if node.in_flight and node.name not in fleet.slots]:
        message = "these carry the marks of a rollout that does not know them"
        yield finding(check, "problem", message, f"gpuguard why {strays[0]}", items=strays)
    if waiting := [node.name for node in fleet.nodes if any(pending.on(node))]:
        yield finding(check, "advice", "nobody will roll out a pending change", "gpuguard plan", items=waiting)
    for key in sorted(fleet.snapshot.unsettled):
        command = f"gpuguard why {key}" if key in fleet.snapshot.resources["DaemonSet"] else "gpuguard status"
        yield finding(check, "problem", f"{key} is flapping, so nothing rolls", command)


def _rules(fleet: Fleet, cluster: Resources) -> Iterator[Finding]:
    for kind in catalogue.KINDS:
        for obj in cluster.get(kind.kind, {}).values():
            for broken in engine.judge(obj, None, fleet.snapshot.settings, cluster).findings:
                if broken.excuse != "accepted":
                    level: Level = "problem" if broken.action == "deny" else "advice"
                    message = f"{kind.kind} {objects.name(obj)} breaks {broken.message.removesuffix('.')}"
                    edit = shlex.join(["kubectl", "edit", *objects.kubectl_name(obj).split()])
                    yield finding("rules", level, message, edit)


def _vendors(fleet: Fleet) -> Iterator[Finding]:
    snapshot, fine, found = fleet.snapshot, dict[str, str](), list[Finding]()
    for name, advisor in ADVISORS.items():
        if hosts := [_host(fleet, node, name) for node in fleet.nodes if VENDORS[name] in node.vendors]:
            fine |= advisor.checks
            for each in advisor.advice(hosts, snapshot.resources):
                level: Level = "problem" if each.is_problem else "advice"
                found.append(finding(each.check, level, each.message, *each.commands, items=each.items))
    if (
        any(daemon.operand.builds_in for daemon in snapshot.daemons.values())
        and not snapshot.settings.build_cache.enabled
    ):
        message = "without precompiled images, the compiler cache shortens the build after a reboot"
        found.append(
            finding("rebuilds", "advice", message, helm.upgrade_gpuguard(snapshot.namespace, "buildCache.enabled=true"))
        )
    for check, message in fine.items():
        yield from [each for each in found if each.check == check] or [finding(check, "ok", message)]


def _host(fleet: Fleet, node: NodeView, vendor: str) -> Host:
    drivers = [d.obj for d in node.wanted if (d.operand.vendor, d.operand.role) == (vendor, Role.DRIVER)]
    busy = node.in_flight or node.manager_running or not node.ready
    return Host(node.obj, busy, fleet.policy_of(node) is not None, drivers)
