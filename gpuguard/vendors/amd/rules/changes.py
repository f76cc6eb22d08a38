"""Changes that race a reboot against an image pull, or take many nodes' drivers down together."""

from collections.abc import Iterator

from gpuguard.basics import objects, words
from gpuguard.basics.fields import Field
from gpuguard.vendors.amd import config, names
from gpuguard.vendors.amd.names import DEVICE_CONFIG
from gpuguard.vendors.amd.rules import fleet
from gpuguard.vendors.rules import Subject, Violation, at, defined_in, no_longer_tolerated, rule

_CORRUPTION = "a node can reboot while it unpacks an operand's image, which then fails with `exec format error`"
_ALWAYS_TOLERATED = (names.UPGRADE_TAINT["key"], names.PARTITION_TAINT_KEY, names.REMEDIATION_TAINT_KEY)


def _version_changes(subject: Subject) -> bool:
    return config.manages_driver(subject.old_spec) and config.version(subject.spec) != config.version(subject.old_spec)


def _pulls(subject: Subject) -> list[Field]:
    """The changed fields that start new operand pods at once."""
    old, new = subject.old_spec, subject.spec
    found = []
    for operand in config.OPERANDS:
        section = new[operand.section]
        if operand.is_on(new) and not operand.is_on(old):
            found.append(Field(section[operand.switch].path, True))
        elif operand.is_on(new) and operand.rolls(new):
            repaired = operand.tolerates_upgrade(old) and not operand.tolerates_upgrade(new)
            changed = operand.template_changes(old, new)
            found += [field for field in changed if not (repaired and field.path[-1] == operand.tolerations)]
    return found


def _wait_for_upgrade(subject: Subject) -> str:
    command = f"kubectl get {objects.kubectl_name(subject.obj)} -o jsonpath='{{.status.nodeModuleStatus}}'"
    return f"wait until `{command}` shows every node as Upgrade-Complete"


@rule(
    "amd-driver-and-operands-changed",
    "deny",
    DEVICE_CONFIG,
    finds="One write changes the driver version and an operand, while AMD's upgrader reboots nodes",
    consequence=f"the driver version changes in the same write, so {_CORRUPTION}",
    fix="change the operands first, wait until their pods are ready, then change the driver version",
    on_change=True,
)
def driver_and_operands_changed(subject: Subject) -> Iterator[Violation]:
    old, new = subject.old_spec, subject.spec
    if _version_changes(subject) and config.upgrader_reboots(new):
        yield from map(at, _pulls(subject))
        for operand in config.OPERANDS:
            if operand.is_on(old) and not operand.is_on(new):
                consequence = "the driver version changes in the same write, so operand changes race the reboots"
                yield at(new[operand.section][operand.switch], consequence=consequence)


@rule(
    "amd-operands-changed-mid-upgrade",
    "deny",
    DEVICE_CONFIG,
    finds="An operand changes while AMD's upgrader is rebooting nodes",
    consequence=_CORRUPTION,
    fix="wait until every node is Upgrade-Complete",
    on_change=True,
)
def operands_changed_mid_upgrade(subject: Subject) -> Iterator[Violation]:
    if not _version_changes(subject) and config.upgrader_reboots(subject.old_spec):
        pulls = _pulls(subject)
        if pulls and (nodes := fleet.upgrading(subject)):
            consequence = f"AMD's upgrader is at work on {words.some(nodes, 1)}, so {_CORRUPTION}"
            yield from (at(field, consequence=consequence, fix=_wait_for_upgrade(subject)) for field in pulls)


@rule(
    "amd-version-changed-mid-rollout",
    "deny",
    DEVICE_CONFIG,
    finds="The driver version changes while an operand's pods are still starting, and AMD's upgrader reboots nodes",
    consequence=_CORRUPTION,
    fix="wait until the operands' pods are ready",
    on_change=True,
)
def version_changed_mid_rollout(subject: Subject) -> Iterator[Violation]:
    if not (_version_changes(subject) and config.upgrader_reboots(subject.spec)):
        return
    if rolling := [objects.name(daemon_set) for daemon_set in fleet.rolling(subject)]:
        watch = f"kubectl get daemonsets -n {objects.namespace(subject.obj)}"
        yield at(
            subject.spec["driver"]["version"],
            consequence=f"pods of {words.some(rolling, 1)} are still starting, so {_CORRUPTION}",
            fix=f"wait until `{watch}` shows them up to date and available",
        )


@rule(
    "amd-version-changed-mid-upgrade",
    "deny",
    DEVICE_CONFIG,
    finds="The driver version changes while AMD's upgrader is at work, and not back to one that nodes still run",
    consequence="the upgrader forgets the nodes it has in flight and starts more, beyond its own limit",
    fix="wait until every node is Upgrade-Complete, or go back to a version that nodes still run",
    on_change=True,
)
def version_changed_mid_upgrade(subject: Subject) -> Iterator[Violation]:
    if _version_changes(subject) and config.upgrade_policy(subject.spec).is_set and (nodes := fleet.upgrading(subject)):
        yield at(
            subject.spec["driver"]["version"],
            consequence=f"AMD's upgrader forgets that it is at work on {words.some(nodes, 1)}, and exceeds its budget",
            fix=f"{_wait_for_upgrade(subject)}, or go back to a version that nodes still run",
        )


@rule(
    "amd-driver-reloaded-everywhere",
    "deny",
    DEVICE_CONFIG,
    finds="The driver's `image`, `driverType`, `kernelModuleConfig` or `imageRegistryTLS` changes at the same version, "
    "while nodes run that version",
    consequence="KMM reloads the driver on all nodes at once, with no drain",
    fix="change it together with driver.version, so that nodes take it in turn",
    on_change=True,
)
def driver_reloaded_everywhere(subject: Subject) -> Iterator[Violation]:
    old, new = subject.old_spec, subject.spec
    if not (config.manages_driver(old) and config.manages_driver(new)) or _version_changes(subject):
        return
    for key in ("image", "driverType", "kernelModuleConfig", "imageRegistryTLS"):
        if config.differs(old["driver"][key], new["driver"][key]) and _version_may_run(subject):
            yield at(new["driver"][key])


def _version_may_run(subject: Subject) -> bool:
    """False only when the cluster shows that no node has this version loaded. The change is then a repair."""
    nodes, version = fleet.nodes(subject), config.version(subject.spec)
    loaded = {fleet.loaded_version(node, subject.obj) for node in nodes or ()} - {None}
    return nodes is None or (version in loaded if version else bool(loaded))


@rule(
    "amd-driver-nodes-dropped",
    "deny",
    DEVICE_CONFIG,
    finds="`selector` no longer selects nodes that run the driver",
    consequence="KMM unloads the driver on those nodes at once, with no drain",
    fix="label those nodes to match it first, and take each one's label off once it is empty",
    on_change=True,
)
def driver_nodes_dropped(subject: Subject) -> Iterator[Violation]:
    old, new = subject.old_spec, subject.spec
    if not config.manages_driver(old) or fleet.selector(new).items() <= fleet.selector(old).items():
        return
    nodes = fleet.nodes(Subject(subject.old, {}, subject.cluster))
    loaded = (node for node in nodes or () if fleet.loaded_version(node, subject.old) is not None)
    if dropped := sorted(objects.name(node) for node in loaded if not fleet.selects(new, node)):
        yield at(new["selector"], consequence=f"KMM unloads the driver on {words.some(dropped)} at once, with no drain")
    elif nodes is None:
        yield at(new["selector"])


@rule(
    "amd-driver-toleration-dropped",
    "deny",
    DEVICE_CONFIG,
    finds="`driver.tolerations` no longer covers a taint or a cordon of a node that runs the driver",
    consequence="KMM unloads the driver on those nodes at once, with no drain",
    fix="keep the toleration until those nodes are empty, or have lost the taint",
    on_change=True,
)
def driver_toleration_dropped(subject: Subject) -> Iterator[Violation]:
    was, now = (spec["driver"]["tolerations"] for spec in (subject.old_spec, subject.spec))
    taints = (
        (objects.name(node), taint)
        for node in fleet.nodes(subject) or ()
        if fleet.loaded_version(node, subject.old) is not None
        for taint in objects.barring_taints(node)
        if taint["key"] not in _ALWAYS_TOLERATED
    )
    if config.manages_driver(subject.spec) and (lost := no_longer_tolerated(was, now, taints)):
        yield at(now, consequence=f"KMM unloads the driver on {words.some(lost)} at once, with no drain")


RULES = defined_in(globals())
