"""What attempts have held and used. usage.lua adds up the same totals as each attempt ends."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, timedelta
from typing import NamedTuple

from typing_extensions import Self

from vramq.broker.model import busy
from vramq.broker.model.constants import DAY_MS
from vramq.broker.units import GIB

_EPOCH = date(1970, 1, 1)
_HOUR_S = 3600


class Calendar(NamedTuple):
    """Numbers the queue's days. They keep to standard time, so that each has 24 hours."""

    offset_ms: int = 0

    def day_of(self, at: int) -> int:
        return (at + self.offset_ms) // DAY_MS

    def midnight(self, day: int) -> int:
        return day * DAY_MS - self.offset_ms

    @staticmethod
    def number(day: date) -> int:
        return (day - _EPOCH).days

    @staticmethod
    def date(day: int) -> date:
        return _EPOCH + timedelta(days=day)


class Row(NamedTuple):
    owner: str
    host: str
    model: str
    """This is empty for jobs without a GPU."""


class Totals(NamedTuple):
    """The use of one row on one day. A shared card counts by the share that was booked."""

    members: float
    """How many ran. It tells a row that has nothing else from one that is empty."""
    starts: float
    """The jobs that first started."""
    carried: float
    """The jobs that were already running as the day began."""
    card_s: float
    booked_gib_s: float
    unmeasured_gib_s: float
    """What was booked by members whose VRAM was not measured."""
    used_gib_s: float
    busy_card_s: float
    idle_card_s: float


class Holding(NamedTuple):
    """One booking of an attempt that has started. Times are in ms."""

    job: int
    owner: str
    start: int
    end: int | None
    card: str | None
    """The card's UUID, or None for a member that has no card."""
    booked_mb: int
    used_mb: float | None
    """The mean over its run."""
    busy_percent: int | None = None
    card_mb: int | None = None
    host: str = ""
    model: str = ""
    attempt: int = 1
    rank: int = 0
    is_first_card: bool = True
    counted_until: int | None = None
    counted_as: int = 0
    """These say how much of it is in the daily totals, and as which attempt it was added."""

    @property
    def leads(self) -> bool:
        """Tells whether it is its attempt's first booking, by which the job is counted."""
        return self.rank == 0 and self.is_first_card

    def totals(self, since: int, until: int) -> Totals | None:
        """Returns its use in a period, or None if it lies outside. `until` is not in the period."""
        end = until if self.end is None else self.end
        if self.start >= until or end < since:
            return None
        seconds = (min(end, until) - max(self.start, since)) / 1000
        card_s = seconds * self.booked_mb / (self.card_mb or self.booked_mb or 1)
        booked_gib_s = seconds * self.booked_mb / GIB
        busy_card_s = card_s * (self.busy_percent or 0) / busy.FULL
        return Totals(
            members=self.is_first_card,
            starts=self.leads and self.attempt == 1 and self.start >= since,
            carried=self.leads and self.start < since,
            card_s=card_s,
            booked_gib_s=booked_gib_s,
            unmeasured_gib_s=booked_gib_s if self.used_mb is None else 0,
            used_gib_s=seconds * (self.used_mb or 0) / GIB,
            busy_card_s=busy_card_s,
            idle_card_s=0 if self.busy_percent is None else card_s - busy_card_s,
        )

    def by_day(self, calendar: Calendar, since: int, until: int) -> Iterator[tuple[int, Totals]]:
        first, last = max(since, self.start), until if self.end is None else min(until, self.end)
        for day in range(calendar.day_of(first), calendar.day_of(last) + 1):
            period = max(since, calendar.midnight(day)), min(until, calendar.midnight(day + 1))
            if period[0] < period[1] and (totals := self.totals(*period)):
                yield day, totals


@dataclass
class Usage:
    jobs: int = 0
    gpu_hours: float = 0
    """The time that was booked. A shared card counts by the share that was booked."""
    booked_gib_hours: float = 0
    measured_gib_hours: float = 0
    """The VRAM booked by the members whose use was measured."""
    used_gib_hours: float = 0
    used_gpu_hours: float = 0
    idle_gpu_hours: float = 0
    """These two divide the `gpu_hours` of the members for which it is known how busy they were."""

    @classmethod
    def of(cls, totals: Totals) -> Self:
        """Takes the sums of some Totals, with `carried` only from the period's first day."""
        # Sums from which a part was taken away may be a rounding error off zero.
        hours = Totals._make(max(0, round(each, 9)) / _HOUR_S for each in totals)
        return cls(
            jobs=max(0, round(totals.starts + totals.carried)),
            gpu_hours=hours.card_s,
            booked_gib_hours=hours.booked_gib_s,
            measured_gib_hours=max(0, hours.booked_gib_s - hours.unmeasured_gib_s),
            used_gib_hours=hours.used_gib_s,
            used_gpu_hours=hours.busy_card_s,
            idle_gpu_hours=hours.idle_card_s,
        )

    @property
    def used_share(self) -> float | None:
        return self.used_gib_hours / self.measured_gib_hours if self.measured_gib_hours else None

    @property
    def busy_share(self) -> float | None:
        measured = self.used_gpu_hours + self.idle_gpu_hours
        return self.used_gpu_hours / measured if measured else None
