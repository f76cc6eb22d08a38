"""What the compiler cache adds to a driver's pod template: one volume, its mount, and BASH_ENV.

There is no init container, so the driver never waits for our image. Bash ignores a BASH_ENV that names
no file, so on a node without the kit the driver simply compiles.
"""

import copy

from policy.settings import BuildCache
from vendors import objects
from vendors.base import Operand
from vendors.objects import Obj

VOLUME = "gpuguard-build-cache"
MOUNT_PATH = "/opt/gpuguard/build-cache"
ENVIRONMENT = {"name": "BASH_ENV", "value": f"{MOUNT_PATH}/kit/env.sh"}


def qualifies(template: Obj, operand: Operand) -> bool:
    """Whether the template compiles a driver, and nothing of its own is in the cache's way."""
    container = _builder(stripped(template), operand)
    return (
        container is not None
        and all(variable.get("name") != "BASH_ENV" for variable in container.get("env") or ())
        and all(mount.get("mountPath") != MOUNT_PATH for mount in container.get("volumeMounts") or ())
    )


def added(template: Obj, operand: Operand, settings: BuildCache) -> Obj:
    """A copy with the cache as the settings ask for it: at their path, or not at all."""
    result = stripped(template)
    container = _builder(result, operand)
    if settings.enabled and container and qualifies(result, operand):
        _append(result["spec"], "volumes", {"name": VOLUME, "hostPath": _host_directory(settings)})
        _append(container, "volumeMounts", {"name": VOLUME, "mountPath": MOUNT_PATH})
        _append(container, "env", dict(ENVIRONMENT))
    return result


def stripped(template: Obj) -> Obj:
    """A copy of a template, or of a pod, without what `added` put there."""
    result = copy.deepcopy(template)
    spec = objects.dig(result, "spec", default={})
    _remove(spec, "volumes", {"name": VOLUME})
    for container in spec.get("containers") or ():
        _remove(container, "volumeMounts", {"name": VOLUME})
        _remove(container, "env", ENVIRONMENT)
    return result


def is_mounted(template: Obj) -> bool:
    """Whether a template, or a pod, has the cache."""
    return any(volume.get("name") == VOLUME for volume in objects.dig(template, "spec", "volumes", default=[]))


def _builder(template: Obj, operand: Operand) -> Obj | None:
    containers: list[Obj] = objects.dig(template, "spec", "containers", default=[])
    return next((each for each in containers if operand.builds_in and each.get("name") == operand.builds_in), None)


def _host_directory(settings: BuildCache) -> Obj:
    return {"path": settings.path, "type": "DirectoryOrCreate"}


def _append(parent: Obj, field: str, item: Obj) -> None:
    parent[field] = [*(parent.get(field) or ()), item]


def _remove(parent: Obj, field: str, pattern: Obj) -> None:
    items = parent.get(field) or []
    kept = [item for item in items if not pattern.items() <= item.items()]
    if kept:
        parent[field] = kept
    elif items:  # The API server stores no empty lists.
        del parent[field]
