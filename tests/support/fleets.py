"""A small fleet as plain objects, for the pure decisions."""

import copy

from basics import objects
from policy.cluster import templates
from policy.cluster.snapshot import Snapshot
from tests.support import builders
from vendors import nfd
from vendors.amd import names as amd
from vendors.nvidia import names as nvidia

NOW = 1_800_000_000.0
KERNEL = "6.8.0-1-generic"
GPU = nvidia.PCI_LABELS[0]
DRIVER, TOOLKIT, VALIDATOR, PLUGIN = "driver", "container-toolkit", "operator-validator", "device-plugin"
DRA, VFIO = "dra-driver", "vfio-manager"
AMD_VERSION = amd.VERSION.format(namespace="gpu", name="default")
AMD_READY = amd.READY.format(namespace="gpu", name="default")


class Fleet:
    """One node, `n1`, that runs the first revision of each operand."""

    def __init__(self, *operands, vendor="nvidia", upgrader=False):
        self.vendor, self.pods, self.daemon_sets, self.revisions, self.extra = vendor, {}, {}, [], []
        labels = {nfd.KERNEL: KERNEL, nfd.OS_ID: "ubuntu", nfd.OS_VERSION: "24.04"}
        if vendor == "nvidia":
            labels |= {GPU: "true"} | {nvidia.DEPLOY + name: "true" for name in operands}
            self.owner = builders.cluster_policy(version="1", upgradePolicy={"autoUpgrade": upgrader})
            self.owner["status"] = {"namespace": "gpu"}
        else:
            labels |= {amd.PRESENCE_LABELS[0]: "true", AMD_VERSION: "1", AMD_READY: ""}
            self.owner = builders.device_config("gpu", "default", version="1", upgradePolicy={"enable": upgrader})
        self.labels, self.taints = labels, []
        self.node = builders.node("n1", kernel=KERNEL, taints=self.taints)
        self.node["metadata"] |= {"labels": labels, "annotations": {}}
        self.node["status"]["allocatable"] = {f"{vendor}.com/gpu": "8"}
        self.module_image = "amdgpu:os-1"
        for name in operands:
            self.add(name)
            self.start(name)

    def add(self, name, labels=None, selector=None):
        switch = {nvidia.DEPLOY + name: "true"} if self.vendor == "nvidia" else {}
        spec = {"nodeSelector": switch | (selector or {}), "containers": [{"name": "main", "image": f"{name}:1"}]}
        if name == DRIVER:
            spec["initContainers"] = [{"name": nvidia.MANAGER_CONTAINER, "image": "manager"}]
        full_name = name if self.vendor == "nvidia" else f"default-{name}"
        daemon_set = builders.daemon_set(full_name, "1", self.owner, "gpu")
        daemon_set["metadata"]["labels"] = labels or {}
        daemon_set["spec"] = {
            "selector": {"matchLabels": {"app": name}},
            "updateStrategy": {"type": "OnDelete"},
            "template": {"metadata": {"labels": {"app": name, "helm.sh/chart": "1"}}, "spec": spec},
        }
        self.daemon_sets[name] = daemon_set
        self.revise(name)

    def template(self, name):
        return self.daemon_sets[name]["spec"]["template"]

    def revise(self, name, image=None, chart=None, tolerate=False, number=None):
        template = self.template(name)
        if image:
            template["spec"]["containers"][0]["image"] = f"{name}:{image}"
        if chart:
            template["metadata"]["labels"]["helm.sh/chart"] = chart
        if tolerate:
            template["spec"]["tolerations"] = list(templates.TOLERATIONS)
        count = len(self.revisions)
        revision = builders.revision(name, f"r{count}", number or count + 1, self.daemon_sets[name])
        revision["metadata"]["namespace"] = "gpu"
        self.revisions.append(copy.deepcopy(revision))
        return self

    def start(self, name, **state):
        """Put a pod of the newest revision in place of the operand's present one."""
        revision = next(r for r in reversed(self.revisions) if objects.name(r).startswith(f"{name}-r"))
        labels = self.template(name)["metadata"]["labels"] | objects.labels(revision)
        metadata = builders.child_of(self.daemon_sets[name]) | {"namespace": "gpu", "labels": labels}
        metadata["resourceVersion"] = "1"
        pod = builders.pod(f"{name}-pod", "n1", metadata=metadata, spec=copy.deepcopy(self.template(name)["spec"]))
        pod["metadata"]["uid"] = objects.uid(self.pods.get(name, pod)) + "+"
        self.pods[name] = pod
        return self.set(name, **state)

    def set(self, name, ready=True, started=NOW - 1000, created=NOW - 2000, restarts=0, terminating=False):
        """`started=None` is a pod still in its init containers."""
        pod = self.pods[name]
        pod["metadata"]["creationTimestamp"] = objects.timestamp(created)
        pod["metadata"]["deletionTimestamp"] = objects.timestamp(NOW) if terminating else None
        state = {"running": {"startedAt": objects.timestamp(started)}} if started else {}
        done = {"terminated": {"exitCode": 0}} if started else {}
        pod["status"] = {
            "phase": "Running" if started else "Pending",
            "startTime": objects.timestamp(created),
            **builders.readiness(ready and bool(started)),
            "initContainerStatuses": [{"name": nvidia.MANAGER_CONTAINER, "state": done}],
            "containerStatuses": [{"name": "main", "state": state, "restartCount": restarts}],
        }
        return self

    def run_job(self, claim=False, **state):
        container = {"name": "main", "resources": {} if claim else {"limits": {f"{self.vendor}.com/gpu": "1"}}}
        claims = [{"resourceClaimName": "gpu"}] if claim else []
        spec = {"containers": [container], "resourceClaims": claims}
        self.pods["job"] = builders.pod("job", "n1", metadata={"namespace": "gpu", "ownerReferences": []}, spec=spec)
        return self.set("job", **state)

    def add_policy(self, **spec):
        self.extra.append(builders.policy("mine", **spec))

    def ask_for_reboot(self):
        self.extra.append(builders.reboot("reboot", "mine", "n1", "boot-1"))

    def power_off(self):
        self.node["status"] |= builders.readiness(False)

    def reboot(self):
        self.node["status"]["nodeInfo"]["bootID"] += "+"

    def ignore(self, name):
        self.daemon_sets[name]["metadata"]["annotations"] = {"gpuguard.io/ignore": "true"}

    def objects(self):
        modules = builders.loaded_module("n1", self.module_image, namespace="gpu", name="default")
        items = [self.owner, self.node, modules, *self.daemon_sets.values(), *self.revisions, *self.pods.values()]
        return copy.deepcopy(items + self.extra)

    def snapshot(self):
        return Snapshot.of(self.objects())

    def view(self):
        return self.snapshot().node("n1")

    def daemon(self, name):
        return self.snapshot().daemons[objects.uid(self.daemon_sets[name])]


def named(operands):
    return [operand.daemon.operand.name for operand in operands]
