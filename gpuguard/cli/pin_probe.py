"""The check of `gpuguard doctor` that a new driver pod really gets the revision that its node should run."""

from gpuguard.admission import backstop
from gpuguard.api import names
from gpuguard.basics import objects
from gpuguard.basics.words import counted
from gpuguard.cluster import helm
from gpuguard.cluster.daemons import OperandDaemonSet
from gpuguard.cluster.nodes import NodeView
from gpuguard.controller.cluster.context import Context
from gpuguard.explain import phrases, pins
from gpuguard.explain.doctor import Result, result
from gpuguard.kube import errors, resources
from gpuguard.rollout.fleet import Fleet

CHECK = "pin"
HOOK = "pods.gpuguard.io"
# The hook takes whoever may do this, in every namespace, for the DaemonSet controller.
_MAKES_DAEMON_PODS = {"group": "apps", "resource": "daemonsets", "subresource": "status", "verb": "update"}


async def check(context: Context) -> Result:
    fleet, settings = Fleet(context.snapshot), context.settings
    if not (pinned := list(pins.pinned(fleet))):
        return result(CHECK, "ok", "no policy has a driver pod to pin")
    if not (settings.enforcing and settings.pin.enabled):
        message = "nothing is pinned, so a recreated driver pod or a joining node gets ahead of its rollout"
        setting = "pin.enabled=true" if settings.enforcing else "mode=enforce"
        return result(CHECK, "advice", message, helm.upgrade(context.snapshot, setting))
    if problem := await _in_the_installation(context, fleet):
        return problem

    await _require_right_to_try(context)
    if unpinned := [daemon.key for daemon, nodes in pinned if not await _is_pinned(context, daemon, nodes[0])]:
        message = "a dry run of a new pod of these was not pinned, so the webhook is not reached or cannot decide"
        logs = f"kubectl logs {phrases.pods_of('webhook', context.namespace)}"
        return result(CHECK, "problem", message, logs, helm.upgrade(context.snapshot), items=unpinned)
    if not settings.pin.backstop:
        message = "the backstop is off, so a driver that is being held back reaches new pods while the webhook is down"
        return result(CHECK, "advice", message, helm.upgrade(context.snapshot, "pin.backstop=true"))
    return result(CHECK, "ok", f"new pods of {counted(len(pinned), 'DaemonSet')} are pinned, as a dry run shows")


async def _in_the_installation(context: Context, fleet: Fleet) -> Result | None:
    client, settings, reinstall = context.client, context.settings, helm.upgrade(context.snapshot)
    configuration = await client.find(resources.MUTATING_WEBHOOKS, settings.install.name) or {}
    if all(hook["name"] != HOOK for hook in configuration.get("webhooks", ())):
        return result(CHECK, "problem", f"the webhook {HOOK} is missing, so no new driver pod is pinned", reinstall)
    if not backstop.wanted(fleet).daemon_sets:
        return None
    consequence = "so a driver that is being held back would reach new pods while the webhook is down"
    for kind in (backstop.ADMISSION_POLICY, backstop.BINDING):
        if not await client.find(kind, name := backstop.policy_name(settings)):
            return result(CHECK, "problem", f"the {kind.kind} {name} is missing, {consequence}", reinstall)
    if not await client.find(backstop.KIND, settings.install.name):
        logs = f"kubectl logs {phrases.pods_of('controller', context.namespace)}"
        return result(CHECK, "problem", f"the controller has written no {backstop.KIND.kind}, {consequence}", logs)
    return None


async def _require_right_to_try(context: Context) -> None:
    review = {"spec": {"resourceAttributes": _MAKES_DAEMON_PODS}}
    answer = await context.client.request("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", body=review)
    if not answer["status"]["allowed"]:
        raise errors.Forbidden(
            403, {"message": "a dry run of a driver pod needs the right to update daemonsets/status"}
        )


async def _is_pinned(context: Context, daemon: OperandDaemonSet, node: NodeView) -> bool:
    try:
        pod = await context.client.create(resources.PODS, pins.next_pod(daemon, node), dry_run=True)
    except errors.ApiError as error:
        if backstop.policy_name(context.settings) in str(error):
            return False
        raise errors.Forbidden(403, {"message": str(error)}) from error  # So it is reported as not checked.
    return names.PINNED in objects.annotations(pod)
