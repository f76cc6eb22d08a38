import asyncio
import gc
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gpuguard.sandbox.cluster import Cluster
from gpuguard.sandbox.control_plane import CONTROLLERS, ControlPlane
from gpuguard.sandbox.errors import KubernetesTooOld
from gpuguard.sandbox.install import Installation
from gpuguard.sandbox.proxy import Proxy
from gpuguard.sandbox.referee import Referee
from gpuguard.sandbox.sim import Simulation
from tests.support import warm, wipe

pytest_plugins = ["tests.support.tls"]

UPSTREAM = Path(__file__).resolve().parents[2] / "shared" / "upstream"

# The tests start gpuguard often, and compiling it anew would be a third of each start.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# The workers already fill the cores, so Go's idle threads would only spin.
os.environ.setdefault("GOMAXPROCS", "1")
os.environ.setdefault("GOGC", "400")
gc.set_threshold(50_000)


class ClusterUnderTest(warm.ForkingCluster):
    async def install(self, values=None, **options):
        return await Installation.create(self, values, **options)


@pytest.fixture(scope="session")
def upstream():
    """Recordings of the real operators, for the conformance cases."""
    if not UPSTREAM.is_dir():
        pytest.skip(f"no recordings of the real operators at {UPSTREAM}")
    return UPSTREAM


@pytest.fixture(scope="session")
def control_plane():
    # The namespace controller empties a namespace by name, and would go on in the next test's namespace of that name.
    with ControlPlane(name for name in CONTROLLERS if name != "namespace") as plane:
        warm.serve(plane.workspace)
        with ThreadPoolExecutor(1) as thread:  # This thread's event loop is pytest-asyncio's.
            thread.submit(asyncio.run, plane.start()).result()
        yield plane


@pytest.fixture
def cold_start(monkeypatch):
    """For a test of what a process loads: a fork has every command's modules, and their metrics."""
    monkeypatch.setattr(warm, "can_run", lambda command, env: False)


@pytest.fixture(scope="session")
def built_in():
    """By control plane, what it held before its first test."""
    return {}


@pytest.fixture
async def cluster(control_plane, built_in):
    """An empty cluster on a real API server."""
    if control_plane not in built_in:
        built_in[control_plane] = await wipe.stored(control_plane)
    async with ClusterUnderTest.connect(control_plane) as cluster:
        yield cluster
    logs = "".join(log.read_text(errors="replace") for log in control_plane.workspace.logs.glob("gpuguard-*.log"))
    await control_plane.start_api_server()
    async with Cluster.connect(control_plane) as cluster:
        await wipe.wipe(cluster, built_in[control_plane])
    for log in control_plane.workspace.logs.glob("gpuguard-*.log"):
        log.unlink()
    assert not [line for line in logs.splitlines() if '"logger":"gpuguard.controller.cluster.faults"' in line]


@pytest.fixture(autouse=True)
def no_internal_error(request, caplog):
    """The controller outlives its bugs, so a test would not notice one. Those that plant one ask for `bugs`."""
    yield
    if "bugs" not in request.fixturenames:
        assert not [
            record.exc_info
            for record in caplog.get_records("call")
            if record.name == "gpuguard.controller.cluster.faults"
        ]


@pytest.fixture
async def sim(cluster):
    """Simulated kubelets and operators. They stop after gpuguard does."""
    return await cluster.exits.enter_async_context(Simulation(cluster.client))


@pytest.fixture
async def referee(cluster, sim):
    """Fails the test if a promise is broken while it runs."""
    async with Referee(cluster, sim.log) as referee:
        yield referee
        await cluster.plane.start_api_server()
        await referee.check()


@pytest.fixture
async def proxy(cluster):
    """A way to the API server that counts requests and injects faults."""
    return await cluster.exits.enter_async_context(Proxy(cluster.plane))


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    for item in items:
        if "control_plane" in item.fixturenames:
            item.add_marker("control_plane")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except KubernetesTooOld as reason:
        pytest.skip(str(reason))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (plane := getattr(item, "funcargs", {}).get("control_plane")):
        for log in sorted(plane.workspace.logs.glob("gpuguard-*.log")):
            report.sections.append((log.name, "\n".join(log.read_text(errors="replace").splitlines()[-40:])))
    return report


@pytest.fixture
def bugs(monkeypatch):
    """Makes a function fail for the arguments that `when` accepts."""

    def plant(owner, name, when):
        sound = getattr(owner, name)

        def faulty(*arguments):
            if when(*arguments):
                raise ZeroDivisionError
            return sound(*arguments)

        monkeypatch.setattr(owner, name, faulty)

    return plant
