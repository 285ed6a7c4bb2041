"""Chooses among one host's cards by the links between them."""

import functools
from collections.abc import Collection, Sequence
from itertools import combinations

from vramq.broker.links import NVLINK_SCORE, Link

# Every set of these many cards is tried, which is at most 12,870 sets.
_MOST_COMPARED = 16

Links = tuple[Link, ...]


def best_sets(links: Links, cheapest_first: Sequence[int], size: int) -> list[tuple[int, ...]]:
    """Returns the sets of `size` cards whose links have the highest total score."""
    candidates = cheapest_first[: max(size, _MOST_COMPARED)] if size > 1 else cheapest_first
    return _best_sets(links, tuple(sorted(candidates)), size)


def has_nvlink(links: Links, cards: Collection[int]) -> bool:
    """Tells whether each of the cards has an NVLink to another of them."""
    scores = _scores(links)
    return all(any(scores.get((a, b), 0) >= NVLINK_SCORE for b in cards) for a in cards)


def score_lost(links: Links, taken: Collection[int], idle: Collection[int]) -> int:
    """Returns the score of the links that taking these cards cuts off from the other idle ones."""
    scores = _scores(links)
    left = [card for card in idle if card not in taken]
    return sum(scores.get((a, b), 0) for a in taken if a in idle for b in left)


@functools.lru_cache(maxsize=1024)
def _best_sets(links: Links, candidates: tuple[int, ...], size: int) -> list[tuple[int, ...]]:
    scores = _scores(links)
    totals = {
        cards: sum(scores.get(pair, 0) for pair in combinations(cards, 2))
        for cards in combinations(candidates, size)
    }
    best = max(totals.values())
    return [cards for cards, total in totals.items() if total == best]


@functools.lru_cache(maxsize=256)
def _scores(links: Links) -> dict[tuple[int, int], int]:
    one_way = {(link.first, link.second): link.score for link in links}
    return one_way | {(second, first): score for (first, second), score in one_way.items()}
