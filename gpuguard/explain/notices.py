"""What needs attention outside any rollout."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Literal

from gpuguard.admission import holds, pinning
from gpuguard.api.with_reasons import WithReasons
from gpuguard.basics import messages, objects
from gpuguard.cluster.nodes import NodeView
from gpuguard.explain import findings, operands, phrases, unsupported
from gpuguard.operands import pending, refresh, toolkit_records
from gpuguard.rollout import drivers
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.lifecycle import containment, undo
from gpuguard.vendors import VENDORS

Kind = Literal[
    "Connection",
    "Controller",
    "AuditMode",
    "Policy",
    "Flapping",
    "Handover",
    "Pending",
    "Upgrader",
    "Operands",
    "Held",
    "Skipped",
    "Unsupported",
    "Ahead",
    "Undo",
]

_WHY = "gpuguard why NODE"
_SHOWN_AS: dict[findings.Kind, Kind] = {
    findings.Kind.MIXED_OS: "Unsupported",
    findings.Kind.TWO_UPGRADERS: "Upgrader",
    findings.Kind.NO_POLICY: "Policy",
}


class Notice(WithReasons):
    kind: Kind
    message: str
    nodes: tuple[str, ...] = ()


def gather(fleet: Fleet, now: float = 0) -> list[Notice]:
    outlook = operands.Outlook(fleet, now)
    about: dict[tuple[Kind, str], list[str]] = defaultdict(list)
    for node in sorted(fleet.nodes, key=lambda node: (len(node.name), node.name)):
        for key in dict.fromkeys(_about_node(fleet, node, outlook)):
            about[key].append(node.name)
    for each in (each for name in fleet.policies for each in containment.ahead(fleet, name)):
        about["Ahead", messages.run(f"no rollout took it, but {each.story}", _WHY)].append(each.node.name)
    grouped = (Notice(kind=kind, message=message, nodes=tuple(nodes)) for (kind, message), nodes in about.items())
    stopped = (Notice(kind="Operands", message=each.message, nodes=(each.node,)) for each in outlook.stops.values())
    found = (
        Notice(kind=_SHOWN_AS[each.kind], message=each.sentence, nodes=each.nodes) for each in findings.gather(fleet)
    )
    return [*stopped, *_general(fleet), *grouped, *found]


def _general(fleet: Fleet) -> Iterator[Notice]:
    if not fleet.snapshot.settings.enforcing:
        message = messages.run("gpuguard only reports: it changes and denies nothing", "gpuguard doctor")
        yield Notice(kind="AuditMode", message=message)
    for name, policy in fleet.policies.items():
        edit = f"kubectl edit gpurolloutpolicy {name}"
        if policy.problem:
            yield Notice(kind="Policy", message=messages.run(policy.problem, edit))
        has_a_rollout = any(rollout.spec.policy == name for rollout in (*fleet.active, *toolkit_records.active(fleet)))
        if policy.spec.paused and not has_a_rollout:  # Which would say so.
            message = messages.run(f"{name} is paused, so no change will roll out", f"gpuguard rollout resume {name}")
            yield Notice(kind="Policy", message=message)
        for condition in policy.status.conditions:
            if (condition.type, condition.status) == ("Overlapping", "True"):
                yield Notice(kind="Policy", message=messages.Reason(f"{name}: {condition.message}", [edit]))
    for rollout in (each for each in fleet.rollouts if each.spec.undo and not each.is_active):  # Or that says so.
        if overwritten := undo.why_overwritten(fleet, rollout):
            yield Notice(kind="Undo", message=overwritten)
    for key, reason in sorted(fleet.snapshot.unsettled.items()):
        yield Notice(kind="Flapping", message=f"{key}: " + reason)


def _about_node(fleet: Fleet, node: NodeView, outlook: operands.Outlook) -> Iterator[tuple[Kind, str]]:
    snapshot = fleet.snapshot
    refreshing = snapshot.settings.refresh.enabled
    for item in pending.on(node, refreshing=refreshing):
        change = f"{item.source['kind']} {objects.name(item.source)} has changed, and nobody will roll that out"
        start = pending.command(snapshot.resources)
        yield "Pending", messages.offer(f"{change}. For the diff", _WHY) + ". To start the rollout, " + start
    if not fleet.policy_of(node):
        for vendor in sorted({vendor for driver in drivers.on_node(node) for vendor in driver.left_to_upgraders()}):
            whose = f"{VENDORS[vendor].title}'s own upgrader has a driver change to roll out"
            yield "Upgrader", messages.offer(f"{whose}. To see what gpuguard would do in its place", "gpuguard plan")
    if any(_hangs_on_claims(node, vendor) for vendor in node.holders):
        cause = "the vendor's own upgrader evicts no pod with a GPU claim, and hangs until those here have ended"
        yield "Upgrader", messages.offer(f"{cause}. For their names", _WHY)
    for state in unsupported.states(fleet, node):
        yield "Unsupported", messages.run(state, _WHY)
    if node.skipped and fleet.needs(node):
        include = phrases.unskip_command("NODE", node.skip_label)
        yield "Skipped", messages.offer("outdated, and left alone. To include one", include)
    for broken in outlook.broken(node):
        yield "Operands", messages.run(broken, _WHY)
    if wait := outlook.step(node).outdated and outlook.wait(node):
        yield "Operands", "outdated operand pods wait, because " + refresh.waiting_for(wait, _WHY)
    elif outlook.step(node).outdated:
        yield "Operands", messages.run("outdated operand pods are replaced in turn, with no drain", _WHY)
    if any(not node.drivers(vendor) for vendor in node.orphans):
        yield "Pending", messages.run("its driver pod is orphaned, and no DaemonSet takes over", _WHY)
    if pinning.is_withheld(node):
        yield "Pending", messages.run(phrases.WITHHELD, _WHY)
    if held := holds.held(node.obj):
        dropped = f"Node Feature Discovery dropped {holds.listed(sorted(held))}"
        yield "Held", messages.run(f"{dropped}, which gpuguard keeps so that the driver stays", _WHY)


def _hangs_on_claims(node: NodeView, vendor: str) -> bool:
    is_upgrading = VENDORS[vendor].activity(node.obj, node.resources) is not None
    return is_upgrading and any(node.claimed(pod, VENDORS[vendor]) for pod in node.holders[vendor])
