"""`gpuguard node-task build-cache`."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

from cli import common
from controller.host import build_cache


def command(
    directory: Annotated[Path, typer.Option(help="The host's cache directory, as mounted here.")],
    max_size_mi: Annotated[int, typer.Option(min=1, help="The cache's size limit, in MiB.")] = 512,
    remove: Annotated[bool, typer.Option("--remove", help="Delete the kit and the cache instead.")] = False,
    ccache: Annotated[Path, typer.Option(help="The directory with ccache and its libraries.")] = Path("/opt/ccache"),
    report: Annotated[Path, typer.Option(help="The pod's termination message file.")] = Path("/dev/termination-log"),
) -> None:
    """Install the compiler cache kit on this node, and report hits and misses since the last run."""
    try:
        if remove:
            build_cache.remove(directory)
            typer.echo("removed the compiler cache")
            return
        message = build_cache.install(directory, ccache, max_size_mi).model_dump_json(by_alias=True)
    except (build_cache.Refused, OSError) as error:
        common.fail(str(error))
    typer.echo(message)
    with contextlib.suppress(FileNotFoundError), report.open("r+") as file:  # Only in a pod does it exist.
        file.write(message)
