"""`cancel`, `retry`, `hold`, `release` and `update`."""

from collections.abc import Sequence

import click

from broker.jobs import JobRecord, State
from broker.options import Options
from broker.store import Store
from broker.store.steering import DEPENDENCY_EXPIRED, Refusals
from broker.text import count
from vramq.client.owning import check_owner, login
from vramq.commands.context import current_store
from vramq.commands.options import selection_options
from vramq.commands.output import note
from vramq.commands.selecting import select

_LIVE: tuple[State, ...] = ("queued", "starting", "running", "stopping")
_MOST_REFUSALS_SHOWN = 10
_FIXES = {
    DEPENDENCY_EXPIRED: "Whether that job completed is not known, so submit this one anew.",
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
    store, jobs = _own_jobs(ids, group, owner, _LIVE)
    # The queued ones first, or they would start in the room that the others leave.
    jobs.sort(key=lambda job: (job.state != "queued", -job.id))
    _tell("Cancelled", jobs, store.steering.cancel(jobs, by=login()), "It had already ended.")
    return 0


@click.command()
@selection_options
def retry(ids: tuple[str, ...], group: str | None, owner: str | None) -> int:
    """Queue ended jobs again, under the same ids. Of a group, those that failed or timed out.

    \b
    Example:
      vramq retry last
    """
    store, jobs = _own_jobs(ids, group, owner, ("failed", "timed_out", "cancelled"))
    if not ids:
        # Those that a failed dependency took with it count as failed.
        jobs = [job for job in jobs if not (job.reason or "").startswith("cancelled by")]
        if not jobs:
            note("No job of that group has failed. Retry cancelled ones by id.")
    return _tell(
        "Queued again:",
        jobs,
        store.steering.retry(jobs),
        "Only a submitted job that has ended can run again.",
    )


@click.command()
@selection_options
def hold(ids: tuple[str, ...], group: str | None, owner: str | None) -> int:
    """Keep queued jobs from starting until they are released.

    \b
    Example:
      vramq hold --group sweep
    """
    store, jobs = _own_jobs(ids, group, owner, ("queued", "starting"))
    return _tell("Holding", jobs, store.steering.hold(jobs), "Only a queued job can be held.")


@click.command()
@selection_options
def release(ids: tuple[str, ...], group: str | None, owner: str | None) -> int:
    """Let held jobs start.

    \b
    Example:
      vramq release --group sweep
    """
    store, jobs = _own_jobs(ids, group, owner, ("queued",))
    for job in jobs if group is None else []:
        if not job.held and not job.ended:
            note(f"Job {job.id} was not held.")
    jobs = [job for job in jobs if job.held or job.ended]
    return _tell("Released", jobs, store.steering.release(jobs), "`vramq retry` runs it again.")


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
    store, jobs = _own_jobs(ids, group, owner, _LIVE)
    refusals = store.steering.set_priority(jobs, level)
    return _tell(f"Priority {level} for", jobs, refusals, "`vramq retry` it first.")


def _own_jobs(
    ids: Sequence[str], group: str | None, owner: str | None, group_states: Sequence[State]
) -> tuple[Store, list[JobRecord]]:
    """The jobs named by id, and those of the group that are in one of `group_states`."""
    store = current_store()
    jobs = select(store, ids, group, owner)
    check_owner(jobs, owner or login())
    named = {job.id for job in select(store, ids, None, owner)} if ids and group else set()
    return store, [j for j in jobs if group is None or j.id in named or j.state in group_states]


def _tell(verb: str, jobs: Sequence[JobRecord], refusals: Refusals, fix: str) -> int:
    done = [job.id for job, refusal in zip(jobs, refusals, strict=True) if not refusal]
    refused = [(job.id, refusal) for job, refusal in zip(jobs, refusals, strict=True) if refusal]
    if done or not refused:
        print(f"{verb} job {done[0]}." if len(done) == 1 else f"{verb} {count(len(done), 'job')}.")
    for job_id, state in refused[:_MOST_REFUSALS_SHOWN]:
        note(f"Job {job_id} is {state}, and was left as it is. {_FIXES.get(state, fix)}")
    if len(refused) > _MOST_REFUSALS_SHOWN:
        note(f"The same goes for {count(len(refused) - _MOST_REFUSALS_SHOWN, 'more job')}.")
    return 1 if refused else 0
