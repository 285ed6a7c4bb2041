"""`ls` and `show`."""

import shlex
from typing import Any

import click

from broker.errors import InputError, suggestion
from broker.jobs import ACTIVE_STATES, FINAL_STATES, STATES, Attempt, JobRecord, State, moment
from broker.specs import Spec
from broker.store import Store
from broker.text import count, quoted
from broker.units import format_duration, format_percent, format_size
from vramq.client.drafting import login
from vramq.commands import job_views
from vramq.commands.context import current_store
from vramq.commands.options import json_option, url_option
from vramq.commands.output import note, print_fields, print_json, print_table
from vramq.commands.selecting import select_one

_QUEUED_SHOWN = 100
_ENDED_SHOWN = 20


@click.command()
@click.option("-a", "--all", "everything", is_flag=True, help="Every job that is kept.")
@click.option("--state", "states", metavar="STATE", multiple=True, help="Only in this state.")
@click.option("--owner", metavar="NAME", help="Only this person's.")
@click.option("--group", metavar="NAME", help="Only this group of yours, or of --owner's.")
@json_option
@url_option
def ls(
    everything: bool, states: tuple[str, ...], owner: str | None, group: str | None, as_json: bool
) -> None:
    """List the running jobs, the first queued ones, and the last to end.

    With a filter, list all that match.

    \b
    Example:
      vramq ls --state failed
    """
    wanted = _states(states)
    store = current_store()
    if group is not None:
        jobs = store.jobs.find(store.jobs.in_group(owner or login(), group))
    elif everything or states or owner:
        jobs = store.jobs.find(store.jobs.in_states(wanted))
    else:
        jobs = _current(store)
    jobs = [job for job in jobs if job.state in wanted and owner in (None, job.owner)]

    filtered = states or owner or group
    if as_json:
        print_json([job.info().model_dump(mode="json") for job in jobs])
    elif jobs:
        now = store.connection.now()
        rows = (job_views.row(job, now) for job in jobs)
        print_table(job_views.HEADERS, rows, job_views.caption(jobs))
    else:
        print("No job matches." if filtered else "No jobs. Queue one: submit -- python train.py")
    if (
        not (filtered or everything)
        and (hidden := sum(store.jobs.counts().values()) - len(jobs)) > 0
    ):
        note(f"{count(hidden, 'more job')}: vramq ls --all")


def _states(words: tuple[str, ...]) -> list[State]:
    names = {name for word in words for name in word.split(",")}
    for name in names.difference(STATES):
        raise InputError(f"state: {quoted(name)} is unknown. {suggestion(name, STATES)}")
    return [state for state in STATES if state in names or not names]


def _current(store: Store) -> list[JobRecord]:
    # Read in the order that jobs move in, so that none slips between two reads.
    ids = {
        *store.jobs.in_states(["queued"], _QUEUED_SHOWN),
        *store.jobs.in_states(ACTIVE_STATES),
        *store.jobs.in_states(FINAL_STATES, _ENDED_SHOWN),
    }
    jobs = store.jobs.find(sorted(ids))
    ended = sorted((job for job in jobs if job.ended), key=lambda job: job.finished_at or 0)
    older = {job.id for job in ended[:-_ENDED_SHOWN]}
    return [job for job in jobs if job.id not in older]


@click.command()
@click.argument("id")
@json_option
@url_option
def show(id: str, as_json: bool) -> None:
    """Show one job, with what it runs and each attempt.

    \b
    Example:
      vramq show last
    """
    store = current_store()
    job = select_one(store, id)
    spec = store.jobs.spec(job.id)
    if as_json:
        command = None if spec.call else spec.command
        print_json(job.info().model_dump(mode="json") | {"command": command, "cwd": spec.cwd})
    else:
        print_fields(_fields(job, spec, store.connection.now()))


def _fields(job: JobRecord, spec: Spec, now: int) -> dict[str, Any]:
    info, request = job.info(), job.shape.request
    member = job.attempts[-1].members[0] if job.attempts else None
    seconds = job_views.run_time(job, now)
    asked = [
        request.describe(),
        request.gpu_type and f"type {request.gpu_type}",
        request.millicores and f"{request.millicores / 1000:g} CPU",
        request.mem_mb and f"{format_size(request.mem_mb)} of RAM",
        request.host and f"host {request.host}",
        *(f"{key}={value}" for key, value in request.require.items()),
        request.time_s and f"at most {format_duration(request.time_s)}",
    ]
    progress = (
        None
        if info.progress is None
        else f"{format_percent(info.progress)} {info.progress_message or ''}"
    )
    return {
        "Job": job.id,
        "Name": job.name,
        "State": job.state,
        "Reason": info.reason,
        "Exit code": job.exit_code,
        "Progress": progress,
        "Owner": job.owner,
        "Group": job.group,
        "Priority": job.priority,
        "Function" if spec.call else "Command": (
            spec.call.function if spec.call else shlex.join(spec.command)
        ),
        "Folder": spec.cwd,
        "Asked": ", ".join(str(part) for part in asked if part),
        "Booked": info.vram_mb and format_size(info.vram_mb) + " per GPU",
        "Peak": info.peak_vram_mb and format_size(info.peak_vram_mb),
        "Submitted": _local(job.submitted_at),
        "Run time": None if seconds is None else format_duration(seconds),
        "Finished": job.finished_at and _local(job.finished_at),
        "Pid": member.pid if member and member.phase == "claimed" else None,
        "Log": member and member.log,
        "Placement": job.attempts[-1].rationale if job.attempts else None,
    } | {f"Attempt {attempt.number}": _attempt(attempt) for attempt in job.attempts}


def _attempt(attempt: Attempt) -> str:
    member = attempt.members[0]
    place = job_views.where(member).replace("*", " (simulated)")
    start = f", started {_local(attempt.started_at)}" if attempt.started_at else ""
    end = f", {attempt.reason or 'completed'}" if attempt.finished_at else ""
    return place + start + end


def _local(ms: int) -> str:
    return f"{moment(ms).astimezone():%Y-%m-%d %H:%M:%S %Z}"
