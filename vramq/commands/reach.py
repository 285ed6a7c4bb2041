"""The commands that reach into a job from any machine: `exec`, `forward` and `fetch`."""

import contextlib
import socket
import time
from collections.abc import Callable
from pathlib import Path

import click

from vramq.broker.errors import Error, InputError, OutageError
from vramq.broker.text import count
from vramq.client import fetching
from vramq.commands import attach as attachment
from vramq.commands import completion, ssh
from vramq.commands.context import current_service, one_job
from vramq.commands.flags import acting_options, owner_option
from vramq.commands.output import answer, note
from vramq.commands.progress_bars import ProgressBars
from vramq.service import Service
from vramq.service.models import Location

_POLL_S = 1
_job_argument = click.argument("id", shell_complete=completion.job_ids)


@click.command("exec", context_settings={"ignore_unknown_options": True})
@_job_argument
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
@owner_option
@acting_options
def exec(id: str, command: tuple[str, ...], owner: str | None) -> int:
    """Run COMMAND, or a shell, beside a running job, with its cards, variables and folder.

    What it starts counts towards the job, and ends with it. Another host is reached with ssh.

    \b
    Examples:
      vramq exec 7
      vramq exec 7 -- nvidia-smi -L
    """
    service = current_service()
    location = _await_start(service, one_job(service, id, owner).id, owner)
    return ssh.enter(location, location.exec_socket, command)


@click.command(hidden=True)
@click.argument("encoded")
def attach(encoded: str) -> int:
    """Run a command inside a job on this host. `exec` and `run` start this through ssh."""
    ssh.hang_up_with_client()
    address, *command = ssh.decode(encoded)
    return attachment.run(address, command)


def _await_start(service: Service, job_id: int, owner: str | None) -> Location:
    waits = f"Job {job_id} has not started, so this waits. See `vramq why {job_id}`."
    return ssh.await_start(service, job_id, owner, waits)


@click.command()
@_job_argument
@click.argument("local_port", required=False, type=click.IntRange(1, 65535))
@owner_option
@acting_options
def forward(id: str, local_port: int | None, owner: str | None) -> None:
    """Make a job's --port reachable on this machine, through ssh, until the job ends.

    It keeps the port's number if that is free here, and follows the job to another host.

    \b
    Example:
      vramq forward 7
    """
    service = current_service()
    job = one_job(service, id, owner)
    if not (port := job.shape.request.port):
        # A person who may not enter the job is told that first.
        service.locate(job.id, owner)
        raise InputError(f"Job {job.id} has no port. Submit it with --port N.")
    while True:
        location = _await_start(service, job.id, owner)
        if ssh.is_this_machine(location.host) and local_port in (None, port):
            _announce(job.id, location, port, "The job runs here, so nothing is forwarded.")
            return
        local_port = _free_port(local_port or port, is_required=bool(local_port))
        with ssh.tunnel(location, local_port) as is_open:
            _announce(job.id, location, local_port, "Ctrl-C closes it, and the job goes on.")
            _await_move(service, job.id, location, is_open)
        if (job := service.get(job.id)).ended:
            note(job.ending())
            return


def _announce(job_id: int, location: Location, local_port: int, remark: str) -> None:
    answer(
        {"id": job_id, "host": location.host.name, "port": location.port, "local_port": local_port},
        f"Port {location.port} of job {job_id} is at http://localhost:{local_port}/. {remark}",
    )


def _free_port(wanted: int, *, is_required: bool) -> int:
    try:
        with socket.create_server(("127.0.0.1", wanted)):
            return wanted
    except OSError:
        if is_required:
            raise InputError(f"Port {wanted} cannot be used here. Give another.") from None
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _await_move(
    service: Service, job_id: int, location: Location, is_open: Callable[[], bool]
) -> None:
    """Returns once the job has left that host."""
    while is_open():
        time.sleep(_POLL_S)
        with contextlib.suppress(OutageError):
            job = service.get(job_id)
            if not (job.current_attempt and job.state in ("running", "stopping")):
                return
            if job.current_attempt.members[0].host != location.host.name:
                return
    raise Error(ssh.failure(location))


@click.command()
@_job_argument
@click.argument("paths", metavar="[PATH]...", nargs=-1)
@click.option(
    "--to", metavar="DIR", default=".", help="[default: here]", shell_complete=completion.folders
)
@click.option("--overwrite", is_flag=True, help="Replace files that differ.")
@click.option(
    "--attempt", type=click.IntRange(min=1), metavar="N", help="Ask the host of that attempt."
)
@owner_option
@acting_options
def fetch(
    id: str,
    paths: tuple[str, ...],
    to: str,
    overwrite: bool,
    attempt: int | None,
    owner: str | None,
) -> int:
    """Copy what a job with --upload wrote or changed, or only what lies under each PATH.

    The job may still be running.

    \b
    Example:
      vramq fetch 7 checkpoints --to run7
    """
    service = current_service()
    job = one_job(service, id, owner)
    with ProgressBars() as bars:
        done = fetching.fetch(service, job.id, paths, Path(to), overwrite, bars.show_bytes, attempt)
    text = f"Fetched {count(len(done.written), 'file')} into {Path(to).absolute()}."
    if done.unchanged:
        text += f" {len(done.unchanged):,} more had not changed."
    elif not any(done):
        text = f"Job {job.id} has written or changed nothing there."
    answer(done._asdict(), text)
    if problem := done.problem("--overwrite or --to"):
        raise Error(problem)
    return 0
