"""Decides which waiting job goes first."""

import functools
import math
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from operator import attrgetter

from vramq.broker.model import busy
from vramq.broker.model.cluster_state import ClusterState, Head, ReadySet, Starts, time_left
from vramq.broker.model.constants import QUICK_PRIORITY
from vramq.broker.model.placements import Running, Turn

DAY_S = 86400
# A job that has waited this long ranks as if it were half its size, and after twice as long, a
# sixteenth. A shorter time evens out the waits, and lengthens their mean.
AGEING_S = 6 * DAY_S
# A job ranks as if it were (1 + its owner's running jobs) ** FAIR_SHARE times its size.
FAIR_SHARE = 0.25
# If an owner has nothing running, their jobs rank as half the size for every so many recent starts
# that they lag behind the busiest owner.
STARTS_PER_HALVING = 2
# Under the order `quick`, a job that needs at most this many GPU-seconds is in the quick lane.
QUICK_WORK_S = DAY_S

_CPU_ONLY_SHARE = 1 / 16

Rank = tuple[int, int, float, int]
"""The job with the lowest rank goes first."""


class Ranker:
    """Ranks jobs by priority, then by deadlines at risk, then by size, wait and fair share."""

    def __init__(self, cluster: ClusterState) -> None:
        self._cluster = cluster
        self._started: Counter[str] = Counter()
        self._ended: Counter[str] = Counter()
        self._handicaps: dict[str, float] = {}

    def rank(self, ready: ReadySet, head: Head) -> Rank:
        cluster, owner = self._cluster, ready.shape.owner
        if cluster.policy.order == "fifo":
            return -ready.priority, 1, 0, head.id
        priority = self.priority(ready)
        if ready.deadline is not None and self.is_pressed(ready):
            return -priority, -1 if self.is_in_time(ready) else 0, ready.deadline, head.id
        if owner not in self._handicaps:
            self._handicaps[owner] = self._handicap(owner)
        cost = math.log2(self.work(ready)) + self._handicaps[owner]
        return -priority, 1, cost - _ageing(cluster.now - head.since), head.id

    def priority(self, ready: ReadySet) -> int:
        """Returns the priority that the set ranks as."""
        return QUICK_PRIORITY if self.is_quick(ready) else ready.priority

    def is_quick(self, ready: ReadySet) -> bool:
        """Returns whether the quick lane lifts the set above its own priority."""
        if self._cluster.policy.order != "quick" or ready.priority >= QUICK_PRIORITY:
            return False
        request, limit_s = ready.shape.request, self._cluster.limit_s(ready)
        gpus = max(request.gpus * (request.nodes or 1), self._cards(ready))
        return limit_s is not None and max(limit_s, ready.ran_s) * gpus <= QUICK_WORK_S

    def turn(self, ready: ReadySet, head: Head) -> Turn | None:
        """Returns what is needed to rank a job while it runs, if it is to yield to shorter work."""
        cluster = self._cluster
        is_spared = ready.deadline is not None and cluster.policy.deadlines_move_up
        if is_spared or not ready.shape.request.resumable:
            return None
        return Turn(
            limit_s=cluster.limit_s(ready),
            usual_s=cluster.usual_s(ready),
            ran_s=ready.ran_s,
            waited_s=cluster.now - head.since,
            cards=self._cards(ready),
        )

    def aged_size(self, running: Running, turn: Turn) -> float:
        """Returns log2 of a running job's remaining work, shrunk by its waits."""
        ran_s = turn.ran_s + self._cluster.now - running.since
        left_s = max(time_left(turn.limit_s, turn.usual_s, ran_s), 1)
        return math.log2(left_s * turn.cards) - _ageing(turn.waited_s)

    def rank_if_requeued(self, running: Running, aged_size: float) -> Rank:
        cost = aged_size + self._handicap(running.owner, stopped=1)
        return -running.rank_priority, 1, cost, running.job

    def work(self, ready: ReadySet) -> float:
        """Estimates the card-seconds that one job of the set will still use."""
        return max(self._cluster.run_time(ready), 1) * self._cards(ready)

    def note_start(self, ready: ReadySet) -> None:
        self._started[ready.shape.owner] += 1
        self._handicaps.pop(ready.shape.owner, None)

    def note_end(self, owner: str) -> None:
        """Moves on to a later plan, by which a job has ended and the noted starts are on record."""
        self._ended[owner] += 1
        self._most_starts = max([self._most_starts, *map(self._recent_starts, self._started)])
        self._handicaps.clear()

    def is_pressed(self, ready: ReadySet) -> bool:
        """Returns whether the set's deadline is too near to let the rest of the queue go first."""
        cluster = self._cluster
        policy = cluster.policy
        if ready.deadline is None or policy.order == "fifo" or not policy.deadlines_move_up:
            return False
        return ready.deadline - cluster.now - cluster.run_time(ready) < self._backlog_s

    def is_in_time(self, ready: ReadySet) -> bool:
        """Returns whether a job of the set could meet its deadline by starting now."""
        return self._cluster.now + (ready.expected_s or 0) <= (ready.deadline or math.inf)

    def is_overtaken(self, ready: ReadySet) -> bool:
        """Returns whether a more urgent running job started while the set's first job waited."""
        starts = self._latest_starts.items()
        return any(level > ready.priority and at > ready.heads[0].since for level, at in starts)

    def _handicap(self, owner: str, stopped: int = 0) -> float:
        if running := self._running[owner] + self._started[owner] - self._ended[owner] - stopped:
            return FAIR_SHARE * math.log2(1 + running)
        return (self._recent_starts(owner) - self._most_starts) / STARTS_PER_HALVING

    def _recent_starts(self, owner: str) -> float:
        cluster = self._cluster
        return cluster.starts.get(owner, Starts()).faded(cluster.now) + self._started[owner]

    def _cards(self, ready: ReadySet) -> float:
        request = ready.shape.request
        size_mb = ready.growth.vram_mb if ready.growth else request.vram_mb or ready.learned_mb
        share = min(1, size_mb / self._card_mb) if size_mb else 1
        # A job that keeps a card busy takes that much of it, however little VRAM it books.
        share = max(share, (ready.busy_percent or 0) / busy.FULL)
        cards = (request.model_size_mb or 0) / self._card_mb or request.gpus * share
        return (cards or _CPU_ONLY_SHARE) * (request.nodes or 1)

    @property
    def _members(self) -> Iterator[Running]:
        return chain.from_iterable(map(attrgetter("running"), self._cluster.hosts))

    @functools.cached_property
    def _running(self) -> Counter[str]:
        return Counter(map(attrgetter("owner"), self._members))

    @functools.cached_property
    def _latest_starts(self) -> dict[int, float]:
        hosts = self._cluster.hosts
        return dict(
            sorted([(each.priority, each.since) for host in hosts for each in host.running])
        )

    @functools.cached_property
    def _most_starts(self) -> float:
        cluster = self._cluster
        return max((starts.faded(cluster.now) for starts in cluster.starts.values()), default=0)

    @functools.cached_property
    def _card_mb(self) -> int:
        return max([host.largest_card_mb for host in self._cluster.hosts], default=0) or 1

    @functools.cached_property
    def _backlog_s(self) -> float:
        cluster = self._cluster
        cards = sum(len(host.inventory.cards) for host in cluster.hosts) or 1
        if cluster.totals:
            return cluster.totals.work / cards + cluster.totals.longest_s
        work = sum(self.work(ready) * ready.size for ready in cluster.ready_sets)
        return work / cards + max(map(cluster.run_time, cluster.ready_sets))


def _ageing(waited_s: float) -> float:
    return (max(0, waited_s) / AGEING_S) ** 2
