"""The `run` command, which gets a job on this host and runs its command in the terminal."""

import contextlib
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import click

from vramq.broker.config.options import Options
from vramq.broker.config.settings import Settings
from vramq.broker.errors import BrokerError, Error, InputError, OutageError
from vramq.broker.host import cuda
from vramq.broker.host.state_files import boot_id
from vramq.broker.model.hosts import Host
from vramq.broker.model.jobs import JobRecord
from vramq.broker.text import quoted
from vramq.broker.units import format_duration
from vramq.commands import completion, terminal
from vramq.commands.context import current_settings
from vramq.commands.flags import job_options, url_option
from vramq.commands.output import note
from vramq.gpu_worker.worker.variables import for_terminal, inheritable, thread_caps
from vramq.service import Service
from vramq.service.models import JobRequest, Selection
from vramq.submission import sending
from vramq.submission.autostart import ensure_started
from vramq.submission.job_requests import RequestBuilder
from vramq.views.submissions import NO_HOST_ONLINE

Adapt = Callable[[Mapping[str, str]], tuple[Sequence[str], dict[str, str]]]
"""Takes the job's environment, and returns the command to run and the environment to run it in."""

_USUAL_TIME_S = 8 * 3600
_POLL_S = 1
_RECORD_TIMEOUT_S = 5


@click.command(context_settings={"allow_interspersed_args": False})
@job_options("vram", "gpus", "priority", "cpus", "mem", "gpu_type")
@click.option(
    "--time", metavar="DURATION", help="Limit on run time.  [default: 8h, or the queue's]"
)
@click.option("--host", metavar="NAME", help="The worker to use, if this machine has several.")
@job_options("name", "owner", "grace", "force", "shell")
@url_option
@click.argument("command", nargs=-1, type=click.UNPROCESSED, shell_complete=completion.programs)
def run(command: tuple[str, ...], **given: Any) -> int:
    """Wait for a card on this host, and run COMMAND, or your shell, in this terminal.

    \b
    Example:
      vramq run --vram 10G -- bash
    """
    command = command or (os.environ.get("SHELL") or "sh",)
    Options.parse(given)
    settings = current_settings()
    ensure_started(settings)
    return run_job(settings, command, given)


def run_job(
    settings: Settings, command: Sequence[str], given: Mapping[str, Any], adapt: Adapt | None = None
) -> int:
    """Returns the command's exit status. With `adapt`, the job's start is not announced."""
    with contextlib.closing(Service.connect(settings)) as service:
        policy = service.policy()
        usual_s = policy.default_time or min(_USUAL_TIME_S, policy.max_time or _USUAL_TIME_S)
        here = {
            "time": timedelta(seconds=usual_s) if given["time"] is None else given["time"],
            "host": _this_host(service, settings, given["host"]),
            "no_env": True,
            "on_lost": "fail",
        }
    job = RequestBuilder().command(command, Options.parse({**given, **here}))
    return terminal.run_in_watched_child(
        lambda lifeline: _run(settings, job, terminal.Session(lifeline), adapt)
    )


def is_here(host: Host) -> bool:
    machine = host.inventory.hostname, host.inventory.boot_id
    return host.status != "offline" and machine == (socket.gethostname(), boot_id())


def _this_host(service: Service, settings: Settings, wanted: str | None) -> str:
    here = [host.name for host in service.hosts() if is_here(host)]
    if wanted and wanted not in here:
        raise InputError(
            f"{quoted(wanted)} is not a worker on this machine. Log in to that host first."
        )
    if not here:
        raise Error("No worker runs on this machine. Log in to a GPU host, or use `submit`.")
    return wanted or (settings.name if settings.name in here else here[0])


def _run(
    settings: Settings, request: JobRequest, session: terminal.Session, adapt: Adapt | None
) -> int:
    service = Service.connect(settings)
    spec = request.spec.model_copy(update={"caller": session.caller})
    [(job_id, _)], awaits_host = sending.submit(service, [request._replace(spec=spec)])
    if awaits_host:
        note(NO_HOST_ONLINE)
    try:
        variables = _await_turn(service, job_id, session)
    except KeyboardInterrupt:
        service.cancel(Selection([str(job_id)], owner=request.options.owner))
        note(f"Cancelled job {job_id}.")
        raise
    own = inheritable(os.environ, {})
    env = thread_caps(request.options.threads, own) | for_terminal(own, variables)
    if adapt:
        command, env = adapt(env)
    else:
        command, cards = spec.command, variables[cuda.VISIBLE_DEVICES]
        limit = format_duration(request.options.time or 0)
        note(f"Job {job_id} has {f'GPU {cards}' if cards else 'its cores'} for up to {limit}.")
    status = session.run(command, spec.cwd, env)
    with contextlib.suppress(BrokerError, TimeoutError):
        job: JobRecord = next(service.wait([job_id], _RECORD_TIMEOUT_S))
        if session.was_stopped:
            note(job.ending())
    return status or int(session.was_stopped)


def _await_turn(service: Service, job_id: int, session: terminal.Session) -> dict[str, str]:
    told = False
    while (variables := session.await_turn(_POLL_S)) is None:
        with contextlib.suppress(OutageError):
            job = service.get(job_id)
            if job.ended:
                raise Error(job.ending())
            if job.state == "queued" and not told:
                note(f"Job {job_id} waits its turn: see `vramq why {job_id}`. Ctrl-C cancels it.")
                told = True
    return variables
