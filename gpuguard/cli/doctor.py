"""gpuguard doctor"""

import functools
from typing import Annotated

import typer

from gpuguard.cli import common, installed, lookups, output, probes
from gpuguard.cli.output import Format
from gpuguard.cli.views import doctor as view
from gpuguard.controller.cluster.context import Context
from gpuguard.explain import doctor


def command(
    format_: output.Output = Format.TEXT,
    namespace: installed.Namespace = None,
    kubeconfig: common.Kubeconfig = None,
    context: common.KubeContext = None,
    reminders: Annotated[bool, typer.Option("--all", help="Also show advice that may never go away.")] = False,
) -> None:
    """Check that gpuguard really protects the cluster. Exits with 1 if there is a problem."""
    checkup = installed.run(report, namespace, kubeconfig, context)
    output.show(checkup, functools.partial(view.draw, reminders=reminders), format_)
    raise typer.Exit(0 if checkup.healthy else 1)


async def report(context: Context) -> doctor.Checkup:
    probed = [await probes.run(check, context) for check in probes.PROBES]
    return doctor.build(await lookups.inspect(context), probed)
