"""Other programs that upgrade, reboot or take out GPU nodes."""

from collections.abc import Iterator

from gpuguard.basics import helm_releases, objects
from gpuguard.basics.objects import Obj
from gpuguard.cluster.nodes import NodeView
from gpuguard.explain.findings.base import Finding, Inspection, Kind, Level, on
from gpuguard.rollout import drivers
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.lifecycle import takeover
from gpuguard.rollout.state import cordoned
from gpuguard.vendors import VENDORS
from gpuguard.vendors.base import Role, Vendor

TWO_UPGRADERS = Kind("TwoUpgraders", Level.PROBLEM, "upgraders", "Upgrader", "Unprotected")
NO_POLICY = Kind("NoPolicy", Level.ADVICE, "upgraders", "Policy", "Unprotected")
LEFT_TO_THE_VENDOR = Kind("LeftToTheVendor", Level.NOTE, "upgraders", "Upgrader", "Pending")
HANGS_ON_CLAIMS = Kind("UpgraderHangsOnClaims", Level.ADVICE, "upgraders", "Upgrader")
KURED = Kind("Kured", Level.PROBLEM, "upgraders", "Upgrader", "Unprotected")
TAKEN_BY_ANOTHER = Kind("TakenByAnother", Level.ADVICE, "upgraders", is_state=True)
SLURM_CANNOT_DRAIN = Kind("SlurmCannotDrain", Level.ADVICE, "upgraders")


def check(inspection: Inspection) -> Iterator[Finding]:
    fleet = inspection.fleet
    governed = {node for nodes in fleet.governed.values() for node in nodes}
    ungoverned = [node for node in fleet.nodes if node not in governed]
    for node in ungoverned:
        yield from _left_to_the_vendor(node)
    for vendor in VENDORS.values():
        yield from _two_upgraders(fleet, vendor, [node for node in fleet.nodes if node in governed])
        yield from _no_policy(fleet, vendor, ungoverned)
    yield from _kured(fleet)
    for node in fleet.nodes:
        yield from _in_other_hands(node)


def _left_to_the_vendor(node: NodeView) -> Iterator[Finding]:
    for vendor in sorted({vendor for driver in drivers.on_node(node) for vendor in driver.left_to_upgraders()}):
        text = (
            f"{VENDORS[vendor].title}'s own upgrader has a driver change to roll out. "
            "A plan shows what gpuguard would do in its place"
        )
        yield on(node, LEFT_TO_THE_VENDOR, text, "gpuguard plan")


def _two_upgraders(fleet: Fleet, vendor: Vendor, governed: list[NodeView]) -> Iterator[Finding]:
    owners = _under_its_upgrader(fleet, vendor, governed)
    if not owners:
        return
    text = (
        f"a policy selects the node, but {vendor.title}'s own upgrader is on. gpuguard stands back there, "
        "and denies a driver change, which would roll without the policy's budget and checks"
    )
    step = takeover.next_step(fleet, vendor, owners.values())
    if step.unfinished:
        text += ". Switching the upgrader off now would strand the nodes that it has begun. First let it finish them"
    yield Finding(TWO_UPGRADERS, text, step.commands, step.unfinished or tuple(owners))


def _no_policy(fleet: Fleet, vendor: Vendor, ungoverned: list[NodeView]) -> Iterator[Finding]:
    if nodes := _under_its_upgrader(fleet, vendor, ungoverned):
        text = (
            f"no policy selects the node, so its jobs are unprotected: {vendor.title}'s own upgrader "
            "may evict them at the next driver change"
        )
        yield Finding(NO_POLICY, text, ("gpuguard plan",), tuple(nodes))


def _under_its_upgrader(fleet: Fleet, vendor: Vendor, nodes: list[NodeView]) -> dict[str, Obj]:
    """Those of the nodes for which the vendor's upgrader is on, each with the resource that switches it on."""
    resources = fleet.snapshot.resources
    owners = (owner for owner in vendor.owners(resources) if vendor.upgrader_off_command(owner, resources))
    switched_on = set(map(objects.uid, owners))
    if not switched_on:
        return {}
    return {
        node.name: owner
        for node in nodes
        for owner in _driver_owners(node, vendor)
        if objects.uid(owner) in switched_on
    }


def _driver_owners(node: NodeView, vendor: Vendor) -> Iterator[Obj]:
    if module := node.modules.get(vendor.name):
        yield module.owner
    for daemon in node.wanted:
        if daemon.operand.role == Role.DRIVER and (owner := vendor.owner_of(daemon.obj, node.resources)):
            yield owner


def _in_other_hands(node: NodeView) -> Iterator[Finding]:
    consequence = "It counts against its policy's budget, and rollouts wait for it"
    if node.taken:
        yield on(node, TAKEN_BY_ANOTHER, f"{node.marks[0].owner} has the node out of service. {consequence}")
    elif cordoned.obstacle(node) and not node.has_skip_taint:  # That cordon is our own, and no rollout waits for it.
        owner = node.cordon_kept_for or "whoever cordoned it"
        yield on(node, TAKEN_BY_ANOTHER, f"{owner} has the node out of service. {consequence}")
    elif node.activity:
        yield on(node, TAKEN_BY_ANOTHER, f"the node is out of service, because {node.activity}. {consequence}")
    if any(_hangs_on_claims(node, VENDORS[vendor]) for vendor in node.holders):
        text = "the vendor's own upgrader evicts no pod with a GPU claim, and hangs until those on the node have ended"
        yield on(node, HANGS_ON_CLAIMS, text)
    if not node.tolerates_cordon and cordoned.hides_jobs(node):
        text = (
            "Slurm drains only a cordoned node, and a cordon would unload this node's driver, so it waits for a gap "
            f"between jobs. Before the next driver change, add {objects.CORDON['key']} to driver.tolerations"
        )
        yield on(node, SLURM_CANNOT_DRAIN, text)


def _hangs_on_claims(node: NodeView, vendor: Vendor) -> bool:
    is_upgrading = vendor.activity(node.obj, node.resources) is not None
    return is_upgrading and any(node.claimed(pod, vendor) for pod in node.holders[vendor.name])


def _kured(fleet: Fleet) -> Iterator[Finding]:
    snapshot = fleet.snapshot
    for daemon_set in (snapshot.resources["DaemonSet"] | snapshot.outside["DaemonSet"]).values():
        spec, uid = daemon_set["spec"]["template"]["spec"], objects.uid(daemon_set)
        if not any("/kured" in f"/{container.get('image')}" for container in spec["containers"]):
            continue
        if nodes := [node for node in fleet.nodes if any(pod.owner and pod.owner.uid == uid for pod in node.workloads)]:
            text = (
                "kured drains and reboots the node, outside any policy's budget and even in mid-rollout. Keep it off "
                "GPU nodes, and ask gpuguard for their reboots, as with the annotation gpuguard.io/reboot-requested"
            )
            is_real = snapshot.trust.covers(daemon_set)  # Any team can name an image.
            kind = KURED if is_real else Kind(KURED.name, Level.ADVICE, KURED.check)
            yield Finding(kind, text, (_keep_off(daemon_set, nodes),), tuple(node.name for node in nodes))


def _keep_off(daemon_set: Obj, nodes: list[NodeView]) -> str:
    """The command that keeps a DaemonSet off GPU nodes like these."""
    labels = {key for node in nodes for vendor in node.vendors for key in vendor.presence_labels if key in node.labels}
    if not labels or "affinity" in daemon_set["spec"]["template"]["spec"]:  # The patch would replace its own terms.
        return helm_releases.edit(daemon_set)
    term = {"matchExpressions": [{"key": key, "operator": "DoesNotExist"} for key in sorted(labels)]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}
    return helm_releases.change(daemon_set, {"template": {"spec": {"affinity": affinity}}}, {"affinity": affinity})
