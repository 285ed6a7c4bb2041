"""Describes the cluster at one moment, for the GPUs page and `top`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from vramq.broker.model import fit
from vramq.broker.model.hosts import Card, Host
from vramq.broker.model.jobs import JobRecord
from vramq.broker.model.states import State
from vramq.broker.units import GIB
from vramq.scheduler.explanations import QueueEntry
from vramq.scheduler.reasons import BehindLikeJob
from vramq.service.models import Overview
from vramq.views import cluster_views, reasons

_MOST_OWN = 10


class Slice(NamedTuple):
    """A part of a card's VRAM."""

    kind: str
    """One of "job", "excess", "outside" and "free"."""
    vram_mb: int
    job: int | None = None
    owner: str = ""


class Waiting(NamedTuple):
    job: JobRecord
    reason: str
    follows: bool = False
    position: int | None = None
    followers: int = 0

    def reason_and_followers(self) -> str:
        return (
            f"{self.reason} {self.followers:,} more like it follow."
            if self.followers
            else self.reason
        )


@dataclass(frozen=True)
class OverviewPage:
    now: int
    hosts: list[Host]
    counts: dict[State, int]
    totals: dict[str, Any]
    active: dict[int, JobRecord]
    queue: list[Waiting]
    """The first jobs in the planner's order, then jobs that wait for something other than room."""
    page: list[Waiting]
    """One page of all queued jobs: first those whose order is known, and then the others."""
    skip: int
    own_queue: list[Waiting]
    alarm: str | None
    """The reason why no job can start, or else the latest internal error."""


def describe(overview: Overview) -> OverviewPage:
    status = overview.status
    ready = [_waiting(job, entry) for job, entry in overview.ready]
    own = [_waiting(job, entry) for job, entry in overview.own]
    alarm = next(iter(status.internal_errors), None) if status.hosts else reasons.NO_HOSTS
    if not status.scheduler_version:
        alarm = "No scheduler is running, so no job will start. Run `vramq up`."
    return OverviewPage(
        now=status.now,
        hosts=status.hosts,
        counts=status.counts,
        totals=cluster_views.totals(status),
        active={job.id: job for job in overview.active},
        queue=[*ready, *map(_unordered, overview.blocked)],
        page=[*ready, *map(_unordered, overview.unordered)],
        skip=overview.skip,
        own_queue=[*own, *map(_unordered, overview.own_unordered)],
        alarm=alarm,
    )


def jobs_of(page: OverviewPage, owner: str) -> list[Waiting]:
    """Returns the caller's running jobs, and then their first jobs that wait."""
    active = (job for job in page.active.values() if job.owner == owner)
    running = [Waiting(job, job.info().reason or job.progress_message or "") for job in active]
    return [*running[:_MOST_OWN], *page.own_queue]


def slices(host: Host, card: Card) -> list[Slice]:
    """Divides a card's VRAM by use. The parts add up to more than the card if it is overrun."""
    reading = host.card_reading(card)
    jobs = sorted((each.job, each.owner, each.amounts.get(card.uuid, 0)) for each in host.running)
    parts = [
        *(Slice("job", vram_mb, job, owner) for job, owner, vram_mb in jobs),
        Slice("excess", reading.excess_mb),
        Slice("outside", reading.outside_mb),
        Slice("free", fit.free_mb(host, card)),
    ]
    return [part for part in parts if part.vram_mb]


def in_gib(vram_mb: float) -> str:
    return f"{vram_mb / GIB:,.1f}"


def _waiting(job: JobRecord, entry: QueueEntry) -> Waiting:
    reason = " ".join(reasons.sentences(entry.reasons))
    follows = isinstance(entry.reasons[0], BehindLikeJob)
    return Waiting(job, reason, follows, entry.position, entry.followers)


def _unordered(job: JobRecord) -> Waiting:
    reason = "it is far back in the queue" if job.is_ready else job.info().reason or ""
    return Waiting(job, f"{reason[:1].upper()}{reason[1:]}.")
