"""Turns a cluster's job history into a workload."""

from collections.abc import Iterable

from vramq.broker.errors import InputError
from vramq.broker.jobs import JobRecord, Member
from vramq.broker.specs import Request
from vramq.scheduler.simulator.workload import Task


def as_workload(jobs: Iterable[JobRecord]) -> list[Task]:
    """Returns tasks for the ended jobs that ran and were not cancelled, free to use any host."""
    ran = [
        job
        for job in jobs
        if job.state != "cancelled" and job.attempts and job.attempts[-1].started_at
    ]
    if not ran:
        raise InputError("No job has run to its end yet, so there is no history. Try --generate.")
    origin = min(job.submitted_at for job in ran)
    members = ((job, job.attempts[-1].members) for job in ran)
    return [
        _task(job, each, origin)
        for job, some in members
        for each in some
        if each.layers or not each.rank
    ]


def _task(job: JobRecord, member: Member, origin: int) -> Task:
    """Returns a job as a task. A shard becomes a task of its own, since shards differ in size."""
    asked, attempt = job.shape.request, job.attempts[-1]
    booked_mb = member.bookings[0].vram_mb if asked.auto or asked.vram_mb or member.layers else None
    request = Request(
        gpus=asked.gpus,
        vram_mb=booked_mb,
        millicores=asked.millicores,
        mem_mb=asked.mem_mb,
        time_s=None if asked.requeues else asked.time_s,
        resumable=asked.resumable,
        nodes=asked.nodes,
    )
    turns = job.attempts if asked.keeps_work else [attempt]
    return Task(
        name=f"{job.id}.{member.rank}" if member.layers else str(job.id),
        submit_s=(job.submitted_at - origin) / 1000,
        duration_s=sum(each.run_time_s for each in turns),
        request=request,
        priority=job.priority,
        owner=job.owner,
        deadline_s=(job.deadline - origin) / 1000 if job.deadline else None,
        preemptible=job.preemptible,
        kind=job.shape.kind,
    )
