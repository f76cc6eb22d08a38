"""The entry point. Commands load on demand, so that a server pays only for its own imports."""

import importlib
import sys
from importlib import metadata
from typing import Annotated

import typer

# Each module has either a `command` function or, for a group, a Typer `app`.
COMMANDS = {
    "status": ("cli.status", "Look"),
    "check": ("cli.check", "Before a change"),
    "rules": ("cli.rules", "Before a change"),
    "rollout": ("cli.rollout", "Act"),
    "reboot": ("cli.reboot", "Act"),
    "release": ("cli.release", "Act"),
    "controller": ("cli.controller", "Run by the chart"),
    "webhook": ("cli.webhook", "Run by the chart"),
    "node-task": ("cli.node_task", "Run by the chart"),
    "sandbox": ("cli.sandbox", "Try it"),
}


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"gpuguard {metadata.version('gpuguard')}")
        raise typer.Exit


def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Make the NVIDIA and AMD GPU operators safe to upgrade."""


def build(arguments: list[str]) -> typer.Typer:
    app = typer.Typer(
        no_args_is_help=True, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
    )
    app.callback()(_root)
    for name in arguments[:1] if arguments and arguments[0] in COMMANDS else COMMANDS:
        path, panel = COMMANDS[name]
        module = importlib.import_module(path)
        if hasattr(module, "command"):
            app.command(name, rich_help_panel=panel)(module.command)
        else:
            app.add_typer(module.app, name=name, rich_help_panel=panel)
    return app


def main() -> None:
    build(sys.argv[1:])()
