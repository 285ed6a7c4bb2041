"""A cluster's own past as a workload."""

from collections.abc import Iterable

from broker.errors import InputError
from broker.jobs import JobRecord
from broker.specs import Request
from scheduler.simulator.workload import Task


def as_workload(jobs: Iterable[JobRecord]) -> list[Task]:
    """The ended jobs that ran, each for as long as its last attempt, and free to run anywhere."""
    ran = [job for job in jobs if job.ended and job.attempts and job.attempts[-1].started_at]
    if not ran:
        raise InputError("No job has run to its end yet, so there is no history. Try --generate.")
    origin = min(job.submitted_at for job in ran)
    return [_task(job, origin) for job in ran]


def _task(job: JobRecord, origin: int) -> Task:
    asked, attempt = job.shape.request, job.attempts[-1]
    booked_mb = job.info().vram_mb if asked.auto or asked.vram_mb else None
    request = Request(
        gpus=asked.gpus,
        vram_mb=booked_mb,
        millicores=asked.millicores,
        mem_mb=asked.mem_mb,
        time_s=asked.time_s,
    )
    return Task(
        name=str(job.id),
        submit_s=(job.submitted_at - origin) / 1000,
        duration_s=((attempt.finished_at or 0) - (attempt.started_at or 0)) / 1000,
        request=request,
        priority=job.priority,
        owner=job.owner,
        deadline_s=(job.deadline - origin) / 1000 if job.deadline else None,
        preemptible=job.preemptible,
        kind=job.shape.kind,
    )
