"""Lays out who held each card over time, and who is expected to. Positions are in percent.

An owner's jobs that are shorter than a column of the picture share one box in that column, so the
picture has a bounded size however many jobs ran. The list under it has every job.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import NamedTuple

from vramq.broker.model.hosts import OwnerReservation
from vramq.broker.model.jobs import local_moment
from vramq.broker.model.usage import Holding, Usage
from vramq.dashboard.rendering import hues
from vramq.scheduler.forecast import expected_end
from vramq.service.models import Timeline
from vramq.service.usage import by_owner

_MOST_COLUMNS = 480
_FEWEST_COLUMNS = 48
_MOST_CELLS = 16_000
_PAST_SHARE = 0.75
# Each pair is a period's length in hours, and the minutes between the labels of its time axis.
_TICK_MINUTES = ((1, 15), (24, 6 * 60), (math.inf, 2 * 24 * 60))


class Span(NamedTuple):
    """A job, or several short jobs of one owner, on one card."""

    owner: str
    jobs: set[int]
    start: float
    end: float
    booked_mb: float
    used_mb: float | None = None
    is_expected: bool = False
    is_short: bool = False
    is_mean: bool = False
    """If set, it stands for several runs, and its VRAM is their mean from start to end."""


class Box(NamedTuple):
    span: Span
    left: float
    width: float
    bottom: float
    height: float


class Row(NamedTuple):
    label: str
    model: str
    capacity_mb: int
    reserved: Sequence[OwnerReservation]
    boxes: list[Box]


class Drawing(NamedTuple):
    found: Timeline
    until: int
    rows: dict[str, Row]
    """These are by the card's UUID."""
    usage: dict[str, Usage]
    hues: dict[str, int]

    def left(self, at: float) -> float:
        since = self.found.since
        return round(min(max(100 * (at - since) / (self.until - since), 0), 100), 3)

    def ticks(self) -> Iterator[tuple[float, str]]:
        """Yields round times in the viewer's zone, with their positions."""
        hours = (self.found.now - self.found.since) / 3_600_000
        step = timedelta(minutes=next(step for most, step in _TICK_MINUTES if hours <= most))
        at = local_moment(self.found.since).replace(hour=0, minute=0, second=0, microsecond=0)
        while (ms := 1000 * at.timestamp()) < self.until:
            if 2 < self.left(ms) < 98:
                yield self.left(ms), f"{at:%H:%M}" if at.hour or at.minute else f"{at:%a %d}"
            at += step


class HoldingFilter(NamedTuple):
    job: int | None = None
    card: str = ""
    owner: str = ""
    start: int | None = None
    end: int | None = None
    """These two leave the jobs that began between them."""


def listed(found: Timeline, wanted: HoldingFilter) -> list[Holding]:
    """Returns the bookings that pass the filter, with the latest start first."""
    passing = (
        each
        for each in found.holdings
        if wanted.job in (None, each.job)
        and wanted.card in ("", each.card)
        and wanted.owner in ("", each.owner)
        and (wanted.start or -math.inf) <= each.start <= (wanted.end or math.inf)
    )
    return sorted(passing, key=lambda each: (-each.start, -each.job))


def draw(found: Timeline) -> Drawing:
    until = found.since + round((found.now - found.since) / _PAST_SHARE)
    rows = _rows(found)
    columns = max(_FEWEST_COLUMNS, min(_MOST_COLUMNS, _MOST_CELLS // (len(rows) or 1)))
    spans: dict[str, list[Span]] = defaultdict(list)
    for card, span in (*_past(found, (until - found.since) / columns), *_ahead(found, until)):
        spans[card].append(span)
    usage = by_owner(found.holdings, found.since, found.now)
    owners = {span.owner for some in spans.values() for span in some}
    drawing = Drawing(found, until, rows, usage, hues(owners))
    for uuid, row in rows.items():
        row.boxes.extend(_stack(drawing, spans[uuid], row.capacity_mb))
    return drawing


def _rows(found: Timeline) -> dict[str, Row]:
    rows = {
        card.uuid: Row(
            f"{host.name}:{card.index}",
            card.model,
            card.capacity_mb,
            [each for each in host.reserved if card.uuid in each.cards],
            [],
        )
        for host in found.hosts
        for card in host.inventory.cards
    }
    for each in found.holdings:
        if each.card and each.card not in rows:
            capacity_mb = each.card_mb or each.booked_mb or 1
            rows[each.card] = Row(f"{each.host} (a former card)", each.model, capacity_mb, [], [])
    return rows


def _past(found: Timeline, column_ms: float) -> Iterator[tuple[str, Span]]:
    short: dict[tuple[str, str, int], list[Span]] = defaultdict(list)
    for each in found.holdings:
        if each.card is None:
            continue
        end = each.end or found.now
        is_short = end - max(each.start, found.since) < column_ms
        span = Span(each.owner, {each.job}, each.start, end, each.booked_mb, each.used_mb)
        if is_short and each.end and each.start >= found.since:
            # Columns count from a fixed time, so that the boxes do not regroup as time passes.
            short[each.card, each.owner, int(each.start // column_ms)].append(span)
        else:
            yield each.card, span._replace(is_short=is_short)
    for (card, _, _), some in short.items():
        yield card, (_merged(some) if len(some) > 1 else some[0])._replace(is_short=True)


def _merged(spans: list[Span]) -> Span:
    start, end = min(each.start for each in spans), max(each.end for each in spans)
    shares = [(max(1, each.end - each.start) / max(1, end - start), each) for each in spans]
    booked_mb = sum(share * each.booked_mb for share, each in shares)
    used_mb = sum(share * (each.used_mb or 0) for share, each in shares)
    is_measured = all(each.used_mb is not None for each in spans)
    jobs = {job for each in spans for job in each.jobs}
    measured_mb = used_mb if is_measured else None
    return Span(spans[0].owner, jobs, start, end, booked_mb, measured_mb, is_mean=True)


def _ahead(found: Timeline, until: int) -> Iterator[tuple[str, Span]]:
    now = found.now
    for host in found.hosts:
        for each in host.running:
            end = 1000 * expected_end(each, now / 1000)
            for card in host.inventory.cards:
                if booked_mb := each.amounts.get(card.uuid):
                    span = Span(each.owner, {each.job}, now, end, booked_mb, is_expected=True)
                    yield card.uuid, span
    for job, at, run_s, cards in found.starts:
        end = at + 1000 * (run_s or math.inf)
        for uuid, booked_mb in cards.items() if at < until else ():
            yield uuid, Span(job.owner, {job.id}, max(at, now), end, booked_mb, is_expected=True)


def _stack(drawing: Drawing, spans: list[Span], capacity_mb: int) -> Iterator[Box]:
    """Piles up the spans. One gets a new box wherever the pile under it changes its height."""
    ends = [max(span.end, span.start + 1) for span in spans]
    times = sorted({*(span.start for span in spans), *ends})
    numbers = {at: number for number, at in enumerate(times)}
    piled_mb = [0.0] * len(times)
    # The short ones come last, so that no longer one is drawn over them.
    in_order = sorted(zip(spans, ends, strict=True), key=lambda s: (s[0].is_short, s[0].start))
    for span, end in in_order:
        stretches = range(numbers[span.start], numbers[end])
        height = min(100, 100 * span.booked_mb / capacity_mb)
        for bottom_mb, run in itertools.groupby(stretches, key=piled_mb.__getitem__):
            some = [*run]
            first, last = times[some[0]], times[some[-1] + 1]
            if last >= drawing.found.since:
                left, bottom = drawing.left(first), min(100 * bottom_mb / capacity_mb, 100 - height)
                sizes = left, drawing.left(last) - left, bottom, height
                yield Box(span, *(round(size, 3) for size in sizes))
        for stretch in stretches:
            piled_mb[stretch] += span.booked_mb
