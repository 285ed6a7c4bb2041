"""The record of a job, and whose it is. Times are the broker's, in ms."""

import json
from collections.abc import Callable
from contextvars import ContextVar
from datetime import datetime, timedelta, timezone, tzinfo
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, FiniteFloat

from vramq.broker.errors import JobError
from vramq.broker.job_info import JobInfo
from vramq.broker.model.attempts import Attempt
from vramq.broker.model.specs import Model, Shape
from vramq.broker.model.states import ACTIVE_STATES, FINAL_STATES, State

Refusal = Literal[
    State,
    "expired",
    "damaged",
    "warm",
    "interactive",
    "dependent",
    "dependency_expired",
    "past_limit",
    "flooded",
    "changed",
    "host_silent",
    "may_still_run",
    "bound",
]
"""Why a job could not be changed. A state means that the job is in that state."""

VIEWERS_ZONE: ContextVar[tzinfo | None] = ContextVar("viewers_zone", default=None)
"""While a web page is made, the time zone of the person who looks at it."""

_LONGEST_ETA_S = 1e10
_EPOCH = datetime.fromtimestamp(0, timezone.utc)
_LAST_MOMENT = datetime.max.replace(tzinfo=timezone.utc)


class Owner(NamedTuple):
    """Whose a job is. In shared mode, a new account that takes a name is another owner."""

    name: str
    uid: int | None = None

    @property
    def key(self) -> str:
        """Returns the text that stands for the owner in the store's keys."""
        return self.name if self.uid is None else f"{self.name}\t{self.uid}"

    @classmethod
    def from_stored(cls, name: str, uid: str | None) -> "Owner":
        return cls(name, int(uid) if uid else None)

    def group_key(self, group: str | None) -> str:
        return f"{self.key}\n{group}"


def _decoded(value: object) -> object:
    """Decodes a field that the store keeps as JSON text."""
    return json.loads(value) if isinstance(value, str) else value


class JobRecord(Model):
    """A job as the store holds it."""

    id: int
    name: str
    owner: str
    uid: int | None = None
    """In shared mode, the uid of its owner."""
    group: str | None = None
    priority: int
    shape: Shape
    state: State
    reason: str | None = None
    cancelled_by: str | None = None
    held: bool = False
    bound_by: str | None = None
    """The admin who held or cancelled it, which its owner cannot undo."""
    unmet: bool = False
    """Whether it is held because its dependencies can no longer be met."""
    restored: int | None = None
    """The time of the backup that it came from, while nobody knows what became of it since."""
    damage: str | None = None
    """What is wrong with its record."""
    reopened: int = 0
    """How often `vramq retry` was used on the job."""
    revision: int = 0
    """How often its shape and spec were replaced."""
    unreachable_on: str | None = None
    """The hosts that it keeps off for now, since they cannot reach its folder or account."""
    begin_at: int | None = None
    deadline: int | None = None
    preemptible: bool = False
    signal: str | None = None
    prepares: bool = False
    after: str | None = None
    """The digest of its Dependencies."""
    notify: str | None = None
    shared_payload: str | None = None
    upload: str | None = None
    """`notify`, `shared_payload` and `upload` are the digests of blobs."""
    gate: str | None = None
    """The token of the gate at which the job waits for its dependencies."""
    max_running: int | None = None
    throttled: bool = False
    pruned: bool = False
    """Whether it was stopped early, and counts as complete all the same."""
    params: Annotated[dict[str, str], BeforeValidator(_decoded)] | None = None
    """The job's parameters. Only the jobs of a sweep have them."""
    first_id: int | None = None
    """For a job of a sweep, the id of the first job that was submitted with it."""
    labels: Annotated[dict[str, str], BeforeValidator(_decoded)] = {}
    figures: Annotated[dict[str, Any], BeforeValidator(_decoded)] | None = None
    changed_code: str | None = None
    """The files that changed between the job's submission and its start."""
    submitted_at: int
    finished_at: int | None = None
    exit_code: int | None = None
    progress: FiniteFloat | None = None
    progress_message: str | None = None
    progress_at: int | None = None
    first_progress: float | None = None
    first_progress_at: int | None = None
    crowdings: int = 0
    attempts: list[Attempt] = []

    @property
    def owned_by(self) -> Owner:
        return Owner(self.owner, self.uid)

    @property
    def group_key(self) -> str:
        return self.owned_by.group_key(self.group)

    @property
    def awaited_host(self) -> str | None:
        """Returns the offline host without which the job can neither end nor start again."""
        members = self.attempts[-1].members if self.state in ACTIVE_STATES and self.attempts else []
        return next((each.host for each in members if each.is_cut_off and not each.abandoned), None)

    @property
    def left_running_on(self) -> str | None:
        """Returns an offline host on which a job that has ended may still have processes."""
        members = self.attempts[-1].members if self.ended and self.attempts else []
        return next((each.host for each in members if each.phase == "claimed"), None)

    @property
    def ended(self) -> bool:
        return self.state in FINAL_STATES

    @property
    def was_cancelled_by_user(self) -> bool:
        return self.state == "cancelled" and self.cancelled_by is not None

    @property
    def current_attempt(self) -> Attempt | None:
        """Returns the last attempt, or None if there is none or the job is queued again."""
        return self.attempts[-1] if self.attempts and self.state != "queued" else None

    @property
    def is_ready(self) -> bool:
        """Tells whether the job waits only for room."""
        return self.state == "queued" and not (
            self.held or self.begin_at or self.gate or self.throttled or self.damage
        )

    @property
    def is_pickled(self) -> bool:
        """Tells whether the job is an Executor's call."""
        return self.shared_payload is not None

    def ending(self, quote: Callable[[str], str] = str) -> str:
        """Says how the job ended. `quote` is applied to the text that came from its user."""
        how = {"complete": "completed", "timed_out": "timed out", "cancelled": "was cancelled"}
        detail = f": {quote(self.reason)}" if self.reason else ""
        if self.was_cancelled_by_user:
            detail = f" by {quote(self.cancelled_by or '')}"
        if self.pruned:
            how, detail = {"complete": f"was {quote(self.reason or 'pruned')}"}, ""
        if host := self.left_running_on:
            detail += f". It may still run on {host}, which stops it on its return"
        return f"Job {self.id} ({quote(self.name)}) {how.get(self.state, self.state)}{detail}."

    def error(self) -> JobError:
        """Returns the error for asking the result of a job that did not complete."""
        if self.pruned:
            return JobError(f"Job {self.id} was pruned, so it has no result. See its figures.")
        reason = (self._reason() or "").rstrip(".")
        return JobError(
            f"Job {self.id} ended as {self.state}: {reason}. See `vramq logs {self.id}`."
        )

    def info(self) -> JobInfo:
        attempt = self.attempts[-1] if self.attempts else None
        members = attempt.members if attempt else []
        member = members[0] if members else None
        beside = [each for each in members if each.host == members[0].host]
        bookings = [booking for each in beside for booking in each.bookings]
        return JobInfo(
            id=self.id,
            name=self.name,
            owner=self.owner,
            group=self.group,
            priority=self.priority,
            state=self.state,
            reason=self._reason(),
            exit_code=self.exit_code,
            host=member.host if member else None,
            gpus=[booking.index for booking in bookings],
            simulated=bool(member and member.simulated),
            vram_mb=max((booking.vram_mb for booking in bookings), default=None),
            peak_vram_mb=member.peak_vram_mb if member else None,
            progress=self.progress,
            progress_message=self.progress_message,
            stalled=bool(member and member.stalled and self.state == "running"),
            attempts=len(self.attempts),
            submitted_at=moment(self.submitted_at),
            started_at=moment(attempt.started_at) if attempt and attempt.started_at else None,
            finished_at=moment(self.finished_at) if self.finished_at else None,
            deadline=moment(self.deadline) if self.deadline else None,
            params=self.params or {},
            figures=self.figures or {},
            pruned=self.pruned,
        )

    def pace(self) -> float | None:
        """Returns a running job's progress per second, from its first report to its latest."""
        if self.state != "running" or self.progress is None or not self.progress_at:
            return None
        fraction = self.first_progress or 0
        since = self.first_progress_at or self.progress_at
        # One report gives no rate, since the job may have resumed from a checkpoint.
        if self.progress <= fraction or self.progress_at <= since:
            return None
        return (self.progress - fraction) / (self.progress_at - since) * 1000

    def eta_s(self, now: int) -> float | None:
        pace = self.pace()
        if not pace:
            return None
        left_s = (1 - (self.progress or 0)) / pace - (now - (self.progress_at or now)) / 1000
        return min(max(0, left_s), _LONGEST_ETA_S)

    def _reason(self) -> str | None:
        if self.damage:
            return f"set aside, since {self.damage}" if self.held else self.damage
        if self.state == "queued" and self.held:
            if self.bound_by not in (None, self.owner):
                return f"held by the admin {self.bound_by}"
            if self.restored:
                return "held, since the queue was restored, and it may have run after the backup"
            return f"held, since {self.reason}" if self.unmet else "held"
        if self.state == "queued" and self.gate:
            return "waits for other jobs"
        if self.state == "queued" and self.throttled:
            return "waits for one of its group's slots"
        if self.state == "queued" and self.begin_at:
            at = local_moment(self.begin_at) if VIEWERS_ZONE.get() else moment(self.begin_at)
            begins = f"begins at {at:%Y-%m-%d %H:%M:%S %Z}"
            return f"{begins}, after {self.reason}" if self.reason else begins
        if host := self.awaited_host:
            return (
                f"waits for its host {host}, which is offline. "
                f"If that is gone for good: vramq give-up {host}"
            )
        if self.state == "running":
            members = self.attempts[-1].members
            if self.prepares and not all(each.prepared for each in members):
                return "preparing"
            flags = {
                "stalled": members[0].stalled,
                "over its VRAM booking": members[0].over,
                "past idle_limit": all(each.idle for each in members),
            }
            return ", ".join(text for text, is_set in flags.items() if is_set) or self.reason
        return self.reason


class Sweep(NamedTuple):
    first: JobRecord
    last_id: int
    counts: dict[State, int]


def moment(ms: float) -> datetime:
    """Returns the time in UTC. A time too late for a datetime becomes the latest possible one."""
    return _EPOCH + min(timedelta(milliseconds=min(max(ms, 0), 1e16)), _LAST_MOMENT - _EPOCH)


def local_moment(ms: float) -> datetime:
    """Returns the time in the viewer's or this machine's zone, or in UTC past the year 9999."""
    try:
        return moment(ms).astimezone(VIEWERS_ZONE.get())
    except (OverflowError, ValueError):
        return moment(ms)
