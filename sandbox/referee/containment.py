"""Promise 9: a driver that is unapproved, paused or halted reaches no node that a rollout did not take."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from basics.objects import Obj
from sandbox.referee import budget
from sandbox.referee.record import STAGE, Breach, Record, Version, is_driver

_HELD = ("AwaitingApproval", "Paused", "Halted")
_KMM_VERSION = "kmm.node.kubernetes.io/version-module."
_VENDORS_UPGRADER = "nvidia.com/gpu-driver-upgrade-enabled"


@dataclass
class _Rollout:
    latest: Version
    drivers: set[str]
    """What the vendor was asking for as the rollout opened."""
    taken: set[str] = field(default_factory=set)
    phase: str = ""
    phase_since: float = 0

    def follow(self, version: Version) -> None:
        self.latest, phase = version, version.obj.get("status", {}).get("phase", "")
        if phase != self.phase:
            self.phase, self.phase_since = phase, version.seen

    def holds_back(self, driver: str, *, is_joining: bool, now: float) -> bool:
        # KMM cannot give a joining node the old module, so only a halted one is kept off it.
        is_module = self.latest.obj["spec"].get("vendor") == "amd"
        held = ("Halted",) if is_module and is_joining else _HELD
        # Until a moment ago, joining nodes may rightly have been getting this driver.
        was_open = is_joining and (is_module or self.latest.obj.get("status", {}).get("updated"))
        is_news = was_open and now - self.phase_since <= budget.NOTICE_SECONDS
        return driver in self.drivers and self.phase in held and not is_news


class _Fleet:
    """The cluster at one point of the record."""

    def __init__(self) -> None:
        self._nodes: dict[str, Version] = {}
        self._policies: dict[str, Version] = {}
        self._templates: dict[str, Obj] = {}
        self._rollouts: dict[str, _Rollout] = {}
        self._had: dict[str, set[str]] = defaultdict(set)

    def advance(self, version: Version) -> None:
        if version.kind == "Node":
            self._nodes[version.name] = version
        elif version.kind == "DaemonSet":
            key = f"{version.obj['metadata']['namespace']}/{version.name}"
            self._templates[key] = version.obj["spec"]["template"]
        elif version.kind == "GPURolloutPolicy":
            self._policies[version.name] = version
        elif version.kind == "GPURollout":
            self._rollouts.setdefault(version.name, _Rollout(version, self._drivers_of(version))).follow(version)
        if version.deleted and version.kind in ("GPURollout", "GPURolloutPolicy"):
            del (self._rollouts if version.kind == "GPURollout" else self._policies)[version.name]
        for rollout in self._rollouts.values():
            if version.kind == "Node" and STAGE in version.labels:
                rollout.taken.add(version.uid)

    def arrivals(self, version: Version) -> Iterator[tuple[Version, str]]:
        """Each node, with a driver that this version shows it to have."""
        if version.kind == "Pod" and (node := self._nodes.get(version.obj["spec"].get("nodeName", ""))):
            yield node, _identity(version.obj)
        elif version.kind == "Node":
            yield from ((version, value) for key, value in version.labels.items() if key.startswith(_KMM_VERSION))

    def breach(self, node: Version, driver: str, now: float) -> Breach | None:
        had = self._had[node.uid]
        is_joining, is_new = not had, driver not in had
        had.add(driver)
        if not is_new or STAGE in node.labels or node.annotations.get(_VENDORS_UPGRADER) == "true":
            return None
        policies = self._policies.items()
        policy = next((name for name, each in policies if budget.selects(each.obj.get("spec") or {}, node)), None)
        for name, rollout in self._rollouts.items():
            spec = rollout.latest.obj["spec"]
            is_untaken = spec["policy"] == policy and node.uid not in rollout.taken
            if is_untaken and rollout.holds_back(driver, is_joining=is_joining, now=now):
                text = f"{node.name} got driver {spec['toVersion']} by itself, while {name} was {rollout.phase}"
                return Breach(9, node.name, text)
        return None

    def _drivers_of(self, rollout: Version) -> set[str]:
        spec = rollout.obj["spec"]
        if not (version := spec.get("toVersion")):
            return set()
        templates = (self._templates[key] for key in spec.get("targets", ()) if key in self._templates)
        identities = (_identity(template) for template in templates if is_driver(template))
        return {version, *(identity for identity in identities if version in identity)}


def breaches(record: Record) -> Iterator[Breach]:
    fleet = _Fleet()
    for version in record.versions:
        fleet.advance(version)
        for node, driver in fleet.arrivals(version):
            if found := fleet.breach(node, driver, version.seen):
                yield found


def _identity(pod: Obj) -> str:
    """What a pod, or a template, would load. Its labels could claim any revision."""
    containers = [*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"]]
    return json.dumps([(each["image"], each.get("env")) for each in containers], sort_keys=True)
