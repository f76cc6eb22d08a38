"""gpuguard release"""

from typing import Annotated

import typer

from gpuguard.basics import messages
from gpuguard.cli import common, installed
from gpuguard.controller.cluster.context import Context
from gpuguard.controller.upkeep import uninstall


def command(
    node: Annotated[
        list[str] | None,
        typer.Option(metavar="NODE", help="Return only this node to service, as it is, and leave gpuguard running."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Also return nodes that are safer left isolated.")] = False,
    timeout: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="How long to wait for nodes that are rebooting.")
    ] = 240,
    yes: common.Yes = False,
    namespace: installed.Namespace = None,
    kubeconfig: common.Kubeconfig = None,
    context: common.KubeContext = None,
) -> None:
    """Stop gpuguard and undo its marks on nodes and DaemonSets. `helm uninstall` runs this."""
    if not node and not yes and common.is_at_a_terminal():
        common.say(
            "Without --node, this stops gpuguard in the whole cluster: its webhook, its controller and every rollout.",
            "The GPU operators may then restart drivers under running jobs.",
            err=True,
        )
        common.confirm("Stop gpuguard?")

    async def run(found: Context) -> None:
        if not node:
            return await uninstall.everything(found, common.say, force=force, timeout=timeout)
        for name in node:
            view = found.snapshot.node(name)
            if view is None or not (view.in_flight or view.fenced):
                common.fail(messages.run(f"gpuguard holds no node named {name}", "gpuguard status"))
        return await uninstall.nodes(found, node, common.say, force=force, timeout=timeout)

    try:
        installed.run(run, namespace, kubeconfig, context, required=False)
    except uninstall.Refused as refused:
        for name, reason in refused.reasons.items():
            common.say(f"{name} is left as it is: {reason}.")
        common.fail("not released. " + refused.advice)
