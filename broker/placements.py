"""What the planner proposes for a job, and what a host's list then says of each member."""

from typing import Annotated

from pydantic import BeforeValidator

from vramq.broker.jobs import Booking, Member
from vramq.broker.specs import Model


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
    since: int = 0
    time_s: float | None = None
    estimate_s: float | None = None
    is_quick: bool = False
    turn: Turn | None = None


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
