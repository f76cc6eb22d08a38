"""What to look at on a fleet that the NVIDIA operator runs."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from gpuguard.basics import helm_releases, objects, words
from gpuguard.basics.objects import Obj
from gpuguard.vendors import nfd
from gpuguard.vendors.advice import Advice, Advisor, Host
from gpuguard.vendors.base import Resources
from gpuguard.vendors.nvidia import Nvidia, forecast, installers, names, operands

_VENDOR = Nvidia()
_MANAGER_SWITCHES = {"ENABLE_GPU_POD_EVICTION": "true", "ENABLE_AUTO_DRAIN": "false"}  # With their defaults.
_MIG_PAUSE = f"{names.PAUSED}mig-change"


class NvidiaAdvisor(Advisor):
    checks = {
        "pause-labels": "no operand is left paused",
        "driver-manager": "it evicts nothing on nodes that a policy selects",
        installers.CHECK: "neither Helm nor Flux manages an NVIDIA driver that a policy rolls out",
        "rebuilds": "no NVIDIA driver is compiled at boot",
    }
    installer_wait = staticmethod(installers.waiting)
    from_values = staticmethod(forecast.from_values)
    forecast = staticmethod(forecast.after_edit)

    def advice(self, hosts: Sequence[Host], resources: Resources) -> Iterator[Advice]:
        drivers = {objects.uid(driver): driver for host in hosts if host.governed for driver in host.drivers}
        owned = [(owner, driver) for driver in drivers.values() if (owner := _VENDOR.owner_of(driver, resources))]
        yield from _orphaned_pauses(hosts)
        yield from _manager_evictions(owned, resources)
        yield from dict.fromkeys(filter(None, (installers.waiting(owner) for owner, _ in owned)))
        yield from _rebuilds(hosts)
        yield from _unserved_kernels(hosts, resources)


def _orphaned_pauses(hosts: Sequence[Host]) -> Iterator[Advice]:
    nodes = defaultdict(list)
    for host in hosts:
        if not host.busy and (restored := tuple(_unpaused_labels(host.obj))):
            nodes[restored].append(objects.name(host.obj))
    for restored, paused in nodes.items():
        message = "operands are paused, and no driver manager or MIG change is under way to release them"
        command = shlex.join(["kubectl", "label", "node", *paused, "--overwrite", *restored])
        yield Advice("pause-labels", message, (command,), tuple(paused), is_problem=True)


def _unpaused_labels(node: Obj) -> Iterator[str]:
    """Each paused deploy label as `key=value`, with the value that it had before."""
    labels = objects.labels(node)
    changing_mig = labels.get(names.MIG_STATE) in names.MIG_CHANGING_STATES
    for key, value in sorted(labels.items()):
        if key.startswith(names.DEPLOY) and names.PAUSED in value and not (changing_mig and _MIG_PAUSE in value):
            earlier = value.partition(names.PAUSED)[0].removesuffix("_")
            yield f"{key}={earlier or 'true'}"


def _manager_evictions(owned: list[tuple[Obj, Obj]], resources: Resources) -> Iterator[Advice]:
    commands, evicting = [], set()
    for owner, driver in owned:
        variables = _evicting_variables(driver)
        if variables and not _VENDOR.upgrader_off_command(owner, resources):
            commands.append(_switching_off(variables, owner, driver))
            evicting.update(variables)
    if commands:
        message = (
            "whenever a driver pod restarts, planned or not, NVIDIA's driver manager evicts the node's GPU pods, "
            "outside any budget, and then uncordons it. With that off the new driver waits for the jobs instead. "
            f"That takes {' and '.join(sorted(evicting))} set to false in the manager's env. "
            "This edit is itself a driver change, so make it together with the next one"
        )
        yield Advice("driver-manager", message, tuple(dict.fromkeys(commands)))


def _evicting_variables(driver: Obj) -> list[str]:
    """The variables under which this driver's manager evicts pods."""
    for container in objects.containers(driver["spec"]["template"]["spec"]):
        if container["name"] == names.MANAGER_CONTAINER:
            values = _MANAGER_SWITCHES | {each["name"]: each.get("value") for each in container.get("env", ())}
            return [name for name in _MANAGER_SWITCHES if values[name] == "true"]
    return []


def _switching_off(variables: list[str], owner: Obj, driver: Obj) -> str:
    path = _manager_path(owner, driver)
    entries = [{"name": name, "value": "false"} for name in variables]
    env = objects.dig(owner, "spec", *path, "env", default=[])
    present = [each.get("name") for each in env]
    if all(name in _MANAGER_SWITCHES for name in present):
        spec: Obj = {"env": [*(each for each in env if each["name"] not in variables), *entries]}
        for step in reversed(path):
            spec = {step: spec}
        return _VENDOR.change_command(owner, spec)
    # A merge patch or a Helm value would have to repeat the other variables, secrets included.
    if helm_releases.is_owned(owner):
        return _VENDOR.edit_command(owner)
    operations = []
    for name, entry in zip(variables, entries, strict=True):
        operation, place = ("replace", str(present.index(name))) if name in present else ("add", "-")
        operations.append({"op": operation, "path": f"/spec/{'/'.join(path)}/env/{place}", "value": entry})
    return objects.kubectl_patch(objects.kubectl_name(owner), operations)


def _manager_path(owner: Obj, driver: Obj) -> list[str]:
    if owner["kind"] == names.NVIDIA_DRIVER.kind:
        return ["manager"]
    is_vgpu = operands.of_operator(driver).name == "vgpu-manager"
    return ["vgpuManager", "driverManager"] if is_vgpu else ["driver", "manager"]


def _rebuilds(hosts: Sequence[Host]) -> Iterator[Advice]:
    images = Counter(
        _precompiled_image(driver, host.obj)
        for host in hosts
        for driver in host.drivers
        if operands.of_operator(driver).builds_in
    )
    if images:
        message = (
            "NVIDIA's driver is compiled again at each boot. Only precompiled images (driver.usePrecompiled) end that, "
            "and switching restarts every driver at once. See first that the fleet's kernels have theirs"
        )
        inspect = shlex.join(["docker", "manifest", "inspect", next(iter(images))])
        yield Advice("rebuilds", message, (inspect,), _listed(images), is_reminder=True)


def _unserved_kernels(hosts: Sequence[Host], resources: Resources) -> Iterator[Advice]:
    known = (each for each in resources.get("DaemonSet", {}).values() if _VENDOR.operand(each))
    sample = next((each for each in known if operands.of_operator(each).kernel), None)
    if not sample:
        return
    waiting = (host for host in hosts if objects.labels(host.obj).get(names.DRIVER_SWITCH) == "true")
    if images := Counter(_precompiled_image(sample, host.obj) for host in waiting if not host.drivers):
        message = "no precompiled driver DaemonSet selects some nodes, so they get no driver. They need these images"
        log = f"kubectl logs -n {objects.namespace(sample)} deployment/gpu-operator"
        yield Advice("rebuilds", message, (log,), _listed(images), is_problem=True)


def _precompiled_image(driver: Obj, node: Obj) -> str:
    """`<repository>/<image>:<branch>-<kernel>-<os>`"""
    template, labels = driver["spec"]["template"], objects.labels(node)
    name = str(template["spec"]["containers"][0].get("image")).partition("@")[0]
    repository = name.rpartition(":")[0] if ":" in name.rpartition("/")[2] else name
    version = _VENDOR.driver_version(template)
    branch = "BRANCH" if version.startswith("sha256:") else version.partition(".")[0]
    kernel = objects.dig(node, "status", "nodeInfo", "kernelVersion")
    return f"{repository}:{branch}-{kernel}-{labels.get(nfd.OS_ID, '')}{labels.get(nfd.OS_VERSION, '')}"


def _listed(images: Counter[str]) -> tuple[str, ...]:
    return tuple(f"{image} ({words.counted(count, 'node')})" for image, count in images.most_common())
