"""Reads that the snapshot does not cover. A report can do without each, so a missing permission only leaves a gap."""

import contextlib
from collections.abc import Iterable

from gpuguard.api import schemas
from gpuguard.api.record import Phase, Rollout
from gpuguard.basics import messages, objects
from gpuguard.basics.objects import Kind, Obj
from gpuguard.cluster import authors
from gpuguard.cluster.nodes import NodeView
from gpuguard.controller.cluster.context import Context
from gpuguard.controller.cluster.watches import VENDOR_RESOURCES
from gpuguard.controller.rollout import preflight
from gpuguard.controller.upkeep import handover
from gpuguard.explain import activity
from gpuguard.explain.findings import side_effects
from gpuguard.explain.findings.base import Inspection
from gpuguard.kube import errors, resources
from gpuguard.rollout.fleet import Fleet


async def inspect(context: Context) -> Inspection:
    """What the findings are made from. Every command asks for the same, so that none knows less than another."""
    await recall_flapping(context)
    trouble, untrimmed, autoscalers = None, None, []
    with contextlib.suppress(errors.Forbidden):
        trouble = activity.controller_trouble(await lease(context), context.snapshot, context.clock())
    with contextlib.suppress(errors.Forbidden):
        untrimmed = await whole(context, resources.DAEMON_SETS)
        for pod in side_effects.autoscaler_pods(context.snapshot):
            autoscalers += await context.client.list(resources.PODS, pod.namespace, fields=f"metadata.name={pod.name}")
    handovers, webhook_trouble = await handover.read(context), await _webhook_trouble(context)
    flavors, quotas = await _kueues_quota(context)
    fleet, now = Fleet(context.snapshot), context.clock()
    return Inspection(fleet, now, trouble, handovers, untrimmed, autoscalers, flavors, quotas, webhook_trouble)


async def events(context: Context, about: Obj) -> list[Obj] | None:
    """None if we may not read them."""
    fields = f"regarding.kind={about['kind']},regarding.name={objects.name(about)}"
    try:
        return await context.client.list(resources.EVENTS, objects.namespace(about) or "default", fields=fields)
    except errors.Forbidden:
        return None


async def _webhook_trouble(context: Context) -> str | None:
    """Only `doctor`'s dry run would notice a firewall, but anyone who may look can see that no pod is ready."""
    with contextlib.suppress(errors.Forbidden):
        name = f"{context.settings.install.name}-webhook"
        deployment = await context.client.find(resources.DEPLOYMENTS, name, context.namespace)
        if deployment and not objects.dig(deployment, "status", "readyReplicas"):
            return "no pod of gpuguard's webhook is ready"
    return None


async def _kueues_quota(context: Context) -> tuple[list[Obj], list[Obj]]:
    """The flavors, and the objects that give quota in them."""
    with contextlib.suppress(errors.Forbidden, errors.NotFound):
        kinds = (resources.RESOURCE_FLAVORS, resources.CLUSTER_QUEUES, resources.COHORTS)
        flavors, queues, cohorts = [await context.client.list(kind) for kind in kinds]
        return flavors, queues + cohorts
    return [], []


async def author(context: Context, obj: Obj) -> authors.Author | None:
    """Who last wrote a DaemonSet's template or a vendor resource's spec."""
    resource = VENDOR_RESOURCES.get(obj["kind"], resources.DAEMON_SETS)
    with contextlib.suppress(errors.Forbidden):
        if whole := await context.client.find(resource, objects.name(obj), objects.namespace(obj)):
            return authors.last(whole)
    return None


async def recall_flapping(context: Context) -> None:
    """Bring `snapshot.unsettled` up to date, as far as Events tell."""
    flaps: list[Obj] = []
    held = None
    with contextlib.suppress(errors.Forbidden):
        for namespace in activity.event_namespaces(context.snapshot):
            listed = await context.client.list(resources.EVENTS, namespace, fields="reason=Flapping")
            flaps += activity.credible(listed, context.snapshot)
        held = await lease(context) if flaps else None
    context.snapshot.unsettled = activity.flapping(flaps, held, Fleet(context.snapshot), context.clock())


def recall_crd_faults(context: Context) -> None:
    """From the controller's own words: whether a CRD is too old depends on its version, and not on ours.

    Such a record is stored under an old schema, which may drop every field but the message.
    """
    for rollout in Fleet(context.snapshot).active:
        cause, command, _ = rollout.status.message.partition(messages.run("", schemas.APPLY))
        if rollout.status.phase == Phase.BLOCKED and command and cause.startswith("CRD "):
            context.snapshot.crd_faults[cause.split()[1]] = messages.run(cause, schemas.APPLY)


async def lease(context: Context) -> Obj | None:
    return await context.client.find(resources.LEASES, context.settings.install.name, context.namespace)


async def eviction_refusal(context: Context, fleet: Fleet, rollout: Rollout, node: NodeView) -> str | None:
    """The controller's dry run of a node's evictions. Raises Forbidden if the refusal is about us."""
    reason = await preflight.refusal(context, fleet, rollout, node, with_tasks=False)
    if messages.kind_of(reason) == messages.Kind.FORBIDDEN:
        raise errors.Forbidden(403, {"message": reason})
    return reason


async def budgets(context: Context, namespaces: Iterable[str]) -> list[Obj]:
    found = []
    for namespace in sorted(set(namespaces)):
        with contextlib.suppress(errors.Forbidden):
            found += await context.client.list(resources.DISRUPTION_BUDGETS, namespace)
    return found


async def whole(context: Context, *kinds: Kind) -> dict[str, dict[str, Obj]]:
    """The snapshot's resources, with these kinds untrimmed: the rules read a DaemonSet's status."""
    trust = context.snapshot.trust
    listed = {kind.kind: {objects.key(obj): obj for obj in await context.client.list(kind)} for kind in kinds}
    return {**context.snapshot.resources, **{kind: trust.among(items) for kind, items in listed.items()}}
