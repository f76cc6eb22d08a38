"""One verdict for the fleet: a change that has failed, or was undone, under one policy has for all of them."""

from collections.abc import Iterator, Sequence

from policy.rollout import needs
from policy.rollout.record import Phase, Rollout, RolloutSpec


def is_same_change(one: RolloutSpec, other: RolloutSpec) -> bool:
    if one.type != "Driver" or (one.type, one.vendor) != (other.type, other.vendor):
        return False
    if one.owner == other.owner:  # The same version with other settings may be the remedy.
        return needs.same_targets(one.targets, other.targets)
    changes_version = all(each.to_version != each.from_version for each in (one, other))
    return changes_version and one.to_version == other.to_version


def standing(rollouts: Sequence[Rollout]) -> Iterator[Rollout]:
    """The rollouts whose verdict still holds, newest first. `rollouts` are oldest first."""
    successes: list[Rollout] = []
    for rollout in reversed(rollouts):
        if rollout.status.halt or rollout.spec.undo:
            overruled = any(is_same_change(each.spec, rollout.spec) for each in successes)
            if rollout.is_active or not overruled:
                yield rollout
        elif rollout.status.phase == Phase.COMPLETE and (rollout.spec.repeats or rollout.spec.undoes):
            successes.append(rollout)


def against(spec: RolloutSpec, rollouts: Sequence[Rollout]) -> Rollout | None:
    """The rollout in which this change failed or was undone. One that is still open counts first."""
    found = (each for each in standing(rollouts) if is_same_change(each.spec, spec))
    return max(found, key=lambda each: each.is_active, default=None)


def of_earlier_driver(rollout: Rollout, rollouts: Sequence[Rollout]) -> Rollout | None:
    """The rollout in which the driver that an undo would return to has failed."""
    spec = rollout.spec
    elsewhere = spec.but(to_version=spec.from_version, from_version=spec.to_version)
    for other in standing(rollouts):
        same_owner = other.spec.owner == spec.owner
        is_earlier = spec.previous_target in other.spec.targets.values()
        if other.status.halt and (is_earlier if same_owner else is_same_change(other.spec, elsewhere)):
            return other
    return None


def fate(rollout: Rollout) -> str:
    return "was undone" if rollout.spec.undo else "failed"
