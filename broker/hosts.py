"""What a host has, what its heartbeats say, and what is booked on it."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from pydantic import model_validator
from typing_extensions import Self

from vramq.broker.jobs import Assignment, Member, Placement
from vramq.broker.specs import Model
from vramq.broker.units import format_size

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
    address: str | None = None
    """By which other hosts reach it, if not by its hostname."""
    boot_id: str
    cards: list[Card] = []
    millicores: int
    mem_mb: int
    max_jobs: int
    capabilities: dict[str, str] = {}
    metadata: dict[str, str] = {}
    broken: list[str] = []
    """Cards that could not be read at all."""

    @model_validator(mode="before")
    @classmethod
    def _leave_out_empty_cards(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """A card of 0 MiB would have room for any number of jobs that ask for a whole card."""
        cards = [Card.model_validate(card) for card in dict(fields).get("cards", [])]
        empty = [f"gpu{card.index}: it reports no VRAM" for card in cards if card.capacity_mb <= 0]
        usable = [card for card in cards if card.capacity_mb > 0]
        return fields | {"cards": usable, "broken": [*fields.get("broken", []), *empty]}

    def queue(self, card: Card | None) -> str:
        """The Celery queue of a card's worker, or of the worker for CPU-only jobs."""
        return f"gpu{card.index}@{self.name}" if card else f"cpu@{self.name}"

    def queues(self) -> dict[str, Card | None]:
        return {self.queue(card): card for card in [*self.cards, None]}

    def describe(self) -> str:
        return f"{self.name} offers {self.offering()}"

    def offering(self) -> str:
        models = Counter(f"{card.model} ({format_size(card.capacity_mb)})" for card in self.cards)
        cards = ", ".join(f"{number} x {model}" for model, number in models.items())
        note = self.metadata.get("note")
        return (cards or "CPU slots only") + (f": {note}" if note else "")

    def capacity(self) -> dict[str, int]:
        """By the same keys as `amounts`."""
        cards = {card.uuid: card.capacity_mb for card in self.cards}
        return {"jobs": self.max_jobs, "millicores": self.millicores, "mem_mb": self.mem_mb} | cards


def amounts(member: Member | Assignment) -> dict[str, int]:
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


class Running(NamedTuple):
    """A member that holds bookings, as the planner sees it. Times are seconds."""

    token: str
    job: int
    owner: str
    priority: int
    amounts: Mapping[str, int]
    vram_mb: int
    since: float
    ends_by: float
    """Infinite without a time limit."""
    estimate_s: float | None = None
    preemptible: bool = False
    stopping: bool = False
    one_per_card: str | None = None
    """As in Request."""
    yields_to_equals: bool = False
    """A job of the same priority may preempt it too."""

    @property
    def yields_above(self) -> float:
        """The priority above which a job may preempt this one."""
        if not self.preemptible:
            return math.inf
        return self.priority - 1 if self.yields_to_equals else self.priority

    @classmethod
    def starting(
        cls, placement: Placement, rank: int, owner: str, priority: int, now: float
    ) -> Self:
        member = placement.members[rank]
        return cls(
            token=f"{placement.job}-{rank}",
            job=placement.job,
            owner=owner,
            priority=priority,
            amounts=amounts(member),
            vram_mb=sum(booking.vram_mb for booking in member.bookings),
            since=now,
            ends_by=now + (placement.time_s or math.inf),
            estimate_s=placement.estimate_s,
        )

    @classmethod
    def of(cls, token: str, assignment: Assignment) -> Self:
        since = assignment.since / 1000
        return cls(
            token=token,
            job=assignment.job,
            owner=assignment.owner,
            priority=assignment.priority,
            amounts=amounts(assignment),
            since=since,
            ends_by=since + (assignment.time_s or math.inf),
            estimate_s=assignment.estimate_s,
            preemptible=assignment.preemptible,
            stopping=assignment.stopping,
            one_per_card=assignment.pool,
            yields_to_equals=bool(assignment.pool),
            vram_mb=sum(booking.vram_mb for booking in assignment.bookings),
        )


_UNREAD = CardReading()
_MOST_REMEMBERED = 4096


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
    running: tuple[Running, ...] = ()
    models: Sequence[str] = ()

    # A host never changes, and most of them last through many plans.
    @cached_property
    def name(self) -> str:
        return self.inventory.name

    @cached_property
    def takes_jobs(self) -> bool:
        return self.status == "active" and not self.drain_reason(None)

    @cached_property
    def largest_card_mb(self) -> int:
        return max((card.capacity_mb for card in self.inventory.cards), default=0)

    @cached_property
    def yields_above(self) -> float:
        return min((each.yields_above for each in self.running), default=math.inf)

    @cached_property
    def fingerprint(self) -> str:
        """Equal for hosts on which the same requests fit in the same way, unless they name one."""
        inventory, booked = self.inventory, self.booked
        if not self.takes_jobs or booked.get("jobs", 0) >= inventory.max_jobs:
            return ""
        vram = [booked.get(card.uuid, 0) for card in inventory.cards]
        cores = inventory.millicores - booked.get("millicores", 0)
        ram = inventory.mem_mb - booked.get("mem_mb", 0)
        return f"{self._unbooked_fingerprint} {vram} {cores} {ram}"

    @cached_property
    def _unbooked_fingerprint(self) -> str:
        cards = [
            f"{card.index} {card.model!r} {card.capacity_mb} {card.exclusive} "
            f"{seen.outside_mb + seen.excess_mb} {seen.busy_percent} "
            f"{bool(seen.problem or card.uuid in self.faults or card.uuid in self.drained)}"
            for card in self.inventory.cards
            for seen in [self.card_reading(card)]
        ]
        return f"{cards} {self.reading.memory_percent} {self.inventory.capabilities}"

    @cached_property
    def memo(self) -> dict[Hashable, Any]:
        """What the planner has worked out about it."""
        return {}

    def remember(self, key: Hashable, value: object) -> None:
        if len(self.memo) >= _MOST_REMEMBERED:
            self.memo.clear()
        self.memo[key] = value

    def holds_model(self, name: str) -> bool:
        """With or without its publisher, in any case."""
        wanted = name.lower()
        return any(
            wanted in (each.lower(), each.lower().rpartition("/")[2]) for each in self.models
        )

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

    def plus(self, amounts: Mapping[str, int]) -> Self:
        """The same host for the same amounts, so that what is known of it is kept."""
        if (key := tuple(amounts.items())) not in self.memo:
            self.remember(key, self._rebooked(amounts, 1, self.running))
        found: Self = self.memo[key]
        return found

    def with_running(self, running: Running) -> Self:
        return self._rebooked(running.amounts, 1, (*self.running, running))

    def without(self, running: Running) -> Self:
        if (key := (running.token, running.since)) not in self.memo:
            others = tuple([each for each in self.running if each is not running])
            self.remember(key, self._rebooked(running.amounts, -1, others))
        found: Self = self.memo[key]
        return found

    def _rebooked(
        self, amounts: Mapping[str, int], sign: int, running: tuple[Running, ...]
    ) -> Self:
        """A copy that keeps what is known of this host, but for what bookings change."""
        booked = dict(self.booked)
        for key, amount in amounts.items():
            booked[key] = booked.get(key, 0) + sign * amount
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), booked=booked, running=running)
        for name in ("fingerprint", "memo", "yields_above"):
            vars(copy).pop(name, None)
        return copy
