"""Reads that the snapshot does not cover. A report can do without each, so a missing permission only leaves a gap."""

import contextlib

from controller.cluster import VENDOR_RESOURCES
from controller.context import Context
from kube import errors, resources
from kube.resources import Obj
from policy import authors
from policy.explain import history
from vendors import objects


async def events(context: Context, about: Obj) -> list[Obj] | None:
    """None if we may not read them."""
    fields = f"regarding.kind={about['kind']},regarding.name={objects.name(about)}"
    try:
        return await context.client.list(resources.EVENTS, objects.namespace(about) or "default", fields=fields)
    except errors.Forbidden:
        return None


async def author(context: Context, obj: Obj) -> authors.Author | None:
    """Who last wrote a DaemonSet's template or a vendor resource's spec."""
    resource = VENDOR_RESOURCES.get(obj["kind"], resources.DAEMON_SETS)
    with contextlib.suppress(errors.Forbidden):
        if whole := await context.client.find(resource, objects.name(obj), objects.namespace(obj)):
            return authors.last(whole)
    return None


async def recall_flapping(context: Context) -> None:
    """Bring `snapshot.unsettled` up to date, as far as Events tell."""
    with contextlib.suppress(errors.Forbidden):
        flaps = await context.client.list(resources.EVENTS, fields="reason=Flapping")
        context.snapshot.unsettled = history.flapping(flaps, context.snapshot, context.clock())


async def controller_trouble(context: Context) -> str | None:
    """Raises Forbidden."""
    lease = await context.client.find(resources.LEASES, context.settings.install.name, context.namespace)
    return history.controller_trouble(lease, context.snapshot, context.clock())
