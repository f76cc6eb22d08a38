"""A node's AMD driver, as Kernel Module Management reports it."""

import re

from basics import objects
from basics.objects import Obj
from vendors.amd import names
from vendors.base import Module, Resources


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
    entries = objects.dig(report, "status", "modules", default=[])
    entry = next((entry for entry in entries if identity.items() <= entry.items()), None)
    info = objects.dig(node, "status", "nodeInfo", default={})
    this_boot = entry is not None and entry.get("bootId") in (None, "", info.get("bootID"))
    ready = names.READY.format(**identity) in labels
    return Module(
        owner=config,
        label=label,
        requested=labels[label],
        target=target,
        image=_image(loader, info.get("kernelVersion", "")) if loader.get("version") == target else None,
        pull_secret=objects.dig(config, "spec", "driver", "imageRegistrySecret", "name"),
        ready=ready,
        loaded_image=objects.dig(entry, "config", "containerImage") if this_boot else None,
        unloaded=not ready and entry is None,
    )


def _loader(config: Obj, resources: Resources) -> Obj:
    declared = resources.get(names.MODULE.kind, {}).get(objects.key(config))
    loader: Obj = objects.dig(declared, "spec", "moduleLoader", "container", default={})
    return loader


def _image(loader: Obj, kernel: str) -> str | None:
    for mapping in loader.get("kernelMappings", ()):
        if mapping.get("literal") == kernel or _matches(mapping.get("regexp"), kernel):
            image: str = mapping.get("containerImage") or loader.get("containerImage", "")
            return image.replace("${KERNEL_FULL_VERSION}", kernel.removesuffix("+"))
    return None


def _matches(pattern: str | None, kernel: str) -> bool:
    try:
        return bool(pattern and re.search(pattern, kernel))
    except re.error:
        return False
