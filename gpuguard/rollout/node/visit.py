"""A node in flight at one moment: the facts that its stages ask about, and the moves that they share."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from operator import attrgetter

from propcache import cached_property

from gpuguard.api import durations
from gpuguard.api.names import Task
from gpuguard.api.record import Stage
from gpuguard.api.stage_table import STAGES, Traits
from gpuguard.basics import messages
from gpuguard.cluster.nodes import NodeView
from gpuguard.cluster.pods import Pod
from gpuguard.rollout import drivers
from gpuguard.rollout.drain import drain
from gpuguard.rollout.drain.treatment import NEVER
from gpuguard.rollout.drivers.base import NodeDriver
from gpuguard.rollout.state.journal import Edit, Journal
from gpuguard.rollout.state.steps import Delete, Instructions, Step, Wait, Write

NOT_READY = "the node is not ready"


@dataclass(frozen=True)
class Visit:
    node: NodeView
    journal: Journal
    instructions: Instructions
    now: float

    def step_to_let_operands_in(self) -> Step | None:
        """Where the driver is a pod, the taint that kept operands off would keep it off too."""
        edit = self.edit.untaint(*(vendor.taint["key"] for vendor in self.journal.involved if vendor.cordons))
        return Write(edit.patch()) if edit != self.edit else None

    def end_tasks(self, kinds: Collection[Task], *, finished: bool = True) -> Step | None:
        tasks = [pod for pod in self.node.tasks if pod.task in kinds and (finished or not pod.finished)]
        if live := tuple(pod for pod in tasks if not pod.terminating):
            return Delete(live, "its work is over")
        # One that may still run could reboot the node, or remove a live readiness file.
        running = [pod for pod in tasks if not pod.finished and not self.journal.failed]
        return self._wait_for_tasks(running) if running else None

    def _wait_for_tasks(self, running: list[Pod]) -> Step:
        """Only a kubelet can end a pod, so on a dead node this wait needs a limit even where the stage has none."""
        reason = f"waiting for {drain.listed(running)} to stop" if self.node.ready else NOT_READY
        if self.deadline is not None:
            return Wait(reason)
        grace_ends = max(self.counting_from, *(pod.stop_by for pod in running))
        limit = grace_ends + durations.seconds(self.instructions.policy.failures.timeouts.stop_operands)
        return Wait(reason, limit) if self.now < limit else self.fail(f"{self.journal.stage} timed out: {reason}")

    def give_back(self, reason: str, *, passed_over: bool = False, kept_by: str = "") -> Write:
        """`kept_by` is the namespace of the pod for which jobs were evicted in vain."""
        if self.unloaded:  # There is no way back to the old module.
            edit = self.edit.note(passed_over=passed_over)
            return self.enter(Stage.LOAD, f"Loading the driver at once: {reason}", edit)
        kind = messages.kind_of(reason).value if passed_over else None
        edit = self.edit.note(reason=reason, reason_kind=kind, passed_over=passed_over, kept_by=kept_by)
        was_changed = self.journal.stopped or Task.AFTER_DRAIN in self.journal.hooks_done
        return self.enter(Stage.LOAD if was_changed else Stage.RELEASE, f"Standing down: {reason}", edit)

    def give_up(self, reason: str) -> Write:
        """Give the node back or fail it, as is safe in this stage."""
        return self.give_back(reason, passed_over=True) if self.traits.harmless else self.fail(reason)

    def fail(self, reason: str) -> Write:
        edit = isolated(self.edit, tainted=True).note(reason=reason, passed_over=False).enter(Stage.FAILED, self.now)
        note = f"{reason}. The node stays isolated. For the ways on: gpuguard why {self.node.name}"
        return Write(edit.patch(), Stage.FAILED, note)

    def enter(self, stage: Stage, note: str = "", edit: Edit | None = None) -> Write:
        reason = stage if note and stage != Stage.RELEASE else ""
        return Write((edit or self.edit).enter(stage, self.now).patch(), reason, note)

    def driver_step(self, ask: Callable[[NodeDriver], Step | None]) -> Step | None:
        """The first step that one of the node's drivers has."""
        return next(filter(None, map(ask, self.drivers)), None)

    def task(self, task: Task) -> Pod | None:
        return next((pod for pod in self.node.tasks if pod.task == task), None)

    @property
    def hook(self) -> Pod | None:
        """The pod of this stage's hook. An earlier attempt's may still be on its way out."""
        pods = (pod for pod in self.node.tasks if pod.task == self.traits.hook)
        if self.journal.hook_pod:
            return next((pod for pod in pods if pod.uid == self.journal.hook_pod), None)
        return next((pod for pod in pods if not pod.terminating), None)

    @property
    def traits(self) -> Traits:
        return STAGES[self.journal.stage]

    @property
    def drivers(self) -> list[NodeDriver]:
        return [driver for driver in drivers.on_node(self.node) if driver.is_part_of(self.journal)]

    @property
    def unloaded(self) -> bool:
        return any(driver.is_gone_for_good(self.journal) for driver in self.drivers)

    @property
    def rebooted(self) -> bool:
        """In the journal's attempt. The slot of a later one may have been made after the reboot."""
        slot = self.instructions.slot
        return self.node.boot_id != (slot if slot and slot.attempt <= self.journal.attempt else self.journal).boot_id

    @property
    def may_be_rebooting(self) -> bool:
        in_stage = self.journal.stage == Stage.REBOOT and self.task(Task.REBOOT) is not None
        return in_stage and not (self.rebooted and self.node.ready)

    @property
    def wants_reboot(self) -> bool:
        return self.instructions.slot is not None and self.instructions.slot.reboot and not self.rebooted

    @property
    def will_reboot(self) -> bool:
        return self.wants_reboot and not self.instructions.window_closed

    @property
    def reboot_missed(self) -> str | None:
        """Set when the node should go back as it was. One whose old driver is gone goes on, and reboots later."""
        intact = self.journal.attempt == 1 and not self.unloaded
        return (
            "the maintenance window closed"
            if self.wants_reboot and self.instructions.window_closed and intact
            else None
        )

    @property
    def reason_to_stop(self) -> str | None:
        return self.instructions.stop_reason or self.reboot_missed

    @property
    def counting_from(self) -> float:
        return max(self.journal.since, self.instructions.awake_since)

    @cached_property
    def deadline(self) -> float | None:
        if self.traits.hook:
            return self.counting_from + (self.journal.hook_seconds or 0)
        if not self.traits.timeout:
            return None
        return self.counting_from + durations.seconds(attrgetter(self.traits.timeout)(self.instructions.policy))

    @cached_property
    def drain(self) -> drain.NodeDrain:
        journal, instructions = self.journal, self.instructions
        isolated_at = journal.started if journal.newest_pod is None else journal.newest_pod + 1
        has_begun = journal.evicting_since is not None or journal.stopped
        terms = instructions.terms._replace(fenced_since=journal.waiting_since or NEVER, is_being_emptied=has_begun)
        return drain.NodeDrain(
            self.node, journal.involved, self.wants_reboot, terms, instructions.site, isolated_at
        ).shared()

    @cached_property
    def edit(self) -> Edit:
        return Edit.begin(self.node, self.journal)


def isolated(edit: Edit, *, tainted: bool) -> Edit:
    for vendor in edit.journal.involved:
        if vendor.cordons:
            edit = edit.cordon()
        elif tainted:
            edit = edit.taint(vendor.taint)
    return edit
