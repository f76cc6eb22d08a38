"""The controller process: watch, win the Lease, reconcile, and give the Lease up on any failure."""

import asyncio
import logging
import secrets
import socket

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, Gauge, disable_created_metrics, generate_latest

from gpuguard.api.settings import Settings
from gpuguard.controller import loop, reconcilers
from gpuguard.controller.cluster.context import Context
from gpuguard.controller.cluster.watches import Cluster
from gpuguard.controller.crds import upgrading
from gpuguard.kube.client import Client
from gpuguard.kube.lease import Lease

log = logging.getLogger(__name__)

LEADER = Gauge("gpuguard_leader", "1 on the controller replica that holds the Lease.")


async def run(client: Client, settings: Settings, namespace: str, host: str, port: int, lease_seconds: float) -> None:
    identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
    lease = Lease(client, settings.install.name, namespace, identity, lease_seconds)
    context = Context.create(client.checking_before_writes(lease.check), settings, namespace)
    server = await _serve_health(context.cluster, host, port)
    try:
        async with asyncio.TaskGroup() as tasks:
            # Before the Lease, and before we are ready: `helm upgrade --wait` then ends with current CRDs.
            await upgrading.start(client, context.cluster, tasks)
            watching = tasks.create_task(context.cluster.run())
            await context.cluster.synced()
            if not await lease.try_hold():
                await lease.acquire()
                # A watch that stalled while we stood by would hide the last leader's writes.
                watching.cancel()
                context.cluster.distrust()
                tasks.create_task(context.cluster.run())
            log.info("leading as %s", identity)
            LEADER.set(1)
            tasks.create_task(lease.keep())
            tasks.create_task(context.events.run())
            await context.cluster.synced()
            for reconciler in reconcilers.create(context):
                tasks.create_task(loop.run(reconciler, context.cluster))
    finally:
        await lease.release()
        await server.cleanup()


async def _serve_health(cluster: Cluster, host: str, port: int) -> web.AppRunner:
    async def alive(_: web.Request) -> web.Response:
        # A restart cures nothing about an API server that is away, so liveness asks only that we answer.
        return web.Response(text="ok")

    async def ready(_: web.Request) -> web.Response:
        return web.Response(text="ok") if cluster.is_current else web.Response(status=503, text="watches are behind")

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    disable_created_metrics()  # type: ignore[no-untyped-call]
    app = web.Application()
    app.add_routes([web.get("/healthz", alive), web.get("/readyz", ready), web.get("/metrics", metrics)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    await web.TCPSite(runner, host, port).start()
    return runner
