"""Rollouts on a machine with a real kernel, systemd and kubelet. The tests share it, and run in this order."""

import json
import re
import shlex

import pytest
import pytest_asyncio

from gpuguard.kube.resources import DEPLOYMENTS, NODES, PODS, ROLLOUTS
from tests.support import driving
from tests.vm import operands
from tests.vm.machine import NODE, until

pytestmark = [pytest.mark.vm, pytest.mark.timeout(3600), pytest.mark.asyncio(loop_scope="module")]

FIRST, SECOND, THIRD = "580.1", "580.2", "580.3"  # build-disk.sh makes an image of each.
LOGIND = "org.freedesktop.login1 /org/freedesktop/login1 org.freedesktop.login1.Manager"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def fleet(cluster, machine):
    """A driver, a policy that evicts, and a job that keeps the GPU open, so that the module cannot be unloaded."""
    await until(lambda: boot_id(cluster))
    await operands.install(cluster, FIRST)
    train = operands.container("train", "exec 3</dev/gpu; sleep 2147483647 & wait")
    pod = operands.QUICK_START | {"containers": [train | {"resources": {"limits": {"nvidia.com/gpu": 1}}}]}
    labels = {"app": "train"}
    spec = {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}}
    await cluster.client.create(DEPLOYMENTS, {"metadata": {"name": "train", "namespace": "default"}, "spec": spec})
    await running_job(cluster)
    await until(lambda: machine.shell("grep -vx 0 /sys/module/gpu/refcnt"))
    await driving.policy(cluster)


async def test_a_hard_reset_corrupts_a_fresh_image(cluster, machine):
    """The incident that the order of the stages exists for. It is first, as a container that ends syncs the disk."""
    boot = await until(lambda: boot_id(cluster))
    await machine.shell("sync")
    await unpack(machine, "cut")

    machine.reset()

    async def is_back():
        return await boot_id(cluster) != boot

    await until(is_back)
    phase, output = await run_pod(cluster, "cut")
    assert (phase, "exec format error" in output.lower()) == ("Failed", True), output


async def test_a_rollout_replaces_a_module_that_is_in_use_without_a_reboot(cluster, machine, fleet):
    marks, job, boot = await driving.marks(cluster), await running_job(cluster), await boot_id(cluster)
    assert await loaded_driver(machine) == FIRST
    assert "in use" in await machine.shell("! rmmod gpu")

    await roll_out(cluster, SECOND)

    assert await loaded_driver(machine) == SECOND
    assert await operands.driver_restarts(cluster) == [0] * 5  # The driver manager found the module free at once.
    assert await running_job(cluster) != job
    assert (await boot_id(cluster), await driving.marks(cluster)) == (boot, marks)


async def test_a_lock_is_named_and_a_cancelled_reboot_does_not_follow_its_release(cluster, machine, fleet):
    marks, power_ons = await driving.marks(cluster), machine.power_ons
    who, why = "Zoë's backup", 'copying "C:\\data"'  # busctl escapes all of these.
    inhibit = ["systemd-inhibit", "--what=sleep:shutdown", f"--who={who}", f"--why={why}", "sleep", "infinity"]
    await machine.shell(f"systemd-run --unit backup {shlex.join(inhibit)}")

    async def both_are_held():
        return await locks(machine) == {who: "block", "kubelet": "delay"}  # The kubelet's is no reason to wait.

    await until(both_are_held)
    rollout = await ask_for_a_reboot(cluster)

    [event] = await until(lambda: driving.events(cluster, "RebootInhibited"))
    assert event["note"].endswith(f"an inhibitor lock blocks the reboot: {who} ({why})")
    await until(lambda: says(cluster, rollout, who))
    for command in (["status"], ["why", NODE]):
        assert who in " ".join((await driving.cli(cluster, *command)).split())

    await cluster.kubectl("delete", "gpurollout", rollout, "--wait=false")
    await machine.shell("systemctl stop backup")

    async def is_given_back_or_rebooted():
        return await driving.marks(cluster) == marks or machine.power_ons > power_ons

    await until(is_given_back_or_rebooted)
    assert machine.power_ons == power_ons
    await running_job(cluster)
    # Nothing holds a reboot off any more, none is under way, and nothing is left that could ask for one.
    assert await locks(machine) == {"kubelet": "delay"}
    assert await machine.shell(f"busctl get-property {LOGIND} PreparingForShutdown") == "b false"
    assert await machine.shell("! busybox ps | grep '[n]ode-task reboot'") == ""


async def test_a_rollout_shuts_down_gracefully_and_resets_the_hardware_once(cluster, machine, fleet):
    marks, power_ons, seen = await driving.marks(cluster), machine.power_ons, len(machine.qemu.output())
    reported = await reported_restarts(cluster)
    # Either of these makes a plain `systemctl reboot` skip the firmware, and so the reset of the GPUs.
    await machine.shell("kexec --load /boot/vmlinuz --reuse-cmdline; mount --mkdir --bind / /run/nextroot")
    await driving.edit_policy(cluster, reboot="Always")

    await roll_out(cluster, THIRD)

    assert machine.power_ons == power_ons + 1
    assert await driving.events(cluster, "Shutdown")  # The kubelet's, as it begins to stop the pods.
    before, after = machine.qemu.output()[seen:].split("reboot: Restarting system")
    assert (before.count("gpu: loaded"), after.count("gpu: loaded")) == (0, 1)
    assert await loaded_driver(machine) == THIRD
    assert await reported_restarts(cluster) == reported + 1
    await running_job(cluster)
    assert await driving.marks(cluster) == marks


async def test_a_reboot_that_is_cut_short_leaves_an_image_whole_and_is_no_crash_loop(cluster, machine, fleet):
    """The machine is reset as its shutdown begins. So the driver's pod outlives it, and only our own sync counts."""
    marks, power_ons = await driving.marks(cluster), machine.power_ons
    watchdog = f"busctl wait {LOGIND} PrepareForShutdown && echo b >/proc/sysrq-trigger"
    await machine.shell(f"systemd-run sh -c {shlex.quote(watchdog)}; touch {operands.HOLD}; sync")
    # Until it reaches the API server the task waits, so that the image can be unpacked at the last moment.
    await machine.shell("iptables --insert FORWARD --jump REJECT")
    rollout = await ask_for_a_reboot(cluster)
    await until(lambda: cluster.client.list(PODS, labels="gpuguard.io/task=reboot", fields="status.phase=Running"))
    await unpack(machine, "whole")

    await machine.shell("iptables --delete FORWARD --jump REJECT")

    async def has_restarted_every_container():
        assert await operands.driver_restarts(cluster) == [1] * 5

    await until(has_restarted_every_container)
    assert await run_pod(cluster, "whole") == ("Succeeded", "whole")
    await machine.shell(f"rm {operands.HOLD}")
    await completion(cluster, rollout)
    assert machine.power_ons == power_ons + 1
    await running_job(cluster)
    assert await driving.marks(cluster) == marks


async def roll_out(cluster, version):
    await operands.change_driver(cluster, version)

    async def name():
        opened = [each for each in await cluster.client.list(ROLLOUTS) if each["spec"].get("toVersion") == version]
        return opened[0]["metadata"]["name"]

    await completion(cluster, await until(name))


async def ask_for_a_reboot(cluster):
    """Returns the name of the rollout."""
    return re.match(r"gpurollout/(\S+) created", await driving.cli(cluster, "reboot", NODE))[1]


async def says(cluster, rollout, text):
    return text in (await cluster.client.get(ROLLOUTS, rollout))["status"]["inFlight"][0]["message"]


async def completion(cluster, rollout):
    async def last_status():
        status = (await cluster.client.get(ROLLOUTS, rollout))["status"]
        assert status["phase"] in ("Complete", "Halted"), status
        return status

    status = await until(last_status)
    assert status["phase"] == "Complete", status


async def running_job(cluster):
    async def uid():
        pods = await cluster.client.list(PODS, "default", labels="app=train", fields="status.phase=Running")
        return next((pod["metadata"]["uid"] for pod in pods if "deletionTimestamp" not in pod["metadata"]), False)

    return await until(uid)


async def run_pod(cluster, image):
    """The phase in which a pod of that image ends, and what it or the runtime said."""
    main = {"name": "main", "image": f"localhost/{image}:test", "command": ["cat", "/release"]}
    spec = operands.QUICK_START | {"containers": [main], "restartPolicy": "Never", "nodeName": NODE}
    await cluster.client.create(PODS, {"metadata": {"name": image, "namespace": "default"}, "spec": spec})

    async def ending():
        status = (await cluster.client.get(PODS, image, "default"))["status"]
        assert status["phase"] in ("Succeeded", "Failed"), status
        return status["phase"]

    return await until(ending), (await cluster.kubectl("logs", image)).strip()


async def unpack(machine, image):
    """The last command commits the file system's journal, as any program's fsync does. File contents stay in memory."""
    await machine.shell(f"ctr --namespace k8s.io images import /opt/{image}.tar; date >/mark; sync /mark")


async def boot_id(cluster):
    return (await cluster.client.get(NODES, NODE))["status"]["nodeInfo"]["bootID"]


async def loaded_driver(machine):
    return await machine.shell("cat /sys/module/gpu/parameters/release")


async def locks(machine):
    listing = json.loads(await machine.shell(f"busctl --json=short call {LOGIND} ListInhibitors"))
    return {holder: mode for _, holder, _, mode, *_ in listing["data"][0]}


async def reported_restarts(cluster):
    return sum(event.get("series", {}).get("count", 1) for event in await driving.events(cluster, "DriverRestarted"))
