"""Reads the daily totals of what jobs have used, and what the attempts on record have held."""

import bisect
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from vramq.broker.model import busy
from vramq.broker.model.usage import Calendar, Holding, Row
from vramq.broker.store import keys
from vramq.broker.store.connection import Connection, as_dict
from vramq.broker.store.internal_errors import UNREADABLE
from vramq.broker.store.reports import Reports, stored_object

_NO_CARD = {"uuid": None, "vram_mb": 0}


def day_offset_ms() -> int:
    """Returns how far this host's standard time is ahead of UTC. A queue keeps its first value."""
    return -1000 * time.timezone


class Days(NamedTuple):
    attempts_counted: int
    totals: Iterator[tuple[int, Row, list[float]]]
    """Each item is a day, a row, and the values of its Totals."""


class UsageRecords:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._reports = Reports(connection)

    def calendar(self) -> Calendar:
        return Calendar(int(self._connection.command("HGET", keys.META, "day_offset_ms") or 0))

    def days(self, first: int, last: int) -> Days:
        counted, names, days = self._connection.script("read_usage", first, last)
        rows = {number: Row(*name.split("\t", 2)) for name, number in as_dict(names).items()}
        totals = (
            (int(day), rows[number], [*map(float, values.split())])
            for day, text in days
            for number, values in as_dict(text.splitlines()).items()
        )
        return Days(int(counted), totals)

    def submitted_by(self, ids: Sequence[int], at: int) -> Sequence[int]:
        """Returns those of the ascending ids whose jobs were submitted by that time."""

        def submitted_at(id: int) -> int:
            text = self._connection.command("HGET", f"{keys.JOB}{id}", "submitted_at") or ""
            return int(text) if text.isdigit() else 0

        return ids[: bisect.bisect(ids, at, key=submitted_at)]

    def holdings(self, ids: Sequence[int], now: int) -> Iterator[Holding]:
        """Yields what each attempt that started has held. Damaged attempts are left out."""
        for id, owner, number, first in self._reports.fields(ids, "owner", "attempt", "attempt:1"):
            if not (owner and first):
                continue
            try:
                attempts = [first]
                if number != "1":
                    names = [f"attempt:{each}" for each in range(2, int(number) + 1)]
                    attempts += self._connection.command("HMGET", f"{keys.JOB}{id}", *names)
                for text in attempts:
                    yield from _holdings(id, owner, stored_object(text), now)
            except UNREADABLE:
                continue


def _holdings(job: int, owner: str, attempt: dict[str, Any], now: int) -> Iterator[Holding]:
    if not attempt.get("started_at"):
        return
    # A lost attempt was counted only up to the last sign of its host.
    end = attempt.get("finished_at") and attempt.get("counted_until", attempt["finished_at"])
    # Time that its host did not count, as when the clock stepped, was not used either.
    start = min(end or now, attempt["started_at"] + attempt.get("uncounted_ms", 0))
    counted = attempt.get("counted_until"), attempt.get("counted_as", 0)
    for rank, member in enumerate(attempt["members"]):
        percent = busy.known(*map(member.get, ("busy_percent", "busy_basis", "usual_busy_percent")))
        use = _mean_vram_mb(member, start, end or now), percent
        place = member.get("card_mb"), member["host"], member.get("card_model", "")
        for number, booking in enumerate(member.get("bookings") or [_NO_CARD]):
            held = job, owner, start, end, booking["uuid"], booking["vram_mb"]
            yield Holding(*held, *use, *place, attempt["number"], rank, number == 0, *counted)


def _mean_vram_mb(member: dict[str, Any], start: int, end: int) -> float | None:
    peak_mb: int | None = member.get("peak_vram_mb")
    if "vram_use" not in member or end <= start:
        return peak_mb
    mb_s, last_mb, since = member["vram_use"]
    return float(min((1000 * mb_s + last_mb * max(0, end - since)) / (end - start), peak_mb or 0))
