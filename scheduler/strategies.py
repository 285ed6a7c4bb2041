"""Which cards a job gets, among those that have room."""

from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

from broker import fit
from broker.hosts import Card, Host
from broker.specs import Request

Cost = Callable[[Request, Host, Card], tuple[float, ...]]
"""The cheapest cards win. Ties go to the first host by name, and the first card."""


class Spot(NamedTuple):
    host: Host
    cards: list[Card]


def first_fit(request: Request, host: Host, card: Card) -> tuple[float, ...]:
    return ()


def best_fit(request: Request, host: Host, card: Card) -> tuple[float, ...]:
    """The tightest card, then the fullest host."""
    return fit.free_mb(host, card), _idle_cards(host)


def worst_fit(request: Request, host: Host, card: Card) -> tuple[float, ...]:
    return (-fit.free_mb(host, card),)


def spread(request: Request, host: Host, card: Card) -> tuple[float, ...]:
    """An idle card, sparing large cards and empty hosts; failing that, the roomiest quiet one."""
    if fit.is_idle(host, card):
        return 0, card.capacity_mb, _idle_cards(host)
    return 1 + _is_busy(host, card), -fit.free_mb(host, card), 0


def pack(wanted: Container[str]) -> Cost:
    """Tightly, to leave room for the queue. An idle card that no waiting job wants is free."""

    def cost(request: Request, host: Host, card: Card) -> tuple[float, ...]:
        spare = card.uuid not in wanted and fit.is_idle(host, card)
        return not spare, _is_busy(host, card), *best_fit(request, host, card)

    return cost


def choose(request: Request, hosts: Iterable[Host], cost: Cost) -> Spot | None:
    hosts = (host for host in hosts if fit.host_has_room(request, host))
    if request.gpus == 0:
        host = min(hosts, key=_cost_without_gpus, default=None)
        return Spot(host, []) if host else None

    cheapest: tuple[list[float], Spot] | None = None
    for host in hosts:
        roomy = (card for card in host.inventory.cards if fit.card_has_room(request, host, card))
        for group in fit.card_groups(request, roomy):
            priced = sorted((cost(request, host, card), card.index, card) for card in group)
            costs, _, cards = zip(*priced[: request.gpus], strict=True)
            total = [sum(column) for column in zip(*costs, strict=True)]
            if cheapest is None or total < cheapest[0]:
                cheapest = total, Spot(host, sorted(cards, key=lambda card: card.index))
    return cheapest[1] if cheapest else None


def _is_busy(host: Host, card: Card) -> bool:
    # An idle card's reading may be from before its last job ended.
    return fit.is_saturated(host.card_reading(card)) and not fit.is_idle(host, card)


def _idle_cards(host: Host) -> int:
    return sum(host.booked_mb(card) == 0 for card in host.inventory.cards)


def _cost_without_gpus(host: Host) -> tuple[bool, int]:
    """Leaves the cores beside cards to the jobs that use those cards."""
    free = host.inventory.millicores - host.booked.get("millicores", 0)
    return bool(host.inventory.cards), -free
