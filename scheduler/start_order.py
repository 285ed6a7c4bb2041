"""Works out the order in which the waiting jobs take their turns, if no more jobs come.

The planner ranks the queue anew at every start, since each start counts against its owner. So
another person's job may start in the middle of a sweep that ranks above it now.
"""

import bisect
import heapq
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

from vramq.broker.model.cluster_state import LONGEST_ORDER, ClusterState, Head, ReadySet
from vramq.scheduler.queue_order import Rank, Ranker


class Waiting(NamedTuple):
    ready: ReadySet
    ahead: int
    """The number of jobs ahead of it in its ready set."""
    head: Head

    @property
    def is_known(self) -> bool:
        """Tells whether the cluster state has the job's id. If not, `head` is an earlier job."""
        return self.ahead < len(self.ready.heads) + len(self.ready.later)


def in_order(cluster: ClusterState, room: int) -> Iterator[Waiting]:
    """Yields the first LONGEST_ORDER jobs, or fewer if unread ones might come next.

    The first `room` of them start at once. Each later one waits for the oldest running job to end.
    """
    ranker = Ranker(cluster)
    lines = _lines_by_owner(cluster)
    firsts = {owner: next(line) for owner, line in lines.items()}
    members = (each for host in cluster.hosts for each in host.running)
    running = deque(each.owner for each in sorted(members, key=lambda each: each.since))
    for number in range(min(LONGEST_ORDER, sum(ready.size for ready in cluster.ready_sets))):
        if number >= room and running:
            ranker.note_end(running.popleft())
        chosen = min(firsts.values(), key=lambda each: ranker.rank(each.ready, each.head))
        yield chosen
        if chosen.ready.id in cluster.unread.after:
            return
        owner = chosen.ready.shape.owner
        ranker.note_start(chosen.ready)
        running.append(owner)
        del firsts[owner]
        if following := next(lines[owner], None):
            firsts[owner] = following


def jobs_ahead(
    cluster: ClusterState, room: int, ready: ReadySet, ahead: int
) -> tuple[Counter[str], bool]:
    """Counts the jobs that come before one, by ready set. Also tells whether the count is rough."""
    counts: Counter[str] = Counter()
    for each in in_order(cluster, room):
        if (each.ready.id, each.ahead) == (ready.id, ahead):
            return counts, False
        counts[each.ready.id] += 1
    # That far back, a set counts as a whole if it ranks higher now.
    ranker = Ranker(cluster)
    own = ranker.rank(ready, ready.heads[-1])
    for other in (*cluster.ready_sets, *cluster.unread.samples):
        if ranker.rank(other, other.heads[-1]) < own:
            counts[other.id] = other.size
    counts[ready.id] = ahead
    return counts, len(cluster.ready_sets) > 1


def _lines_by_owner(cluster: ClusterState) -> dict[str, Iterator[Waiting]]:
    """Returns each owner's jobs in order. Fair share never changes the order among those."""
    ranker, submissions = Ranker(cluster), _Submissions(cluster)
    sets = defaultdict(list)
    for ready in cluster.ready_sets:
        sets[ready.shape.owner].append(_jobs_of(ready, submissions))

    def rank(each: Waiting) -> Rank:
        return ranker.rank(each.ready, each.head)

    return {owner: iter(heapq.merge(*jobs, key=rank)) for owner, jobs in sets.items()}


class _Submissions:
    """Estimates when a job was submitted, from the heads that have the nearest ids."""

    def __init__(self, cluster: ClusterState) -> None:
        has_later = any(ready.later for ready in cluster.ready_sets)
        heads = sorted(head for ready in cluster.ready_sets if has_later for head in ready.heads)
        self._ids = [head.id for head in heads]
        # A job may have begun to wait long after its submission, but no job came after a later one.
        self._times = [*itertools.accumulate((head.since for head in reversed(heads)), min)][::-1]

    def time_of(self, job: int) -> float:
        return self._times[bisect.bisect(self._ids, job) - 1]


def _jobs_of(ready: ReadySet, submissions: _Submissions) -> Iterator[Waiting]:
    last = ready.heads[-1]
    later = (Head(job, max(last.since, submissions.time_of(job))) for job in ready.later)
    heads = itertools.chain(ready.heads, later, itertools.repeat(last))
    for ahead, head in zip(range(ready.size), heads, strict=False):
        yield Waiting(ready, ahead, head)
