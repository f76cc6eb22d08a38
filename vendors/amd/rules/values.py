"""What AMD's chart, as of v1.5.1, makes of its values, as far as the rules read it."""

from basics import helm
from basics.fields import Field
from basics.objects import Obj
from vendors.amd.names import DEVICE_CONFIG, PRESENCE_LABELS
from vendors.rules import Rendered

SECTIONS = frozenset({"deviceConfig", "crds"})

_PULL = "IfNotPresent"


def _operand(image: str, *, enable: bool = False) -> Obj:
    return {"enable": enable, "image": f"docker.io/rocm/{image}:latest", "imagePullPolicy": _PULL}


_DEFAULT_SPEC = {
    "selector": {PRESENCE_LABELS[0]: "true"},
    "driver": {
        "enable": False,
        "image": "docker.io/myUserName/driverImage",
        "version": "30.20.1",
        "upgradePolicy": {"enable": False, "maxParallelUpgrades": 3, "nodeDrainPolicy": {}, "podDeletionPolicy": {}},
    },
    "commonConfig": {"initContainerImage": "busybox:1.36"},
    "devicePlugin": {
        "devicePluginImage": "rocm/k8s-device-plugin:latest",
        "devicePluginImagePullPolicy": _PULL,
        "nodeLabellerImage": "rocm/k8s-device-plugin:labeller-latest",
        "nodeLabellerImagePullPolicy": _PULL,
    },
    "metricsExporter": _operand("device-metrics-exporter", enable=True)
    | {"rbacConfig": {"image": "quay.io/brancz/kube-rbac-proxy:v0.18.1"}},
    "testRunner": _operand("test-runner"),
    "configManager": _operand("device-config-manager"),
    "draDriver": _operand("k8s-gpu-dra-driver"),
}


def owns(values: Obj) -> bool:
    return isinstance(values.get("deviceConfig"), dict) or "installdefaultNFDRule" in values


def render(given: Obj) -> list[Rendered]:
    values = Field((), helm.over({"deviceConfig": {"spec": _DEFAULT_SPEC}}, given))
    spec, wanted = values["deviceConfig"]["spec"], values["crds"]["defaultCR"]
    if not spec.is_set or not (wanted["install"].flag(True) or wanted["upgrade"].flag()):
        return []
    obj = {"apiVersion": DEVICE_CONFIG.api_version, "kind": DEVICE_CONFIG.kind, "metadata": {"name": "default"}}
    secrets = [*values["global"]["imagePullSecrets"].items(), *spec["commonConfig"]["imageRegistrySecrets"].items()]
    common = {"commonConfig": {"imageRegistrySecrets": [secret.value for secret in secrets]}}
    return [Rendered(obj | {"spec": helm.over(spec.value, common)}, lambda path: ("deviceConfig", *path))]
