"""gpuguard sandbox"""

import contextlib
import shlex
import sys
from collections.abc import Iterator
from enum import StrEnum
from typing import Annotated

import typer

from gpuguard.cli import common
from gpuguard.kube import errors
from gpuguard.sandbox.errors import SandboxError

app = typer.Typer(no_args_is_help=True, help="Try gpuguard on a real local control plane with simulated GPU nodes.")

MAX_NODES = 1000


class Vendor(StrEnum):
    NVIDIA = "nvidia"
    AMD = "amd"
    BOTH = "both"


@app.command()
def demo(
    pause: Annotated[float, typer.Option(min=0, max=600, help="Seconds to read each step, in a terminal.")] = 4,
) -> None:
    """Watch gpuguard at work for about two minutes. Nothing is left running."""
    from rich.console import Console

    from gpuguard.sandbox import demo as tour
    from gpuguard.sandbox import scenario

    console = Console(highlight=False)
    with _errors_as_one_line():
        if stopped_by := scenario.run(tour.run(console, pause if console.is_terminal else 0)):
            raise typer.Exit(128 + stopped_by)


@app.command()
def up(
    vendor: Annotated[Vendor, typer.Option(help="Whose GPUs and operator to simulate.")] = Vendor.NVIDIA,
    nodes: Annotated[int, typer.Option(min=1, max=MAX_NODES, help="How many GPU nodes, for each vendor.")] = 8,
    precompiled: Annotated[bool, typer.Option("--precompiled", help="Use NVIDIA's precompiled drivers.")] = False,
    jobs: Annotated[bool, typer.Option(help="Run a GPU job on each node.")] = True,
) -> None:
    """Start a cluster with gpuguard installed, and keep it until `down`.

    Only the lines to export go to standard output, so this works: eval "$(gpuguard sandbox up)"
    """
    from gpuguard.sandbox import background

    vendors = [Vendor.NVIDIA.value, Vendor.AMD.value] if vendor == Vendor.BOTH else [vendor.value]
    with _failing_an_eval(), _errors_as_one_line():
        if precompiled and vendor == Vendor.AMD:
            common.fail("--precompiled is about NVIDIA's drivers; leave it out, or use --vendor both", 2)
        home = background.up(background.Fleet(vendors, nodes, precompiled, jobs), _say)
    _say("\nThe sandbox is up." + (" To point this shell at it:\n" if sys.stdout.isatty() else ""))
    typer.echo(f"export KUBECONFIG={shlex.quote(str(home.kubeconfig))}")
    typer.echo(f'export PATH={shlex.quote(str(home.bin))}:"$PATH"')
    for purpose, commands in _things_to_try(vendors, precompiled).items():
        _say(f"\n# {purpose}\n" + "\n".join(commands))
    _say(f"\nLogs are in {home.logs}. To finish: gpuguard sandbox down")


@app.command()
def down() -> None:
    """Stop the cluster that `up` started, and remove its files."""
    from gpuguard.sandbox import background

    with _errors_as_one_line():
        _say("The sandbox is down." if background.down() else "No sandbox was up.")


def _things_to_try(vendors: list[str], precompiled: bool) -> dict[str, list[str]]:
    from gpuguard.sandbox import credentials

    if Vendor.NVIDIA in vendors:
        resource, version, node = "clusterpolicy cluster-policy", "595" if precompiled else "595.91.07", "gpu-1"
    else:
        resource, version, node = "-n kube-amd-gpu deviceconfig default", "30.30.0", "amd-1"

    # Naming the context keeps a pasted command away from whatever other cluster the shell points at.
    kubectl = f"kubectl --context {credentials.CONTEXT}"

    def set_driver(version: str) -> str:
        return f"""{kubectl} patch {resource} --type merge -p '{{"spec":{{"driver":{{"version":"{version}"}}}}}}'"""

    def on_every_node(action: str) -> str:
        return f"{kubectl} annotate nodes --all sandbox.gpuguard.io/do={action}"

    return {
        "Look around": ["gpuguard status", "gpuguard doctor", "kubectl get pods --all-namespaces"],
        "Ask for a new driver. The rollout waits for the running jobs": [
            set_driver(version),
            "gpuguard status",
            f"gpuguard why {node}",
        ],
        "Let the jobs finish, and watch it complete": [on_every_node("finish-jobs"), "gpuguard status --watch"],
        "Roll out one that never loads and, once that has halted, take it back": [
            set_driver("600.bad"),
            f"gpuguard rollout undo --context {credentials.CONTEXT}",
        ],
        "Start a job on each node again": [on_every_node("start-job")],
        "Cut a node's power, and restore it": [
            f"{kubectl} annotate node {node} sandbox.gpuguard.io/do=power-{state}" for state in ("off", "on")
        ],
    }


def _say(text: str) -> None:
    typer.echo(text, err=True)


@contextlib.contextmanager
def _failing_an_eval() -> Iterator[None]:
    """An `eval` of no output succeeds, and the commands after it would go to the user's own cluster."""
    try:
        yield
    except BaseException:
        if not sys.stdout.isatty():
            typer.echo("false")
        raise


@contextlib.contextmanager
def _errors_as_one_line() -> Iterator[None]:
    try:
        yield
    except (SandboxError, errors.KubeError) as error:
        common.fail(str(error))
    except OSError as error:  # Among them TimeoutError, from a simulator's wait.
        common.fail(f"the sandbox failed: {str(error) or 'it timed out'}")
