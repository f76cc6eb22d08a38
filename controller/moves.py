"""Pauses the restartable jobs that a visit moves, and resumes them."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from http import HTTPStatus

import orjson

from gpuguard.api.record import Rollout
from gpuguard.basics import messages, objects, words
from gpuguard.basics.objects import Obj
from gpuguard.cluster import pauses
from gpuguard.cluster.nodes import NodeView
from gpuguard.cluster.pauses import Outline, Switch
from gpuguard.cluster.pods import Pod
from gpuguard.cluster.workloads import Restart
from gpuguard.controller.cluster.context import Context
from gpuguard.kube import calls, errors, resources
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.scheduler import moves
from gpuguard.rollout.scheduler.moves import Act, Step

log = logging.getLogger(__name__)

TRIES = 4
MAX_CONCURRENT = 16
MAX_STEPS_PER_PASS = 64
LOOK_AGAIN_SECONDS = 5  # A pod without a GPU wakes no pass when it stops.
LOOK_FOR_RETURNS_SECONDS = 60
BUDGET_LAG_SECONDS = 10  # From pausing a job until its disruption budget counts its pods as gone.
REST_SECONDS = 10
MAX_CAUSE = 400


class Refused(Exception):
    """A job may not be paused now. The argument says why."""


class Moves:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._one_at_a_time = asyncio.Lock()  # Two jobs must not both count on one budget's allowance.
        self._turn = asyncio.Semaphore(MAX_CONCURRENT)
        self._just_paused: list[tuple[float, Pod]] = []
        self._resting_until: dict[Switch, float] = {}  # The jobs whose last write was refused.
        self._named: set[Switch] = set()
        self._written: dict[Switch, str] = {}  # The notes that are known not to be forged.

    async def pause(self, restart: Restart, rollout: Rollout, node: NodeView) -> None:
        context = self._context
        async with self._one_at_a_time:
            now = context.clock()
            self._just_paused = [each for each in self._just_paused if 0 <= now - each[0] < BUDGET_LAG_SECONDS]
            others = [pod for _, pod in self._just_paused if pod.namespace == restart.pods[0].namespace]
            if reason := await refusal(context, restart, rollout, node, others):
                raise Refused(reason)
            for switch, pods in restart.switches.items():
                patch = moves.pausing_patch(switch, restart, rollout, node, now)
                if written := await _write(context, switch, patch, lambda job: not job.is_paused):
                    self._written[switch] = pauses.outline(written).note
                    self._just_paused += ((now, pod) for pod in pods)
                    note = (
                        f"Paused to move it off {node.name}, because it is marked restartable. It resumes when "
                        f"upgraded nodes have room, and by {objects.timestamp(now + moves.MAX_PAUSED_SECONDS)}"
                    )
                    context.events.emit(written, "Paused", note)
                    log.info("paused %s", switch, extra={"node": node.name})

    async def follow(self) -> float | None:
        """Resume the jobs that are due. Returns when to look again."""
        context, now = self._context, self._context.clock()
        self._resting_until = {job: until for job, until in self._resting_until.items() if now < until}
        fleet = Fleet(context.snapshot)
        noted = {job.switch for job in context.snapshot.moved.values()}
        self._written = {job: note for job, note in self._written.items() if job in noted}
        due = moves.next_steps(fleet, now, self._written)
        steps = [each for each in due if each.move.job.switch not in self._resting_until]
        self._name_the_overdue(fleet, now)
        await calls.together(map(self._carry_out, steps[:MAX_STEPS_PER_PASS]))
        if len(steps) > MAX_STEPS_PER_PASS:
            return now
        left = context.snapshot.moved.values()
        waits = (LOOK_AGAIN_SECONDS if job.is_paused else LOOK_FOR_RETURNS_SECONDS for job in left)
        return now + min(waits) if left else None

    async def _carry_out(self, step: Step) -> None:
        """One team's admission webhook must not keep another team's job paused."""
        context, job = self._context, step.move.job
        try:
            async with self._turn:
                written = await _write(context, job.switch, step.patch(context.clock()), job.__eq__)
        except errors.KubeError as error:
            self._resting_until[job.switch] = context.clock() + REST_SECONDS
            log.warning("cannot write to %s: %s", job.switch, error)
            return
        if written and step.act == Act.RESUME:
            if self._written.get(job.switch) == job.note:
                self._written[job.switch] = pauses.outline(written).note
            context.events.emit(written, "Resumed", f"Resumed, because {step.why}")
            log.info("resumed %s, because %s", job.switch, step.why)

    def _name_the_overdue(self, fleet: Fleet, now: float) -> None:
        overdue = {move.job.switch: text for move, text in moves.overdue(fleet, now)}
        for switch in overdue.keys() - self._named:
            metadata = {"name": switch.name, "namespace": switch.namespace, "uid": switch.uid}
            job = {"apiVersion": switch.resource.api_version, "kind": switch.kind, "metadata": metadata}
            self._context.events.emit(
                job, "NotBack", messages.run(overdue[switch], moves.describe(switch)), warning=True
            )
        self._named = set(overdue)


async def refusal(
    context: Context,
    restart: Restart,
    rollout: Rollout,
    node: NodeView,
    just_paused: Sequence[Pod] = (),
    *,
    dry_run: bool = True,
) -> str | None:
    """Why the job cannot be paused: its disruption budgets are asked, and then the API server, in a dry run."""
    known = context.snapshot.resources
    stored = (known[switch.kind].get(f"{switch.namespace}/{switch.name}") for switch in restart.switches)
    running = [each["pause"].switch for each in stored if each and not each["pause"].is_paused]
    if not running:
        return None
    budgets = await context.client.list(resources.DISRUPTION_BUDGETS, running[0].namespace)
    if reason := moves.budget_refusal(restart.pods, budgets, just_paused):
        return reason
    for switch in filter(restart.switches.__contains__, running if dry_run else ()):
        patch = moves.pausing_patch(switch, restart, rollout, node, context.clock())
        try:
            await context.client.patch(switch.resource, switch.name, patch, switch.namespace, dry_run=True)
        except errors.ApiError as error:
            if error.code not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                cause = words.clipped(str(error), MAX_CAUSE)
                return messages.run(f"{switch} cannot be paused: {cause}", moves.describe(switch))
    return None


async def resume_all(context: Context, say: Callable[[str], None], seconds: float) -> dict[Switch, str]:
    """For when no controller will run again. Jobs get up to `seconds` to save. Returns the failures, by job."""
    deadline, tries_left = time.monotonic() + seconds, TRIES
    failures: dict[Switch, str] = {}
    while tries_left and (left := [m for m in moves.under_way(context.snapshot) if m.job.switch not in failures]):
        is_late = time.monotonic() >= deadline
        tries_left -= is_late
        for move in left:
            job, resumes = move.job, move.is_ours_to_resume
            if resumes and not is_late and moves.is_stopping(context.snapshot, move, context.clock()):
                continue
            patch = pauses.patch(job.switch.kind, None, paused=False if resumes else None)
            try:
                if await _write(context, job.switch, patch, job.__eq__) and resumes:
                    say(f"Resumed {job.switch}.")
            except errors.ApiError as error:
                failures[job.switch] = words.clipped(str(error), MAX_CAUSE) if resumes else ""
        if context.snapshot.moved:
            await asyncio.sleep(0 if is_late else 1)
            await context.cluster.reload("Pod", *{job.switch.kind for job in context.snapshot.moved.values()})
    return {job: f"it could not be resumed: {cause}" for job, cause in failures.items() if cause}


def resuming_command(switch: Switch) -> str:
    patch = orjson.dumps(pauses.patch(switch.kind, None, paused=False)).decode()
    job = f"{switch.resource.group_kind.lower()} -n {switch.namespace} {switch.name}"
    return f"kubectl patch {job} --type merge -p '{patch}'"


async def _write(context: Context, switch: Switch, patch: Obj, applies: Callable[[Outline], bool]) -> Obj | None:
    """Patch the job if that still `applies` to it as the API server has it now. Its status changes often."""
    for tries_left in reversed(range(TRIES)):
        obj = await context.reread(switch.resource, switch.name, switch.namespace)
        if obj is None or objects.uid(obj) != switch.uid or not applies(pauses.outline(obj)):
            break
        with contextlib.suppress(errors.NotFound, *([errors.Conflict] if tries_left else [])):
            return await context.patch(
                switch.resource, switch.name, objects.unless_changed(obj, patch), switch.namespace
            )
    return None
