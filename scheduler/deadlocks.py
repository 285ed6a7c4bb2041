"""Finds jobs that hold room while they wait for jobs which need that very room."""

from collections.abc import Collection
from dataclasses import replace

from broker.jobs import JobRecord
from broker.ready import ReadySet
from broker.situation import Situation
from broker.store import Store
from broker.store.waits import Deadlock
from scheduler import planner, preempting


def find(store: Store, situation: Situation) -> Deadlock | None:
    if not (by_token := store.waits.current()):
        return None
    waiting: dict[int, set[int]] = {}
    for running in (each for host in situation.hosts for each in host.running):
        if running.token in by_token and not running.stopping:
            waiting.setdefault(running.job, set()).update(by_token[running.token])
    ids = sorted({id for awaited in waiting.values() for id in awaited})
    queued = [job for job in store.jobs.find(ids) if job.state == "queued"]
    # Assume that every waiting job is stuck, and let go of those that are not until none is left.
    while True:
        blocked = _blocked(store, situation, queued, waiting.keys())
        stuck = {job: ids for job, ids in waiting.items() if ids & {*blocked, *waiting}}
        if stuck == waiting:
            break
        waiting = stuck
    return Deadlock(waiting=sorted(waiting), blocked=sorted(blocked)) if blocked else None


def _blocked(
    store: Store, situation: Situation, queued: list[JobRecord], stuck: Collection[int]
) -> set[int]:
    """Those of the queued jobs that the stuck ones alone would keep from starting."""
    everyone = {each.job for host in situation.hosts for each in host.running}
    sets = {ready.id: ready for ready in situation.ready_sets}
    standings = store.situations.standings([job.id for job in queued if job.is_ready])
    crowded_out = {
        set_id
        for set_id in {standing.ready_set for standing in standings.values()} & sets.keys()
        if not _could_start(situation, sets[set_id], everyone.difference(stuck))
        and _could_start(situation, sets[set_id], everyone)
    }
    found = {id for id, standing in standings.items() if standing.ready_set in crowded_out}
    for job in queued:
        if job.gate and set(store.jobs.awaited(job)).intersection(stuck):
            found.add(job.id)
        if job.throttled and store.jobs.slot_holders(job).issubset(stuck):
            found.add(job.id)
    return found


def _could_start(situation: Situation, ready: ReadySet, ended: Collection[int]) -> bool:
    hosts = [preempting.without(host, ended) for host in situation.hosts]
    first = ready._replace(heads=ready.heads[:1], size=1)
    plan = planner.plan(replace(situation, hosts=hosts, ready_sets=[first], reservations=()))
    return bool(plan.placements or plan.preemptions)
