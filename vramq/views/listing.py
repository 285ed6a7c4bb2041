"""Makes all that `ls` prints. The command does this itself, or has the API server do it."""

from collections.abc import Sequence
from typing import Any

from vramq.broker.errors import InputError
from vramq.broker.text import count
from vramq.service import Service, filters
from vramq.service.models import JobFilter, Listing
from vramq.views import job_views


def describe(
    service: Service,
    everything: bool,
    states: Sequence[str],
    mine: bool,
    owner: str | None,
    group: str | None,
    name: str | None,
    since: str | None,
    as_json: bool,
) -> dict[str, Any]:
    """Returns `notes` for stderr, and one of `json`, `table` and `text`."""
    if mine and owner:
        raise InputError("--mine and --owner cannot be combined. Choose one.")
    is_filtered = bool(states or mine or owner or group or name or since)
    wanted = JobFilter(
        states=filters.states(states),
        owner=owner,
        group=group,
        name=name,
        recent_only=not (everything or is_filtered),
        fold_sweeps=not (as_json or states or group or name or since),
        mine=mine,
        since=filters.past_time("since", since),
    )
    listing = service.list_jobs(wanted)
    notes = [f"Warning: {fault}" for fault in listing.faults]
    if wanted.recent_only and listing.not_shown:
        notes.insert(0, f"{count(listing.not_shown, 'more job')}: vramq ls --all")
    shown: dict[str, Any] = {"notes": notes}
    if as_json:
        risky = {job.id for job in listing.at_risk}
        shown["json"] = [
            job.info().model_dump(mode="json") | {"at_risk": job.id in risky}
            for job in listing.jobs
        ]
    elif listing.jobs or listing.sweeps:
        shown["table"] = job_views.HEADERS, _rows(listing), job_views.caption(listing.jobs)
    elif group and not owner:
        shown["text"] = "No job matches. For another person's group, add --owner."
    elif is_filtered:
        shown["text"] = "No job matches."
    else:
        shown["text"] = "No jobs. Queue one: submit -- python train.py"
    return shown


def _rows(listing: Listing) -> list[list[object]]:
    risky = {job.id for job in listing.at_risk}
    risky_groups = {(job.owner, job.group) for job in listing.at_risk}
    rows = [(j.id, job_views.row(j, listing.now, at_risk=j.id in risky)) for j in listing.jobs]
    for sweep in listing.sweeps:
        at_risk = (sweep.first.owner, sweep.first.group) in risky_groups
        rows.append((sweep.first.id, job_views.sweep_row(sweep, at_risk=at_risk)))
    return [row for _, row in sorted(rows, key=lambda pair: pair[0])]
