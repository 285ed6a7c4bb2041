"""What a host has, what its heartbeats say, and what is booked on it."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, model_validator
from typing_extensions import Self

from vramq.broker.model.placements import Running
from vramq.broker.model.specs import Model
from vramq.broker.units import format_size

# NVML's levels of the PCIe tree, from nearest to farthest, with the labels of `nvidia-smi topo`.
PCIE_LABELS = {0: "BRD", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}
LEGEND = (
    "NV4 is 4 NVLinks, and NVS4 is 4 through an NVSwitch. The rest is PCIe, from near to far: "
    "BRD, PIX, PXB, PHB, NODE, SYS."
)
FARTHEST = max(PCIE_LABELS)
# One NVLink is worth more than any path over PCIe.
NVLINK_SCORE = 100
Status = Literal["registered", "active", "degraded", "offline"]
WHOLE_HOST = "host"


class Link(NamedTuple):
    """The connection between the cards with two indices."""

    first: int
    second: int
    pcie_level: int
    nvlinks: int = 0
    is_switched: bool = False
    """Whether the NVLinks go through an NVSwitch."""

    @property
    def score(self) -> int:
        return NVLINK_SCORE * self.nvlinks + FARTHEST - self.pcie_level

    @property
    def label(self) -> str:
        if self.nvlinks:
            return f"{'NVS' if self.is_switched else 'NV'}{self.nvlinks}"
        return PCIE_LABELS.get(self.pcie_level, "?")


class Card(Model):
    uuid: str
    index: int
    """The card's position in PCI bus order. A MIG instance has a number from 100 on."""
    model: str
    capacity_mb: int
    simulated: bool = False
    exclusive: bool = False
    """Whether the card's compute mode allows only one context, so that it cannot be shared."""
    unified: bool = False
    """Whether the card's memory is the host's RAM."""
    parent: int | None = None
    """For a MIG instance, the position of the device that it is a part of."""
    minor: int | None = None
    """The N of its device's /dev/nvidiaN, which need not be its index."""
    cuda_total_mb: int | None = None
    """The size that CUDA reports, if the card has only a part of that memory."""

    @property
    def is_mig(self) -> bool:
        return self.parent is not None


class Inventory(Model):
    """What a host offers. It changes only when its agent registers."""

    name: str
    hostname: str
    address: str | None = None
    """The address at which other hosts reach this one, if that is not its hostname."""
    boot_id: str
    cards: list[Card] = []
    links: tuple[Link, ...] = ()
    millicores: int
    mem_mb: int
    max_jobs: int
    capabilities: dict[str, str] = {}
    apptainer: str | None = None
    """The path of that program, if the host has it."""
    account: str | None = None
    """The account of its daemons."""
    vramq_command: list[str] = ["vramq"]
    """How ssh can start vramq there, where it may not be on PATH."""
    metadata: dict[str, str] = {}
    broken: list[str] = []
    """A description of each card that could not be read at all."""

    @model_validator(mode="before")
    @classmethod
    def _leave_out_empty_cards(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Lists cards of 0 MiB as broken, since any number of whole-card jobs would fit them."""
        cards = [Card.model_validate(card) for card in dict(fields).get("cards", [])]
        empty = [f"gpu{card.index}: it reports no VRAM" for card in cards if card.capacity_mb <= 0]
        usable = [card for card in cards if card.capacity_mb > 0]
        return fields | {"cards": usable, "broken": [*fields.get("broken", []), *empty]}

    def queue(self, card: Card | None) -> str:
        """Returns the Celery queue of a card's worker, or of the worker for CPU-only jobs."""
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
        """Returns what the host offers, under the same keys as `amounts`."""
        cards = {card.uuid: card.capacity_mb for card in self.cards}
        return {"jobs": self.max_jobs, "millicores": self.millicores, "mem_mb": self.mem_mb} | cards


class Outsider(Model):
    pid: int
    name: str
    user: str
    vram_mb: int
    job: int | None = None
    """The job that it belongs to, if that job did not book this card."""

    def describe(self) -> str:
        process = f"pid {self.pid}, {self.name}, user {self.user}"
        return f"job {self.job}, which did not book this card, {process}" if self.job else process


class CardReading(Model):
    used_mb: int = 0
    outside_mb: int = 0
    """The most VRAM that processes outside vramq held in the last few seconds."""
    outsiders: list[Outsider] = []
    excess_mb: int = 0
    """The VRAM that jobs hold beyond their bookings."""
    busy_percent: int | None = None
    problem: str | None = None
    """Why the card takes no jobs."""
    fault: str | None = None
    """A new fault, which one heartbeat adds to the host's `driver_faults`."""
    is_released: bool = False
    """Whether the agent has let go of the card, since it is drained and has no jobs."""


class Reading(Model):
    """One heartbeat's view of a host."""

    cards: dict[str, CardReading] = {}
    first_doubtful: int | None = None
    """The first device that CUDA may skip, so that jobs must get the later cards by UUID."""
    cpu_percent: float = 0
    memory_percent: float = 0
    problem: str | None = None
    """Why the host cannot start jobs."""


class FileUse(Model):
    """What the files of a host's jobs take of its disk, in bytes."""

    used: int = 0
    budget: int = 0
    by_owner: dict[str, int] = {}
    """The owners who have the most, the largest first. It is empty while there is much room."""


class OwnerReservation(Model):
    """Cards of one host that are kept for one owner's jobs over a period."""

    id: int = 0
    owner: str
    """An account's name, or a `@group`."""
    # Lua writes an empty list as {}.
    members: Annotated[list[str], BeforeValidator(list)] = []
    """The accounts in its group, as its host last found them."""
    cards: list[str]
    begin_at: int
    until_at: int
    made_by: str

    def is_for(self, owner: str) -> bool:
        return owner == self.owner or owner in self.members

    def excludes(self, owner: str, start_s: float, end_s: float) -> bool:
        """Tells whether a job that may run between these times must keep off the cards."""
        overlaps = start_s * 1000 < self.until_at and end_s * 1000 > self.begin_at
        return overlaps and not self.is_for(owner)


_UNREAD = CardReading()
_MOST_REMEMBERED = 4096
_CHANGED_BY_BOOKINGS = (
    "fingerprint",
    "memo",
    "unbooked_cards",
    "cores_and_cards_booked",
    "preemptible",
    "yields_above",
)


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
    """The reason for each drain, by card UUID or WHOLE_HOST."""
    faults: Mapping[str, str] = field(default_factory=dict)
    """Why cards were taken out for their jobs' failures, by UUID."""
    driver_faults: Mapping[str, str] = field(default_factory=dict)
    """Why cards were taken out for what the driver reported, by UUID. A reboot clears these."""
    running: tuple[Running, ...] = ()
    models: Sequence[str] = ()
    reserved: Sequence[OwnerReservation] = ()
    files: FileUse = field(default_factory=FileUse)
    has_left: bool = False
    """Whether its agent was stopped on purpose."""

    # A Host is immutable and usually lasts through many plans, so these values are cached.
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
    def open_cards(self) -> int:
        return len(self.inventory.cards) if self.takes_jobs else 0

    @cached_property
    def measures_busy(self) -> bool:
        return any(each.busy_percent is not None for each in self.reading.cards.values())

    @cached_property
    def unbooked_cards(self) -> int:
        return self.open_cards and sum(not self.booked_mb(card) for card in self.inventory.cards)

    @cached_property
    def cores_and_cards_booked(self) -> tuple[float, float]:
        """Returns what is booked, if the host has cards."""
        if not self.largest_card_mb:
            return 0, 0
        vram_mb = sum(map(self.booked_mb, self.inventory.cards))
        return self.booked.get("millicores", 0) / 1000, vram_mb / self.largest_card_mb

    @cached_property
    def preemptible(self) -> list[Running]:
        return [each for each in self.running if each.preemptible]

    @cached_property
    def yields_above(self) -> float:
        return min((each.yields_above for each in self.preemptible), default=math.inf)

    @cached_property
    def fingerprint(self) -> str:
        """Returns a text that is equal for hosts which fit requests alike, names aside."""
        inventory, booked = self.inventory, self.booked
        if not self.takes_jobs or booked.get("jobs", 0) >= inventory.max_jobs:
            return ""
        if booked.get("exclusive"):
            return ""
        vram = [booked.get(card.uuid, 0) for card in inventory.cards]
        cores = inventory.millicores - booked.get("millicores", 0)
        ram = inventory.mem_mb - booked.get("mem_mb", 0)
        return f"{self._unbooked_fingerprint} {vram} {cores} {ram} {not booked.get('jobs')}"

    @cached_property
    def _unbooked_fingerprint(self) -> str:
        cards = []
        for card in self.inventory.cards:
            seen = self.card_reading(card)
            closed = bool(self.card_problem(card) or card.uuid in self.drained)
            cards.append(
                f"{card.index} {card.model!r} {card.capacity_mb} {card.exclusive} {card.is_mig} "
                f"{card.unified} {seen.outside_mb + seen.excess_mb} {closed}"
            )
        links, capabilities = hash(self.inventory.links), self.inventory.capabilities
        has_apptainer = bool(self.inventory.apptainer)
        return f"{cards} {links} {self.reading.memory_percent} {capabilities} {has_apptainer}"

    @cached_property
    def memo(self) -> dict[Hashable, Any]:
        """Returns the cache of what the planner has computed about this host."""
        return {}

    def remember(self, key: Hashable, value: object) -> None:
        if len(self.memo) >= _MOST_REMEMBERED:
            self.memo.clear()
        self.memo[key] = value

    def holds_model(self, name: str) -> bool:
        """Tells whether the host holds the model. Case is ignored, and the publisher optional."""
        wanted = name.lower()
        return any(
            wanted in (each.lower(), each.lower().rpartition("/")[2]) for each in self.models
        )

    def card_reading(self, card: Card) -> CardReading:
        return self.reading.cards.get(card.uuid, _UNREAD)

    def card_problem(self, card: Card) -> str | None:
        reading = self.card_reading(card)
        problem = self.driver_faults.get(card.uuid) or reading.problem or self.faults.get(card.uuid)
        if reading.is_released and not (self.drain_reason(card) or self.drain_reason(None)):
            return problem or "not measured since it was resumed"
        return problem

    def drain_reason(self, card: Card | None) -> str | None:
        return self.drained.get(card.uuid if card else WHOLE_HOST)

    def booked_mb(self, card: Card) -> int:
        return self.booked.get(card.uuid, 0)

    def used_mb(self, card: Card) -> int:
        """Returns the VRAM in use. On a simulated card, that is what is booked."""
        return self.booked_mb(card) if card.simulated else self.card_reading(card).used_mb

    def plus(self, amounts: Mapping[str, int]) -> Self:
        """Returns the host with `amounts` booked. The result is cached, and so keeps its memo."""
        key = tuple(amounts.items())
        if key not in self.memo:
            self.remember(key, self._rebooked(amounts, 1, self.running))
        found: Self = self.memo[key]
        return found

    def with_running(self, running: Running) -> Self:
        return self._rebooked(running.amounts, 1, (*self.running, running))

    def without(self, running: Running) -> Self:
        key = (running.token, running.since)
        if key not in self.memo:
            others = tuple([each for each in self.running if each is not running])
            self.remember(key, self._rebooked(running.amounts, -1, others))
        found: Self = self.memo[key]
        return found

    def _rebooked(
        self, amounts: Mapping[str, int], sign: int, running: tuple[Running, ...]
    ) -> Self:
        """Returns a copy that keeps the cached values which do not depend on bookings."""
        booked = dict(self.booked)
        for key, amount in amounts.items():
            booked[key] = booked.get(key, 0) + sign * amount
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), booked=booked, running=running)
        for name in _CHANGED_BY_BOOKINGS:
            vars(copy).pop(name, None)
        return copy
