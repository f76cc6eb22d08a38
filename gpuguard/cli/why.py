"""gpuguard why"""

import asyncio
import contextlib
import dataclasses
import difflib
import re
import shlex
import time
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from gpuguard.api.settings import Settings
from gpuguard.basics import messages, objects
from gpuguard.basics.objects import Obj
from gpuguard.cli import common, installed, lookups, output
from gpuguard.cli.output import Format
from gpuguard.cli.views import why as view
from gpuguard.cluster import operands, pods
from gpuguard.cluster.daemons import OperandDaemonSet
from gpuguard.cluster.nodes import NodeView
from gpuguard.cluster.snapshot import Snapshot
from gpuguard.controller.cluster.context import Context
from gpuguard.explain import daemon_set, look_alikes, node, pod, reasons
from gpuguard.explain.reasons import Evidence, Why
from gpuguard.kube import errors, resources
from gpuguard.kube.client import Client, default_namespace
from gpuguard.rollout import drivers
from gpuguard.rollout.fleet import Fleet

COMPLETION_SECONDS = 3

_NODE_PREFIXES = ("node", "nodes", "no")
_POD_PREFIXES = ("pod", "pods", "po")
_JOB_PREFIXES = ("job", "jobs", "jobset", "trainjob", "pytorchjob", "rayjob", "workload", "deployment", "statefulset")
_DAEMON_SET_PREFIXES = ("daemonset", "daemonsets", "daemonset.apps", "ds")


def _complete(ctx: typer.Context, incomplete: str) -> list[str]:
    async def names(kubeconfig: Path | None, context: str | None) -> list[str]:
        async with asyncio.timeout(COMPLETION_SECONDS), await Client.connect(kubeconfig, context) as client:
            known = [each for each in await client.list(resources.DAEMON_SETS) if operands.identify(each, Settings())]
            return [objects.name(each) for each in (*await client.list(resources.NODES), *known)]

    try:
        found = asyncio.run(names(ctx.params.get("kubeconfig"), ctx.params.get("context")))
    except (errors.KubeError, TimeoutError):
        return []  # A shell has no place for an error.
    return [name for name in found if name.startswith(incomplete)]


def command(
    name: Annotated[
        str,
        typer.Argument(
            metavar="NODE|DAEMONSET|pod/NAME", help="Its name; also node/NAME or ds/NAME.", autocompletion=_complete
        ),
    ],
    format_: output.Output = Format.TEXT,
    namespace: Annotated[
        str | None,
        typer.Option(
            "--namespace", "-n", metavar="NAME", help="The pod's; or the DaemonSet's, if several share its name."
        ),
    ] = None,
    kubeconfig: common.Kubeconfig = None,
    context: common.KubeContext = None,
) -> None:
    """Explain why a driver restarted, is pending or is stuck, or whether a pod will be stopped."""
    prefix, is_prefixed, pod_name = name.partition("/")

    async def about_the_pod(client: Client) -> Why:
        return await _pod_report(client, pod_name, namespace or default_namespace(kubeconfig, context))

    if is_prefixed and prefix in _POD_PREFIXES:
        why = common.with_cluster(about_the_pod, kubeconfig, context)
    elif is_prefixed and prefix.partition(".")[0] in _JOB_PREFIXES:  # Its owner may have no right to look further.
        pods_there = f"kubectl get pods -n {namespace}" if namespace else "kubectl get pods"
        common.fail(messages.offer("name one of the job's pods, as pod/NAME. To list them", pods_there), 2)
    else:
        why = installed.run(
            lambda found: report(found, find(found.snapshot, name, namespace)), None, kubeconfig, context
        )
    output.show(why, view.draw, format_)


async def _pod_report(client: Client, name: str, namespace: str) -> Why:
    """It needs no right but to get that one pod."""
    if not all(re.fullmatch("[a-z0-9][a-z0-9.-]*", each) for each in (name, namespace)):
        common.fail("name a pod as pod/NAME, and its namespace with -n NAMESPACE", 2)
    found = await client.find(resources.PODS, name, namespace)
    if found is None:
        common.fail(
            messages.run(f"there is no pod {name} in namespace {namespace}", f"kubectl get pods -n {namespace}")
        )
    events = None
    with contextlib.suppress(errors.Forbidden):
        events = await client.list(resources.EVENTS, namespace, fields=f"regarding.kind=Pod,regarding.name={name}")
    return pod.why(pods.read(found), events, time.time())


def find(snapshot: Snapshot, wanted: str, namespace: str | None = None) -> NodeView | OperandDaemonSet:
    prefix, _, name = wanted.rpartition("/")
    if prefix in ("", *_NODE_PREFIXES) and (found := snapshot.node(name)):
        return found
    daemons = [] if prefix in _NODE_PREFIXES else [each for each in snapshot.daemons.values() if each.name == name]
    if prefix not in ("", *_DAEMON_SET_PREFIXES):
        daemons = [each for each in daemons if each.key == wanted]
    daemons = [each for each in daemons if objects.namespace(each.obj) == namespace] or daemons
    if len(daemons) > 1:
        common.fail(f"several DaemonSets have that name. Name one of: {', '.join(each.key for each in daemons)}")
    return daemons[0] if daemons else _unknown(snapshot, wanted, name)


def _unknown(snapshot: Snapshot, wanted: str, name: str) -> NoReturn:
    for namespace, found in look_alikes.by_namespace(snapshot).items():
        if any(objects.name(each) == name for each in found):
            unguarded = f"{namespace}/{name} is not guarded, as nothing vouches for its namespace"
            common.fail(messages.run(unguarded, "gpuguard doctor"))
    names = [*snapshot.resources["Node"], *(each.name for each in snapshot.daemons.values())]
    close = [each for each in names if name and name in each] or difflib.get_close_matches(name, names)
    unknown = f"there is no node or GPU operand DaemonSet named {wanted}"
    if close:
        common.fail(f"{unknown}. Did you mean {' or '.join(close[:3])}?")
    common.fail(messages.offer(f"{unknown}. For a node that has been deleted", f"gpuguard history {shlex.quote(name)}"))


async def report(context: Context, subject: NodeView | OperandDaemonSet) -> Why:
    inspection = await lookups.inspect(context)
    if isinstance(subject, OperandDaemonSet):
        evidence = await _evidence(context, subject.obj, reasons.sources(inspection.fleet, subject))
        return daemon_set.why(inspection, subject, evidence)
    return node.why(inspection, subject, await _node_evidence(context, inspection.fleet, subject))


async def _evidence(context: Context, subject: Obj, sources: list[Obj]) -> Evidence:
    authors = {objects.uid(obj): author for obj in sources if (author := await lookups.author(context, obj))}
    return Evidence(await lookups.events(context, subject), authors)


async def _node_evidence(context: Context, fleet: Fleet, subject: NodeView) -> Evidence:
    sources = [obj for driver in drivers.on_node(subject) for obj in driver.sources()]
    refusal, rollout = None, node.rollout_of(fleet, subject)
    if rollout and subject.name not in fleet.slots:
        with contextlib.suppress(errors.Forbidden):
            refusal = await lookups.eviction_refusal(context, fleet, rollout, subject)
    return dataclasses.replace(
        await _evidence(context, subject.obj, sources),
        refusal=refusal,
        budgets=await lookups.budgets(
            context, (pod.namespace for pod in node.to_evict(fleet, subject, context.clock()))
        ),
        ready_since=_ready_since(await context.client.find(resources.NODES, subject.name) or {}),
    )


def _ready_since(whole_node: Obj) -> float | None:
    conditions = objects.dig(whole_node, "status", "conditions", default=[])
    ready = (each for each in conditions if (each["type"], each["status"]) == ("Ready", "True"))
    return next((objects.seconds(each.get("lastTransitionTime")) for each in ready), None)
