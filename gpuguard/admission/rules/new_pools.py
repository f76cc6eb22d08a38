"""A new pool's DaemonSet has no earlier revision to pin, so a driver that has failed is refused as the pool is made."""

from collections.abc import Iterator

from gpuguard.api.verdict_record import State
from gpuguard.basics import objects
from gpuguard.basics.fields import Field
from gpuguard.basics.objects import Obj
from gpuguard.cluster.snapshot import VERDICT
from gpuguard.vendors import RULEBOOKS, vendor_of
from gpuguard.vendors.rules import Subject, Violation, at, rule


@rule(
    "new-pool-with-failed-driver",
    "deny",
    *(kind for book in RULEBOOKS.values() for kind in book.upgrader_kinds),
    finds="A new vendor resource asks for a driver version that has failed, or was undone, in another pool",
    consequence="all its nodes get that driver at once, with no canary or approval",
    fix="ask for the earlier version, or first lift the failure by retrying or approving the rollout that failed",
)
def new_pool_with_failed_driver(subject: Subject) -> Iterator[Violation]:
    vendor, identity = vendor_of(subject.obj), (subject.obj["kind"], objects.name(subject.obj))
    if vendor is None or subject.before:
        return
    for name, stored in subject.cluster.get(VERDICT, {}).items():
        verdict = stored["spec"]
        version, earlier = verdict.get("toVersion", ""), verdict.get("fromVersion", "")
        has_failed = (verdict.get("state"), verdict["vendor"]) == (State.FAILED, vendor.name)
        is_repair = identity == (verdict["owner"]["kind"], verdict["owner"]["name"])  # It was deleted, and comes back.
        if has_failed and earlier not in ("", version) and not is_repair:
            field = _holding(subject.spec, vendor.settings_for(subject.obj, version))
            if field:
                yield at(field, fix=f"ask for {earlier}, or first lift the failure in gpudriververdict/{name}")


def _holding(field: Field, setting: Obj) -> Field | None:
    """The field that has this one nested setting's value, if it does."""
    for key, value in setting.items():
        if isinstance(value, dict):
            return _holding(field[key], value)
        return field[key] if field[key].text() == value else None
    return None
