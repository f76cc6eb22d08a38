"""Puts a rollout in a phase, with the conditions that follow from it."""

from collections.abc import Iterable, Sequence

from gpuguard.api.record import Condition, Phase, Rollout
from gpuguard.basics import objects
from gpuguard.rollout.state import capacity

DEADLINE_AT_RISK = "DeadlineAtRisk"


def concluded(rollout: Rollout, phase: Phase, message: str, now: float, deadline_risk: str = "") -> Rollout:
    generation = rollout.obj["metadata"].get("generation", 0)
    facts = {
        "Ready": phase.is_final,
        "Complete": phase == Phase.COMPLETE,
        "Progressing": phase in (Phase.PROGRESSING, Phase.WAITING),
        "Stalled": phase in (Phase.HALTED, Phase.BLOCKED),
        "Halted": phase == Phase.HALTED,
    }
    stated = [(kind, holds, phase.value, message if holds else "") for kind, holds in facts.items()]
    if rollout.status.deadline or deadline_risk:
        stated.append((DEADLINE_AT_RISK, bool(deadline_risk), phase.value, deadline_risk))
    rollout = rollout.with_status(
        phase=phase,
        message=message,
        observed_generation=generation,
        conditions=conditions(rollout.status.conditions, stated, generation, now),
    )
    if phase.is_final:
        stopped = rollout.status.withheld.running_at(0, now)
        rollout = rollout.with_status(finished_at=objects.timestamp(now), in_flight=(), withheld=stopped, hindrance="")
    return capacity.fitted(rollout)


def deadline_risk(rollout: Rollout) -> str:
    """Why it is set to miss its deadline, or the time by which it was expedited, as the controller last found."""
    holding = (each for each in rollout.status.conditions if each.status == "True")
    return next((each.message for each in holding if each.type == DEADLINE_AT_RISK), "")


def conditions(
    before: Sequence[Condition], stated: Iterable[tuple[str, bool, str, str]], generation: int, now: float
) -> tuple[Condition, ...]:
    """Conditions from (type, whether it holds, reason, message). One keeps its time until its status changes."""
    since = {(each.type, each.status == "True"): each.last_transition_time for each in before}
    return tuple(
        Condition(
            type=kind,
            status="True" if holds else "False",
            reason=reason,
            message=message,
            last_transition_time=since.get((kind, holds), objects.timestamp(now)),
            observed_generation=generation,
        )
        for kind, holds, reason, message in stated
    )
