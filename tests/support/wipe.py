"""Empty a cluster in a fraction of the time that starting a new one takes."""

import asyncio
import contextlib

from basics.objects import Kind
from kube import errors, resources
from sandbox.sim import dra, jobs

SYSTEM_NAMESPACES = {"default", "kube-system", "kube-public", "kube-node-lease"}
RBAC = "rbac.authorization.k8s.io/v1"
ADMISSION = "admissionregistration.k8s.io/v1"

GATEKEEPERS = [
    resources.MUTATING_WEBHOOKS,
    resources.VALIDATING_WEBHOOKS,
    Kind(ADMISSION, "ValidatingAdmissionPolicyBinding", "validatingadmissionpolicybindings", False),
    Kind(ADMISSION, "ValidatingAdmissionPolicy", "validatingadmissionpolicies", False),
]
OWNERS = [
    resources.DAEMON_SETS,
    resources.DEPLOYMENTS,
    resources.REPLICA_SETS,
    Kind("apps/v1", "StatefulSet", "statefulsets", True),
    jobs.JOBS,
]
THE_REST = [
    resources.PODS,
    resources.NODES,
    resources.CONTROLLER_REVISIONS,
    resources.DISRUPTION_BUDGETS,
    resources.RESOURCE_CLAIMS,
    resources.RESOURCE_SLICES,
    resources.EVENTS,
    resources.LEASES,
    resources.SECRETS,
    resources.CONFIG_MAPS,
    resources.SERVICE_ACCOUNTS,
    Kind("v1", "Service", "services", True),
    Kind("v1", "ResourceQuota", "resourcequotas", True),
    Kind("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies", True),
    Kind("node.k8s.io/v1", "RuntimeClass", "runtimeclasses", False),
    dra.DEVICE_CLASSES,
    dra.CLAIM_TEMPLATES,
    Kind("scheduling.k8s.io/v1", "PriorityClass", "priorityclasses", False),
    Kind(RBAC, "Role", "roles", True),
    Kind(RBAC, "RoleBinding", "rolebindings", True),
    Kind(RBAC, "ClusterRole", "clusterroles", False),
    Kind(RBAC, "ClusterRoleBinding", "clusterrolebindings", False),
]
NOT_BUILT_IN = "!kubernetes.io/bootstrapping,provider!=kubernetes,!apiserver.kubernetes.io/identity"


async def wipe(client):
    """CRDs stay, because a new one holds up its first writes for seconds. Their objects go."""
    await _sweep(client, GATEKEEPERS)
    namespaces = [ns for ns in await client.list(resources.NAMESPACES) if _name(ns) not in SYSTEM_NAMESPACES]
    for namespace in namespaces:  # Nothing can be created in a terminating namespace.
        with contextlib.suppress(errors.Conflict):
            await client.delete(resources.NAMESPACES, _name(namespace))
    await _sweep(client, OWNERS + [_custom(crd) for crd in await client.list(resources.CRDS)])
    kinds = THE_REST
    while await _sweep(client, kinds):  # Controllers may still have had a write under way.
        kinds = [resources.PODS, resources.CONTROLLER_REVISIONS, resources.EVENTS, *OWNERS]
    for namespace in namespaces:  # In place of the namespace controller, which the tests run without.
        with contextlib.suppress(errors.NotFound):
            emptied = {"metadata": {"name": _name(namespace)}, "spec": {"finalizers": []}}
            await client.replace(resources.NAMESPACES, emptied, subresource="finalize")


async def _sweep(client, kinds):
    return any(await asyncio.gather(*(_remove_all(client, kind) for kind in kinds)))


async def _remove_all(client, kind):
    try:
        found = [obj for obj in await client.list(kind, labels=NOT_BUILT_IN) if not _is_the_planes(obj)]
    except errors.NotFound:  # This version of Kubernetes does not serve the kind.
        return False
    if kind == resources.EVENTS:
        for namespace in {obj["metadata"]["namespace"] for obj in found}:
            await client.request("DELETE", kind.path(namespace))
    else:
        await asyncio.gather(*(_remove(client, kind, obj["metadata"]) for obj in found))
    return bool(found)


async def _remove(client, kind, metadata):
    name, namespace = metadata["name"], metadata.get("namespace")
    await client.delete(kind, name, namespace, grace_seconds=0)
    if metadata.get("finalizers"):
        with contextlib.suppress(errors.NotFound):
            await client.patch(kind, name, {"metadata": {"finalizers": None}}, namespace)


def _is_the_planes(obj):
    if obj["kind"] in ("ServiceAccount", "ConfigMap"):
        return obj["metadata"]["namespace"] == "kube-system"
    return obj["kind"] == "PriorityClass" and _name(obj).startswith("system-")


def _custom(crd):
    spec = crd["spec"]
    version = next(version["name"] for version in spec["versions"] if version["storage"])
    names = spec["names"]
    return Kind(f"{spec['group']}/{version}", names["kind"], names["plural"], spec["scope"] == "Namespaced")


def _name(obj):
    return obj["metadata"]["name"]
