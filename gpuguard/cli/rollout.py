"""gpuguard rollout pause|resume|approve|retry|undo|expedite|skip"""

import time
from collections.abc import Awaitable, Callable
from typing import Annotated

import typer

from gpuguard.api.record import Phase, Rollout
from gpuguard.basics import helm_releases, messages, objects, words
from gpuguard.basics.objects import Obj
from gpuguard.cli import common, expedite, installed, skip, toolkit
from gpuguard.cli.views import commands
from gpuguard.cluster import diff
from gpuguard.controller.cluster.context import Context
from gpuguard.controller.rollout import undo
from gpuguard.kube import resources
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.lifecycle import changes, stop_reasons, verdicts
from gpuguard.rollout.lifecycle.undo import CannotUndo, is_overwritten, pools
from gpuguard.rollout.state import windows
from gpuguard.vendors import VENDORS

app = typer.Typer(no_args_is_help=True, help="Steer a staged rollout.")

Name = Annotated[
    str | None, typer.Argument(metavar="NAME", help="A GPURollout or its policy. Needed only if several fit.")
]
Action = Callable[[Context, str | None], Awaitable[None]]


def _command(action: Action) -> Action:
    def run(
        name: Name = None,
        namespace: installed.Namespace = None,
        kubeconfig: common.Kubeconfig = None,
        context: common.KubeContext = None,
    ) -> None:
        installed.run(lambda found: action(found, name), namespace, kubeconfig, context)

    app.command(action.__name__.lstrip("_"), help=action.__doc__)(run)
    return action


@_command
async def _pause(context: Context, name: str | None) -> None:
    """Start no more nodes. Those whose driver is still untouched return to service. Without a name: every policy."""
    for policy in _policies(context, name):
        await context.client.patch(resources.POLICIES, policy, {"spec": {"paused": True}})
        common.say(messages.offer(f"gpurolloutpolicy/{policy} paused. To go on", f"gpuguard rollout resume {policy}"))


@_command
async def _resume(context: Context, name: str | None) -> None:
    """Go on after a pause."""
    paused = [policy for policy in _policies(context, name) if Fleet(context.snapshot).policies[policy].spec.paused]
    if not paused:
        common.fail(messages.run("nothing is paused", "gpuguard status"))
    if len(paused) > 1:
        common.fail(f"name one of: {', '.join(paused)}")
    await context.client.patch(resources.POLICIES, paused[0], {"spec": {"paused": False}})
    common.say(f"gpurolloutpolicy/{paused[0]} resumed")


@_command
async def _approve(context: Context, name: str | None) -> None:
    """Let a rollout that awaits approval begin."""
    fleet = Fleet(context.snapshot)
    waiting = [
        r
        for r in fleet.active
        if r.spec.type == "Driver" and (not r.spec.approved or stop_reasons.failure_against(fleet, r))
    ]
    waiting += toolkit.to_approve(fleet, name)
    rollout = _one([r for r in waiting if name or r.status.phase == Phase.AWAITING_APPROVAL], name, "awaits approval")
    await toolkit.approve_along(context, fleet, rollout)
    failed = stop_reasons.failure_against(fleet, rollout) if rollout.spec.type == "Driver" else None
    overruled = {"repeats": failed.rollout} if failed and not failed.is_open else {}
    await context.client.patch(resources.ROLLOUTS, rollout.name, {"spec": {"approved": True} | overruled})
    common.say(f"gpurollout/{rollout.name} approved", *(f"  {change}" for change in rollout.spec.changes))


@_command
async def _retry(context: Context, name: str | None) -> None:
    """Lift a halt, and try failed and blocked nodes again."""
    fleet = Fleet(context.snapshot)
    failed = {each.rollout for each in verdicts.known(fleet).failures()}
    # By its own name, one that has ended can be retried too: that lifts its verdict.
    stuck = [each for each in fleet.active if _is_stuck(each) or each.name in failed]
    stuck += [each for each in fleet.rollouts if not each.is_active and each.name == name and name in failed]
    rollout = _one([*stuck, *toolkit.to_retry(fleet, name)], name, "has anything to retry")
    await toolkit.retry_others(context, fleet, rollout)
    spec = {"retries": rollout.spec.retries + 1, "undo": False}
    await context.client.patch(resources.ROLLOUTS, rollout.name, {"spec": spec})
    common.say(f"gpurollout/{rollout.name} retried. " + common.FOLLOW)


def _is_stuck(rollout: Rollout) -> bool:
    status = rollout.status
    return any((status.halt, status.failed, status.passed_over, status.passed_over_digests, rollout.spec.undo))


@app.command("expedite")
def _expedite_command(
    name: Name = None,
    by: Annotated[str | None, typer.Option(metavar="TIME", help="A span such as 12h, or an RFC 3339 time.")] = None,
    selector: Annotated[
        str | None, typer.Option("--selector", "-l", metavar="LABELS", help="Only the nodes that it selects.")
    ] = None,
    early: Annotated[bool, typer.Option("--early", help="Stop jobs soon that state an end beyond TIME.")] = False,
    cancel: Annotated[bool, typer.Option("--cancel", help="Take back every expedite of the rollout.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what it would do, and write nothing.")] = False,
    yes: common.Yes = False,
    namespace: installed.Namespace = None,
    kubeconfig: common.Kubeconfig = None,
    context: common.KubeContext = None,
) -> None:
    """Have a rollout, or some of its nodes, finish by a time. Shows the jobs that this kills, and asks."""
    if cancel == (by is not None) or (cancel and (selector is not None or early)):
        common.fail("give --by TIME, or --cancel by itself", 2)
    if selector is not None and not selector.strip():
        common.fail("--selector is empty. To expedite every node, leave it out", 2)
    finish = None if by is None else expedite.finish_time(by, time.time())

    async def run(found: Context) -> None:
        active = Fleet(found.snapshot).active
        if finish is None:
            rollout = _one([each for each in active if each.spec.expedites], name, "is expedited")
            await expedite.cancel(found, rollout, dry_run=dry_run)
        else:
            rollout = _one(active, name, "is under way")
            await expedite.order(found, rollout, finish, selector, early=early, yes=yes, dry_run=dry_run)

    installed.run(run, namespace, kubeconfig, context)


@app.command("skip")
def _skip_command(
    node: Annotated[str, typer.Argument(metavar="NODE", help="A node that has failed in a rollout.")],
    namespace: installed.Namespace = None,
    kubeconfig: common.Kubeconfig = None,
    context: common.KubeContext = None,
) -> None:
    """Hand a failed node to the hardware team. It stays cordoned, and the rest go on."""
    installed.run(lambda found: skip.hand_over(found, node), namespace, kubeconfig, context)


@app.command("undo")
def _undo_command(
    name: Name = None,
    force: Annotated[
        bool, typer.Option("--force", help="Even to a driver that has failed, or under another operator version.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what it would do, and write nothing.")] = False,
    namespace: installed.Namespace = None,
    kubeconfig: common.Kubeconfig = None,
    context: common.KubeContext = None,
) -> None:
    """Write the previous driver settings back to the vendor's resource. Only nodes that had changed are touched."""
    installed.run(lambda found: _undo(found, name, force=force, dry_run=dry_run), namespace, kubeconfig, context)


async def _undo(context: Context, name: str | None, *, force: bool, dry_run: bool) -> None:
    fleet = Fleet(context.snapshot)
    toolkit.refuse_undo(fleet, name)
    rollout = _to_undo(fleet, name)
    spec, owner, overwritten = rollout.spec, fleet.owner_of(rollout), is_overwritten(fleet, rollout)
    try:
        if overwritten:
            written = await undo.write_again(context, rollout, dry_run=dry_run)
        else:
            written = await undo.write(context, rollout, force=force, dry_run=dry_run)
    except CannotUndo as refusal:
        common.fail(refusal.args[0])  # `str` would lose its commands.
    if spec.undo and not overwritten:
        common.say(f"gpurollout/{rollout.name} is already undone")
    else:
        done = ("would be undone" if dry_run else "undone") + (" again" if overwritten else "")
        back = f": back to {spec.from_version}" if spec.from_version else ""
        common.say(f"gpurollout/{rollout.name} {done}{back}")
        if owner and overwritten:
            common.say(f"  The first undo was overwritten in {objects.kubectl_name(owner)}.")
        common.say(*_what_goes_back(fleet, rollout, context.clock()))
        common.say("Nothing was written." if dry_run else common.FOLLOW)
    if owner:
        common.say("", *how_to_keep(owner, VENDORS[spec.vendor].helm_values(owner, written)))


def _what_goes_back(fleet: Fleet, rollout: Rollout, now: float) -> list[str]:
    spec, lines = rollout.spec, []
    earlier = spec.from_version if spec.from_version not in ("", spec.to_version) else "the earlier settings"
    for pool in pools(fleet, rollout):
        policy = fleet.policies[pool.policy]
        line = f"  policy {policy.name}: {words.counted(pool.nodes, 'node')} back to {earlier}"
        if policy.problem:
            line = messages.run(f"{line}, but not while it is invalid", f"kubectl edit gpurolloutpolicy {policy.name}")
        elif policy.spec.paused:
            line = messages.run(f"{line}, but not while it is paused", f"gpuguard rollout resume {policy.name}")
        elif not windows.is_open(policy.spec.windows, now):
            line += f", once its window opens at {objects.timestamp(windows.earliest(policy.spec.windows, now))}"
        lines.append(line)
    if left := [node.name for node in fleet.nodes if node.skipped and changes.is_met_on(node, spec)]:
        lines.append(f"  Skipped, and so left with the change: {words.some(left)}")
    return lines or ["  No node has the change, so none is drained."]


def _to_undo(fleet: Fleet, name: str | None) -> Rollout:
    drivers = [rollout for rollout in fleet.rollouts if rollout.spec.type == "Driver"]
    for rollout in drivers:
        if rollout.name == name and rollout.spec.undo:
            return rollout  # Asked again, for the Helm command.
    latest = list({(rollout.spec.policy, rollout.spec.owner): rollout for rollout in drivers}.values())
    active = [rollout for rollout in latest if rollout.is_active]
    overwritten = [
        each for each in drivers if each.spec.undo and name in (None, each.spec.policy) and is_overwritten(fleet, each)
    ]
    if overwritten and (name or len({each.spec.owner for each in (*overwritten, *active)}) == 1):
        return overwritten[-1]
    rollout = _one(active if active and not name else latest, name, "can be undone")
    if rollout.spec.undoes and rollout.name != name:
        again = messages.offer("To roll out the undone change after all", f"gpuguard rollout undo {rollout.name}")
        common.fail(f"{rollout.spec.undoes} is already undone. " + again)
    return rollout


def how_to_keep(owner: Obj, values: Obj) -> list[str]:
    """Whatever applied the undone change still has it."""
    if command := helm_releases.upgrade(owner, values):
        lines = [
            "Helm would bring the change back. Put the undo in the operator's values too,",
            "in Git if they are kept there. REPO is the chart's, as in `helm repo list`:",
        ]
    else:
        command = helm_releases.flags(values)
        lines = [
            "Helm or GitOps would bring the change back. Make the undo at its source too.",
            "As values of the operator's chart:",
        ]
    lines += [f"  {row}" for row in commands.wrap(commands.aimed(command), 78)]
    if diff.MASK in command:
        lines.append(f"First put the real secret in place of each {diff.MASK}.")
    return lines


def _policies(context: Context, name: str | None) -> list[str]:
    fleet = Fleet(context.snapshot)
    known = (*fleet.rollouts, *fleet.toolkit_rollouts)
    policy_of = {rollout.name: rollout.spec.policy for rollout in known if rollout.name not in fleet.policies}
    wanted = policy_of.get(name, name) if name else None
    found = [policy for policy in fleet.policies if wanted in (None, policy)]
    missing = f"there is no policy or rollout named {name}" if name else "there is no policy"
    return found or common.fail(messages.run(missing, "kubectl get gpuguard"))


def _one(candidates: list[Rollout], name: str | None, quality: str) -> Rollout:
    named = [rollout for rollout in candidates if rollout.name == name]  # `pool-1` may name a policy as well.
    fitting = named or [rollout for rollout in candidates if name in (None, rollout.spec.policy)]
    if not fitting:
        common.fail(messages.run(f"no rollout{f' named {name}' if name else ''} {quality}", "kubectl get gpurollouts"))
    if len(fitting) > 1:
        common.fail(f"name one of: {', '.join(rollout.name for rollout in fitting)}")
    return fitting[0]
