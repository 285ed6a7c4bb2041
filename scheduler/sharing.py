"""Decides whether a job should join the jobs that a card already has, given room for its VRAM.

broker/model/busy.py says how jobs slow each other. Where nothing measures that, as on simulated
cards and MIG instances, VRAM alone decides.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from vramq.broker.model import busy, fit
from vramq.broker.model.attempts import Member
from vramq.broker.model.cluster_state import PRIORITIES, ClusterState, ReadySet
from vramq.broker.model.constants import LONGEST_START_S
from vramq.broker.model.hosts import Card, Host
from vramq.broker.model.placements import Running
from vramq.broker.model.specs import Request
from vramq.scheduler import reasons
from vramq.scheduler.queue_order import Rank, Ranker
from vramq.scheduler.strategies import Cost, Spot

_USUAL_PERCENT = 50
# Run times vary by more than this anyway, so that a nearly idle job does not close its card.
_SLIGHT_SLOWDOWN = 1.05


class Review(NamedTuple):
    """What one job would find on the cards that it would share. Both are by card UUID."""

    refusals: dict[str, reasons.Unshared]
    loads: dict[str, int]
    """The load with the job, of each card that it may join although that slows them all."""

    def narrowed(self, request: Request) -> Request:
        if not self.refusals:
            return request
        return request.model_copy(update={"avoid": (*(request.avoid or ()), *self.refusals)})

    def least_slowed_first(self, cost: Cost) -> Cost:
        def with_load(request: Request, host: Host, card: Card) -> tuple[float, ...]:
            return self.loads.get(card.uuid, 0), *cost(request, host, card)

        return with_load if self.loads else cost


class Newcomer(NamedTuple):
    """A waiting job, as one pass of the planner finds it."""

    ready: ReadySet
    request: Request
    rank: Rank
    reserved: Container[str]
    """The cards on which room is kept for jobs that it must not delay."""


class Sharing:
    """Judges the cards for one pass of the planner, and follows what that pass places."""

    def __init__(self, cluster: ClusterState, ranker: Ranker) -> None:
        self._cluster, self._ranker, self._now = cluster, ranker, cluster.now
        self._placed: dict[str, list[tuple[ReadySet, int]]] = defaultdict(list)
        self._without_room: list[ReadySet] = []
        self._ranked_work: list[tuple[Rank, float]] = []
        self._work_ahead: dict[Rank, float] = {}

    def note_start(self, ready: ReadySet, job: int, members: Iterable[Member]) -> None:
        for booking in (booking for member in members for booking in member.bookings):
            self._placed[booking.uuid].append((ready, job))

    def note_no_room(self, ready: ReadySet) -> None:
        self._without_room.append(ready)

    def may_object(self, spots: Iterable[Spot]) -> bool:
        """Tests quickly. False is certain, but True is not."""
        return any(_is_shared(host, card) for host, cards, _ in spots for card in cards)

    def review(self, newcomer: Newcomer, hosts: Iterable[Host]) -> Review:
        found, request = Review({}, {}), newcomer.request
        for host in hosts:
            if not (host.measures_busy and fit.may_hold(request, fit.rooms(host))):
                continue
            for card in host.inventory.cards:
                if _is_shared(host, card) and fit.card_has_room(request, host, card):
                    self._judge(newcomer, host, card, found)
        return found

    def _judge(self, newcomer: Newcomer, host: Host, card: Card, found: Review) -> None:
        ready, uuid = newcomer.ready, card.uuid
        jobs = [each for each in host.running if uuid in each.amounts and not each.stopping]
        jobs += [self._if_started(*each, uuid) for each in self._placed.get(uuid, ())]
        before = load(host, card, jobs)
        own = ready.most_busy_percent
        slowdown = busy.slowdown(before + own)
        # A time limit is lengthened if a guess proves too low, so it need not fear the worst.
        likely = busy.slowdown(before + _USUAL_PERCENT) if ready.busy_percent is None else slowdown

        def is_late(job: Running) -> bool:
            return likely > _bearable_by_limit(job) or slowdown > self._bearable_by_date(job, host)

        objection: reasons.Objection
        concerned = jobs
        if uuid in newcomer.reserved:
            objection = "reserved"
        elif watched := self._watched(jobs, before + (ready.busy_percent or 0)):
            objection, concerned = "watched", watched
        elif slowdown == 1:
            return
        elif urgent := [e for e in jobs if e.priority == PRIORITIES[-1] > ready.priority]:
            objection, concerned = "urgent", urgent
        elif late := [*filter(is_late, jobs)]:
            objection, concerned = "late", late
        elif is_late(self._if_started(ready, 0, uuid, may_try=True)):
            objection = "late_itself"
        elif not self._pays(newcomer, jobs, before, own):
            objection = "slower"
        else:
            found.loads[uuid] = before + own
            return
        found.refusals[uuid] = reasons.Unshared(
            host=host.name,
            index=card.index,
            objection=objection,
            jobs=[each.job for each in concerned],
            load_percent=before,
            own_percent=ready.busy_percent,
        )

    def _watched(self, jobs: Sequence[Running], load_after: int) -> list[Running]:
        """Returns the jobs that must show how busy they are before another joins them."""
        # Jobs may look light as they start. Only while their card has idle time can that come out.
        would_hide = len(jobs) > 1 and load_after >= busy.SATURATED

        def is_watched(job: Running) -> bool:
            age_s = self._now - job.since
            is_starting = would_hide and age_s < (job.usual_s or math.inf) / 2
            return age_s < LONGEST_START_S and (job.busy_percent is None or is_starting)

        return [*filter(is_watched, jobs)]

    def _if_started(self, ready: ReadySet, job: int, uuid: str, may_try: bool = False) -> Running:
        """With `may_try`, a deadline counts only if there is an estimate to hold against it."""
        request = ready.shape.request
        return Running(
            token="",
            job=job,
            owner=ready.shape.owner,
            priority=ready.priority,
            amounts={uuid: 0},
            vram_mb=0,
            since=self._now,
            ends_by=self._now + (request.time_s or math.inf),
            is_resumable=bool(request.resumable),
            runs_to_limit=bool(request.requeues),
            deadline=None if may_try and not ready.usual_left_s else ready.deadline,
            usual_s=self._cluster.needs_s(ready),
            busy_percent=ready.proven_busy_percent,
        )

    def _pays(self, newcomer: Newcomer, jobs: Sequence[Running], before: int, own: int) -> bool:
        """Weighs the time that sharing costs the jobs against the waiting that it saves."""
        ready = newcomer.ready
        # What keeps the card busy is then not a job that stays, and there is no end to wait for.
        if not jobs:
            return True
        slowdown, slowdown_now = busy.slowdown(before + own), busy.slowdown(before)
        until_one_ends_s = min(map(self._left_s, jobs)) * slowdown_now
        # With no estimate, it is taken to be like the jobs that are there.
        needs_s = self._cluster.limit_s(ready) or ready.usual_left_s or until_one_ends_s
        wait_s = until_one_ends_s + self._work_ahead_s(newcomer.rank) / self._cards
        would_be_late = self._now + wait_s + needs_s > (ready.deadline or math.inf)
        if would_be_late and self._cluster.policy.deadlines_move_up:
            return True
        # As in the queue, the time of less urgent jobs does not count against a more urgent one.
        peers = sum(each.priority >= ready.priority for each in jobs)
        lost_s = needs_s * (slowdown - 1 + peers * (slowdown - slowdown_now))
        # Time in which the card would have idled shortens the wait of every job in the queue.
        regained_s = needs_s * slowdown * max(0, 1 - before / busy.FULL)
        saved_s = wait_s + regained_s * (self._waiting - 1) / self._cards
        return lost_s < saved_s if peers else lost_s <= saved_s

    def _bearable_by_date(self, running: Running, host: Host) -> float:
        """Returns how many times slower a job may run, and still end by the time that it must."""
        ends = [running.deadline or math.inf]
        # A resumable job is stopped when another owner's period begins. Any other must be gone.
        for kept in () if running.is_resumable else host.reserved:
            is_coming = not kept.is_for(running.owner) and kept.begin_at / 1000 > running.since
            if is_coming and not running.amounts.keys().isdisjoint(kept.cards):
                ends.append(kept.begin_at / 1000)
        if min(ends) == math.inf:
            return math.inf
        # A job that has outlasted its estimate may need all the time that it has.
        usual_s = running.usual_s or 0
        needs_s = (
            usual_s if self._now - running.since < usual_s else running.ends_by - running.since
        )
        return max(1, (min(ends) - running.since) / needs_s)

    def _left_s(self, running: Running) -> float:
        """Estimates how long a job still needs. Failing all else, that is as long as it has run."""
        ran_s = self._now - running.since
        limit_s = 0 if running.runs_to_limit else running.ends_by - running.since
        estimates = (each for each in (limit_s, running.usual_s or 0) if ran_s < each < math.inf)
        return next((each - ran_s for each in estimates), max(ran_s, 1))

    def _work_ahead_s(self, rank: Rank) -> float:
        """Returns the card-seconds of the jobs that lack room, and will get free cards first."""
        if rank not in self._work_ahead:
            for ready in self._without_room[len(self._ranked_work) :]:
                work = self._ranker.work(ready) * ready.size if ready.shape.request.gpus else 0
                self._ranked_work.append((self._ranker.rank(ready, ready.heads[0]), work))
            self._work_ahead[rank] = sum(work for other, work in self._ranked_work if other < rank)
        return self._work_ahead[rank]

    @functools.cached_property
    def _cards(self) -> int:
        return sum(host.open_cards for host in self._cluster.hosts)

    @functools.cached_property
    def _waiting(self) -> int:
        cluster = self._cluster
        totals = cluster.totals
        return totals.jobs.total() if totals else sum(each.size for each in cluster.ready_sets)


def load(host: Host, card: Card, jobs: Iterable[Running]) -> int:
    """Returns the sum of the jobs' figures, or more if the card is saturated all the same."""
    total = sum(each.busy_percent or 0 for each in jobs)
    return max(total, busy.FULL) if fit.is_saturated(host.card_reading(card)) else total


def _is_shared(host: Host, card: Card) -> bool:
    return bool(host.booked_mb(card)) and host.card_reading(card).busy_percent is not None


def _bearable_by_limit(running: Running) -> float:
    """Returns how many times slower a job may run from start to end, and keep its time limit."""
    limit_s = running.ends_by - running.since
    needs_s = running.usual_s or limit_s
    # A limit below its kind's usual run says that this job is unlike those, and nothing more.
    if running.runs_to_limit or limit_s == math.inf or needs_s > limit_s:
        return math.inf
    return max(_SLIGHT_SLOWDOWN, limit_s / needs_s)
