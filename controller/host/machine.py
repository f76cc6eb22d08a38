"""The machine under a node, reached only through the directory where its root is mounted."""

import os
import subprocess
from pathlib import Path

# The first that the host has. None of them forces: the init system stops services and unmounts disks.
REBOOT_COMMANDS = (("systemctl", "reboot"), ("reboot",))
COMMAND_SECONDS = 60

_ENVIRONMENT = {
    "PATH": "/usr/sbin:/usr/bin:/sbin:/bin:/run/current-system/sw/bin",
    "SYSTEMD_IGNORE_CHROOT": "1",  # Or systemctl does nothing, and reports success.
}


class HostError(Exception):
    pass


class Machine:
    def __init__(self, root: Path) -> None:
        self._root = root

    def boot_id(self) -> str:
        path = self._root / "proc/sys/kernel/random/boot_id"
        try:
            return path.read_text().strip()
        except OSError as error:
            raise HostError(f"cannot read {path}: {error.strerror}; is the host mounted at {self._root}?") from error

    def sync(self) -> None:
        os.sync()

    def reboot(self) -> None:
        for command in REBOOT_COMMANDS:
            try:
                result = self._run(command)
            except FileNotFoundError:
                continue
            except (OSError, subprocess.SubprocessError) as error:
                raise HostError(f"cannot run `{' '.join(command)}` as root in {self._root}: {error}") from error
            # A refusal is final: it may be an inhibitor lock, which another command must not get around.
            if result.returncode:
                raise HostError(
                    f"`{' '.join(command)}` failed with status {result.returncode}: {result.stdout.strip()}"
                )
            return
        raise HostError("the host has neither systemctl nor reboot; set `reboot: Never` and reboot it your own way")

    def _run(self, command: tuple[str, ...]) -> subprocess.CompletedProcess[str]:
        def enter() -> None:
            os.chroot(self._root)
            os.chdir("/")

        # The program is looked up after `enter`, so it can only be the host's own.
        return subprocess.run(
            command,
            preexec_fn=enter,
            env=_ENVIRONMENT,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=COMMAND_SECONDS,
        )
