"""Reads who has held the cards, for how long, and who is expected to hold them next."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from vramq.broker.errors import InputError
from vramq.broker.model import busy
from vramq.broker.model.cluster_state import ClusterState, QueuePosition
from vramq.broker.model.reports import Holding
from vramq.broker.model.states import LIVE_STATES
from vramq.broker.store import Store
from vramq.broker.units import GIB
from vramq.scheduler import forecast, planner, start_order
from vramq.service.models import ExpectedStart, PastTime, Timeline, Usage
from vramq.service.queries import past_ms

_HOUR_MS = 3_600_000
_MOST_STARTS = 50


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
    for job, owner, start, end, card, booked_mb, peak_mb, busy_percent in held:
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
        if busy_percent is not None:
            total.measured_card_hours += hours
            total.busy_card_hours += hours * busy_percent / busy.FULL
        if peak_mb:
            total.measured_gib_hours += hours * booked_mb / GIB
            total.used_gib_hours += hours * peak_mb / GIB
    return dict(sorted(totals.items(), key=lambda item: (-item[1].gpu_hours, item[0])))


def timeline(store: Store, since: PastTime) -> Timeline:
    cluster = store.cluster_state.current(with_later=True)
    now = store.connection.now()
    start = past_ms(since, now)
    held = [each for each in holdings(store, start) if (each.end or now) >= start]
    return Timeline(start, now, list(cluster.hosts), held, _expected_starts(store, cluster))


def _expected_starts(store: Store, cluster: ClusterState) -> list[ExpectedStart]:
    plan = planner.plan(cluster)
    cluster = plan.without_errors(cluster)
    first = itertools.islice(start_order.in_order(cluster, len(plan.placements)), _MOST_STARTS)
    positions = {e.head.id: QueuePosition(e.ready.id, e.ahead) for e in first if e.is_known}
    starts = forecast.starts(cluster, positions) if positions else {}
    found = []
    for job in store.jobs.find([*starts]):
        at, placement, _ = starts[job.id]
        cards = {b.uuid: b.vram_mb for member in placement.members for b in member.bookings}
        found.append(ExpectedStart(job, round(1000 * at), placement.estimate_s, cards))
    return sorted(found, key=lambda each: each.at)
