"""gpuguard controller"""

import asyncio
import contextlib
import logging
import signal
from typing import Annotated

import typer

from gpuguard.cli import common, logs
from gpuguard.controller import main
from gpuguard.kube.client import Client
from gpuguard.kube.lease import NotLeader


def command(
    namespace: common.OwnNamespace = common.DEFAULT_NAMESPACE,
    host: Annotated[str, typer.Option(help="For health checks and metrics. Empty: all, IPv4 and IPv6.")] = "",
    port: Annotated[int, typer.Option(min=0, max=65535, help="Their port.")] = 8080,
    lease_seconds: Annotated[float, typer.Option(min=1, help="How long a silent leader keeps the Lease.")] = 15,
    kubeconfig: common.Kubeconfig = None,
    context: common.KubeContext = None,
) -> None:
    """Run rollouts, the operand refresh, the cleanup and the scan."""
    settings = common.settings_from_environment()
    logs.configure(settings.log_level)

    async def serve(client: Client) -> None:
        work = asyncio.create_task(main.run(client, settings, namespace, host, port, lease_seconds))
        for stop in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(stop, work.cancel)
        with contextlib.suppress(asyncio.CancelledError):
            await work

    try:
        common.with_cluster(serve, kubeconfig, context)
    except* NotLeader as lost:
        logging.getLogger(__name__).error("%s; exiting so that another replica takes over", lost.exceptions[0])
        raise typer.Exit(1) from None
    except* OSError as failed:
        common.fail(f"cannot listen on {host or '*'}:{port}: {failed.exceptions[0]}")
