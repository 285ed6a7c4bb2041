"""Tracks what one plan books and reserves on the hosts, and what each owner holds."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from vramq.broker.model.attempts import Member
from vramq.broker.model.cluster_state import ClusterState, ReadySet
from vramq.broker.model.hosts import Host
from vramq.broker.model.placements import amounts
from vramq.scheduler.reasons import CapReserved, OverCap, Reason
from vramq.scheduler.strategies import HostSet


class ReservedRoom(NamedTuple):
    """The room that a plan reserves for one waiting job."""

    members: Sequence[Member]
    priority: int
    by: float
    """When the room will be free. Other jobs may use it if they are sure to end by then."""
    overdue: bool

    def binds(self, priority: int, ends_by: float) -> bool:
        """Returns whether a job with this priority and latest end must stay out of the room."""
        outranks = self.priority >= priority if self.overdue else self.priority > priority
        ends_in_time = ends_by <= self.by < math.inf
        return outranks and not ends_in_time


class Ledger:
    def __init__(self, cluster: ClusterState) -> None:
        names = map(attrgetter("name"), cluster.hosts)
        self.hosts: dict[str, Host] = dict(zip(names, cluster.hosts, strict=True))
        self.reserved: dict[int, ReservedRoom] = {}
        """The reserved room, by the id of the job that it is for."""
        self.cap_reservations: dict[str, tuple[int, ReservedRoom]] = {}
        """The job that has reserved room under its owner's cap, by owner."""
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
        """Returns the jobs whose reservations this job must respect, given its time limit."""
        reserved = self.reserved.items()
        ends_by = self.now + (time_s or math.inf)
        return tuple([id for id, room in reserved if id != job and room.binds(priority, ends_by)])

    def host_set(self, binding: tuple[int, ...] = ()) -> HostSet:
        """Returns the hosts, with the room that is reserved for these jobs counted as booked."""
        if binding not in self._host_sets:
            hosts = dict(self.hosts) if binding else self.hosts
            for other in binding:
                _add(hosts, self.reserved[other].members)
            self._host_sets[binding] = HostSet(hosts.values())
        return self._host_sets[binding]

    def over_cap(self, ready: ReadySet, job: int, members: Sequence[Member]) -> Reason | None:
        """Returns the reason why its owner's caps hold the job back, or None if they do not."""
        owner = ready.shape.owner
        if not self._has_caps or not members[0].bookings:
            return None
        kept_for, room = self.cap_reservations.get(owner, (job, None))
        if room and kept_for != job and room.binds(ready.priority, math.inf):
            return CapReserved(owner=owner, job=kept_for)
        total = self._held[owner] + self._charge((m.host, amounts(m)) for m in members)
        passed = self._cluster.policy.for_owner(owner).cap_passed(
            total["ppm"] / 1e6, total["vram_mb"]
        )
        return OverCap(owner=owner, excess=passed) if passed else None

    def _charge(self, booked: Iterable[tuple[str, Mapping[str, int]]]) -> Counter[str]:
        """Adds up the bookings, in MiB ("vram_mb") and in millionths of a card ("ppm")."""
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
            if host.status == "offline":
                continue
            for running in host.running:
                held[running.owner].update(self._charge([(host.name, running.amounts)]))
        return held


def _add(hosts: dict[str, Host], members: Iterable[Member]) -> None:
    for member in members:
        hosts[member.host] = hosts[member.host].plus(amounts(member))
