"""The record played back, so that each eviction is judged by the cluster as it was at that moment."""

import hashlib
import heapq
import math
from collections.abc import Iterator

from gpuguard.basics import objects
from gpuguard.basics.objects import Obj
from gpuguard.sandbox.referee import budget
from gpuguard.sandbox.referee.record import Record, Version, Write

RESTARTABLE = "gpuguard.io/restartable"
_REBOOT_REQUESTED = "gpuguard.io/reboot-requested"
_ENDED = ("Complete", "Cancelled")
_PRESENT = {"nvidia": ("nvidia.com/gpu.present", "pci-10de.present"), "amd": ("amd-gpu", "amd-vgpu")}


class Scene:
    def __init__(self, record: Record) -> None:
        self.record = record
        self.now = 0.0
        self.nodes: dict[str, Version] = {}
        self.rollouts: dict[str, Version] = {}
        self.pods: dict[str, Version] = {}
        """By UID. Those that have gone stay, as their last version."""
        self.owners: dict[str, Obj] = {}
        self.namespaces: dict[str, Obj] = {}
        self.classes: dict[tuple[str, str], float | None] = {}
        """By kind and name, when each RuntimeClass and PriorityClass was deleted, if it was."""
        self.last_ready: dict[str, float] = {}
        """When each pod that has been ready ceased to be."""
        self.evicted: dict[str, Write] = {}
        """By UID, the pods that gpuguard has evicted so far."""
        self._policies: list[Version] = []
        self._opened: dict[str, float] = {}
        self._requested: dict[str, float] = {}
        self._evictions = _evictions(record)

    def play(self) -> Iterator[tuple[Version, Write | None]]:
        """Each version before it takes effect. One that shows a pod evicted by gpuguard comes with that eviction."""
        for version in heapq.merge(self.record.versions, self.record.workloads, key=lambda each: each.revision):
            self.now = version.seen
            eviction = self._eviction_shown_by(version)
            yield version, eviction
            if eviction:
                self.evicted[version.uid] = eviction
            self._advance(version)

    def policies(self, node: str) -> list[Obj]:
        """The specs that the controller may have been following for this node."""
        in_force = budget.in_force(self._policies, self.now)
        return [spec for spec in in_force if node in self.nodes and budget.selects(spec, self.nodes[node])]

    def is_restartable(self, pod: Obj) -> bool:
        """Whether its owner has said so, on the pod, its Job or its namespace. The nearest word counts."""
        job, namespace = self.owners.get(objects.controller_uid(pod) or ""), self.namespaces.get(objects.namespace(pod))
        marked = (each for each in (pod, job, namespace) if each)
        words = (objects.annotations(each).get(RESTARTABLE) or objects.labels(each).get(RESTARTABLE) for each in marked)
        return next(filter(None, words), None) == "true"

    def due_since(self, node: str) -> float | None:
        """The earliest time, on the controller's clock, at which anyone can have wanted this node taken out."""
        times = [self._requested[node]] if node in self._requested else []
        for rollout in self.rollouts.values():
            spec = rollout.obj["spec"]
            named = [boot["node"] for boot in spec.get("reboots", ())]
            is_for_the_node = spec.get("type") != "Reboot" or node in named
            if is_for_the_node and rollout.name in self._opened:
                times.append(self._opened[rollout.name])
        return self.record.clock(min(times)) if times else None

    def cut_off(self, node: str) -> float:
        """From when, on the controller's clock, `rollout expedite` has ended the wait for this node's jobs."""
        if node not in self.nodes:
            return math.inf
        token = hashlib.sha256(self.nodes[node].uid.encode()).hexdigest()[:12]
        times = [math.inf]
        for rollout in self.rollouts.values():
            spec = rollout.obj["spec"]
            if rollout.name in self._opened and self._is_within(self.nodes[node], spec):
                covering = (each for each in spec.get("expedites", ()) if token in (each.get("nodes") or token))
                times += (objects.seconds(each["cutOff"]) or math.inf for each in covering)
        return min(times)

    def _is_within(self, node: Version, rollout: Obj) -> bool:
        """Whether the node has the rollout's policy, and is not another vendor's."""
        versions = [each for each in self._policies if each.name == rollout["policy"]]
        vendors = {vendor for vendor, label in _PRESENT.items() if any(key.endswith(label) for key in node.labels)}
        is_another_vendors = bool(vendors and rollout.get("vendor")) and rollout["vendor"] not in vendors
        return not is_another_vendors and any(
            budget.selects(spec, node) for spec in budget.in_force(versions, self.now)
        )

    def _eviction_shown_by(self, version: Version) -> Write | None:
        before = self.pods.get(version.uid)
        if not before or is_leaving(before) or not is_leaving(version):
            return None
        conditions = objects.dig(version.obj, "status", "conditions", default=())
        was_evicted = any(each.get("reason") == "EvictionByEvictionAPI" for each in conditions)
        return self._evictions.get(version.uid) if was_evicted else None

    def _advance(self, version: Version) -> None:
        match version.kind:
            case "Node":
                self.nodes[version.name] = version
                if _REBOOT_REQUESTED in version.annotations:
                    self._requested.setdefault(version.name, version.seen)
                else:
                    self._requested.pop(version.name, None)
            case "GPURolloutPolicy":
                self._policies.append(version)
            case "GPURollout":
                self._follow_rollout(version)
            case "Pod":
                if version.uid in self.pods and is_serving(self.pods[version.uid]):
                    self.last_ready[version.uid] = version.seen
                self.pods[version.uid] = version
            case "Job" | "ReplicaSet":
                self.owners[version.uid] = version.obj
            case "Namespace":
                self.namespaces[version.name] = version.obj
            case "RuntimeClass" | "PriorityClass":
                self.classes[version.kind, version.name] = version.seen if version.deleted else None

    def _follow_rollout(self, version: Version) -> None:
        """A further change carries on the wait of the one that it replaces, and a restored record that of its own."""
        self.rollouts[version.name] = version
        earlier = self._opened.get(version.obj["spec"].get("supersedes", ""))
        self._opened.setdefault(version.name, earlier or objects.created(version.obj))
        if phase(version) in _ENDED:
            policy = version.obj["spec"]["policy"]
            replaced = [name for name, each in self.rollouts.items() if _was_replaced(each, policy)]
            for name in (version.name, *replaced):
                self._opened.pop(name, None)


def phase(rollout: Version) -> str:
    return str(objects.dig(rollout.obj, "status", "phase", default=""))


def is_leaving(pod: Version) -> bool:
    return pod.deleted or objects.is_deleting(pod.obj)


def is_serving(pod: Version) -> bool:
    return objects.is_ready(pod.obj) and not is_leaving(pod)


def node_of(pod: Obj) -> str:
    return str(pod["spec"].get("nodeName", ""))


def runs_to_completion(pod: Obj) -> bool:
    return bool(pod["spec"].get("restartPolicy", "Always") != "Always")


def _was_replaced(rollout: Version, policy: str) -> bool:
    return rollout.obj["spec"]["policy"] == policy and phase(rollout) in ("Superseded", "Undone")


def _evictions(record: Record) -> dict[str, Write]:
    """The first eviction of each pod, by its UID."""
    uids = {objects.key(pod): uid for uid, pod in record.pods.items()}
    evictions = (write for write in reversed(record.writes) if write.resource == "pods/eviction")
    return {write.uid or uids.get(f"{write.namespace}/{write.name}", ""): write for write in evictions}
