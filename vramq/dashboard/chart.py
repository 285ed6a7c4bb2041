"""Draws a job's VRAM over time, as paths for an SVG whose box is 100 by 100."""

from collections.abc import Sequence
from typing import NamedTuple

from vramq.broker.jobs import JobRecord

_HEADROOM = 1.1


class Chart(NamedTuple):
    used: str
    booked: str
    top_mb: float
    start: int
    end: int


def draw(job: JobRecord, history: Sequence[tuple[int, int]], now: int) -> Chart | None:
    """Returns the chart of rank 0 in each attempt, or None if the job never had a card."""
    spans = [
        (each.started_at, each.finished_at or now, max(b.vram_mb for b in each.members[0].bookings))
        for each in job.attempts
        if each.started_at and each.members[0].bookings
    ]
    if not spans:
        return None
    start, end = spans[0][0], max(spans[-1][1], spans[0][0] + 1)
    top_mb = _HEADROOM * max(*(mb for *_, mb in spans), *(mb for _, mb in history), 1)

    def x(at: int) -> str:
        return f"{100 * (at - start) / (end - start):.2f}"

    def y(vram_mb: int) -> str:
        return f"{100 - 100 * vram_mb / top_mb:.2f}"

    used = []
    for begun, ended, _ in spans:
        if points := [(at, mb) for at, mb in history if begun <= at <= ended]:
            steps = "".join(f"H{x(at)}V{y(mb)}" for at, mb in points)
            used.append(f"M{x(points[0][0])} 100{steps}H{x(ended)}V100")
    booked = (f"M{x(begun)} {y(mb)}H{x(ended)}" for begun, ended, mb in spans)
    return Chart("".join(used), "".join(booked), top_mb, start, end)
