"""gpuguard history"""

import contextlib
import math
import re
import time
from datetime import UTC, datetime
from typing import Annotated

import pydantic
import typer

from gpuguard.api import durations, schemas
from gpuguard.api.record import Rollout
from gpuguard.basics import messages, objects
from gpuguard.cli import common, output
from gpuguard.cli.output import Format
from gpuguard.cli.views import history as view
from gpuguard.cli.views import history_totals as totals_view
from gpuguard.explain import history, history_totals
from gpuguard.explain.history import History
from gpuguard.history import entries, pages
from gpuguard.kube import errors, resources
from gpuguard.kube.client import Client

_SUBJECT = re.compile(r"([a-z0-9-]{1,63}/)?[\w.~-]{1,253}", re.ASCII)


def command(
    subject: Annotated[
        str | None, typer.Argument(metavar="[NODE|NAMESPACE/POD]", help="It need not exist any more.")
    ] = None,
    rollout: Annotated[str | None, typer.Option(metavar="NAME", help="Only this GPURollout.")] = None,
    since: Annotated[str | None, typer.Option(metavar="TIME", help="From then on: 7d ago, a date or a time.")] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="Only before then.")] = None,
    totals: Annotated[bool, typer.Option("--totals", help="Add up the evictions by namespace.")] = False,
    format_: output.Output = Format.TEXT,
    kubeconfig: common.Kubeconfig = None,
    context: common.KubeContext = None,
) -> None:
    """Show when rollouts visited nodes, which pods they evicted, and who steered them."""
    if subject is not None and not _SUBJECT.fullmatch(subject):
        common.fail("name a node, such as gpu-7, or a pod with its namespace, such as ml/train-0", 2)
    node, pod = ("", subject) if subject and "/" in subject else (subject or "", "")
    start = 0 if since is None else _past_time("--since", since)
    end = math.inf if until is None else _past_time("--until", until)
    if start >= end:
        common.fail("--since must come before --until", 2)
    found = common.with_cluster(lambda client: report(client, node, pod), kubeconfig, context)
    part = history_totals.narrowed(found, rollout or "", start, end)
    if totals:
        output.show_rows(history_totals.by_namespace(part), totals_view.rows, format_)
    elif format_ == Format.TEXT and part != found and not (part.visits or part.decisions):
        common.say("Nothing on record fits these filters.")
    else:
        output.show(part, view.draw, format_)


def _past_time(flag: str, text: str) -> float:
    with contextlib.suppress(ValueError):
        return time.time() - durations.seconds(text)
    with contextlib.suppress(ValueError):
        moment = datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return common.fail(f"{flag} takes a span, such as 7d, a date, such as 2030-01-31, or an RFC 3339 time", 2)


async def report(client: Client, node: str = "", pod: str = "") -> History:
    try:
        live = await _in_flight(client)  # Before and after, since a visit may end or begin as we read.
        excerpts = await _excerpts(client, node, pod)
        found = history.joined(excerpts, node, pod, live | await _in_flight(client))
    except errors.NotFound:
        common.fail(messages.run("this cluster lacks a CRD of gpuguard's", schemas.APPLY))
    if node and not found.visits and not await client.find(resources.NODES, node):
        common.fail(f"there is no node named {node}, nor a record of one. For a pod, write NAMESPACE/{node}")
    return found


async def _excerpts(client: Client, node: str, pod: str) -> list[History]:
    wanted = [f"metadata.name={name}" for name in (pages.name_for(node), pages.DECISIONS)] if node else [""]
    found = []
    for fields in wanted:
        async for batch in client.pages(resources.HISTORIES, fields=fields):
            for obj in batch["items"]:
                try:
                    found.append(history.excerpt(pages.Page.model_validate(obj["spec"]), node, pod))
                except pydantic.ValidationError:
                    common.fail(f"cannot read gpuhistory/{objects.name(obj)}. Use the version that is installed")
    return found


async def _in_flight(client: Client) -> set[str]:
    rollouts = map(Rollout.read, await client.list(resources.ROLLOUTS))
    return {entries.id_of(rollout, slot) for rollout in rollouts for slot in rollout.status.in_flight}
