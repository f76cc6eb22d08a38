"""gpuguard rollout pause|resume|approve|retry|undo"""

import json
from collections.abc import Awaitable, Callable
from typing import Annotated

import typer

from basics import helm_releases, messages
from basics.objects import Obj
from cli import common, installed
from cli.views import commands
from controller.cluster.context import Context
from controller.rollout import undo
from kube import resources
from policy.cluster import diff
from policy.rollout import standstills
from policy.rollout.fleet import Fleet
from policy.rollout.record import Phase, Rollout
from policy.rollout.undo import CannotUndo
from vendors import VENDORS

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
    """Start no more nodes. Those whose driver is still untouched are given back. Without a name: every policy."""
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
        if r.spec.type == "Driver" and (not r.spec.approved or standstills.failure_against(fleet, r))
    ]
    rollout = _one([r for r in waiting if name or r.status.phase == Phase.AWAITING_APPROVAL], name, "awaits approval")
    failed = standstills.failure_against(fleet, rollout)
    overruled = {"repeats": failed.name} if failed and not failed.is_active else {}
    await context.client.patch(resources.ROLLOUTS, rollout.name, {"spec": {"approved": True} | overruled})
    common.say(f"gpurollout/{rollout.name} approved", *(f"  {change}" for change in rollout.spec.changes))


@_command
async def _retry(context: Context, name: str | None) -> None:
    """Lift a halt, and try failed and passed-over nodes again."""
    active = Fleet(context.snapshot).active
    rollout = _one(list(filter(_is_stuck, active)), name, "has anything to retry")
    spec = {"retries": rollout.spec.retries + 1, "undo": False}
    await context.client.patch(resources.ROLLOUTS, rollout.name, {"spec": spec})
    common.say(f"gpurollout/{rollout.name} retried. " + common.FOLLOW)


def _is_stuck(rollout: Rollout) -> bool:
    status = rollout.status
    return any((status.halt, status.failed, status.passed_over, status.passed_over_digests, rollout.spec.undo))


@app.command("undo")
def _undo_command(
    name: Name = None,
    force: Annotated[
        bool, typer.Option("--force", help="Even to a driver that has failed, or under another operator release.")
    ] = False,
    namespace: installed.Namespace = None,
    kubeconfig: common.Kubeconfig = None,
    context: common.KubeContext = None,
) -> None:
    """Write the previous driver settings back to the vendor's resource. Only nodes that had changed are touched."""
    installed.run(lambda found: _undo(found, name, force=force), namespace, kubeconfig, context)


async def _undo(context: Context, name: str | None, *, force: bool) -> None:
    fleet = Fleet(context.snapshot)
    rollout = _to_undo(fleet, name)
    if rollout.spec.undo:
        written = json.loads(rollout.spec.undo_patch or "{}")
        common.say(f"gpurollout/{rollout.name} is already undone")
    else:
        try:
            written = await undo.write(context, rollout, force=force)
        except CannotUndo as refusal:
            common.fail(refusal.args[0])  # `str` would lose its commands.
        back = f": back to {rollout.spec.from_version}" if rollout.spec.from_version else ""
        common.say(f"gpurollout/{rollout.name} undone{back}", common.FOLLOW)
    if owner := fleet.owner_of(rollout):
        common.say("", *how_to_keep(owner, VENDORS[rollout.spec.vendor].helm_values(owner, written)))


def _to_undo(fleet: Fleet, name: str | None) -> Rollout:
    drivers = [rollout for rollout in fleet.rollouts if rollout.spec.type == "Driver"]
    for rollout in drivers:
        if rollout.name == name and rollout.spec.undo:
            return rollout  # Asked again, for the Helm command.
    latest = list({(rollout.spec.policy, rollout.spec.owner): rollout for rollout in drivers}.values())
    active = [rollout for rollout in latest if rollout.is_active]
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
    policy_of = {rollout.name: rollout.spec.policy for rollout in fleet.rollouts if rollout.name not in fleet.policies}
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
