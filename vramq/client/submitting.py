"""Sends checked jobs to the broker."""

from collections.abc import Sequence

from broker import fit
from broker.errors import InputError
from broker.settings import Settings
from broker.specs import NewJob
from broker.store import Store
from broker.store.submissions import Receipt
from vramq.client.connecting import ensure_started


def submit(settings: Settings, store: Store, jobs: Sequence[NewJob]) -> list[Receipt]:
    """All or none. With no host known yet, every request is taken on trust."""
    ensure_started(settings)
    inventories = store.hosts.inventories()
    checked = set()
    for position, job in enumerate(jobs):
        request = job.shape.request
        if not inventories or job.force or (text := request.dumps()) in checked:
            continue
        checked.add(text)
        if problem := fit.why_never(request, inventories):
            which = f"jobs[{position}]: " if len(jobs) > 1 else ""
            raise InputError(f"{which}{problem}; --force queues it for a host that joins later.")
    return store.submissions.submit(jobs)
