"""A member's place: as the planner proposes it, as its host lists it, and as it runs."""

import math
from collections.abc import Mapping
from typing import Annotated, NamedTuple

from pydantic import BeforeValidator
from typing_extensions import Self

from vramq.broker.model.attempts import Booking, Member
from vramq.broker.model.constants import QUICK_PRIORITY
from vramq.broker.model.specs import Model

# Each preemption costs a resumable job a save, a wait and a restore. After so many it no longer
# yields to shorter work, and after MOST_PREEMPTIONS not to more urgent work either.
MOST_YIELDS = 4
MOST_PREEMPTIONS = 20


class Turn(Model):
    """What the planner knew of a resumable job when it placed it."""

    limit_s: float | None = None
    usual_s: float
    ran_s: float
    """These three are the arguments of `time_left`."""
    waited_s: float
    cards: float
    """The job's size, in whole cards."""


class Assignment(Model):
    """A member's entry in its host's list, which that host's workers and the planner read."""

    job: int
    queue: str
    bookings: Annotated[list[Booking], BeforeValidator(list)] = []
    millicores: int = 0
    mem_mb: int = 0
    unified_mb: int = 0
    exclusive: bool | None = None
    booked_port: int | None = None
    enforce: bool = False
    stall_s: float | None = None

    owner: str = ""
    priority: int = 3
    preemptible: bool = False
    resumable: bool = False
    preemptions: int = 0
    notice_s: float = 0
    """How long before a planned stop the job wants its --signal."""
    pool: str | None = None
    stopping: bool = False
    is_idle: bool = False
    """Whether all members of its job are overdue under idle_limit."""
    since: int = 0
    time_s: float | None = None
    estimate_s: float | None = None
    is_quick: bool = False
    turn: Turn | None = None
    usual_s: float | None = None
    slowed_s: int = 0
    """The time that it has lost to its neighbours."""
    runs_to_limit: bool = False
    deadline: int | None = None
    busy_percent: int | None = None
    """Its kind's figure, until its host has measured its own."""


class Placement(Model):
    """The planner's proposal for a job's next attempt."""

    job: int
    ready_set: str
    members: list[Member]
    rationale: str
    time_s: float | None = None
    estimate_s: float | None = None
    is_quick: bool = False
    turn: Turn | None = None
    usual_s: float | None = None
    busy_percent: int | None = None
    """These two are what earlier jobs tell of its run time, and of how busy it is."""


def amounts(member: Member | Assignment) -> dict[str, int]:
    """Returns what a member books. bookings.lua keeps the running sums under the same keys."""
    cards = {booking.uuid: booking.vram_mb for booking in member.bookings}
    mem_mb = member.mem_mb + member.unified_mb
    found = {"jobs": 1, "millicores": member.millicores, "mem_mb": mem_mb} | cards
    if member.exclusive:
        found["exclusive"] = 1
    if member.booked_port:
        found[f"port:{member.booked_port}"] = 1
    return found


class Running(NamedTuple):
    """Times are in seconds."""

    token: str
    job: int
    owner: str
    priority: int
    amounts: Mapping[str, int]
    vram_mb: int
    since: float
    ends_by: float
    """The time at which its time limit ends, or infinity if it has none."""
    estimate_s: float | None = None
    preemptible: bool = False
    stopping: bool = False
    one_per_card: str | None = None
    """Members that have the same value here never share a card."""
    yields_to_equals: bool = False
    """Whether a job of the same priority may preempt it too."""
    is_quick: bool = False
    turn: Turn | None = None
    """Set if the job yields to much shorter work."""
    is_resumable: bool = False
    preemptions: int = 0
    notice_s: float = 0
    runs_to_limit: bool = False
    """Whether its time limit only ends a turn or an interactive job, so that no work is lost."""
    deadline: float | None = None
    usual_s: float | None = None
    """How long it should need alone, if earlier jobs tell."""
    busy_percent: int | None = None
    is_idle: bool = False
    """Whether any job may have it stopped, under idle_limit."""

    @property
    def rank_priority(self) -> int:
        return max(self.priority, QUICK_PRIORITY) if self.is_quick else self.priority

    @property
    def yields_above(self) -> float:
        """Returns the priority above which a job may preempt this one."""
        if not self.preemptible:
            return math.inf
        if self.is_idle:
            return 0
        return self.priority - 1 if self.yields_to_equals else self.rank_priority

    def yields_from(self, min_turn_s: float) -> float:
        """Returns when its turn is over. Each preemption doubles the length of a job's turns."""
        return self.since + min_turn_s * (1 << self.preemptions)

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
            is_quick=placement.is_quick,
            usual_s=placement.usual_s,
            busy_percent=placement.busy_percent,
        )

    def stoppable(
        self, preemptible: bool, resumable: bool, preemptions: int, turn: Turn | None
    ) -> Self:
        """Returns the member with what may stop it, given how often its job has been preempted."""
        return self._replace(
            preemptible=preemptible
            or self.is_idle
            or (resumable and preemptions < MOST_PREEMPTIONS),
            is_resumable=resumable,
            preemptions=preemptions,
            turn=turn if preemptions < MOST_YIELDS else None,
        )

    @classmethod
    def of(cls, token: str, assignment: Assignment) -> Self:
        since = assignment.since / 1000
        extra_s = 0 if assignment.runs_to_limit else assignment.slowed_s
        return cls(
            token=token,
            job=assignment.job,
            owner=assignment.owner,
            priority=assignment.priority,
            amounts=amounts(assignment),
            since=since,
            ends_by=since + (assignment.time_s or math.inf) + extra_s,
            estimate_s=assignment.estimate_s,
            is_quick=assignment.is_quick,
            notice_s=assignment.notice_s,
            usual_s=assignment.usual_s,
            runs_to_limit=assignment.runs_to_limit,
            deadline=assignment.deadline and assignment.deadline / 1000,
            busy_percent=assignment.busy_percent,
            stopping=assignment.stopping,
            is_idle=assignment.is_idle,
            one_per_card=assignment.pool,
            yields_to_equals=bool(assignment.pool),
            vram_mb=sum(booking.vram_mb for booking in assignment.bookings),
        ).stoppable(
            assignment.preemptible, assignment.resumable, assignment.preemptions, assignment.turn
        )
