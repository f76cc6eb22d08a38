"""A virtual machine, and the control plane that is all it can reach.

Both live in a network namespace with no way out. The machine is emulated in software, so it needs no /dev/kvm.
"""

import asyncio
import contextlib
import ctypes
import os
import shlex
import subprocess
from pathlib import Path

from gpuguard.sandbox import credentials
from gpuguard.sandbox.control_plane import CONTROLLERS, ControlPlane
from tests.support import eventually

NODE = "gpu-1"
ADDRESS = "192.0.2.2"
API_ADDRESS = "10.96.0.1"  # That of the Service `kubernetes`.
CLONE_NEWNET = 0x40000000
PATIENCE_SECONDS = 900  # On a busy computer, the machine gets a fraction of one core.
BOOT_FLAGS = "root=/dev/nvme0n1 rw console=ttyS0 loglevel=5 systemd.show_status=0 net.ifnames=0"
# At a random address, QEMU has to translate a program anew each time that it starts.
SPEED_FLAGS = "norandmaps mitigations=off init_on_alloc=0 audit=0 cryptomgr.notests"


async def until(check):
    return await eventually(check, timeout=PATIENCE_SECONDS, interval=1)


@contextlib.contextmanager
def private_network():
    """Move this thread, and so whatever it starts, to a network with only loopback and the machine's cable."""
    libc = ctypes.CDLL(None, use_errno=True)
    with Path("/proc/thread-self/ns/net").open() as outside:
        assert libc.unshare(CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
        try:
            cable = f"""
                link set lo up
                tuntap add cable mode tap
                address add {API_ADDRESS} peer {ADDRESS} dev cable
                link set cable up
                route add 10.244.0.0/24 via {ADDRESS}
            """
            subprocess.run(["ip", "-batch", "-"], input=cable, text=True, check=True)
            yield
        finally:
            assert libc.setns(outside.fileno(), CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())


class RealNodePlane(ControlPlane):
    """The sandbox's control plane, with what a real kubelet and real pods need. Start it in `private_network`."""

    def __init__(self):
        super().__init__((*CONTROLLERS, "serviceaccount", "root-ca-cert-publisher"), default_timers=True)
        certificate, key = self.directory / "cable.crt", self.directory / "cable.key"
        request = f"openssl req -x509 -nodes -subj /CN=kubernetes -addext subjectAltName=IP:{API_ADDRESS}".split()
        subprocess.run([*request, "-out", certificate, "-keyout", key], check=True, capture_output=True)
        _set_flags(
            self.api_server,
            disable_admission_plugins=None,
            bind_address="0.0.0.0",
            authorization_mode="Node,RBAC",
            tls_sni_cert_key=f"{certificate},{key}:{API_ADDRESS}",
            kubelet_preferred_address_types="InternalIP",
        )
        _set_flags(
            self.controller_manager,
            node_monitor_grace_period=None,
            node_startup_grace_period=None,
            root_ca_file=certificate,
        )
        self.server = f"{API_ADDRESS}:{self.port}"
        token = self._add_user(f"system:node:{NODE}", "system:nodes")
        self.node_kubeconfig = self.directory / "node.kubeconfig"
        credentials.write_kubeconfig(self.node_kubeconfig, f"https://{self.server}", certificate, token)

    def network_script(self):
        """What the machine runs at boot. Its last line does kube-proxy's job for the only Service."""
        return f"""#!/bin/sh -e
            ip address add {ADDRESS} peer {API_ADDRESS} dev eth0
            ip link set eth0 up
            iptables -t nat -A PREROUTING -p tcp -d {API_ADDRESS} --dport 443 -j DNAT --to-destination {self.server}
        """


def _set_flags(process, **flags):
    for name, value in flags.items():
        prefix = f"--{name.replace('_', '-')}="
        process.command = [part for part in process.command if not str(part).startswith(prefix)]
        process.command += [] if value is None else [f"{prefix}{value}"]


class Machine:
    def __init__(self, workspace, kernel, disk):
        # A reboot ends QEMU, and `keep_powered` starts it again: within one process, a reboot can stall for minutes.
        command = f"""
            qemu-system-x86_64 -accel tcg -machine q35 -smp 2 -m 2048 -nodefaults -no-reboot -display none
            -serial stdio -kernel {shlex.quote(str(kernel))}
            -append '{BOOT_FLAGS} {SPEED_FLAGS}'
            -drive {shlex.quote(f"file={disk},format=raw,if=none,id=disk,cache=unsafe")}
            -device nvme,drive=disk,serial=1
            -netdev tap,id=cable,ifname=cable,script=no,downscript=no -device virtio-net-pci,netdev=cable,romfile=
        """
        self.qemu = workspace.process("console", shlex.split(command))
        self.power_ons = 0
        """Neither a kexec nor a soft reboot adds one."""

    async def keep_powered(self):
        while True:
            self.qemu.spawn()
            self.power_ons += 1
            if await self.qemu.wait() > 0:
                return  # QEMU's own error, which is on the console.

    def reset(self):
        """Cut the power. What the machine has not written to its disk is lost."""
        self.qemu.kill()

    async def shell(self, script):
        """Run a script in the machine, as root, and return its output."""
        async with asyncio.timeout(300):
            reader, writer = await asyncio.open_connection(ADDRESS, 23)
            with contextlib.closing(writer):
                writer.write(f"sh -ec {shlex.quote(script)} </dev/null; printf '\\n%s' $?; exit\n".encode())
                output, _, status = (await reader.read()).decode(errors="replace").rpartition("\n")
        assert status == "0", f"{script}\n{output}"
        return output.strip()
