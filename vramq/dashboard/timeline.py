"""Lays out who held each card over time, and who is expected to. Positions are in percent.

Time is divided into columns. Jobs that are shorter than a column are added up by owner, so the
picture has a bounded size however many jobs ran.
"""

import itertools
import math
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import NamedTuple

from vramq.broker.model.hosts import Card, Host
from vramq.broker.model.jobs import local_moment
from vramq.broker.model.usage import Holding, Usage
from vramq.service.models import ExpectedStart, Timeline
from vramq.service.usage import by_owner

_MOST_COLUMNS = 480
_FEWEST_COLUMNS = 48
_MOST_CELLS = 16_000
_PAST_SHARE = 0.75
_HUES = (210, 28, 140, 340, 265, 50, 180, 0, 85, 305)
# Each pair is a period's length in hours, and the minutes between the labels of its time axis.
_TICK_MINUTES = ((1, 15), (24, 6 * 60), (math.inf, 2 * 24 * 60))


@dataclass(eq=False)
class Span:
    """A job, or several short jobs of one owner, on one card."""

    owner: str
    jobs: set[int]
    start: float
    end: float
    booked_mb: float
    used_mb: float | None = None
    is_expected: bool = False
    is_sum: bool = False
    """If set, the VRAM is the mean over a column."""


class Box(NamedTuple):
    span: Span
    left: float
    width: float
    bottom: float
    height: float


@dataclass
class Row:
    host: Host
    card: Card
    boxes: list[Box] = field(default_factory=list)


class Drawing(NamedTuple):
    since: int
    now: int
    until: int
    rows: list[Row]
    usage: dict[str, Usage]
    hues: dict[str, int]
    starts: list[ExpectedStart]

    def left(self, at: float) -> float:
        return round(min(max(100 * (at - self.since) / (self.until - self.since), 0), 100), 3)

    def ticks(self) -> Iterator[tuple[float, str]]:
        """Yields round times in the viewer's zone, with their positions."""
        hours = (self.now - self.since) / 3_600_000
        step = timedelta(minutes=next(step for most, step in _TICK_MINUTES if hours <= most))
        at = local_moment(self.since).replace(hour=0, minute=0, second=0, microsecond=0)
        while (ms := 1000 * at.timestamp()) < self.until:
            if 2 < self.left(ms) < 98:
                yield self.left(ms), f"{at:%H:%M}" if at.hour or at.minute else f"{at:%a %d}"
            at += step


def draw(found: Timeline) -> Drawing:
    since, now = found.since, found.now
    until = since + round((now - since) / _PAST_SHARE)
    rows = {card.uuid: Row(host, card) for host in found.hosts for card in host.inventory.cards}
    # A multiple of four puts the present on the edge of a column.
    columns = max(_FEWEST_COLUMNS, min(_MOST_COLUMNS, _MOST_CELLS // (len(rows) or 1)) // 4 * 4)
    column_ms = (until - since) / columns
    spans: dict[str, list[Span]] = defaultdict(list)
    for card, span in (*_past(found, column_ms), *_ahead(found, until)):
        spans[card].append(span)
    for uuid, row in rows.items():
        row.boxes = _stack(spans[uuid], row.card, since, column_ms, columns)
    usage = by_owner(found.holdings, since, now)
    owners = {span.owner for some in spans.values() for span in some}
    owners = owners.union(usage, (each.job.owner for each in found.starts))
    hues = _hues(owners)
    return Drawing(since, now, until, [*rows.values()], usage, hues, found.starts)


def _hues(owners: set[str]) -> dict[str, int]:
    """Gives each owner the colour that their name picks, or the next one that is still free."""
    hues: dict[str, int] = {}
    for owner in sorted(owners):
        first = zlib.crc32(owner.encode(errors="replace")) % len(_HUES)
        choices = _HUES[first:] + _HUES[:first]
        hues[owner] = next((hue for hue in choices if hue not in hues.values()), choices[0])
    return hues


def _past(found: Timeline, column_ms: float) -> Iterator[tuple[str, Span]]:
    short: dict[tuple[str, str, int], list[Holding]] = defaultdict(list)
    for each in found.holdings:
        if each.card is None:
            continue
        start, end = max(each.start, found.since), each.end or found.now
        if each.end and end - start < column_ms:
            column = int(((start + end) / 2 - found.since) / column_ms)
            short[each.card, each.owner, column].append(each)
        else:
            yield each.card, Span(each.owner, {each.job}, start, end, each.booked_mb, each.used_mb)
    for (card, owner, column), some in short.items():
        start_at = found.since + column * column_ms
        shares = [(((each.end or 0) - each.start) / column_ms, each) for each in some]
        booked_mb = sum(min(share, 1) * each.booked_mb for share, each in shares)
        used_mb = sum(min(share, 1) * (each.used_mb or 0) for share, each in shares)
        is_measured = all(each.used_mb for each in some)
        span = Span(owner, {each.job for each in some}, start_at, start_at + column_ms, booked_mb)
        span.used_mb, span.is_sum = used_mb if is_measured else None, True
        yield card, span


def _ahead(found: Timeline, until: int) -> Iterator[tuple[str, Span]]:
    now = found.now
    for host in found.hosts:
        for each in host.running:
            expected = each.since + (each.estimate_s or math.inf)
            end = 1000 * min(each.ends_by, expected if 1000 * expected > now else math.inf)
            for card in host.inventory.cards:
                if booked_mb := each.amounts.get(card.uuid):
                    span = Span(each.owner, {each.job}, now, end, booked_mb, is_expected=True)
                    yield card.uuid, span
    for job, at, run_s, cards in found.starts:
        end = at + 1000 * (run_s or math.inf)
        for uuid, booked_mb in cards.items() if at < until else ():
            yield uuid, Span(job.owner, {job.id}, at, end, booked_mb, is_expected=True)


def _stack(spans: list[Span], card: Card, since: int, column_ms: float, columns: int) -> list[Box]:
    """Piles up the spans of each column, and joins neighbouring boxes that are at one height."""
    piled_mb = [0.0] * columns
    now_column = round(columns * _PAST_SHARE)
    boxes = []
    for span in sorted(spans, key=lambda each: (each.is_sum, each.start, min(each.jobs))):
        lowest, highest = (now_column, columns) if span.is_expected else (0, now_column)
        first = min(max(round((span.start - since) / column_ms), lowest), highest - 1)
        last = max(first + 1, round(min((span.end - since) / column_ms, highest)))
        for bottom_mb, run in itertools.groupby(range(first, last), key=piled_mb.__getitem__):
            some = list(run)
            left, width = 100 * some[0] / columns, 100 * len(some) / columns
            bottom, height = (100 * mb / card.capacity_mb for mb in (bottom_mb, span.booked_mb))
            if bottom < 100:
                sizes = (left, width, bottom, min(height, 100 - bottom))
                boxes.append(Box(span, *(round(size, 3) for size in sizes)))
        for column in range(first, last):
            piled_mb[column] += span.booked_mb
    return boxes
