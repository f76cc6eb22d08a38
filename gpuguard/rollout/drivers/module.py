"""A driver that Kernel Module Management loads, at the version that a node label asks for."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from gpuguard.api import names
from gpuguard.api.record import Rollout
from gpuguard.api.spec import PolicySpec
from gpuguard.basics import messages, objects, words
from gpuguard.basics.objects import Obj
from gpuguard.cluster.nodes import NodeView
from gpuguard.cluster.pods import Pod, describe
from gpuguard.cluster.snapshot import Snapshot
from gpuguard.rollout.drivers.base import (
    NOT_LOADED,
    Drift,
    Driver,
    Instance,
    Loaded,
    Need,
    NodeDriver,
    Pending,
    Source,
    Visit,
)
from gpuguard.rollout.state import health
from gpuguard.rollout.state.journal import Edit, Journal
from gpuguard.rollout.state.steps import Delete, Step, Wait, Write
from gpuguard.vendors import VENDORS
from gpuguard.vendors.base import Module, Vendor


class ModuleSource(Source):
    """A vendor's resource, whose revisions are module versions."""

    def asked_of(self, node: NodeView) -> str | None:
        module = node.modules.get(self.vendor.name)
        return module.requested or None if module and objects.uid(module.owner) == self.uid else None


@dataclass(frozen=True)
class ModuleDriver(NodeDriver):
    node: NodeView
    vendor: str
    module: Module

    @staticmethod
    def targets(vendor: Vendor, owner: Obj, snapshot: Snapshot) -> dict[str, str]:
        version = ModuleDriver.version(vendor, owner, snapshot)
        return {objects.key(owner): version} if version else {}

    @staticmethod
    def version(vendor: Vendor, owner: Obj, snapshot: Snapshot) -> str:
        return vendor.module_version(owner, snapshot.resources) or ""

    @staticmethod
    def pinnable(vendor: Vendor, owner: Obj, snapshot: Snapshot) -> Iterator[Source]:
        version = ModuleDriver.version(vendor, owner, snapshot)
        if version and not vendor.upgrader_off_command(owner, snapshot.resources):
            yield ModuleSource(vendor, owner, owner, version, version, vendor.module_label(owner))

    def running(self) -> Iterator[Driver]:
        module, loaded = self.module, self.module.loaded_version
        outdated = module.is_outdated or loaded not in (None, module.target)
        yield Driver(vendor=self.vendor, version=loaded or NOT_LOADED, outdated=outdated, ready=module.is_loaded)

    def instance(self, vendor: Vendor) -> Instance | None:
        if vendor.name != self.vendor:
            return None
        node, module = self.node, self.module
        runs = module.loaded_image is not None  # KMM also drops its ready label while a module stays loaded.
        config = {"image": module.loaded_image} | ({} if module.is_outdated else vendor.driver_settings(module.owner))
        ready = runs and module.ready
        loading = node.ready and bool(module.requested) and not ready
        run = (node.boot_id, module.loaded_image) if runs else None
        return Instance(module.owner, None, run, loading, ready, config)

    def loaded_without_a_pod(self) -> Loaded | None:
        module = self.module
        return Loaded(module.owner, module.loaded_image or "", module.requested) if module.is_loaded else None

    def sources(self) -> list[Obj]:
        return [self.module.owner]

    def drift(self) -> Iterator[Drift]:
        module, owner = self.module, self.module.owner
        if module.is_outdated:
            change = f"driver version: {module.requested or '(none)'} -> {module.target}"
            yield Drift(f"{owner['kind']} {objects.key(owner)} asks for another driver", (change,), [owner])

    def needs(self) -> Iterator[Need]:
        module, loaded = self.module, self.module.loaded_version
        if self.vendor in self.node.holders and loaded and loaded != module.target:
            yield Need(VENDORS[self.vendor], module.owner, True, loaded)
        if module.is_outdated and module.requested:  # An empty label is someone's request for no driver.
            yield Need(VENDORS[self.vendor], module.owner, True, module.requested)

    def revisions(self, targets: Mapping[str, str]) -> dict[str, str | None]:
        return {objects.uid(self.module.owner): targets.get(objects.key(self.module.owner))}

    def pending(self, *, refreshing: bool) -> Iterator[Pending]:
        module = self.module
        if module.is_outdated and not self.left_to_upgraders():
            yield Pending(module.owner, module.target, f"driver {module.requested or '(none)'} -> {module.target}")

    def left_to_upgraders(self) -> set[str]:
        vendor, module = VENDORS[self.vendor], self.module
        is_theirs = module.is_outdated and vendor.upgrader_off_command(module.owner, self.node.resources)
        return {self.vendor} if is_theirs else set()

    def stray_unloader(self) -> Pod | None:
        """KMM never calls off an unload. One that a job held up outlives the cordon or the taint that caused it."""
        module, worker = self.module, self._worker
        is_wanted = module.is_loaded and module.is_configured and not module.barred_by
        return worker if is_wanted and worker and module.unloading_labels.items() <= worker.labels.items() else None

    def keeps_operands_waiting(self) -> str | None:
        return f"it has yet to be drained for driver {self.module.target}" if self.module.is_outdated else None

    def is_kept_out_by_a_cordon(self) -> bool:
        return self.node.cordoned and not (self.module.ready or self.module.tolerates_cordon)

    def labels_settled(self, left: Sequence[Need]) -> list[str]:
        return [] if any(need.owner is self.module.owner for need in left) else [self.module.label]

    def obstacle(self, rollout: Rollout, *, reboot: bool) -> str | None:
        node, module = self.node, self.module
        if self.is_kept_out_by_a_cordon() and (reboot or self.vendor == rollout.spec.vendor):
            return health.cordoned_out(node)
        would_cordon = any(each.cordons and (reboot or each.name == rollout.spec.vendor) for each in node.vendors)
        if would_cordon and not module.tolerates_cordon:
            harm = "its other GPUs need a cordon, under which KMM would unload its kernel module"
            remedy = f"While that is up to date, add {objects.CORDON['key']} to driver.tolerations"
            return messages.offer(f"{harm}. {remedy}", VENDORS[self.vendor].edit_command(module.owner))
        if self._is_changed_by(rollout) and module.image is None:
            missing = f"the operator has no image of {module.target} for kernel {node.kernel}"
            return messages.run(missing, f"kubectl describe {objects.kubectl_name(module.owner)}")
        return None

    def lost_in_a_reboot(self, rollouts: Sequence[Rollout]) -> str | None:
        module = self.module
        if module.is_outdated and not any(map(self._is_changed_by, rollouts)):
            return f"after a reboot, driver {module.requested} would not load again. Roll out {module.target} first"
        return None

    def is_lost_without(self, rollout: Rollout) -> bool:
        return self._is_changed_by(rollout) and not self.module.ready

    def unproven_image(self, rollout: Rollout, policy: PolicySpec) -> str | None:
        is_proven = not policy.image_check or self.module.image in rollout.status.images
        return self.module.image if self._is_changed_by(rollout) and not is_proven else None

    def is_part_of(self, journal: Journal) -> bool:
        return self.vendor in journal.vendors

    def is_gone_for_good(self, journal: Journal) -> bool:
        return self.module.label in journal.labels

    def unload(self, visit: Visit) -> Step | None:
        module = self.module
        rollout = next(filter(self._is_changed_by, visit.instructions.rollouts), visit.instructions.rollout)
        failed_before = visit.journal.attempt > 1 and not module.ready
        if self.is_gone_for_good(visit.journal) or not (self._is_changed_by(rollout) or failed_before):
            return None
        is_proven = not visit.instructions.policy.image_check or (rollout and module.image in rollout.status.images)
        if not module.image or (module.is_outdated and not is_proven):
            return Wait(f"waiting to know that the image of driver {module.target} exists")
        return Write(visit.edit.set_labels({module.label: ""}).note(stopped=True).patch(), destructive=True)

    def await_unloaded(self, visit: Visit) -> Step | None:
        if not self.is_gone_for_good(visit.journal):
            return None
        worker = self._worker
        if self.module.unloaded and worker is None:
            return None
        # KMM never replaces a worker that cannot pull its image. While it wants the module, it would make the same.
        if self.module.unloaded and worker and not (worker.terminating or self.module.is_configured):
            return Delete((worker,), "it would load a driver that is no longer wanted")
        return Wait(self._with_worker("waiting for the kernel module to unload"))

    def load(self, visit: Visit) -> Step | None:
        module = self.module
        if self.is_gone_for_good(visit.journal):
            return Write(self.unwound(visit.edit).patch())
        if module.is_loaded or (module.is_outdated and not visit.rebooted):
            return None
        if self.node.cordoned and not (visit.journal.cordoned or module.tolerates_cordon):
            return self._wake_up(visit) or Wait(health.cordoned_out(self.node))
        waiting = f"waiting for driver {module.requested} to load"
        if module.barred_by:
            barred = f"{waiting}; KMM does not tolerate the taint {words.some(module.barred_by)}"
            return self._wake_up(visit) or Wait(messages.run(barred, f"kubectl describe node {self.node.name}"))
        return self._wake_up(visit) or Wait(self._with_worker(waiting))

    def lets_operands_in(self) -> bool:
        """Until then our taint must stay off, or KMM would not notice a cordon going."""
        return self.module.ready

    def unwound(self, edit: Edit) -> Edit:
        """Only the current version can be loaded."""
        module = self.module
        return edit.settle_label(module.label, module.target) if self.is_gone_for_good(edit.journal) else edit

    def _wake_up(self, visit: Visit) -> Step | None:
        """Have a label follow the taints that bar the node, as Kubernetes' do for a while after a reboot.

        KMM before v2.4.0 looks at a node again only when a label changes or the last taint goes, and ours stays.
        The label follows KMM's own changes too, because KMM may have seen a taint that came and went between our looks.
        """
        state = " ".join([*self.module.barred_by, str(self.module.configurations)])
        mark = f"{zlib.crc32(state.encode()):08x}"
        return None if self.node.labels.get(names.WAKE) == mark else Write(visit.edit.waking(mark).patch())

    @property
    def _worker(self) -> Pod | None:
        """KMM's pod that loads or unloads the module here."""
        key = f"{objects.namespace(self.module.owner)}/{self.module.worker}"
        return next((pod for pod in self.node.pods if pod.key == key and not pod.finished), None)

    def _with_worker(self, waiting: str) -> str:
        if (worker := self._worker) and worker.trouble:
            return messages.see(f"{waiting}, but KMM's worker is in {worker.trouble}", describe(worker))
        return messages.see(waiting, workers(self.module))

    def _is_changed_by(self, rollout: Rollout | None) -> bool:
        return rollout is not None and rollout.spec.vendor == self.vendor and self.module.is_outdated


def workers(module: Module) -> str:
    return f"kubectl get pods -n {objects.namespace(module.owner)} -o wide"
