"""Finds the fewest --preemptible jobs whose room would let a more urgent one start."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from broker.hosts import Host, Running
from broker.specs import Request
from scheduler import strategies
from scheduler.strategies import Spot

# Beyond so many combinations on one host, a set from which none can be spared will do.
_MOST_TRIED = 500


class Eviction(NamedTuple):
    spot: Spot
    """Its host is as it will be without the victims."""
    victims: Sequence[Running]


def cheapest(request: Request, priority: int, hosts: Iterable[Host]) -> Eviction | None:
    """The fewest victims; then the least urgent; then those that lose the least work."""
    options = (_on_host(request, priority, host) for host in hosts)
    return min(filter(None, options), key=_cost, default=None)


def _on_host(request: Request, priority: int, host: Host) -> Eviction | None:
    def evict(victims: Sequence[Running]) -> Eviction | None:
        after = functools.reduce(Host.without, victims, host)
        spot = strategies.Market([after]).choose(request, strategies.best_fit)
        return Eviction(spot, victims) if spot else None

    candidates = [each for each in host.running if each.preemptible and each.priority < priority]
    candidates.sort(key=lambda each: (each.priority, -each.since))
    if not (best := evict(candidates)):
        return None
    # The smallest are spared first, which on one card leaves the fewest.
    for spared in sorted(candidates, key=lambda each: (each.vram_mb, -each.priority, each.since)):
        best = evict([each for each in best.victims if each is not spared]) or best
    sizes = range(len(best.victims))
    fewer = itertools.chain.from_iterable(itertools.combinations(candidates, n) for n in sizes)
    return next(filter(None, map(evict, itertools.islice(fewer, _MOST_TRIED))), best)


def _cost(eviction: Eviction) -> tuple[int, int, float]:
    victims = eviction.victims
    return len(victims), sum(each.priority for each in victims), -sum(v.since for v in victims)
