"""gpuguard reboot"""

from collections import defaultdict
from typing import Annotated

import typer

from gpuguard.api.record import Boot, RolloutSpec
from gpuguard.basics import messages, objects
from gpuguard.basics.words import counted
from gpuguard.cli import common, installed, output, plan
from gpuguard.cli.views import plan as view
from gpuguard.cluster import helm
from gpuguard.cluster.nodes import NodeView
from gpuguard.controller.cluster.context import Context
from gpuguard.explain import phrases
from gpuguard.kube import resources
from gpuguard.operands import pending
from gpuguard.rollout import in_memory
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.state import capacity, cordoned


def command(
    nodes: Annotated[list[str] | None, typer.Argument(metavar="NODE", help="The nodes to reboot.")] = None,
    selector: Annotated[
        str | None, typer.Option("--selector", "-l", metavar="LABELS", help="Reboot the GPU nodes it selects.")
    ] = None,
    namespace: installed.Namespace = None,
    kubeconfig: common.Kubeconfig = None,
    context: common.KubeContext = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the plan for it, and write nothing.")] = False,
) -> None:
    """Drain and reboot GPU nodes under their policy, for example after a kernel update."""
    if bool(nodes) == bool(selector):
        common.fail("name the nodes, or give --selector, but not both", 2)

    async def run(found: Context) -> None:
        if not found.settings.host_tasks.enabled:
            enable = helm.upgrade(found.snapshot, "hostTasks.enabled=true")
            common.fail(messages.run("host tasks are off, so nothing can reboot", enable))
        chosen = await _selected(found, selector) if selector else _named(found, nodes or [])
        by_policy = _by_policy(Fleet(found.snapshot), chosen)
        for boots in by_policy.values():
            if capacity.size([each.as_json() for each in boots]) > capacity.MAX_REBOOT_BYTES:
                common.fail(f"{len(boots):,} nodes are too many for one GPURollout. Select them in several parts", 2)
        specs = [RolloutSpec(type="Reboot", policy=policy, reboots=tuple(boots)) for policy, boots in by_policy.items()]
        if dry_run:
            await _show_plan(found, specs)
            return
        for spec in specs:
            created = await found.client.create(
                resources.ROLLOUTS, {"metadata": {"generateName": "reboot-"}, "spec": spec.as_json()}
            )
            count = counted(len(spec.reboots), "node")
            common.say(f"gpurollout/{objects.name(created)} created: {count} under policy {spec.policy}")
        for node in chosen:
            if reason := cordoned.obstacle(node):
                common.say(f"{node.name} has to wait: " + reason)
        common.say(common.FOLLOW)

    installed.run(run, namespace, kubeconfig, context)


async def _show_plan(context: Context, specs: list[RolloutSpec]) -> None:
    proposed = [in_memory.record(f"reboot-{spec.policy}-planned", spec) for spec in specs]
    output.show(await plan.report(context, proposed=proposed), view.draw, output.Format.TEXT)
    common.say("This was a dry run: no reboot is staged.")


async def _selected(context: Context, selector: str) -> list[NodeView]:
    matching = {objects.name(node) for node in await context.client.list(resources.NODES, labels=selector)}
    chosen = [node for node in context.snapshot.gpu_nodes() if node.name in matching]
    for node in chosen:
        if node.skipped:
            common.say(f"Leaving out {node.name}: it has the label {node.skip_label}")
    return [node for node in chosen if not node.skipped] or common.fail(f"no GPU node matches {selector}")


def _named(context: Context, names: list[str]) -> list[NodeView]:
    chosen = []
    for name in dict.fromkeys(names):
        node = context.snapshot.node(name)
        if node is None or not node.vendors:
            common.fail(messages.run(f"there is no GPU node named {name}", "kubectl get nodes"))
        if node.skipped:
            common.fail(messages.run(f"{name} is marked to be skipped", phrases.unskip_command(name, node.skip_label)))
        chosen.append(node)
    return chosen


def _by_policy(fleet: Fleet, nodes: list[NodeView]) -> dict[str, list[Boot]]:
    boots = defaultdict(list)
    for node in nodes:
        policy = fleet.policy_of(node)
        if policy is None:
            common.fail(f"no GPURolloutPolicy selects {node.name}; " + pending.command(fleet.snapshot.resources))
        if policy.spec.reboot == "Never":
            edit = f"kubectl edit gpurolloutpolicy {policy.name}"
            common.fail(messages.run(f"policy {policy.name} has reboot: Never", edit))
        boots[policy.name].append(Boot(node=node.name, boot_id=node.boot_id))
    return boots
