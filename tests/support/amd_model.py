"""The fleet in memory with AMD's GPUs, whose driver KMM loads, alone or beside NVIDIA's."""

from gpuguard.basics import objects
from gpuguard.basics.objects import CORDON
from gpuguard.vendors.amd import names
from tests.support import builders
from tests.support.fleets import Host
from tests.support.model import Model

IDENTITY = {"namespace": "op", "name": "amd"}
VERSION, READY = names.VERSION.format(**IDENTITY), names.READY.format(**IDENTITY)


class AmdModel(Model):
    def __init__(self, with_nvidia=False, **options):
        super().__init__(**options)
        self.with_nvidia = with_nvidia
        self.tolerations = [CORDON] if with_nvidia else []
        self.change_module("580")

    def change_module(self, version):
        self.module = version
        loader = {"version": version, "kernelMappings": [{"regexp": ".*", "containerImage": f"amd:os-{version}"}]}
        self.snapshot.put(builders.device_config(**IDENTITY, version=version))
        spec = {"moduleLoader": {"container": loader}, "tolerations": self.tolerations}
        self.snapshot.put(builders.made(names.MODULE.api_version, "Module", "amd", IDENTITY, spec=spec))

    def add_node(self, name):
        gpus = {"allocatable": {"nvidia.com/gpu": None, "amd.com/gpu": "8"}}
        bare = builders.patched(builders.node(name), {"metadata": {"labels": None}, "status": gpus})
        host = self.hosts[name] = super().add_node(name) if self.with_nvidia else Host(name, bare)
        self.patch(host, {"metadata": {"labels": {names.PRESENCE_LABELS[0]: "true", VERSION: self.module}}})
        self._run_kmm(host)
        return host

    def module_of(self, host):
        return self.snapshot.node(host.name).modules["amd"].loaded_version

    def _put(self, host, pod):
        is_job = objects.namespace(pod) == "jobs" and not self.with_nvidia
        containers = {"spec": {"containers": builders.asking("amd.com/gpu", 8)}}
        super()._put(host, builders.patched(pod, containers) if is_job else pod)

    def _run_operands(self, host):
        self._run_kmm(host)
        if self.with_nvidia:
            super()._run_operands(host)

    def _run_kmm(self, host):
        """It loads only the Module's version, so an earlier one does not come back from a reboot."""
        wanted, boot = objects.labels(host.obj)[VERSION], host.obj["status"]["nodeInfo"]["bootID"]
        loaded = self.module_of(host) if wanted else None
        loaded = wanted if wanted == self.module and wanted not in self.bad else loaded
        self.snapshot.put(builders.loaded_module(host.name, loaded and f"amd:os-{loaded}", bootId=boot, **IDENTITY))
        self.patch(host, {"metadata": {"labels": {READY: "" if loaded else None}}})
