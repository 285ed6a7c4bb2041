"""Reads who has held the cards, and who is expected to hold them next."""

import itertools

from vramq.broker.model.cluster_state import ClusterState, QueuePosition
from vramq.broker.model.states import LIVE_STATES
from vramq.broker.store import Store
from vramq.scheduler import forecast, planner, start_order
from vramq.service.models import ExpectedStart, PastTime, Timeline
from vramq.service.queries import past_ms

_MOST_STARTS = 50


def timeline(store: Store, since: PastTime) -> Timeline:
    cluster = store.cluster_state.current(with_later=True)
    now = store.connection.now()
    start = past_ms(since, now)
    ids = sorted({*store.jobs.in_states(LIVE_STATES), *store.jobs.ended_since(start)})
    held = [each for each in store.usage.holdings(ids, now) if (each.end or now) >= start]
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
