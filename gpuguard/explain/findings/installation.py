"""How gpuguard and the vendors' operators are set up, and whether gpuguard is at work."""

from collections.abc import Iterator

from gpuguard.admission import backstop
from gpuguard.admission.rules import catalogue, engine, upgraders
from gpuguard.basics import helm_releases, objects
from gpuguard.cluster import helm
from gpuguard.cluster.nodes import NodeView
from gpuguard.explain import phrases, pins
from gpuguard.explain.findings.base import Finding, Inspection, Kind, Level, on
from gpuguard.rollout.fleet import Fleet
from gpuguard.vendors import ADVISORS, VENDORS, vendor_of
from gpuguard.vendors.advice import Advice, Host
from gpuguard.vendors.base import Resources

CONTROLLER_DOWN = Kind("ControllerDown", Level.PROBLEM, "controller", "Controller", "Controller")
WEBHOOK_DOWN = Kind("WebhookDown", Level.PROBLEM, "webhook")
AUDIT_MODE = Kind("AuditMode", Level.ADVICE, "mode", "AuditMode")
REVISION_LOST = Kind("RevisionLost", Level.PROBLEM, "pin")
DRIVER_POD_REFUSED = Kind("DriverPodRefused", Level.PROBLEM, "pin")
BREAKS_A_RULE = Kind("BreaksARule", Level.PROBLEM, "rules")
NO_COMPILER_CACHE = Kind("NoCompilerCache", Level.ADVICE, "rebuilds")


def check(inspection: Inspection) -> Iterator[Finding]:
    fleet, settings = inspection.fleet, inspection.fleet.snapshot.settings
    if inspection.controller_trouble:
        yield Finding(CONTROLLER_DOWN, inspection.controller_trouble)
    if inspection.webhook_trouble:
        text = f"{inspection.webhook_trouble}, so no write is checked and no new driver pod is pinned"
        get_pods = f"kubectl get pods {phrases.pods_of('webhook', fleet.snapshot.namespace)}"
        yield Finding(WEBHOOK_DOWN, text, (get_pods,))
    if not settings.enforcing:
        text = "gpuguard is in audit mode: it only reports, and changes and denies nothing"
        yield Finding(AUDIT_MODE, text, (helm.upgrade(fleet.snapshot, "mode=enforce"),))
    elif settings.pin.enabled:
        yield from _pin(fleet)
    if inspection.whole is not None:
        yield from _rules(fleet, inspection.whole)
    yield from _vendors_advice(fleet)
    compiles = any(daemon.operand.builds_in for daemon in fleet.snapshot.daemons.values())
    if compiles and not settings.build_cache.enabled:
        text = "without precompiled images, the compiler cache shortens the build after a reboot"
        yield Finding(NO_COMPILER_CACHE, text, (helm.upgrade(fleet.snapshot, "buildCache.enabled=true"),))


def _pin(fleet: Fleet) -> Iterator[Finding]:
    for node in pins.without_their_revision(fleet):
        text = "Kubernetes no longer has the revision that the node should run, so a new pod there gets another"
        yield on(node, REVISION_LOST, text)
    for node in pins.refused_nodes(fleet):
        text = (
            f"the node has no driver pod. {pins.WHY_REFUSED}. Bring the webhook back, or delete the binding to let it "
            "have the newest driver"
        )
        get_pods = f"kubectl get pods {phrases.pods_of('webhook', fleet.snapshot.namespace)}"
        yield on(node, DRIVER_POD_REFUSED, text, get_pods, backstop.removal_command(fleet.snapshot.settings))


def _rules(fleet: Fleet, cluster: Resources) -> Iterator[Finding]:
    for kind in catalogue.KINDS:
        for obj in cluster.get(kind.kind, {}).values():
            for broken in engine.judge(obj, None, fleet.snapshot.settings, cluster).findings:
                is_said_elsewhere = broken.rule == upgraders.policy_under_vendor_upgrader.name
                if broken.excuse == "accepted" or is_said_elsewhere:
                    continue
                level = Level.PROBLEM if broken.action == "deny" else Level.ADVICE
                text = f"{kind.kind} {objects.name(obj)} breaks {broken.message.removesuffix('.')}"
                vendor = vendor_of(obj)
                edit = vendor.edit_command(obj) if vendor else helm_releases.edit(obj)
                yield Finding(BREAKS_A_RULE._replace(level=level), text, (edit,))


def _vendors_advice(fleet: Fleet) -> Iterator[Finding]:
    governed = {node for nodes in fleet.governed.values() for node in nodes}
    for vendor, advisor in ADVISORS.items():
        nodes = (node for node in fleet.nodes if VENDORS[vendor] in node.vendors)
        if hosts := [_host(node, vendor, is_governed=node in governed) for node in nodes]:
            yield from (_advised(fleet, each) for each in advisor.advice(hosts, fleet.snapshot.resources))


def _host(node: NodeView, vendor: str, *, is_governed: bool) -> Host:
    is_busy = node.in_flight or node.fenced or node.manager_running or not node.ready
    return Host(node.obj, is_busy, is_governed, [daemon.obj for daemon in node.drivers(vendor)])


def _advised(fleet: Fleet, advice: Advice) -> Finding:
    level = Level.PROBLEM if advice.is_problem else Level.REMINDER if advice.is_reminder else Level.ADVICE
    kind = Kind(advice.check.title().replace("-", ""), level, advice.check)
    nodes = tuple(item for item in advice.items if fleet.snapshot.node(item))
    return Finding(kind, advice.message, advice.commands, nodes, () if nodes else advice.items)
