"""The `run` command, which gets a job, and runs its command in the terminal."""

import contextlib
import os
import secrets
import signal
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import click

from vramq.broker.config.options import ANY_HOST, Options
from vramq.broker.config.settings import Settings
from vramq.broker.errors import BrokerError, Error, OutageError
from vramq.broker.host import cuda
from vramq.broker.model.hosts import Host
from vramq.broker.model.jobs import JobRecord
from vramq.broker.model.specs import Caller
from vramq.broker.units import format_duration
from vramq.commands import attach, completion, ssh, terminal
from vramq.commands.context import current_settings
from vramq.commands.flags import acting_options, job_options
from vramq.commands.output import note
from vramq.commands.progress_bars import ProgressBars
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
_UNSTARTED = 126
_RECORD_TIMEOUT_S = 5


@click.command(context_settings={"allow_interspersed_args": False})
@job_options("vram", "gpus", "priority", "cpus", "mem", "gpu_type")
@click.option(
    "--time", metavar="DURATION", help="Limit on run time.  [default: 8h, or the queue's]"
)
@click.option(
    "--host", metavar="NAME", help="That host, or `any`.  [default: this one, or else any]"
)
@job_options("name", "owner", "grace", "force", "shell", "port", "cwd", "upload", "image")
@acting_options
@click.argument("command", nargs=-1, type=click.UNPROCESSED, shell_complete=completion.programs)
def run(command: tuple[str, ...], **given: Any) -> int:
    """Wait for a card, and run COMMAND, or your shell, in this terminal.

    Another host is reached with ssh.

    \b
    Example:
      vramq run --vram 10G -- bash
    """
    settings = current_settings()
    Options.parse(given, is_local=not settings.is_remote)
    ensure_started(settings)
    return run_job(settings, command, given)


def run_job(
    settings: Settings, command: Sequence[str], given: Mapping[str, Any], adapt: Adapt | None = None
) -> int:
    """Returns the command's exit status. With `adapt`, the job's start is not announced."""
    with contextlib.closing(Service.connect(settings)) as service:
        policy = service.policy()
        usual_s = policy.default_time or min(_USUAL_TIME_S, policy.max_time or _USUAL_TIME_S)
        here = [host.name for host in service.hosts() if is_here(host)]
    here.sort(key=lambda name: name != settings.name)
    host = given["host"] or next(iter(here), None)
    given = {
        **given,
        "time": timedelta(seconds=usual_s) if given["time"] is None else given["time"],
        "host": None if host == ANY_HOST else host,
        "on_lost": "fail",
    }
    if host not in here or given.get("upload") or given.get("image"):
        if adapt:
            raise Error("That needs a worker on this machine. Log in to a GPU host, or use sbatch.")
        return _run_inside(settings, command, given)
    command = command or [os.environ.get("SHELL") or "sh"]
    job = RequestBuilder().command(command, Options.parse({**given, "no_env": True}))
    return terminal.run_in_watched_child(
        lambda lifeline: _run(settings, job, terminal.Session(lifeline), adapt)
    )


def is_here(host: Host) -> bool:
    return host.status != "offline" and ssh.is_this_machine(host.inventory)


def _run_inside(settings: Settings, command: Sequence[str], given: Mapping[str, Any]) -> int:
    """Submits a job that waits for us, and then enters it as `exec` does."""
    service, is_local = Service.connect(settings), not settings.is_remote
    options = Options.parse({**given, "no_env": not is_local}, is_local=is_local)
    request = RequestBuilder(is_local=is_local).command(command or ["sh"], options)
    caller = Caller(socket=f"vramq-run-{secrets.token_hex(16)}")
    request = request._replace(spec=request.spec.model_copy(update={"caller": caller}))
    with ProgressBars() as bars:
        requests = [*sending.with_uploads(service, [request], bars.show_bytes)]
    job_id = _submit(service, requests[0])
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        return _enter(service, job_id, request, request.spec.command if command else [])
    except KeyboardInterrupt:
        note(f"Cancelled job {job_id}.")
        raise
    finally:
        with contextlib.suppress(BrokerError):
            service.cancel(Selection([str(job_id)], owner=options.owner))


def _enter(service: Service, job_id: int, request: JobRequest, command: Sequence[str]) -> int:
    def has_failed() -> bool:
        """Tells whether the job has ended other than by the end of our command."""
        with contextlib.suppress(BrokerError):
            job = service.get(job_id)
            return job.ended and (job.attempts[-1].cause != "exited" or job.exit_code == _UNSTARTED)
        return False

    location = ssh.await_start(service, job_id, request.options.owner, _waits(job_id))
    limit = format_duration(request.options.time or 0)
    note(f"Job {job_id} runs on {location.host.name} for up to {limit}.")
    address = attach.ABSTRACT + (request.spec.caller.socket if request.spec.caller else "")
    try:
        status = ssh.enter(location, address, command, has_failed)
    except attach.GoneError:
        status = 1
    with contextlib.suppress(BrokerError, TimeoutError):
        job = next(service.wait([job_id], 0 if status == ssh.FAILED else _RECORD_TIMEOUT_S))
        if has_failed():
            note(job.ending())
            return status or 1
    return status


def _submit(service: Service, request: JobRequest) -> int:
    [(job_id, _)], awaits_host = sending.submit(service, [request])
    if awaits_host:
        note(NO_HOST_ONLINE)
    return job_id


def _waits(job_id: int) -> str:
    return f"Job {job_id} waits its turn: see `vramq why {job_id}`. Ctrl-C cancels it."


def _run(
    settings: Settings, request: JobRequest, session: terminal.Session, adapt: Adapt | None
) -> int:
    service = Service.connect(settings)
    spec = request.spec.model_copy(update={"caller": session.caller})
    job_id = _submit(service, request._replace(spec=spec))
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
                note(_waits(job_id))
                told = True
    return variables
