"""Which drivers are known not to run on which GPUs.

A GPU is known by the labels of GPU Feature Discovery, and a driver by its settings or by its pod template. What either
leaves open matches no row: a driver that passes here may still fail.
"""

import re
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from gpuguard.basics import objects
from gpuguard.basics.objects import Obj
from gpuguard.vendors.nvidia import names

FAMILY = "nvidia.com/gpu.family"
MAJOR, MINOR = "nvidia.com/gpu.compute.major", "nvidia.com/gpu.compute.minor"
LABELS = (FAMILY, MAJOR, MINOR, names.PRODUCT)

_TURING, _BLACKWELL = (7, 5), (10, 0)  # Their compute capabilities.
_FAMILIES_BEFORE_TURING = ("kepler", "maxwell", "pascal", "volta")
_FIRST_GDS_FOR_OPEN_MODULES = (2, 17, 5)
_GDS_CONTAINER = "nvidia-fs-ctr"


class Gpu(NamedTuple):
    is_before_turing: bool
    needs_open_modules: bool


class Driver(NamedTuple):
    branch: int
    """0 if the version does not tell, as when it is a digest."""
    modules: str
    """`open` or `proprietary` if it insists on one."""
    has_gds: bool
    """Whether it comes with a release of GPUDirect Storage that needs the open modules."""


class Limit(NamedTuple):
    setting: Literal["version", "modules", "gds"]
    excludes: Callable[[Driver, Gpu], bool]
    fact: str
    fix: str


LIMITS = (
    # NVIDIA's Unix graphics feature deprecation schedule, as the press quotes it.
    Limit(
        "version",
        lambda driver, gpu: driver.branch > 580 and gpu.is_before_turing,
        "branch 580 is the last for Maxwell, Pascal and Volta GPUs",
        "stay on branch 580",
    ),
    # NVIDIA Driver Installation Guide, "Kernel Modules".
    Limit(
        "modules",
        lambda driver, gpu: driver.modules == "open" and gpu.is_before_turing,
        "the open kernel modules need a Turing or later GPU",
        "set kernelModuleType to auto",
    ),
    # The GPU Operator's manual, "Platform Support", for GH200. For Blackwell, quotations of NVIDIA's article
    # "NVIDIA Transitions Fully Towards Open-Source GPU Kernel Modules".
    Limit(
        "modules",
        lambda driver, gpu: driver.modules == "proprietary" and gpu.needs_open_modules,
        "Blackwell and GH200 GPUs need the open kernel modules",
        "set kernelModuleType to auto",
    ),
    # The GPU Operator's MinimumGDSVersionForOpenRM, in internal/consts/consts.go.
    Limit(
        "gds",
        lambda driver, gpu: driver.has_gds and gpu.is_before_turing,
        "GPUDirect Storage needs the open kernel modules, and those a Turing or later GPU",
        "leave GPUDirect Storage off",
    ),
)
# The GPU Operator's manual, at driver.kernelModuleType in gpu-operator/getting-started.rst of NVIDIA/cloud-native-docs.
BRANCHES_WITHOUT_AUTO = (535, 550)


def limits(driver: Driver, gpu: Gpu) -> list[Limit]:
    return [limit for limit in LIMITS if limit.excludes(driver, gpu)]


def gpu_in(labels: Mapping[str, str]) -> Gpu | None:
    """None unless some row is about it."""
    family, major, minor = (labels.get(label, "") for label in (FAMILY, MAJOR, MINOR))
    if major.isdecimal() and minor.isdecimal() and int(major):
        capability = (int(major), int(minor))
        is_before_turing, is_blackwell = capability < _TURING, capability >= _BLACKWELL
    else:
        is_before_turing, is_blackwell = family in _FAMILIES_BEFORE_TURING, family == "blackwell"
    gpu = Gpu(is_before_turing, is_blackwell or "GH200" in labels.get(names.PRODUCT, ""))
    return gpu if any(gpu) else None


def branch(version: str) -> int:
    """A precompiled driver's version is the branch alone."""
    found = re.match(r"([0-9]{3})(\.[0-9]|$)", version)
    return int(found[1]) if found else 0


def gds_needs_open_modules(version: str) -> bool:
    found = re.match(r"v?([0-9]{1,6})\.([0-9]{1,6})\.([0-9]{1,6})", version)
    return found is not None and tuple(map(int, found.groups())) >= _FIRST_GDS_FOR_OPEN_MODULES


def driver_in(template: Obj, version: str) -> Driver:
    """What a driver DaemonSet's pod would load."""
    containers = template["spec"]["containers"]
    env = {each["name"]: each.get("value", "") for each in containers[0].get("env", ())}
    modules = env.get("KERNEL_MODULE_TYPE") or ("open" if env.get("OPEN_KERNEL_MODULES_ENABLED") == "true" else "")
    gds_tags = (str(each.get("image")).rpartition(":")[2] for each in containers if each["name"] == _GDS_CONTAINER)
    is_precompiled = version.isdecimal()  # Its image decides on the modules.
    return Driver(branch(version), "" if is_precompiled else modules, any(map(gds_needs_open_modules, gds_tags)))


def is_vgpu_manager(template: Obj) -> bool:
    """The table says nothing of the host's driver for virtual GPUs."""
    return f"{names.DEPLOY}vgpu-manager" in objects.dig(template, "spec", "nodeSelector", default={})
