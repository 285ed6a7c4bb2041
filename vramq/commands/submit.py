"""The `submit` command. Its slow imports wait until there is a job to queue, so --help is quick."""

import itertools
import shutil
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from vramq.broker.config.options import OPTIONS, SWEEP_OPTIONS
from vramq.broker.errors import InputError
from vramq.broker.text import printable
from vramq.commands import completion, hints
from vramq.commands.flags import acting_options, job_options, wants_json

if TYPE_CHECKING:
    from vramq.service.models import JobRequest


@click.command(context_settings={"allow_interspersed_args": False})
@job_options(*OPTIONS, *SWEEP_OPTIONS)
@click.option("--preset", metavar="NAME", help="Take defaults from this preset of the admin's.")
@click.option("--dry-run", is_flag=True, help="Say where it would run, and queue nothing.")
@click.option("--parsable", is_flag=True, help="Print only the ids.")
@click.option("--wait", is_flag=True, help="Wait, and exit with the job's code.")
@click.option("--follow", is_flag=True, help="Like --wait, and print the job's output.")
@acting_options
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
    from vramq.commands.output import answer
    from vramq.commands.progress_bars import ProgressBars
    from vramq.service import Service
    from vramq.submission import job_requests, pitfalls, sending
    from vramq.submission.autostart import ensure_started
    from vramq.submission.job_requests import RequestBuilder
    from vramq.views import submissions

    _refuse_subcommand(command)
    if wants_json() and (follow or parsable):
        raise InputError("--json needs stdout for itself. Leave out --follow and --parsable.")
    settings = current_settings()
    service = Service.connect(settings)
    if preset is not None:
        ensure_started(settings)
        given = job_requests.with_preset(service.policy(), preset, given)
        given["label"] += (f"preset={preset}",)
    builder = RequestBuilder(is_local=not settings.is_remote)
    size, requests = builder.stream(command, given)
    rest = iter(requests)
    first = next(sending.parts_of(rest))
    _warn([*builder.warnings, *pitfalls.warnings(first)], command, given)
    if dry_run:
        from vramq.views.why import preview

        forecast = service.preview(first)
        for part in sending.parts_of(rest):
            service.preview(part)
        lines = preview(first, size, forecast)
        answer({"ids": [], "preview": lines}, *lines, "Nothing was queued.")
        return 0

    ensure_started(settings)
    done = submissions.Submitted(first[0])
    counts: Counter[str] = Counter()
    with ProgressBars() as bars:

        def advance(step: str, jobs: int) -> None:
            counts[step] += jobs
            if size > len(first):
                bars.show_jobs(step, counts[step], size)

        def on_sent(part: "Sequence[JobRequest]") -> None:
            done.add_jobs(part)
            advance("Sending", len(part))

        try:
            jobs_to_send = itertools.chain(first, rest)
            for step in sending.in_steps(service, jobs_to_send, on_sent, bars.show_bytes):
                done.add_receipts(step)
                advance("Queuing", len(step.receipts))
        except KeyboardInterrupt:
            if size > len(first):
                click.echo(done.after_interruption(size), err=True)
            raise
    for text, is_remark in submissions.describe(service, done, parsable, follow):
        if is_remark or not wants_json():
            click.echo(text, err=is_remark)
    if wants_json():
        answer({"ids": [*done.ids]})
    if not (wait or follow):
        return 0

    from vramq.commands.follow import print_all_logs, wait_for

    jobs = service.find([*done.ids])
    if follow:
        print_all_logs(service, jobs, follow=True)
    return wait_for(service, jobs, live=not follow)


def _warn(warnings: list[str], command: tuple[str, ...], given: dict[str, Any]) -> None:
    for warning in warnings:
        click.echo(f"Warning: {printable(warning)}", err=True)
    for warning in hints.submit_warnings(command, given):
        click.echo(warning, err=True)


def _refuse_subcommand(command: tuple[str, ...]) -> None:
    root = click.get_current_context().find_root()
    names = root.command.list_commands(root) if isinstance(root.command, click.Group) else []
    if command and command[0] in names and not shutil.which(command[0]):
        raise InputError(
            f"No program is named {command[0]}. Did you mean `vramq {' '.join(command)}`?"
        )
