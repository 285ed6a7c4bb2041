"""The planner's input, and its reservations and preemptions. Times are in seconds."""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby
from operator import attrgetter, itemgetter
from typing import NamedTuple

from vramq.broker.model import busy, fit, vram_sizes
from vramq.broker.model.constants import STARTS_HALF_LIFE_S
from vramq.broker.model.hosts import Host, OwnerReservation
from vramq.broker.model.policy import Policy
from vramq.broker.model.specs import Model, Request, Shape

PRIORITIES = range(1, 6)
LONGEST_ORDER = 2000
"""The order of so many waiting jobs is worked out for people to see."""
MOST_SETS_READ = 500
"""With more ready sets, everyone but the leader reads only those that its QueueSummary names."""
_UNKNOWN_RUN_S = 3600
# Most jobs are short and a few are very long, so one that has already run long is likely to go on
# for much longer. A lower factor has more jobs stopped for others that turn out no shorter.
_LEFT_PER_SECOND_RUN = 12


def time_left(limit_s: float | None, usual_s: float, ran_s: float) -> float:
    """Estimates how long a job still needs. Without a limit, a long past means a long future."""
    if limit_s and ran_s < limit_s:
        return limit_s - ran_s
    return max(usual_s, _LEFT_PER_SECOND_RUN * ran_s)


class Head(NamedTuple):
    id: int
    since: float
    """The time at which the job began to wait."""


class ReadySet(NamedTuple):
    """The waiting jobs that the planner cannot tell apart."""

    id: str
    priority: int
    shape: Shape
    heads: Sequence[Head]
    """The first jobs of the set, in order."""
    size: int
    learned_mb: int | None = None
    growth: vram_sizes.Growth | None = None
    avoid: str | None = None
    """The card on which its jobs just failed."""
    run_time_s: float | None = None
    """The recent average run time of jobs of this kind."""
    deadline: float | None = None
    ran_s: float = 0
    """How long each of its jobs has run in earlier turns, whose work it has kept."""
    later: Sequence[int] = ()
    """The ids of some jobs after the heads. The planner is not given these."""
    unreachable_on: tuple[str, ...] = ()
    """The hosts that just failed to reach its jobs' folder or account."""
    busy_percent: int | None = None
    """How busy jobs of this kind keep a card."""

    @property
    def usual_left_s(self) -> float | None:
        """Returns how long a job of the set still needs, if it is like the others of its kind."""
        return max(0, (self.run_time_s or 0) - self.ran_s) or None

    @property
    def most_busy_percent(self) -> int:
        """Returns its kind's figure. A kind that has not been measured may keep a card full."""
        return busy.FULL if self.busy_percent is None else self.busy_percent

    @property
    def proven_busy_percent(self) -> int | None:
        """Returns its kind's figure once a run has ended. Until then, each job is watched."""
        return self.busy_percent if self.run_time_s else None

    @property
    def expected_s(self) -> float | None:
        """Returns how long a job of the set is expected to hold its cards."""
        return min(filter(None, [self.shape.request.time_s, self.usual_left_s]), default=None)

    def request(self, hosts: Iterable[Host]) -> Request:
        """Returns the request to plan with, given learned sizes and places to avoid."""
        request = self.shape.request
        if self.unreachable_on:
            excluded = (*(request.exclude or ()), *self.unreachable_on)
            request = request.model_copy(update={"exclude": excluded})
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


class Estimates(NamedTuple):
    """What the store has learned about a kind."""

    run_time_s: float | None
    learned_mb: int | None
    measured_mb: int | None
    """Its size without the guesses that were made when jobs ran out of memory."""
    busy_percent: int | None = None


class QueueTotals(NamedTuple):
    """Sums over all ready sets."""

    jobs: Counter[str]
    """The waiting jobs of each owner."""
    work: float
    longest_s: float


class Level(NamedTuple):
    """The jobs of one priority that wait for room."""

    jobs: int
    since: float
    """When the first of them began to wait."""


def levels(sets: Iterable[ReadySet]) -> dict[int, Level]:
    found = {}
    priority = attrgetter("priority")
    for level, group in groupby(sorted(sets, key=priority), priority):
        some = [*group]
        heads = chain.from_iterable(map(attrgetter("heads"), some))
        found[level] = Level(sum(map(attrgetter("size"), some)), min(map(itemgetter(1), heads)))
    return found


class QueueSummary(Model):
    """What the leader tells of a long queue, so that nobody else need read all of it."""

    first: list[list[str]]
    """The ids of each owner's first ready sets, in order, if that owner has more sets."""
    others: list[str]
    """The sets of the other owners, and those for which cards are reserved."""
    smaller: list[str]
    """Later sets that could fill room in which none of the first ones fits."""
    samples: dict[str, int]
    """Sets from all along the rest of the queue, with the number of jobs that each stands for."""
    levels: dict[int, Level]
    jobs: dict[str, int]
    work: float
    longest_s: float

    def totals(self) -> QueueTotals:
        return QueueTotals(Counter(self.jobs), self.work, self.longest_s)


class Unread(NamedTuple):
    """What is known of the part of a long queue that was not read."""

    after: frozenset[str] = frozenset()
    """Once a job of one of these sets has its turn, an unread job may come next."""
    samples: Sequence[ReadySet] = ()
    """The size of each is the number of jobs that it stands for."""
    has_arrivals: bool = False
    """Whether more jobs wait for their --begin time than the cluster state has."""


class Reservation(Model):
    """Cards kept for a waiting job."""

    job: int
    hosts: list[str]
    cards: list[str]
    overdue: bool = False
    """Whether the cards are also closed to jobs of the same priority."""


class Preemption(NamedTuple):
    job: int
    token: str
    """The token of one of the job's members, which identifies the attempt."""
    for_job: int | None
    """None if the job must leave cards that are reserved for another owner."""


class QueuePosition(NamedTuple):
    """Where a queued job waits, or would wait if it were not held."""

    ready_set: str
    ahead: int
    """The number of jobs ahead of it in that set."""


class Starts(NamedTuple):
    """How many jobs an owner has recently started. placement.lua keeps the same sum."""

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
    """The last plan's reservations. They are kept so that freed room goes to the same job."""
    starts: Mapping[str, Starts] = field(default_factory=dict)
    usual_run_s: float | None = None
    """The recent average run time of jobs of all kinds."""
    may_reserve: bool = True
    """Whether to look for new reservations, which is slow on a long queue."""
    limit_ratios: Mapping[str, float] = field(default_factory=dict)
    """How many times their time limits each owner's jobs have lately needed."""
    totals: QueueTotals | None = None
    """This is set if `ready_sets` has only the first sets of a long queue. See queue_index.py."""
    unread: Unread = field(default_factory=Unread)
    arrivals: Sequence[ReadySet] = ()
    """The jobs that wait for their --begin time, which is their `since`. Forecasts use them."""

    @property
    def ready_count(self) -> int:
        if self.totals:
            return self.totals.jobs.total()
        return sum(ready.size for ready in self.ready_sets)

    def arrival_positions(self) -> dict[int, QueuePosition]:
        """Returns the position of each job in `arrivals`, by its id."""
        return {h.id: QueuePosition(s.id, n) for s in self.arrivals for n, h in enumerate(s.heads)}

    def run_time(self, ready: ReadySet) -> float:
        """Estimates how long a job of the set still needs."""
        return time_left(self.limit_s(ready), self.usual_s(ready), ready.ran_s)

    def limit_s(self, ready: ReadySet) -> float | None:
        """Returns the most time that a job needs in all, as far as its owner can be believed."""
        request = ready.shape.request
        if request.requeues or not request.time_s:
            return None
        return request.time_s * max(1, self.limit_ratios.get(ready.shape.owner, 1))

    def needs_s(self, ready: ReadySet) -> float | None:
        """Returns how long a job should need, by its kind, or else by its owner's use of limits."""
        by_owner = (self.limit_s(ready) or 0) * min(1, self.limit_ratios.get(ready.shape.owner, 0))
        return ready.usual_left_s or by_owner or None

    def usual_s(self, ready: ReadySet) -> float:
        usual_s = ready.run_time_s or self.usual_run_s or _UNKNOWN_RUN_S
        # A resumable job gets a turn to show whether it is short, since it can be stopped if not.
        trial_s = _LEFT_PER_SECOND_RUN * self.policy.min_turn
        return min(usual_s, trial_s) if ready.shape.request.resumable else usual_s

    @functools.cached_property
    def owner_reservations(self) -> list[OwnerReservation]:
        reserved = chain.from_iterable(map(attrgetter("reserved"), self.hosts))
        return [each for each in reserved if each.until_at > self.now * 1000]

    def closed_to(self, ready: ReadySet) -> dict[str, OwnerReservation]:
        """Returns the cards that are kept for other owners while the set's jobs might run."""
        request = ready.shape.request
        # A resumable job is stopped when the reservation begins, so it only needs time for a turn.
        turn_s = self.policy.min_turn + (request.notice_s or 0) if request.resumable else math.inf
        ends_by = self.now + min(request.time_s or math.inf, turn_s)
        # Of several reservations of one card, the earliest is the one to name.
        in_order = sorted(self.owner_reservations, key=lambda each: -each.begin_at)
        binding = (r for r in in_order if r.excludes(ready.shape.owner, self.now, ends_by))
        return {uuid: reservation for reservation in binding for uuid in reservation.cards}

    def request(self, ready: ReadySet) -> Request:
        """Returns the set's request, with the cards that are closed to it among those to avoid."""
        request = ready.request(self.hosts)
        takes_cards = request.gpus or request.exclusive
        if not (self.owner_reservations and takes_cards and (closed := self.closed_to(ready))):
            return request
        return request.model_copy(
            update={"avoid": tuple(sorted({*(request.avoid or ()), *closed}))}
        )
