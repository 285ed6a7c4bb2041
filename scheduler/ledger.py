"""The hosts as one plan changes them: what it books, what it keeps, and each owner's share."""

import functools
import math
from collections import defaultdict
from operator import attrgetter
from typing import NamedTuple

from broker import fit
from broker.hosts import amounts
from broker.jobs import Booking, Member
from broker.situation import Situation
from broker.specs import Request
from broker.units import format_size
from scheduler.strategies import Market, Spot


class Hold(NamedTuple):
    """A reservation at work."""

    member: Member
    priority: int
    by: float
    """Work that is sure to end by then does not delay the job."""
    overdue: bool

    def binds(self, priority: int, ends_by: float) -> bool:
        return self.priority + self.overdue > priority and not ends_by <= self.by < math.inf


class Ledger:
    def __init__(self, situation: Situation) -> None:
        self.hosts = dict(
            zip(map(attrgetter("name"), situation.hosts), situation.hosts, strict=True)
        )
        self.holds: dict[int, Hold] = {}
        """By the job that each is for."""
        self.now = situation.now
        self._situation = situation
        self._booked: list[tuple[str, Member, Spot]] = []
        self._markets: dict[tuple[int, ...], Market] = {}

    def book(self, job: int, owner: str, member: Member, spot: Spot) -> None:
        self.hosts[member.host] = self.hosts[member.host].plus(amounts(member))
        self._booked.append((owner, member, spot))
        self.holds.pop(job, None)
        self._markets.clear()

    def hold(self, job: int, hold: Hold) -> None:
        self.holds[job] = hold
        self._markets.clear()

    def binding(self, job: int, priority: int, ends_by: float) -> tuple[int, ...]:
        """The jobs whose holds this one must respect."""
        holds = self.holds.items()
        return tuple(
            [other for other, hold in holds if other != job and hold.binds(priority, ends_by)]
        )

    def market(self, binding: tuple[int, ...] = ()) -> Market:
        """The hosts, less what is kept for these jobs."""
        if binding not in self._markets:
            hosts = dict(self.hosts) if binding else self.hosts
            for other in binding:
                member = self.holds[other].member
                hosts[member.host] = hosts[member.host].plus(amounts(member))
            self._markets[binding] = Market(hosts.values())
        return self._markets[binding]

    def over_cap(self, owner: str, request: Request, spot: Spot) -> str | None:
        """Which of the owner's caps the job would pass."""
        policy = self._situation.policy
        if not request.gpus or not (policy.max_gpus_per_owner or policy.max_vram_per_owner):
            return None
        gpus, vram_mb = (held[owner] for held in self._held)
        mine = [(m, s) for who, m, s in self._booked if who == owner]
        for member, place in [*mine, (member_for(request, spot), spot)]:
            for booking, card in zip(member.bookings, place.cards, strict=True):
                gpus, vram_mb = gpus + booking.vram_mb / card.capacity_mb, vram_mb + booking.vram_mb
        if policy.max_gpus_per_owner and round(gpus, 6) > policy.max_gpus_per_owner:
            return (
                f"{owner} would hold {gpus:.3g} GPUs, over the cap of {policy.max_gpus_per_owner:g}"
            )
        if policy.max_vram_per_owner and vram_mb > policy.max_vram_per_owner:
            cap = format_size(policy.max_vram_per_owner)
            return f"{owner} would hold {format_size(int(vram_mb))}, over the cap of {cap}"
        return None

    @functools.cached_property
    def _held(self) -> tuple[dict[str, float], dict[str, float]]:
        gpus: dict[str, float] = defaultdict(float)
        vram_mb: dict[str, float] = defaultdict(float)
        for host in self._situation.hosts:
            for running in host.running if host.status != "offline" else ():
                for card in host.inventory.cards:
                    gpus[running.owner] += running.amounts.get(card.uuid, 0) / card.capacity_mb
                vram_mb[running.owner] += running.vram_mb
        return gpus, vram_mb


def member_for(request: Request, spot: Spot) -> Member:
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
