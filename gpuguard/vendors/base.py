"""The interface behind which each vendor's labels, fields and habits stay."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from gpuguard.basics import helm_releases, objects
from gpuguard.basics.objects import Kind, Obj

Resources = Mapping[str, Mapping[str, Obj]]
"""Cluster objects by kind, then by `objects.key`. A kind may be absent."""


class Role(StrEnum):
    DRIVER = "driver"
    DEVICE_MANAGER = "device-manager"  # No driver, but restarting it takes GPUs from their users.
    TOOLKIT = "toolkit"
    VALIDATOR = "validator"
    DEVICE_PLUGIN = "device-plugin"
    DRA_PLUGIN = "dra-plugin"
    OTHER = "other"


@dataclass(frozen=True)
class Operand:
    """What a DaemonSet is to its vendor."""

    vendor: str
    name: str
    role: Role
    switch: str | None = None
    """The node label that keeps this operand on a node."""
    kernel: str | None = None
    """The one kernel that a precompiled driver serves."""
    builds_in: str | None = None
    """The container that compiles the driver at each start."""
    os: str | None = None
    """The OS release that a driver's image is built for, such as `ubuntu24.04`."""
    publishes: str | None = None
    """The DRA driver whose devices a DRA plugin publishes, if that is not its vendor's driver for GPUs."""
    watched_on: str | None = None
    """The label of the nodes where a health system takes its restart for a fault, but for `muting_labels`."""

    @property
    def is_disruptive(self) -> bool:
        return self.role in (Role.DRIVER, Role.DEVICE_MANAGER)


@dataclass(frozen=True)
class Module:
    """A node's driver when a node label, not a DaemonSet, chooses its version."""

    owner: Obj
    label: str
    requested: str
    """The label's value. Empty asks for no driver at all."""
    target: str
    image: str | None
    """The target's image for this node. None until the operator has passed the target on."""
    pull_secret: str | None
    ready: bool
    loaded_image: str | None
    unloaded: bool
    is_configured: bool = False
    """Whether the loader has taken on a version for this node, loaded or not."""
    configurations: int = 0
    """It rises each time that the loader changes what it wants for this node."""
    barred_by: tuple[str, ...] = ()
    """The keys of the taints under which the loader passes the node over."""
    tolerates_cordon: bool = False
    """Whether the loader leaves it loaded on a cordoned node."""
    worker: str = ""
    """The name of the pod that loads and unloads it, in the owner's namespace."""
    build_labels: Mapping[str, str] = field(default_factory=dict)
    """What marks the pods that build it for this node's kernel."""
    unloading_labels: Mapping[str, str] = field(default_factory=dict)
    """What marks a worker that is to unload it."""

    @property
    def is_outdated(self) -> bool:
        return self.requested != self.target

    @property
    def loaded_version(self) -> str | None:
        """The version that runs on this boot, whatever the label asks for. It ends the image's tag."""
        if not (image := self.loaded_image):
            return None
        known = (version for version in (self.requested, self.target) if version and image.endswith(f"-{version}"))
        return next(known, image.rpartition("-")[2])

    @property
    def is_loaded(self) -> bool:
        """Whether the requested version runs, on this boot."""
        return self.ready and self.loaded_version == self.requested


@dataclass(frozen=True)
class ReadinessFiles:
    """Files through which operands on a host tell each other that they may start."""

    directory: str
    of_operands: tuple[str, ...]
    """Removable once the validator and toolkit pods are gone."""
    of_driver: tuple[str, ...]
    """Removable when older than the current driver container."""


class Vendor(ABC):
    name: str
    title: str
    owner_kinds: tuple[Kind, ...]
    """The custom resources that own operands."""
    support_kinds: tuple[Kind, ...] = ()
    """Further kinds that tell of the driver."""
    node_kinds: tuple[Kind, ...] = ()
    """Kinds with one object a node, named after it."""
    namespaces: tuple[str, ...] = ()
    """Where the vendor's manuals install its software."""
    presence_labels: tuple[str, ...]
    """Node Feature Discovery's labels for this vendor's GPUs."""
    brings_presence_labels: bool = False
    """Whether the rule for those labels comes with the operator, so that a node with one is meant to offer GPUs."""
    gpu_labels: tuple[str, ...] = ()
    """The node labels that `why_unsupported` reads."""
    operator_selector: str
    """A label selector for the operator's own pods."""
    operator_lease: str
    dra_driver: str
    fabric_driver: str | None = None
    """A DRA driver whose devices are no GPUs, but need the kernel driver too."""
    job_daemon_label: str | None = None
    """Marks the DaemonSets' pods that the vendor runs beside a job, and removes after it."""
    skip_label: str | None = None
    """Set to "true", it keeps the vendor's own upgrader off a node."""
    client_switch: str | None = None
    """The switch that is meant for other people's DaemonSets which use the driver."""
    muting_labels: Mapping[str, str] = {}
    """Node labels that keep the vendor's health system from taking stopped operands for a fault."""
    cordons: bool
    """Whether a node is isolated by a cordon. If not, by `taint`."""
    taint: Obj
    """Keeps off the operands that have no switch."""
    rewrites_daemon_sets: bool = False
    """Whether the operator puts back the whole spec on every pass, and not only when it wants a change."""
    digest_variable: str | None = None
    """A variable in which the operator sums up the rest of a pod template."""
    readiness_files: ReadinessFiles | None = None
    manager_container: str | None = None
    """An init container that edits the node's switches. Leave them alone while it runs."""
    manager_program: str | None = None
    """Its name in managedFields."""
    cordon_claim: str | None = None
    """A node annotation without which it takes a cordon for a stranger's, and waits until that is lifted."""
    helm_switches: Mapping[str, Obj] = {}
    """The values without which `helm upgrade` leaves the vendor's resource as it is."""
    client_side_charts: tuple[str, ...] = ()
    """The operator releases whose chart Helm cannot roll back to with a server-side apply."""

    def owner_kind(self, obj: Obj) -> Kind | None:
        """The kind of a custom resource, or of an ownerReference, if it is one of this vendor's."""
        named = (kind for kind in self.owner_kinds if kind.kind == obj.get("kind"))
        return next((kind for kind in named if kind.group_kind == objects.group_kind(obj)), None)

    def owners(self, resources: Resources) -> Iterator[Obj]:
        for kind in self.owner_kinds:
            yield from resources.get(kind.kind, {}).values()

    def owner_of(self, daemon_set: Obj, resources: Resources) -> Obj | None:
        reference = objects.controller(daemon_set) or {}
        return next((owner for owner in self.owners(resources) if objects.uid(owner) == reference.get("uid")), None)

    def is_present(self, node: Obj) -> bool:
        labels = objects.labels(node)
        return any(labels.get(label) == "true" for label in self.presence_labels)

    def is_assigned(self, node: Obj, owner: Obj) -> bool:
        """Whether the node carries a label that only this owner's nodes get."""
        return False

    def is_served(self, node: Obj, owner: Obj) -> bool:
        """Whether the operator has put this node's GPUs under a namespaced owner, which proves that one real."""
        return False

    @abstractmethod
    def operand(self, daemon_set: Obj) -> Operand | None: ...

    @abstractmethod
    def is_gpu_resource(self, resource: str) -> bool: ...

    @abstractmethod
    def reaches_gpu(self, pod: Obj) -> bool:
        """Whether a pod gets at a GPU without asking for a resource or a claim."""

    @abstractmethod
    def model(self, node: Obj) -> str: ...

    @abstractmethod
    def activity(self, node: Obj, resources: Resources) -> str | None:
        """What the vendor's own machinery is doing to the node, if anything."""

    @abstractmethod
    def fault(self, node: Obj) -> str | None:
        """What the vendor reports as wrong with the node's GPUs, if anything."""

    @abstractmethod
    def upgrader_off_command(self, owner: Obj, resources: Resources) -> str | None:
        """The command that turns the vendor's upgrader off. None when it is off."""

    @abstractmethod
    def driver_settings(self, owner: Obj) -> Obj:
        """The part of the owner's spec that decides which driver runs."""

    @abstractmethod
    def settings_for(self, owner: Obj, version: str) -> Obj:
        """The least driver settings that ask for `version`."""

    @abstractmethod
    def helm_values(self, owner: Obj, settings: Obj) -> Obj:
        """Driver settings as values of the vendor's chart."""

    def change_command(self, owner: Obj, spec: Obj) -> str:
        return helm_releases.change(owner, spec, self.helm_values(owner, spec))

    def edit_command(self, owner: Obj) -> str:
        return helm_releases.edit(owner, dict(self.helm_switches))

    def relevant_status(self, obj: Obj) -> Obj:
        """The part of an owner's or a support kind's status that we read. The rest changes all the time."""
        return {}

    def driver_version(self, template: Obj) -> str:
        """The version that a driver's pod template installs."""
        image = str(template["spec"]["containers"][0].get("image", ""))
        return image.partition("@")[2] or image.rpartition(":")[2]

    def why_unsupported(self, template: Obj, labels: Mapping[str, str]) -> str | None:
        """The known reason, if any, why a driver's pod template cannot work on the GPU that these labels describe."""
        return None

    def has_restricted_gpu(self, labels: Mapping[str, str]) -> bool:
        """Whether `why_unsupported` has a reason against any driver at all."""
        return False

    def module(self, node: Obj, resources: Resources) -> Module | None:
        return None

    def module_version(self, owner: Obj, resources: Resources) -> str | None:
        """The version that the owner asks for, if its driver is a `Module`."""
        return None

    def module_label(self, owner: Obj) -> str:
        """The node label that chooses the version of the owner's `Module`."""
        return ""

    def operator_version(self, owner: Obj) -> str:
        """The release of the operator that makes driver pods from the owner's settings, where the owner tells it."""
        return ""

    def is_manager_account(self, username: str) -> bool:
        """Whether the driver manager writes as this user."""
        return False

    def is_driver_pod(self, labels: Mapping[str, str]) -> bool:
        """Whether a pod's labels are a driver's. They are all there is to go by once it has lost its DaemonSet."""
        return False

    def wants_reboot(self, owner: Obj) -> bool:
        return False

    def still_wants(self, owner: Obj, daemon_set: Obj) -> bool:
        """Whether the owner still asks for precompiled drivers such as this one."""
        return False

    def is_switch(self, label: str) -> bool:
        """Whether setting this node label to "false" is a safe way to stop the pods that select on it."""
        return False

    def may_write(self, label: str) -> bool:
        """Whether a rollout ever writes this node label. A journal that names any other is refused."""
        return self.is_switch(label)
