"""Estimates when jobs will start, by running the planner ahead as if no more jobs came."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Set
from dataclasses import replace
from typing import NamedTuple

from vramq.broker.model.cluster_state import (
    ClusterState,
    Head,
    Preemption,
    QueuePosition,
    ReadySet,
    Reservation,
    Starts,
)
from vramq.broker.model.constants import HEADS
from vramq.broker.model.hosts import Host
from vramq.broker.model.jobs import JobRecord
from vramq.broker.model.placements import Placement, Running
from vramq.scheduler import planner
from vramq.scheduler.preemption import without_jobs

# These limits keep a forecast to a fraction of a second. Later starts are not estimated.
_MOST_PLANS = 400
_MOST_WORK = 6000


class Start(NamedTuple):
    at: float
    placement: Placement
    victims: tuple[int, ...] = ()
    """The jobs that are preempted for it."""


class Outlook(NamedTuple):
    starts: dict[QueuePosition, Start]
    """These are in order of time."""
    until: float
    """From this time on, other jobs may start too. It is infinite if none is expected to."""
    too_late: Set[str] = frozenset()
    """The ready sets whose other jobs will be stopped at their deadline while they still wait."""

    def is_too_late(self, position: QueuePosition) -> bool:
        return position.ready_set in self.too_late and position not in self.starts


def outlook_for(cluster: ClusterState, positions: Collection[QueuePosition]) -> Outlook:
    """Looks only so far that each of these jobs has started, or has passed its deadline."""

    def is_enough(so_far: Outlook) -> bool:
        return all(each in so_far.starts or so_far.is_too_late(each) for each in positions)

    return outlook(cluster, is_enough)


def outlook(cluster: ClusterState, is_enough: Callable[[Outlook], bool]) -> Outlook:
    """Foresees the next starts. A job with no estimate and no deadline is assumed never to end."""
    sets = {ready.id: ready for ready in (*cluster.ready_sets, *cluster.arrivals)}
    begins = {ready.id: ready.heads[0].since for ready in cluster.arrivals}
    hosts = {host.name: _as_measured(host) for host in cluster.hosts}
    placed: Counter[str] = Counter()
    found: dict[QueuePosition, Start] = {}
    too_late: set[str] = set()
    preemptions: list[Preemption] = []
    real_now = now = cluster.now
    counted, reservations = dict(cluster.starts), cluster.reservations
    for _ in range(min(_MOST_PLANS, 1 + _MOST_WORK // (1 + len(sets) + len(hosts)))):
        too_late |= {id for id, ready in sets.items() if (ready.deadline or math.inf) <= now}
        sets = {id: ready for id, ready in sets.items() if id not in too_late}
        begun = (ready for ready in sets.values() if begins.get(ready.id, now) <= now)
        cluster = replace(
            cluster,
            hosts=[*hosts.values()],
            ready_sets=[_rest(ready, placed[ready.id]) for ready in begun],
            now=now,
            starts=dict(counted),
            reservations=reservations,
        )
        plan = planner.plan(cluster)
        for placement in plan.placements:
            ready = sets[placement.ready_set]
            victims = tuple(each.job for each in preemptions if each.for_job == placement.job)
            found[QueuePosition(ready.id, placed[ready.id])] = Start(now, placement, victims)
            if ready.id in cluster.unread.after:
                return Outlook(found, now, too_late)
            placed[ready.id] += 1
            owner = ready.shape.owner
            counted[owner] = Starts(counted.get(owner, Starts()).faded(now) + 1, now)
            for rank, member in enumerate(placement.members):
                running = Running.starting(placement, rank, owner, ready.priority, now)
                running = running._replace(
                    busy_percent=ready.busy_percent or 0, deadline=ready.deadline
                )
                hosts[member.host] = hosts[member.host].with_running(running)
        sets = {id: s for id, s in sets.items() if id not in plan.errors and placed[id] < s.size}
        ends = {r.job: expected_end(r, real_now) for host in hosts.values() for r in host.running}
        preemptions += plan.preemptions
        ends |= {preemption.job: now for preemption in plan.preemptions}
        # A card that was being watched may have room now, since its new job counts as light.
        if not (plan.partial or (plan.unshared and plan.placements)):
            changes = [*begins.values(), *_other_changes(cluster, hosts.values())]
            now = min([*ends.values(), *(at for at in changes if at > now)], default=math.inf)
            # While nothing is known to end, nobody can say that a job will miss its deadline.
            if now < math.inf:
                now = min([now, *_lapses(cluster, plan.reservations)])
        if not sets:
            until = cluster.now if cluster.unread.has_arrivals else math.inf
            return Outlook(found, until, too_late)
        if now == math.inf or is_enough(Outlook(found, now, too_late)):
            break
        ended = {job for job, end in ends.items() if end <= now}
        hosts = {name: without_jobs(host, ended) for name, host in hosts.items()}
        reservations = plan.reservations
    return Outlook(found, now, too_late)


def _other_changes(cluster: ClusterState, hosts: Iterable[Host]) -> Iterator[float]:
    """Yields the times at which a reservation ends, or a job can be made to yield."""
    # The extra millisecond keeps a rounding error from leaving the reservation in force.
    yield from ((each.until_at + 1) / 1000 for each in cluster.owner_reservations)
    resumable = (each for host in hosts for each in host.preemptible if each.turn)
    yield from (each.yields_from(cluster.policy.min_turn) for each in resumable)


def _lapses(cluster: ClusterState, reservations: Iterable[Reservation]) -> Iterator[float]:
    """Yields the times at which a job may lose its reservation, since it is out of time."""
    reserving = {each.job for each in reservations}
    for ready in cluster.ready_sets:
        if ready.deadline and ready.heads[0].id in reserving:
            latest_start = ready.deadline - (ready.expected_s or 0)
            yield from (at for at in (latest_start + 0.001, ready.deadline) if at > cluster.now)


def at_risk(
    cluster: ClusterState, jobs: Iterable[JobRecord], queued: Mapping[int, QueuePosition]
) -> set[int]:
    """Returns the ids of those live jobs that are expected to miss their deadlines."""
    sets = {ready.id: ready for ready in cluster.ready_sets}
    running = {each.job: each for host in cluster.hosts for each in host.running}
    jobs = list(jobs)
    now = cluster.now
    risky = set()
    waiting = {job.id: queued[job.id] for job in jobs if job.id in queued and job.is_ready}
    arrivals = cluster.arrival_positions()
    waiting |= {job.id: arrivals[job.id] for job in jobs if job.begin_at and job.id in arrivals}
    ahead = outlook_for(cluster, waiting.values()) if waiting else Outlook({}, now)
    known = {id: ahead.starts[place] for id, place in waiting.items() if place in ahead.starts}
    for job in jobs:
        deadline = (job.deadline or math.inf) / 1000
        ready = sets.get(queued[job.id].ready_set) if job.id in queued else None
        needs_s = (ready.expected_s if ready else job.shape.request.time_s) or 0
        eta_s = job.eta_s(round(now * 1000))
        if eta_s is not None:
            end = now + eta_s
        elif job.id in running:
            end = running[job.id].since + (running[job.id].estimate_s or 0)
        elif job.id in waiting and ahead.is_too_late(waiting[job.id]):
            end = math.inf
        elif job.id in known:
            end = known[job.id].at + needs_s
        elif job.begin_at:
            end = job.begin_at / 1000 + needs_s
        else:
            # Without an estimate, assume that the job will wait as long again as it has so far.
            end = 2 * now - job.submitted_at / 1000 + needs_s
        if end > deadline:
            risky.add(job.id)
    return risky


def _as_measured(host: Host) -> Host:
    """Takes the jobs that are being measured to be light, since no figure would ever arrive."""
    for each in host.running if host.measures_busy else ():
        if each.busy_percent is None:
            host = host.without(each).with_running(each._replace(busy_percent=0))
    return host


def expected_end(running: Running, real_now: float) -> float:
    if running.stopping:
        return real_now
    expected = running.since + (running.estimate_s or math.inf)
    stopped_at = min(running.ends_by, running.deadline or math.inf)
    return max(real_now, min(stopped_at, expected if expected >= real_now else math.inf))


def _rest(ready: ReadySet, placed: int) -> ReadySet:
    """Returns the set without its first `placed` jobs. Jobs beyond the heads get made-up ids."""
    if not placed:
        return ready
    last = ready.heads[-1]
    heads = [
        ready.heads[n] if n < len(ready.heads) else Head((last.id << 32) + n, last.since)
        for n in range(placed, min(ready.size, placed + HEADS))
    ]
    return ready._replace(heads=heads, size=ready.size - placed)
