"""Sums up a long queue for `why`, the pages and the metrics, which then read few ready sets."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import replace
from operator import attrgetter

from vramq.broker.model.cluster_state import (
    MOST_SETS_READ,
    ClusterState,
    QueueSummary,
    ReadySet,
    levels,
)
from vramq.scheduler import start_order
from vramq.scheduler.queue_index import Entry, Line, QueueIndex
from vramq.scheduler.queue_order import Ranker

# These three add up to MOST_SETS_READ.
_FIRST_SETS, _SMALLER_SETS, _SAMPLES = 300, 100, 100
_FEWEST_PER_OWNER = 2


def summarise(queue: QueueIndex, cluster: ClusterState) -> QueueSummary | None:
    """Returns None if the queue is short enough to be read whole."""
    if len(queue.sets) <= MOST_SETS_READ:
        return None
    cluster, _ = queue.shortlist(replace(cluster, may_reserve=False))
    assert cluster.totals
    lines: dict[str, list[Line]] = defaultdict(list)
    for line in queue.lines():
        lines[line.first.ready.shape.owner].append(line)
    first = _first_sets(queue, cluster, lines)
    reserving = {each.job for each in cluster.reservations}
    others = [ready.id for ready in cluster.ready_sets if ready.heads[0].id in reserving]
    listed = {*itertools.chain(*first.values()), *others}
    stride = math.ceil(len(queue.sets) / _SAMPLES)
    cut: list[list[str]] = []
    samples: dict[str, int] = {}
    for owner, ids in first.items():
        entries = sorted(itertools.chain(*lines[owner]), key=attrgetter("rank"))
        if rest := [each.ready for each in entries if each.ready.id not in listed]:
            cut.append(ids)
            samples |= dict(_samples(rest, stride))
        else:
            others += ids
    smaller = (each for line in queue.lines() for each in _smaller(line, listed))
    smallest = heapq.nsmallest(_SMALLER_SETS, smaller, key=attrgetter("needs"))
    return QueueSummary(
        first=cut,
        others=others,
        smaller=[each.ready.id for each in smallest],
        samples=samples,
        levels=levels(queue.sets.values()),
        jobs=cluster.totals.jobs,
        # Without rounding, the summary of a queue that stands still would keep changing.
        work=round(cluster.totals.work),
        longest_s=cluster.totals.longest_s,
    )


def _first_sets(
    queue: QueueIndex, cluster: ClusterState, lines: dict[str, list[Line]]
) -> dict[str, list[str]]:
    """Takes the sets of the first jobs in the order, and then more of each owner's in turns."""
    ranker = Ranker(cluster)

    def firsts(some: list[Line]) -> list[ReadySet]:
        sets = ((queue.current(entry.ready) for entry in line) for line in some)
        merged = heapq.merge(*sets, key=lambda ready: ranker.rank(ready, ready.heads[0]))
        return [*itertools.islice(merged, _FIRST_SETS)]

    by_owner = [*map(firsts, lines.values())]
    order = start_order.in_order(replace(cluster, ready_sets=[*itertools.chain(*by_owner)]), 0)
    taken = {each.ready.id for each in itertools.islice(order, _FIRST_SETS)}
    left = ([ready.id for ready in sets if ready.id not in taken] for sets in by_owner)
    turns = filter(None, itertools.chain(*itertools.zip_longest(*left)))
    more = max(_FIRST_SETS - len(taken), _FEWEST_PER_OWNER * len(lines))
    taken.update(itertools.islice(turns, more))
    return {
        owner: [ready.id for ready in sets if ready.id in taken]
        for owner, sets in zip(lines, by_owner, strict=True)
    }


def _smaller(line: Line, listed: Container[str]) -> Iterator[Entry]:
    """Yields the unlisted sets that need less VRAM than all before them, and so fill gaps first."""
    least_mb: float | None = None
    for entry in line:
        if (least_mb is None or entry.needs.vram_mb < least_mb) and entry.ready.id not in listed:
            least_mb = entry.needs.vram_mb
            yield entry


def _samples(sets: list[ReadySet], stride: int) -> Iterator[tuple[str, int]]:
    for start in range(0, len(sets), stride):
        some = sets[start : start + stride]
        yield some[len(some) // 2].id, sum(map(attrgetter("size"), some))
