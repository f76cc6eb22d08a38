"""What gpuguard's node task pods do to a host."""

import datetime
import itertools
import json

from gpuguard.basics.objects import Obj
from gpuguard.sandbox.sim.container import Container, Crash, Program

LABEL = "gpuguard.io/task"
KIB_PER_BUILD = 40_000


def program(task: str, spec: Obj) -> Program:
    actions = {"reboot": _reboot, "clear-files": _clear_files, "build-cache": _install_cache, "verify": _verify}
    actions |= dict.fromkeys(("before-drain", "after-drain"), _hook)
    actions["check-reboot"] = _reach_init
    arguments = spec.get("args", [])
    action = actions.get(arguments[1] if arguments[:1] == ["node-task"] else task)

    async def run(container: Container) -> None:
        if task != "check-reboot":  # It does nothing to the host, so no test has a reason to hold it.
            await container.host.world.stages.run("task", container.host.name, container.pod.name)
        if action:
            await action(container)

    return run


async def _reach_init(container: Container) -> None:
    if not container.host.can_reboot:
        raise Crash("the host has neither systemctl nor reboot")


async def _reboot(container: Container) -> None:
    host = container.host
    await _reach_init(container)
    if _values(container, "--boot-id") == [host.boot_id]:
        await host.until(lambda: not host.starting and not host.workloads)
        if host.inhibitor:
            raise Crash(host.inhibitor, code=75)
        host.reboot(container.pod.name, synced=True)
        # Only a graceful shutdown leaves a real kubelet the time to report a success.
        await host.until(lambda: host.shuts_down_gracefully)


async def _clear_files(container: Container) -> None:
    host = container.host
    limits = [datetime.datetime.fromisoformat(moment).timestamp() for moment in _values(container, "--before")]
    for file, written in list(host.files.items()):
        is_stale = file in _values(container, "--stale-name") and any(written < limit for limit in limits)
        if is_stale or file in _values(container, "--name"):
            host.remove(file)
            host.record("file-cleared", file)


async def _install_cache(container: Container) -> None:
    host = container.host
    host.cache_kit = "--remove" not in container.argv
    if host.cache_kit:
        usage = {"hits": host.cache_hits, "misses": host.cache_misses, "sizeKib": KIB_PER_BUILD * len(host.cached)}
        container.message = json.dumps(usage)
    else:
        host.cached.clear()
    host.cache_hits = host.cache_misses = 0


async def _verify(container: Container) -> None:
    if container.host.fail_verify or not container.host.gpu_works:
        raise Crash("the GPU failed the test")


async def _hook(container: Container) -> None:
    hook = container.pod.obj["metadata"]["labels"][LABEL]
    container.host.record("hook-ran", hook)
    if hook in container.host.failing_hooks:
        raise Crash("the hook failed")


def _values(container: Container, flag: str) -> list[str]:
    words = [word for argument in container.argv for word in argument.split("=", 1)]
    return [value for word, value in itertools.pairwise(words) if word == flag]
