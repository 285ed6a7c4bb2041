"""`run`."""

import contextlib
import os
import socket
from typing import Any

import click

from broker.errors import BrokerError, Error, InputError
from broker.jobs import JobRecord
from broker.machine import boot_id
from broker.options import Options
from broker.settings import Settings
from broker.specs import NewJob
from broker.store import Store
from broker.text import quoted
from broker.units import format_duration
from gpu_worker.variables import inheritable, thread_caps
from vramq.client import submitting
from vramq.client.connecting import ensure_started, open_store
from vramq.client.drafting import Drafter
from vramq.client.owning import login
from vramq.client.waiting import until_ended
from vramq.commands import completion, terminal
from vramq.commands.context import current_settings
from vramq.commands.options import resource_options, url_option
from vramq.commands.output import note
from vramq.views import job_views

_LOOK_INTERVAL_S = 1
_RECORD_TIMEOUT_S = 5


@click.command(context_settings={"allow_interspersed_args": False})
@resource_options
@click.option("--time", metavar="DURATION", default="8h", help="Limit on run time.  [default: 8h]")
@click.option("--host", metavar="NAME", help="Which, if this machine has several workers.")
@click.option("--name", metavar="TEXT", help="[default: from the command]")
@click.option("--owner", metavar="NAME", help="[default: your login]")
@click.option("--grace", metavar="DURATION", help="From SIGTERM to SIGKILL.  [default: 30s]")
@click.option("--force", is_flag=True, help="Wait although this host could not run it.")
@click.option("--shell", is_flag=True, help="Run one string through the shell.")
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
    with contextlib.closing(open_store(settings)) as store:
        here = {
            "host": _this_host(store, settings, given["host"]),
            "no_env": True,
            "on_lost": "fail",
        }
    job = Drafter().command(command, Options.parse(given | here))
    return terminal.twinned(lambda lifeline: _run(settings, job, terminal.Session(lifeline)))


def _this_host(store: Store, settings: Settings, wanted: str | None) -> str:
    here = [
        inventory.name
        for inventory, status in store.hosts.inventories()
        if status != "offline"
        and (inventory.hostname, inventory.boot_id) == (socket.gethostname(), boot_id())
    ]
    if wanted and wanted not in here:
        raise InputError(
            f"{quoted(wanted)} is no worker on this machine. Log in there, and run it."
        )
    if not here:
        raise Error("No worker runs on this machine. Log in to a GPU host, or use `submit`.")
    return wanted or (settings.name if settings.name in here else here[0])


def _run(settings: Settings, draft: NewJob, session: terminal.Session) -> int:
    store, spec = open_store(settings), draft.spec.model_copy(update={"caller": session.caller})
    [(job_id, _)] = submitting.submit(settings, store, [draft._replace(spec=spec)], note)
    try:
        variables = _await_turn(store, job_id, session)
    except KeyboardInterrupt:
        store.steering.cancel([store.jobs.get(job_id)], by=login())
        note(f"Cancelled job {job_id}.")
        raise
    cards = variables["CUDA_VISIBLE_DEVICES"]
    limit = format_duration(spec.time_s or 0)
    note(f"Job {job_id} has {f'GPU {cards}' if cards else 'its cores'} for up to {limit}.")
    own = inheritable(os.environ)
    status = session.run(spec.command, spec.cwd, thread_caps(spec.threads, own) | own | variables)
    with contextlib.suppress(BrokerError, TimeoutError):
        job: JobRecord = next(until_ended(store, [job_id], _RECORD_TIMEOUT_S))
        if session.was_stopped:
            note(job_views.ending(job))
    return status or int(session.was_stopped)


def _await_turn(store: Store, job_id: int, session: terminal.Session) -> dict[str, str]:
    told = False
    while (variables := session.await_turn(_LOOK_INTERVAL_S)) is None:
        with contextlib.suppress(BrokerError):
            if (job := store.jobs.get(job_id)).ended:
                raise Error(job_views.ending(job))
            if job.state == "queued" and not told:
                note(f"Job {job_id} waits its turn: see `vramq why {job_id}`. Ctrl-C cancels it.")
                told = True
    return variables
