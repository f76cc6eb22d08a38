"""Moving a restartable job: the note that pausing it leaves, and when it is resumed.

A job that is resumed at once lands on a node that is still to come, and is stopped a second time. So it stays paused
until upgraded nodes have room for it, but only for as long as a rollout is bringing more of them, and never past a
bound. All that this takes is in a note on the job itself. No rollout, policy or controller has to outlive the pause.

A team can write such a note too, and claim any room with it. So only the notes that this controller remembers writing
keep room from other teams' jobs. A restart forgets them, at the price that a job may be moved twice.
"""

import copy
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

import pydantic

from gpuguard.api.model import Model
from gpuguard.api.record import Rollout
from gpuguard.api.stage_table import STAGES
from gpuguard.basics import messages, objects, words
from gpuguard.basics.objects import Obj
from gpuguard.cluster import pauses, selectors, workloads
from gpuguard.cluster.nodes import NodeView
from gpuguard.cluster.pauses import Outline, Switch
from gpuguard.cluster.pods import Pod
from gpuguard.cluster.snapshot import Snapshot
from gpuguard.cluster.workloads import Restart
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.lifecycle import stop_reasons

MAX_PAUSED_SECONDS = 7200  # Enough for a job four times as wide as the budget, with a reboot in each visit.
TAKES_EFFECT_SECONDS = 120  # A job whose pods have not been asked to stop by then does not heed its switch.
KEEPS_ITS_ROOM_SECONDS = 60  # From resuming a job until the scheduler has placed its pods.
OVERDUE_SECONDS = 900  # Enough to pull a large image on a node that has never run it.
FORGOTTEN_SECONDS = 86400
CLOCK_SKEW_SECONDS = 300
MAX_SIZES = 8
USUAL_GPUS = 8  # For a node that offers its GPUs through DRA alone, where we do not count them.


class Note(Model):
    rollout: str = ""
    paused_at: int = 0
    group: str = ""
    """What its pods have in common, to tell when they have stopped."""
    pods: dict[int, int] = {}
    """By the number of GPUs that a pod needs, how many such pods it has."""
    resumed_at: int = 0


class Move(NamedTuple):
    job: Outline
    note: Note

    @property
    def is_ours_to_resume(self) -> bool:
        return self.job.is_paused and not self.job.is_paused_by_another and not self.note.resumed_at

    @property
    def resumes_by(self) -> float:
        return self.note.paused_at + MAX_PAUSED_SECONDS


class Act(Enum):
    RESUME = auto()
    FORGET = auto()


class Step(NamedTuple):
    move: Move
    act: Act
    why: str

    def patch(self, now: float) -> Obj:
        kind = self.move.job.switch.kind
        if self.act == Act.FORGET:
            return pauses.patch(kind, None)
        return pauses.patch(kind, _text(self.move.note.but(resumed_at=int(now))), paused=False)


def pausing_patch(switch: Switch, restart: Restart, rollout: Rollout, node: NodeView, now: float) -> Obj:
    sizes = Counter(node.gpus_held(pod) for pod in restart.switches[switch])
    note = Note(rollout=rollout.name, paused_at=int(now), group=restart.group, pods=dict(sizes.most_common(MAX_SIZES)))
    return pauses.patch(switch.kind, _text(note), paused=True)


def under_way(snapshot: Snapshot) -> list[Move]:
    """Oldest first. A note that cannot be read counts as long past its bound."""
    found = []
    for job in snapshot.moved.values():
        try:
            note = Note.model_validate_json(job.note)
        except pydantic.ValidationError:
            note = Note()
        numbers = (note.paused_at, note.resumed_at, *note.pods, *note.pods.values())
        found.append(Move(job, note if all(0 <= each < 2**33 for each in numbers) else Note()))
    return sorted(found, key=lambda move: (move.note.paused_at, move.job.switch))


def next_steps(fleet: Fleet, now: float, written: Mapping[Switch, str]) -> list[Step]:
    """The jobs to resume now, and then the notes that have served their purpose.

    `written` has the notes that are known to be ours. The others share what room those leave, each namespace by itself.
    """
    ours, doubtful = list[Move](), dict[str, list[Move]]()
    for move in under_way(fleet.snapshot):
        if written.get(move.job.switch) == move.job.note:
            ours.append(move)
        else:
            doubtful.setdefault(move.job.switch.namespace, []).append(move)
    rooms = {each.name: _Room(fleet, each) for each in fleet.active} if ours or doubtful else {}
    steps = _steps_sharing(fleet, ours, rooms, now)
    by_team = []
    for moves in doubtful.values():
        named = rooms.keys() & {move.note.rollout for move in moves}
        by_team.append(_steps_sharing(fleet, moves, {name: rooms[name].copy() for name in named}, now))
    # Teams take turns, as a pass makes only so many writes.
    steps += (step for turn in itertools.zip_longest(*by_team) for step in turn if step)
    return sorted(steps, key=lambda step: step.act != Act.RESUME)


def _steps_sharing(fleet: Fleet, moves: Sequence[Move], rooms: Mapping[str, "_Room"], now: float) -> list[Step]:
    """For jobs that take room from one another. `rooms` is by rollout."""
    steps = []
    for move in (each for each in moves if not each.is_ours_to_resume):
        since = now - move.note.resumed_at
        if not move.note.resumed_at:
            steps.append(Step(move, Act.FORGET, "someone else has set its switch"))
        elif _is_back(fleet, move) or not -CLOCK_SKEW_SECONDS < since < FORGOTTEN_SECONDS:
            steps.append(Step(move, Act.FORGET, "its move is over"))
        elif since < KEEPS_ITS_ROOM_SECONDS and (room := rooms.get(move.note.rollout)):
            placed = Counter(pod.gpus for pod in _new_pods(fleet, move) if pod.bound)
            room.take(Counter(move.note.pods) - placed)
    resumed = []
    for move in (each for each in moves if each.is_ours_to_resume):
        room = rooms.get(move.note.rollout)
        if not move.note.paused_at - CLOCK_SKEW_SECONDS < now < move.resumes_by:
            resumed.append(Step(move, Act.RESUME, "it has been paused for as long as a job may be"))
        elif is_stopping(fleet.snapshot, move, now):
            continue
        elif room and room.take(move.note.pods):
            resumed.append(Step(move, Act.RESUME, "upgraded nodes have room for it"))
        elif not (room and room.is_growing):
            resumed.append(Step(move, Act.RESUME, "no more upgraded nodes are on their way"))
    return resumed + steps


def is_stopping(snapshot: Snapshot, move: Move, now: float) -> bool:
    """Whether a pod may still be saving. Its successor would start from the checkpoint before."""
    return any(
        now < (pod.stop_by if pod.terminating else move.note.paused_at) + TAKES_EFFECT_SECONDS
        for pod in snapshot.workloads.group(move.note.group).pods
        if pod.namespace == move.job.switch.namespace
    )


def overdue(fleet: Fleet, now: float) -> Iterator[tuple[Move, str]]:
    """The jobs that should be running again and are not, each with what to tell of it."""
    for move in under_way(fleet.snapshot):
        switch, resumed_at = move.job.switch, move.note.resumed_at
        if move.is_ours_to_resume and now > move.resumes_by + CLOCK_SKEW_SECONDS:
            yield move, f"{switch} was paused for a move, and gpuguard has not been able to resume it"
        elif resumed_at and now > resumed_at + OVERDUE_SECONDS and not _is_back(fleet, move):
            yield (
                move,
                f"{switch} was moved, and has not come back since {objects.timestamp(resumed_at)}",
            )


def describe(switch: Switch) -> str:
    return f"kubectl describe {switch.resource.group_kind.lower()} -n {switch.namespace} {switch.name}"


def budget_refusal(pods: Sequence[Pod], budgets: Iterable[Obj], just_paused: Sequence[Pod]) -> str | None:
    """Pausing asks no disruption budget, and takes all of a job's pods at once. So each has to allow that many.

    A budget's status does not yet count the pods that were `just_paused`.
    """
    for budget in budgets:
        selector, status = budget["spec"].get("selector"), budget.get("status", {})
        if selector is None:
            continue
        covered = [pod for pod in (*pods, *just_paused) if pod.ready and selectors.matches(selector, pod.labels)]
        is_current = status.get("observedGeneration", 0) >= budget["metadata"].get("generation", 0)
        allowed = status.get("disruptionsAllowed", 0) if is_current else 0
        stopping = {pod.uid for pod in covered}
        if len(stopping) > allowed and any(pod.uid in stopping for pod in pods):
            return messages.run(
                f"the disruption budget {objects.name(budget)} allows {words.counted(allowed, 'pod')} to stop, "
                f"and moving the job of pod {pods[0].key} would make it {len(stopping)}",
                f"kubectl get pdb -n {objects.namespace(budget)}",
            )
    return None


def _text(note: Note) -> str:
    return note.model_dump_json(by_alias=True, exclude_defaults=True)


def _is_back(fleet: Fleet, move: Move) -> bool:
    pods = _new_pods(fleet, move)
    return bool(pods) and all(pod.phase == "Running" for pod in pods)


def _new_pods(fleet: Fleet, move: Move) -> Sequence[Pod]:
    """A RayJob's pods have a new name in common each time."""
    switch = move.job.switch
    same_group = fleet.snapshot.workloads.group(move.note.group).running
    return [pod for pod in same_group if pod.namespace == switch.namespace] or fleet.derived(_pods_of).get(switch, ())


def _pods_of(fleet: Fleet) -> Mapping[Switch, list[Pod]]:
    snapshot, found = fleet.snapshot, dict[Switch, list[Pod]]()
    namespaces = {job.switch.namespace for job in snapshot.moved.values()}
    for pod in (*snapshot.unscheduled, *(pod for node in fleet.nodes for pod in node.gpu_users)):
        if pod.namespace in namespaces and not (pod.finished or pod.terminating):
            chain = workloads.owners(snapshot.resources, pod) or []
            if switch := pauses.switch_of(snapshot.resources, chain, pod.queued_as):
                found.setdefault(switch, []).append(pod)
    return found


def _free_gpus(node: NodeView) -> int:
    return max((node.gpus_offered or USUAL_GPUS) - sum(map(node.gpus_held, node.gpu_users)), 0)


class _Room:
    """The free GPUs on the nodes that one rollout is done with."""

    def __init__(self, fleet: Fleet, rollout: Rollout) -> None:
        self._fleet, self._rollout = fleet, rollout
        self._free: Counter[int] | None = None  # By a number of free GPUs, how many nodes have it.
        working = any(not slot.failed for slot in rollout.status.in_flight)
        self.is_growing = working and not stop_reasons.find(fleet, rollout)

    def copy(self) -> "_Room":
        """What is taken from the copy stays free in this one."""
        self._left()
        return copy.copy(self)

    def take(self, pods: Mapping[int, int]) -> bool:
        """Set room aside for all of these pods, or for none."""
        free = self._left().copy()
        for gpus, count in sorted(pods.items(), reverse=True):
            while gpus and count:
                tightest = min((size for size, nodes in free.items() if nodes and size >= gpus), default=None)
                if tightest is None:
                    return False
                filled = min(count, free[tightest])
                free[tightest] -= filled
                free[tightest - gpus] += filled
                count -= filled
        self._free = free
        return True

    def _left(self) -> Counter[int]:
        if self._free is None:
            self._free = self._count()
        return self._free

    def _count(self) -> Counter[int]:
        """Where jobs queue, a node is refilled as it returns. A job that has nowhere worse to go joins them before."""
        fleet, rollout = self._fleet, self._rollout
        to_come = {node for each in fleet.active for node in fleet.pending(each)}
        nodes = fleet.governed.get(rollout.spec.policy, ())
        in_service = [node for node in nodes if not (node.outage or node.fenced or node.name in fleet.slots)]
        of_its_vendor = (node for node in in_service if rollout.spec.vendor in ("", *(v.name for v in node.vendors)))
        free = Counter(_free_gpus(node) for node in of_its_vendor if node not in to_come)
        is_contested = any(pod.gpus and not pod.finished for pod in fleet.snapshot.unscheduled)
        if is_contested and not any(_free_gpus(node) for node in in_service if node in to_come):
            begun = (slot for slot in rollout.status.in_flight if slot.stage in STAGES)
            nearly_back = (slot for slot in begun if STAGES[slot.stage].operands_run)
            free.update(slot.gpus for slot in nearly_back if not slot.given_back)
        return free
