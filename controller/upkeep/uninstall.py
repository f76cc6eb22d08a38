"""Takes gpuguard out of a cluster without leaving a mark on it. Every step can safely be run again."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Awaitable, Callable

from gpuguard.admission import backstop
from gpuguard.api import names
from gpuguard.api.record import Phase
from gpuguard.basics import messages, objects
from gpuguard.basics.objects import Obj
from gpuguard.cluster import adoption, strategy
from gpuguard.cluster.daemons import Change, OperandDaemonSet
from gpuguard.cluster.nodes import NodeView
from gpuguard.cluster.pauses import Switch
from gpuguard.controller import moves
from gpuguard.controller.admission import audit
from gpuguard.controller.cluster.context import Context
from gpuguard.controller.upkeep import missing_drivers
from gpuguard.explain import look_alikes
from gpuguard.kube import errors, resources
from gpuguard.operands import toolkit_records, uninstall
from gpuguard.rollout.fleet import Fleet
from gpuguard.rollout.lifecycle import phases

POLL_SECONDS = 0.25
NOTICES_SECONDS = 15  # For taking notices off pods, even if the nodes have used up the timeout.
MAX_TRIES = 8

Say = Callable[[str], None]


class Refused(Exception):
    """Someone has to decide about these nodes, jobs or pods. `advice` says how to go on."""

    def __init__(self, reasons: dict[str, str], advice: str) -> None:
        super().__init__(reasons)
        self.reasons, self.advice = reasons, advice


def _nodes_refused(reasons: dict[str, str]) -> Refused:
    look = messages.command(f"gpuguard why {next(iter(reasons))}")
    release = messages.command("gpuguard release --node NODE")
    return Refused(reasons, "Look with `" + look + "`, then run `" + release + "`, or add --force")


def _jobs_refused(reasons: dict[Switch, str]) -> Refused:
    advice = (
        "gpuguard is stopped, so nothing else will resume a job. Remove the cause and run this again, "
        "or add --force and resume each job yourself. For the first, run"
    )
    named = {str(job): reason for job, reason in reasons.items()}
    return Refused(named, messages.offer(advice, moves.resuming_command(next(iter(reasons)))))


async def everything(context: Context, say: Say, *, force: bool, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    if not force:  # Before anything stops, so that a refusal leaves gpuguard working.
        _refuse(context, lambda node: uninstall.danger(node) or uninstall.race(node))
    await _stop_servers(context, deadline)
    say("Stopped admission and the controller.")
    await context.cluster.load()
    for daemon in {each for node in context.snapshot.gpu_nodes() for each in backstop.missing_on(node)}:
        await _retrying(functools.partial(missing_drivers.wake, context, daemon))
    # First, for no controller is left to do it if a node is refused below.
    still_paused = await moves.resume_all(context, say, (deadline - time.monotonic()) / 2)
    if still_paused and not force:
        raise _jobs_refused(still_paused)
    for job, reason in still_paused.items():
        say(messages.offer(f"{job} stays paused: {reason}. To resume it, run", moves.resuming_command(job)))
    if not force:
        _refuse(context, uninstall.danger)
    taken = [node.name for node in context.snapshot.nodes() if node.in_flight]
    await nodes(context, taken, say, force=force, timeout=deadline - time.monotonic())
    await context.cluster.load()
    for node in context.snapshot.nodes():
        if uninstall.is_marked(node):
            await _patch_node(context, node.name, uninstall.farewell_patch)
        if node.has_skip_taint:
            kept = f"{node.name} was skipped, and stays out of service. Once it is mended, uncordon it and run"
            say(messages.offer(kept, f"kubectl taint node {node.name} {names.SKIP_TAINT['key']}-"))
    for daemon in context.snapshot.daemons.values():
        await _restore_strategy(context, daemon, say)
    for daemon in look_alikes.once_guarded(context.snapshot):
        await _restore_strategy(context, daemon, say)
    await _withdraw_notices(context, say, max(deadline, time.monotonic() + NOTICES_SECONDS))
    await _close_records(context)
    await _remove_reports(context, say)
    say("Released every node and DaemonSet.")


async def nodes(context: Context, wanted: list[str], say: Say, *, force: bool, timeout: float) -> None:
    """Unwind these nodes' journals, each as soon as that is safe."""
    deadline, waiting = time.monotonic() + timeout, dict.fromkeys(wanted, "")
    while waiting:
        for name in list(waiting):
            node = await context.fresh_node(name)
            delay = uninstall.delay(node) if node else None
            if delay and not (force and time.monotonic() >= deadline):
                if waiting[name] != delay:
                    say(f"Waiting for {name}: {delay}.")
                waiting[name] = delay
                continue
            for task in node.tasks if node else ():
                await context.delete_pod(task)
            await _patch_node(context, name, uninstall.unwinding_patch)
            say(f"Released {name}.")
            del waiting[name]
        if waiting and not force and time.monotonic() >= deadline:
            raise _nodes_refused(waiting)
        await asyncio.sleep(POLL_SECONDS if waiting else 0)


def _refuse(context: Context, objection: Callable[[NodeView], str | None]) -> None:
    if reasons := {node.name: reason for node in context.snapshot.gpu_nodes() if (reason := objection(node))}:
        raise _nodes_refused(reasons)


async def _stop_servers(context: Context, deadline: float) -> None:
    client, name, namespace = context.client, context.settings.install.name, context.namespace
    # First, as it refuses the driver pods that the webhook does not see.
    for kind in (backstop.BINDING, backstop.ADMISSION_POLICY):
        await client.delete(kind, backstop.policy_name(context.settings))
    for configuration in (resources.MUTATING_WEBHOOKS, resources.VALIDATING_WEBHOOKS):
        await client.delete(configuration, name)
    for server in ("controller", "webhook"):
        with contextlib.suppress(errors.NotFound):
            stopped = {"spec": {"replicas": 0}}
            await client.patch(resources.DEPLOYMENTS, f"{name}-{server}", stopped, namespace, subresource="scale")
    controllers = "app.kubernetes.io/name=gpuguard,app.kubernetes.io/component=controller"
    while pods := await client.list(resources.PODS, namespace, labels=controllers):
        # A pod on a node that is down never finishes terminating, and is doing nothing either.
        hosts = (context.snapshot.node(pod["spec"].get("nodeName", "")) for pod in pods)
        if all(host and not host.ready for host in hosts):
            break
        if time.monotonic() >= deadline:
            running = {f"pod/{objects.name(pod)}": "the controller has not stopped" for pod in pods}
            look = f"kubectl describe pod -n {namespace} {objects.name(pods[0])}"
            raise Refused(running, messages.offer("Run this again once it has. To see why it still runs", look))
        await asyncio.sleep(POLL_SECONDS)
    await client.delete(resources.LEASES, name, namespace)
    await client.delete(backstop.KIND, name)


async def _patch_node(context: Context, name: str, decide: Callable[[NodeView], Obj | None]) -> None:
    async def attempt() -> None:
        node = await context.fresh_node(name, with_pods=False)
        if node and (patch := decide(node)):
            await context.patch_node(node, patch)

    await _retrying(attempt)


async def _restore_strategy(context: Context, daemon: OperandDaemonSet, say: Say) -> None:
    """RollingUpdate replaces every outdated pod at once, so first make sure that this harms nothing."""
    if names.ORIGINAL_STRATEGY not in objects.annotations(daemon.obj):
        return
    client, namespace = context.client, objects.namespace(daemon.obj)
    pods = [pod for node in context.snapshot.nodes() for owner, pod in node.operands if owner.key == daemon.key]
    disruptive = any(daemon.change_for(pod) == Change.DISRUPTIVE for pod in pods)
    is_staged = any(daemon.key in each.spec.targets for each in toolkit_records.active(Fleet(context.snapshot)))

    async def adopt(name: str) -> None:
        if patch := adoption.pod_patch(await client.get(resources.PODS, name, namespace), daemon):
            await client.patch(resources.PODS, name, patch, namespace)

    async def restore() -> None:
        obj = await client.get(resources.DAEMON_SETS, daemon.name, namespace)
        forget = {"metadata": {"annotations": {names.ORIGINAL_STRATEGY: None}}}
        if patch := forget if disruptive or is_staged else strategy.restore_patch(obj):
            await client.patch(resources.DAEMON_SETS, daemon.name, patch, namespace)

    for pod in pods:
        if daemon.change_for(pod) == Change.COSMETIC:
            await _retrying(adopt, pod.name)
    await _retrying(restore)
    if disruptive:
        say(f"Left {daemon.key} on OnDelete: rolling its outdated pods would take GPUs from running jobs.")
    elif is_staged:
        say(f"Left {daemon.key} on OnDelete: its rollout had not finished, and each new pod restarts a runtime.")
    elif pods and adoption.loses_tolerations(daemon):
        say(f"Pods of {daemon.key} may restart once, when its operator drops our tolerations. Jobs keep running.")


async def _withdraw_notices(context: Context, say: Say, deadline: float) -> None:
    """Nobody is going to evict these pods. A team's admission policy may refuse, and must not stop the uninstall."""
    pods = (pod for node in context.snapshot.nodes() for pod in node.pods)
    notified = [pod for pod in pods if pod.notice is not None or pod.lifetime.waited_for]
    patch = {"metadata": {"annotations": {names.EVICTION_NOTICE: None, names.WAITED_FOR: None}}}
    for done, pod in enumerate(sorted(notified, key=lambda pod: pod.notice is None)):
        if time.monotonic() > deadline:  # Every job of a large fleet may have been told.
            say(f"Time ran out. {len(notified) - done:,} of the pods keep a notice, which no longer holds.")
            return
        try:
            await context.client.patch(resources.PODS, pod.name, patch, pod.namespace)
        except errors.NotFound:
            continue
        except errors.KubeError as error:
            say(f"Pod {pod.key} keeps its notice, because {error}.")


async def _close_records(context: Context) -> None:
    fleet = Fleet(context.snapshot)
    for rollout in (*fleet.active, *toolkit_records.active(fleet)):
        ended = phases.concluded(rollout, Phase.CANCELLED, "gpuguard was released", context.clock())
        with contextlib.suppress(errors.NotFound):
            status = {"status": ended.status.as_json()}
            await context.client.patch(resources.ROLLOUTS, rollout.name, status, subresource="status")
    for task in await context.client.list(resources.PODS, context.namespace, labels=names.TASK):
        await context.client.delete(resources.PODS, objects.name(task), context.namespace)


async def _remove_reports(context: Context, say: Say) -> None:
    """They harm nobody, and another project's server may hold them, so a failure does not stop the uninstall."""
    try:
        await _retrying(lambda: audit.remove_reports(context.client))
    except errors.KubeError as error:
        remove = f"kubectl delete policyreports,clusterpolicyreports -A -l {audit.OURS}"
        say(messages.run(f"Any PolicyReports are left, because {error}", remove))


async def _retrying(attempt: Callable[..., Awaitable[None]], *arguments: str) -> None:
    for tries_left in reversed(range(MAX_TRIES)):
        try:
            return await attempt(*arguments)
        except errors.NotFound:
            return None
        except errors.KubeError as error:
            if isinstance(error, errors.Forbidden) or not tries_left:
                raise
            await asyncio.sleep(POLL_SECONDS)
    return None
