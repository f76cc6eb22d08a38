"""Controller replicas that compete for the Lease, and are started again when they exit, as a kubelet would."""

import asyncio
import contextlib
import itertools
import logging
import threading
import time
import traceback
from unittest import mock

from gpuguard.api.settings import Settings
from gpuguard.controller import main
from gpuguard.kube import errors, resources
from gpuguard.kube.client import Client
from gpuguard.kube.lease import Lease, NotLeader
from gpuguard.sandbox import servers
from gpuguard.sandbox.processes import HOST
from tests.support import eventually

LEASE_SECONDS = 15  # As in production. On a busy machine a shorter one is lost again and again, and no work is done.
LOST_THE_LEASE = "exiting so that another replica takes over"

_serial = itertools.count(1)


class Thread(logging.Handler):
    """The controller on an event loop of its own. It has the methods of a `sandbox.processes.Process`."""

    def __init__(self, gpuguard, kubeconfig, stall_is_coming):
        super().__init__()
        self._stall_is_coming = stall_is_coming
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        self._settings, self._kubeconfig = Settings.model_validate_json(gpuguard.settings_json), kubeconfig
        self._lines, self._killed, self._awake = [], False, threading.Event()
        self._awake.set()
        self._loop = asyncio.new_event_loop()  # As in production: only the webhook runs on uvloop.
        self._life = self._loop.create_task(self._serve())
        self._thread = threading.Thread(target=self._run, daemon=True)

    @property
    def running(self):
        return self._thread.is_alive()

    def spawn(self):
        self._thread.start()

    def kill(self):
        self._killed = True
        self._call(self._life.cancel)
        self.resume()

    def pause(self):
        self._awake.clear()
        self._call(self._awake.wait)

    def resume(self):
        self._awake.set()

    def output(self):
        return "\n".join(self._lines)

    def emit(self, record):
        if record.thread == self._thread.ident:
            self._lines.append(self.format(record))

    def _call(self, callback):
        with contextlib.suppress(RuntimeError):  # Its loop has closed.
            self._loop.call_soon_threadsafe(callback)

    def _run(self):
        logging.getLogger().addHandler(self)
        logging.getLogger("gpuguard.controller").setLevel(logging.INFO)
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop):
                self._loop.run_until_complete(self._life)
        except* NotLeader:
            self._lines.append(LOST_THE_LEASE)
        except* BaseException:
            if not self._killed:
                self._lines.append(traceback.format_exc())
        finally:
            logging.getLogger().removeHandler(self)

    async def _serve(self):
        replica = self

        class Mortal(Client):
            async def request(self, *arguments, **options):
                if replica._killed:  # So that it cannot hand the Lease back.
                    raise errors.Unreachable("killed")
                return await super().request(*arguments, **options)

            def watch(self, *arguments, seconds, **options):
                """A stalled watch is noticed when its time is up. Short ones are too dear to have all the time."""
                return super().watch(*arguments, seconds=1 if replica._stall_is_coming() else seconds, **options)

            def clock(self):
                replica._awake.wait()
                return time.monotonic()

        async with await Mortal.connect(self._kubeconfig) as client:
            await main.run(client, self._settings, servers.NAMESPACE, HOST, 0, LEASE_SECONDS)


def pausable_leases():
    """A Lease renews on a thread of its own. That of a paused replica stops when it next reads the time."""
    return mock.patch.object(main, "Lease", lambda client, *arguments: Lease(client, *arguments, client.clock))


class Replicas:
    def __init__(self, site, admin, scenario):
        self._site, self._admin, self._scenario = site, admin, scenario
        self.stall_is_coming = "stall-watches" in scenario.faults
        self._live = [self._spawn() for _ in range(1 + scenario.standby)]
        self._gone = []

    async def supervise(self):
        """Losing the Lease is the only good reason to exit."""
        while True:
            for replica in [replica for replica in self._live if not replica.running]:
                output = replica.output()
                assert LOST_THE_LEASE in output, f"a controller crashed:\n{output[-3000:]}"
                assert "Traceback" not in output, f"a controller crashed as it lost the Lease:\n{output[-3000:]}"
                self.replace(replica)
            await asyncio.sleep(0.2)

    def replace(self, replica):
        replica.kill()
        self._gone.append(replica)
        self._live = [self._spawn() if each is replica else each for each in self._live]

    @contextlib.asynccontextmanager
    async def stopped(self):
        """As a Deployment that is scaled to none, and back."""
        replicas, self._live = self._live, []
        self._gone += replicas
        for replica in replicas:
            replica.kill()
        await eventually(lambda: not any(replica.running for replica in replicas))
        yield
        self._live = [self._spawn() for _ in replicas]

    async def leader(self, other_than=None):
        async def holder():
            if not any("leading as" in each.output() for each in self._live if each is not other_than):
                return False
            lease = await self._admin.get(resources.LEASES, servers.RELEASE, servers.NAMESPACE)
            claim = f"leading as {lease['spec'].get('holderIdentity') or 'nobody'}"
            return next((each for each in self._live if each is not other_than and claim in each.output()), False)

        return await eventually(holder, timeout=8 * LEASE_SECONDS, interval=0.3)

    async def close(self):
        for replica in self._live:
            replica.kill()
        await eventually(lambda: not any(replica.running for replica in (*self._live, *self._gone)), interval=0.01)

    def output(self):
        return "\n".join(f"--- a controller\n{replica.output()}" for replica in (*self._gone, *self._live))

    def _spawn(self):
        cluster, gpuguard, proxy = self._site
        if self._scenario.processes:
            command, env = servers.invocation(gpuguard.controller.pod_spec, proxy.kubeconfig)
            flags = (f"--host={HOST}", "--port=0", f"--lease-seconds={LEASE_SECONDS}")
            replica = cluster.plane.workspace.process(f"soak-{next(_serial)}", [*command, *flags], env)
        else:
            replica = Thread(gpuguard, proxy.kubeconfig, lambda: self.stall_is_coming)
        replica.spawn()
        return replica
