"""`submit`. What is heavy is imported only once there is a job to queue."""

import shlex
import shutil
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

import click

from broker.errors import InputError
from broker.text import count, id_ranges, printable
from vramq.commands import completion, hints
from vramq.commands.options import resource_options, url_option

if TYPE_CHECKING:
    from broker.specs import NewJob
    from broker.store.submissions import Receipt


@click.command(context_settings={"allow_interspersed_args": False})
@resource_options
@click.option("--time", metavar="DURATION", help="Limit on run time, like 90s, 1h30m or 2d.")
@click.option("--deadline", metavar="WHEN", help="It must have ended by then, like 8h.")
@click.option("--preemptible", is_flag=True, help="It may be stopped and requeued for urgent work.")
@click.option("--require", metavar="K=V", multiple=True, help="Only on hosts that offer this.")
@click.option("--host", metavar="NAME", help="Only on this host.", shell_complete=completion.hosts)
@click.option("--name", metavar="TEXT", help="[default: from the command]")
@click.option("--owner", metavar="NAME", help="[default: your login]")
@click.option("--group", metavar="NAME", help="A label to list, wait for and cancel jobs by.")
@click.option("--key", metavar="TEXT", help="The same key again returns the first job.")
@click.option("--retries", metavar="N", help="Runs again after failing.  [default: 0]")
@click.option("--retry-oom/--no-retry-oom", default=None, help="Out of VRAM, run again with more.")
@click.option("--enforce", is_flag=True, help="Stop it when it passes its VRAM.")
@click.option("--stall", metavar="DURATION", help="Stop it when it does nothing for so long.")
@click.option(
    "--on-lost",
    metavar="WHAT",
    help="If its host is lost: requeue, wait or fail.",
    shell_complete=completion.words("requeue", "wait", "fail"),
)
@click.option("--begin", metavar="WHEN", help="Not before then, like 2h or 2030-01-31T18:00.")
@click.option(
    "--after",
    metavar="IDS",
    multiple=True,
    help="Once those, or a group, completed.",
    shell_complete=completion.job_ids,
)
@click.option(
    "--after-any",
    metavar="IDS",
    multiple=True,
    help="Once those have ended in any way.",
    shell_complete=completion.job_ids,
)
@click.option("--array", metavar="0-15%4", help="A job for each {index}; 4 run at once.")
@click.option("--param", metavar="lr=1,2", multiple=True, help="A job for each value of {lr}.")
@click.option(
    "--file",
    metavar="FILE",
    help="A job for each row of a table, or each line. - is stdin.",
    shell_complete=completion.paths,
)
@click.option("--max-running", metavar="N", help="Of its group or sweep, at once.")
@click.option("--nodes", metavar="N", help="A gang: the same on each of N hosts, all or nothing.")
@click.option("--shard-layers", metavar="N", help="Split a model of N layers over cards.")
@click.option("--model-size", metavar="SIZE", help="The VRAM that all its layers take.")
@click.option("--model", metavar="NAME", help="Prefer hosts that hold this model.")
@click.option("--prepare", metavar="COMMAND", help="Run this first, on every host of the job.")
@click.option("--snapshot", is_flag=True, help="Run the code as it is now.")
@click.option("--grace", metavar="DURATION", help="From SIGTERM to SIGKILL.  [default: 30s]")
@click.option("--env", metavar="K=V", multiple=True, help="Set a variable for the job.")
@click.option("--no-env", is_flag=True, help="Do not pass on your environment.")
@click.option(
    "--cwd", metavar="DIR", help="Run there.  [default: here]", shell_complete=completion.folders
)
@click.option("--shell", is_flag=True, help="Run one string through the shell.")
@click.option("--force", is_flag=True, help="Queue it although no known host could run it.")
@click.option("--dry-run", is_flag=True, help="Say where it would run, and queue nothing.")
@click.option("--parsable", is_flag=True, help="Print only the ids.")
@click.option("--wait", is_flag=True, help="Wait, and exit with the job's code.")
@click.option("--follow", is_flag=True, help="The same, with the job's output.")
@url_option
@click.argument("command", nargs=-1, type=click.UNPROCESSED, shell_complete=completion.programs)
def submit(
    command: tuple[str, ...], parsable: bool, wait: bool, follow: bool, dry_run: bool, **given: Any
) -> int:
    """Queue COMMAND, to run with your environment and in your folder.

    Starts a private broker if none is set up.

    \b
    Example:
      submit --vram 8G -- python train.py --lr 3e-4
    """
    from vramq.client import pitfalls, submitting, sweeping
    from vramq.client.connecting import open_store
    from vramq.client.drafting import Drafter
    from vramq.commands.context import current_settings

    _refuse_subcommand(command)
    drafter = Drafter()
    drafts = sweeping.draft(drafter, command, given)
    for warning in [*drafter.warnings, *pitfalls.warnings(drafts)]:
        click.echo(f"Warning: {printable(warning)}", err=True)
    for warning in hints.submit_warnings(command, given):
        click.echo(warning, err=True)
    settings = current_settings()
    store = open_store(settings)
    if dry_run:
        from vramq.views import reasons

        submitting.check(store, submitting.with_dependencies(store, drafts))
        print(*map(printable, reasons.preview(store, drafts)), "Nothing was queued.", sep="\n")
        return 0
    receipts = submitting.submit(settings, store, drafts, lambda text: click.echo(text, err=True))
    ids = [receipt.id for receipt in receipts]
    message = "\n".join(map(str, ids)) if parsable else _message(drafts, receipts, follow)
    click.echo(message, err=follow and not parsable)
    if dated := [id for id, job in zip(ids, drafts, strict=True) if job.deadline is not None]:
        from vramq.views import risks

        for warning in risks.warnings(store, store.jobs.get_all(dated)):
            click.echo(warning, err=True)
    if not (wait or follow):
        return 0

    from vramq.commands import following

    jobs = store.jobs.get_all(ids)
    if follow:
        following.print_all_logs(store, jobs, follow=True)
    return following.wait_for(store, jobs, live=not follow)


def _message(drafts: "list[NewJob]", receipts: "list[Receipt]", follow: bool) -> str:
    job, new = drafts[0], [receipt.id for receipt in receipts if not receipt.known]
    alike = all(each.shape.request == job.shape.request for each in drafts)
    terms = f" ({job.shape.request.describe()}{_start(job.begin)})" * alike
    if job.params is None:
        hint = f" Follow it: vramq logs -f {receipts[0].id}" * (not follow)
        if not new:
            return f"Job {receipts[0].id} already has that key, so nothing was queued.{hint}"
        return f"Job {new[0]} queued{terms}.{hint}"
    groups = {each.group or "" for each in drafts}
    hint = f" To follow: vramq wait --group {shlex.quote(groups.pop())}" if len(groups) == 1 else ""
    known = f" {len(receipts) - len(new):,} already had their keys." * (len(new) < len(receipts))
    return (
        f"{count(len(new), 'job')} queued{f': {id_ranges(new)}' * bool(new)}{terms}.{known}{hint}"
    )


def _start(begin: datetime | timedelta | None) -> str:
    if not begin:
        return ""
    now = datetime.now().astimezone()
    start = begin if isinstance(begin, datetime) else now + begin
    return f", from {start.astimezone():%Y-%m-%d %H:%M:%S}" + (", which has passed" * (start < now))


def _refuse_subcommand(command: tuple[str, ...]) -> None:
    root = click.get_current_context().find_root()
    names = root.command.list_commands(root) if isinstance(root.command, click.Group) else []
    if command and command[0] in names and not shutil.which(command[0]):
        raise InputError(
            f"No program is named {command[0]}. Did you mean `vramq {' '.join(command)}`?"
        )
