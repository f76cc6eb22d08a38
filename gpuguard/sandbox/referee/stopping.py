"""Promise 3 for a pod that was asked to stop: it gets its grace period, and its node takes no new work meanwhile."""

from collections.abc import Iterator, Sequence

from gpuguard.basics import objects
from gpuguard.basics.objects import Obj
from gpuguard.sandbox.referee.consent import SLACK_SECONDS, seconds
from gpuguard.sandbox.referee.record import Breach, Record, Version, is_workload
from gpuguard.sandbox.referee.scene import Scene, node_of, phase, runs_to_completion
from gpuguard.sandbox.sim import Fact
from gpuguard.sandbox.sim.objects import has_finished

_AT_WORK = ("Progressing", "Waiting", "Blocked")
_STOPPED = ("workload-stopped", "workload-found-stopped")


def breaches(facts: Sequence[Fact], record: Record) -> Iterator[Breach]:
    scene = Scene(record)
    for version, eviction in scene.play():
        if eviction and eviction.grace is not None and eviction.grace < _grace(version.obj):
            text = f"{objects.key(version.obj)} got {eviction.grace} s of its grace period of {_grace(version.obj)} s"
            yield Breach(3, node_of(version.obj), text)
        if version.kind == "Node" and _is_reopened_though_wanted(scene, version):
            for pod in _stopping_on(scene, version.name, facts):
                yield Breach(3, version.name, f"{version.name} was opened to new work while {pod} was stopping")
    for fact in facts:
        if fact.kind == "reboot" and fact.subject:  # A pod asked for it, so it was not the user's own doing.
            yield from _cut_short(scene, fact)


def _is_reopened_though_wanted(scene: Scene, node: Version) -> bool:
    """A pause, a closed window or the end of the rollout gives a node back as it is."""
    if not scene.record.by_gpuguard(node) or _is_closed(node) or not _is_closed(scene.nodes.get(node.name, node)):
        return False
    policies = scene.policies(node.name)
    may_be_called_off = not policies or any(spec.get("paused") or spec.get("windows") for spec in policies)
    rollouts = (rollout for rollout in scene.rollouts.values() if not rollout.deleted)
    return not may_be_called_off and any(phase(rollout) in _AT_WORK for rollout in rollouts)


def _is_closed(node: Version) -> bool:
    taints = (taint for taint in objects.barring_taints(node.obj) if taint["key"] != objects.CORDON["key"])
    return bool(node.obj["spec"].get("unschedulable")) or any(taints)


def _stopping_on(scene: Scene, node: str, facts: Sequence[Fact]) -> Iterator[str]:
    """A pod with a claim outlives its processes until the DRA plugin is back, and for that the node has to be open."""
    stopped = {fact.subject for fact in facts if fact.kind in _STOPPED and fact.at < scene.now}
    for uid in scene.evicted:
        pod = scene.pods[uid]
        is_there = node_of(pod.obj) == node and not pod.deleted and not has_finished(pod.obj)
        if is_there and pod.name not in stopped and _has_grace_left(scene, pod.obj, scene.now):
            yield objects.key(pod.obj)


def _cut_short(scene: Scene, reboot: Fact) -> Iterator[Breach]:
    """The pods without a GPU that a reboot had no right to end. Those with one are the hosts' check."""
    for pod in filter(is_workload, (scene.record.pods[uid] for uid in reboot.others if uid in scene.record.pods)):
        was_evicted = (eviction := scene.evicted.get(objects.uid(pod))) is not None and eviction.at < reboot.at
        if was_evicted and _has_grace_left(scene, pod, reboot.at):
            yield Breach(3, reboot.node, f"{reboot.node} rebooted while {objects.key(pod)} was stopping")
        elif not was_evicted and runs_to_completion(pod):
            yield Breach(3, reboot.node, f"{reboot.node} rebooted under the job {objects.key(pod)}")


def _has_grace_left(scene: Scene, pod: Obj, at: float) -> bool:
    """A team sets its own grace period, so the policy's `drain.waitTimeout` is the most that it can ask for."""
    caps = (seconds(objects.dig(spec, "drain", "waitTimeout", default="24h")) for spec in scene.policies(node_of(pod)))
    clock = scene.record.clock
    return clock(at) - clock(scene.evicted[objects.uid(pod)].at) + SLACK_SECONDS < min([_grace(pod), *caps])


def _grace(pod: Obj) -> int:
    return int(pod["spec"].get("terminationGracePeriodSeconds", 30))
