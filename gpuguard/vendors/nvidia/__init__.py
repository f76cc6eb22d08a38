"""The NVIDIA GPU Operator, and NVIDIA's standalone DRA driver."""

import re
from collections.abc import Mapping

from gpuguard.basics import objects
from gpuguard.basics.objects import Obj
from gpuguard.vendors.base import Operand, ReadinessFiles, Resources, Role, Vendor
from gpuguard.vendors.nvidia import names, operands, support

# The Network Operator advertises its devices under nvidia.com too.
_NETWORK_RESOURCE = re.compile(r"nvidia\.com/.*(hostdev|rdma|roce|sriov|mlnx|infiniband)")
# A driver's tag is <version>[-<kernel>]-<os>. Versions can have dashes, as in 580.95.05-grid, and so do SUSE's names.
_TAG_SUFFIX = re.compile(r"-(\d+\.\d+\.\d+.*|(sle?-|opensuse-)?[^-]+)$")
# The chart's webhook for cordons has the same pattern.
_MANAGER_ACCOUNT = re.compile(r"system:serviceaccount:[^:]+:nvidia-(driver$|v?gpu-driver-|vgpu-manager|vfio-manager$)")
_DRIVER_SECTIONS = ("driver", "gds", "gdrcopy", "vgpuManager", "vgpuDeviceManager", "vfioManager", "ccManager")
_VALIDATIONS = (
    *("driver", "toolkit", "cuda", "plugin", "nvidia-fs", "gdrcopy", "nvidia-peermem", "mofed"),
    *("vfio-pci", "vgpu-manager", "host-vgpu-manager", "vgpu-devices", "cc-manager"),
)


class Nvidia(Vendor):
    name = "nvidia"
    title = "NVIDIA"
    owner_kinds = (names.CLUSTER_POLICY, names.NVIDIA_DRIVER, names.GPU_CLUSTER)
    namespaces = ("gpu-operator", "nvidia-gpu-operator", *names.DRA_CHARTS)
    presence_labels = names.PCI_LABELS
    gpu_labels = support.LABELS
    operator_selector = "app=gpu-operator,app.kubernetes.io/component=gpu-operator"
    operator_lease = "53822513.nvidia.com"
    dra_driver = "gpu.nvidia.com"
    fabric_driver = names.COMPUTE_DOMAIN_DRIVER
    job_daemon_label = names.COMPUTE_DOMAIN
    skip_label = names.SKIP
    client_switch = f"{names.DEPLOY}client"
    muting_labels = {names.SENTINEL_WATCHES: "false"}
    cordons = True
    taint = {"key": "gpuguard.io/rollout", "value": "true", "effect": "NoSchedule"}
    client_side_charts = (  # With default values, each renders a null into the ClusterPolicy.
        *("v24.6.0", "v24.6.1", "v24.6.2", "v24.9.0", "v24.9.1", "v24.9.2"),
        *("v25.3.0", "v25.3.1", "v25.3.2", "v25.3.3", "v25.3.4", "v25.10.0", "v25.10.1"),
    )
    digest_variable = "DRIVER_CONFIG_DIGEST"
    manager_container = names.MANAGER_CONTAINER
    manager_program = "driver-manager"
    cordon_claim = "nvidia.com/driver-manager.node-initial-state.unschedulable"  # v0.12.0 and earlier ignore it.
    readiness_files = ReadinessFiles(
        directory="/run/nvidia/validations",
        of_operands=tuple(f"{validation}-ready" for validation in _VALIDATIONS),
        of_driver=(".driver-ctr-ready", ".driver-daemons-status"),
    )

    def is_present(self, node: Obj) -> bool:
        return objects.labels(node).get(names.PRESENT) == "true" or super().is_present(node)

    def operand(self, daemon_set: Obj) -> Operand | None:
        if self.owner_kind(objects.controller(daemon_set) or {}):
            return operands.of_operator(daemon_set)
        return operands.of_dra_chart(daemon_set)

    def is_gpu_resource(self, resource: str) -> bool:
        # vGPU and passthrough devices are named after the card, so there is no list to go by.
        return resource.startswith("nvidia.com/") and not _NETWORK_RESOURCE.match(resource)

    def reaches_gpu(self, pod: Obj) -> bool:
        spec = pod["spec"]
        return (
            spec.get("runtimeClassName", "").startswith("nvidia")
            or any(path.startswith(("/dev/nvidia", "/run/nvidia/driver")) for path in objects.host_paths(spec))
            or any(
                variable["name"] == "NVIDIA_VISIBLE_DEVICES" and variable.get("value") not in ("void", "none")
                for container in objects.containers(spec)
                for variable in container.get("env", ())
            )
            or any(
                (key.startswith("cdi.k8s.io/") and "nvidia.com/gpu" in value)
                or key.startswith("nvidia.cdi.k8s.io/container.")  # In NRI mode.
                for key, value in objects.annotations(pod).items()
            )
            or _is_evicted_by_the_driver_manager(pod)
        )

    def model(self, node: Obj) -> str:
        return objects.labels(node).get(names.PRODUCT, "")

    def activity(self, node: Obj, resources: Resources) -> str | None:
        labels = objects.labels(node)
        state = labels.get(names.UPGRADE_STATE)
        if state not in names.IDLE_UPGRADE_STATES and not self._has_host_driver(node, resources):
            return f"NVIDIA's upgrader has it in {state}"
        if labels.get(names.MIG_STATE) in names.MIG_CHANGING_STATES:
            return "a MIG change is under way"
        paused = (f"{key}={value}" for key, value in labels.items() if names.PAUSED in value and names.DEPLOY in key)
        return next((f"its operands are paused ({label})" for label in paused), None)

    def _has_host_driver(self, node: Obj, resources: Resources) -> bool:
        """The upgrader finds its nodes by their driver pods, so it never takes its label off one that has none."""
        if objects.labels(node).get(f"{names.DEPLOY}driver") == "pre-installed":
            return True
        policies = resources.get(names.CLUSTER_POLICY.kind, {}).values()
        return bool(policies) and all(objects.dig(each, "spec", "driver", "enabled") is False for each in policies)

    def fault(self, node: Obj) -> str | None:
        return f"{names.MIG_STATE} is failed" if objects.labels(node).get(names.MIG_STATE) == "failed" else None

    def upgrader_off_command(self, owner: Obj, resources: Resources) -> str | None:
        off: Obj = {"upgradePolicy": {"autoUpgrade": False}}
        if owner["kind"] == names.CLUSTER_POLICY.kind:
            ignored = objects.dig(owner, "spec", "sandboxWorkloads", "enabled")
            on = objects.dig(owner, "spec", "driver", "upgradePolicy", "autoUpgrade") and not ignored
            return self.change_command(owner, {"driver": off}) if on else None
        if owner["kind"] != names.NVIDIA_DRIVER.kind:
            return None
        governing = list(resources.get(names.CLUSTER_POLICY.kind, {}).values())
        if governing and not _has_own_upgrade_policy(owner, resources):
            return self.upgrader_off_command(governing[0], resources)
        on = objects.dig(owner, "spec", "upgradePolicy", "autoUpgrade", default=True)
        return self.change_command(owner, off) if on else None

    def driver_settings(self, owner: Obj) -> Obj:
        spec = owner.get("spec", {})
        if owner["kind"] == names.NVIDIA_DRIVER.kind:
            return objects.without(spec, "upgradePolicy", "nodeSelector", "default")
        return {part: objects.without(spec[part], "upgradePolicy") for part in _DRIVER_SECTIONS if part in spec}

    def settings_for(self, owner: Obj, version: str) -> Obj:
        if owner["kind"] == names.NVIDIA_DRIVER.kind:
            return {"version": version}
        on_vgpu = objects.dig(owner, "spec", "vgpuManager", "enabled")
        return {} if on_vgpu else {"driver": {"version": version}}  # With both kinds of driver it could be either.

    def helm_values(self, owner: Obj, settings: Obj) -> Obj:
        return {"driver": settings} if owner["kind"] == names.NVIDIA_DRIVER.kind else settings

    def relevant_status(self, obj: Obj) -> Obj:
        namespace = objects.dig(obj, "status", "namespace")
        return {"namespace": namespace} if namespace else {}

    def driver_version(self, template: Obj) -> str:
        return _TAG_SUFFIX.sub("", super().driver_version(template))

    def why_unsupported(self, template: Obj, labels: Mapping[str, str]) -> str | None:
        if not (gpu := support.gpu_in(labels)) or support.is_vgpu_manager(template):
            return None
        limits = support.limits(support.driver_in(template, self.driver_version(template)), gpu)
        return limits[0].fact if limits else None

    def has_restricted_gpu(self, labels: Mapping[str, str]) -> bool:
        return support.gpu_in(labels) is not None

    def operator_version(self, owner: Obj) -> str:
        return objects.labels(owner).get("app.kubernetes.io/version", "")

    def is_manager_account(self, username: str) -> bool:
        return bool(_MANAGER_ACCOUNT.match(username))

    def is_driver_pod(self, labels: Mapping[str, str]) -> bool:
        return labels.get("app.kubernetes.io/component") in ("nvidia-driver", "nvidia-vgpu-host-manager")

    def still_wants(self, owner: Obj, daemon_set: Obj) -> bool:
        if objects.is_deleting(owner):
            return False
        if owner["kind"] == names.NVIDIA_DRIVER.kind:
            pool = objects.dig(owner, "spec", "nodeSelector", default={})
            return bool(pool.items() <= objects.node_selector(daemon_set).items())
        driver = objects.dig(owner, "spec", "driver", default={})
        return bool(
            driver.get("enabled", True) and driver.get("usePrecompiled") and not driver.get("useNvidiaDriverCRD")
        )

    def is_switch(self, label: str) -> bool:
        # Turning off a DaemonSet's last driver starts the operator's delete loop, and `operands` takes the driver too.
        name = label.removeprefix(names.DEPLOY)
        return name not in (label, "operands") and operands.ROLES.get(name) != Role.DRIVER


def _has_own_upgrade_policy(driver: Obj, resources: Resources) -> bool:
    """NVIDIADriver has had its own since v26.7.0, the release that also began selecting nodes by owner."""
    return "upgradePolicy" in driver.get("spec", {}) or any(
        names.DRIVER_OWNER in objects.node_selector(daemon_set)
        for daemon_set in resources.get("DaemonSet", {}).values()
    )


def _is_evicted_by_the_driver_manager(pod: Obj) -> bool:
    """It goes by a resource's name, so a template that fills in a count of 0 is enough."""
    amounts = (each.get("resources") or {} for each in pod["spec"].get("containers", ()))
    asked = (name for each in amounts for name in (*each.get("requests", ()), *each.get("limits", ())))
    is_named = any(name.startswith(("nvidia.com/gpu", "nvidia.com/mig-")) for name in asked)
    return is_named and (objects.controller(pod) or {}).get("kind") != "DaemonSet"
