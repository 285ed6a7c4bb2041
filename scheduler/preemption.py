"""Finds the fewest preemptible jobs whose room would let a more urgent one start."""

import functools
import itertools
from collections.abc import Collection, Container, Sequence
from typing import NamedTuple

from vramq.broker.hosts import Host, Running
from vramq.broker.specs import Request
from vramq.scheduler import strategies
from vramq.scheduler.placement import choose_spots
from vramq.scheduler.strategies import HostSet, Spot

# After this many combinations, the search settles for victims of which none can be spared.
_MOST_TRIED = 500


class Eviction(NamedTuple):
    spots: list[Spot]
    victims: Sequence[Running]
    """One member of each job to preempt."""


def cheapest_eviction(request: Request, priority: int, hosts: Collection[Host]) -> Eviction | None:
    """Prefers the fewest victims, then the least urgent, then those that lose the least work."""
    choices = [hosts] if request.is_gang else [[host] for host in hosts]
    options = (_among(request, priority, each) for each in choices)
    return min(filter(None, options), key=_cost, default=None)


def without_jobs(host: Host, jobs: Container[int]) -> Host:
    return functools.reduce(Host.without, (r for r in host.running if r.job in jobs), host)


def _among(request: Request, priority: int, hosts: Collection[Host]) -> Eviction | None:
    def evict(victims: Sequence[Running]) -> Eviction | None:
        jobs = {each.job for each in victims}
        after = HostSet([without_jobs(host, jobs) for host in hosts])
        spots = choose_spots(request, after, strategies.best_fit)
        return Eviction(spots, victims) if spots else None

    by_job = {r.job: r for host in hosts for r in host.running if r.yields_above < priority}
    candidates = sorted(by_job.values(), key=lambda each: (each.yields_above, -each.since))
    if not (best := evict(candidates)):
        return None
    # Sparing the smallest jobs first leaves the fewest victims, if all are on one card.
    for spared in sorted(
        candidates, key=lambda each: (each.vram_mb, -each.yields_above, each.since)
    ):
        best = evict([each for each in best.victims if each is not spared]) or best
    sizes = range(len(best.victims))
    fewer = itertools.chain.from_iterable(itertools.combinations(candidates, n) for n in sizes)
    return next(filter(None, map(evict, itertools.islice(fewer, _MOST_TRIED // len(hosts)))), best)


def _cost(eviction: Eviction) -> tuple[int, float, float]:
    victims = eviction.victims
    return len(victims), sum(each.yields_above for each in victims), -sum(v.since for v in victims)
