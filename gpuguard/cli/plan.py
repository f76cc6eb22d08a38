"""gpuguard plan"""

import asyncio
from collections.abc import Sequence
from typing import Annotated

import typer

from gpuguard.admission.rules import catalogue, engine
from gpuguard.admission.rules.verdicts import printable
from gpuguard.api.record import Rollout
from gpuguard.basics import fields, objects
from gpuguard.basics.objects import Obj
from gpuguard.cli import common, installed, lookups, output
from gpuguard.cli.output import Format
from gpuguard.cli.reading import contents, manifests
from gpuguard.cli.views import plan as view
from gpuguard.cluster.nodes import NodeView
from gpuguard.controller.cluster.context import Context
from gpuguard.controller.cluster.watches import VENDOR_RESOURCES
from gpuguard.explain import edits, future, plan
from gpuguard.kube import calls, errors, resources
from gpuguard.rollout.fleet import Fleet

CONCURRENT_DRY_RUNS = 8

_NO_DRY_RUNS = (
    "You may not create pods/eviction, even as a dry run, so disruption budgets were not tried and may block more nodes"
)


def command(
    files: Annotated[
        list[str] | None,
        typer.Option(
            "--filename", "-f", metavar="FILE", help="An edited vendor resource, its Helm values, or a policy."
        ),
    ] = None,
    every_wave: Annotated[bool, typer.Option("--all", help="List every wave, node and pod.")] = False,
    format_: output.Output = Format.TEXT,
    namespace: installed.Namespace = None,
    kubeconfig: common.Kubeconfig = None,
    context: common.KubeContext = None,
) -> None:
    """Show what a rollout would do: order, evictions, blockers and time. Writes nothing.

    Exits with 1 if admission would deny one of the files, and 2 if one is unreadable.
    """
    with common.failing_on(manifests.Unreadable, code=2):
        documents = manifests.read_all(files or ())
    for program in (each for name in files or () for each in manifests.programs_in(name, "gpuguard plan -f -")):
        typer.echo(printable(f"warning: {program.file}:{program.line}: {program.advice}"), err=True)
    planned = installed.run(lambda found: report(found, documents if files else None), namespace, kubeconfig, context)
    output.show(planned, lambda page, each: view.draw(page, each, everything=every_wave), format_)
    raise typer.Exit(0 if planned.allowed else 1)


async def report(
    context: Context, documents: list[manifests.Document] | None = None, proposed: Sequence[Obj] = ()
) -> plan.Plan:
    """`proposed` are GPURollouts that do not exist yet."""
    inspection = await lookups.inspect(context)
    edited, left_out = contents.to_plan(documents or [])
    if left_out and not edited:
        common.fail(left_out[0], 2)
    made, judged = await _edits(context, edited) if documents is not None else ([], [])
    try:
        ahead = future.after(context.snapshot, made, context.clock(), proposed)
    except (fields.UnknownShape, *edits.MISSHAPEN) as error:
        if not made:
            raise
        common.fail(f"the edit has a shape that gpuguard cannot plan for: {error}. Run: gpuguard check FILE", 2)
    refusals, notes = {}, list(left_out)
    evicting = future.with_strategy(ahead.fleet, "Evict")  # For the other strategy's bill, and for a deadline.
    for rollout in evicting.active:
        refusals[rollout.name], complete = await _refusals(context, evicting, rollout)
        if not complete:
            notes.append(_NO_DRY_RUNS)
    return plan.build(inspection, ahead, judged, refusals, notes)


async def _edits(context: Context, edited: list[contents.Edited]) -> tuple[list[edits.Edit], list[plan.PlannedEdit]]:
    known = (resources.POLICIES, *(VENDOR_RESOURCES[k.kind] for k in catalogue.KINDS if k.kind in VENDOR_RESOURCES))
    present = (kind for kind in known if context.snapshot.resources[kind.kind])
    live = await lookups.whole(context, resources.DAEMON_SETS, *present)  # With what was last applied to them.
    made, judged = [], []
    for document, path, obj in edited:
        try:
            found = list(edits.asked_by(obj, live))
        except edits.Unplannable as error:
            common.fail(f"{document.file}:{document.line(path)}: {error}", 2)
        for edit in found:
            made.append(edit)
            judged.append(plan.judged(edit, engine.judge(edit.new, edit.old, context.settings, live)))
            live[edit.new["kind"]] = live.get(edit.new["kind"], {}) | {objects.key(edit.new): edit.new}
    if not made:
        nothing = "the files hold no GPURolloutPolicy, and nothing that reaches an installed operator's resources"
        common.fail(f"{nothing}. A new chart or operator version cannot be planned before it is installed", 2)
    return made, judged


async def _refusals(context: Context, fleet: Fleet, rollout: Rollout) -> tuple[dict[str, str], bool]:
    """Why nodes cannot drain, and whether we were allowed to try them all. If not, the controller may have."""
    turn = asyncio.Semaphore(CONCURRENT_DRY_RUNS)
    refusals, untried = {}, []

    async def ask(node: NodeView) -> None:
        async with turn:
            try:
                reason = await lookups.eviction_refusal(context, fleet, rollout, node)
            except errors.Forbidden:
                untried.append(node.name)
                reason = rollout.blocked.get(node.name)
        if reason:
            refusals[node.name] = reason

    await calls.together(map(ask, plan.to_try(fleet, rollout, context.clock())))
    return refusals, not untried
