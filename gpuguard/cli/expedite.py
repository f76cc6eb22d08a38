"""gpuguard rollout expedite"""

import contextlib
from collections.abc import Iterator
from datetime import datetime

from gpuguard.api import durations, schemas
from gpuguard.api.record import Phase, Rollout
from gpuguard.basics import messages, objects
from gpuguard.basics.words import counted
from gpuguard.cli import common
from gpuguard.controller.cluster.context import Context
from gpuguard.explain import expedite
from gpuguard.kube import resources
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.scheduler import schedule
from gpuguard.rollout.state import capacity

MAX_LISTED = 20
MAX_AHEAD_SECONDS = 366 * 86400


def finish_time(text: str, now: float) -> float:
    by = None
    with contextlib.suppress(ValueError):
        by = now + durations.seconds(text)
    with contextlib.suppress(ValueError):
        by = moment.timestamp() if (moment := datetime.fromisoformat(text)).tzinfo else None
    if by is None:
        common.fail("--by takes a span, such as 12h, or a time with its zone, such as 2030-01-31T18:00:00Z", 2)
    if not now < by <= now + MAX_AHEAD_SECONDS:
        common.fail("--by must lie in the future, and within a year", 2)
    return by


async def order(
    context: Context, rollout: Rollout, by: float, selector: str | None, *, early: bool, yes: bool, dry_run: bool
) -> None:
    fleet, chosen = Fleet(context.snapshot), None
    if selector is not None:
        matching = {objects.name(node) for node in await context.client.list(resources.NODES, labels=selector)}
        chosen = [node for node in fleet.pending(rollout) if node.name in matching]
        if not chosen:
            common.fail(f"no node that {rollout.name} has still to start matches {selector}")
    elif not (fleet.pending(rollout) or fleet.taken_by(rollout)):
        common.fail(messages.run(f"{rollout.name} has no node to expedite at the moment", "gpuguard status"))
    found = expedite.preview(fleet, rollout, chosen, by, context.clock(), early=early)
    added = [each.as_json() for each in found.expedites]
    if capacity.size(added) > capacity.room(rollout) // 2:  # The rest is for its slots.
        common.fail("the rollout's record has no room for so many nodes. Use --cancel first, or a narrower --selector")
    count = len(chosen or fleet.pending(rollout))
    common.say(f"gpurollout/{rollout.name}: {counted(count, 'node')} to finish by {objects.timestamp(by)}")
    common.say(*described(fleet, rollout, found, early=early))
    if dry_run:
        common.say("Nothing was written.")
        return
    if not yes:
        if not common.is_at_a_terminal():
            common.fail("nothing was written, as there is no terminal at which to ask. To go ahead, add --yes")
        common.confirm("Expedite it?")

    # The status changes all the time, so the version that was previewed is no use as a precondition.
    live = await context.client.find(resources.ROLLOUTS, rollout.name)
    if not live or not Rollout.read(live).is_active or Rollout.read(live).spec.expedites != rollout.spec.expedites:
        common.fail(f"{rollout.name} has changed since this preview, so nothing was written. Run the command again")
    spec = {"expedites": [*(each.as_json() for each in rollout.spec.expedites), *added]}
    patch = {"metadata": {"uid": objects.uid(rollout.obj)}, "spec": spec}
    written = await context.client.patch(resources.ROLLOUTS, rollout.name, patch)
    if not written["spec"].get("expedites"):
        common.fail(messages.run("the cluster's CRD is too old to store this", schemas.APPLY))
    common.say(f"gpurollout/{rollout.name} expedited. " + common.FOLLOW)


async def cancel(context: Context, rollout: Rollout, *, dry_run: bool) -> None:
    if dry_run:
        common.say(f"gpurollout/{rollout.name} would follow its policy again. Nothing was written.")
        return
    spec = {"expedites": [], "expeditesCancelled": rollout.spec.expedites_cancelled + 1}
    await context.client.patch(resources.ROLLOUTS, rollout.name, {"spec": spec})
    common.say(f"gpurollout/{rollout.name} follows its policy again")


def described(fleet: Fleet, rollout: Rollout, found: expedite.Preview, *, early: bool) -> Iterator[str]:
    yield f"Jobs are told now, and are waited for until {objects.timestamp(found.cut_off)} at the latest."
    lost = sum(each.gpu_seconds for each in found.losses) / 3600
    yield f"Killed, unless they end sooner: {counted(len(found.losses), 'job')}, after {lost:,.1f} GPU-hours"
    yield from map(_loss, found.losses[:MAX_LISTED])
    if len(found.losses) > MAX_LISTED:
        yield f"  and {len(found.losses) - MAX_LISTED:,} more"
    if found.early_nodes:
        yield (
            f"On {counted(found.early_nodes, 'node')}, every job states an end beyond the finish. "
            f"{'--early stops' if early else 'Add --early to stop'} those in "
            f"{durations.describe(expedite.EARLY_NOTICE_SECONDS)}, which saves {found.saving / 3600:,.1f} GPU-hours."
        )
    gates = schedule.gates_of(fleet, rollout)
    if found.in_the_way:
        yield "It can be hurried, but as things stand it cannot finish by then:"
        yield from ("  - " + reason for reason in found.in_the_way)
    elif gates:
        yield "It can finish by then only if its gates are open."
    else:
        yield "It can finish by then."
    if gates:
        yield f"No node starts while a gate is closed, or while {gates.prometheus} does not answer."
        if rollout.status.phase == Phase.WAITING:
            yield "Its status now: " + rollout.status.message


def _loss(loss: expedite.Loss) -> str:
    facts = [counted(loss.gpus, "GPU"), f"{loss.gpu_seconds / 3600:,.1f} GPU-hours"]
    if not loss.is_brought_forward:
        facts.append("no sooner than it would be anyway")
    else:
        facts.append(f"notice cut by {durations.describe(loss.notice_cut)}" if loss.notice_cut else "full notice")
    if loss.needed_until:
        facts.append(f"its owner needs it until {objects.timestamp(loss.needed_until)}")
    return f"  {loss.job}: {', '.join(facts)}"
