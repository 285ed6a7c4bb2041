"""The commands that follow jobs: `logs` and `wait`."""

import contextlib
import sys
from collections.abc import Iterator, Sequence

import click

from vramq.broker.errors import Error, InputError
from vramq.broker.model.jobs import JobRecord
from vramq.broker.text import count, printable
from vramq.broker.units import parse_duration
from vramq.commands.context import current_service
from vramq.commands.flags import json_option, selection_options
from vramq.commands.ls import as_listed
from vramq.commands.output import note, print_json
from vramq.commands.reports import warn_of_changes
from vramq.commands.wait_bars import watched
from vramq.service import Service
from vramq.service.models import Selection


class _TimeIsUpError(Error):
    # This is the status of timeout(1), so that a script can tell it from a job's failure.
    exit_status = 124


@click.command()
@selection_options
@click.option("-f", "--follow", is_flag=True, help="Go on until the job has ended.")
@click.option("--attempt", type=click.IntRange(min=1), metavar="N", help="Print only attempt N.")
@click.option("--tail", type=click.IntRange(min=0), metavar="N", help="Print the last N lines.")
def logs(
    ids: tuple[str, ...],
    group: str | None,
    owner: str | None,
    follow: bool,
    attempt: int | None,
    tail: int | None,
) -> None:
    """Print the output of a job, or of several in turn, with stdout and stderr together.

    \b
    Example:
      vramq logs -f last
    """
    service = current_service()
    job, *others = service.select(Selection(ids, group, owner))
    if others or group:
        print_all_logs(service, [job, *others], follow=follow, attempt=attempt, tail=tail)
        return
    if attempt and attempt > len(job.attempts):
        raise InputError(
            f"Job {job.id} has had {count(len(job.attempts), 'attempt')}. "
            "Give a lower --attempt, or leave it out."
        )
    if not job.attempts and not job.ended:
        note(f"Job {job.id} has not started yet.")
    job = print_logs(service, job, follow=follow, attempt=attempt, tail=tail)
    if job.ended and job.state != "complete" and not attempt:
        note(job.ending())


def print_all_logs(
    service: Service,
    jobs: Sequence[JobRecord],
    *,
    follow: bool,
    attempt: int | None = None,
    tail: int | None = None,
) -> None:
    for job in jobs:
        if len(jobs) > 1:
            params = "".join(f" {name}={value}" for name, value in (job.params or {}).items())
            print(printable(f"==> job {job.id}{params} <=="), flush=True)
        print_logs(service, job, follow=follow, attempt=attempt, tail=tail)


def print_logs(
    service: Service,
    job: JobRecord,
    *,
    follow: bool,
    attempt: int | None = None,
    tail: int | None = None,
) -> JobRecord:
    """Prints a job's output. Returns the job, read again if the output was followed."""
    with _jobs_outlive_ctrl_c([job]):
        for chunk in service.logs(job.id, note=note, follow=follow, attempt=attempt, tail=tail):
            sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()
    return service.get(job.id) if follow else job


@click.command()
@selection_options
@click.option("--timeout", metavar="DURATION", help="Give up after this long, and exit with 124.")
@json_option
def wait(
    ids: tuple[str, ...], group: str | None, owner: str | None, timeout: str | None, as_json: bool
) -> int:
    """Wait for jobs to end. Exits with 0 if all completed, and for one job with its code.

    \b
    Example:
      vramq wait 3,5-8
    """
    seconds = None if timeout is None else parse_duration(timeout)
    service = current_service()
    jobs = service.select(Selection(ids, group, owner))
    status = wait_for(service, jobs, timeout=seconds, live=not as_json)
    if as_json:
        print_json(as_listed(service.find([job.id for job in jobs])))
    return status


def wait_for(
    service: Service, jobs: Sequence[JobRecord], *, timeout: float | None = None, live: bool = True
) -> int:
    """Waits for the jobs, reports how they ended, and returns the exit status."""
    live = live and sys.stderr.isatty()
    unsuccessful, changed = [], []
    with _jobs_outlive_ctrl_c(jobs), watched(service, jobs) if live else contextlib.nullcontext():
        try:
            ids = [job.id for job in jobs]
            for job in service.wait(ids, timeout, note):
                if job.state != "complete":
                    unsuccessful.append(job)
                if job.changed_code:
                    changed.append(job)
                if not live:
                    note(job.ending())
        except TimeoutError as error:
            raise _TimeIsUpError(str(error)) from None
    if live:
        for job in unsuccessful:
            note(job.ending())
    warn_of_changes(sorted(changed, key=lambda job: job.id))
    if len(jobs) == 1 and unsuccessful:
        return unsuccessful[0].exit_code or 1
    return 1 if unsuccessful else 0


@contextlib.contextmanager
def _jobs_outlive_ctrl_c(jobs: Sequence[JobRecord]) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        if len(jobs) > 1:
            note("The jobs go on. `vramq cancel` stops them.")
        elif not jobs[0].ended:
            note(f"Job {jobs[0].id} goes on. To stop it: vramq cancel {jobs[0].id}")
        raise
