"""Starts gpuguard by forking a process that has its modules loaded, which is most of what a start costs.

Each is still a process of its own, which runs `main` and can be paused and killed.
"""

import asyncio
import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

from gpuguard.sandbox.cluster import GPUGUARD, PYTHON_ENV, Cluster, Result

_OUR_CODE = PYTHON_ENV["PYTHONPATH"]
_FORKS = multiprocessing.get_context("forkserver")
# A fork loads its parent's main script again, hence pytest.
_FORKS.set_forkserver_preload(["pytest", "tests.support.preloaded", __name__])


def can_run(command, env):
    """Not another release, nor an installed wheel."""
    return tuple(command[: len(GPUGUARD)]) == GPUGUARD and env.get("PYTHONPATH") == _OUR_CODE


class Fork:
    """As much of Popen as the sandbox uses."""

    def __init__(self, command, env, directory, group, streams):
        with mock.patch.dict(os.environ, PYTHONPATH=_OUR_CODE, PYTHONSAFEPATH="1"):
            forkserver.ensure_running()
        arguments = [str(word) for word in command[len(GPUGUARD) :]]
        self._process = _FORKS.Process(target=_become_gpuguard, args=(arguments, env, directory, group, streams))
        self._process.start()
        self.pid, self._code = self._process.pid, None

    def poll(self):
        return self.wait(0)

    def wait(self, seconds=None):
        if self._code is None:
            self._process.join(seconds)
            self._code = self._process.exitcode
            if self._code is not None:
                self._process.close()
        return self._code

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class ForkingCluster(Cluster):
    async def run(self, *command, stdin="", env=None):
        if can_run(command, whole := self._environment() | (env or {})):
            return await run(self.plane.workspace, command, whole, stdin)
        return await super().run(*command, stdin=stdin, env=env)


def serve(workspace):
    """From now on, the workspace forks the processes that can be forked."""
    cold = workspace.launch

    def launch(command, env, log):
        if not can_run(command, env):
            return cold(command, env, log)
        log.touch()
        return Fork(command, env, workspace.directory, workspace.group, (os.devnull, log, log))

    workspace.launch = launch


async def run(workspace, command, env, stdin):
    with tempfile.TemporaryDirectory(dir=workspace.directory) as directory:
        streams = [Path(directory, name) for name in ("in", "out", "err")]
        streams[0].write_text(stdin)
        fork = Fork(command, env, Path.cwd(), workspace.group, streams)
        try:
            while fork.poll() is None:  # noqa: ASYNC110
                await asyncio.sleep(0.02)
        finally:
            fork.kill()
        return Result(fork.wait(), *(stream.read_text(errors="replace") for stream in streams[1:]))


def _become_gpuguard(arguments, env, directory, group, streams):
    from gpuguard.cli.main import main

    os.setpgid(0, group)
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(env)
    for number, path in enumerate(streams):
        os.dup2(os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND), number)
    sys.stdin, sys.argv = os.fdopen(0), ["gpuguard", *arguments]
    main()
