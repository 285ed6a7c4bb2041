"""The `submit` command. Its slow imports wait until there is a job to queue."""

import itertools
import os
import shutil
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import click

from vramq.broker.errors import InputError
from vramq.broker.options import OPTIONS, SWEEP_OPTIONS, Options
from vramq.broker.text import printable
from vramq.commands import completion, hints
from vramq.commands.options import job_options, url_option

if TYPE_CHECKING:
    from vramq.broker.settings import Settings
    from vramq.service import Service
    from vramq.service.models import JobRequest
    from vramq.views.submissions import Line, Submitted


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
    from vramq.commands.context import current_settings

    _refuse_subcommand(command)
    settings = current_settings()
    request_id = os.urandom(16).hex()
    is_plain = preset is None and not (wait or follow or dry_run or given["snapshot"])
    if is_plain and _submit_by_shortcut(settings, command, given, request_id, parsable):
        return 0

    from vramq.client import large_submissions, pitfalls, presets
    from vramq.client.autostart import ensure_started
    from vramq.client.job_requests import RequestBuilder
    from vramq.service import Service
    from vramq.views import submissions

    service = Service.connect(settings)
    if preset is not None:
        ensure_started(settings)
        given = presets.applied(service.policy(), preset, given)
        given["label"] += (f"preset={preset}",)
    builder = RequestBuilder(is_local=not settings.is_remote)
    size, requests = builder.stream(command, given)
    parts = large_submissions.parts_of(requests)
    first = next(parts)
    _warn([*builder.warnings, *pitfalls.warnings(first)], command, given)
    if dry_run:
        from vramq.views.why import preview

        forecast = service.preview(first)
        for part in parts:
            service.preview(part)
        print(*map(printable, preview(first, size, forecast)), "Nothing was queued.", sep="\n")
        return 0

    ensure_started(settings)
    if size == len(first):
        done = submissions.Submitted.of(first, service.submit(first, request_id))
    else:
        done = submissions.Submitted(first[0])
        _submit_parts(service, itertools.chain([first], parts), size, done)
    _print(submissions.describe(service, done, parsable, follow))
    if not (wait or follow):
        return 0

    from vramq.commands import logs

    jobs = service.find([*done.ids])
    if follow:
        logs.print_all_logs(service, jobs, follow=True)
    return logs.wait_for(service, jobs, live=not follow)


def _submit_by_shortcut(
    settings: "Settings",
    command: tuple[str, ...],
    given: dict[str, Any],
    request_id: str,
    parsable: bool,
) -> bool:
    """Returns False if the job must be submitted in the usual way, under the same id."""
    from vramq.client import launcher_options
    from vramq.client.autostart import is_started
    from vramq.client.surroundings import Surroundings
    from vramq.commands import shortcut

    is_sweep = any(given[name] not in (None, ()) for name in SWEEP_OPTIONS)
    if is_sweep or settings.is_remote or not is_started(settings):
        return False
    options, here = Options.parse({name: given[name] for name in OPTIONS}), Surroundings()
    words = here.command(command, options)
    spec, environment = here.spec_fields(options) | {"command": words}, here.environment(options)
    # This is a Batch of vramq/service/wire.py.
    job = {"spec": spec, "options": 0, "environment": 0 if environment else None}
    batch = {"jobs": [job], "options": [options], "texts": [environment] if environment else []}
    arguments = {"submit": {"requests": batch, "request_id": request_id}, "parsable": parsable}
    lines = shortcut.ask(settings, "submit", arguments)
    if lines is not None:
        _warn(launcher_options.in_command(words, here.folder(options), options), command, given)
        _print(lines)
    return lines is not None


def _submit_parts(
    service: "Service", parts: "Iterable[Sequence[JobRequest]]", size: int, done: "Submitted"
) -> None:
    from rich.progress import MofNCompleteColumn, Progress

    from vramq.client import large_submissions
    from vramq.commands.styled import console

    terminal = console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(
        *columns, console=terminal, transient=True, disable=not terminal.is_terminal
    ) as bar:
        sending, queuing = (bar.add_task(step, total=size) for step in ("Sending", "Queuing"))

        def on_sent(part: "Sequence[JobRequest]") -> None:
            done.add_jobs(part)
            bar.advance(sending, len(part))

        try:
            for submission in large_submissions.submit(service, parts, on_sent):
                done.add_receipts(submission)
                bar.advance(queuing, len(submission.receipts))
        except KeyboardInterrupt:
            bar.stop()
            click.echo(done.after_interruption(size), err=True)
            raise


def _warn(warnings: list[str], command: tuple[str, ...], given: dict[str, Any]) -> None:
    for warning in warnings:
        click.echo(f"Warning: {printable(warning)}", err=True)
    for warning in hints.submit_warnings(command, given):
        click.echo(warning, err=True)


def _print(lines: "list[Line]") -> None:
    for text, is_remark in lines:
        click.echo(text, err=is_remark)


def _refuse_subcommand(command: tuple[str, ...]) -> None:
    root = click.get_current_context().find_root()
    names = root.command.list_commands(root) if isinstance(root.command, click.Group) else []
    if command and command[0] in names and not shutil.which(command[0]):
        raise InputError(
            f"No program is named {command[0]}. Did you mean `vramq {' '.join(command)}`?"
        )
