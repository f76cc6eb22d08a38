"""gpuguard release"""

from typing import Annotated

import typer

from cli import common, installed
from controller.upkeep import uninstall
from kube.client import Client


def command(
    node: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NODE", help="Give back only this node, in whatever state it is, and leave gpuguard running."
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Also give back nodes that are safer left isolated.")] = False,
    timeout: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="How long to wait for nodes that are rebooting.")
    ] = 240,
    namespace: installed.Namespace = None,
    kubeconfig: common.Kubeconfig = None,
    context: common.KubeContext = None,
) -> None:
    """Stop gpuguard and undo its marks on nodes and DaemonSets. `helm uninstall` runs this."""

    async def run(client: Client) -> None:
        found = await installed.context(client, namespace, required=False)
        if not node:
            return await uninstall.everything(found, common.say, force=force, timeout=timeout)
        for name in node:
            view = found.snapshot.node(name)
            if view is None or not (view.in_flight or view.fenced):
                common.fail(f"gpuguard holds no node named {name}. Run: gpuguard status")
        return await uninstall.nodes(found, node, common.say, force=force, timeout=timeout)

    try:
        common.with_cluster(run, kubeconfig, context)
    except uninstall.Refused as refused:
        for name, reason in refused.reasons.items():
            common.say(f"{name} is left as it is: {reason}.")
        first = next(iter(refused.reasons))
        common.fail(
            f"not released. Look with `gpuguard why {first}`, then run `gpuguard release --node NODE`, or add --force"
        )
