"""The pods that the operator and the driver manager take for GPU users. They miss several kinds."""

from basics.objects import Obj
from sandbox.sim import objects
from sandbox.sim.host import Host
from sandbox.sim.nvidia.releases import NAMESPACE


def on(host: Host) -> list[Obj]:
    return [pod for pod in host.bound_pods if pod["metadata"]["namespace"] != NAMESPACE and _asks_for_gpu(pod["spec"])]


def drainable(host: Host) -> list[Obj]:
    return [pod for pod in host.bound_pods if objects.owner(pod).get("kind") != "DaemonSet"]


def _asks_for_gpu(spec: Obj) -> bool:
    resources = objects.resources(spec["containers"])
    return "resourceClaims" in spec or any(name.startswith(("nvidia.com/gpu", "nvidia.com/mig-")) for name in resources)
