"""The `submit` command. Its slow imports wait until there is a job to queue."""

import shlex
import shutil
from collections.abc import Iterator
from datetime import datetime
from typing import TYPE_CHECKING, Any

import click

from vramq.broker.errors import InputError
from vramq.broker.options import OPTIONS, SWEEP_OPTIONS
from vramq.broker.text import count, id_ranges, printable
from vramq.commands import completion, hints
from vramq.commands.options import job_options, url_option

if TYPE_CHECKING:
    from vramq.service import Service
    from vramq.service.models import JobRequest, Submission

_SHORTEST_WAIT_TOLD_S = 10


@click.command(context_settings={"allow_interspersed_args": False})
@job_options(*OPTIONS, *SWEEP_OPTIONS)
@click.option("--preset", metavar="NAME", help="Take defaults from this preset of the admin's.")
@click.option("--dry-run", is_flag=True, help="Say where it would run, and queue nothing.")
@click.option("--parsable", is_flag=True, help="Print only the ids.")
@click.option("--wait", is_flag=True, help="Wait, and exit with the job's code.")
@click.option("--follow", is_flag=True, help="Like --wait, and print the job's output.")
@url_option
@click.argument("command", nargs=-1, type=click.UNPROCESSED, shell_complete=completion.programs)
def submit(
    command: tuple[str, ...],
    preset: str | None,
    parsable: bool,
    wait: bool,
    follow: bool,
    dry_run: bool,
    **given: Any,
) -> int:
    """Queue COMMAND, to run with your environment and in your folder.

    Starts a private broker if none is set up.

    \b
    Example:
      submit --vram 8G -- python train.py --lr 3e-4
    """
    from vramq.client import pitfalls, presets
    from vramq.client.autostart import ensure_started
    from vramq.client.job_requests import RequestBuilder
    from vramq.commands.context import current_settings
    from vramq.service import Service

    _refuse_subcommand(command)
    settings = current_settings()
    service = Service.connect(settings)
    if preset is not None:
        ensure_started(settings)
        given = presets.applied(service.policy(), preset, given)
        given["label"] += (f"preset={preset}",)
    builder = RequestBuilder(is_local=not settings.is_remote)
    requests = builder.build(command, given)
    for warning in [*builder.warnings, *pitfalls.warnings(requests)]:
        click.echo(f"Warning: {printable(warning)}", err=True)
    for warning in hints.submit_warnings(command, given):
        click.echo(warning, err=True)
    if dry_run:
        from vramq.views.why import preview

        lines = preview(requests, service.preview(requests))
        print(*map(printable, lines), "Nothing was queued.", sep="\n")
        return 0

    ensure_started(settings)
    submission = service.submit(requests)
    if submission.awaits_host:
        click.echo(hints.NO_HOST_ONLINE, err=True)
    ids = [receipt.id for receipt in submission.receipts]
    message = "\n".join(map(str, ids)) if parsable else _message(requests, submission, follow)
    click.echo(message, err=follow and not parsable)
    dated = [id for id, job in zip(ids, requests, strict=True) if job.options.deadline is not None]
    for warning in _deadline_warnings(service, dated):
        click.echo(warning, err=True)
    if not parsable and (start := _expected_start(service, ids[0])):
        click.echo(start if len(ids) == 1 else f"Job {ids[0]}: {start}", err=True)
    if not (wait or follow):
        return 0

    from vramq.commands import logs

    jobs = service.find(ids)
    if follow:
        logs.print_all_logs(service, jobs, follow=True)
    return logs.wait_for(service, jobs, live=not follow)


def _message(jobs: "list[JobRequest]", submission: "Submission", follow: bool) -> str:
    first_id = submission.receipts[0].id
    new = [receipt.id for receipt in submission.receipts if not receipt.known]
    if jobs[0].params is None:
        hint = "" if follow else f" Follow it: vramq logs -f {first_id}"
        if not new:
            return f"Job {first_id} already has that key, so nothing was queued.{hint}"
        return f"Job {first_id} queued{_describe_request(jobs)}.{hint}"
    text = f"{count(len(new), 'job')} queued"
    if new:
        text += f": {id_ranges(new)}"
    text += f"{_describe_request(jobs)}."
    if len(new) < len(jobs):
        text += f" {len(jobs) - len(new):,} already had their keys."
    groups = {job.options.group or "" for job in jobs}
    if len(groups) == 1:
        text += f" To follow: vramq wait --group {shlex.quote(groups.pop())}"
    return text


def _describe_request(jobs: "list[JobRequest]") -> str:
    """Says what the jobs asked for, if they all asked for the same."""
    from vramq.broker.specs import Request

    request = Request.from_options(jobs[0].options)
    begin = jobs[0].options.begin
    distinct = {id(job.options): job.options for job in jobs}.values()
    if any(Request.from_options(options) != request for options in distinct):
        return ""
    if not begin:
        return f" ({request.describe()})"
    now = datetime.now().astimezone()
    start = begin if isinstance(begin, datetime) else now + begin
    passed = ", which has passed" if start < now else ""
    return f" ({request.describe()}, from {start.astimezone():%Y-%m-%d %H:%M:%S}{passed})"


def _expected_start(service: "Service", job_id: int) -> str | None:
    """Says when a job should start, unless that is now or cannot be estimated."""
    from vramq.views.why import estimated_start

    forecast = service.explain(job_id).forecast
    start = forecast and forecast.has_scheduler and forecast.explanation.start
    if not (forecast and start) or start.at < forecast.now + _SHORTEST_WAIT_TOLD_S:
        return None
    return estimated_start(start.at, forecast.now)


def _deadline_warnings(service: "Service", ids: list[int]) -> Iterator[str]:
    jobs = service.find(ids)
    late = [job.id for job in jobs if job.deadline and job.deadline <= job.submitted_at]
    if late:
        yield f"Warning: the deadline of job {id_ranges(late)} has passed, so it cannot be met."
    risky = {job.id for job in service.at_risk(ids)}.difference(late)
    if risky:
        yield (
            f"Warning: job {id_ranges(risky)} is not expected to meet its deadline, and would then "
            f"be stopped. See `vramq why {min(risky)}`, or give it more time or priority."
        )


def _refuse_subcommand(command: tuple[str, ...]) -> None:
    root = click.get_current_context().find_root()
    names = root.command.list_commands(root) if isinstance(root.command, click.Group) else []
    if command and command[0] in names and not shutil.which(command[0]):
        raise InputError(
            f"No program is named {command[0]}. Did you mean `vramq {' '.join(command)}`?"
        )
