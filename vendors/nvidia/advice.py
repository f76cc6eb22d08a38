"""What to look at on a fleet that the NVIDIA operator runs."""

import json
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from vendors import nfd, objects
from vendors.advice import Advice, Advisor, Forecast, Host
from vendors.base import Resources
from vendors.nvidia import Nvidia, forecast, names, operands
from vendors.objects import Obj

_MANAGER_SWITCHES = {"ENABLE_GPU_POD_EVICTION": "true", "ENABLE_AUTO_DRAIN": "false"}  # With their defaults.
_MIG_PAUSE = f"{names.PAUSED}mig-change"


class NvidiaAdvisor(Advisor):
    checks = {
        "pause-labels": "no operand is left paused",
        "driver-manager": "it evicts nothing on nodes that a policy selects",
        "rebuilds": "no NVIDIA driver is compiled at boot",
    }

    def advice(self, hosts: Sequence[Host], resources: Resources) -> Iterator[Advice]:
        yield from _orphaned_pauses(hosts)
        yield from _manager_evictions(hosts, resources)
        yield from _rebuilds(hosts)
        yield from _unserved_kernels(hosts, resources)

    def forecast(self, old: Obj, new: Obj, resources: Resources) -> Forecast:
        return forecast.of(old, new, resources)

    def from_values(self, values: Obj, owner: Obj) -> Obj:
        return forecast.from_values(values, owner)


def _orphaned_pauses(hosts: Sequence[Host]) -> Iterator[Advice]:
    nodes = defaultdict(list)
    for host in hosts:
        labels = objects.labels(host.obj)
        changing_mig = labels.get(names.MIG_STATE) in ("pending", "rebooting")
        restored = tuple(
            f"{key}={value.partition(names.PAUSED)[0].removesuffix('_') or 'true'}"
            for key, value in sorted(labels.items())
            if key.startswith(names.DEPLOY) and names.PAUSED in value and not (changing_mig and _MIG_PAUSE in value)
        )
        if restored and not host.busy:
            nodes[restored].append(objects.name(host.obj))
    for restored, paused in nodes.items():
        message = "operands are paused, and no driver manager or MIG change is under way to release them"
        command = shlex.join(["kubectl", "label", "node", *paused, "--overwrite", *restored])
        yield Advice("pause-labels", message, (command,), tuple(paused), is_problem=True)


def _manager_evictions(hosts: Sequence[Host], resources: Resources) -> Iterator[Advice]:
    vendor, commands = Nvidia(), dict[str, None]()
    for driver in {objects.uid(each): each for host in hosts if host.governed for each in host.drivers}.values():
        owner, inits = vendor.owner_of(driver, resources), driver["spec"]["template"]["spec"].get("initContainers", ())
        manager = next((each for each in inits if each["name"] == names.MANAGER_CONTAINER), None)
        if owner and manager and not vendor.upgrader_off_command(owner, resources):
            values = _MANAGER_SWITCHES | {each["name"]: each.get("value") for each in manager.get("env", ())}
            if on := [name for name in _MANAGER_SWITCHES if values[name] == "true"]:
                commands[_switching_off(on, owner, driver)] = None
    if commands:
        message = (
            "whenever a driver pod restarts, planned or not, NVIDIA's driver manager evicts the node's GPU pods, "
            "outside any budget, and then uncordons it. With that off the new driver waits for the jobs instead. "
            "This edit is itself a driver change, so make it together with the next one"
        )
        yield Advice("driver-manager", message, tuple(commands))


def _switching_off(variables: list[str], owner: Obj, driver: Obj) -> str:
    path = ["manager"] if owner["kind"] == names.NVIDIA_DRIVER.kind else ["driver", "manager"]
    if owner["kind"] == names.CLUSTER_POLICY.kind and operands.of_operator(driver).name == "vgpu-manager":
        path = ["vgpuManager", "driverManager"]
    entries = [{"name": name, "value": "false"} for name in variables]
    present = [each.get("name") for each in objects.dig(owner, "spec", *path, "env", default=[])]
    if not present:
        spec: Obj = {"env": entries}
        for step in reversed(path):
            spec = {step: spec}
        return objects.patch_command(owner, spec)
    # A merge patch would have to repeat the other variables, secrets included.
    places = (present.index(name) if name in present else "-" for name in variables)
    operations = [
        {"op": "add" if place == "-" else "replace", "path": f"/spec/{'/'.join(path)}/env/{place}", "value": entry}
        for place, entry in zip(places, entries, strict=True)
    ]
    return (
        f"kubectl patch {objects.kubectl_name(owner)} --type json -p '{json.dumps(operations, separators=(',', ':'))}'"
    )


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
        yield Advice("rebuilds", message, (_inspect(next(iter(images))),), _listed(images))


def _unserved_kernels(hosts: Sequence[Host], resources: Resources) -> Iterator[Advice]:
    owned = (each for each in resources.get("DaemonSet", {}).values() if Nvidia().operand(each))
    sample = next((each for each in owned if operands.of_operator(each).kernel), None)
    waiting = (host for host in hosts if objects.labels(host.obj).get(f"{names.DEPLOY}driver") == "true")
    images = Counter(_precompiled_image(sample, host.obj) for host in waiting if sample and not host.drivers)
    if sample and images:
        message = "no precompiled driver DaemonSet selects these nodes, so they get no driver. They need"
        log = f"kubectl logs -n {objects.namespace(sample)} deployment/gpu-operator"
        yield Advice("rebuilds", message, (log,), _listed(images), is_problem=True)


def _precompiled_image(driver: Obj, node: Obj) -> str:
    """`<repository>/<image>:<branch>-<kernel>-<os>`"""
    template, labels = driver["spec"]["template"], objects.labels(node)
    name = str(template["spec"]["containers"][0].get("image")).partition("@")[0]
    repository = name.rpartition(":")[0] if ":" in name.rpartition("/")[2] else name
    version = Nvidia().driver_version(template)
    branch = "BRANCH" if version.startswith("sha256:") else version.partition(".")[0]
    kernel = objects.dig(node, "status", "nodeInfo", "kernelVersion")
    return f"{repository}:{branch}-{kernel}-{labels.get(nfd.OS_ID, '')}{labels.get(nfd.OS_VERSION, '')}"


def _inspect(image: str) -> str:
    return shlex.join(["docker", "manifest", "inspect", image])


def _listed(images: Counter[str]) -> tuple[str, ...]:
    return tuple(f"{image} ({count} node{'' if count == 1 else 's'})" for image, count in images.most_common())
