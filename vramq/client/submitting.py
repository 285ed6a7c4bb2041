"""Sends checked jobs to the broker."""

from collections.abc import Callable, Sequence

from broker import fit
from broker.errors import InputError
from broker.settings import Settings
from broker.specs import NewJob
from broker.store import Store
from broker.store.submissions import Receipt
from vramq.client.connecting import ensure_started


def submit(
    settings: Settings,
    store: Store,
    jobs: Sequence[NewJob],
    warn: Callable[[str], None] = lambda text: None,
) -> list[Receipt]:
    """All or none."""
    ensure_started(settings)
    stranded = check(store, jobs)
    receipts = store.submissions.submit(jobs)
    if stranded:
        warn("No host that could run it is online. It waits for one: see `vramq workers`.")
    return receipts


def check(store: Store, jobs: Sequence[NewJob]) -> bool:
    """Refuses what no known host could run. True if some must wait for a host to be online."""
    known = store.hosts.inventories()
    present = [inventory for inventory, status in known if status != "offline"]
    checked, stranded = set(), False
    for position, job in enumerate(jobs):
        request = job.shape.request
        if job.force or (text := request.dumps()) in checked:
            continue
        checked.add(text)
        if present and not fit.why_never(request, present):
            continue
        if known and (problem := fit.why_never(request, [inventory for inventory, _ in known])):
            which = f"jobs[{position}]: " if len(jobs) > 1 else ""
            raise InputError(f"{which}{problem}; --force queues it for a host that joins later.")
        stranded = True
    return stranded
