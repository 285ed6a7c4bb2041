"""The commands that change jobs: `cancel`, `retry`, `hold`, `release`, `update` and `place`."""

import click

from vramq.broker.errors import Error
from vramq.broker.jobs import Refusal
from vramq.broker.options import Options
from vramq.broker.text import count
from vramq.commands import completion
from vramq.commands.context import current_service, one_job
from vramq.commands.options import selection_options, url_option
from vramq.commands.output import note
from vramq.service.models import Changes, Selection
from vramq.views import job_views, reasons

_MOST_REFUSALS_SHOWN = 10
_OBSTACLES: dict[Refusal, str] = {
    "warm": "a warm process",
    "dependency_expired": "dependent on a job that has expired",
}
_FIXES: dict[Refusal, str] = {
    "dependency_expired": "Whether that job completed is not known, so submit this one anew.",
    "damaged": "`vramq doctor` says what went wrong.",
}


@click.command()
@selection_options
def cancel(ids: tuple[str, ...], group: str | None, owner: str | None) -> int:
    """Cancel jobs. A running one gets SIGTERM, then SIGKILL after its grace time.

    \b
    Example:
      vramq cancel 3,5-8
    """
    _report(
        "Cancelled", current_service().cancel(Selection(ids, group, owner)), "It had already ended."
    )
    return 0


@click.command()
@selection_options
def retry(ids: tuple[str, ...], group: str | None, owner: str | None) -> int:
    """Queue ended jobs again, under the same ids.

    With --group, only the jobs that failed or timed out are queued.

    \b
    Example:
      vramq retry last
    """
    changes = current_service().retry(Selection(ids, group, owner))
    if not (changes.changed or changes.refused):
        note("No job of that group has failed. Retry cancelled ones by id.")
    return _report(
        "Queued again:",
        changes,
        "Only ended jobs can run again. Warm processes and interactive jobs never can.",
    )


@click.command()
@selection_options
def hold(ids: tuple[str, ...], group: str | None, owner: str | None) -> int:
    """Keep queued jobs from starting until they are released.

    \b
    Example:
      vramq hold --group sweep
    """
    changes = current_service().hold(Selection(ids, group, owner))
    return _report("Holding", changes, "Only a queued job can be held.")


@click.command()
@selection_options
def release(ids: tuple[str, ...], group: str | None, owner: str | None) -> int:
    """Let held jobs start.

    \b
    Example:
      vramq release --group sweep
    """
    changes = current_service().release(Selection(ids, group, owner))
    for job_id in changes.skipped:
        note(f"Job {job_id} was not held.")
    return _report("Released", changes, "`vramq retry` runs it again.")


@click.command()
@selection_options
@click.option("--priority", metavar="1..5", required=True, help="5 is the most urgent.")
def update(ids: tuple[str, ...], group: str | None, owner: str | None, priority: str) -> int:
    """Change the priority of jobs that have not ended.

    \b
    Example:
      vramq update 7 --priority 5
    """
    level = Options.parse({"priority": priority}).priority
    changes = current_service().update(Selection(ids, group, owner), level)
    return _report(f"Priority {level} for", changes, "`vramq retry` it first.")


@click.command()
@click.argument("id", shell_complete=completion.job_ids)
@click.argument("where", metavar="HOST[:GPU,...]", shell_complete=completion.hosts)
@click.option("--owner", metavar="NAME", help="Whose job it is.  [default: you]")
@url_option
def place(id: str, where: str, owner: str | None) -> None:
    """Start a queued job on that host or those cards now, ahead of the queue, if there is room.

    \b
    Example:
      vramq place 7 lab-a:1
    """
    service = current_service()
    job = one_job(service, id)
    request, member, obstacles = service.place(job.id, where, owner)
    if member is None:
        why = " ".join(reasons.sentences(obstacles))
        raise Error(f"Job {job.id} needs {request.describe()}, and does not fit {where}. {why}")
    print(f"Job {job.id} is starting on {job_views.where(member, mark='')}.")


def _report(verb: str, changes: Changes, fix: str) -> int:
    """Prints what was done and what was refused. Returns the exit status."""
    done, refused = changes.changed, list(changes.refused.items())
    if done or not refused:
        print(f"{verb} job {done[0]}." if len(done) == 1 else f"{verb} {count(len(done), 'job')}.")
    for job_id, refusal in refused[:_MOST_REFUSALS_SHOWN]:
        obstacle = _OBSTACLES.get(refusal, refusal)
        note(f"Job {job_id} is {obstacle}, and was left as it is. {_FIXES.get(refusal, fix)}")
    if len(refused) > _MOST_REFUSALS_SHOWN:
        note(f"The same goes for {count(len(refused) - _MOST_REFUSALS_SHOWN, 'more job')}.")
    return 1 if refused else 0
