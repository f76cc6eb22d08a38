"""Kernel Module Management: it loads and unloads the driver as each node's version label says."""

from basics.objects import Obj
from kube.client import Client
from sandbox.sim import crds, objects
from sandbox.sim.activity import Queue
from sandbox.sim.amd import names
from sandbox.sim.container import is_missing
from sandbox.sim.host import Host
from sandbox.sim.world import World

_CORDON = {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}


class Kmm:
    def __init__(self, world: World, client: Client) -> None:
        self._world, self._client = world, client
        self._modules = world.mirror(crds.MODULES)
        self._node_modules = world.mirror(crds.NODE_MODULES)
        self._busy: set[str] = set()
        self._queue = Queue(world.activity, self._reconcile)
        self._modules.on_change(lambda _: self._queue.add(*world.hosts))
        world.host_listeners.append(self._on_host)

    def _on_host(self, host: Host) -> None:
        if host.vendor == "amd":
            self._queue.add(host.name)

    async def _reconcile(self, name: str) -> None:
        host = self._world.hosts.get(name)
        if not host or host.vendor != "amd" or host.host_driver:
            return
        if not host.up:
            if host.is_unreachable:
                await self._mark(host, ready=False)
            return
        wanted = self._wanted(host)
        await self._write(host, "spec", wanted)
        if host.driver and self._entry(host, "status").get("config") != wanted.get("config"):
            await self._unload(host)
        elif host.driver:
            await self._mark(host, ready=True)
        if host.up and not host.driver:
            await self._write(host, "status", {})
            await self._mark(host, ready=False)
            if wanted:
                await self._load(host, wanted)

    def _wanted(self, host: Host) -> Obj:
        """The node's entry for the module; empty if it should not be loaded."""
        module, node = self._modules.items.get(names.KEY), host.node
        version = objects.labels(node).get(names.VERSION)
        if not module or not version or not objects.matches(node, module["spec"]["selector"]):
            return {}
        # Kubernetes' own taints lag behind the node, so the host and the cordon are read instead.
        taints = [taint for taint in objects.taints(node) if not taint["key"].startswith("node.kubernetes.io/")]
        taints += [_CORDON] if objects.dig(node, "spec.unschedulable") else []
        if not all(objects.tolerates(module["spec"].get("tolerations", []), taint) for taint in taints):
            return {}
        container = module["spec"]["moduleLoader"]["container"]
        if version != container["version"]:  # An older version stays loaded, but is never loaded again.
            return self._entry(host, "spec") if host.driver else {}
        for mapping in container["kernelMappings"]:
            if mapping["literal"] == host.kernel:
                image = mapping["containerImage"].replace("${KERNEL_FULL_VERSION}", host.kernel)
                config = {
                    "containerImage": image,
                    "imagePullPolicy": "IfNotPresent",
                    "insecurePull": False,
                    "kernelVersion": host.kernel,
                    "modprobe": container["modprobe"],
                }
                return {
                    "name": names.CONFIG,
                    "namespace": names.NAMESPACE,
                    "serviceAccountName": "kmm",
                    "config": config,
                }
        return {}

    async def _unload(self, host: Host) -> None:
        await self._world.stages.run("unload", host.name, _worker(host))
        if not host.driver:
            return
        if not host.workloads:
            self._busy.discard(host.name)
            host.record("driver-stopped", host.driver)
            host.unload_driver()
        elif host.name not in self._busy:
            self._busy.add(host.name)
            host.record("module-busy", host.driver)

    async def _load(self, host: Host, entry: Obj) -> None:
        image, boot_id = entry["config"]["containerImage"], host.boot_id
        version = image.partition(f"{host.kernel}-")[2]
        if "bad" in version or is_missing(image):
            return
        await self._world.stages.run("load", host.name, _worker(host))
        if host.up and host.boot_id == boot_id:
            host.load_driver(version)
            await self._write(host, "status", {**entry, "bootId": boot_id, "lastTransitionTime": objects.now()})

    def _entry(self, host: Host, part: str) -> Obj:
        return next(iter(objects.dig(self._node_modules.items.get(host.name), f"{part}.modules", [])), {})

    async def _write(self, host: Host, part: str, entry: Obj) -> None:
        if self._entry(host, part) == entry:
            return
        if host.name not in self._node_modules.items:
            created = {"metadata": {"name": host.name}, "spec": {}}
            self._node_modules.observe(await self._client.create(crds.NODE_MODULES, created))
        patch = {part: {"modules": [entry] if entry else None}}
        subresource = "status" if part == "status" else None
        self._node_modules.observe(
            await self._client.patch(crds.NODE_MODULES, host.name, patch, subresource=subresource)
        )
        host.changed()

    async def _mark(self, host: Host, *, ready: bool) -> None:
        if (names.READY in objects.labels(host.node)) != ready:
            labels = {names.READY: "" if ready else None}
            await self._world.patch_node(self._client, host.name, {"metadata": {"labels": labels}})


def _worker(host: Host) -> str:
    return f"kmm-worker-{host.name}-{names.CONFIG}"
