"""The commands that change jobs: `cancel`, `retry`, `hold`, `update` and their like."""

import click

from vramq.broker.errors import Error, InputError
from vramq.broker.text import count
from vramq.commands import completion
from vramq.commands.context import current_service, one_job
from vramq.commands.flags import (
    acting_options,
    answer_option,
    change_options,
    owner_option,
    selection_options,
    wants_json,
    yes_option,
)
from vramq.commands.ls import state_option
from vramq.commands.output import answer, confirm, note
from vramq.service import selection
from vramq.service.changes import describe_refusal
from vramq.service.models import Changes, Selection, Update
from vramq.views import job_views, reasons

_MOST_REFUSALS_SHOWN = 10


@click.command()
@selection_options
@click.option("--all", "is_all", is_flag=True, help="Every job of yours that has not ended.")
@state_option
@answer_option
def cancel(
    ids: tuple[str, ...],
    group: str | None,
    owner: str | None,
    is_all: bool,
    states: tuple[str, ...],
) -> int:
    """Cancel jobs. A running one gets SIGTERM, then SIGKILL after its grace time.

    \b
    Examples:
      vramq cancel 3,5-8
      vramq cancel --all --state queued
    """
    jobs = Selection(ids, group, owner, is_all, selection.parse_states(states))
    if not (ids or group or is_all):
        raise InputError("Say which jobs: 7, 3,5-8, last, --group NAME, or --all.")
    changes = current_service().cancel(jobs)
    if states and not (changes.changed or changes.refused):
        note("No job that could be cancelled is in that state. See `vramq ls`.")
    _report("cancel", "Cancelled", changes)
    # Jobs that had started are cancelled last.
    for job in current_service().find(changes.changed[-_MOST_REFUSALS_SHOWN:]):
        if job.left_running_on:
            note(job.ending())
    return 0


@click.command()
@selection_options
@answer_option
def prune(ids: tuple[str, ...], group: str | None, owner: str | None) -> int:
    """Stop trials that go nowhere, as `cancel` does. They end as complete, and marked as pruned.

    \b
    Example:
      vramq prune 3,5-8
    """
    return _report("prune", "Pruned", current_service().prune(Selection(ids, group, owner)))


@click.command()
@selection_options
@change_options
@answer_option
def retry(ids: tuple[str, ...], group: str | None, owner: str | None, **given: str | None) -> int:
    """Queue ended jobs again, under the same ids, and with any new resources that you give.

    With --group, it takes the jobs that failed, timed out, or lost a dependency.

    \b
    Examples:
      vramq retry last
      vramq retry --group sweep --vram 16G
    """
    changes = current_service().retry(Selection(ids, group, owner), Update.parse(given))
    if not (changes.changed or changes.refused):
        note("No job of that group has failed. Retry cancelled ones by id.")
    return _report("retry", "Queued again:", changes)


@click.command()
@selection_options
@answer_option
def requeue(ids: tuple[str, ...], group: str | None, owner: str | None) -> int:
    """Stop running jobs as `cancel` does, and queue them again under the same ids.

    A job that has not started stays in the queue.

    \b
    Example:
      vramq requeue 7
    """
    changes = current_service().requeue(Selection(ids, group, owner))
    return _report("requeue", "Requeued", changes)


@click.command()
@click.argument("name", metavar="SIGNAL")
@selection_options
@answer_option
def signal(name: str, ids: tuple[str, ...], group: str | None, owner: str | None) -> int:
    """Send a signal to those processes of running jobs that handle it.

    \b
    Example:
      vramq signal USR1 7
    """
    changes = current_service().signal(Selection(ids, group, owner), name)
    return _report("signal", "Signalled", changes)


@click.command()
@selection_options
@answer_option
def hold(ids: tuple[str, ...], group: str | None, owner: str | None) -> int:
    """Keep queued jobs from starting until they are released.

    \b
    Example:
      vramq hold --group sweep
    """
    changes = current_service().hold(Selection(ids, group, owner))
    return _report("hold", "Holding", changes)


@click.command()
@selection_options
@click.option("--restored", is_flag=True, help="Every job that a restore has held.")
@yes_option
@answer_option
def release(
    ids: tuple[str, ...], group: str | None, owner: str | None, restored: bool, yes: bool
) -> int:
    """Let held jobs start.

    \b
    Example:
      vramq release --group sweep
    """
    if restored and (ids or group or owner):
        raise InputError("--restored means every such job. Leave out the ids, --group and --owner.")
    if restored and not yes:
        confirm(
            "This starts the jobs that were unfinished in the backup, also those that have ended "
            "or been cancelled since. The queue cannot wait for a host that joined after the "
            "backup, so join any such host first, or its running jobs start a second time."
        )
    service = current_service()
    changes = (
        service.release_restored() if restored else service.release(Selection(ids, group, owner))
    )
    for job_id in changes.skipped:
        note(f"Job {job_id} was not held.")
    return _report("release", "Released", changes)


@click.command()
@selection_options
@answer_option
def rm(ids: tuple[str, ...], group: str | None, owner: str | None) -> int:
    """Remove ended jobs, with their logs, results and uploads. `usage` still counts them.

    \b
    Examples:
      vramq rm 3,5-8
      vramq rm --group sweep
    """
    return _report("rm", "Removed", current_service().remove(Selection(ids, group, owner)))


@click.command()
@selection_options
@change_options
@answer_option
def update(ids: tuple[str, ...], group: str | None, owner: str | None, **given: str | None) -> int:
    """Change the resources of queued jobs, or the time limit, deadline or priority of running ones.

    \b
    Examples:
      vramq update 7 --priority 5
      vramq update last --time 12h
    """
    new = Update.parse(given)
    changes = current_service().update(Selection(ids, group, owner), new)
    verb = f"Priority {new.options.priority} for" if new.names == ["priority"] else "Updated"
    return _report("update", verb, changes)


@click.command()
@click.argument("id", shell_complete=completion.job_ids)
@click.argument("where", metavar="HOST[:GPU,...]", shell_complete=completion.hosts)
@owner_option
@acting_options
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
    cards = job_views.where(member, mark="")
    answer({"id": job.id, "where": cards}, f"Job {job.id} is starting on {cards}.")


def _report(operation: str, verb: str, changes: Changes) -> int:
    """Prints what was done and what was refused. Returns the exit status."""
    done, refused = changes.changed, list(changes.refused.items())
    if wants_json():
        why = {job_id: describe_refusal(operation, job_id, each) for job_id, each in refused}
        answer({"ids": done, "refused": why})
        return 1 if refused else 0
    if done or not refused:
        print(f"{verb} job {done[0]}." if len(done) == 1 else f"{verb} {count(len(done), 'job')}.")
    for job_id, refusal in refused[:_MOST_REFUSALS_SHOWN]:
        note(describe_refusal(operation, job_id, refusal))
    if len(refused) > _MOST_REFUSALS_SHOWN:
        note(f"The same goes for {count(len(refused) - _MOST_REFUSALS_SHOWN, 'more job')}.")
    return 1 if refused else 0
