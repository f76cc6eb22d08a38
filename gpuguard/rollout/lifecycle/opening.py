"""When a rollout is opened, when a new target replaces it, and when its record is dropped."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gpuguard.api import durations
from gpuguard.api.record import Expedite, Outcome, OwnerRef, Phase, Rollout, RolloutSpec
from gpuguard.api.verdict_record import VerdictSpec
from gpuguard.basics import objects
from gpuguard.basics.objects import Obj
from gpuguard.cluster import diff
from gpuguard.cluster.snapshot import Snapshot
from gpuguard.rollout.drivers import needs
from gpuguard.rollout.drivers.base import Need
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.lifecycle import changes, origins, phases, undo, verdicts
from gpuguard.rollout.state import capacity, expedites, reboot_requests
from gpuguard.rollout.state.policies import Policy
from gpuguard.vendors import VENDORS
from gpuguard.vendors.base import Vendor

MAX_CHANGES = 20


@dataclass(frozen=True)
class Open:
    name: str
    spec: RolloutSpec


@dataclass(frozen=True)
class Close:
    """End a rollout whose target is no longer wanted. Its successor takes over the nodes in flight."""

    rollout: Rollout
    phase: Phase
    message: str
    successor: Rollout | None


class RolloutStore(ABC):
    """Keeps the GPURollouts of a snapshot, which shows each write as soon as it is made."""

    def __init__(self, snapshot: Snapshot, clock: Callable[[], float]) -> None:
        self.snapshot, self.clock = snapshot, clock

    @abstractmethod
    async def open(self, fleet: Fleet, move: Open) -> bool:
        """False if the cluster will not have it."""

    @abstractmethod
    async def save(self, fleet: Fleet, before: Rollout, after: Rollout) -> None: ...

    @abstractmethod
    async def store(self, name: str, verdict: VerdictSpec | None) -> None:
        """None deletes it."""

    async def open_and_close(self) -> float | None:
        """Open a rollout for each change that needs one, and close those whose target is no longer wanted.

        If the cluster will not have a new one, returns when to try again. Nodes in flight must come back meanwhile.
        """
        await self._store_verdicts()
        while move := next_move(fleet := Fleet(self.snapshot)):
            if isinstance(move, Close):
                await self._close(fleet, move)
            elif not await self.open(fleet, move):
                return self.clock() + durations.seconds(self.snapshot.settings.rollouts.retry_blocked)
        return None

    async def store_halt(self, before: Rollout, after: Rollout) -> None:
        """Call this before saving `after`: once anyone can see a halt, a backup has to hold it."""
        if after.status.halt and not before.status.halt:
            await self._store_verdicts(after)

    async def _store_verdicts(self, unsaved: Rollout | None = None) -> None:
        fleet = Fleet(self.snapshot, unsaved)
        stored, kept = verdicts.known(fleet).stored, verdicts.known(fleet).to_store()
        wanted = {name: undo.followed(fleet, verdict) for name, verdict in kept.items()}
        for name in {**stored, **wanted}:
            if stored.get(name) != wanted.get(name):
                await self.store(name, wanted.get(name))

    async def _close(self, fleet: Fleet, move: Close) -> None:
        if move.successor:
            await self.save(fleet, move.successor, inherit(move.successor, move.rollout))
        await self.save(fleet, move.rollout, phases.concluded(move.rollout, move.phase, move.message, self.clock()))


def next_move(fleet: Fleet) -> Open | Close | None:
    for policy in fleet.policies.values():
        for vendor, owner in fleet.snapshot.owners():
            if not needs.unsettled(owner, fleet.snapshot) and (move := _move(fleet, policy, vendor, owner)):
                return move
        if _has_new_requests(fleet, policy):
            return Open(next_name(fleet, policy, "reboot"), RolloutSpec(type="Reboot", policy=policy.name))
    return None


def inherit(successor: Rollout, predecessor: Rollout) -> Rollout:
    status = successor.status
    taken = {slot.node for slot in status.in_flight}
    slots = (slot.but(inherited=True) for slot in predecessor.status.in_flight if slot.node not in taken)
    return capacity.fitted(successor.with_status(in_flight=(*status.in_flight, *slots)))


def outcome(rollout: Rollout) -> Outcome:
    opened = objects.dig(rollout.obj, "metadata", "creationTimestamp", default="")
    return Outcome.model_validate(rollout.status.as_json()).but(opened_at=opened)


def expired(fleet: Fleet) -> Iterator[Rollout]:
    """The record of a failure stays while that stands: messages name it, and `retry` and `undo` need it."""
    failed = {each.rollout for each in verdicts.known(fleet).failures()}
    kept: Counter[str] = Counter()
    for rollout in reversed(fleet.rollouts):
        kept[rollout.spec.policy] += not rollout.is_active
        is_old = kept[rollout.spec.policy] > fleet.snapshot.settings.rollouts.history
        if is_old and not rollout.is_active and rollout.name not in failed:
            yield rollout


def _has_new_requests(fleet: Fleet, policy: Policy) -> bool:
    """One open rollout answers all of a policy's requests, whenever they come."""
    if any(each.answers_requests and each.spec.policy == policy.name for each in fleet.active):
        return False
    return any(reboot_requests.is_due(node) and not node.skipped for node in fleet.governed[policy.name])


def _move(fleet: Fleet, policy: Policy, vendor: Vendor, owner: Obj) -> Open | Close | None:
    reference, targets = OwnerRef.naming(owner), changes.targets_for(fleet, policy.name, vendor, owner)
    line = [each for each in fleet.rollouts if each.spec.policy == policy.name and each.spec.owner == reference]
    active = [each for each in line if each.is_active]
    if len(active) > 1:
        return _close(active[0], active[-1])
    if active and changes.is_wanted(fleet, active[0]):
        return None
    found = [
        need
        for node in fleet.governed[policy.name]
        for need in fleet.needs(node)
        if objects.uid(need.owner) == objects.uid(owner) and not node.skipped
    ]
    spec = RolloutSpec(policy=policy.name, vendor=vendor.name, owner=reference, targets=targets)
    if targets and (found or (active and active[0].status.in_flight) or _owes_a_soak(fleet, policy, spec, line)):
        spec = _related(fleet, owner, spec, line)
        changed = [need for need in found if spec.undone_targets is None or need.runs in spec.undone_targets]
        spec = origins.recalled(fleet, policy, spec) or _described(fleet, policy, owner, changed, spec)
        failed = verdicts.known(fleet).against(spec)
        repeats = failed.rollout if failed and not failed.is_open else ""  # An open one is retried instead.
        orders = _orders_taken_over(fleet, active[0]) if active and not spec.undoes else ()
        return Open(next_name(fleet, policy), spec.but(repeats=repeats, expedites=orders))
    return _close(active[0], None) if active else None


def _orders_taken_over(fleet: Fleet, earlier: Rollout) -> tuple[Expedite, ...]:
    """An urgent change stays urgent when it is corrected, but not when it is given up."""
    if earlier.spec.undo or not earlier.spec.expedites:
        return ()
    pool = fleet.governed[earlier.spec.policy]
    not_done = [node for node in pool if node.in_flight or not changes.is_met_on(node, earlier.spec)]
    return expedites.taken_over(earlier, not_done)


def _owes_a_soak(fleet: Fleet, policy: Policy, spec: RolloutSpec, line: list[Rollout]) -> bool:
    """Whether later pools await a proof from nodes that have the change already, with no record of how they got it."""
    if policy.spec.canary is None or any(each.is_active or changes.is_same(each.spec, spec) for each in line):
        return False
    later = (each for each in fleet.active if policy.name in fleet.earlier_pools(each.spec.policy))
    awaited = next((each for each in later if changes.is_same(each.spec, spec) and not each.spec.undoes), None)
    if awaited is None or any(each.policy == policy.name for each in verdicts.known(fleet).proofs(spec)):
        return False
    return any(changes.is_met_on(node, awaited.spec) for node in fleet.governed[policy.name] if not node.skipped)


def _close(rollout: Rollout, successor: Rollout | None) -> Close:
    phase = Phase.UNDONE if rollout.spec.undo else Phase.SUPERSEDED
    return Close(rollout, phase, f"continued by {successor.name}" if successor else "no node needs it now", successor)


def next_name(fleet: Fleet, policy: Policy, purpose: str = "") -> str:
    """Repeatable, so that a create whose answer was lost is not made twice."""
    prefix = policy.name[:200].rstrip(".-") + (f"-{purpose}-" if purpose else "-")
    taken = {
        *map(objects.name, fleet.snapshot.resources["GPURollout"].values()),
        *verdicts.known(fleet).rollout_names(),
    }
    numbers = (name.removeprefix(prefix) for name in taken)
    return f"{prefix}{max((int(number) for number in numbers if number.isdecimal()), default=0) + 1}"


def _related(fleet: Fleet, owner: Obj, spec: RolloutSpec, line: list[Rollout]) -> RolloutSpec:
    """`line` has the earlier rollouts for this policy and owner."""
    last = line[-1] if line else None
    spec = spec.but(supersedes=last.name if last and last.is_active else "")
    if last and last.spec.undoes and needs.same_targets(last.spec.targets, spec.targets):
        return spec.but(left_by=last.name)
    # One undo takes back the nodes of every policy that shares the vendor's resource.
    for failure in reversed(list(verdicts.known(fleet).failures())):
        undone = failure.verdict
        if undone.owner != spec.owner or not undo.has_led_to(failure, owner, spec.targets):
            continue
        was_here = (
            last and changes.is_same(last.spec, undone) and (last.is_active or last.status.updated or last.spec.undo)
        )
        if was_here or (not failure.evidence.returned and undo.is_left_under(fleet, spec.policy, undone)):
            failed = undo.failed_tries(fleet, spec.owner, failure.evidence.previous_targets)
            return spec.but(undoes=failure.rollout, undone_targets=tuple(sorted({*failure.evidence.brought, *failed})))
    return spec


def _described(fleet: Fleet, policy: Policy, owner: Obj, found: list[Need], spec: RolloutSpec) -> RolloutSpec:
    vendor = VENDORS[spec.vendor]
    running = Counter((need.daemon.key if need.daemon else objects.key(owner), need.runs) for need in found)
    previous_targets = dict(each for each, _ in reversed(running.most_common()))
    found = [need for need in found if need.is_driver] or found
    if not found:  # It exists only to finish the nodes in flight, or for a soak.
        return spec.but(to_version=needs.version(vendor, owner, fleet.snapshot) or next(iter(spec.targets.values())))
    commonest = Counter(need.runs for need in found).most_common(1)[0][0]
    need = next(need for need in found if need.runs == commonest)
    if need.daemon:
        differences = need.daemon.changes_since(need.revision)
        templates = (need.daemon.template_at(need.revision), need.daemon.template)
        old, new = map(vendor.driver_version, templates) if need.is_driver else ("", "")
    else:
        old, new = need.runs, spec.targets[objects.key(owner)]
        differences = diff.between(vendor.settings_for(owner, old), vendor.settings_for(owner, new))
    known = (each for each in reversed(policy.status.history) if each.owner == spec.owner)
    earlier = next((each for each in known if need.runs in each.targets.values()), None)
    previous = earlier.settings if earlier else None
    if previous and old and need.daemon:
        by_version = vendor.settings_for(owner | {"spec": previous}, old)
        previous = _as_they_ran(previous, by_version, need.daemon.template_at(need.revision))
    if previous is None and old not in ("", new) and (by_version := vendor.settings_for(owner, old)):
        previous = diff.mask(diff.merged(vendor.driver_settings(owner), by_version))
    return spec.but(
        from_version=old,
        to_version=new,
        changes=tuple(map(str, differences[:MAX_CHANGES])),
        previous_target=need.runs,
        previous_targets=previous_targets,
        previous_settings=previous,
        previous_operator=earlier.operator if earlier else "",
    )


def _as_they_ran(noted: Obj, by_version: Obj, template: Obj) -> Obj:
    """Settings that were noted while the operator lagged ask for a later driver than that of the template."""
    corrected = diff.merged(noted, by_version)
    images = " ".join(container.get("image", "") for container in template["spec"]["containers"])
    is_ahead = any(change.old and str(change.old) not in images for change in diff.between(noted, corrected))
    return corrected if is_ahead else noted
