"""Whether a rollout that has stopped tells the truth about why. The simulators know what is really so."""

import re

from gpuguard.sandbox.referee.record import ENDED, STAGE
from tests.soak.breakdowns import has_gpus

_NODE = r"(?:gpu|amd)-\d+"


def assert_explained(run, rollout, phases):
    """A rollout that is not over must be held up by a fault, and by nothing else, and must name it.

    `phases` are those of all the open rollouts, by name.
    """
    status = rollout.get("status", {})
    phase, message, slots = status.get("phase"), status.get("message", ""), status.get("inFlight", [])
    if phase in ENDED:
        return
    said = f"{rollout['metadata']['name']} is {phase}: {message}"
    if rollout["spec"].get("type") == "Toolkit" and (
        behind := re.search(r"driver of (\S+), which has halted", message)
    ):
        assert phases.get(behind[1]) == "Halted", f"that is not so: {said}"  # That rollout has to name the fault.
        return
    named = re.search(_NODE, message)
    assert named, f"no node is named: {said}"
    for slot in slots:
        name = slot["node"]
        assert name in run.victims, f"{slot} has no reason to wait: {said}"
        assert slot["message"], f"{slot} gives no reason: {said}"
        beyond_help = slot["stage"] == "Failed" or not run.sim.host(name).up
        assert beyond_help or _is_so(run, name, slot["message"]), f"{slot} waits for something else: {said}"
    if phase == "Progressing":
        assert named[0] in [slot["node"] for slot in slots], said
        return
    assert re.search(r"(kubectl|gpuguard) \w+", message), f"no command is named: {said}"
    if phase == "Halted":
        assert_halted_by_a_fault(run, message)
        return
    if (rollout["spec"].get("type"), phase) == ("Toolkit", "Waiting") and "changed with the driver" in message:
        # It comes with that node's drain, so the driver's rollout has to explain the wait.
        assert named[0] in run.unfinished_nodes(), f"that node's driver is not outdated: {said}"
        return
    if (rollout["spec"].get("type"), phase) == ("Toolkit", "Waiting") and "another rollout has it" in message:
        assert _stage(run.sim, named[0]), f"that node is not in flight: {said}"
        assert named[0] in run.victims, f"that node has no reason to stay in flight: {said}"
        return
    assert phase == "Blocked", said
    if "did not leave within" in message and has_a_spoilt_drain(run, status):
        return
    if budget := re.search(r"maxUnavailable of (\d+)", message):
        room = int(budget[1]) - sum(_is_out(run, name) for name in run.sim.world.hosts)
        together = re.search(r"(\d+) nodes must go together", message)
        assert room < (int(together[1]) if together else 1), f"there is room: {said}"
    assert named[0] in run.obstacles or _stage(run.sim, named[0]) == "Failed", f"that node is no obstacle: {said}"
    assert _is_so(run, named[0], message), f"that is not so: {said}"


def assert_halted_by_a_fault(run, halt):
    """A deleted driver pod is a reason only on a soaking canary. A node in flight has to get over it."""
    named = re.search(_NODE, halt)
    assert named, f"no node is named: {halt}"
    is_restarted_canary = named[0] in run.restarted and halt.startswith(f"canary {named[0]} did not stay healthy")
    assert named[0] in run.victims or is_restarted_canary, f"nothing happened to that node: {halt}"


def has_a_spoilt_drain(run, status):
    """Whether a fault made a drain time out, by striking its node or its requests. Only a retry repeats it."""
    asking = (each for each in status["blocked"] if any("rollout retry" in text for text in each.get("commands", ())))
    return any(each["node"] in run.victims or run.proxy.injected for each in asking)


def _is_so(run, name, message):
    sim = run.sim
    causes = {
        "it is not ready": not sim.host(name).up,
        "it is cordoned": sim.node(name)["spec"].get("unschedulable"),
        "no GPU is allocatable": not has_gpus(run, name),
        " to stop": run.scenario.amd_dra and not has_gpus(run, name),  # Only its DRA plugin can release a claim.
        "publishes no device": not has_gpus(run, name),
        **{f"{pod['metadata']['name']} is not ready": not has_gpus(run, name) for pod in sim.pods(name)},
        f"it is in stage {_stage(sim, name)}": True,
        f"disruption budget {name} ": sim.host(name).workloads,
    }
    return any(text in message and holds for text, holds in causes.items())


def _stage(sim, name):
    return sim.node(name)["metadata"]["labels"].get(STAGE)


def _is_out(run, name):
    return bool(_stage(run.sim, name) or run.sim.node(name)["spec"].get("unschedulable") or not has_gpus(run, name))
