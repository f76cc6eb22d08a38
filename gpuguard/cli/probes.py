"""The checks of `gpuguard doctor` that ask the API server. They make only reads and dry runs."""

import base64
from collections.abc import Awaitable, Callable

from gpuguard.api import durations, schemas
from gpuguard.basics import objects
from gpuguard.basics.objects import Obj
from gpuguard.certs import issuing, rotation
from gpuguard.cli import lookups, pin_probe
from gpuguard.cluster import helm
from gpuguard.controller.admission import reachability
from gpuguard.controller.cluster.context import Context
from gpuguard.controller.crds import definitions
from gpuguard.controller.host import pods
from gpuguard.explain import phrases
from gpuguard.explain.doctor import Result, result
from gpuguard.kube import errors, resources

# Ours and cert-manager's are both renewed 30 days ahead.
EXPIRY_WARNING_SECONDS = 14 * rotation.DAY
POD_SECURITY = "pod-security.kubernetes.io/enforce"

Probe = Callable[[Context], Awaitable[Result]]


async def controller(context: Context) -> Result:
    """This only learns whether the user may look. A controller that is down is a finding, which overrules it."""
    await lookups.lease(context)
    return result("controller", "ok", "a controller holds the Lease")


async def crds(context: Context) -> Result:
    for wanted in definitions.wanted():
        installed = await context.client.find(resources.CRDS, objects.name(wanted))
        if fault := schemas.fault(installed, wanted) if installed else f"CRD {objects.name(wanted)} is missing":
            return result("crds", "problem", fault, schemas.APPLY)
    return result("crds", "ok", "the CRDs have every field of this version")


async def webhook(context: Context) -> Result:
    reinstall = helm.upgrade(context.snapshot)
    for resource, configuration in (await _configurations(context)).items():
        if configuration is None:
            message = f"the {resource} {context.settings.install.name} is missing, so writes go unguarded"
            return result("webhook", "problem", message, reinstall)
    answer = await reachability.probe(context.client)
    if answer.reachable:
        return result("webhook", "ok", f"{answer.detail}, as a dry run shows")
    if "cannot create resource" in answer.detail:
        raise errors.Forbidden(403, {"message": answer.detail})
    if answer.reachable is None:
        return result("webhook", "problem", f"cannot try the webhook: {answer.detail}", reinstall)
    message = f"{answer.detail}. If its pods are ready, a firewall may keep the control plane from their port"
    get_pods = f"kubectl get pods {phrases.pods_of('webhook', context.namespace)}"
    return result("webhook", "problem", message, get_pods, _logs(context))


async def certificates(context: Context) -> Result:
    now, check = context.clock(), "certificates"
    hooks = [hook for each in (await _configurations(context)).values() if each for hook in each["webhooks"]]
    bundles = {hook["name"]: base64.b64decode(hook["clientConfig"].get("caBundle", "")) for hook in hooks}
    if empty := [name for name, pem in bundles.items() if not _has_current_certificate(pem, now)]:
        message = "the caBundle of these webhooks is empty or expired, so the API server cannot call them"
        return result(check, "problem", message, _logs(context), items=empty)
    try:
        secret = await _serving_secret(context)
    except errors.Forbidden:
        message = "every caBundle is current, but you may not read the Secret with the serving certificate"
        return result(check, "skipped", message, f"kubectl auth can-i get secrets -n {context.namespace}")
    chain = issuing.read(base64.b64decode(objects.dig(secret, "data", "tls.crt", default="")))
    if not chain:
        return result(check, "problem", "no Secret holds a serving certificate", _logs(context))
    left = issuing.expiry(chain[0]) - now
    if left < EXPIRY_WARNING_SECONDS:
        when = f"expires in {durations.describe(left)}" if left > 0 else f"expired {durations.describe(-left)} ago"
        return result(check, "problem", f"the serving certificate {when}, and is not being renewed", _logs(context))
    trusted = (name for name, pem in bundles.items() if any(rotation.is_trusted(each, pem, now) for each in chain))
    if distrusting := sorted(bundles.keys() - set(trusted)):
        message = "the caBundle of these webhooks does not trust the serving certificate"
        return result(check, "problem", message, _logs(context), items=distrusting)
    return result(check, "ok", f"trusted by every webhook, and good for {int(left // rotation.DAY)} more days")


async def host_tasks(context: Context) -> Result:
    check, namespace = "host-tasks", context.namespace
    if not context.settings.host_tasks.enabled:
        message = "host tasks are off, so no node can be rebooted and no stale readiness file is cleared"
        return result(check, "advice", message, helm.upgrade(context.snapshot, "hostTasks.enabled=true"))
    allow = f"kubectl label namespace {namespace} {POD_SECURITY}=privileged --overwrite"
    level = objects.labels(await context.client.get(resources.NAMESPACES, namespace)).get(POD_SECURITY)
    if level not in (None, "privileged"):
        message = f"Pod Security level {level} in namespace {namespace} refuses the pods that reboot nodes"
        return result(check, "problem", message, allow)
    # The cluster's default level, and other admission policies, show only when asked. No such node or boot exists.
    pod = pods.reboot(context.settings, namespace, "gpuguard-doctor.invalid", "none")
    pod["metadata"]["name"] = "gpuguard-doctor"
    try:
        await context.client.create(resources.PODS, pod, dry_run=True)
    except errors.ApiError as error:
        if "cannot create resource" not in str(error):
            command = allow if "PodSecurity" in str(error) else "kubectl get validatingwebhookconfigurations"
            return result(check, "problem", f"the pod that reboots a node would be refused: {error}", command)
        if level is None:
            raise
    return result(check, "ok", f"namespace {namespace} admits the pod that reboots a node")


PROBES: dict[str, Probe] = {
    "controller": controller,
    "crds": crds,
    "webhook": webhook,
    "certificates": certificates,
    "pin": pin_probe.check,
    "host-tasks": host_tasks,
}


async def run(check: str, context: Context) -> Result:
    try:
        return await PROBES[check](context)
    except errors.Forbidden as error:
        cause = str(error).rpartition("is forbidden: ")[2]
        return result(check, "skipped", f"not checked: {cause}", "kubectl auth can-i --list")


async def _configurations(context: Context) -> dict[str, Obj | None]:
    kinds = (resources.MUTATING_WEBHOOKS, resources.VALIDATING_WEBHOOKS)
    return {kind.kind: await context.client.find(kind, context.settings.install.name) for kind in kinds}


async def _serving_secret(context: Context) -> Obj | None:
    """cert-manager's if it injects the caBundle, or else the webhook's own."""
    name = context.settings.install.name
    configuration = await context.client.find(resources.VALIDATING_WEBHOOKS, name) or {}
    suffix = "serving" if "cert-manager.io/inject-ca-from" in objects.annotations(configuration) else "tls"
    return await context.client.find(resources.SECRETS, f"{name}-{suffix}", context.namespace)


def _has_current_certificate(pem: bytes, now: float) -> bool:
    return any(issuing.is_current(certificate, now) for certificate in issuing.read(pem))


def _logs(context: Context) -> str:
    return f"kubectl logs {phrases.pods_of('webhook', context.namespace)}"
