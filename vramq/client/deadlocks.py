"""Finds jobs that hold room while they wait for jobs which need that very room."""

import os
import time
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from weakref import WeakKeyDictionary

from broker.jobs import JobRecord
from broker.ready import ReadySet
from broker.situation import Situation
from broker.store import Store, waits
from broker.text import id_ranges
from gpu_worker.variables import TOKEN_VARIABLE
from scheduler import planner, preempting

_FIRST_CHECK_S = 2
_LONGEST_CHECK_INTERVAL_S = 300
# A waiting client comes by at least every two seconds. After a longer gap, its job was working.
_LONGEST_GAP_S = 4
_MOST_IDS = 20

Warn = Callable[[str], None]


def find(store: Store) -> dict[int, str]:
    """The cause, by the id of each job in a deadlock: those that wait, and those waited for."""
    if not (by_token := store.waits.current()):
        return {}
    situation = store.situations.current()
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
    if not blocked:
        return {}
    cause = (
        f"Deadlock: job {id_ranges(waiting)} is waiting for job {id_ranges(blocked)}, which cannot "
        "start until a waiting job ends. Cancel a waiting job, and submit jobs that mostly wait "
        "with --gpus 0 --cpus 0.1, outside any --max-running."
    )
    return dict.fromkeys([*waiting, *blocked], cause)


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


class _Watch:
    """What this process knows of its job's waiting, on one store."""

    def __init__(self) -> None:
        self.seen_at = time.monotonic()
        self.note_at = self.check_at = self.seen_at + _FIRST_CHECK_S
        self.check_interval_s: float = _FIRST_CHECK_S
        self.ids: set[int] = set()
        self.cause: str | None = None


_watches: WeakKeyDictionary[Store, _Watch] = WeakKeyDictionary()


def is_inside_a_job() -> bool:
    return TOKEN_VARIABLE in os.environ


def note_wait(store: Store, ids: Collection[int], warn: Warn | None = None) -> str | None:
    """Call this again and again while waiting for the jobs. It does nothing outside a job.

    If the wait is a deadlock, it warns once, and returns the cause.
    """
    if not (ids and is_inside_a_job()):
        return None
    token = os.environ[TOKEN_VARIABLE]
    now, watch = time.monotonic(), _watches.get(store)
    if watch is None or now - watch.seen_at > _LONGEST_GAP_S:
        watch = _watches[store] = _Watch()
    watch.ids |= {min(ids), max(ids)} if len(ids) > _MOST_IDS else set(ids)
    if now >= watch.note_at:
        awaited, watch.ids, watch.note_at = watch.ids, set(), now + waits.REPEAT_S
        store.waits.note(token, sorted(awaited)[-_MOST_IDS:])
    if now >= watch.check_at:
        # Checking reads the whole queue, so a long wait does it less and less often.
        watch.check_interval_s = min(1.5 * watch.check_interval_s, _LONGEST_CHECK_INTERVAL_S)
        watch.check_at = now + watch.check_interval_s
        cause = _own_cause(token, find(store))
        if cause and not watch.cause:
            (warn or _warn)(cause)
        watch.cause = cause
    watch.seen_at = time.monotonic()
    return watch.cause


def _own_cause(token: str, causes: Mapping[int, str]) -> str | None:
    return next((cause for id, cause in causes.items() if token.startswith(f"{id}-")), None)


def _warn(cause: str) -> None:
    warnings.warn(cause, RuntimeWarning, stacklevel=1)
