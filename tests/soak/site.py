"""What all seeds share: one control plane, one Helm release, and the proxy that the controllers talk through."""

import base64
import contextlib
from typing import NamedTuple

from aiohttp import web

from gpuguard.cli import doctor, installed, status
from gpuguard.kube import errors, resources
from gpuguard.sandbox.cluster import Cluster
from gpuguard.sandbox.install import Installation
from gpuguard.sandbox.proxy import Proxy
from gpuguard.sandbox.servers import NAMESPACE
from gpuguard.sandbox.sim import crds, dra
from tests.support import eventually

_NOT_CHART = "app.kubernetes.io/component notin (webhook,controller)"
# What the manual says to back up, in the order in which to restore it.
BACKED_UP = (resources.VERDICTS, resources.POLICIES, resources.ROLLOUTS, resources.HISTORIES)
_CLUSTER_WIDE = (*BACKED_UP, crds.CLUSTER_POLICIES, crds.NVIDIA_DRIVERS)
_OF_NODES = (crds.NODE_MODULES, resources.RESOURCE_SLICES)
_OPERANDS = (resources.DAEMON_SETS, resources.CONTROLLER_REVISIONS)
_BY_NAMESPACE = {
    "gpu-operator": _OPERANDS,
    "kube-amd-gpu": (crds.DEVICE_CONFIGS, crds.MODULES, *_OPERANDS),
    "jobs": (
        resources.DEPLOYMENTS,
        resources.REPLICA_SETS,
        resources.JOBS,
        resources.DISRUPTION_BUDGETS,
        dra.CLAIM_TEMPLATES,
    ),
}


async def commands_in_this_process(cluster):
    """The JSON of `doctor` and `status`, from one reading of the cluster. Running both costs several times as much."""
    context = await installed.context(cluster.client, None)
    return [(await command.report(context)).model_dump(mode="json", by_alias=True) for command in (doctor, status)]


class RevokingProxy(Proxy):
    """Refuses a replaced token at once. The API server would remember it as good for ten seconds."""

    def __init__(self, cluster):
        super().__init__(cluster.plane)
        self._cluster, self._token = cluster, None
        self.kubeconfig = cluster.plane.directory / "rotating.kubeconfig"

    async def rotate_token(self):
        while True:
            with contextlib.suppress(errors.Unreachable, errors.Forbidden):  # The API server may be restarting.
                token = await self._cluster.token_for("gpuguard-controller", NAMESPACE)
                break
        self._cluster.plane.write_kubeconfig("next", token, self.url).replace(self.kubeconfig)
        self._token = token

    def calm(self):
        self.chances, self.requests, self.injected, self._injections = {}, [], [], []

    async def _handle(self, incoming):
        if not incoming.headers.get("Authorization", "").endswith(self._token):
            return web.json_response({"kind": "Status", "code": 401, "message": "Unauthorized"}, status=401)
        return await super()._handle(incoming)


class Site(NamedTuple):
    cluster: Cluster
    gpuguard: Installation
    proxy: RevokingProxy

    @classmethod
    async def create(cls, cluster, webhooks=2):
        await crds.install(cluster.client)
        values = {"webhook": {"replicas": webhooks}, "flapping": {"settle": "300ms"}}
        gpuguard = await Installation.create(cluster, values, controller=False)
        proxy = await cluster.exits.enter_async_context(RevokingProxy(cluster))
        await proxy.rotate_token()
        return cls(cluster, gpuguard, proxy)

    async def clear(self):
        """Remove what a seed made, and nothing of the release."""
        client = self.cluster.client
        self.proxy.calm()
        await self.cluster.plane.start_api_server()
        await self.gpuguard.webhook.start()
        namespaced = [kind.path(namespace) for namespace, kinds in _BY_NAMESPACE.items() for kind in kinds]
        # The webhook lets a vendor's resource go only once it has seen that no job needs its driver.
        await self._delete([resources.NODES.path()])
        await eventually(lambda: self._delete([*(kind.path() for kind in _CLUSTER_WIDE), *namespaced]))
        await self._delete(kind.path() for kind in _OF_NODES)
        # Kubernetes' controllers may still have had a write under way.
        while left := {pod["metadata"]["namespace"] for pod in await client.list(resources.PODS, labels=_NOT_CHART)}:
            for namespace in left:
                query = {"labelSelector": _NOT_CHART, "gracePeriodSeconds": 0}
                await client.request("DELETE", resources.PODS.path(namespace), query)
        await self._forget_events()

    async def _forget_events(self):
        """The commands search them all. The API server would delete them one by one, and it caches none."""
        ends = {"key": b"/registry/events/", "range_end": b"/registry/events0"}
        body = {field: base64.b64encode(key).decode() for field, key in ends.items()}
        async with self.cluster.plane.etcd_api() as etcd, etcd.post("/v3/kv/deleterange", json=body) as response:
            response.raise_for_status()

    async def _delete(self, paths):
        """Whether all of them went."""
        try:
            for path in paths:
                with contextlib.suppress(errors.NotFound):  # Kubernetes 1.33 has no ResourceSlices of this version.
                    query = {"propagationPolicy": "Background"}  # A Job's default is Orphan.
                    await self.cluster.client.request("DELETE", path, query)
        except errors.Forbidden:
            return False
        return True
