"""A node's AMD driver, as Kernel Module Management reports it."""

import itertools
import re
import string

from gpuguard.basics import objects
from gpuguard.basics.objects import Obj
from gpuguard.vendors.amd import names
from gpuguard.vendors.base import Module, Resources

_PRESSURE_TAINTS = {f"node.kubernetes.io/{kind}-pressure" for kind in ("disk", "memory", "pid")}
_REPORTS_SAMPLED = 8


def version(config: Obj, resources: Resources) -> str | None:
    driver = objects.dig(config, "spec", "driver", default={})
    # With no version given, the operator picks one for the OS and tells only the Module.
    chosen: str | None = driver.get("version") or _loader(config, resources).get("version")
    return chosen if driver.get("enable") else None


def module(node: Obj, config: Obj, resources: Resources) -> Module | None:
    """The driver that a DeviceConfig manages on a node, if it does."""
    identity = {"namespace": objects.namespace(config), "name": objects.name(config)}
    labels, label = objects.labels(node), names.VERSION.format(**identity)
    target, loader = version(config, resources), _loader(config, resources)
    if label not in labels or not target:
        return None
    report = resources.get(names.NODE_MODULES.kind, {}).get(objects.name(node))
    entry, configured = _entry(report, "status", identity), _entry(report, "spec", identity)
    declared = _declared(config, resources)
    info = objects.dig(node, "status", "nodeInfo", default={})
    kernel = info.get("kernelVersion", "").removesuffix("+")
    this_boot = entry is not None and entry.get("bootId") in (None, "", info.get("bootID"))
    ready = names.READY.format(**identity) in labels
    return Module(
        owner=config,
        label=label,
        requested=labels[label],
        target=target,
        image=_image(loader, kernel, identity) if loader.get("version") == target else None,
        pull_secret=objects.dig(declared, "imageRepoSecret", "name"),
        ready=ready,
        loaded_image=objects.dig(entry, "config", "containerImage") if this_boot else None,
        unloaded=not ready and entry is None,
        is_configured=configured is not None,
        configurations=objects.dig(report, "metadata", "generation", default=0),
        barred_by=_untolerated(node, declared.get("tolerations", []), resources, identity),
        # A node's entry keeps the tolerations that the Module had while their versions still matched.
        tolerates_cordon=_tolerates_cordon(declared) and _tolerates_cordon(configured or declared),
        worker=names.WORKER.format(node=objects.name(node), name=identity["name"]),
        build_labels={names.BUILT_MODULE: identity["name"], names.BUILT_KERNEL: _normalised(kernel)},
        unloading_labels=names.UNLOADING,
    )


def _declared(config: Obj, resources: Resources) -> Obj:
    """The spec of the Module that the operator made of a DeviceConfig."""
    spec: Obj = objects.dig(resources.get(names.MODULE.kind, {}).get(objects.key(config)), "spec", default={})
    return spec


def _loader(config: Obj, resources: Resources) -> Obj:
    loader: Obj = objects.dig(_declared(config, resources), "moduleLoader", "container", default={})
    return loader


def _entry(report: Obj | None, part: str, identity: dict[str, str]) -> Obj | None:
    entries = objects.dig(report, part, "modules", default=[])
    return next((entry for entry in entries if identity.items() <= entry.items()), None)


def _untolerated(node: Obj, declared: list[Obj], resources: Resources, identity: dict[str, str]) -> tuple[str, ...]:
    barring = [taint for taint in objects.barring_taints(node) if not objects.tolerates(declared, taint)]
    added = _added_tolerations(node, resources, identity) if barring else []
    return tuple({taint["key"]: None for taint in barring if not objects.tolerates(added, taint)})


def _added_tolerations(node: Obj, resources: Resources, identity: dict[str, str]) -> list[Obj]:
    """Since v2.6.0 KMM tolerates the pressure taints by itself. That shows in a node's entry, and not in the Module.

    A node whose driver is unloaded has no entry, so a few others are asked too.
    """
    reports = resources.get(names.NODE_MODULES.kind, {})
    sample = (reports.get(objects.name(node)), *itertools.islice(reports.values(), _REPORTS_SAMPLED))
    entry = next(filter(None, (_entry(report, "spec", identity) for report in sample)), {})
    return [each for each in entry.get("tolerations") or () if each.get("key") in _PRESSURE_TAINTS]


def _tolerates_cordon(spec: Obj) -> bool:
    return objects.tolerates(spec.get("tolerations", ()), objects.CORDON)


def _image(loader: Obj, kernel: str, identity: dict[str, str]) -> str | None:
    for mapping in loader.get("kernelMappings", ()):
        if mapping.get("literal") == kernel or _matches(mapping.get("regexp"), kernel):
            image = string.Template(mapping.get("containerImage") or loader.get("containerImage", ""))
            return image.safe_substitute(_variables(_normalised(kernel), identity))
    return None


def _variables(kernel: str, identity: dict[str, str]) -> dict[str, str]:
    numbers = re.split(r"[.-]", kernel)[:3]
    return {
        "MOD_NAME": identity["name"],
        "MOD_NAMESPACE": identity["namespace"],
        "KERNEL_FULL_VERSION": kernel,
        "KERNEL_VERSION": kernel,
        "KERNEL_XYZ": ".".join(numbers),
        **dict(zip(("KERNEL_X", "KERNEL_Y", "KERNEL_Z"), numbers, strict=False)),
    }


def _normalised(kernel: str) -> str:
    """As it appears in a tag or a label."""
    return re.sub(r"[^A-Za-z0-9._-]", "_", kernel)


def _matches(pattern: str | None, kernel: str) -> bool:
    try:
        return bool(pattern and re.search(pattern, kernel))
    except re.error:
        return False
