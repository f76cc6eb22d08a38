"""What a DeviceConfig's status, and the cluster where it is known, tell of its nodes and operands."""

from collections.abc import Iterator

from vendors import objects
from vendors.amd import names
from vendors.amd.rules import config
from vendors.fields import Field
from vendors.objects import Obj
from vendors.rules import Subject

_QUEUED = "Upgrade-Not-Started"
_DOWN = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
_CORDONED = "node.kubernetes.io/unschedulable"


def nodes(subject: Subject) -> list[Obj] | None:
    """The nodes that the DeviceConfig selects. None offline."""
    if "Node" not in subject.cluster:
        return None
    selector = subject.spec["selector"].mapping() or {names.PRESENCE_LABELS[0]: "true"}
    return [node for node in subject.cluster["Node"].values() if selector.items() <= objects.labels(node).items()]


def size(subject: Subject) -> int | None:
    """None if unknown, or if there is no node yet."""
    selected = nodes(subject)
    return len(_statuses(subject.obj) if selected is None else selected) or None


def loaded_version(node: Obj, device_config: Obj) -> str | None:
    """The version that the node is labelled with, if KMM reports a driver loaded there."""
    labels = objects.labels(node)
    owner = {"namespace": objects.namespace(device_config), "name": objects.name(device_config)}
    return labels.get(names.VERSION.format(**owner), "") if names.READY.format(**owner) in labels else None


def is_rollback(subject: Subject) -> bool:
    """Whether the version goes back to one that some node still runs."""
    version = config.version(subject.spec)
    if not version or version == config.version(subject.old_spec):
        return False
    images = (status["containerImage"].text() for status in _statuses(subject.old).values())
    labelled = (loaded_version(node, subject.obj) for node in nodes(subject) or ())
    return any(image.endswith(f"-{version}") for image in images) or version in labelled


def upgrading(subject: Subject) -> list[str]:
    """The nodes that AMD's upgrader has in flight or is about to take."""
    if not config.upgrade_policy(subject.old_spec).is_set:
        return []  # It leaves its last statuses behind when it is turned off.
    statuses = _statuses(subject.old)
    states = {name: status["status"].text() for name, status in statuses.items()}
    if in_flight := [name for name, state in states.items() if state in names.UPGRADING_STATES]:
        return sorted(in_flight)
    if any(state.endswith(("-Failed", "-Timed-Out")) for state in states.values()):
        return []  # Halted: the next change is the repair.
    queued = {name for name, state in states.items() if state == _QUEUED}
    old, version = Field((), subject.old), config.version(subject.old_spec)
    if version and old["status"]["observedGeneration"].number(0) < old["metadata"]["generation"].number(0):
        # The operator has yet to see the last write, which may have changed the version.
        images = {name: status["containerImage"].text() for name, status in statuses.items()}
        queued |= {name for name, image in images.items() if image and not image.endswith(f"-{version}")}
    skipped = (node for node in nodes(subject) or () if _has_taint(node, _CORDONED, *_DOWN))
    return sorted(queued - set(map(objects.name, skipped)))


def rolling(subject: Subject) -> Iterator[Obj]:
    """The operand DaemonSets whose pods may be pulling images, now or in a moment."""
    # A pod on a node that is down or has no driver is unavailable for that reason, and pulls nothing.
    explained = sum(_has_taint(n, *_DOWN) or loaded_version(n, subject.old) is None for n in nodes(subject) or ())
    for operand in config.OPERANDS:
        daemon_set = subject.cluster.get("DaemonSet", {}).get(f"{objects.key(subject.old)}-{operand.name}")
        if not daemon_set or not operand.is_on(subject.old_spec):
            continue
        status = daemon_set.get("status") or {}
        wanted = subject.old_spec[operand.section][operand.image].text()
        template = objects.dig(daemon_set, "spec", "template", "spec", default={})
        images = [container.get("image") for container in objects.containers(template)]
        outdated = (
            bool(wanted and images and wanted not in images)
            or status.get("observedGeneration", 0) < objects.dig(daemon_set, "metadata", "generation", default=0)
            or status.get("updatedNumberScheduled", 0) + explained < status.get("desiredNumberScheduled", 0)
        )
        rolls = objects.dig(daemon_set, "spec", "updateStrategy", "type") != "OnDelete"
        if (outdated and rolls) or status.get("numberUnavailable", 0) > explained:
            yield daemon_set


def _has_taint(node: Obj, *keys: str) -> bool:
    return any(taint["key"] in keys for taint in objects.taints(node))


def _statuses(device_config: Obj) -> dict[str, Field]:
    statuses = Field((), device_config)["status"]["nodeModuleStatus"]
    return {name: statuses[name] for name in statuses.mapping()}
