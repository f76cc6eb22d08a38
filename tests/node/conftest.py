"""A one-node cluster with a real kubelet and containerd, on a machine of its own inside this one."""

import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from tests.support import released, trees

START_SECONDS = 600


class Node:
    def __init__(self, scratch):
        self.scratch = scratch

    def attempt(self, *command, stdin=""):
        pid = (self.scratch / "pid").read_text().strip()
        return subprocess.run(
            [shutil.which("nsenter"), "--target", pid, "--mount", "--net", "--pid", "--", *command],
            env={"PATH": "/usr/local/bin:/usr/sbin:/usr/bin", "HOME": "/root"},
            input=stdin,
            capture_output=True,
            text=True,
        )

    def run(self, *command, stdin=""):
        result = self.attempt(*command, stdin=stdin)
        assert result.returncode == 0, f"{' '.join(command)}\n{result.stdout}{result.stderr}"
        return result.stdout

    def shell(self, line, stdin=""):
        return self.run("bash", "-euo", "pipefail", "-c", line, stdin=stdin).strip()

    def report(self):
        pods = """
            kubectl get pods -A -o wide; kubectl get events -A | tail -30
            kubectl logs -n gpuguard -l app.kubernetes.io/name=gpuguard --prefix --tail 30 --ignore-errors
            tail -n 15 /scratch/logs/{kubelet,containerd,kube-proxy}.log
        """
        return self.attempt("bash", "-c", pods).stdout


@pytest.fixture(scope="session")
def node_trees():
    """The Debian trees, built once and kept with the sandbox's tools."""
    if os.geteuid() != 0:
        pytest.exit("a kubelet needs root: run `sudo make test-node`", returncode=2)
    return trees.bootstrap("node")


@pytest.fixture(scope="session")
def node(node_trees):
    before = host_state()
    with tempfile.TemporaryDirectory(prefix="gpuguard-node-") as temporary:
        scratch = Path(temporary)
        released.unpack(scratch / "released")
        trees.build_images(node_trees, scratch)
        with trees.isolated(node_trees, scratch, "private", "node/start-node.sh") as machine:
            deadline = time.monotonic() + START_SECONDS
            while not (scratch / "ready").exists():
                if machine.poll() is not None or time.monotonic() > deadline:
                    logs = (f"{log.name}:\n{log.read_text()[-2000:]}" for log in scratch.glob("logs/*.log"))
                    pytest.fail("\n".join(["the node did not start", *logs]))
                time.sleep(0.2)
            yield Node(scratch)
    assert host_state() == before


def host_state():
    """What a kubelet and its runtime change on a machine that they run on."""
    settings = (
        "vm/overcommit_memory",
        "kernel/panic",
        "kernel/panic_on_oops",
        "kernel/hostname",
        "net/ipv4/ip_forward",
    )
    directories = ("/etc/cni", "/etc/kubernetes", "/run/containerd", "/run/nvidia", "/var/lib/kubelet", "/var/log/pods")
    return {
        "settings": [Path("/proc/sys", name).read_text() for name in settings],
        "directories": [name for name in directories if Path(name).exists()],
        "mounts": [line for line in Path("/proc/self/mounts").read_text().splitlines() if "gpuguard" in line],
        "interfaces": sorted(Path("/sys/class/net").iterdir()),
        "cgroups": [path for name in ("gpuguard-node-*", "kubepods") for path in Path("/sys/fs/cgroup").rglob(name)],
    }


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and report.when != "teardown" and (node := getattr(item, "funcargs", {}).get("node")):
        report.sections.append(("the node", node.report()))
    return report
