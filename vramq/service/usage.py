"""Adds up each owner's use of the cards, from the jobs on record."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from vramq.broker.errors import InputError
from vramq.broker.reports import Holding
from vramq.broker.states import LIVE_STATES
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
    cards = (card for inventory, _ in store.hosts.inventories() for card in inventory.cards)
    capacities = {card.uuid: card.capacity_mb for card in cards}
    return by_owner(holdings(store, start), capacities, start, min(end, now))


def holdings(store: Store, since: int) -> Iterator[Holding]:
    """Yields the holdings of every job that had not ended by that time."""
    ids = {*store.jobs.in_states(LIVE_STATES), *store.jobs.ended_since(since)}
    return store.reports.holdings(sorted(ids))


def by_owner(
    held: Iterable[Holding], capacities: Mapping[str, int], since: int, until: int
) -> dict[str, Usage]:
    """Sums use by owner. `capacities` holds MiB by UUID; an unknown card counts as fully booked."""
    totals: dict[str, Usage] = defaultdict(Usage)
    counted = set()
    for job, owner, start, end, card, booked_mb, peak_mb in held:
        hours = (min(end or until, until) - max(since, start)) / _HOUR_MS
        if hours < 0:
            continue
        total = totals[owner]
        if job not in counted:
            counted.add(job)
            total.jobs += 1
        if card is None:
            continue
        total.gpu_hours += hours * min(1, booked_mb / capacities.get(card, booked_mb))
        total.booked_gib_hours += hours * booked_mb / GIB
        if peak_mb:
            total.measured_gib_hours += hours * booked_mb / GIB
            total.used_gib_hours += hours * peak_mb / GIB
    return dict(sorted(totals.items(), key=lambda item: (-item[1].gpu_hours, item[0])))
