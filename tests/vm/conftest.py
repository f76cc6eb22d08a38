"""One virtual machine as the only node of a cluster. The control plane and gpuguard's servers run outside it."""

import asyncio
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import pytest_asyncio

from gpuguard.sandbox import tools
from gpuguard.sandbox.cluster import Cluster
from gpuguard.sandbox.install import Installation
from tests.support import trees
from tests.vm.machine import Machine, RealNodePlane, private_network

HERE = Path(__file__).resolve().parent
VALUES = {"image": {"repository": "localhost/gpuguard", "tag": "test", "pullPolicy": "Never"}}


@pytest.fixture(scope="session")
def node_trees():
    if os.geteuid() != 0:
        pytest.exit("building and connecting the machine needs root: run `sudo make test-vm`", returncode=2)
    if missing := [program for program in ("qemu-system-x86_64", "ip", "openssl") if not shutil.which(program)]:
        pytest.exit(f"no {missing[0]}: run `apt-get install qemu-system-x86 iproute2 openssl`", returncode=2)
    return trees.bootstrap("node")


@pytest.fixture(scope="session")
def scratch(node_trees):
    """A directory with our image, and a link to the guest's files: all that needs the real network."""
    inputs = [HERE / "gpu.c", trees.TESTS / "node" / "bootstrap.sh"]
    guest = trees.bootstrap("vm", node_trees / "node", inputs=inputs) / "guest"
    with tempfile.TemporaryDirectory(prefix="gpuguard-vm-") as temporary:
        scratch = Path(temporary)
        trees.build_images(node_trees, scratch)
        (scratch / "mounts" / "guest").symlink_to(guest)
        yield scratch


@pytest.fixture(scope="module")
def plane(node_trees, scratch):
    with private_network(), RealNodePlane() as plane:
        shutil.copy(plane.node_kubeconfig, scratch / "kubeconfig")
        (scratch / "network.sh").write_text(plane.network_script())
        with trees.isolated(node_trees, scratch, "private", "vm/build-disk.sh") as build:
            assert build.wait() == 0, "the disk did not build"
        yield plane


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def machine(plane, scratch):
    machine = Machine(plane.workspace, scratch / "mounts/guest/boot/vmlinuz", scratch / "disk")
    power = asyncio.create_task(machine.keep_powered())
    yield machine
    power.cancel()


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def cluster(plane, machine):
    await plane.start()
    async with Cluster.connect(plane) as cluster:
        gpuguard = await Installation.create(cluster, VALUES)
        yield cluster
        assert "controller.cluster.faults" not in gpuguard.controller.output()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and report.when != "teardown" and (plane := getattr(item, "funcargs", {}).get("plane")):
        for kinds in ("nodes,pods,gpurollouts", "events"):
            command = [tools.find("kubectl"), "--kubeconfig", plane.kubeconfig, "get", kinds, "--all-namespaces"]
            report.sections.append((kinds, subprocess.run(command, capture_output=True, text=True).stdout))
        for name in ("console", "gpuguard-controller-0"):
            if (log := plane.workspace.logs / f"{name}.log").exists():
                report.sections.append((name, "\n".join(log.read_text(errors="replace").splitlines()[-40:])))
    return report
