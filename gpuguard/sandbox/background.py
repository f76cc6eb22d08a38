"""The background process that keeps a sandbox between `up` and `down`.

It holds a lock for as long as it lives, so a process ID left by a crash is never signalled.
"""

import asyncio
import contextlib
import dataclasses
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from gpuguard.kube import errors
from gpuguard.kube.resources import POLICIES
from gpuguard.sandbox import scenario, tools
from gpuguard.sandbox.cluster import PYTHON_ENV, Cluster
from gpuguard.sandbox.errors import SandboxError
from gpuguard.sandbox.install import Installation
from gpuguard.sandbox.processes import STOP_SECONDS
from gpuguard.sandbox.sim import Simulation

POLICY = {"metadata": {"name": "default"}, "spec": {"maxUnavailable": "25%"}}
RESTART_SECONDS = 2
_READY = "Ready"


@dataclasses.dataclass(frozen=True)
class Fleet:
    vendors: list[str]
    nodes: int
    """For each vendor."""
    precompiled: bool
    jobs: bool


class Home:
    """Where the user's sandbox can be found."""

    def __init__(self) -> None:
        self.directory = tools.cache_directory() / "sandbox"
        self.kubeconfig = self.directory / "kubeconfig"
        # It outlasts `down`, since a shell remembers where it last found a command.
        self.bin = tools.cache_directory() / "sandbox-bin"
        self.logs = self.directory / "logs"
        self.log = self.directory / "sandbox.log"
        self.lock = self.directory.with_suffix(".lock")

    def is_up(self) -> bool:
        try:
            with self.lock.open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False


def up(fleet: Fleet, say: scenario.Say) -> Home:
    home = Home()
    programs = {program: tools.find(program) for program in tools.PROGRAMS}  # Here, where progress can be seen.
    home.lock.parent.mkdir(parents=True, exist_ok=True)
    with home.lock.open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SandboxError(
                f"a sandbox is already up. Use it with KUBECONFIG={home.kubeconfig}, or run: gpuguard sandbox down"
            ) from None
        lock.truncate(0)
        shutil.rmtree(home.directory, ignore_errors=True)
        home.directory.mkdir(mode=0o700)
        link_programs(home, programs)
        process = _spawn(home, fleet, lock.fileno())
        lock.write(str(process.pid))
    assert process.stdout
    try:
        with process.stdout:
            for line in process.stdout:
                if line.strip() == _READY:
                    return home
                say(line.strip())
    except BaseException:
        down()
        raise
    process.wait()
    cause = (home.log.read_text().strip().splitlines() or ["it was stopped"])[-1]
    raise SandboxError(f"the sandbox did not start: {cause}. See {home.log}")


def down() -> bool:
    """Stop the sandbox and remove its files. False means that none was up."""
    home = Home()
    was_up = home.is_up()
    for number in (signal.SIGTERM, signal.SIGKILL):
        if home.is_up():
            with contextlib.suppress(ProcessLookupError, ValueError):  # Just ended, or just about to begin.
                os.kill(int(home.lock.read_text()), number)
            deadline = time.monotonic() + STOP_SECONDS
            while home.is_up() and time.monotonic() < deadline:
                time.sleep(0.05)
    shutil.rmtree(home.directory, ignore_errors=True)
    return was_up


def _spawn(home: Home, fleet: Fleet, lock: int) -> subprocess.Popen[str]:
    """The process inherits the lock, and reports its progress on standard output."""
    with home.log.open("w") as log:
        return subprocess.Popen(
            [sys.executable, "-m", __name__, json.dumps(dataclasses.asdict(fleet))],
            env=os.environ | PYTHON_ENV,
            cwd=home.directory,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            pass_fds=[lock],
            start_new_session=True,
        )


def link_programs(home: Home, programs: dict[str, Path]) -> None:
    scripts = Path(sys.executable).parent
    links = {name: programs[name] for name in ("kubectl", "helm")}
    # A shell that has used a sandbox before finds these among the links that are about to be replaced.
    links = {name: path.readlink() if path.parent == home.bin else path for name, path in links.items()}
    links |= {name: scripts / name for name in ("gpuguard", "kubectl-gpuguard")}
    shutil.rmtree(home.bin, ignore_errors=True)
    home.bin.mkdir()
    for name, target in links.items():
        if target.exists():
            (home.bin / name).symlink_to(target)


async def _keep(fleet: Fleet) -> None:
    def say(text: str) -> None:
        print(text, flush=True)

    home = Home()
    async with scenario.empty(say) as (cluster, sim):
        home.kubeconfig.symlink_to(cluster.kubeconfig)
        home.logs.symlink_to(cluster.plane.workspace.logs)
        gpuguard = await _furnish(cluster, sim, fleet, say)
        say(_READY)
        while True:  # As a kubelet would. A controller exits, for one, when a laptop's sleep costs it the Lease.
            await asyncio.sleep(RESTART_SECONDS)
            with contextlib.suppress(SandboxError):
                await gpuguard.revive()


async def _furnish(cluster: Cluster, sim: Simulation, fleet: Fleet, say: scenario.Say) -> Installation:
    say("Installing the gpuguard chart")
    gpuguard = await Installation.create(cluster, {"cleanup": {"grace": "30s"}, "labelHold": {"grace": "1m"}})
    for vendor in fleet.vendors:
        say(f"Adding {fleet.nodes} simulated {vendor.upper()} nodes and their operator")
        await sim.add_nodes(fleet.nodes, vendor=vendor)
        await (sim.install_amd() if vendor == "amd" else sim.install_nvidia(precompiled=fleet.precompiled))
    if fleet.jobs:
        say("Starting a GPU job on each node")
        await sim.run_jobs()
    await cluster.client.create(POLICIES, POLICY)
    vars(sim.times).update(vars(scenario.WATCHABLE))
    return gpuguard


if __name__ == "__main__":
    try:
        scenario.run(_keep(Fleet(**json.loads(sys.argv[1]))))
    except (SandboxError, errors.KubeError) as error:
        sys.exit(" ".join(str(error).split()))
