"""What NVIDIA's operator would put on the machine, with programs that work on our module. No operator runs."""

from gpuguard.kube.resources import DAEMON_SETS, NODES, PODS
from gpuguard.sandbox.sim import crds, objects
from tests.vm.machine import NODE

NAMESPACE = "gpu-operator"
BUSYBOX = "localhost/busybox:test"
DRIVER = "nvidia-driver-daemonset"
SIDECARS = ("nvidia-peermem-ctr", "nvidia-fs-ctr", "nvidia-gdrcopy-ctr")
QUICK_START = {"hostNetwork": True, "automountServiceAccountToken": False}

# A probe over TCP costs the machine far less than one that starts a program.
SERVE = "httpd -p $PORT; sleep 2147483647 & wait"
UNLOAD = "if [ -e /sys/module/gpu ]; then rmmod gpu; fi"
HOLD = "/hold-the-driver"  # While the machine has this file, the driver is slow to load, as one that compiles is.
LOAD = f"""
    while [ -e /host{HOLD} ]; do sleep 2; done
    insmod /gpu.ko release=$(cat /release)
    echo "gpu: loaded $(cat /release)" >/dev/kmsg
    touch /run/nvidia/validations/.driver-ctr-ready
    {SERVE}
"""
AWAIT_DRIVER = "until [ -e /host/dev/gpu ]; do sleep 2; done"
VALIDATE = f"{AWAIT_DRIVER}; touch /run/nvidia/validations/driver-ready; {SERVE}"
PLUGIN = f"{AWAIT_DRIVER}; chroot /host /usr/local/bin/plugin.py & wait"


async def install(cluster, version):
    await crds.install(cluster.client)
    await cluster.namespace(NAMESPACE)
    spec = {"driver": {"enabled": True, "repository": "localhost", "image": "driver", "version": version}}
    owner = await cluster.client.create(crds.CLUSTER_POLICIES, {"metadata": {"name": "cluster-policy"}, "spec": spec})
    pods = {
        (DRIVER, "driver"): _driver_pod(version),
        ("nvidia-operator-validator", "operator-validator"): {"containers": [_server("validator", VALIDATE, 8081)]},
        ("nvidia-device-plugin-daemonset", "device-plugin"): {"containers": [_program("plugin", PLUGIN)]},
    }
    labels = {"nvidia.com/gpu.present": "true", "feature.node.kubernetes.io/pci-10de.present": "true"}
    for (name, switch), pod in pods.items():
        selector = {f"nvidia.com/gpu.deploy.{switch}": "true"}
        await cluster.client.create(DAEMON_SETS, _daemon_set(owner, name, pod | {"nodeSelector": selector}))
        labels |= selector
    await cluster.client.patch(NODES, NODE, {"metadata": {"labels": labels}})


async def change_driver(cluster, version):
    await cluster.client.patch(crds.CLUSTER_POLICIES, "cluster-policy", {"spec": {"driver": {"version": version}}})
    await cluster.client.patch(DAEMON_SETS, DRIVER, {"spec": {"template": {"spec": _driver_pod(version)}}}, NAMESPACE)


async def driver_restarts(cluster):
    """Of each container of the driver's pod, beginning with the driver manager."""
    [pod] = await cluster.client.list(PODS, NAMESPACE, labels=f"app={DRIVER}")
    status = pod["status"]
    return [each["restartCount"] for each in (*status["initContainerStatuses"], *status["containerStatuses"])]


def container(name, script, image=BUSYBOX):
    return {"name": name, "image": image, "command": ["sh", "-ec", f"trap exit TERM; {script}"]}


def _driver_pod(version):
    """With five containers, as NVIDIA's can have. A reboot adds a restart to each."""
    image = f"localhost/driver:{version}-debian12"
    sidecars = [container(name, "sleep 2147483647 & wait", image) for name in SIDECARS]
    return {
        "initContainers": [_program("k8s-driver-manager", UNLOAD)],
        "containers": [_server("nvidia-driver-ctr", LOAD, 8080, image), *sidecars],
    }


def _program(name, script, image=BUSYBOX):
    mounts = [{"name": "host", "mountPath": "/host"}, {"name": "files", "mountPath": "/run/nvidia/validations"}]
    return container(name, script, image) | {"volumeMounts": mounts, "securityContext": {"privileged": True}}


def _server(name, script, port, image=BUSYBOX):
    probe = {"tcpSocket": {"port": port}, "periodSeconds": 3}
    return _program(name, f"PORT={port}; {script}", image) | {"readinessProbe": probe}


def _daemon_set(owner, name, pod):
    labels = {"app": name} | ({"app.kubernetes.io/component": "nvidia-driver"} if name == DRIVER else {})
    volumes = [
        {"name": "host", "hostPath": {"path": "/"}},
        {"name": "files", "hostPath": {"path": "/run/nvidia/validations", "type": "DirectoryOrCreate"}},
    ]
    shared = QUICK_START | {"volumes": volumes, "priorityClassName": "system-node-critical"}
    return {
        "metadata": {
            "name": name,
            "namespace": NAMESPACE,
            "labels": labels,
            "ownerReferences": objects.owned_by(owner),
        },
        "spec": {
            "selector": {"matchLabels": {"app": name}},
            "template": {"metadata": {"labels": labels}, "spec": pod | shared},
        },
    }
