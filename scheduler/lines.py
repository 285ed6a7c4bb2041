"""A line of ready sets in order of rank, in which the next that might fit is quick to find."""

import bisect
from collections.abc import Iterator, Sequence
from operator import attrgetter, ge
from typing import NamedTuple

from vramq.broker.cluster_state import ReadySet

Rank = tuple[int, int, float, int, str]
"""A set's rank, followed by its id."""

_BLOCK = 128
_RANK = attrgetter("rank")


class Needs(NamedTuple):
    """If a job cannot start, neither can a later one of its line that needs as much of each."""

    vram_mb: float
    millicores: float
    mem_mb: float
    time_s: float
    work: float

    def covers(self, other: "Needs") -> bool:
        return all(map(ge, self, other))


class Entry(NamedTuple):
    rank: Rank
    needs: Needs
    since: float
    ready: ReadySet


class _Block:
    """Neighbouring entries, with lower bounds by which a search can skip them all."""

    def __init__(self, entries: list[Entry]) -> None:
        self.entries = entries
        self.tighten()

    def tighten(self) -> None:
        """Makes the bounds exact. A removal leaves them too low, which costs only time."""
        self.least = Needs(*map(min, zip(*(each.needs for each in self.entries), strict=True)))
        self.since = min(each.since for each in self.entries)
        self.is_tight = True


class Line:
    def __init__(self) -> None:
        self._blocks: list[_Block] = []

    def __bool__(self) -> bool:
        return bool(self._blocks)

    @property
    def first(self) -> Entry:
        return self._blocks[0].entries[0]

    def add(self, entry: Entry) -> None:
        if not self._blocks:
            self._blocks.append(_Block([entry]))
            return
        number = self._block_of(entry.rank)
        block = self._blocks[number]
        bisect.insort(block.entries, entry, key=_RANK)
        block.least = Needs(*map(min, block.least, entry.needs))
        block.since = min(block.since, entry.since)
        if len(block.entries) > 2 * _BLOCK:
            halves = block.entries[:_BLOCK], block.entries[_BLOCK:]
            self._blocks[number : number + 1] = map(_Block, halves)

    def remove(self, entry: Entry) -> None:
        number = self._block_of(entry.rank)
        block = self._blocks[number]
        del block.entries[bisect.bisect_left(block.entries, entry.rank, key=_RANK)]
        block.is_tight = False
        if not block.entries:
            del self._blocks[number]

    def after(self, last: Entry, room_mb: float, refused: Sequence[Needs]) -> Entry | None:
        """Returns the next entry that needs no more than the room, and covers no refused needs."""

        def may_start(needs: Needs) -> bool:
            return not any(map(needs.covers, refused))

        first = self._block_of(last.rank)
        for block in self._blocks[first:]:
            if block.least.vram_mb > room_mb or not may_start(block.least):
                continue
            entries = block.entries
            for entry in entries[bisect.bisect(entries, last.rank, key=_RANK) :]:
                if entry.needs.vram_mb <= room_mb and may_start(entry.needs):
                    return entry
            if not block.is_tight:
                block.tighten()
        return None

    def waiting_since(self, latest: float) -> Iterator[Entry]:
        """Yields the entries that began to wait by that time."""
        blocks = (block for block in self._blocks if block.since <= latest)
        return (entry for block in blocks for entry in block.entries if entry.since <= latest)

    def oldest(self) -> Entry:
        while not (block := min(self._blocks, key=attrgetter("since"))).is_tight:
            block.tighten()
        return min(block.entries, key=attrgetter("since"))

    def _block_of(self, rank: Rank) -> int:
        return max(0, bisect.bisect(self._blocks, rank, key=lambda each: each.entries[0].rank) - 1)
