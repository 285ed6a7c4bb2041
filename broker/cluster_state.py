"""All that the planner is given, and what it proposes besides placements. Times are seconds."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from vramq.broker import fit, vram_sizes
from vramq.broker.constants import STARTS_HALF_LIFE_S
from vramq.broker.hosts import Host
from vramq.broker.policy import Policy
from vramq.broker.specs import Model, Request, Shape

PRIORITIES = range(1, 6)
HEADS = 32
"""How many of a set's jobs the planner sees at once."""
_UNKNOWN_RUN_S = 3600


class Head(NamedTuple):
    id: int
    since: float
    """When its wait began, in seconds."""


class ReadySet(NamedTuple):
    """The waiting jobs that the planner cannot tell apart."""

    id: str
    priority: int
    shape: Shape
    heads: Sequence[Head]
    """The first of its jobs, in order."""
    size: int
    learned_mb: int | None = None
    growth: vram_sizes.Growth | None = None
    avoid: str | None = None
    """The card on which its jobs just failed."""
    run_time_s: float | None = None
    """What jobs of its kind have lately taken."""
    deadline: float | None = None

    @property
    def estimate_s(self) -> float | None:
        return self.shape.request.time_s or self.run_time_s

    @property
    def expected_s(self) -> float | None:
        return min(filter(None, [self.shape.request.time_s, self.run_time_s]), default=None)

    def request(self, hosts: Iterable[Host]) -> Request:
        """What to find room for."""
        request = self.shape.request
        if not (self.learned_mb or self.growth or self.avoid or request.one_per_card):
            return request
        present = [host for host in hosts if host.status != "offline"]
        request = vram_sizes.sized(
            request, self.learned_mb, self.growth, (h.inventory for h in present)
        )
        if key := request.one_per_card:
            siblings = [r for host in present for r in host.running if r.one_per_card == key]
            taken = tuple(sorted({uuid for each in siblings for uuid in each.amounts}))
            # Once one of these jobs runs, the others only add speed, so nobody waits for them.
            update = {"avoid": taken, "free_room_only": True} if siblings else {}
            return request.model_copy(update=update)
        if self.avoid:
            elsewhere = request.model_copy(update={"avoid": (self.avoid,)})
            if any(fit.usable_cards(elsewhere, host) for host in present):
                return elsewhere
        return request


class Reservation(Model):
    """Cards kept for a waiting job."""

    job: int
    hosts: list[str]
    cards: list[str]
    overdue: bool = False
    """Whether it also binds jobs of the same priority."""


class Preemption(NamedTuple):
    job: int
    token: str
    """Of one of its members, which tells the attempt."""
    for_job: int


class QueuePosition(NamedTuple):
    """Where a queued job waits, or would were it not held."""

    ready_set: str
    ahead: int
    """Jobs of that set."""


class Starts(NamedTuple):
    """How many jobs an owner has lately started. placing.lua keeps the same sum."""

    number: float = 0
    at: float = 0

    def faded(self, now: float) -> float:
        return float(self.number * 0.5 ** (max(0, now - self.at) / STARTS_HALF_LIFE_S))


@dataclass(frozen=True)
class ClusterState:
    hosts: Sequence[Host]
    ready_sets: Sequence[ReadySet]
    now: float = 0
    policy: Policy = field(default_factory=Policy)
    reservations: Sequence[Reservation] = ()
    """Of the last plan. They stay put, so that freed room reaches the job it was freed for."""
    starts: Mapping[str, Starts] = field(default_factory=dict)
    usual_run_s: float | None = None
    """What jobs of all kinds have lately taken."""
    may_reserve: bool = True
    """Whether to look for more jobs to keep cards for, which on a long queue is dear."""

    def run_time(self, ready: ReadySet) -> float:
        return ready.estimate_s or self.usual_run_s or _UNKNOWN_RUN_S
