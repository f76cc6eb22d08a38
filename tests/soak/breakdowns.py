"""Ways to lose GPUs for good, with no rollout to blame. `doctor` and `status` have to name each."""

import contextlib

from gpuguard.basics import objects
from gpuguard.kube import errors, resources
from gpuguard.sandbox.referee import reports
from gpuguard.sandbox.sim import crds, jobs
from tests.support import eventually

_PLUGINS = ("device-plugin", "dra-driver")


async def lose_driver(run, host):
    """As when the GPUs fall off the bus. Returns the cure."""

    async def mend():
        host.driver_failed = False
        host.changed()

    host.fail_driver()
    return mend


async def crash_plugin(run, host):
    """Whatever offers the node's GPUs has a corrupt image. Returns the cure."""
    plugins = [each for each in run.sim.world.daemon_sets.items.values() if _is_a_plugin(each)]
    images = {each["image"] for plugin in plugins for each in plugin["spec"]["template"]["spec"]["containers"]}

    async def mend():
        host.corrupt_images -= images

    if host.vendor == "amd" and run.scenario.amd_dra:  # It now needs no slot, which the Node does not show under DRA.
        run.referee.excuse(4, host.name, f"{host.name} was taken out, which made")
    host.corrupt_images |= images
    for pod in filter(_is_a_plugin, run.sim.pods(host.name)):
        with contextlib.suppress(errors.NotFound):
            await run.admin.delete(resources.PODS, objects.name(pod), objects.namespace(pod))
    return mend


async def _lose_power(run, host):
    await host.power_off()


async def _delete_vendor_resource(run, host):
    """The webhook allows this only once no job needs the driver."""
    for kind in (resources.DEPLOYMENTS, resources.JOBS):
        await run.admin.request("DELETE", kind.path(jobs.NAMESPACE), {"propagationPolicy": "Background"})
    await run.sim.until(lambda: not any(objects.namespace(pod) == jobs.NAMESPACE for pod in run.sim.pods()), 120)

    async def delete():
        for kind in (crds.DEVICE_CONFIGS,) if host.vendor == "amd" else (crds.NVIDIA_DRIVERS, crds.CLUSTER_POLICIES):
            for each in await run.admin.list(kind):
                try:
                    await run.admin.delete(kind, objects.name(each), objects.namespace(each) or None)
                except errors.Forbidden as refusal:
                    raise AssertionError(refusal) from refusal

    await eventually(delete)
    del run.targets[host.vendor]


async def strike(run, chance):
    """Break a fleet that has come to rest, and wait until that has cost a node its GPUs."""
    host = run.sim.host(chance.choice(sorted(run.sim.world.hosts)))
    await BY_NAME[run.scenario.breakdown](run, host)
    await run.sim.until(lambda: not has_gpus(run, host.name), 120)


def has_gpus(run, name):
    return any(each.name == name and each.has_gpus for each in reports.machines(run.sim, {}))


def _is_a_plugin(obj):
    return any(word in objects.name(obj) for word in _PLUGINS)


BY_NAME = {
    "lost-driver": lose_driver,
    "crashing-plugin": crash_plugin,
    "lost-power": _lose_power,
    "deleted-vendor-resource": _delete_vendor_resource,
}
