"""`why`."""

from collections import defaultdict

import click

from broker import fit
from broker.hosts import Host
from broker.jobs import JobRecord
from broker.store import Store
from broker.store.leader import leader_version, ready_set_of
from broker.text import count, printable
from scheduler import explaining
from vramq.commands import job_views
from vramq.commands.context import current_store
from vramq.commands.options import url_option
from vramq.commands.selecting import select_one

_MOST_SENTENCES = 12


@click.command()
@click.argument("id")
@url_option
def why(id: str) -> None:
    """Say why a job waits, or why it runs where it does.

    \b
    Example:
      vramq why last
    """
    store = current_store()
    sentences = _explain(store, select_one(store, id))
    for sentence in sentences[:_MOST_SENTENCES]:
        print(printable(sentence))
    if len(sentences) > _MOST_SENTENCES:
        print(f"And {count(len(sentences) - _MOST_SENTENCES, 'more reason')}: see `vramq gpus`.")


def _explain(store: Store, job: JobRecord) -> list[str]:
    ready = ready_set_of(store.connection, job.id)
    if ready is None:
        job = store.jobs.get(job.id)
        if job.ended:
            return [job_views.ending(job)]
        placed = f" Placed by {job.attempts[-1].rationale}." if job.attempts else ""
        return [f"Job {job.id} is {job.state}.{placed}"]
    if job.held:
        return [f"Job {job.id} is held. To let it start: vramq release {job.id}"]
    if job.begin_at:
        return [f"Job {job.id} {job.info().reason}."]

    hosts = store.hosts.all()
    request = ready.request(hosts)
    sentences = [f"Job {job.id} needs {request.describe()}."]
    if request.auto and not request.vram_mb:
        sentences.append("No job of its kind has been measured yet, so it gets a card to itself.")
    if request.avoid:
        place = job_views.where(job.attempts[-1].members[0]).rstrip("*")
        sentences.append(
            f"It keeps off {place}, where it failed: for 15s, or 15m if others do too."
        )
    if not leader_version(store.connection):
        sentences.append("No scheduler is running. Start one with `vramq up`.")
    if not hosts:
        return [*sentences, "No host has joined. Start one with `vramq up` or `vramq worker`."]
    if never := fit.why_never(request, [host.inventory for host in hosts]):
        return [*sentences, f"{never}."]
    for host in hosts:
        if not fit.why_never(request, [host.inventory]):
            obstacles = explaining.obstacles(request, host, _jobs_by_card(store, host))
            sentences += obstacles or [f"{host.name} has room."]
    return sentences


def _jobs_by_card(store: Store, host: Host) -> dict[str, list[int]]:
    jobs = defaultdict(list)
    for assignment in sorted(store.members.on(host.name).values(), key=lambda each: each.job):
        for booking in assignment.bookings:
            jobs[booking.uuid].append(assignment.job)
    return jobs
