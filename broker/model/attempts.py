"""The records of attempts, their members and bookings. Times are the broker's, in ms."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from vramq.broker.model import busy
from vramq.broker.model.specs import Model

Cause = Literal[
    "exited",
    "unstartable",
    "unreachable",
    "time_limit",
    "stopped",
    "lost",
    "stalled",
    "out_of_memory",
    "crowded",
    "bad_gpu",
    "preempted",
]
"""Why a member ended."""
StopReason = Literal["bad_gpu", "over_booking", "wrong_card", "stalled"]
"""Why a host's agent wants a member stopped."""
Idleness = Literal["warned", "overdue"]
"""How far a member is past idle_limit. One that is overdue is stopped for any job that waits."""


class Booking(Model):
    """VRAM set aside on one card."""

    uuid: str
    index: int
    vram_mb: int


class Observation(Model):
    """What the last heartbeat saw of a running member."""

    vram_mb: int | None = None
    cpu_s: float
    silent_s: int | None = None
    """The seconds since its last output."""
    idle_s: int
    """The seconds since its last sign of work."""
    charted_mb: int | None = None
    """The latest point of its VRAM history: the most that it held since the point before."""


class Findings(Model):
    """What the agent concludes about a member. Findings rarely change, so the member holds them."""

    peak_vram_mb: int | None = None
    peak_is_partial: bool = False
    """Whether its VRAM could not be told from its neighbours' for part of the run."""
    over: bool = False
    """Whether it now holds more VRAM than it booked."""
    stalled: bool = False
    idle: Idleness | None = None
    crowded: bool = False
    """Whether others recently held so much of its card that it could not use its booking."""
    busy_percent: int | None = None
    """How busy it would keep its cards alone. busy.py explains this."""
    busy_basis: busy.Basis | None = None
    slowed_s: int = 0
    """About how long it has waited for its neighbours, or the most that it may have."""
    measured_after_exit: bool = False
    stop: str | None = None
    """Why the member must be stopped."""


class Member(Findings):
    """One process tree on one host."""

    host: str
    queue: str
    """The Celery queue of the worker that monitors the member."""
    # Lua writes an empty list as {}.
    bookings: Annotated[list[Booking], BeforeValidator(list)] = []
    card_model: str | None = None
    card_mb: int | None = None
    """Its cards' model and size are kept, so that its usage stays as it is when they are gone."""
    millicores: int = 0
    mem_mb: int = 0
    unified_mb: int = 0
    """The RAM that its VRAM takes, on a card whose memory is the host's."""
    exclusive: bool | None = None
    booked_port: int | None = None
    """The port of its --port. `port` is the one that it got as MASTER_PORT."""
    simulated: bool = False
    usual_busy_percent: int | None = None
    """How busy jobs of its kind had kept their cards when it was placed."""
    layers: tuple[int, int] | None = None
    """A shard's first layer, and the layer after its last."""
    master_address: str | None = None
    """The address at which a gang's members reach rank 0."""

    token: str = ""
    rank: int = 0
    phase: Literal["placed", "claimed", "ended"] = "placed"
    prepared: bool = False
    master_port: int | None = None
    """The port of rank 0. It is set once the whole gang is prepared, and lets the member start."""
    spool_id: str | None = None
    port: int | None = None
    log: str | None = None
    is_log_cut: bool = False
    """Whether its host has cut or removed its log, to keep to log_budget."""
    pid: int | None = None
    time_s: float | None = None
    """Its time limit, if that was changed while it ran, or lengthened for its neighbours."""
    signals: Annotated[list[tuple[int, str]], BeforeValidator(list)] = []
    """What `vramq signal` has sent: each signal's number, and its Recipient or nothing."""
    abandoned: bool = False
    """Whether its job went on without it while its host was offline."""
    is_cut_off: bool = False
    """Whether its host has gone offline, and its job waits for that host."""
    exit_code: int | None = None
    cpu_s: float | None = None

    @property
    def known_busy_percent(self) -> int | None:
        """Returns its measured figure, or else that of its kind."""
        return busy.known(self.busy_percent, self.busy_basis, self.usual_busy_percent)


class Attempt(Model):
    number: int
    members: Annotated[list[Member], Field(min_length=1)]
    rationale: str
    placed_at: int
    started_at: int | None = None
    finished_at: int | None = None
    cause: Cause | None = None
    exit_code: int | None = None
    killed_by: int | None = None
    reason: str | None = None
    uncounted_ms: int = 0
    """The time since its start that its host did not count, as when that was suspended."""

    @property
    def run_time_s(self) -> float:
        """Returns how long it ran, or 0 unless it has started and ended."""
        return self.run_time_at(self.finished_at) if self.finished_at else 0

    def run_time_at(self, now: int) -> float:
        """Returns the seconds that it has run, which its time limit goes by."""
        end = self.finished_at or now
        return max(0, end - self.started_at - self.uncounted_ms) / 1000 if self.started_at else 0


class Progress(Model):
    """The progress that a job reports."""

    fraction: float
    message: str | None = None


class Outcome(Model):
    """How a member ended."""

    cause: Cause
    exit_code: int | None = None
    killed_by: int | None = None
    """The number of the signal that ended the command."""
    reason: str | None = None
    cpu_s: float | None = None
    growth: tuple[int, int] | None = None
    """After running out of memory, the Growth with which the job runs again, if it does."""
    needs_mb: int | None = None
    """After running out of memory, the VRAM that jobs of its kind are now expected to need."""
    awaits_fabric: bool | None = None
    """Set with the cause `bad_gpu` if only the fabric was not ready, which passes by itself."""
    ran_ms: int | None = None
    ended_ago_ms: int = 0
    """This is an age and not a time, so the host's clock need not agree with the broker's."""
