"""Finds running jobs that wait for queued jobs, while they occupy the room that those need."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from vramq.broker.model.cluster_state import ClusterState, ReadySet
from vramq.broker.model.jobs import JobRecord
from vramq.broker.store import Store
from vramq.broker.store.waits import Deadlock
from vramq.scheduler import planner
from vramq.scheduler.preemption import without_jobs


def find(store: Store, cluster: ClusterState, sets: Iterable[ReadySet]) -> Deadlock | None:
    if not (by_token := store.waits.current()):
        return None
    cluster = replace(cluster, ready_sets=[*sets])
    waiting: dict[int, set[int]] = {}
    for running in (each for host in cluster.hosts for each in host.running):
        if running.token in by_token and not running.stopping:
            waiting.setdefault(running.job, set()).update(by_token[running.token])
    ids = sorted({id for awaited in waiting.values() for id in awaited})
    queued = [job for job in store.jobs.find(ids) if job.state == "queued"]
    # Assume that every waiting job is stuck, then drop those that are not until nothing changes.
    while True:
        blocked = _blocked(store, cluster, queued, waiting.keys())
        stuck = {job: ids for job, ids in waiting.items() if ids & {*blocked, *waiting}}
        if stuck == waiting:
            break
        waiting = stuck
    return Deadlock(waiting=sorted(waiting), blocked=sorted(blocked)) if blocked else None


def _blocked(
    store: Store, cluster: ClusterState, queued: list[JobRecord], stuck: Collection[int]
) -> set[int]:
    """Returns the queued jobs that could not start even if all but the stuck jobs ended."""
    everyone = {each.job for host in cluster.hosts for each in host.running}
    sets = {ready.id: ready for ready in cluster.ready_sets}
    positions = store.cluster_state.positions([job.id for job in queued if job.is_ready])
    crowded_out = {
        set_id
        for set_id in {position.ready_set for position in positions.values()} & sets.keys()
        if not _could_start(cluster, sets[set_id], everyone.difference(stuck))
        and _could_start(cluster, sets[set_id], everyone)
    }
    found = {id for id, position in positions.items() if position.ready_set in crowded_out}
    for job in queued:
        if job.gate and set(store.jobs.awaited(job)).intersection(stuck):
            found.add(job.id)
        if job.throttled and store.jobs.slot_holders(job).issubset(stuck):
            found.add(job.id)
    return found


def _could_start(cluster: ClusterState, ready: ReadySet, ended: Collection[int]) -> bool:
    hosts = [without_jobs(host, ended) for host in cluster.hosts]
    first = ready._replace(heads=ready.heads[:1], size=1)
    plan = planner.plan(replace(cluster, hosts=hosts, ready_sets=[first], reservations=()))
    return bool(plan.placements or plan.preemptions)
