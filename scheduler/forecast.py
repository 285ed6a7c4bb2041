"""Estimates when jobs will start, by running the planner ahead as if no more jobs came."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from vramq.broker.model.cluster_state import (
    ClusterState,
    Head,
    Preemption,
    QueuePosition,
    ReadySet,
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


def starts(cluster: ClusterState, wanted: Mapping[int, QueuePosition]) -> dict[int, Start]:
    """Returns the starts that can be foreseen. A job with no estimate is assumed never to end."""
    job_at = {position: job for job, position in wanted.items()}
    sets = {ready.id: ready for ready in cluster.ready_sets}
    hosts = {host.name: _as_measured(host) for host in cluster.hosts}
    cluster = replace(cluster, hosts=[*hosts.values()])
    placed: Counter[str] = Counter()
    found: dict[int, Start] = {}
    preemptions: list[Preemption] = []
    real_now, counted = cluster.now, dict(cluster.starts)
    for _ in range(min(_MOST_PLANS, 1 + _MOST_WORK // (1 + len(sets) + len(hosts)))):
        plan = planner.plan(cluster)
        sets = {id: ready for id, ready in sets.items() if id not in plan.errors}
        for placement in plan.placements:
            ready = sets[placement.ready_set]
            if job := job_at.get(QueuePosition(ready.id, placed[ready.id])):
                victims = tuple(each.job for each in preemptions if each.for_job == placement.job)
                found[job] = Start(cluster.now, placement, victims)
            placed[ready.id] += 1
            owner = ready.shape.owner
            counted[owner] = Starts(
                counted.get(owner, Starts()).faded(cluster.now) + 1, cluster.now
            )
            for rank, member in enumerate(placement.members):
                running = Running.starting(placement, rank, owner, ready.priority, cluster.now)
                running = running._replace(busy_percent=ready.busy_percent or 0)
                hosts[member.host] = hosts[member.host].with_running(running)
        if len(found) == len(wanted) or not sets:
            break
        ends = {r.job: _end(r, real_now) for host in hosts.values() for r in host.running}
        preemptions += plan.preemptions
        ends |= {preemption.job: cluster.now for preemption in plan.preemptions}
        # The extra millisecond keeps a rounding error from leaving the reservation in force.
        freed = [(each.until_at + 1) / 1000 for each in cluster.owner_reservations]
        resumable = (each for host in hosts.values() for each in host.preemptible if each.turn)
        turns = (each.yields_from(cluster.policy.min_turn) for each in resumable)
        freed += [at for at in turns if at > cluster.now]
        # A card that was being watched may have room now, since its new job counts as light.
        plans_again = plan.partial or bool(plan.unshared and plan.placements)
        now = cluster.now if plans_again else min([*ends.values(), *freed], default=math.inf)
        if now == math.inf:
            break
        ended = {job for job, end in ends.items() if end <= now}
        hosts = {name: without_jobs(host, ended) for name, host in hosts.items()}
        left = [_rest(ready, placed[id]) for id, ready in sets.items() if placed[id] < ready.size]
        cluster = replace(
            cluster,
            hosts=[*hosts.values()],
            ready_sets=left,
            now=now,
            starts=dict(counted),
            reservations=plan.reservations,
        )
    return found


def at_risk(
    cluster: ClusterState, jobs: Iterable[JobRecord], queued: Mapping[int, QueuePosition]
) -> set[int]:
    """Returns the ids of those live jobs that are expected to miss their deadlines."""
    sets = {ready.id: ready for ready in cluster.ready_sets}
    running = {each.job: each for host in cluster.hosts for each in host.running}
    jobs = list(jobs)
    now = cluster.now
    risky = set()
    waiting = {job.id for job in jobs if job.id in queued and job.is_ready}
    known = starts(cluster, {id: queued[id] for id in waiting}) if waiting else {}
    for job in jobs:
        deadline = (job.deadline or math.inf) / 1000
        ready = sets.get(queued[job.id].ready_set) if job.id in queued else None
        needs_s = (ready.expected_s if ready else job.shape.request.time_s) or 0
        eta_s = job.eta_s(round(now * 1000))
        if eta_s is not None:
            end = now + eta_s
        elif job.id in running:
            end = running[job.id].since + (running[job.id].estimate_s or 0)
        elif job.id in known or job.begin_at:
            end = needs_s + (job.begin_at / 1000 if job.begin_at else known[job.id].at)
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


def _end(running: Running, real_now: float) -> float:
    if running.stopping:
        return real_now
    expected = running.since + (running.estimate_s or math.inf)
    return max(real_now, min(running.ends_by, expected if expected >= real_now else math.inf))


def _rest(ready: ReadySet, placed: int) -> ReadySet:
    """Returns the set without its first `placed` jobs. Jobs beyond the heads get made-up ids."""
    last = ready.heads[-1]
    heads = [
        ready.heads[n] if n < len(ready.heads) else Head((last.id << 32) + n, last.since)
        for n in range(placed, min(ready.size, placed + HEADS))
    ]
    return ready._replace(heads=heads, size=ready.size - placed)
