"""The leader's copy of the ready sets, kept so that a plan need not look at them all.

Jobs that each have a time limit, a size or a folder of their own are each a ready set. On a long
queue, the sets are sorted into lines, whose members differ only in how much they need. The planner
is given the first set of each line, and takes more as it goes. It still ranks and places each job.
"""

import bisect
import hashlib
import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter, ge
from typing import NamedTuple

from vramq.broker.model import fit
from vramq.broker.model.cluster_state import ClusterState, Estimates, QueueTotals, ReadySet
from vramq.scheduler import reservations
from vramq.scheduler.queue_order import Ranker

Rank = tuple[int, int, float, int, str]
"""A set's rank, followed by its id."""

_BLOCK = 128
_RANK = attrgetter("rank")
# Up to so many sets, the planner is given them all.
SHORT_QUEUE = 100
# Ranks drift with time, so the lines are sorted again in rounds, this many sets in each second.
_SORTED_AT_ONCE = 500
_SHORTEST_ROUND_S = 10
_OVERDUE_PER_LINE = 4


class Needs(NamedTuple):
    """If a job cannot start, neither can a later one of its line that needs as much of each."""

    vram_mb: float
    millicores: float
    mem_mb: float
    time_s: float
    work: float
    busy_percent: float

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

    def __iter__(self) -> Iterator[Entry]:
        return itertools.chain.from_iterable(block.entries for block in self._blocks)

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


class Walk:
    """One plan's way along one line."""

    def __init__(
        self,
        line: Line,
        current: Callable[[ReadySet], ReadySet],
        needs: Callable[[ReadySet], Needs],
    ) -> None:
        self._line, self._current, self._needs = line, current, needs
        self.first = current(line.first.ready)
        self.visited: list[ReadySet] = []
        self.restart()

    def restart(self) -> ReadySet:
        self._last = self._line.first
        self._refused: list[Needs] = []
        return self.first

    def note_refusal(
        self, ready: ReadySet, time_counts: bool, work_counts: bool, busy_counts: bool = False
    ) -> None:
        """Notes that a set cannot start, and whether a shorter or a lighter job might."""
        counts = {"time_s": time_counts, "work": work_counts, "busy_percent": busy_counts}
        ignored = {name: 0 for name, matters in counts.items() if not matters}
        self._refused.append(self._needs(ready)._replace(**ignored))

    def step(self, room_mb: float) -> ReadySet | None:
        entry = self._line.after(self._last, room_mb, self._refused)
        if entry is None:
            return None
        self._last = entry
        self.visited.append(self._current(entry.ready))
        return self.visited[-1]


class _Round:
    """The ranks of one moment. Each round has lines of its own, which the planner merges."""

    def __init__(self, cluster: ClusterState) -> None:
        self.cluster, self.ranker = cluster, Ranker(cluster)
        self.longest_s = 0.0

    def could_run(self, ready: ReadySet) -> bool:
        """Tells whether the set could start once the running jobs have ended."""
        hosts, request = self.cluster.hosts, ready.request(self.cluster.hosts)
        policy = self.cluster.policy.for_owner(ready.shape.owner)
        if fit.why_over_cap(request, policy, (host.inventory for host in hosts)):
            return False
        able = (h for h in hosts if h.takes_jobs and fit.could_host(request, h.inventory))
        able = (host for host in able if not request.gpus or fit.usable_cards(request, host))
        return len([*itertools.islice(able, request.nodes or 1)]) == (request.nodes or 1)


class QueueIndex:
    def __init__(self) -> None:
        self.sets: dict[str, ReadySet] = {}
        self._kinds: Counter[str] = Counter()
        self._estimates: dict[str, Estimates] = {}
        self._lines: _Lines | None = None

    def put(self, set_id: str, ready: ReadySet | None) -> None:
        """Adds or replaces a set, or with None removes it."""
        if ready:
            self._kinds[_kind(ready)] += 1
        if before := self.sets.pop(set_id, None):
            kind = _kind(before)
            self._kinds[kind] -= 1
            if not self._kinds[kind]:
                del self._kinds[kind]
                self._estimates.pop(kind, None)
        if ready:
            self.sets[set_id] = ready
        if self._lines:
            self._lines.put(set_id, ready and self.current(ready))

    def learn(self, estimates: Mapping[str, Estimates]) -> None:
        """Takes what the store has learned about kinds, by their digests."""
        self._estimates |= {kind: each for kind, each in estimates.items() if kind in self._kinds}

    def current(self, ready: ReadySet) -> ReadySet:
        """Returns the set with the latest estimates for its kind."""
        known = self._estimates and self._estimates.get(_kind(ready))
        if not known:
            return ready
        learned_mb = known.measured_mb if ready.growth else known.learned_mb
        is_auto = ready.shape.request.auto
        return ready._replace(
            run_time_s=known.run_time_s,
            learned_mb=learned_mb if is_auto else None,
            busy_percent=known.busy_percent,
        )

    def shortlist(self, cluster: ClusterState) -> tuple[ClusterState, list[Walk]]:
        """Fills in the ready sets of a cluster state. Returns it with the planner's walks."""
        if len(self.sets) <= (SHORT_QUEUE // 2 if self._lines else SHORT_QUEUE):
            self._lines = None
            return replace(cluster, ready_sets=[*map(self.current, self.sets.values())]), []
        if not self._lines:
            self._lines = _Lines(
                replace(cluster, ready_sets=[*map(self.current, self.sets.values())])
            )
        lines = self._lines
        cluster = replace(cluster, totals=lines.totals())
        lines.follow_deadlines(cluster)
        walks = [Walk(line, self.current, lines.needs) for line in lines.by_key.values()]
        others = [lines.by_first_job.get(each.job) for each in cluster.reservations]
        others += lines.unranked.values()
        if cluster.may_reserve:
            others += [entry.ready for entry in lines.longest_waiting(cluster)]
        chosen = [*map(self.current, filter(None, others)), *(walk.first for walk in walks)]
        return replace(cluster, ready_sets=[*{ready.id: ready for ready in chosen}.values()]), walks

    def lines(self) -> list[Line]:
        return [*self._lines.by_key.values()] if self._lines else []

    def sort_some(self, cluster: ClusterState) -> None:
        if self._lines:
            for set_id in self._lines.next_to_sort(cluster):
                self._lines.put(set_id, self.current(self.sets[set_id]))


class _Lines:
    def __init__(self, cluster: ClusterState) -> None:
        self.by_key: dict[Hashable, Line] = {}
        self.by_first_job: dict[int, ReadySet] = {}
        self.unranked: dict[str, ReadySet] = {}
        self._places: dict[str, tuple[Hashable, Entry]] = {}
        self._unsorted: dict[str, None] = {}
        self._jobs: Counter[str] = Counter()
        self._work = self._longest_before_s = 0.0
        self._round = _Round(cluster)
        self._latest_ranker = self._round.ranker
        for ready in cluster.ready_sets:
            self.put(ready.id, ready)

    def put(self, set_id: str, ready: ReadySet | None) -> None:
        self._unsorted.pop(set_id, None)
        if place := self._places.pop(set_id, None):
            key, entry = place
            self.by_key[key].remove(entry)
            if not self.by_key[key]:
                del self.by_key[key]
            if self.by_first_job.get(entry.ready.heads[0].id) is entry.ready:
                del self.by_first_job[entry.ready.heads[0].id]
            self._count(entry, -1)
        self.unranked.pop(set_id, None)
        if not ready:
            return
        try:
            self._add(ready)
        except Exception:
            # The planner will meet the same error, and reports it as this set's.
            self.unranked[set_id] = ready

    def _add(self, ready: ReadySet) -> None:
        head, into = ready.heads[0], self._round
        if self._latest_ranker.is_pressed(ready):
            rank = self._latest_ranker.rank(ready, head)
        else:
            rank = into.ranker.rank(ready._replace(deadline=None), head)
        # The set's id keeps two entries apart while a job that changed sets is seen in both.
        entry = Entry((*rank, ready.id), _needs(ready, into.ranker), head.since, ready)
        # Sets that can never run are kept apart, or they would hide one that needs a reservation.
        key = into, rank[:2], _likeness(ready), into.could_run(ready)
        self.by_key.setdefault(key, Line()).add(entry)
        self._places[ready.id] = key, entry
        self.by_first_job[head.id] = ready
        self._count(entry, 1)
        into.longest_s = max(into.longest_s, into.cluster.run_time(ready))

    def needs(self, ready: ReadySet) -> Needs:
        return self._places[ready.id][1].needs

    def totals(self) -> QueueTotals:
        longest_s = max(self._longest_before_s, self._round.longest_s)
        return QueueTotals(+self._jobs, self._work, longest_s)

    def next_to_sort(self, cluster: ClusterState) -> list[str]:
        """Returns some sets that are not in the latest round. If all are, begins the next one."""
        if not self._unsorted and cluster.now - self._round.cluster.now >= _SHORTEST_ROUND_S:
            self._longest_before_s = self._round.longest_s
            self._round = _Round(cluster)
            self._unsorted = dict.fromkeys(self._places)
        return [*itertools.islice(self._unsorted, _SORTED_AT_ONCE)]

    def follow_deadlines(self, cluster: ClusterState) -> None:
        """Moves a line's first sets if a deadline has come near, or can no longer be met."""
        ranker = self._latest_ranker = Ranker(cluster)
        for line in [each for each in self.by_key.values() if each.first.ready.deadline]:
            while line:
                rank, _, _, ready = line.first
                if ranker.rank(ready, ready.heads[0])[1] == rank[1]:
                    break
                self.put(ready.id, ready)

    def longest_waiting(self, cluster: ClusterState) -> Iterator[Entry]:
        """Yields the sets that have the best claim to have cards reserved for them."""
        patience = reservations.Patience(cluster)
        for line in self.by_key.values():
            yield line.oldest()
            owner = line.first.ready.shape.owner
            for wait_s in {patience.of(owner, is_overtaken) for is_overtaken in (False, True)}:
                latest = cluster.now - max(wait_s, reservations.SHORTEST_WAIT_S)
                yield from itertools.islice(line.waiting_since(latest), _OVERDUE_PER_LINE)

    def _count(self, entry: Entry, sign: int) -> None:
        self._jobs[entry.ready.shape.owner] += sign * entry.ready.size
        self._work += sign * entry.ready.size * entry.needs.work


def _kind(ready: ReadySet) -> str:
    """Returns the digest by which the store knows the set's kind."""
    kind = ready.shape.kind.encode(errors="surrogateescape")
    return hashlib.sha1(kind, usedforsecurity=False).hexdigest()


def _needs(ready: ReadySet, ranker: Ranker) -> Needs:
    request = ready.shape.request
    vram_mb = request.vram_mb or math.inf
    if not request.gpus or request.shard_layers or ready.growth:
        vram_mb = 0
    elif request.auto:
        vram_mb = ready.learned_mb or 1
    time_s = request.time_s or math.inf
    percent = ready.most_busy_percent
    return Needs(vram_mb, request.millicores, request.mem_mb, time_s, ranker.work(ready), percent)


_NOT_COMPARED = {
    # These are among the Needs, or `_likeness` takes what matters of them.
    *("vram_mb", "millicores", "mem_mb", "time_s", "require", "shape"),
    *("learned_mb", "run_time_s", "ran_s", "deadline", "busy_percent"),
    # These have no say in whether a job can start.
    *("model", "id", "heads", "size", "later"),
}


def _likeness(ready: ReadySet) -> Hashable:
    """Returns all that decides whether a job can start, apart from its Needs."""
    request = ready.shape.request
    # A whole card, or one named by the size that it is sold as, may fit where less VRAM does not.
    sizing = request.vram_mb is None, fit.is_sold_size(request.vram_mb), request.auto
    learned = ready.learned_mb if ready.growth else bool(ready.learned_mb), ready.growth
    # All other fields count, so that a new one can never make unlike jobs look alike.
    asked = [value for name, value in vars(request).items() if name not in _NOT_COMPARED]
    others = [
        value for name, value in zip(ready._fields, ready, strict=True) if name not in _NOT_COMPARED
    ]
    # A change in the usual run time moves all sets without an estimate alike, and no others.
    estimate = bool(request.time_s), bool(ready.run_time_s), ready.deadline is None
    return ready.shape.owner, sizing, learned, estimate, *asked, *others, *request.require.items()
