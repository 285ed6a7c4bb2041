"""Reports the figures and the schedule of a simulation."""

import math
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

from vramq.broker import tables
from vramq.broker.model import fit
from vramq.scheduler.simulator.engine import Simulation


def figures(simulation: Simulation) -> dict[str, Any]:
    """Returns the figures. A job waits for all the time in which it does no useful work."""
    now = simulation.now
    inventories = [host.inventory for host in simulation.hosts.values()]
    arrived = [job for job in simulation.jobs.values() if job.state != "future"]
    unstarted = {job.shape.text: job.shape for job in arrived if not job.runs}
    too_large = {
        key
        for key, shape in unstarted.items()
        if fit.why_never(shape.request, inventories)
        or fit.why_over_cap(shape.request, simulation.policy.for_owner(shape.owner), inventories)
    }
    jobs = [job for job in arrived if job.runs or job.shape.text not in too_large]

    waits: dict[int, list[float]] = defaultdict(list)
    for job in jobs:
        end_s = now if job.ended_s is None else job.ended_s
        useful_s = simulation.useful_s(job)
        waits[job.task.priority].append(round(end_s - useful_s - job.task.submit_s, 6))
    ordered = sorted(wait for some in waits.values() for wait in some)
    complete = [job for job in jobs if job.state == "complete"]
    dated = [job for job in arrived if job.task.deadline_s is not None and job.ended_s is not None]
    runs = [
        (run, sum(b.vram_mb for m in run.members for b in m.bookings))
        for job in jobs
        for run in job.runs
    ]
    booked = sum(size * ((now if r.end_s is None else r.end_s) - r.start_s) for r, size in runs)
    capacity = sum(card.capacity_mb for each in inventories for card in each.cards)
    span = now - min((job.task.submit_s for job in arrived), default=now)
    return {
        "strategy": simulation.policy.strategy,
        "jobs": len(arrived),
        "never_fit": len(arrived) - len(jobs),
        "mean_wait_s": _mean(ordered),
        "p95_wait_s": ordered[math.ceil(0.95 * len(ordered)) - 1] if ordered else None,
        "max_wait_s": max(ordered, default=None),
        "mean_wait_by_priority_s": {str(level): _mean(waits[level]) for level in sorted(waits)},
        "mean_completion_s": _mean([(job.ended_s or 0) - job.task.submit_s for job in complete]),
        "mean_preemptions": _mean([job.preemptions for job in jobs]),
        "max_preemptions": max((job.preemptions for job in jobs), default=None),
        "makespan_s": span,
        "vram_utilisation": _share(booked, capacity * span),
        "allocated_at_end": _share(sum(size for r, size in runs if r.end_s is None), capacity),
        "completion_rate": _share(len(complete), len(arrived)),
        "deadline_hit_rate": _share(sum(job.state == "complete" for job in dated), len(dated)),
    }


def write_schedule(simulation: Simulation, path: Path) -> None:
    runs = [(run, job.task.name) for job in simulation.jobs.values() for run in job.runs]
    rows = (
        [name, run.start_s, run.end_s, member.host, ";".join(str(b.index) for b in member.bookings)]
        for run, name in sorted(runs, key=lambda pair: pair[0].start_s)
        for member in run.members
    )
    tables.write(path, ["job_id", "start_s", "end_s", "host", "gpus"], rows)


def _mean(values: list[float]) -> float | None:
    return fmean(values) if values else None


def _share(part: float, whole: float) -> float | None:
    return part / whole if whole else None
