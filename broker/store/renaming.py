"""Lets the jobs that name a host follow it to its new name."""

from collections.abc import Mapping, Sequence

from vramq.broker.model.jobs import JobRecord
from vramq.broker.store import Store
from vramq.broker.store.job_changes import Change, NewRequest


def repin(store: Store, jobs: Sequence[JobRecord], new_names: Mapping[str, str]) -> None:
    """Puts the new names in the --host and --exclude of those jobs that wait."""
    jobs = [job for job in jobs if new_names.keys() & _hosts_named_by(job)]
    specs, requests = store.jobs.specs([job.id for job in jobs]), {}
    jobs = [job for job in jobs if job.id in specs]
    for job in jobs:
        request = job.shape.request
        names = {
            "host": request.host and new_names.get(request.host, request.host),
            "exclude": request.exclude and tuple(new_names.get(n, n) for n in request.exclude),
        }
        shape = job.shape.model_copy(update={"request": request.model_copy(update=names)})
        requests[job.id] = NewRequest(shape, specs[job.id], job.revision)
    store.control.update(jobs, Change(), requests)


def _hosts_named_by(job: JobRecord) -> set[str | None]:
    return {job.shape.request.host, *(job.shape.request.exclude or ())}
