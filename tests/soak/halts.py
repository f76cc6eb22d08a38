"""A bad driver halts its rollout, and life goes on around it. The referee sees whether it gets any further."""

import asyncio
import random

from gpuguard.basics import objects
from gpuguard.kube import resources
from gpuguard.sandbox.referee.budget import NOTICE_SECONDS
from gpuguard.sandbox.referee.record import SKIP, STAGE, is_driver
from tests.soak import faults
from tests.support import driving, eventually

SELF_HEAL_SECONDS = 1


async def play(run):
    halt, chance = run.scenario.halt, random.Random(f"{run.scenario.seed} halt")
    await eventually(lambda: _has_pins(run))
    await run.ask_for(nvidia=driving.BAD)
    if halt.is_repaired:
        await _repair_the_first_victim(run)
    await run.unless_stuck(lambda: _rollout_in(run, "Halted"))
    run.struck.append("halt")
    await eventually(lambda: _has_failed_verdict(run))  # A backup holds only what was stored before it was taken.
    await run.unless_stuck(run.users.assert_none_is_suspended)
    await run.check_reports()
    for name in halt.events:
        run.struck.append(f"halt+{name}")
        if name == "webhook-outage":
            async with faults.without_webhook(run):
                await faults.new_driver_pod(run, chance, _spared(run))
        else:
            await _BY_NAME[name](run, chance)
            await asyncio.sleep(NOTICE_SECONDS + 0.5)  # Until then the referee allows for caches.
            await faults.new_driver_pod(run, chance, _spared(run))
        await run.check_reports()
    await run.unless_stuck(lambda: all(run.sim.host(name).gpu_works for name in _spared(run)))
    run.restarted.clear()


async def _repair_the_first_victim(run):
    [name, *_] = await run.unless_stuck(lambda: _with_the_bad_driver(run))
    run.struck.append("halt+repair")
    await run.sim.host(name).power_off()
    await faults.remove_node(run, name, is_replaced=True)


async def _undo(run, chance):
    """The nodes have to go back, whatever the vendor's resource says afterwards."""
    rollouts = [
        each for each in await run.admin.list(resources.ROLLOUTS) if each["spec"].get("toVersion") == driving.BAD
    ]
    await driving.cli(run.cluster, "rollout", "undo", objects.name(min(rollouts, key=objects.created)))
    run.targets["nvidia"] = driving.OLD
    if run.scenario.halt.self_heals:
        run.struck.append("halt+self-heal")
        await asyncio.sleep(chance.uniform(0, 2 * SELF_HEAL_SECONDS))
        await run.ask_for(nvidia=driving.BAD)
    await run.unless_stuck(lambda: _spared(run) == _nvidia_nodes(run))


async def _skip_node(run, chance):
    """The hardware team gets a failed node. The rollout goes on without it, fails again, and the node comes back."""
    failed = [name for name in _nvidia_nodes(run) if objects.labels(run.sim.node(name)).get(STAGE) == "Failed"]
    if not failed:  # An undo has come first, or node repair.
        run.struck.remove("halt+skip-node")
        return
    name = chance.choice(failed)
    mended = {"spec": {"unschedulable": None}, "metadata": {"labels": {SKIP: None}}}
    said = await eventually(lambda: _skipped(run, name), interval=1)
    await run.sim.until(lambda: SKIP in objects.labels(run.sim.node(name)))
    if "goes on" in said:
        await run.unless_stuck(lambda: _is_halted_anew(run))
        await eventually(lambda: _has_failed_verdict(run))
    await run.check_reports()
    assert objects.barring_taints(run.sim.node(name)), f"{name} was opened to work"
    await run.admin.patch(resources.NODES, name, mended)


async def _skipped(run, name):
    """The command asks to be run again if the node changes under it."""
    return await driving.cli(run.cluster, "rollout", "skip", name)


async def _is_halted_anew(run):
    for rollout in await run.admin.list(resources.ROLLOUTS):
        if rollout["spec"].get("skipped"):
            status = rollout["status"]
            assert (status["phase"], status["retries"]) == ("Halted", rollout["spec"]["retries"]), status["message"]
    return True


async def _add_policy(run, chance):
    await faults.add_policy(run, chance, among=_spared(run))


async def _has_pins(run):
    return bool((await run.admin.get(resources.POLICIES, "default"))["status"]["pins"])


async def _has_failed_verdict(run):
    return any(each["spec"]["state"] == "Failed" for each in await run.admin.list(resources.VERDICTS))


async def _rollout_in(run, phase):
    phases = {objects.name(each): each["status"]["phase"] for each in await run.admin.list(resources.ROLLOUTS)}
    assert phase in phases.values(), phases
    return True


def _nvidia_nodes(run):
    return sorted(name for name, host in run.sim.world.hosts.items() if host.vendor == "nvidia")


def _with_the_bad_driver(run):
    pods = (pod for pod in run.sim.pods() if is_driver(pod) and driving.BAD in pod["spec"]["containers"][0]["image"])
    return sorted({pod["spec"].get("nodeName") for pod in pods} & run.sim.world.hosts.keys())


def _spared(run):
    hit = _with_the_bad_driver(run)
    return [name for name in _nvidia_nodes(run) if name not in hit and STAGE not in objects.labels(run.sim.node(name))]


_BY_NAME = {
    "change-operand": faults.change_operand,
    "restore-backup": faults.restore_backup,
    "add-policy": _add_policy,
    "undo": _undo,
    "skip-node": _skip_node,
}
