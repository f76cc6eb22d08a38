"""Which drivers may be up. Replacing one that the cluster shows to run nowhere is a repair, and always passes."""

from basics import fields, objects
from basics.fields import Field
from basics.objects import Obj
from vendors.nvidia import operands
from vendors.nvidia.names import DRIVER_SWITCH, NVIDIA_DRIVER
from vendors.rules import Subject


def own_driver(obj: Obj) -> Field | None:
    """The settings of the driver whose DaemonSets this object owns."""
    spec = fields.spec_of(obj)
    if obj["kind"] == NVIDIA_DRIVER.kind:
        return spec
    driver = spec["driver"]
    return driver if driver["enabled"].flag(True) and not driver["useNvidiaDriverCRD"].flag() else None


def may_run(subject: Subject, switch: str = DRIVER_SWITCH) -> bool:
    """Whether the object may have pods up of the operand behind this deploy label."""
    return "DaemonSet" not in subject.cluster or bool(daemon_sets(subject, subject.old, switch))


def daemon_sets(subject: Subject, owner: Obj, switch: str = DRIVER_SWITCH) -> list[Obj]:
    owned = operands.owned_by(owner, subject.cluster)
    return [each for each in owned if switch in objects.node_selector(each) and _may_have_pods_up(each)]


def _may_have_pods_up(daemon_set: Obj) -> bool:
    status = daemon_set.get("status") or {}
    return bool(not status.get("observedGeneration") or status.get("numberReady") or status.get("numberMisscheduled"))
