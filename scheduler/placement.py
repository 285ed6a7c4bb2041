"""Finds a spot for every member of a job, or for none. Most jobs have one member."""

import math
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate, pairwise

from vramq.broker.model import fit
from vramq.broker.model.attempts import Booking, Member
from vramq.broker.model.hosts import Card, Host
from vramq.broker.model.specs import Request
from vramq.scheduler.strategies import Cost, HostSet, Spot

_Room = tuple[int, Host, Card]
"""A card's free MiB, its host, and the card."""


def choose_spots(request: Request, host_set: HostSet, cost: Cost) -> list[Spot] | None:
    """Returns a spot for each member in order of rank, or None if the job does not fit."""
    if not (request.is_gang or request.model):
        spot = host_set.choose(request, cost)
        return [spot] if spot else None
    everyone = [*host_set.hosts]
    holders = [host for host in everyone if request.model and host.holds_model(request.model)]
    if request.shard_layers:
        return _shards(request, holders) or _shards(request, everyone)
    spots: list[Spot] = []
    for hosts in (holders, everyone):
        while len(spots) < (request.nodes or 1):
            taken = {spot.host.name for spot in spots}
            spot = HostSet([h for h in hosts if h.name not in taken]).choose(request, cost)
            if not spot:
                break
            spots.append(spot)
    return spots if len(spots) == (request.nodes or 1) else None


def members_for(request: Request, spots: Sequence[Spot]) -> list[Member]:
    if request.exclusive:
        spots = [Spot(host, fit.cards_of_whole_host(host, cards)) for host, cards, _ in spots]
    address = None
    if request.is_gang:
        master = spots[0].host.inventory
        one_machine = all(spot.host.inventory.hostname == master.hostname for spot in spots)
        address = master.address or ("127.0.0.1" if one_machine else master.hostname)
    return [
        Member(
            host=host.name,
            queue=host.inventory.queue(cards[0] if cards else None),
            bookings=[
                Booking(
                    uuid=card.uuid, index=card.index, vram_mb=_booking_mb(request, card, layers)
                )
                for card in cards
            ],
            card_model=cards[0].model if cards else None,
            card_mb=cards[0].capacity_mb if cards else None,
            millicores=request.millicores,
            mem_mb=request.mem_mb,
            unified_mb=sum(
                fit.unified_mb(request, card, _booking_mb(request, card, layers)) for card in cards
            ),
            exclusive=request.exclusive,
            booked_port=request.port,
            simulated=any(card.simulated for card in cards),
            layers=layers,
            master_address=address,
        )
        for host, cards, layers in spots
    ]


def _booking_mb(request: Request, card: Card, layers: tuple[int, int] | None) -> int:
    if request.exclusive:
        return card.capacity_mb
    if layers is None or card.exclusive:
        return fit.booking_mb(request, card)
    first, end = layers
    share_mb = (end - first) * (request.model_size_mb or 0) / (request.shard_layers or 1)
    return math.ceil(share_mb) + fit.SHARD_OVERHEAD_MB


def _shards(request: Request, hosts: Collection[Host]) -> list[Spot] | None:
    """Spreads a model's layers over few cards, all on one host if any host can hold them."""
    rooms = [[*_rooms(request, host)] for host in hosts]
    alone = filter(None, (_fewest(request, each) for each in rooms))
    chosen = min(
        alone, key=lambda found: (len(found), sum(room[0] for room in found)), default=None
    )
    chosen = chosen or _fewest(request, [room for each in rooms for room in each])
    if not chosen:
        return None
    # Neighbouring layers stay on one host, since activations pass between them.
    chosen.sort(key=lambda room: (room[1].name, room[2].index))
    bounds = pairwise(accumulate(_apportion(request, [room[0] for room in chosen]), initial=0))
    return [
        Spot(host, [card], layers) for (_, host, card), layers in zip(chosen, bounds, strict=True)
    ]


def _rooms(request: Request, host: Host) -> Iterator[_Room]:
    """Yields cards, roomiest first, while the host has cores and RAM for one more member."""
    cards = fit.usable_cards(request, host)
    per_member = {"jobs": 1, "millicores": request.millicores, "mem_mb": request.mem_mb}
    later = host
    for card in sorted(cards, key=lambda card: -fit.free_mb(host, card)):
        shareable = not card.exclusive or fit.is_idle(host, card)
        if shareable and fit.host_has_room(request, later):
            later = later.plus(per_member)
            yield fit.free_mb(host, card), host, card


def _fewest(request: Request, rooms: list[_Room]) -> list[_Room] | None:
    """Picks the roomiest cards, and last the smallest card that holds the remaining layers."""
    rooms = sorted(rooms, key=lambda room: -room[0])
    left = request.shard_layers or 0
    for position, room in enumerate(rooms):
        enough = [each for each in rooms[position:] if fit.layers_held(request, each[0]) >= left]
        if enough:
            return [*rooms[:position], min(enough, key=lambda each: each[0])]
        left -= fit.layers_held(request, room[0])
    return None


def _apportion(request: Request, free_mb: list[int]) -> list[int]:
    """Divides the layers in proportion to free VRAM: at least one a card, and no more than fit."""
    layers = request.shard_layers or 0
    counts = [1] * len(free_mb)
    due = [layers * each / sum(free_mb) for each in free_mb]
    most = [fit.layers_held(request, each) for each in free_mb]
    for _ in range(layers - len(counts)):
        unfilled = (n for n, count in enumerate(counts) if count < most[n])
        counts[max(unfilled, key=lambda n: due[n] - counts[n])] += 1
    return counts
