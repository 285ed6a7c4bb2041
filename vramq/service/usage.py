"""Adds up each owner's use of the cards, from the jobs on record."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from vramq.broker.errors import InputError
from vramq.broker.jobs import JobRecord
from vramq.broker.states import ACTIVE_STATES
from vramq.broker.store import Store
from vramq.broker.units import GIB
from vramq.service.models import PastTime
from vramq.service.queries import past_ms

_HOUR_MS = 3_600_000


@dataclass
class Usage:
    jobs: int = 0
    gpu_hours: float = 0
    """A shared card counts by the share that was booked."""
    booked_gib_hours: float = 0
    measured_gib_hours: float = 0
    """The VRAM booked by the members whose use was measured."""
    used_gib_hours: float = 0
    """The VRAM used by those members. Each counts at its peak, which is what it had to book."""

    @property
    def used_share(self) -> float | None:
        return self.used_gib_hours / self.measured_gib_hours if self.measured_gib_hours else None


def report_usage(store: Store, since: PastTime | None, until: PastTime | None) -> dict[str, Usage]:
    now = store.connection.now()
    start = 0 if since is None else past_ms(since, now)
    end = now if until is None else past_ms(until, now)
    if since is not None and until is not None and end <= start:
        raise InputError("--until must be later than --since. An age like 7d counts back from now.")
    jobs = store.jobs
    ids = {*jobs.in_states(ACTIVE_STATES), *jobs.requeued(), *jobs.ended_since(start)}
    cards = (card for inventory, _ in store.hosts.inventories() for card in inventory.cards)
    return by_owner(
        jobs.find(sorted(ids)), {c.uuid: c.capacity_mb for c in cards}, start, min(end, now)
    )


def by_owner(
    jobs: Iterable[JobRecord], capacities: Mapping[str, int], since: int, until: int
) -> dict[str, Usage]:
    """Sums use by owner. `capacities` holds MiB by UUID; an unknown card counts as fully booked."""
    totals: dict[str, Usage] = defaultdict(Usage)
    for job in jobs:
        spans = []
        for attempt in job.attempts:
            end = min(attempt.finished_at or until, until)
            if attempt.started_at and max(since, attempt.started_at) <= end:
                spans.append(((end - max(since, attempt.started_at)) / _HOUR_MS, attempt))
        if spans:
            totals[job.owner].jobs += 1
        for hours, attempt in spans:
            total = totals[job.owner]
            for member in attempt.members:
                for booking in member.bookings:
                    booked = hours * booking.vram_mb / GIB
                    share = booking.vram_mb / capacities.get(booking.uuid, booking.vram_mb)
                    total.gpu_hours += hours * min(1, share)
                    total.booked_gib_hours += booked
                    if member.peak_vram_mb:
                        total.measured_gib_hours += booked
                        total.used_gib_hours += hours * member.peak_vram_mb / GIB
    return dict(sorted(totals.items(), key=lambda item: (-item[1].gpu_hours, item[0])))
