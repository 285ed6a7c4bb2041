"""Sums up a long queue for `why`, the pages and the metrics, which then read few ready sets."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from operator import attrgetter

from vramq.broker.model.cluster_state import (
    MOST_SETS_READ,
    ClusterState,
    QueueSummary,
    ReadySet,
    levels,
)
from vramq.scheduler.queue_index import Line, QueueIndex
from vramq.scheduler.queue_order import Ranker

_SAMPLES = 100
_FIRST_SETS = MOST_SETS_READ - _SAMPLES


def summarise(queue: QueueIndex, cluster: ClusterState) -> QueueSummary | None:
    """Returns None if the queue is short enough to be read whole."""
    if len(queue.sets) <= MOST_SETS_READ:
        return None
    cluster, _ = queue.shortlist(replace(cluster, may_reserve=False))
    assert cluster.totals
    lines: dict[str, list[Line]] = defaultdict(list)
    for line in queue.lines():
        lines[line.first.ready.shape.owner].append(line)
    first = _first_sets(queue, Ranker(cluster), lines)
    reserving = {each.job for each in cluster.reservations}
    others = [ready.id for ready in cluster.ready_sets if ready.heads[0].id in reserving]
    stride = math.ceil(len(queue.sets) / _SAMPLES)
    cut: list[list[str]] = []
    samples: dict[str, int] = {}
    for owner, ids in first.items():
        listed = {*ids, *others}
        entries = sorted(itertools.chain(*lines[owner]), key=attrgetter("rank"))
        if rest := [each.ready for each in entries if each.ready.id not in listed]:
            cut.append(ids)
            samples |= dict(_samples(rest, stride))
        else:
            others += ids
    return QueueSummary(
        first=cut,
        others=others,
        samples=samples,
        levels=levels(queue.sets.values()),
        jobs=cluster.totals.jobs,
        # Without rounding, the summary of a queue that stands still would keep changing.
        work=round(cluster.totals.work),
        longest_s=cluster.totals.longest_s,
    )


def _first_sets(
    queue: QueueIndex, ranker: Ranker, lines: dict[str, list[Line]]
) -> dict[str, list[str]]:
    """Takes the owners' sets in turns, since fair share may bring any owner's to the front."""

    def in_order(some: Iterable[Line]) -> Iterator[ReadySet]:
        sets = ((queue.current(entry.ready) for entry in line) for line in some)
        return iter(heapq.merge(*sets, key=lambda ready: ranker.rank(ready, ready.heads[0])))

    turns = itertools.chain.from_iterable(itertools.zip_longest(*map(in_order, lines.values())))
    first: dict[str, list[str]] = defaultdict(list)
    for ready in itertools.islice(filter(None, turns), max(_FIRST_SETS, len(lines))):
        first[ready.shape.owner].append(ready.id)
    return first


def _samples(sets: list[ReadySet], stride: int) -> Iterator[tuple[str, int]]:
    for start in range(0, len(sets), stride):
        some = sets[start : start + stride]
        yield some[len(some) // 2].id, sum(map(attrgetter("size"), some))
