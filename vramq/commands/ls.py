"""The `ls` command, which lists jobs."""

from collections.abc import Sequence

import click

from vramq.broker.errors import InputError
from vramq.broker.model.jobs import JobRecord
from vramq.broker.model.states import STATES
from vramq.broker.text import count
from vramq.commands import completion
from vramq.commands.context import current_service
from vramq.commands.flags import json_option, url_option
from vramq.commands.output import note, print_json, print_table
from vramq.service import selection
from vramq.service.models import JobFilter, Listing
from vramq.views import job_views

state_option = click.option(
    "--state",
    "states",
    metavar="STATE",
    multiple=True,
    help="Only jobs in this state.",
    shell_complete=completion.words(*STATES),
)


@click.command()
@click.option("-a", "--all", "everything", is_flag=True, help="List every job on record.")
@state_option
@click.option("--stalled", is_flag=True, help="Only running jobs that show no sign of work.")
@click.option("--mine", is_flag=True, help="Only your own jobs.")
@click.option("--owner", metavar="NAME", help="Only this person's jobs.")
@click.option(
    "--group",
    metavar="NAME",
    help="Only this group of yours, or of --owner's.",
    shell_complete=completion.groups,
)
@click.option("--name", metavar="TEXT", help="Only names that hold this. * and ? are wildcards.")
@click.option("--since", metavar="WHEN", help="Leave out jobs that ended before then, like 2d.")
@json_option
@url_option
def ls(
    everything: bool,
    states: Sequence[str],
    stalled: bool,
    mine: bool,
    owner: str | None,
    group: str | None,
    name: str | None,
    since: str | None,
    as_json: bool,
) -> None:
    """List the running jobs, the first queued ones, and the last to end.

    With a filter, list all that match. A sweep is one line; --group lists its jobs.

    \b
    Example:
      vramq ls --state failed
    """
    if mine and owner:
        raise InputError("--mine and --owner cannot be combined. Choose one.")
    if stalled:
        states = states or ["running"]
    is_filtered = bool(states or mine or owner or group or name or since)
    wanted = JobFilter(
        states=selection.parse_states(states),
        owner=owner,
        group=group,
        name=name,
        recent_only=not (everything or is_filtered),
        fold_sweeps=not (as_json or states or group or name or since),
        mine=mine,
        stalled=stalled,
        since=selection.parse_past_time("since", since),
    )
    listing = current_service().list_jobs(wanted)
    if as_json:
        print_json(as_listed(listing.jobs, listing.at_risk))
    elif listing.jobs or listing.sweeps:
        print_table(job_views.HEADERS, _rows(listing), job_views.caption(listing.jobs))
    elif group and not owner:
        print("No job matches. For another person's group, add --owner.")
    elif is_filtered:
        print("No job matches.")
    else:
        print("No jobs. Queue one: submit -- python train.py")
    if wanted.recent_only and listing.not_shown:
        note(f"{count(listing.not_shown, 'more job')}: vramq ls --all")
    for error in listing.internal_errors:
        note(f"Warning: {error}")


def as_listed(jobs: Sequence[JobRecord], at_risk: Sequence[JobRecord] = ()) -> list[object]:
    risky = {job.id for job in at_risk}
    return [job.info().model_dump(mode="json") | {"at_risk": job.id in risky} for job in jobs]


def _rows(listing: Listing) -> list[list[object]]:
    risky = {job.id for job in listing.at_risk}
    risky_groups = {(job.owner, job.group) for job in listing.at_risk}
    rows = [(j.id, job_views.row(j, listing.now, at_risk=j.id in risky)) for j in listing.jobs]
    for sweep in listing.sweeps:
        at_risk = (sweep.first.owner, sweep.first.group) in risky_groups
        rows.append((sweep.first.id, job_views.sweep_row(sweep, at_risk=at_risk)))
    return [row for _, row in sorted(rows, key=lambda pair: pair[0])]
