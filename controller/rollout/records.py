"""Writes GPURollouts and the status of policies, and announces what changed in them."""

import logging

from gpuguard.api.record import Phase, Rollout
from gpuguard.api.verdict_record import State, VerdictSpec
from gpuguard.basics import objects
from gpuguard.cluster.snapshot import VERDICT
from gpuguard.controller.cluster.context import Context
from gpuguard.controller.rollout import notifications
from gpuguard.controller.rollout.history import History
from gpuguard.explain import policy_status
from gpuguard.kube import errors, resources
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.lifecycle import opening, phases
from gpuguard.rollout.lifecycle.opening import Open, RolloutStore

log = logging.getLogger(__name__)

_PURPOSES = {"Driver": "To finish the nodes in flight", "Reboot": "For the nodes that ask for a reboot"}
_TROUBLED = (Phase.BLOCKED, Phase.HALTED)
_REFUSALS = (400, 403, 404, 405, 422)  # The CRD is missing or being deleted, or someone's admission objects.


class Records(RolloutStore):
    def __init__(self, context: Context, history: History) -> None:
        super().__init__(context.snapshot, context.clock)
        self._context = context
        self._history = history
        self._notifier = notifications.Notifier(context)

    async def save(self, fleet: Fleet, before: Rollout, after: Rollout) -> None:
        """The write is conflict-checked, which keeps a deposed leader from spending the same budget."""
        after = await self._history.before_saving(before, after)
        if after.status == before.status:
            return
        await self.store_halt(before, after)
        obj = before.obj | {"status": after.status.as_json()}
        self._context.cluster.observe(await self._context.client.replace(resources.ROLLOUTS, obj, subresource="status"))
        self._announce(fleet, before, after)

    async def tidy(self, fleet: Fleet) -> None:
        context = self._context
        for policy in fleet.policies.values():
            status = policy_status.status(fleet, policy, context.clock())
            # Under an old CRD, any write would erase the policy's newer fields for good.
            if status != policy.status and not fleet.snapshot.crd_faults:
                obj = policy.obj | {"status": status.as_json()}
                context.cluster.observe(await context.client.replace(resources.POLICIES, obj, subresource="status"))
                for condition in set(status.conditions) - set(policy.status.conditions):
                    if (condition.type, condition.status) == ("Overlapping", "True"):
                        context.events.emit(policy.obj, "Overlapping", condition.message, warning=True)
        for rollout in (*fleet.rollouts, *fleet.toolkit_rollouts) if not fleet.snapshot.crd_faults else ():
            await self._seal(rollout)
        for rollout in opening.expired(fleet):
            await context.client.delete(resources.ROLLOUTS, rollout.name, uid=rollout.obj["metadata"]["uid"])

    async def _seal(self, rollout: Rollout) -> None:
        """Copy an ended record's outcome to its spec, where a backup keeps it, and back to a status that was lost."""
        context, obj = self._context, rollout.obj
        if rollout.is_active:
            return
        if rollout.spec.outcome is None:
            patch = {"spec": {"outcome": opening.outcome(rollout).as_json()}}
            obj = await context.patch(resources.ROLLOUTS, rollout.name, objects.unless_changed(obj, patch))
        if objects.dig(obj, "status", "observedGeneration") != obj["metadata"]["generation"]:
            status = rollout.status
            ended = objects.seconds(status.finished_at) or context.clock()
            status = phases.concluded(Rollout(obj, rollout.spec, status), status.phase, status.message, ended).status
            obj = obj | {"status": status.as_json()}
            context.cluster.observe(await context.client.replace(resources.ROLLOUTS, obj, subresource="status"))

    async def store(self, name: str, verdict: VerdictSpec | None) -> None:
        context, stored = self._context, self.snapshot.resources[VERDICT].get(name)
        if self.snapshot.crd_faults:  # An old schema would drop fields. The records say the same meanwhile.
            return
        try:
            if verdict is None:
                await context.client.delete(resources.VERDICTS, name, uid=objects.uid(stored or {}))
                return
            obj = (stored or {"metadata": {"name": name}}) | {"spec": verdict.as_json()}
            write = context.client.replace if stored else context.client.create
            written = context.cluster.observe(await write(resources.VERDICTS, obj))
        except errors.ApiError as error:
            if error.code not in _REFUSALS:
                raise
            log.warning("cannot store GPUDriverVerdict %s, so a backup lacks it: %s", name, error)
            return
        if verdict.state != objects.dig(stored, "spec", "state"):
            note = f"By the evidence of {verdict.evidence[-1].rollout}. See: kubectl describe gpudriververdict {name}"
            context.events.emit(written, verdict.state, note, warning=verdict.state == State.FAILED)

    async def open(self, fleet: Fleet, move: Open) -> bool:
        context, obj = self._context, {"metadata": {"name": move.name}, "spec": move.spec.as_json()}
        try:
            created = context.cluster.observe(await context.client.create(resources.ROLLOUTS, obj))
        except errors.ApiError as error:
            if error.code not in _REFUSALS:
                raise
            note = f"Cannot open GPURollout {move.name}: {error}. Run: kubectl get crd gpurollouts.gpuguard.io"
            if policy := fleet.policies.get(move.spec.policy):  # The record of a failure can outlast its policy.
                context.events.emit(policy.obj, "RolloutRefused", note, warning=True)
            return False
        context.events.emit(created, "Opened", "; ".join(move.spec.changes) or _PURPOSES[move.spec.type])
        return True

    def _announce(self, fleet: Fleet, before: Rollout, after: Rollout) -> None:
        old, new, events = before.status, after.status, self._context.events
        if new.phase != old.phase:
            events.emit(after.obj, new.phase, new.message, warning=new.phase in _TROUBLED)
            log.info("%s: %s", new.phase, new.message, extra={"rollout": after.name})
        were_true = {each.type for each in old.conditions if each.status == "True"}
        for each in new.conditions:
            if (each.type, each.status) == (phases.DEADLINE_AT_RISK, "True") and each.type not in were_true:
                events.emit(after.obj, each.type, each.message, warning=True)
        for blocked in set(new.blocked) - set(old.blocked):
            if node := fleet.snapshot.node(blocked.node):
                events.emit(node.obj, "Preflight", f"Blocked in {after.name}: {blocked.reason}", warning=True)
        target, text = fleet.spec_of(after).notifications, notifications.news(before, after)
        if target and text:
            self._notifier.post(target, after, text)
