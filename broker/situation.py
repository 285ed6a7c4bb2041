"""All that the planner is given, and what it proposes besides placements. Times are seconds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from broker.hosts import Host
from broker.policy import Policy
from broker.ready import ReadySet
from broker.specs import Model

# Shorter forgets a flood of jobs too soon; longer makes an owner pay for yesterday.
STARTS_HALF_LIFE_S = 3600
_UNKNOWN_RUN_S = 3600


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


class Standing(NamedTuple):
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
class Situation:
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
