"""Promise 8: nothing that is broken or stuck is reported as well, and a healthy fleet raises no alarm.

The truth comes from the simulated hosts. What gpuguard says comes from where an administrator would read it: the JSON
of `doctor` and `status`, and the conditions of policies and rollouts. A breach's text quotes none of their words, so
that it stays the same from one look to the next.
"""

import asyncio
import json
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gpuguard.basics import objects
from gpuguard.basics.objects import Obj
from gpuguard.kube import errors, resources
from gpuguard.sandbox.cluster import Cluster
from gpuguard.sandbox.errors import SandboxError
from gpuguard.sandbox.referee import budget
from gpuguard.sandbox.referee.record import ENDED, FENCED, KMM_VERSION, SKIP, STAGE, Breach, Version, is_driver
from gpuguard.sandbox.sim import Simulation, dra
from gpuguard.sandbox.sim.host import Host

Commands = Callable[[Cluster], Awaitable[list[Obj]]]
"""Returns the JSON of `doctor`, and that of `status`."""

_STALLED = ("Halted", "Blocked")
_HELD = (*_STALLED, "AwaitingApproval")


class Machine(NamedTuple):
    """What is really so on one GPU node."""

    node: Obj
    vendor: str
    driver: str | None
    """The version that it loaded last or, if it is down, that it will load."""
    wanted: str | None
    """The version that people have asked for. None once the vendor's resource is gone."""
    is_up: bool = True
    has_gpus: bool = True
    """Whether the driver works, and a plugin offers the GPUs."""
    has_jobs: bool = False

    @property
    def name(self) -> str:
        return objects.name(self.node)

    @property
    def stage(self) -> str | None:
        return objects.labels(self.node).get(STAGE)

    @property
    def is_being_visited(self) -> bool:
        return self.stage not in (None, "Failed")

    @property
    def is_outdated(self) -> bool:
        return self.wanted not in (None, self.driver) and SKIP not in objects.labels(self.node)

    @property
    def is_closed(self) -> bool:
        is_cordoned = self.node["spec"].get("unschedulable") and FENCED not in objects.annotations(self.node)
        return bool(self.stage or is_cordoned)

    @property
    def is_broken(self) -> bool:
        """Whether it lacks GPUs, though it is up and nobody has taken it out."""
        return self.is_up and not self.is_closed and not self.has_gpus

    @property
    def is_in_service(self) -> bool:
        return self.has_gpus and not self.is_closed


class Reports(NamedTuple):
    policies: Sequence[Obj]
    rollouts: Sequence[Obj]
    doctor: Obj
    """Empty, as is `status`, if only the conditions were read."""
    status: Obj

    @property
    def active(self) -> list[Obj]:
        return [each for each in self.rollouts if _phase(each) not in ENDED]

    @property
    def stalled(self) -> list[Obj]:
        return [each for each in self.active if _phase(each) in _STALLED]

    @property
    def problems(self) -> list[Obj]:
        return [each for each in self.doctor["findings"] if each["level"] == "problem"]


def machines(sim: Simulation, wanted: Mapping[str, str]) -> list[Machine]:
    loaded = {fact.node: fact.subject for fact in sim.facts("driver-started")}
    return [
        Machine(
            node=host.node,
            vendor=host.vendor,
            driver=loaded.get(name, host.driver) if host.up else _next_driver(host, wanted.get(host.vendor)),
            wanted=wanted.get(host.vendor),
            is_up=host.up,
            has_gpus=host.up and host.gpu_works and not {host.resource, dra.PLUGIN}.isdisjoint(host.services),
            has_jobs=host.up
            and any(pod.role in ("workload", "other") and pod.is_running for pod in host.pods.values()),
        )
        for name, host in sim.world.hosts.items()
        if host.vendor and host.node
    ]


def _next_driver(host: Host, wanted: str | None) -> str | None:
    """None for any but the wanted one. A node with nothing that names a version gets the wanted one."""
    pods = (pod for pod in host.bound_pods if is_driver(pod) and not objects.is_deleting(pod))
    named = [pod["spec"]["containers"][0]["image"] for pod in pods]
    named += (version for key, version in objects.labels(host.node).items() if key.startswith(KMM_VERSION) and version)
    return wanted if wanted and all(wanted in each for each in named) else None


async def run_commands(cluster: Cluster) -> list[Obj]:
    results = await asyncio.gather(*(cluster.cli(command, "--output", "json") for command in ("doctor", "status")))
    if failed := [result for result in results if not result.stdout]:
        raise SandboxError(failed[0].stderr)
    return [json.loads(result.stdout) for result in results]


async def read(cluster: Cluster, commands: Commands | None) -> Reports | str:
    """Or why that was not possible, as while the API server restarts."""
    try:
        doctor, status = await commands(cluster) if commands else ({}, {})
        policies, rollouts = [await cluster.client.list(kind) for kind in (resources.POLICIES, resources.ROLLOUTS)]
    except (errors.KubeError, SandboxError) as error:
        return str(error)
    return Reports(policies, rollouts, doctor, status)


def breaches(fleet: Sequence[Machine], reports: Reports) -> Iterator[Breach]:
    is_healthy = not reports.active and all(each.is_in_service and each.driver == each.wanted for each in fleet)
    texts = [*_untrue_conditions(fleet, reports), *_unnamed_standstills(fleet, reports)]
    alarms = list(_alarms_in_conditions(reports))
    if reports.status:
        for machine in fleet:
            yield from (Breach(8, machine.name, text) for text in _untruths_about(machine, reports))
        texts += [*_untrue_counts(fleet, reports), *_unnamed_rollouts(reports)]
        alarms += _alarms_in_commands(fleet, reports)
    if is_healthy:
        texts += (f"the fleet is healthy, and {alarm}" for alarm in alarms)
    yield from (Breach(8, "", text) for text in texts)


def _untruths_about(machine: Machine, reports: Reports) -> Iterator[str]:
    name = machine.name
    stage = next((each["stage"] for each in reports.status["nodes"] if each["name"] == name), None)
    if machine.is_in_service:
        if stage == "Unavailable":
            yield f"{name} is in service, and status calls it unavailable"
        return
    state = "is closed to work" if machine.has_gpus else "has no working GPU"
    if stage in (None, "Waiting", "Fenced"):
        yield f"{name} {state}, and status does not say so"
    if machine.has_gpus or machine.is_being_visited:
        return
    findings = (each for each in reports.doctor["findings"] if each["level"] in ("problem", "advice"))
    if not any(_names(each, name) and not each.get("reminder") for each in findings):
        yield f"{name} has no working GPU, and doctor does not name it"
    if machine.is_broken and (reports.doctor["healthy"] or not reports.status["problems"]):
        yield f"{name} has no working GPU, and doctor or status finds no problem"


def _untrue_counts(fleet: Sequence[Machine], reports: Reports) -> Iterator[str]:
    if reports.status["gpuNodes"] != len(fleet):
        yield f"status does not count {len(fleet)} GPU nodes"
    if reports.status["inService"] > sum(machine.is_in_service for machine in fleet):
        yield "status counts more nodes in service than there are"


def _unnamed_rollouts(reports: Reports) -> Iterator[str]:
    shown = {each["name"]: each for each in reports.status["rollouts"]}
    for name in (objects.name(each) for each in reports.active if _phase(each) in _HELD):
        if name not in shown or shown[name]["phase"] not in _HELD or not shown[name]["message"]:
            yield f"{name} is held up, and status does not say why"
    for name in map(objects.name, reports.stalled):
        if reports.doctor["healthy"] or not any(_names(each, name) for each in reports.problems):
            yield f"{name} is stalled, and doctor does not name it"


def _unnamed_standstills(fleet: Sequence[Machine], reports: Reports) -> Iterator[str]:
    """The referee's own way of knowing that a rollout cannot get on. A visit is no standstill: it has timeouts."""
    is_paused = any(policy["spec"].get("paused") for policy in reports.policies)
    if is_paused or any(machine.is_being_visited for machine in fleet):
        return
    held = [each for each in reports.active if _phase(each) in _HELD]
    for vendor in sorted({machine.vendor for machine in fleet}):
        left = [machine for machine in fleet if machine.vendor == vendor and machine.is_outdated]
        has_nothing_to_wait_for = bool(left) and not any(machine.has_jobs for machine in left)
        if has_nothing_to_wait_for and not any(each["spec"].get("vendor") == vendor for each in held):
            yield f"no outdated {vendor} node is being upgraded or has a job, and no rollout says that it is held up"


def _untrue_conditions(fleet: Sequence[Machine], reports: Reports) -> Iterator[str]:
    for rollout in reports.stalled:
        if not _holds(rollout, "Stalled") or _holds(rollout, "Ready"):
            yield f"{objects.name(rollout)} is stalled, and its conditions do not say so"
    for policy in reports.policies:
        name = objects.name(policy)
        if not _holds(policy, "Stalled") and any(each["spec"]["policy"] == name for each in reports.stalled):
            yield f"policy {name} is not Stalled, though a rollout of it is"
        for machine in (each for each in fleet if budget.selects(policy["spec"], Version(0, 0, each.node))):
            if _holds(policy, "Ready") and (machine.is_outdated or machine.stage):
                yield f"policy {name} is Ready, though {machine.name} is not done"
            if machine.is_broken and not _holds(policy, "Degraded"):
                yield f"policy {name} is not Degraded, though {machine.name} has no working GPU"


def _alarms_in_conditions(reports: Reports) -> Iterator[str]:
    for each in (*reports.policies, *reports.rollouts):
        if _holds(each, "Stalled") or _holds(each, "Degraded") or not _holds(each, "Ready"):
            yield f"{objects.name(each)} is Stalled, Degraded or not Ready"


def _alarms_in_commands(fleet: Sequence[Machine], reports: Reports) -> Iterator[str]:
    status = reports.status
    yield from (f"doctor has a problem with {each['check']}" for each in reports.problems)
    yield from (f"status has a notice of kind {each['kind']}" for each in status["notices"])
    yield from (f"status lists {each['name']} as {each['stage']}" for each in status["nodes"])
    if status["problems"] or not reports.doctor["healthy"]:
        yield "doctor or status finds a problem"
    if status["inService"] < len(fleet):
        yield "status counts too few nodes in service"
    current = (each for each in status["drivers"] if each["ready"] and not each["outdated"])
    counted = {(each["vendor"], each["version"]): each["nodes"] for each in current}
    if counted != Counter((machine.vendor, machine.driver) for machine in fleet):
        yield "status counts other drivers than are loaded"


def _names(finding: Obj, name: str) -> bool:
    return name in finding["items"] or name in re.findall(r"[\w-]+(?:\.[\w-]+)*", finding["message"])


def _holds(obj: Obj, condition: str) -> bool:
    conditions = objects.dig(obj, "status", "conditions", default=())
    return any((each["type"], each["status"]) == (condition, "True") for each in conditions)


def _phase(rollout: Obj) -> str:
    return str(objects.dig(rollout, "status", "phase", default=""))
