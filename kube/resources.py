"""The kinds of object we talk to the API server about, and where they live."""

from typing import Any, NamedTuple
from urllib.parse import quote

Obj = dict[str, Any]


class Resource(NamedTuple):
    api_version: str
    kind: str
    plural: str
    namespaced: bool

    def path(self, namespace: str | None = None, name: str | None = None, subresource: str | None = None) -> str:
        root = "/apis/" if "/" in self.api_version else "/api/"
        scope = ["namespaces", namespace] if self.namespaced and namespace else []
        parts = [*scope, self.plural, name, subresource]
        return root + "/".join([self.api_version, *(quote(part, safe="") for part in parts if part)])


CONFIG_MAPS = Resource("v1", "ConfigMap", "configmaps", True)
NAMESPACES = Resource("v1", "Namespace", "namespaces", False)
NODES = Resource("v1", "Node", "nodes", False)
PODS = Resource("v1", "Pod", "pods", True)
SECRETS = Resource("v1", "Secret", "secrets", True)
SERVICE_ACCOUNTS = Resource("v1", "ServiceAccount", "serviceaccounts", True)

CONTROLLER_REVISIONS = Resource("apps/v1", "ControllerRevision", "controllerrevisions", True)
DAEMON_SETS = Resource("apps/v1", "DaemonSet", "daemonsets", True)
DEPLOYMENTS = Resource("apps/v1", "Deployment", "deployments", True)
REPLICA_SETS = Resource("apps/v1", "ReplicaSet", "replicasets", True)

CRDS = Resource("apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions", False)
DISRUPTION_BUDGETS = Resource("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets", True)
EVENTS = Resource("events.k8s.io/v1", "Event", "events", True)
LEASES = Resource("coordination.k8s.io/v1", "Lease", "leases", True)
MUTATING_WEBHOOKS = Resource(
    "admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration", "mutatingwebhookconfigurations", False
)
VALIDATING_WEBHOOKS = Resource(
    "admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration", "validatingwebhookconfigurations", False
)
RESOURCE_CLAIMS = Resource("resource.k8s.io/v1", "ResourceClaim", "resourceclaims", True)
RESOURCE_SLICES = Resource("resource.k8s.io/v1", "ResourceSlice", "resourceslices", False)

POLICIES = Resource("gpuguard.io/v1alpha1", "GPURolloutPolicy", "gpurolloutpolicies", False)
ROLLOUTS = Resource("gpuguard.io/v1alpha1", "GPURollout", "gpurollouts", False)
