"""`ls`."""

import fnmatch

import click

from broker.errors import InputError, suggestion
from broker.jobs import ACTIVE_STATES, FINAL_STATES, STATES, JobRecord, State
from broker.store import Store
from broker.text import count, quoted
from vramq.client.owning import login
from vramq.commands import completion
from vramq.commands.context import current_store
from vramq.commands.options import json_option, url_option
from vramq.commands.output import note, print_json, print_table
from vramq.views import job_views, risks

_QUEUED_SHOWN = 100
_ENDED_SHOWN = 20
_ENDED_SWEEPS_SHOWN = 5


@click.command()
@click.option("-a", "--all", "everything", is_flag=True, help="Every job that is kept.")
@click.option(
    "--state",
    "states",
    metavar="STATE",
    multiple=True,
    help="Only in this state.",
    shell_complete=completion.words(*STATES),
)
@click.option("--owner", metavar="NAME", help="Only this person's.")
@click.option(
    "--group",
    metavar="NAME",
    help="Only this group of yours, or of --owner's.",
    shell_complete=completion.groups,
)
@click.option("--name", metavar="TEXT", help="Only names that hold this. * and ? are wildcards.")
@json_option
@url_option
def ls(
    everything: bool,
    states: tuple[str, ...],
    owner: str | None,
    group: str | None,
    name: str | None,
    as_json: bool,
) -> None:
    """List the running jobs, the first queued ones, and the last to end.

    With a filter, list all that match. A sweep is one line; --group lists its jobs.

    \b
    Example:
      vramq ls --state failed
    """
    wanted = _states(states)
    store = current_store()
    filtered = bool(states or owner or group or name)
    brief, folded = not (everything or filtered), not (as_json or states or group or name)
    if group is not None:
        jobs = store.jobs.find(store.jobs.in_group(owner or login(), group))
    elif brief:
        jobs = _current(store, singles=folded)
    else:
        jobs = store.jobs.find(store.jobs.in_states(wanted, singles=folded))
    jobs = [job for job in jobs if job.state in wanted and owner in (None, job.owner)]
    jobs = [job for job in jobs if _is_named(job, name)] if name else jobs
    sweeps = store.jobs.sweeps(_ENDED_SWEEPS_SHOWN if brief else None) if folded else []
    sweeps = [sweep for sweep in sweeps if owner in (None, sweep.first.owner)]

    dated = store.jobs.find(store.jobs.with_deadline()) if sweeps else jobs
    risky = risks.at_risk(store, dated)
    if as_json:
        print_json([j.info().model_dump(mode="json") | {"at_risk": j.id in risky} for j in jobs])
    elif jobs or sweeps:
        now, groups = store.connection.now(), {(j.owner, j.group) for j in dated if j.id in risky}
        rows: dict[float, list[object]] = {
            job.id: job_views.row(job, now, at_risk=job.id in risky) for job in jobs
        }
        for sweep in sweeps:
            at_risk = (sweep.first.owner, sweep.first.group) in groups
            rows[sweep.first.id + 0.5] = job_views.sweep_row(sweep, at_risk=at_risk)
        print_table(job_views.HEADERS, (rows[id] for id in sorted(rows)), job_views.caption(jobs))
    elif filtered:
        print("No job matches." + " For another's group, add --owner." * bool(group and not owner))
    else:
        print("No jobs. Queue one: submit -- python train.py")
    shown = len(jobs) + sum(sum(sweep.counts.values()) for sweep in sweeps)
    if brief and (hidden := sum(store.jobs.counts().values()) - shown) > 0:
        note(f"{count(hidden, 'more job')}: vramq ls --all")
    for fault in store.faults.recent():
        note(f"Warning: {fault}")


def _is_named(job: JobRecord, pattern: str) -> bool:
    """With a wildcard, the pattern must cover the whole name."""
    whole = pattern if "*" in pattern or "?" in pattern else f"*{pattern}*"
    # A sweep is listed under its group.
    names = [job.name, job.group or ""] if job.params is not None else [job.name]
    return any(fnmatch.fnmatchcase(n.lower(), whole.lower().replace("[", "[[]")) for n in names)


def _states(words: tuple[str, ...]) -> list[State]:
    names = {name for word in words for name in word.lower().split(",")}
    for name in names.difference(STATES):
        raise InputError(f"state: {quoted(name)} is unknown. {suggestion(name, STATES)}")
    return [state for state in STATES if state in names or not names]


def _current(store: Store, *, singles: bool) -> list[JobRecord]:
    # Read in the order that jobs move in, so that none slips between two reads.
    ids = {
        *store.jobs.in_states(["queued"], _QUEUED_SHOWN, singles=singles),
        *store.jobs.in_states(ACTIVE_STATES, singles=singles),
        *store.jobs.in_states(FINAL_STATES, _ENDED_SHOWN, singles=singles),
    }
    jobs = store.jobs.find(sorted(ids))
    ended = sorted((job for job in jobs if job.ended), key=lambda job: job.finished_at or 0)
    older = {job.id for job in ended[:-_ENDED_SHOWN]}
    return [job for job in jobs if job.id not in older]
