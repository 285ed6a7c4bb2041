"""One pass of the planner through the queue, under one strategy, and the plan that it makes."""

import functools
import heapq
import math
from collections.abc import Container, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from vramq.broker.model import fit
from vramq.broker.model.cluster_state import ClusterState, Preemption, ReadySet, Reservation
from vramq.broker.model.hosts import Card, Host
from vramq.broker.model.placements import Placement, Running
from vramq.broker.model.specs import Request
from vramq.broker.text import printable
from vramq.broker.units import format_size
from vramq.scheduler import strategies
from vramq.scheduler.ledger import Ledger, ReservedRoom
from vramq.scheduler.placement import choose_spots, members_for
from vramq.scheduler.preemption import (
    Victims,
    cheapest_eviction,
    without_jobs,
)
from vramq.scheduler.queue_index import Walk
from vramq.scheduler.queue_order import Rank, Ranker
from vramq.scheduler.reasons import Reason, Unshared
from vramq.scheduler.reservations import reserve
from vramq.scheduler.sharing import Newcomer, Sharing
from vramq.scheduler.strategies import Cost, HostSet, Spot

# Redis does nothing else while it commits a plan, so plans are kept small.
_MOST_PLACEMENTS = 128


@dataclass
class Plan:
    ledger: Ledger
    placements: list[Placement] = field(default_factory=list)
    preemptions: list[Preemption] = field(default_factory=list)
    reservations: list[Reservation] = field(default_factory=list)
    waiting: list[Request] = field(default_factory=list)
    """One request for each ready set that found no room."""
    capped: dict[str, Reason] = field(default_factory=dict)
    """The cap that holds each ready set back, by set id."""
    unshared: dict[str, list[Unshared]] = field(default_factory=dict)
    """Why each ready set that waits was not put on the cards that have room for it, by set id."""
    partial: bool = False
    """True if planning stopped before the end of the queue, so another plan should follow."""
    errors: dict[str, Exception] = field(default_factory=dict)
    """The ready sets that were skipped, by id, each with what planning for it raised."""

    def without_errors(self, cluster: ClusterState) -> ClusterState:
        sound = [ready for ready in cluster.ready_sets if ready.id not in self.errors]
        return replace(cluster, ready_sets=sound) if self.errors else cluster


class QueuePass:
    """Goes through the queue in order. Later jobs may overtake a job that does not fit."""

    def __init__(
        self,
        cluster: ClusterState,
        walks: Sequence[Walk],
        cost: Cost,
        label: str,
        avoids_slowing: bool,
    ) -> None:
        """With `avoids_slowing`, a card on which the job is slowed less wins, whatever it costs."""
        self._cluster = cluster
        self._cost, self._label, self._avoids_slowing = cost, label, avoids_slowing
        self._ledger = Ledger(cluster)
        self._ranker = Ranker(cluster)
        self._sharing = Sharing(cluster, self._ranker)
        self._plan = Plan(self._ledger)
        self._failed_work: dict[Hashable, float] = {}
        self._heap: list[tuple[Rank, int, ReadySet, Request]] = []
        self._walks = {walk.restart().id: walk for walk in walks}
        """The walk that has reached each set, by the set's id."""
        self._given = {ready.id for ready in cluster.ready_sets} if walks else set()
        # With one set there is nothing to rank, and a quick test for room saves nothing.
        self._alone = len(cluster.ready_sets) == 1 and not walks

    def run(self) -> Plan:
        self._fill_heap()
        heap = self._heap
        while heap and not self._plan.partial:
            rank, position, ready, request = heapq.heappop(heap)
            # Each start counts against its owner, so the rank may have changed.
            current_rank = self._rank(ready, position) if self._plan.placements else rank
            if current_rank > rank:
                heapq.heappush(heap, (current_rank, position, ready, request))
                continue
            is_served = self._serve(ready, request, position)
            if is_served and position + 1 < ready.size:
                heapq.heappush(
                    heap, (self._rank(ready, position + 1), position + 1, ready, request)
                )
            if walk := self._walks.get(ready.id):
                if not is_served:
                    self._note_refusal(walk, ready)
                if position == 0:
                    self._walk_on(walk)
        placed = {placement.job for placement in self._plan.placements}
        self._plan.reservations = [r for r in self._plan.reservations if r.job not in placed]
        return self._plan

    def _note_refusal(self, walk: Walk, ready: ReadySet) -> None:
        if ready.id in self._plan.unshared:
            walk.note_refusal(ready, time_counts=True, work_counts=True, busy_counts=True)
        else:
            time_counts = bool(self._ledger.reserved or self._cluster.owner_reservations)
            walk.note_refusal(ready, time_counts, work_counts=bool(self._victims))

    def _rank(self, ready: ReadySet, position: int) -> Rank:
        if self._alone:
            return 0, 0, 0, 0
        return self._ranker.rank(ready, ready.heads[min(position, len(ready.heads) - 1)])

    def _fill_heap(self) -> None:
        """Puts the sets that may start a job on the heap, and makes the plan's reservations."""
        cluster = self._cluster
        for ready in cluster.ready_sets:
            if not self._consider(ready) and (walk := self._walks.get(ready.id)):
                self._walk_on(walk)
        if self._heap:
            self._plan.reservations = reserve(cluster, self._ledger, self._ranker)
        elif cluster.ready_sets:
            self._plan.reservations = list(cluster.reservations)

    def _consider(self, ready: ReadySet) -> bool:
        """Puts a set on the heap and returns True, unless there is surely no room for it."""
        request = self._cluster.request(ready)
        may_fit = self._alone or self._ledger.host_set().may_fit(request)
        if not (may_fit or self._victims.may_make_room(ready, request)):
            self._plan.waiting.append(request)
            self._sharing.note_no_room(ready)
            return False
        heapq.heappush(self._heap, (self._rank(ready, 0), 0, ready, request))
        return True

    def _walk_on(self, walk: Walk) -> None:
        """Puts the next set of a line that may start a job on the heap."""
        gpus = walk.first.shape.request.gpus
        room_mb = max(self._ledger.host_set().most_room_mb(gpus), self._victims.most_room_mb(gpus))
        while ready := walk.step(room_mb):
            if ready.id in self._given:
                continue
            if self._consider(ready):
                self._walks[ready.id] = walk
                return
            walk.note_refusal(ready, time_counts=False, work_counts=bool(self._victims))

    def _serve(self, ready: ReadySet, request: Request, position: int) -> bool:
        """Places a job, or preempts for it. Returns False if the rest of its set must wait."""
        result, ledger = self._plan, self._ledger
        known = position < len(ready.heads)
        job = ready.heads[position].id if known else 0
        host_set = ledger.host_set(self._binding(ready, job))
        spots = None
        if self._alone or host_set.may_fit(request):
            spots = choose_spots(request, host_set, self._cost)
        if spots is None:
            self._sharing.note_no_room(ready)
        elif self._sharing.may_object(spots):
            review = self._sharing.review(self._newcomer(ready, request, position), host_set.hosts)
            cost = review.least_slowed_first(self._cost) if self._avoids_slowing else self._cost
            if not (spots := choose_spots(review.narrowed(request), host_set, cost)):
                result.unshared[ready.id] = [*review.refusals.values()]
        if spots is None:
            result.waiting.append(request)
            return known and self._preempt(ready, request, position, host_set)
        members = members_for(request, spots)
        if ledger.over_cap(ready, job, members):
            review = self._sharing.review(self._newcomer(ready, request, position), host_set.hosts)
            spots = (
                choose_spots(review.narrowed(request), host_set, strategies.least_share) or spots
            )
            members = members_for(request, spots)
            if cap := ledger.over_cap(ready, job, members):
                result.capped[ready.id] = cap
                return False
        # The planner knows the ids of only a set's first jobs. The rest need another plan.
        if not known or len(result.placements) == _MOST_PLACEMENTS:
            result.partial = True
            result.waiting.append(request)
            return False
        placement = Placement(
            job=job,
            ready_set=ready.id,
            members=members,
            rationale=f"{self._label}: {_describe(request, spots)}{self._why_now(ready, job)}",
            time_s=request.time_s,
            estimate_s=ready.expected_s,
            is_quick=self._ranker.is_quick(ready),
            turn=self._ranker.turn(ready, ready.heads[position]),
            usual_s=self._cluster.needs_s(ready),
            busy_percent=ready.proven_busy_percent,
        )
        result.placements.append(placement)
        ledger.book(job, ready.shape.owner, members)
        self._ranker.note_start(ready)
        self._sharing.note_start(ready, job, members)
        return True

    def _binding(self, ready: ReadySet, job: int) -> tuple[int, ...]:
        return self._ledger.binding(job, self._ranker.priority(ready), ready.shape.request.time_s)

    def _newcomer(self, ready: ReadySet, request: Request, position: int) -> Newcomer:
        job = ready.heads[position].id if position < len(ready.heads) else 0
        rooms = (self._ledger.reserved[other] for other in self._binding(ready, job))
        cards = {b.uuid for room in rooms for member in room.members for b in member.bookings}
        return Newcomer(ready, request, self._rank(ready, position), cards)

    def _why_now(self, ready: ReadySet, job: int) -> str:
        if self._ranker.is_pressed(ready):
            return "; moved up for its deadline"
        if any(reservation.job == job for reservation in self._cluster.reservations):
            return "; cards were kept for it"
        return "; in the quick lane" if self._ranker.is_quick(ready) else ""

    def _preempt(self, ready: ReadySet, request: Request, position: int, host_set: HostSet) -> bool:
        head = ready.heads[position]
        if not self._victims.may_make_room(ready, request):
            return False
        # A later job that differs only in having more work would find no more victims.
        needs = strategies.fit_key(request), host_set, ready.shape.owner, ready.priority
        work = self._ranker.work(ready)
        if work >= self._failed_work.get(needs, math.inf):
            return False
        self._failed_work[needs] = work
        if not (harms := self._victims.of(ready, head)):
            return False
        job = head.id
        # Jobs that were already told to stop will free their room, so they count as ended.
        leaving = {each.job for host in host_set.hosts for each in host.running if each.stopping}
        leaving |= {each.job for each in self._plan.preemptions}
        hosts = (
            [without_jobs(host, leaving) for host in host_set.hosts] if leaving else host_set.hosts
        )
        # No job is stopped for room that this one would then not share with the jobs that stay.
        emptied = (without_jobs(host, harms) for host in hosts)
        review = self._sharing.review(self._newcomer(ready, request, position), emptied)
        if not (found := cheapest_eviction(review.narrowed(request), harms, hosts)):
            return False
        members = members_for(request, found.spots)
        if self._ledger.over_cap(ready, job, members):
            return False
        priority = self._ranker.priority(ready)
        self._ledger.reserve(job, ReservedRoom(members, priority, by=-math.inf, overdue=True))
        victims = found.victims or self._in_the_way(ready, found.spots, harms)
        self._plan.preemptions += [Preemption(each.job, each.token, job) for each in victims]
        return True

    def _in_the_way(
        self, ready: ReadySet, spots: Iterable[Spot], harms: Container[int]
    ) -> list[Running]:
        """Returns the jobs to stop on cards that have the VRAM, but that the job may not share."""
        refusals = self._plan.unshared.get(ready.id, ())
        lasting = {(each.host, each.index) for each in refusals if each.objection != "watched"}
        found = {
            each.job: each
            for host, cards, _ in spots
            for card in cards
            if (host.name, card.index) in lasting
            for each in host.preemptible
            if each.job in harms and card.uuid in each.amounts
        }
        return [*found.values()]

    @functools.cached_property
    def _victims(self) -> Victims:
        return Victims(self._cluster, self._ranker)


def _describe(request: Request, spots: Sequence[Spot]) -> str:
    def one(host: Host, cards: list[Card]) -> str:
        facts = [f"gpu{c.index} had {format_size(fit.free_mb(host, c))} free" for c in cards]
        if not cards:
            facts.append("had cores free")
        if request.model and host.holds_model(request.model):
            facts.append(f"holds {request.model}")
        return f"{host.name} {', '.join(facts)}"

    return printable("; ".join(one(spot.host, spot.cards) for spot in spots), 400)
