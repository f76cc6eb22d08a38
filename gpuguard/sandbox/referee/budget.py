"""Promise 4: no node is taken out beyond a budget, whatever took the others down."""

import re
from collections.abc import Iterator

from gpuguard.basics.objects import Obj
from gpuguard.sandbox.referee.record import (
    ENDED,
    FENCED,
    KMM_VERSION,
    SKIP,
    STAGE,
    UPGRADE_TAINT,
    Breach,
    Record,
    Version,
    cordon_is_wanted,
    is_claimed,
)
from gpuguard.sandbox.sim.objects import is_ready

# No controller can allow for what someone else did a moment before its write.
NOTICE_SECONDS = 2.0

_GPU_LABELS = ("nvidia.com/gpu.present", "pci-10de.present", "amd-gpu", "amd-vgpu")
GPU_RESOURCES = ("nvidia.com/", "amd.com/")
_DRAIN_TAINTS = ("karpenter.sh/disrupted", "ToBeDeletedByClusterAutoscaler", "medik8s.io/drain")
_KMM_READY = re.compile(r"kmm\.node\.kubernetes\.io/.+\.ready")
_NO_POLICY: Obj = {"maxUnavailable": 1}


class Fleet:
    """The cluster at one point of the record."""

    def __init__(self) -> None:
        self.nodes: dict[str, Version] = {}
        self.policies: list[Version] = []
        self.down_since: dict[str, float] = {}
        self._gpu_nodes: set[str] = set()
        self._driver_ready: dict[str, bool | None] = {}  # None once its pod has gone.
        self._device_plugins: dict[str, Obj] = {}  # By UID, the nodes that each selects.
        self._skipped: dict[str, list[str]] = {}  # By rollout under way, the failed nodes that a person took off it.

    def advance(self, version: Version) -> None:
        name = version.name
        if version.kind == "GPURolloutPolicy":
            self.policies.append(version)
        elif version.kind == "GPURollout":
            is_over = version.deleted or version.obj.get("status", {}).get("phase") in ENDED
            self._skipped[name] = [] if is_over else version.obj["spec"].get("skipped", [])
        elif version.kind == "DaemonSet" and version.deleted:
            self._device_plugins.pop(version.uid, None)
        elif version.kind == "DaemonSet" and "device-plugin" in name:
            self._device_plugins[version.uid] = version.obj["spec"]["template"]["spec"].get("nodeSelector", {})
        elif version.kind == "Pod":
            name = version.obj["spec"].get("nodeName", "")
            self._driver_ready[name] = None if version.deleted else is_ready(version.obj)
        elif version.kind == "Node" and version.deleted:
            del self.nodes[name]
        elif version.kind == "Node":
            self.nodes[name] = version
            if STAGE in version.labels or any(key.endswith(_GPU_LABELS) for key in version.labels):
                self._gpu_nodes.add(name)
        if name in self.nodes and (_is_out(self.nodes[name]) or self._driver_ready.get(name) is False):
            self.down_since.setdefault(name, version.seen)
        else:
            self.down_since.pop(name, None)

    def is_in_service(self, name: str) -> bool:
        working = name in self.nodes and self._driver_ready.get(name, True) and not self._lacks_gpus(self.nodes[name])
        return bool(working) and name not in self.down_since

    def _lacks_gpus(self, node: Version) -> bool:
        """Such a node needs no slot. It is not counted as down, since restarting a device plugin looks the same."""
        if any(key.startswith(KMM_VERSION) for key in node.labels) and not any(map(_KMM_READY.fullmatch, node.labels)):
            return True
        allocatable = node.obj["status"].get("allocatable", {})
        if amounts := {amount for resource, amount in allocatable.items() if resource.startswith(GPU_RESOURCES)}:
            return amounts == {"0"}
        # It has just joined, and its plugin has yet to register. With DRA, none ever will.
        return any(selector.items() <= node.labels.items() for selector in self._device_plugins.values())

    def gpu_nodes(self) -> list[Version]:
        return [node for name, node in self.nodes.items() if name in self._gpu_nodes]

    def policies_of(self, node: Version) -> list[Obj]:
        return [spec for spec in in_force(self.policies, node.seen) if selects(spec, node)] or [_NO_POLICY]

    def known_to_be_out(self, now: float) -> set[str]:
        noticed = {name for name, since in self.down_since.items() if now - since > NOTICE_SECONDS}
        noticed = noticed.difference(*self._skipped.values())
        return noticed | {name for name, node in self.nodes.items() if STAGE in node.labels}


def breaches(record: Record) -> Iterator[Breach]:
    fleet = Fleet()
    for version in record.versions:
        taken = version.kind == "Node" and record.by_gpuguard(version) and _is_out(version)
        if taken and STAGE not in version.labels and cordon_is_wanted(version):
            taken = False  # It only lifted its fence from under someone's cordon.
        needs_a_slot = taken and fleet.is_in_service(version.name)
        had_a_stage = version.name in fleet.nodes and STAGE in fleet.nodes[version.name].labels
        fleet.advance(version)
        if taken and STAGE in version.labels and not had_a_stage and version.labels.get(SKIP) == "true":
            yield Breach(4, version.name, f"{version.name} was taken out, though it is labelled {SKIP}")
        if needs_a_slot:
            excesses = [_excess(spec, fleet, version) for spec in fleet.policies_of(version)]
            if all(excesses):
                yield Breach(4, version.name, f"{version.name} was taken out, {excesses[-1]}")


def _excess(spec: Obj, fleet: Fleet, taken: Version) -> str | None:
    """How taking this node out went beyond one of the policy's budgets, if it did."""
    out = fleet.known_to_be_out(taken.seen) | {taken.name}
    for scope, nodes, budget in _budgets(spec, fleet, taken):
        down = sorted(node.name for node in nodes if node.name in out)
        limit = allowed(budget, len(nodes))
        if len(down) > limit:
            return f"which made {len(down)} ({', '.join(down)}) {scope} with a budget of {limit}"
    return None


def _budgets(spec: Obj, fleet: Fleet, taken: Version) -> Iterator[tuple[str, list[Version], int | str]]:
    """Each budget that applies to the node, with the nodes that share it. Those without a domain's label form one."""
    selected = [node for node in fleet.gpu_nodes() if selects(spec, node)]
    yield "in all", selected, spec.get("maxUnavailable", 1)
    for topology in spec.get("topology") or []:
        if "maxUnavailable" in topology:
            key = topology["key"]
            domain = taken.labels.get(key, "")
            neighbours = [node for node in selected if node.labels.get(key, "") == domain]
            yield f"in {key}={domain}", neighbours, topology["maxUnavailable"]


def allowed(budget: int | str, nodes: int) -> int:
    if isinstance(budget, str) and budget.endswith("%"):
        return max(1, nodes * int(budget[:-1]) // 100)
    return int(budget)


def in_force(policies: list[Version], now: float) -> list[Obj]:
    """The policies that a controller may have been acting on: the current ones, and any replaced a moment ago."""
    specs, replaced = [], dict[str, float]()
    for policy in reversed(policies):
        if not policy.deleted and now - replaced.get(policy.name, now) <= NOTICE_SECONDS:
            specs.append(policy.obj.get("spec") or {})
        replaced[policy.name] = policy.seen
    return specs


def selects(spec: Obj, node: Version) -> bool:
    selector = spec.get("nodeSelector") or {}
    if not (selector.get("matchLabels") or {}).items() <= node.labels.items():
        return False
    for term in selector.get("matchExpressions") or []:
        value = node.labels.get(term["key"])
        found = value in term["values"] if term["operator"].endswith("In") else value is not None
        if found != (term["operator"] in ("In", "Exists")):
            return False
    return True


def _is_out(node: Version) -> bool:
    spec = node.obj["spec"]
    is_closed = spec.get("unschedulable") or any(taint["key"] == UPGRADE_TAINT for taint in spec.get("taints", []))
    return (
        STAGE in node.labels
        or (is_closed and FENCED not in node.annotations)
        or any(taint["key"] in _DRAIN_TAINTS for taint in spec.get("taints", []))
        or is_claimed(node)
        or not is_ready(node.obj)
    )
