"""Reads who has held the cards, and who is expected to hold them next."""

import math

from vramq.broker.model.cluster_state import ClusterState
from vramq.broker.model.states import ACTIVE_STATES
from vramq.broker.store import Store
from vramq.broker.store.leader import leader_version
from vramq.scheduler import forecast
from vramq.scheduler.forecast import Outlook
from vramq.service.models import ExpectedStart, PastTime, Timeline
from vramq.service.queries import past_ms

_ENOUGH_STARTS = 200


def timeline(store: Store, since: PastTime) -> Timeline:
    cluster = store.cluster_state.current(with_later=True)
    now = store.connection.now()
    start = past_ms(since, now)
    # The indexes are read in the order in which jobs pass them, so that no job is missed.
    jobs = store.jobs
    ids = {*jobs.requeued(), *jobs.in_states(ACTIVE_STATES), *jobs.ended_since(start)}
    holdings = store.usage.holdings(sorted(ids.union(jobs.requeued())), now)
    held = [each for each in holdings if (each.end or now) >= start]
    if not leader_version(store.connection):
        return Timeline(start, now, list(cluster.hosts), held, [], now, has_scheduler=False)
    outlook = forecast.outlook(cluster, lambda so_far: len(so_far.starts) >= _ENOUGH_STARTS)
    until = round(1000 * outlook.until) if outlook.until < math.inf else None
    starts = _expected_starts(store, cluster, outlook)
    return Timeline(start, now, list(cluster.hosts), held, starts, until)


def _expected_starts(store: Store, cluster: ClusterState, outlook: Outlook) -> list[ExpectedStart]:
    sets = (*cluster.ready_sets, *cluster.arrivals)
    ids = {ready.id: [*(head.id for head in ready.heads), *ready.later] for ready in sets}
    # A set may have shrunk between the reads of its size and of its ids.
    starts = {ids[id][n]: start for (id, n), start in outlook.starts.items() if n < len(ids[id])}
    found = []
    # A job may have started since its set was read.
    for job in (job for job in store.jobs.find([*starts]) if job.state == "queued"):
        at, placement, _ = starts[job.id]
        cards = {b.uuid: b.vram_mb for member in placement.members for b in member.bookings}
        run_s = placement.estimate_s
        if job.deadline:
            run_s = min(run_s or math.inf, job.deadline / 1000 - at)
        found.append(ExpectedStart(job, round(1000 * at), run_s, cards))
    return found
