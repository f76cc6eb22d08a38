"""gpuguard status"""

import asyncio
import logging
from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import Annotated

import typer
from rich.console import Console, Group
from rich.live import Live

from gpuguard.cli import common, installed, lookups, output
from gpuguard.cli.output import Format
from gpuguard.cli.views import inventory as inventory_view
from gpuguard.cli.views import status as view
from gpuguard.controller.cluster.context import Context
from gpuguard.explain import inventory, status
from gpuguard.explain.status import Notice
from gpuguard.kube import errors
from gpuguard.rollout.fleet import Fleet

FRAME_SECONDS = 0.5
LOOKUP_SECONDS = 5  # For what is not watched, such as the Lease.


def command(
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Keep the view current until Ctrl-C.")] = False,
    nodes: Annotated[bool, typer.Option("--nodes", help="List each node's driver, state and jobs.")] = False,
    format_: output.Output = Format.TEXT,
    namespace: installed.Namespace = None,
    kubeconfig: common.Kubeconfig = None,
    context: common.KubeContext = None,
) -> None:
    """Show rollouts, driver versions, and what each node waits for."""
    if nodes and watch:
        common.fail("give --nodes or --watch, but not both", 2)
    if nodes:
        output.show_rows(installed.run(_inventory, namespace, kubeconfig, context), inventory_view.rows, format_)
    elif watch:
        installed.run(lambda found: _watch(found, format_), namespace, kubeconfig, context)
    else:
        output.show(installed.run(report, namespace, kubeconfig, context), view.draw, format_)


async def _inventory(context: Context) -> inventory.Inventory:
    await lookups.recall_flapping(context)
    return inventory.build(Fleet(context.snapshot), context.clock())


async def report(context: Context) -> status.Status:
    return status.build(await lookups.inspect(context))


async def reports(context: Context) -> AsyncGenerator[status.Status, None]:
    """A report for each frame, for ever. While the cluster is out of reach they say so."""
    looked_up, failure = await lookups.inspect(context), ""

    async def keep_looking() -> None:
        nonlocal looked_up, failure
        while True:
            await asyncio.sleep(LOOKUP_SECONDS)
            try:
                looked_up, failure = await lookups.inspect(context), ""
            except errors.KubeError as error:
                failure = str(error)

    tasks = [asyncio.create_task(context.cluster.run()), asyncio.create_task(keep_looking())]
    try:
        while True:
            frame = status.build(replace(looked_up, fleet=Fleet(context.snapshot), now=context.clock()))
            if failure or not context.cluster.is_current:
                stale = Notice(
                    kind="Connection", message=f"this view is out of date: {failure or 'a watch is failing'}"
                )
                frame = frame.but(notices=(stale, *frame.notices))
            yield frame
            ended, _ = await asyncio.wait(tasks, timeout=FRAME_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            for task in ended:
                task.result()  # Only an error ends one.
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def _watch(context: Context, format_: Format) -> None:
    logging.getLogger("gpuguard.kube").setLevel(logging.ERROR)  # Each retry would be logged across the view.
    terminal = output.console()
    if format_ == Format.TEXT and terminal.is_interactive:
        await _redraw(context, terminal)
    else:
        await _print_changes(context, format_)


async def _redraw(context: Context, terminal: Console) -> None:
    terminal.soft_wrap = False  # Live has to know how many rows it has drawn.
    with Live(console=terminal, auto_refresh=False) as live:
        async for current in reports(context):
            live.update(Group(*output.drawn(current, view.draw, terminal).lines), refresh=True)


async def _print_changes(context: Context, format_: Format) -> None:
    last = None
    async for current in reports(context):
        if (facts := _timeless(current)) != last:
            if format_ != Format.JSON:
                typer.echo("---" if format_ == Format.YAML else f"--- {current.time}")
            output.show(current, view.draw, format_)
            last = facts


def _timeless(current: status.Status) -> status.Status:
    """Without what changes by time passing alone, which would fill a pipe with repeats."""
    return current.but(
        time="",
        rollouts=tuple(each.but(seconds_remaining=None) for each in current.rollouts),
        notices=tuple(each.but(message="") if each.kind == "Controller" else each for each in current.notices),
    )
