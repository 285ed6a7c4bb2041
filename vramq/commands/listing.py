"""`ls`."""

import click

from broker.errors import InputError, suggestion
from broker.jobs import ACTIVE_STATES, FINAL_STATES, STATES, JobRecord, State
from broker.store import Store
from broker.text import count, quoted
from vramq.client.drafting import login
from vramq.commands import deadlines, job_views
from vramq.commands.context import current_store
from vramq.commands.options import json_option, url_option
from vramq.commands.output import note, print_json, print_table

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

    filtered, risky = states or owner or group, deadlines.at_risk(store, jobs)
    if as_json:
        print_json(
            [job.info().model_dump(mode="json") | {"at_risk": job.id in risky} for job in jobs]
        )
    elif jobs:
        now = store.connection.now()
        rows = (job_views.row(job, now, at_risk=job.id in risky) for job in jobs)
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
