"""`gpuguard node-task`: what the controller's short-lived pods run on a node."""

import contextlib
from datetime import datetime
from pathlib import Path
from typing import Annotated

import pydantic
import typer

from gpuguard.api.names import Task
from gpuguard.cli import common
from gpuguard.cluster import reboot_locks
from gpuguard.controller.host import build_cache, files, machine, pods
from gpuguard.rollout.drain.last_check import LastCheck

app = typer.Typer(help="Work on a node's host. The controller runs these in short-lived pods.", no_args_is_help=True)

# No default: run by accident on a workstation, a task must not find a host to act on.
HostRoot = Annotated[Path, typer.Option(envvar=pods.HOST_ROOT_VARIABLE, help="Where the host's files are mounted.")]
Report = Annotated[Path, typer.Option(help="The pod's termination message file.")]
_TERMINATION_LOG = Path("/dev/termination-log")


def _moment(text: str) -> float:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        moment = None
    if moment is None or moment.tzinfo is None:
        raise typer.BadParameter("write a time with its zone, such as 2026-01-31T08:00:00Z")
    return moment.timestamp()


@app.command(Task.REBOOT)
def reboot_host(
    node: Annotated[str, typer.Option(help="The node that this host is.")],
    boot_id: Annotated[str, typer.Option(help="Do nothing unless this is still the host's boot ID.")],
    host_root: HostRoot,
    pod_uid: Annotated[
        str | None, typer.Option(envvar=pods.POD_UID_VARIABLE, help="Give up if this pod is deleted.")
    ] = None,
    gpu_users: Annotated[
        str, typer.Option(metavar="JSON", help="Which pods count as GPU users: vendors, ignore and spared.")
    ] = "{}",
    report: Report = _TERMINATION_LOG,
) -> None:
    """Wait until no pod on the node is starting or uses a GPU, sync the disks, and ask the init system to reboot."""
    from gpuguard.controller.host import reboot  # Its client is half of the time that any other task would take.

    try:
        check = LastCheck.model_validate_json(gpu_users)
    except pydantic.ValidationError as invalid:
        common.fail(f"--gpu-users is invalid: {invalid.errors()[0]['msg']}", 2)
    host = machine.Machine(host_root)
    with common.failing_on(machine.HostError):
        try:
            common.with_cluster(lambda client: reboot.run(client, host, node, boot_id, pod_uid, typer.echo, check))
        except machine.Inhibited as lock:
            holders = str(lock) or reboot_locks.UNNAMED
            _leave_message(report, holders)
            common.fail(f"an inhibitor lock blocks the reboot: {holders}", reboot_locks.EXIT_CODE)


@app.command(Task.CHECK_REBOOT)
def check_reboot(host_root: HostRoot) -> None:
    """Check that the init system can be reached, without asking it to do anything."""
    with common.failing_on(machine.HostError):
        machine.Machine(host_root).check()
    typer.echo("this host can be rebooted")


@app.command(Task.CLEAR_FILES)
def clear_files(
    directory: Annotated[str, typer.Option(help="The readiness files' directory on the host.")],
    host_root: HostRoot,
    name: Annotated[list[str] | None, typer.Option(help="A file to remove.")] = None,
    stale_name: Annotated[list[str] | None, typer.Option(help="A file to remove if older than --before.")] = None,
    before: Annotated[float | None, typer.Option(parser=_moment, metavar="TIME", help="An RFC 3339 time.")] = None,
) -> None:
    """Remove readiness files that their writers left behind."""
    if stale_name and before is None:
        common.fail("--stale-name needs --before", 2)
    with common.failing_on(machine.HostError):
        removed = files.clear(host_root, directory, name or (), stale_name or (), before)
    typer.echo(f"removed {', '.join(removed) or 'nothing'} from {directory}")


@app.command("build-cache")
def keep_build_cache(
    directory: Annotated[Path, typer.Option(help="The host's cache directory, as mounted here.")],
    max_size_mi: Annotated[int, typer.Option(min=1, help="The cache's size limit, in MiB.")] = 512,
    remove: Annotated[bool, typer.Option("--remove", help="Delete the kit and the cache instead.")] = False,
    ccache: Annotated[Path, typer.Option(help="The directory with ccache and its libraries.")] = Path("/opt/ccache"),
    report: Report = _TERMINATION_LOG,
) -> None:
    """Install the compiler cache kit on this node, and report hits and misses since the last run."""
    with common.failing_on(build_cache.Refused, OSError):
        if remove:
            build_cache.remove(directory)
            typer.echo("removed the compiler cache")
            return
        message = build_cache.install(directory, ccache, max_size_mi).model_dump_json(by_alias=True)
    typer.echo(message)
    _leave_message(report, message)


def _leave_message(report: Path, message: str) -> None:
    with contextlib.suppress(FileNotFoundError), report.open("r+") as file:  # Only in a pod does it exist.
        file.write(message)
