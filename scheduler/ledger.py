"""The hosts as one plan changes them: what it books, what it keeps, and each owner's share."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from vramq.broker.cluster_state import ClusterState, ReadySet
from vramq.broker.hosts import Host, amounts
from vramq.broker.jobs import Member
from vramq.scheduler.reasons import CapReserved, OverCap, Reason
from vramq.scheduler.strategies import HostSet


class ReservedRoom(NamedTuple):
    """A reservation at work."""

    members: Sequence[Member]
    priority: int
    by: float
    """Work that is sure to end by then does not delay the job."""
    overdue: bool

    def binds(self, priority: int, ends_by: float) -> bool:
        return self.priority + self.overdue > priority and not ends_by <= self.by < math.inf


class Ledger:
    def __init__(self, cluster: ClusterState) -> None:
        names = map(attrgetter("name"), cluster.hosts)
        self.hosts: dict[str, Host] = dict(zip(names, cluster.hosts, strict=True))
        self.reserved: dict[int, ReservedRoom] = {}
        """By the job that each is for."""
        self.cap_reservations: dict[str, tuple[int, ReservedRoom]] = {}
        """By owner: the job for which room under the cap is kept."""
        self.now = cluster.now
        self._cluster = cluster
        self._has_caps = cluster.policy.has_caps
        self._host_sets: dict[tuple[int, ...], HostSet] = {}

    def book(self, job: int, owner: str, members: Sequence[Member]) -> None:
        _add(self.hosts, members)
        if self._has_caps:
            self._held[owner].update(self._charge((m.host, amounts(m)) for m in members))
        self.reserved.pop(job, None)
        self._host_sets.clear()

    def reserve(self, job: int, room: ReservedRoom) -> None:
        self.reserved[job] = room
        self._host_sets.clear()

    def binding(self, job: int, priority: int, time_s: float | None) -> tuple[int, ...]:
        """The jobs whose holds this one must respect, given its time limit."""
        reserved, ends_by = self.reserved.items(), self.now + (time_s or math.inf)
        return tuple([id for id, room in reserved if id != job and room.binds(priority, ends_by)])

    def host_set(self, binding: tuple[int, ...] = ()) -> HostSet:
        """The hosts, less what is kept for these jobs."""
        if binding not in self._host_sets:
            hosts = dict(self.hosts) if binding else self.hosts
            for other in binding:
                _add(hosts, self.reserved[other].members)
            self._host_sets[binding] = HostSet(hosts.values())
        return self._host_sets[binding]

    def over_cap(self, ready: ReadySet, job: int, members: Sequence[Member]) -> Reason | None:
        """How its owner's caps stand in the job's way."""
        owner = ready.shape.owner
        if not self._has_caps or not members[0].bookings:
            return None
        kept_for, room = self.cap_reservations.get(owner, (job, None))
        if room and kept_for != job and room.binds(ready.priority, math.inf):
            return CapReserved(owner=owner, job=kept_for)
        total = self._held[owner] + self._charge((m.host, amounts(m)) for m in members)
        passed = self._cluster.policy.cap_passed(total["ppm"] / 1e6, total["vram_mb"])
        return OverCap(owner=owner, excess=passed) if passed else None

    def _charge(self, booked: Iterable[tuple[str, Mapping[str, int]]]) -> Counter[str]:
        """In MiB, and in millionths of a card."""
        total: Counter[str] = Counter()
        for host, sizes in booked:
            for card in self.hosts[host].inventory.cards:
                size_mb = sizes.get(card.uuid, 0)
                total.update(vram_mb=size_mb, ppm=1_000_000 * size_mb // card.capacity_mb)
        return total

    @functools.cached_property
    def _held(self) -> dict[str, Counter[str]]:
        held: dict[str, Counter[str]] = defaultdict(Counter)
        for host in self._cluster.hosts:
            for running in host.running if host.status != "offline" else ():
                held[running.owner].update(self._charge([(host.name, running.amounts)]))
        return held


def _add(hosts: dict[str, Host], members: Iterable[Member]) -> None:
    for member in members:
        hosts[member.host] = hosts[member.host].plus(amounts(member))
