"""What to look at on a fleet that the AMD operator runs, and what that operator would make of an edit."""

import shlex
from collections.abc import Iterator, Sequence

from vendors import advice, objects
from vendors.advice import Advice, Advisor, Forecast, Host
from vendors.amd import Amd, kmm, names
from vendors.amd.rules import config
from vendors.base import Resources
from vendors.fields import Field
from vendors.objects import Obj

_NODE_DOWN = ("node.kubernetes.io/unreachable", "node.kubernetes.io/not-ready")


class AmdAdvisor(Advisor):
    checks = {
        "pause-labels": "no operand is left paused",
        "webhook-outage": "AMD's operands stay protected while the webhook is down",
        "image-sync": "no AMD driver change reboots a node",
    }

    def advice(self, hosts: Sequence[Host], resources: Resources) -> Iterator[Advice]:
        owners = list(Amd().owners(resources))
        yield from _left_behind(hosts, owners, resources)
        for owner in owners:
            if spec := _lasting_protection(owner, resources):
                message = (
                    "while the webhook is down, AMD's operator puts RollingUpdate back, and an operand change then "
                    "rolls at once. The same settings in the DeviceConfig survive that, and restart nothing. "
                    "Take them out again if you uninstall gpuguard"
                )
                yield Advice("webhook-outage", message, (objects.patch_command(owner, spec),))
        if any(config.manages_driver(Field((), owner)["spec"]) for owner in owners):
            message = (
                "a reboot that gpuguard does not stage can corrupt an image that is being unpacked. Set "
                "image_pull_with_sync_fs = true in containerd's CRI configuration. The API does not show it, so "
                "check on an AMD node"
            )
            yield Advice("image-sync", message, ("containerd config dump | grep image_pull_with_sync_fs",))

    def forecast(self, old: Obj, new: Obj, resources: Resources) -> Forecast:
        before, after = Field((), old)["spec"], Field((), new)["spec"]
        forecast = Forecast({}, [], [])
        for operand in config.OPERANDS:
            daemon_set, changes = _daemon_set(old, operand, resources), operand.template_changes(before, after)
            if daemon_set and changes:
                cause = [field.value for field in changes]
                forecast.templates[objects.key(daemon_set)] = advice.marked(daemon_set["spec"]["template"], cause)
        was, wanted = kmm.version(old, resources), kmm.version(new, resources)
        module = resources.get(names.MODULE.kind, {}).get(objects.key(old))
        if module and was and wanted and was != wanted:
            forecast.objects.append(module | {"spec": _retargeted(module["spec"], was, wanted)})
        elif advice.essence(Amd().driver_settings(old)) != advice.essence(Amd().driver_settings(new)):
            forecast.caveats.append("Without a new version, KMM applies a driver change to every node at once")
        return forecast

    def from_values(self, values: Obj, owner: Obj) -> Obj:
        spec = advice.essence(objects.dig(values, "deviceConfig", "spec"))
        return spec if isinstance(spec, dict) and objects.name(owner) == "default" else {}

    def values_caveat(self, values: Obj) -> str | None:
        if objects.dig(values, "crds", "defaultCR", "upgrade"):
            return None
        return (
            "helm upgrade changes the DeviceConfig only with crds.defaultCR.upgrade=true, which the file does not set"
        )


def _daemon_set(owner: Obj, operand: config.Operand, resources: Resources) -> Obj | None:
    return resources.get("DaemonSet", {}).get(f"{objects.key(owner)}-{operand.name}")


def _retargeted(spec: Obj, old: str, new: str) -> Obj:
    def retagged(holder: Obj) -> Obj:
        image = holder.get("containerImage")
        return holder | {"containerImage": image.removesuffix(old) + new} if image else holder

    loader = spec["moduleLoader"]
    mappings = [retagged(mapping) for mapping in loader["container"].get("kernelMappings", ())]
    container = retagged(loader["container"]) | {"version": new, "kernelMappings": mappings}
    return spec | {"moduleLoader": loader | {"container": container}}


def _lasting_protection(owner: Obj, resources: Resources) -> Obj:
    """A merge patch with what only admission gives the DaemonSets now."""
    spec, patch = Field((), owner)["spec"], dict[str, Obj]()
    for operand in config.OPERANDS:
        if not (daemon_set := _daemon_set(owner, operand, resources)):
            continue
        fields: Obj = {"upgradePolicy": {"upgradeStrategy": "OnDelete"}} if operand.rolls(spec) else {}
        own = objects.dig(owner, "spec", operand.section, operand.tolerations, default=[])
        live = daemon_set["spec"]["template"]["spec"].get("tolerations", ())
        if added := [each for each in live if each.get("key") in _NODE_DOWN and each not in own]:
            fields[operand.tolerations] = [*own, *added]
        if fields:
            patch[operand.section] = patch.get(operand.section, {}) | fields
    return patch


def _left_behind(hosts: Sequence[Host], owners: list[Obj], resources: Resources) -> Iterator[Advice]:
    idle = [host.obj for host in hosts if not host.busy and not Amd().activity(host.obj, resources)]
    key = names.UPGRADE_TAINT["key"]
    if tainted := [objects.name(node) for node in idle if any(each["key"] == key for each in objects.taints(node))]:
        message = f"the taint {key} keeps operands off nodes that no upgrader is working on"
        command = shlex.join(["kubectl", "taint", "node", *tainted, f"{key}-"])
        yield Advice("pause-labels", message, (command,), tuple(tainted), is_problem=True)
    for owner in owners:
        modules = {objects.name(node): module for node in idle if (module := kmm.module(node, owner, resources))}
        if emptied := [name for name, module in modules.items() if not module.requested]:
            module, message = modules[emptied[0]], "an empty version label keeps AMD's driver unloaded"
            command = shlex.join(
                ["kubectl", "label", "node", *emptied, "--overwrite", f"{module.label}={module.target}"]
            )
            yield Advice("pause-labels", message, (command,), tuple(emptied), is_problem=True)
