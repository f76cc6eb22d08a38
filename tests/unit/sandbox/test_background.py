"""What a sandbox leaves to the shell that used it."""

import os
import subprocess
from pathlib import Path

from gpuguard.sandbox import background
from gpuguard.sandbox.cluster import PYTHON_ENV


def test_a_shell_still_finds_its_commands_after_the_sandbox_has_gone(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    home = background.Home()
    home.directory.mkdir(parents=True)
    for _ in range(2):
        background.link_programs(home, dict.fromkeys(("kubectl", "helm"), Path("/bin/true")))
    env = os.environ | PYTHON_ENV | {"PATH": f"{home.bin}:{os.environ['PATH']}"}

    shell = subprocess.run(["/bin/bash", "-ec", "kubectl; gpuguard sandbox down; kubectl"], env=env, check=False)

    assert (shell.returncode, home.directory.exists()) == (0, False)


def test_a_second_sandbox_in_the_same_shell_keeps_kubectl_and_helm(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    home = background.Home()
    home.directory.mkdir(parents=True)
    background.link_programs(home, dict.fromkeys(("kubectl", "helm"), Path("/bin/true")))

    background.link_programs(home, {name: home.bin / name for name in ("kubectl", "helm")})

    assert [(home.bin / name).readlink() for name in ("kubectl", "helm")] == [Path("/bin/true")] * 2
