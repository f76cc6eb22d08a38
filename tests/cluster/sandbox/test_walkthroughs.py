"""The manual's walk-throughs, typed into one shell as they are printed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpuguard.sandbox import tools
from tests.support import transcripts

DOCS = Path(__file__).resolve().parents[3] / "docs"
END = "the command exited with "

pytestmark = [pytest.mark.exhaustive, pytest.mark.control_plane, pytest.mark.timeout(600)]


@pytest.fixture
def type_in(tmp_path):
    """A shell with a sandbox of its own, and with no other cluster to reach if that fails to start."""
    programs = [Path(sys.executable).parent, *(tools.find(program).parent for program in tools.PROGRAMS)]
    env = os.environ | {
        "PATH": os.pathsep.join([*map(str, programs), os.environ["PATH"]]),
        "XDG_CACHE_HOME": str(tmp_path),
        "KUBECACHEDIR": str(tmp_path / "kube-cache"),
        "KUBECONFIG": str(tmp_path / "no-cluster"),
    }
    (tmp_path / "gpuguard").mkdir()
    (tmp_path / "gpuguard" / "tools").symlink_to(tools.cache_directory() / "tools")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(["bash"], cwd=tmp_path, env=env, text=True, **pipes) as shell:

        def run(command):
            print(f"{{ {command}}} </dev/null; echo {END}$?", file=shell.stdin, flush=True)
            output = ""
            while END not in output:
                output += shell.stdout.readline() or pytest.fail(f"the shell ended at {command}{output}")
            output, _, code = output.partition(END)
            return output, int(code)

        yield run
        shell.kill()
    subprocess.run([programs[0] / "gpuguard", "sandbox", "down"], env=env, check=True)


def follow(text, type_in):
    steps, outdated = transcripts.steps(text), []
    assert "sandbox up" in steps[0].command
    for step in steps:
        output, code = type_in(step.command)
        print(f"$ {step.command}{output}")  # To bring the page up to date from.
        assert bool(code) == step.is_refused, step.command + output
        if passage := step.missing_from(output):
            outdated.append(f"$ {step.command}did not print:\n{passage}")
    assert not outdated, "\n\n".join(outdated)


def test_the_tutorial_works_as_printed(type_in):
    follow((DOCS / "tutorial.md").read_text(), type_in)


@pytest.mark.parametrize("page", ["urgent-fix", "going-back"])
def test_a_rehearsal_works_as_printed(page, type_in):
    follow((DOCS / "how-to" / f"{page}.md").read_text().partition("\n## Rehearse it\n")[2], type_in)
