"""What a host has, what its heartbeats say, and what is booked on it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Self

from broker.jobs import Member
from broker.specs import Model
from broker.units import format_size

Status = Literal["registered", "active", "degraded", "offline"]
WHOLE_HOST = "host"


class Card(Model):
    uuid: str
    index: int
    """Its place in PCI bus order, which is how jobs are told to count."""
    model: str
    capacity_mb: int
    simulated: bool = False
    exclusive: bool = False
    """Its compute mode allows one context, so it cannot be shared."""
    unified: bool = False
    """Its memory is the host's RAM."""


class Inventory(Model):
    """What a host offers. It changes only when its agent starts."""

    name: str
    hostname: str
    boot_id: str
    cards: list[Card] = []
    millicores: int
    mem_mb: int
    max_jobs: int
    capabilities: dict[str, str] = {}
    metadata: dict[str, str] = {}
    broken: list[str] = []
    """Cards that could not be read at all."""

    def queue(self, card: Card | None) -> str:
        """The Celery queue of a card's worker, or of the worker for CPU-only jobs."""
        return f"gpu{card.index}@{self.name}" if card else f"cpu@{self.name}"

    def queues(self) -> dict[str, Card | None]:
        return {self.queue(card): card for card in [*self.cards, None]}

    def describe(self) -> str:
        models = Counter(f"{card.model} ({format_size(card.capacity_mb)})" for card in self.cards)
        cards = ", ".join(f"{number} x {model}" for model, number in models.items())
        note = self.metadata.get("note")
        return f"{self.name} offers {cards or 'CPU slots only'}" + (f": {note}" if note else "")

    def capacity(self) -> dict[str, int]:
        """By the same keys as `amounts`."""
        cards = {card.uuid: card.capacity_mb for card in self.cards}
        return {"jobs": self.max_jobs, "millicores": self.millicores, "mem_mb": self.mem_mb} | cards


def amounts(member: Member) -> dict[str, int]:
    """What a member books. bookings.lua keeps the running sums under the same keys."""
    cards = {booking.uuid: booking.vram_mb for booking in member.bookings}
    return {"jobs": 1, "millicores": member.millicores, "mem_mb": member.mem_mb} | cards


class Outsider(Model):
    pid: int
    name: str
    user: str
    vram_mb: int

    def describe(self) -> str:
        return f"pid {self.pid}, {self.name}, user {self.user}"


class CardReading(Model):
    used_mb: int = 0
    outside_mb: int = 0
    """Held by processes that are not vramq's jobs, at its highest in the last seconds."""
    outsiders: list[Outsider] = []
    excess_mb: int = 0
    """Held by jobs beyond their bookings."""
    busy_percent: int | None = None
    problem: str | None = None
    """Why the card takes no jobs."""


class Reading(Model):
    """One heartbeat's view of a host."""

    cards: dict[str, CardReading] = {}
    cpu_percent: float = 0
    memory_percent: float = 0
    problem: str | None = None
    """Why the host cannot start jobs."""


_UNREAD = CardReading()


@dataclass(frozen=True)
class Host:
    inventory: Inventory
    status: Status = "active"
    reason: str | None = None
    reading: Reading = field(default_factory=Reading)
    booked: Mapping[str, int] = field(default_factory=dict)
    registered_at: int = 0
    last_heartbeat: int | None = None
    processes: Mapping[str, int] = field(default_factory=dict)
    """The pid of the agent, and of each Celery worker by its queue."""
    drained: Mapping[str, str] = field(default_factory=dict)
    """Reasons, by card UUID or WHOLE_HOST."""
    faults: Mapping[str, str] = field(default_factory=dict)
    """Why cards were taken out, by UUID."""

    @property
    def name(self) -> str:
        return self.inventory.name

    def card_reading(self, card: Card) -> CardReading:
        return self.reading.cards.get(card.uuid, _UNREAD)

    def card_problem(self, card: Card) -> str | None:
        return self.card_reading(card).problem or self.faults.get(card.uuid)

    def drain_reason(self, card: Card | None) -> str | None:
        return self.drained.get(card.uuid if card else WHOLE_HOST)

    def booked_mb(self, card: Card) -> int:
        return self.booked.get(card.uuid, 0)

    def used_mb(self, card: Card) -> int:
        """A simulated card holds what is booked on it."""
        return self.booked_mb(card) if card.simulated else self.card_reading(card).used_mb

    def with_member(self, member: Member) -> Self:
        return replace(self, booked=Counter(self.booked) + Counter(amounts(member)))
