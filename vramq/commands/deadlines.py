"""Which jobs are expected to miss their deadlines."""

from collections.abc import Iterable

from broker.jobs import JobRecord
from broker.store import Store
from scheduler import forecasting
from vramq.commands.output import note


def at_risk(store: Store, jobs: Iterable[JobRecord]) -> set[int]:
    dated = [job for job in jobs if job.deadline and not job.ended]
    if not dated:
        return set()
    standings = store.situations.standings([job.id for job in dated])
    return forecasting.at_risk(store.situations.current(), dated, standings)


def warn(store: Store, job_id: int) -> None:
    job = store.jobs.get(job_id)
    if job.deadline and job.deadline <= job.submitted_at:
        note(f"Warning: job {job.id} cannot meet its deadline, which has passed. It times out.")
    elif at_risk(store, [job]):
        note(
            f"Warning: job {job.id} is not expected to meet its deadline, and would then be "
            f"stopped. See `vramq why {job.id}`, or give it more time or priority."
        )
