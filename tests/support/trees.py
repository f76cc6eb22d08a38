"""Debian trees, and scripts that run in one as on a machine of their own. For tests/node and tests/vm."""

import contextlib
import hashlib
import os
import shutil
import signal
import ssl
import subprocess
from pathlib import Path

from gpuguard.sandbox import tools

TESTS = Path(__file__).resolve().parents[1]


def bootstrap(folder, *arguments, inputs=()):
    """The directory that a folder's bootstrap.sh fills. It is kept with the sandbox's tools until an input changes."""
    script = TESTS / folder / "bootstrap.sh"
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in (script, *inputs))).hexdigest()
    directory = tools.cache_directory() / f"{folder}-{digest[:12]}"
    if not (directory / ".complete").exists():
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        # debootstrap mounts /proc and /sys, which must not outlive it.
        unshare = ["unshare", "--mount", "--pid", "--uts", "--fork", "--kill-child", "--mount-proc"]
        subprocess.run([*unshare, "bash", script, directory, *arguments], check=True, stdin=subprocess.DEVNULL)
        (directory / ".complete").touch()
    return directory


@contextlib.contextmanager
def isolated(trees, scratch, network, script):
    """Run a script as a machine of its own. It ends with the block; the node also ends if we die."""
    isolate = ["bash", TESTS / "node" / "isolate.sh", trees / "node", scratch, network]
    env = os.environ if network == "shared" else {"PATH": os.environ["PATH"]}  # Proxies are out of the node's reach.
    (scratch / "pid").unlink(missing_ok=True)
    # In a process group of its own, so that Ctrl-C cannot cut its clean-up short.
    command = [*isolate, "bash", f"/mnt/source/tests/{script}"]
    machine = subprocess.Popen(command, stdin=subprocess.PIPE, env=env, process_group=0)
    try:
        yield machine
    finally:
        machine.stdin.close()
        if machine.poll() is None:
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                os.kill(int((scratch / "pid").read_text()), signal.SIGKILL)
        machine.wait()


def build_images(trees, scratch):
    """Build our image into `scratch`, and link there what later scripts find under /mnt."""
    packages = {(package.name, package.version) for package in tools.PROGRAMS.values()}
    mounts = {f"tool-{name}": tools.fetch(name, version) for name, version in packages}
    (scratch / "mounts").mkdir()
    for name, target in (mounts | {"source": TESTS.parent, "base": trees / "base"}).items():
        (scratch / "mounts" / name).symlink_to(target)
    shutil.copy(ssl.get_default_verify_paths().cafile or "/etc/ssl/certs/ca-certificates.crt", scratch / "trusted.crt")
    with isolated(trees, scratch, "shared", "node/build-images.sh") as build:
        assert build.wait() == 0, "the image did not build"
