"""Decides which running jobs a waiting one may stop, and finds the fewest that make room."""

import functools
import itertools
import math
from collections.abc import Collection, Container, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from vramq.broker.model import fit
from vramq.broker.model.cluster_state import ClusterState, Head, Preemption, ReadySet
from vramq.broker.model.hosts import Host
from vramq.broker.model.placements import Running
from vramq.broker.model.specs import Request
from vramq.scheduler import strategies
from vramq.scheduler.placement import choose_spots
from vramq.scheduler.queue_order import Rank, Ranker
from vramq.scheduler.strategies import HostSet, Spot

# After this many combinations, the search settles for victims of which none can be spared.
_MOST_TRIED = 500
# A resumable job yields to a job with this many times less work. Estimates are rough, so a smaller
# ratio would often stop a job for one that is no shorter.
YIELD_RATIO = 4
# Without a time limit, the work that it has left is only a guess.
YIELD_RATIO_WITHOUT_LIMIT = 16

Harm = tuple[float, float]
"""What stopping a job costs: its priority, and then the work that it loses."""


class Eviction(NamedTuple):
    spots: list[Spot]
    victims: Sequence[Running]
    """One member of each job to preempt."""


class Victims:
    """Tells which running jobs may be stopped for a waiting one."""

    def __init__(self, cluster: ClusterState, ranker: Ranker) -> None:
        self._hosts, self._now, self._ranker = cluster.hosts, cluster.now, ranker
        self._yields_above = min([host.yields_above for host in cluster.hosts], default=math.inf)
        self._running = [each for host in cluster.hosts for each in host.preemptible]
        self._sizes = {
            each.job: ranker.aged_size(each, each.turn)
            for each in self._running
            if each.turn and cluster.policy.order != "fifo"
            if each.stopping or cluster.now >= each.yields_from(cluster.policy.min_turn)
        }
        self._largest = max(self._sizes.values(), default=-math.inf)

    def may_make_room(self, ready: ReadySet, request: Request) -> bool:
        """Tests quickly. False is certain, but True is not."""
        if not (self._running and self._emptied.may_fit(request)) or request.free_room_only:
            return False
        return ready.priority > self._yields_above or self._least_size(ready) < self._largest

    def __bool__(self) -> bool:
        return bool(self._running)

    def most_room_mb(self, gpus: int) -> float:
        """Returns the most VRAM that so many cards would each have if all were stopped."""
        return self._emptied.most_room_mb(gpus) if self._running else 0

    def of(self, ready: ReadySet, head: Head) -> dict[int, Harm]:
        """Returns the jobs that may be stopped for this one, each with the harm of it."""
        least_size, rank = self._least_size(ready), self._ranker.rank(ready, head)
        return {
            each.job: self._harms[each.job]
            for each in self._running
            if each.yields_above < ready.priority or self._yields(each, least_size, rank)
        }

    @functools.cached_property
    def _emptied(self) -> HostSet:
        jobs = {each.job for each in self._running}
        jobs |= {each.job for host in self._hosts for each in host.running if each.stopping}
        return HostSet([without_jobs(host, jobs) for host in self._hosts])

    @functools.cached_property
    def _harms(self) -> dict[int, Harm]:
        return {each.job: (each.yields_above, self._loss(each)) for each in self._running}

    def _least_size(self, ready: ReadySet) -> float:
        return math.log2(YIELD_RATIO * self._ranker.work(ready))

    def _yields(self, running: Running, least_size: float, rank: Rank) -> bool:
        size = self._sizes.get(running.job, -math.inf)
        if running.turn and not running.turn.limit_s:
            least_size += math.log2(YIELD_RATIO_WITHOUT_LIMIT / YIELD_RATIO)
        # If it ranked first once it is queued again, it would only take its room back.
        return size > least_size and rank < self._ranker.rank_if_requeued(running, size)

    def _loss(self, running: Running) -> float:
        """A resumable job loses nothing, and the one with the most work left is delayed least."""
        if running.turn:
            return -self._ranker.aged_size(running, running.turn)
        return self._now - running.since


def cheapest_eviction(
    request: Request, harms: Mapping[int, Harm], hosts: Collection[Host]
) -> Eviction | None:
    """Prefers the fewest victims, then the least urgent, then those that lose the least work."""

    def cost(eviction: Eviction) -> tuple[float, ...]:
        own = (harms[each.job] for each in eviction.victims)
        return len(eviction.victims), *map(sum, zip(*own, strict=True))

    choices = [hosts] if request.is_gang else [[h] for h in hosts if _may_fit(request, harms, h)]
    return min(
        filter(None, (_among(request, harms, each) for each in choices)), key=cost, default=None
    )


def for_owner_reservations(cluster: ClusterState) -> list[Preemption]:
    """Returns the preemptible jobs that must leave cards which are reserved for another owner."""
    return [
        Preemption(each.job, each.token, None)
        for host in cluster.hosts
        for kept in host.reserved
        for each in host.running
        if (each.preemptible or each.is_resumable) and not each.stopping
        if kept.excludes(
            each.owner,
            cluster.now,
            min(cluster.now + each.notice_s, max(each.ends_by, cluster.now)),
        )
        if not each.amounts.keys().isdisjoint(kept.cards)
    ]


def without_jobs(host: Host, jobs: Container[int]) -> Host:
    return functools.reduce(Host.without, (r for r in host.running if r.job in jobs), host)


def _may_fit(request: Request, victims: Container[int], host: Host) -> bool:
    """Rules out most hosts quickly, which the search for victims would do slowly."""
    for each in host.preemptible:
        if each.job in victims:
            host = host.without(each)
    return fit.may_hold(request, fit.rooms(host))


def _among(request: Request, harms: Mapping[int, Harm], hosts: Collection[Host]) -> Eviction | None:
    def evict(victims: Sequence[Running]) -> Eviction | None:
        jobs = {each.job for each in victims}
        after = HostSet([without_jobs(host, jobs) for host in hosts])
        spots = choose_spots(request, after, strategies.best_fit)
        return Eviction(spots, victims) if spots else None

    by_job = {r.job: r for host in hosts for r in host.preemptible if r.job in harms}
    candidates = sorted(by_job.values(), key=lambda each: harms[each.job])
    if not (best := evict(candidates)):
        return None
    # Sparing the smallest jobs first leaves the fewest victims, if all are on one card.
    most_harmed_first = candidates[::-1]
    for spared in sorted(most_harmed_first, key=attrgetter("vram_mb")):
        best = evict([each for each in best.victims if each is not spared]) or best
    sizes = range(len(best.victims))
    fewer = itertools.chain.from_iterable(itertools.combinations(candidates, n) for n in sizes)
    return next(filter(None, map(evict, itertools.islice(fewer, _MOST_TRIED // len(hosts)))), best)
