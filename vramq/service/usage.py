"""Adds up what the jobs of a period have used.

The store has totals for whole days, of the attempts that have ended. The jobs' records add the
attempts that still run, and take away what lies outside the period on its first and last day. So a
job whose record is gone counts for the whole of such a day, and a report is never short.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, time
from operator import add

from vramq.broker.errors import InputError
from vramq.broker.model.states import ACTIVE_STATES
from vramq.broker.model.usage import Calendar, Holding, Row, Totals, Usage
from vramq.broker.store import Store
from vramq.service.models import PastTime, UsageBy
from vramq.service.queries import past_ms

NO_GPU = "no GPU"
_CARRIED = Totals._fields.index("carried")
_Term = tuple[int, Row, Sequence[float]]
"""A day, a row, and the values of Totals to add."""


def report_usage(
    store: Store, since: PastTime | None, until: PastTime | None, by: UsageBy
) -> dict[str, Usage]:
    now, calendar = store.connection.now(), store.usage.calendar()
    start = 0 if since is None else _edge(since, now, calendar)
    end = now + 1 if until is None else _edge(until, now, calendar)
    if since is not None and until is not None and end <= start:
        raise InputError("--until must be later than --since. An age like 7d counts back from now.")
    end = min(end, now + 1)
    if end <= start:
        return {}
    return _summed(_terms(store, calendar, start, end, now), calendar.day_of(start), by)


def by_owner(held: Iterable[Holding], since: int, until: int) -> dict[str, Usage]:
    """Adds up these holdings alone."""
    parts = ((each, each.totals(since, until)) for each in held)
    return _summed(((0, _row(each), part) for each, part in parts if part), 0, "owner")


def _edge(when: PastTime, now: int, calendar: Calendar) -> int:
    # A date means that day of the queue's, so that the reports of two months never overlap.
    if isinstance(when, datetime) and when.time() == time():
        return calendar.midnight(calendar.number(when.date()))
    return past_ms(when, now)


def _terms(store: Store, calendar: Calendar, since: int, until: int, now: int) -> Iterator[_Term]:
    first, last = calendar.day_of(since), calendar.day_of(until - 1)
    opens, closes = calendar.midnight(first), calendar.midnight(last + 1)
    # These are listed before the totals are read, so that a job that ends meanwhile is in one.
    ids = {*store.jobs.in_states(ACTIVE_STATES)}
    days = store.usage.days(first, last)
    yield from days.totals
    outside = [(opens, since), (until, closes if until <= now else until)]
    for begin, end in ((begin, end) for begin, end in outside if 0 < begin < end):
        unended = store.jobs.requeued()
        ids.update(
            store.usage.submitted_by(sorted([*store.jobs.ended_since(begin), *unended]), end)
        )
    for each in store.usage.holdings(sorted(ids), now):
        counted_until = each.counted_until if each.counted_as <= days.attempts_counted else None
        if counted_until and counted_until == each.end and since <= each.start <= each.end < until:
            continue
        if counted_until:
            for day, part in each._replace(end=counted_until).by_day(calendar, opens, closes):
                yield day, _row(each), [-value for value in part]
        for day, part in each.by_day(calendar, since, until):
            yield day, _row(each), part


def _summed(terms: Iterable[_Term], first_day: int, by: UsageBy) -> dict[str, Usage]:
    """Returns months in their order, and any other rows with the largest first."""

    @functools.cache
    def month_of(day: int) -> tuple[str, bool]:
        date = Calendar.date(day)
        return f"{date:%Y-%m}", date.day == 1

    sums: dict[str, list[float]] = defaultdict(lambda: [0] * len(Totals._fields))
    for day, row, values in terms:
        key, begins = month_of(day) if by == "month" else (getattr(row, by) or NO_GPU, False)
        sums[key] = [*map(add, sums[key], values)]
        if day != first_day and not begins:
            # A job that runs through the night is already counted.
            sums[key][_CARRIED] -= values[_CARRIED]
    totals = {key: Totals(*each) for key, each in sums.items()}
    found = [(key, Usage.of(totals[key])) for key in sorted(totals) if totals[key].members > 0]
    return dict(found if by == "month" else sorted(found, key=lambda item: -item[1].gpu_hours))


def _row(holding: Holding) -> Row:
    return Row(holding.owner, holding.host, holding.model)
