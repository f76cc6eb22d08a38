"""The AMD GPU Operator."""

from gpuguard.basics import fields, objects
from gpuguard.basics.objects import Obj
from gpuguard.vendors.amd import config, kmm, names
from gpuguard.vendors.base import Module, Operand, Resources, Role, Vendor

# Each DaemonSet is named <DeviceConfig>-<operand>.
_ROLES = {"device-plugin": Role.DEVICE_PLUGIN, "dra-driver": Role.DRA_PLUGIN}
_NETWORK_RESOURCES = ("amd.com/nic", "amd.com/vnic")


class Amd(Vendor):
    name = "amd"
    title = "AMD"
    owner_kinds = (names.DEVICE_CONFIG,)
    support_kinds = (names.MODULE,)
    node_kinds = (names.NODE_MODULES,)
    namespaces = ("kube-amd-gpu", "openshift-amd-gpu")
    presence_labels = names.PRESENCE_LABELS
    brings_presence_labels = True
    operator_selector = "app.kubernetes.io/component=amd-gpu,control-plane=controller-manager"
    operator_lease = "gpu.amd.com"
    dra_driver = "gpu.amd.com"
    cordons = False  # KMM unloads the driver from a cordoned node.
    taint = names.UPGRADE_TAINT
    rewrites_daemon_sets = True
    helm_switches = {"crds": {"defaultCR": {"upgrade": True}}}

    def is_assigned(self, node: Obj, owner: Obj) -> bool:
        # A DeviceConfig may select nodes by any label; its own version label follows on those it does.
        return self.module_label(owner) in objects.labels(node)

    def is_served(self, node: Obj, owner: Obj) -> bool:
        reported = objects.name(node) in objects.dig(owner, "status", "nodeModuleStatus", default={})
        return self.is_present(node) and (reported or self.is_assigned(node, owner))

    def operand(self, daemon_set: Obj) -> Operand | None:
        owner = objects.controller(daemon_set) or {}
        if not self.owner_kind(owner):
            return None
        name = objects.name(daemon_set).removeprefix(f"{owner.get('name')}-")
        return Operand(self.name, name, _ROLES.get(name, Role.OTHER))

    def is_gpu_resource(self, resource: str) -> bool:
        return resource.startswith("amd.com/") and resource not in _NETWORK_RESOURCES

    def reaches_gpu(self, pod: Obj) -> bool:
        return any(path.startswith(("/dev/dri", "/dev/kfd")) for path in objects.host_paths(pod["spec"]))

    def model(self, node: Obj) -> str:
        labels = objects.labels(node)
        return next((labels[label] for label in names.PRODUCT_LABELS if label in labels), "")

    def activity(self, node: Obj, resources: Resources) -> str | None:
        causes = {names.REMEDIATION_TAINT_KEY: "AMD's remediation", names.PARTITION_TAINT_KEY: "GPU partitioning"}
        for owner in self.owners(resources):
            state = objects.dig(owner, "status", "nodeModuleStatus", objects.name(node), "status")
            if state in names.UPGRADING_STATES and self.upgrader_off_command(owner, resources):
                return f"AMD's upgrader has it in {state}"
            own_taints = objects.dig(owner, "spec", "remediationWorkflow", "nodeRemediationTaints", default=[])
            causes |= {taint.get("key"): "AMD's remediation" for taint in own_taints}
        keys = (taint["key"] for taint in objects.taints(node))
        return next((f"it is in {causes[key]} (taint {key})" for key in keys if key in causes), None)

    def fault(self, node: Obj) -> str | None:
        states = objects.labels(node).items()
        unhealthy = (key for key, state in states if state == "unhealthy" and key.startswith(names.HEALTH_PREFIX))
        return next((f"{key} is unhealthy" for key in unhealthy), None)

    def upgrader_off_command(self, owner: Obj, resources: Resources) -> str | None:
        on = config.upgrade_policy(fields.spec_of(owner)).is_set
        return self.change_command(owner, {"driver": {"upgradePolicy": {"enable": False}}}) if on else None

    def driver_settings(self, owner: Obj) -> Obj:
        # An undo that took a toleration away would unload the driver of a tainted node, under its jobs.
        driver = objects.dig(owner, "spec", "driver", default={})
        return {"driver": objects.without(driver, "upgradePolicy", "tolerations")}

    def settings_for(self, owner: Obj, version: str) -> Obj:
        return {"driver": {"version": version}}

    def helm_values(self, owner: Obj, settings: Obj) -> Obj:
        # Helm leaves the DeviceConfig alone by default, so its values may name a driver that was replaced long ago.
        driver = objects.dig(owner, "spec", "driver", default={})
        kept = {key: driver[key] for key in ("enable", "version") if key in driver}
        spec = settings | {"driver": kept | (settings.get("driver") or {})} if kept else settings
        return {**self.helm_switches, "deviceConfig": {"spec": spec}}

    def relevant_status(self, obj: Obj) -> Obj:
        reports = objects.dig(obj, "status", "nodeModuleStatus", default={})
        states = ((node, report.get("status")) for node, report in reports.items())
        upgrading = {node: {"status": state} for node, state in states if state in names.UPGRADING_STATES}
        witness: Obj = {min(reports): {}} if reports else {}  # One node is enough for `is_served`.
        return {"nodeModuleStatus": witness | upgrading}

    def module(self, node: Obj, resources: Resources) -> Module | None:
        return next(filter(None, (kmm.module(node, owner, resources) for owner in self.owners(resources))), None)

    def module_version(self, owner: Obj, resources: Resources) -> str | None:
        return kmm.version(owner, resources)

    def module_label(self, owner: Obj) -> str:
        return names.VERSION.format(namespace=objects.namespace(owner), name=objects.name(owner))

    def wants_reboot(self, owner: Obj) -> bool:
        return bool(objects.dig(owner, "spec", "driver", "upgradePolicy", "rebootRequired", default=True))

    def may_write(self, label: str) -> bool:
        return label.startswith(names.VERSION_PREFIX)
