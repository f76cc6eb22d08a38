"""Promise 6: a node leaves a rollout as it entered it, but for what others have done meanwhile."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from gpuguard.sandbox.referee.record import (
    CORDONED_BY,
    FENCE_TAINT,
    FENCED,
    JOURNAL,
    STAGE,
    UPGRADE_TAINT,
    Breach,
    Record,
    Version,
    cordon_is_wanted,
    is_claimed,
)

_CORDON = "cordon"
_HAS_DRIVER_MANAGER = "label feature.node.kubernetes.io/pci-10de.present"
_DRIVER_VERSION = "label kmm.node.kubernetes.io/version-module."  # Changing it is the point of an AMD rollout.
_OWN_TAINTS = ("taint gpuguard.io/", f"taint {FENCE_TAINT}")
# Held labels are released whenever their time is up, and gpuguard's own marks also exist outside a visit.
_NOT_RESTORED = ("label feature.node.kubernetes.io/", "annotation gpuguard.io/", *_OWN_TAINTS)

Marks = dict[str, str]


@dataclass
class _Flight:
    before: Marks
    ours: set[tuple[str, str | None]] = field(default_factory=set)
    theirs: set[tuple[str, str | None]] = field(default_factory=set)

    def differences(self, after: Marks) -> Iterator[str]:
        for key in sorted({_CORDON} | {key for key, _ in self.ours}):
            was, now = self.before.get(key), after.get(key)
            if key.startswith(_NOT_RESTORED) or (key.startswith(_DRIVER_VERSION) and now):
                continue
            # A change that someone else made meanwhile stands. A driver manager's uncordon does not.
            by_manager = (key, now) == (_CORDON, None) and _HAS_DRIVER_MANAGER in self.before
            stands = (key, now) in self.theirs - self.ours and not by_manager
            if was != now and not stands:
                yield f"its {key} {_shown(now)} (before: {_shown(was)})"


def breaches(record: Record) -> Iterator[Breach]:
    flights: dict[str, _Flight] = {}
    for old, new in record.node_changes():
        if _in_flight(new) and not _in_flight(old) and record.by_gpuguard(new):
            flights[new.uid] = _Flight(_unfenced(old))
        if visit := flights.get(new.uid):
            before, after = _marks(old), _marks(new)
            changes = {(key, after.get(key)) for key in before | after if before.get(key) != after.get(key)}
            (visit.ours if record.by_gpuguard(new) else visit.theirs).update(changes)
            if (_CORDON, None) in changes and not record.by_gpuguard(new) and _journal(old) != _journal(new):
                visit.before.pop(_CORDON, None)  # Admission saw that its owner lifted it.
            if not _in_flight(new):
                del flights[new.uid]
                if cordon_is_wanted(old) or (_CORDON in after and is_claimed(old)):
                    visit.before[_CORDON] = "on"
                    visit.theirs.discard((_CORDON, None))
                for difference in visit.differences(after) if record.by_gpuguard(new) else ():
                    yield Breach(6, new.name, f"{new.name} was released with {difference}")


def lifted_cordons(record: Record) -> Iterator[Breach]:
    """Outside a visit gpuguard lifts only its own cordon, so that an administrator's drain of a fenced node stands."""
    theirs: set[str] = set()
    for old, new in record.node_changes():
        was, now = (_CORDON in _marks(each) for each in (old, new))
        if now and not was and not record.by_gpuguard(new):
            theirs.add(new.uid)
        elif was and not now and new.uid in theirs:
            theirs.remove(new.uid)
            if record.by_gpuguard(new) and not _in_flight(old):
                yield Breach(6, new.name, f"someone else's cordon of {new.name} was lifted")


def unfinished(record: Record) -> Iterator[Breach]:
    for node in {version.uid: version for version in record.versions if version.kind == "Node"}.values():
        ours = (f"label {STAGE}", f"annotation {JOURNAL}", "annotation gpuguard.io/fence", *_OWN_TAINTS)
        if not node.deleted and (left := [key for key in _marks(node) if key.startswith(ours)]):
            yield Breach(6, node.name, f"{node.name} still has the {' and the '.join(left)}")


def _journal(node: Version) -> str | None:
    return node.annotations.get(JOURNAL)


def _in_flight(node: Version) -> bool:
    return STAGE in node.labels or JOURNAL in node.annotations


def _marks(node: Version) -> Marks:
    spec = node.obj["spec"]
    return {
        **{f"label {key}": value for key, value in node.labels.items()},
        **{f"annotation {key}": value for key, value in node.annotations.items()},
        **{f"taint {taint['key']}:{taint['effect']}": taint.get("value", "") for taint in spec.get("taints", [])},
        **({_CORDON: "on"} if spec.get("unschedulable") else {}),
    }


def _unfenced(node: Version) -> Marks:
    """A fence is gpuguard's own, and goes with the visit that takes it over."""
    marks, taint = _marks(node), f"taint {UPGRADE_TAINT}:NoSchedule"
    if FENCED in node.annotations:
        is_tainted = marks.pop(taint, None) is not None or f"taint {FENCE_TAINT}:NoSchedule" in marks
        if not is_tainted or node.obj.get(CORDONED_BY) == ["gpuguard"]:
            marks.pop(_CORDON, None)
    return marks


def _shown(value: str | None) -> str:
    return "absent" if value is None else repr(value)
