"""The commands on a real API server."""

import json
import os
import socket
import sys

import pytest
import typer
from typer.testing import CliRunner

from gpuguard.cli import doctor, installed, main
from gpuguard.cli.output import Format
from gpuguard.explain.doctor import Checkup


@pytest.mark.parametrize("arguments", [["status"], ["status", "-w"], ["plan"], ["why", "n1"], ["doctor"]])
def test_an_unreachable_cluster_is_one_line(arguments, tmp_path):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        server = f"https://127.0.0.1:{unheard.getsockname()[1]}"
        config = {
            "clusters": [{"name": "c", "cluster": {"server": server}}],
            "users": [{"name": "u", "user": {"token": "t"}}],
            "contexts": [{"name": "prod", "context": {"cluster": "c", "user": "u"}}],
        }
        (path := tmp_path / "config").write_text(json.dumps(config))

        result = CliRunner().invoke(main.build(arguments), [*arguments, "--kubeconfig", path, "--context", "prod"])

    assert (result.exit_code, result.output.count("\n")) == (1, 1)
    assert result.output.startswith(f"error: cannot reach the cluster at {server}")


def test_it_works_as_a_kubectl_plugin(monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(sys, "argv", ["/bin/kubectl-gpuguard", "why", "--help"])
    with pytest.raises(SystemExit):
        main.main()
    assert "kubectl gpuguard why" in capsys.readouterr().out

    monkeypatch.setattr(sys, "argv", ["kubectl_complete-gpuguard", "status", "--wa"])
    with pytest.raises(SystemExit):
        main.complete_for_kubectl()
    assert capsys.readouterr().out == "--watch\n"


def test_doctor_takes_its_released_arguments_in_their_order(monkeypatch, capsys):
    asked = []

    def run(_, *flags):
        asked.append(flags)
        return Checkup(healthy=True, findings=())

    monkeypatch.setattr(installed, "run", run)
    with pytest.raises(typer.Exit):
        doctor.command(Format.JSON, "guard", "config", "prod")

    assert asked == [("guard", "config", "prod")]
    assert json.loads(capsys.readouterr().out)["healthy"]
