"""The planner: hosts and waiting jobs in, placements out. It does no I/O and reads no clock."""

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from broker import fit
from broker.hosts import Host
from broker.jobs import Booking, Member, Placement
from broker.ready import ReadySet
from broker.settings import Strategy
from broker.specs import Request
from broker.units import format_size
from scheduler import strategies
from scheduler.strategies import Cost, Spot

# Keeps the commit script short.
_MOST_PLACEMENTS = 128
_COSTS: dict[Strategy, Cost] = {
    "auto": strategies.spread,
    "first-fit": strategies.first_fit,
    "best-fit": strategies.best_fit,
    "worst-fit": strategies.worst_fit,
}


@dataclass
class Plan:
    hosts: dict[str, Host]
    """The hosts as they would be afterwards."""
    placements: list[Placement] = field(default_factory=list)
    waiting: list[Request] = field(default_factory=list)
    """One request for each ready set that found no room."""
    partial: bool = False
    """It stopped short of the queue's end, so another plan should follow at once."""


def plan(hosts: Iterable[Host], ready_sets: Sequence[ReadySet], strategy: Strategy) -> Plan:
    """Places jobs by priority, then by age. A job that does not fit lets later ones pass."""
    by_name = {host.name: host for host in sorted(hosts, key=lambda host: host.name)}
    first = _fill(by_name, ready_sets, _COSTS[strategy], strategy)
    if strategy != "auto" or not first.placements:
        return first
    # Sharing a card slows its jobs, so `auto` packs only where that makes room for someone.
    if wanted := _wanted_cards(first):
        return _fill(by_name, ready_sets, strategies.pack(wanted), "auto, packing for the queue")
    return first


def _fill(hosts: dict[str, Host], ready_sets: Sequence[ReadySet], cost: Cost, label: str) -> Plan:
    result = Plan(dict(hosts))
    line = [(-ready.priority, ready.heads[0], 0, ready) for ready in ready_sets]
    heapq.heapify(line)
    while line:
        rank, job, position, ready = heapq.heappop(line)
        request = ready.request(hosts.values())
        spot = strategies.choose(request, result.hosts.values(), cost)
        if spot is None:
            # The jobs behind it have the same shape, and room only shrinks during a plan.
            result.waiting.append(request)
            continue
        # Past the heads lie jobs that may be next in line, and whose ids are not known.
        if position == len(ready.heads) or len(result.placements) == _MOST_PLACEMENTS:
            result.partial = True
            result.waiting.append(request)
            break
        member = _member(request, spot)
        rationale = f"{label}: {_describe(spot)}"
        result.placements.append(
            Placement(job=job, ready_set=ready.id, members=[member], rationale=rationale)
        )
        result.hosts[member.host] = spot.host.with_member(member)
        if (position := position + 1) < ready.size:
            following = ready.heads[min(position, len(ready.heads) - 1)]
            heapq.heappush(line, (rank, following, position, ready))
    return result


def _wanted_cards(after: Plan) -> set[str]:
    """The cards on which more free VRAM could let a waiting job start."""
    return {
        card.uuid
        for request in after.waiting
        if request.gpus
        for host in after.hosts.values()
        if fit.host_has_room(request, host)
        for group in fit.card_groups(request, host.inventory.cards)
        for card in group
    }


def _member(request: Request, spot: Spot) -> Member:
    return Member(
        host=spot.host.name,
        queue=spot.host.inventory.queue(spot.cards[0] if spot.cards else None),
        bookings=[
            Booking(uuid=card.uuid, index=card.index, vram_mb=fit.booking_mb(request, card))
            for card in spot.cards
        ],
        millicores=request.millicores,
        mem_mb=request.mem_mb,
        simulated=any(card.simulated for card in spot.cards),
    )


def _describe(spot: Spot) -> str:
    cards = ", ".join(
        f"gpu{card.index} had {format_size(fit.free_mb(spot.host, card))} free"
        for card in spot.cards
    )
    return f"{spot.host.name} {cards or 'had cores free'}"
