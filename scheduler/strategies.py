"""The strategies that choose cards for a job, among those that have room."""

import functools
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, zip_longest
from operator import attrgetter, itemgetter
from typing import NamedTuple

from typing_extensions import Self

from vramq.broker.model import fit
from vramq.broker.model.hosts import NVLINK_SCORE, Card, Host, Link
from vramq.broker.model.specs import Request

Cost = Callable[[Request, Host, Card], tuple[float, ...]]
"""The price of a card. The cheapest wins, and ties go to the first host by name and first card."""

_Offer = tuple[list[float], list[int]]
"""A host's total cost, and the indices of the cards."""
_MOST_FINGERPRINTS = 8192
# Each idle card of a host adds this share of a card to its price, which keeps emptier hosts whole.
_IDLE_CARD_SHARE = 0.1
# Every set of these many cards is tried, which is at most 12,870 sets.
_MOST_COMPARED = 16

Links = tuple[Link, ...]


class Spot(NamedTuple):
    """The host and cards for one member of a job."""

    host: Host
    cards: list[Card]
    layers: tuple[int, int] | None = None


class HostSet:
    """Hosts to choose among, in order of name. Hosts with equal fingerprints are priced once."""

    def __init__(self, hosts: Collection[Host]) -> None:
        self.hosts = hosts

    def choose(self, request: Request, cost: Cost) -> Spot | None:
        offers: Sequence[tuple[_Offer | None, Host]]
        is_cacheable = cost in _CACHEABLE or isinstance(cost, TightFit)
        if is_cacheable and not request.names_places:
            seen, made = _offers(cost, fit_key(request))
            hosts = self._by_fingerprint
            if len(seen) > _MOST_FINGERPRINTS:
                seen.clear()
                made.clear()
            for fingerprint in self._fingerprints - seen:
                if offer := _offer(request, hosts[fingerprint], cost):
                    made[fingerprint] = offer
                seen.add(fingerprint)
            offers = [
                (made[fingerprint], hosts[fingerprint])
                for fingerprint in made.keys() & self._fingerprints
            ]
        else:
            distinct = self.hosts if request.names_places else self._by_fingerprint.values()
            offers = [(_offer(request, host, cost), host) for host in distinct]
        priced = [(offer[0], host.name, offer[1], host) for offer, host in offers if offer]
        if not priced:
            return None
        _, _, indices, host = min(priced)
        return Spot(host, [card for card in host.inventory.cards if card.index in indices])

    def may_fit(self, request: Request) -> bool:
        """Tests quickly for room. False is certain, but True is not."""
        return fit.may_hold(request, self._most_room)

    def most_room_mb(self, gpus: int) -> float:
        """Returns the most VRAM that is free on each of so many cards of one host."""
        return self._most_room[gpus - 1] if 0 < gpus <= len(self._most_room) else 0

    @functools.cached_property
    def _by_fingerprint(self) -> dict[str, Host]:
        # The order is reversed so that the first host with each fingerprint wins.
        hosts = [*self.hosts][::-1]
        return dict(zip(map(attrgetter("fingerprint"), hosts), hosts, strict=True))

    @functools.cached_property
    def _fingerprints(self) -> set[str]:
        return set(self._by_fingerprint)

    @functools.cached_property
    def _most_room(self) -> list[float]:
        """Returns a list whose item N is the most VRAM free on each of N + 1 cards of one host."""
        # A host that takes no more jobs has an empty fingerprint.
        rooms = {fit.rooms(host) for key, host in self._by_fingerprint.items() if key}
        return [max(column) for column in zip_longest(*rooms, fillvalue=0)]


def first_fit(request: Request, host: Host, card: Card) -> tuple[float, ...]:
    return ()


def best_fit(request: Request, host: Host, card: Card) -> tuple[float, ...]:
    """Prefers the card with the least free VRAM, then the host with the fewest idle cards."""
    return _room_mb(host, card), fit.idle_cards(host)


@dataclass(frozen=True)
class TightFit:
    """Prefers the tightest card, on a host where the job strands little VRAM for want of cores."""

    cores_per_card: int
    """What the jobs of this cluster take, and so what free VRAM needs in order to be of use."""

    @classmethod
    def on(cls, hosts: Iterable[Host]) -> Self:
        uses = [*map(attrgetter("cores_and_cards_booked"), hosts)]
        cores, cards = sum(map(itemgetter(0), uses)), sum(map(itemgetter(1), uses))
        return cls(round(cores / cards) if cards else 0)

    def __call__(self, request: Request, host: Host, card: Card) -> tuple[float, ...]:
        return (_room_mb(host, card) + self.host_price(request, host) / request.gpus,)

    def host_price(self, request: Request, host: Host) -> float:
        card_mb = host.largest_card_mb
        price = _IDLE_CARD_SHARE * card_mb * fit.idle_cards(host)
        if not self.cores_per_card:
            return price
        mb_per_millicore = card_mb / self.cores_per_card / 1000
        millicores = host.inventory.millicores - host.booked.get("millicores", 0)
        stranded_mb = fit.total_room_mb(host) - millicores * mb_per_millicore
        change_mb = request.millicores * mb_per_millicore - request.gpus * (
            request.vram_mb or card_mb
        )
        return price + max(0, stranded_mb + change_mb) - max(0, stranded_mb)


def worst_fit(request: Request, host: Host, card: Card) -> tuple[float, ...]:
    return (-_room_mb(host, card),)


def spread(request: Request, host: Host, card: Card) -> tuple[float, ...]:
    """Prefers a small idle card on a well-used host, then the roomiest card."""
    if fit.is_idle(host, card):
        return 0, card.capacity_mb, fit.idle_cards(host)
    return 1, -fit.free_mb(host, card), 0


class Spread(TightFit):
    """Works like `spread`, but among idle cards it also avoids stranding VRAM."""

    def __call__(self, request: Request, host: Host, card: Card) -> tuple[float, ...]:
        kind, size, _ = spread(request, host, card)
        return kind, size, self.host_price(request, host) if fit.is_idle(host, card) else 0


def pack(wanted: Container[str]) -> Cost:
    """Returns a cost that packs tightly, but first uses idle cards that no waiting job wants."""

    def cost(request: Request, host: Host, card: Card) -> tuple[float, ...]:
        spare = card.uuid not in wanted and fit.is_idle(host, card)
        return not spare, *best_fit(request, host, card)

    return cost


def least_share(request: Request, host: Host, card: Card) -> tuple[float, ...]:
    """Prefers the card on which the job counts least against its owner's cap."""
    booking_mb = fit.booking_mb(request, card)
    return booking_mb / card.capacity_mb, booking_mb


# These costs depend only on a host's fingerprint, so their offers can be cached.
_CACHEABLE = (first_fit, best_fit, worst_fit, spread)


@functools.lru_cache(maxsize=512)
def _offers(cost: Cost, key: Hashable) -> tuple[set[str], dict[str, _Offer]]:
    """Returns the cache for a cost and fit key: the fingerprints seen, and their offers."""
    return set(), {}


def fit_key(request: Request) -> Hashable:
    """Returns a key that is equal for requests that fit the same places."""
    sizes = request.gpus, request.vram_mb, request.least_mb, request.millicores, request.mem_mb
    gang = request.nodes, request.shard_layers, request.model_size_mb
    places = request.gpu_type, request.host, request.exclude, request.avoid, request.port
    kinds = request.auto, request.has_image, request.exclusive
    return *kinds, *sizes, *gang, *places, *request.require.items()


def _offer(request: Request, host: Host, cost: Cost) -> _Offer | None:
    gpus = request.gpus
    if not (fit.may_hold(request, fit.rooms(host)) and fit.host_has_room(request, host)):
        return None
    if not gpus:
        # A CPU-only job prefers a host without cards, to leave cores for the jobs that use cards.
        cores = host.inventory.millicores - host.booked.get("millicores", 0)
        price = cost.host_price(request, host) if isinstance(cost, TightFit) else 0
        return [bool(host.inventory.cards), price, -cores], []
    offers = []
    roomy = (card for card in host.inventory.cards if fit.card_has_room(request, host, card))
    for group in fit.card_groups(request, roomy):
        prices = {card.index: cost(request, host, card) for card in group}
        offers.append(_best_offer(host, prices, gpus, links_come_first=cost is not least_share))
    return min(offers, key=lambda offer: offer[0], default=None)


def _best_offer(
    host: Host, prices: Mapping[int, tuple[float, ...]], gpus: int, links_come_first: bool
) -> _Offer:
    """Takes the best-linked cards, then the cheapest, then those that break up the fewest links."""
    links = host.inventory.links
    cheapest_first = sorted(prices, key=lambda index: (prices[index], index))
    sets: Sequence[Sequence[int]] = [cheapest_first[:gpus]]
    idle: list[int] = []
    if links:
        sets = best_sets(links, cheapest_first, gpus)
        idle = fit.idle_indices(host)

    def price(cards: Sequence[int]) -> list[float]:
        return [sum(column) for column in zip(*(prices[index] for index in cards), strict=True)]

    total = min(map(price, sets))
    lost, cards = min(
        (score_lost(links, each, idle), each) for each in sets if price(each) == total
    )
    lacks_nvlink = links_come_first and gpus > 1 and not has_nvlink(links, cards)
    return [lacks_nvlink, *total, lost], [*cards]


def _room_mb(host: Host, card: Card) -> int:
    # A desktop's few MiB must not decide between idle cards, since their links should.
    return card.capacity_mb if fit.is_idle(host, card) else fit.free_mb(host, card)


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
