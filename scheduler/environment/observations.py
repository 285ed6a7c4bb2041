"""Builds observations, which hold only what a real scheduler would know. Times are in ticks."""

import math
from collections import defaultdict
from collections.abc import Container, Iterator
from statistics import fmean
from typing import Any

from vramq.broker.model import fit
from vramq.broker.model.placements import Placement
from vramq.scheduler.environment.scenarios import TICK_S
from vramq.scheduler.simulator.engine import Job, Simulation

_URGENT = 4


def score(simulation: Simulation) -> float:
    """Returns the score so far, from 0 to 1, with each job weighted by its priority.

    A job earns half for completing in time, and up to half more for completing without delay.
    """
    jobs = simulation.jobs.values()
    earned = sum(
        job.task.priority * (1 + job.task.duration_s / (job.ended_s - job.task.submit_s)) / 2
        for job in jobs
        if job.state == "complete" and job.ended_s
    )
    return earned / sum(job.task.priority for job in jobs)


def observe(simulation: Simulation, liars: Container[str]) -> dict[str, Any]:
    jobs: dict[str, list[Job]] = defaultdict(list)
    for job in simulation.jobs.values():
        jobs[job.state].append(job)
    cards = [(host, card) for host in simulation.hosts.values() for card in host.inventory.cards]
    seen: dict[str, Any] = {
        "pending": [_job(job) for job in jobs["queued"]],
        "running": [_job(job) | _run(simulation, job, liars) for job in jobs["running"]],
        "completed": [_job(job) | {"ended": _ticks(job.ended_s)} for job in jobs["complete"]],
        "missed": [_job(job) for job in jobs["timed_out"]],
        "gpus": [
            {
                "gpu_id": card.uuid,
                "host": host.name,
                "online": host.takes_jobs,
                "capacity_mb": card.capacity_mb,
                "free_mb": fit.free_mb(host, card) if host.takes_jobs else 0,
                "jobs": [each.job for each in host.running if card.uuid in each.amounts],
            }
            for host, card in cards
        ],
        "feasible": [
            {"job_id": job.id, "gpu_id": card.uuid}
            for job in jobs["queued"]
            for host, card in cards
            if host.takes_jobs and fit.card_has_room(job.task.request, host, card)
        ],
        "suggested": [_suggestion(simulation, each) for each in simulation.plan().placements],
        "priority_alerts": [*_alerts(simulation, jobs["queued"])],
    }
    return seen | {"metrics": _metrics(simulation, seen), "status": [*_status(seen)]}


def _job(job: Job) -> dict[str, Any]:
    task = job.task
    return {
        "job_id": job.id,
        "priority": task.priority,
        "vram_mb": task.request.vram_mb,
        "submitted": _ticks(task.submit_s),
        "estimate": _ticks(task.request.time_s),
        "deadline": _ticks(task.deadline_s),
    }


def _run(simulation: Simulation, job: Job, liars: Container[str]) -> dict[str, Any]:
    run, progress = job.runs[-1], simulation.progress(job)
    if run.members[0].host in liars:
        progress = min(0.99, (simulation.now - run.start_s) / job.task.duration_s)
    gpu_id = run.members[0].bookings[0].uuid
    return {"gpu_id": gpu_id, "started": _ticks(run.start_s), "progress": round(progress, 3)}


def _suggestion(simulation: Simulation, placement: Placement) -> dict[str, Any]:
    task, member = simulation.jobs[placement.job].task, placement.members[0]
    host, booking = simulation.hosts[member.host], member.bookings[0]
    finish_s = simulation.now + (placement.time_s or 0)
    return {
        "job_id": placement.job,
        "gpu_id": booking.uuid,
        "priority": task.priority,
        "deadline": _ticks(task.deadline_s),
        "vram_fit": round(
            booking.vram_mb / fit.free_mb(host, host.inventory.cards[booking.index]), 3
        ),
        "estimated_finish": _ticks(finish_s),
        "beats_deadline": None if task.deadline_s is None else finish_s <= task.deadline_s,
        "rationale": placement.rationale,
    }


def _alerts(simulation: Simulation, pending: list[Job]) -> Iterator[str]:
    for job in pending:
        task = job.task
        left_s = (task.deadline_s or math.inf) - simulation.now
        spare = (left_s - (task.request.time_s or 0)) / TICK_S
        if spare < 0:
            yield f"Job {job.id} is expected to miss its deadline, even if it starts now."
        elif spare <= 2:
            yield f"Job {job.id} has {spare:g} ticks to spare before its deadline."
        elif task.priority >= _URGENT:
            waited = _ticks(simulation.now - task.submit_s)
            yield f"Job {job.id} of priority {task.priority} has waited {waited:g} ticks."


def _metrics(simulation: Simulation, seen: dict[str, Any]) -> dict[str, float | None]:
    waits = [
        job.runs[0].start_s - job.task.submit_s for job in simulation.jobs.values() if job.runs
    ]
    met = sum(job["deadline"] is not None for job in seen["completed"])
    completed, missed = len(seen["completed"]), len(seen["missed"])
    online = [gpu for gpu in seen["gpus"] if gpu["online"]]
    free_mb, capacity_mb = (sum(gpu[key] for gpu in online) for key in ("free_mb", "capacity_mb"))
    return {
        "mean_wait": _ticks(fmean(waits)) if waits else None,
        "vram_utilisation": 1 - free_mb / capacity_mb,
        "completion_rate": completed / (completed + missed) if completed or missed else None,
        "deadline_hit_rate": met / (met + missed) if met or missed else None,
    }


def _status(seen: dict[str, Any]) -> Iterator[str]:
    states = ("pending", "running", "completed", "missed")
    yield ", ".join(f"{len(seen[state])} {state}" for state in states) + "."
    for gpu in seen["gpus"]:
        jobs = ", ".join(map(str, gpu["jobs"])) or "none"
        room = f"has {gpu['free_mb']} of {gpu['capacity_mb']} MiB free; jobs: {jobs}"
        yield f"{gpu['gpu_id']} {room if gpu['online'] else 'is offline'}."


def _ticks(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds / TICK_S, 2)
