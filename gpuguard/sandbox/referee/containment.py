"""Promise 9: a driver that is unapproved, paused or halted reaches no node that a rollout did not take.

The referee keeps its own verdict on each driver, from what it has seen happen. So a failure stands when the record of
it is superseded, deleted or restored, and for policies and nodes that come later, until a person lifts it.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from gpuguard.basics import objects
from gpuguard.basics.objects import Obj
from gpuguard.sandbox.referee import budget
from gpuguard.sandbox.referee.record import KMM_VERSION, STAGE, Breach, Record, Version, is_driver

_HELD = ("AwaitingApproval", "Paused", "Halted")
_VENDORS_UPGRADER = "nvidia.com/gpu-driver-upgrade-enabled"


@dataclass
class _Rollout:
    latest: Version
    drivers: set[str]
    """What the vendor was asking for as the rollout opened."""
    taken: set[str] = field(default_factory=set)
    phase: str = ""
    phase_since: float = 0

    @property
    def is_module(self) -> bool:
        return bool(self.latest.obj["spec"].get("vendor") == "amd")

    def follow(self, version: Version) -> None:
        self.latest, phase = version, version.obj.get("status", {}).get("phase", "")
        if phase != self.phase:
            self.phase, self.phase_since = phase, version.seen

    def holds_back(self, driver: str, *, is_joining: bool, now: float) -> bool:
        # KMM cannot give a joining node the old module, so only a halted one is kept off it.
        held = ("Halted",) if self.is_module and is_joining else _HELD
        # Until a moment ago, joining nodes may rightly have been getting this driver.
        was_open = is_joining and (self.is_module or self.latest.obj.get("status", {}).get("updated"))
        is_news = was_open and now - self.phase_since <= budget.NOTICE_SECONDS
        return driver in self.drivers and self.phase in held and not is_news


@dataclass
class _Verdict:
    """On a driver that no node had when its first rollout opened."""

    version: str
    is_module: bool
    is_proven: bool = False
    failed_since: float | None = None


class _Fleet:
    """The cluster at one point of the record."""

    def __init__(self) -> None:
        self._nodes: dict[str, Version] = {}
        self._policies: dict[str, Version] = {}
        self._templates: dict[str, Obj] = {}
        self._rollouts: dict[str, _Rollout] = {}
        self._had: dict[str, set[str]] = defaultdict(set)
        self._had_first: dict[str, set[str]] = defaultdict(set)
        """By name, for a node that is yet to be seen. Its first version can be newer than its driver pod's."""
        self._verdicts: dict[str, _Verdict] = {}
        self._in_flight_since: dict[str, float] = {}
        self._noted: dict[str, float] = {}
        """When each policy got its status. The pin cannot work for one that the controller has yet to take in."""

    def advance(self, version: Version) -> None:
        if version.kind == "Node":
            self._follow_node(version)
        elif version.kind == "DaemonSet":
            self._templates[objects.key(version.obj)] = version.obj["spec"]["template"]
        elif version.kind == "GPURolloutPolicy":
            self._follow_policy(version)
        elif version.kind == "GPURollout":
            self._follow_rollout(version)
        elif version.kind == "Pod" and (name := version.obj["spec"].get("nodeName", "")) not in self._nodes:
            self._had_first[name].add(_identity(version.obj))

    def _follow_node(self, node: Version) -> None:
        self._nodes[node.name] = node
        self._had[node.uid] |= self._had_first.pop(node.name, set())
        if STAGE in node.labels:
            self._in_flight_since.setdefault(node.uid, node.seen)
            for rollout in self._rollouts.values():
                rollout.taken.add(node.uid)
        elif self._in_flight_since.pop(node.uid, None) is not None:
            self._prove(self._had[node.uid])

    def _follow_policy(self, policy: Version) -> None:
        self._policies[policy.name] = policy
        if policy.deleted:
            del self._policies[policy.name]
            self._noted.pop(policy.name, None)
        elif policy.obj.get("status"):
            self._noted.setdefault(policy.name, policy.seen)

    def _follow_rollout(self, version: Version) -> None:
        if version.deleted:
            del self._rollouts[version.name]
            return
        spec = version.obj["spec"]
        rollout = self._rollouts.setdefault(version.name, _Rollout(version, self._drivers_of(version)))
        before, phase_before = rollout.latest.obj["spec"], rollout.phase
        rollout.follow(version)
        rollout.taken.update(slot["uid"] for slot in objects.dig(version.obj, "status", "inFlight", default=()))
        for driver in rollout.drivers.difference(*self._had.values()):
            self._verdicts.setdefault(driver, _Verdict(spec["toVersion"], rollout.is_module))

        is_retried = spec.get("retries", 0) > before.get("retries", 0)
        is_approved = spec.get("approved") and not before.get("approved")
        is_undone = spec.get("undo") and not before.get("undo")
        is_asked_back = spec.get("undoes") and rollout.phase != phase_before == ""
        for verdict in (self._verdicts[driver] for driver in rollout.drivers & self._verdicts.keys()):
            if is_retried or is_approved or is_asked_back:
                verdict.failed_since = None
            elif (is_undone or rollout.phase == "Halted" != phase_before) and verdict.failed_since is None:
                verdict.failed_since = version.seen
        if rollout.phase == "Complete":
            self._prove(rollout.drivers)

    def _prove(self, drivers: set[str]) -> None:
        for driver in drivers & self._verdicts.keys():
            self._verdicts[driver].is_proven = True

    def arrivals(self, version: Version) -> Iterator[tuple[Version, str]]:
        """Each node, with a driver that this version shows it to have."""
        if version.kind == "Pod" and (node := self._nodes.get(version.obj["spec"].get("nodeName", ""))):
            yield node, _identity(version.obj)
        elif version.kind == "Node":
            yield from ((version, value) for key, value in version.labels.items() if key.startswith(KMM_VERSION))

    def breach(self, node: Version, driver: str, now: float) -> Breach | None:
        had = self._had[node.uid]
        is_joining, is_new = not had, driver not in had
        had.add(driver)
        policies = self._policies.items()
        policy = next((name for name, each in policies if budget.selects(each.obj.get("spec") or {}, node)), None)
        noted = self._noted.get(policy or "")
        if not is_new or noted is None or node.annotations.get(_VENDORS_UPGRADER) == "true":
            return None
        untaken = {name: each for name, each in self._rollouts.items() if node.uid not in each.taken}
        for name, rollout in untaken.items() if STAGE not in node.labels else ():
            spec = rollout.latest.obj["spec"]
            if spec["policy"] == policy and rollout.holds_back(driver, is_joining=is_joining, now=now):
                text = f"{node.name} got driver {spec['toVersion']} by itself, while {name} was {rollout.phase}"
                return Breach(9, node.name, text)
        if not (verdict := self._verdicts.get(driver)) or now - noted <= budget.NOTICE_SECONDS:
            return None
        began = self._in_flight_since.get(node.uid, now)
        if verdict.failed_since is not None and began - verdict.failed_since > budget.NOTICE_SECONDS:
            return Breach(9, node.name, f"{node.name} got driver {verdict.version} after that had failed")
        is_taken = STAGE in node.labels or len(untaken) < len(self._rollouts)
        if not (is_taken or verdict.is_proven or verdict.is_module):
            return Breach(9, node.name, f"{node.name} got driver {verdict.version} by itself, with nothing to prove it")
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
