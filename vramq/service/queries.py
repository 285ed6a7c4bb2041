"""Answers questions about jobs: which there are, how one is doing, and why one waits."""

import bisect
import fnmatch
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime

from vramq.broker.errors import InputError
from vramq.broker.model.attempts import Observation
from vramq.broker.model.cluster_state import MOST_SETS_READ, ClusterState, Head, QueuePosition
from vramq.broker.model.curves import Curves
from vramq.broker.model.jobs import JobRecord, Owner
from vramq.broker.model.reports import Trial
from vramq.broker.model.specs import NewJob
from vramq.broker.model.states import ACTIVE_STATES, FINAL_STATES, LIVE_STATES
from vramq.broker.store import Store
from vramq.broker.store.leader import leader_version
from vramq.scheduler import explanations, forecast
from vramq.service import arrays, privacy, selection
from vramq.service.models import (
    MOST_CURVES,
    Forecast,
    JobDetails,
    JobFilter,
    Listing,
    PastTime,
    Principal,
    SearchPage,
    Wait,
    WaitReport,
)

_QUEUED_SHOWN = 100
_ENDED_SHOWN = 20
_LONGEST_PATTERN = 1000
_ENDED_SWEEPS_SHOWN = 5
_MOST_READS = 3
PAGE_SIZE = 100


class _Query:
    """Applies a filter for one caller. It takes single fields, which are quicker to read."""

    def __init__(self, store: Store, principal: Principal, wanted: JobFilter) -> None:
        self._store, self._principal = store, principal
        self._is_named = _name_matcher(wanted.name) if wanted.name else None
        self.now = store.connection.now()
        self.owner = principal.name if wanted.mine else wanted.owner
        self.since = 0 if wanted.since is None else past_ms(wanted.since, self.now)
        self.until = math.inf if wanted.until is None else past_ms(wanted.until, self.now)
        if self.until <= self.since:
            raise InputError("until must be later than since. An age like 7d counts back from now.")

    def passes(self, owner: Owner, submitted_at: float, *names: str) -> bool:
        if self.owner == self._principal.name and not self._principal.is_owner(owner):
            return False
        if self.owner not in (None, owner.name) or submitted_at > self.until:
            return False
        # Whether a name matches would tell of a name that is private.
        return not self._is_named or (
            self._principal.may_see(owner, "names") and self._is_named(*names)
        )

    def passing(self, ids: Sequence[int], group: str | None = None) -> Iterator[int]:
        rows = self._store.reports.fields(ids, "owner", "uid", "group", "name", "submitted_at")
        for id, owner, uid, its_group, name, submitted_at in rows:
            owned_by = Owner.from_stored(owner, uid)
            at = int(submitted_at) if str(submitted_at).isdecimal() else math.inf
            if group in (None, its_group) and self.passes(
                owned_by, at, name or "", its_group or ""
            ):
                yield id

    def passes_job(self, job: JobRecord) -> bool:
        # A sweep is listed under the name of its group.
        names = [job.name, job.group or ""] if job.params is not None else [job.name]
        return self.passes(job.owned_by, job.submitted_at, *names)


def search(store: Store, principal: Principal, wanted: JobFilter, before: int | None) -> SearchPage:
    """Finds the newest jobs that pass, a page at a time, and reads no more than it must."""
    query, group = _Query(store, principal, wanted), wanted.group
    live = [state for state in wanted.states if state in LIVE_STATES]
    final = [state for state in wanted.states if state in FINAL_STATES]
    ids = sorted({*store.jobs.in_states(live), *store.jobs.ended_since(query.since, final)})
    if group is not None and (query.owner or principal.is_restricted):
        privacy.check_may_see_groups(principal, query.owner or principal.name)
        in_group = store.jobs.in_group(selection.owner_named(store, principal, query.owner), group)
        ids, query.owner, group = sorted(set(ids).intersection(in_group)), None, None

    is_indexed = not (query.owner or group or wanted.name) and wanted.until is None
    newest = (ids if before is None else ids[: bisect.bisect_left(ids, before)])[::-1]
    passing = newest if is_indexed else query.passing(newest, group)
    found = list(itertools.islice(passing, PAGE_SIZE + 1))
    jobs = [job for job in store.jobs.find(found[:PAGE_SIZE]) if job.state in wanted.states]
    next_before = found[PAGE_SIZE - 1] if len(found) > PAGE_SIZE else None
    return SearchPage(query.now, jobs, next_before, len(ids) if is_indexed else None)


def list_jobs(store: Store, principal: Principal, wanted: JobFilter) -> Listing:
    query = _Query(store, principal, wanted)
    states, owner, group, since_ms = wanted.states, query.owner, wanted.group, query.since
    recent_only, fold_sweeps = wanted.recent_only, wanted.fold_sweeps
    whose = selection.owner_named(store, principal, owner) if owner or group is not None else None
    if whose and not recent_only and principal.may_use(whose):
        # The listing may be what `scancel` acts on.
        store.submissions.admit_all_of(whose.name)
    folded: dict[int, dict[int, int]] = {}
    if recent_only and group is None:
        jobs = _recent(store, singles=fold_sweeps)
    else:
        ids = _listed_ids(store, principal, wanted, query, whose)
        if wanted.fold_waiting:
            ids, folded = arrays.fold(store, principal, ids)
        jobs = store.jobs.find(ids)
    jobs = [job for job in jobs if job.state in states and query.passes_job(job)]
    jobs = [job for job in jobs if (job.finished_at or since_ms) >= since_ms]
    jobs = [job for job in jobs if not wanted.stalled or job.info().stalled]
    sweeps = store.jobs.sweeps(_ENDED_SWEEPS_SHOWN if recent_only else None) if fold_sweeps else []
    sweeps = [sweep for sweep in sweeps if query.passes_job(sweep.first)]
    shown = len(jobs) + sum(sum(sweep.counts.values()) for sweep in sweeps)
    return Listing(
        now=query.now,
        jobs=jobs,
        sweeps=sweeps,
        at_risk=at_risk(store, store.jobs.find(store.jobs.with_deadline()) if sweeps else jobs),
        not_shown=max(0, sum(store.jobs.counts().values()) - shown),
        internal_errors=store.internal_errors.recent(),
        folded={job.id: folded[job.id] for job in jobs if job.id in folded},
    )


def _listed_ids(
    store: Store, principal: Principal, wanted: JobFilter, query: _Query, whose: Owner | None
) -> list[int]:
    """Returns the ids of the jobs that may pass, by the index that narrows them most."""
    if whose and wanted.group is not None:
        privacy.check_may_see_groups(principal, whose.name)
        ids = store.jobs.in_group(whose, wanted.group)
        return ids if wanted.indices is None else arrays.with_indices(store, ids, wanted.indices)
    states = wanted.states
    if wanted.since is not None and not wanted.fold_sweeps:
        live = store.jobs.in_states([state for state in LIVE_STATES if state in states])
        ended = store.jobs.ended_since(query.since, [s for s in FINAL_STATES if s in states])
        ids = sorted({*live, *ended})
    else:
        ids = store.jobs.in_states(states, singles=wanted.fold_sweeps)
    return [*query.passing(ids)] if query.owner or wanted.name else ids


def curves(store: Store, principal: Principal, ids: Sequence[int]) -> dict[int, Curves]:
    if len(ids) > MOST_CURVES:
        raise InputError(f"That names over {MOST_CURVES} jobs. Name fewer at a time.")
    for job in store.jobs.find(ids) if principal.is_restricted else ():
        privacy.check_may_read_log(principal, job)
    histories = store.reports.histories(ids)
    return {id: history.points() for id, history in zip(ids, histories, strict=True)}


def past_ms(when: PastTime, now: int) -> int:
    if isinstance(when, datetime):
        return round(1000 * when.timestamp())
    return now - round(1000 * when.total_seconds())


def _recent(store: Store, *, singles: bool) -> list[JobRecord]:
    # The states are read in the order in which jobs pass them, so that no job is missed.
    ids = {
        *store.jobs.in_states(["queued"], _QUEUED_SHOWN, singles=singles),
        *store.jobs.in_states(ACTIVE_STATES, singles=singles),
        *store.jobs.in_states(FINAL_STATES, _ENDED_SHOWN, singles=singles),
    }
    jobs = store.jobs.find(sorted(ids))
    ended = sorted((job for job in jobs if job.ended), key=lambda job: job.finished_at or 0)
    older = {job.id for job in ended[:-_ENDED_SHOWN]}
    return [job for job in jobs if job.id not in older]


def _name_matcher(pattern: str) -> Callable[..., bool]:
    """Returns a test of whether any of some names holds the text, or fits its * and ?."""
    if len(pattern) > _LONGEST_PATTERN:
        raise InputError(f"name: give at most {_LONGEST_PATTERN:,} characters.")
    whole = pattern if "*" in pattern or "?" in pattern else f"*{pattern}*"
    match = re.compile(fnmatch.translate(whole.replace("[", "[[]")), re.IGNORECASE).match
    return lambda *names: any(map(match, names))


def details(store: Store, job_id: int) -> JobDetails:
    job, spec = store.jobs.with_spec(job_id)
    observation, busy_percent = _observed(store, job)
    return JobDetails(
        now=store.connection.now(),
        job=job,
        spec=spec,
        dependencies=store.jobs.dependencies(job),
        at_risk=bool(at_risk(store, [job])),
        observation=observation,
        busy_percent=busy_percent,
        vram_history=store.jobs.vram_history(job.id),
        delivery=store.outbox.delivery(job),
    )


def _observed(store: Store, job: JobRecord) -> tuple[Observation | None, int | None]:
    member = job.attempts[-1].members[0] if job.attempts else None
    host = store.hosts.find(member.host) if member and member.phase == "claimed" else None
    if not (member and host):
        return None, None
    readings = (host.reading.cards.get(booking.uuid) for booking in member.bookings)
    busy = [each.busy_percent for each in readings if each and each.busy_percent is not None]
    return store.hosts.observation(member), max(busy, default=None)


def trials(store: Store, principal: Principal, group: str, owner: str) -> list[Trial]:
    """Returns a group's jobs. If none has parameters, each gets its command to tell them apart."""
    privacy.check_may_see_groups(principal, owner, "logs")
    ids = selection.group(store, group, selection.owner_named(store, principal, owner))
    jobs = store.reports.trials(ids)
    if any(job.params for job in jobs):
        return jobs
    commands = store.reports.commands([job.id for job in jobs])
    return [
        job._replace(params={"command": command})
        for job, command in zip(jobs, commands, strict=True)
    ]


def at_risk(store: Store, jobs: Iterable[JobRecord]) -> list[JobRecord]:
    dated = [job for job in jobs if job.deadline and not job.ended]
    if not dated:
        return []
    positions = store.cluster_state.positions([job.id for job in dated])
    sets = dict.fromkeys(each.ready_set for each in positions.values())
    cluster = store.cluster_state.current([*sets][:MOST_SETS_READ], is_hurried=True)
    risky = forecast.at_risk(cluster, dated, positions)
    return [job for job in dated if job.id in risky]


def _cluster_around(
    store: Store, job_id: int, **how: bool
) -> tuple[ClusterState, QueuePosition | None]:
    """Returns a cluster state that has the job's ready set, and its position if it still waits.

    A job that starts during the reads may be both in its set and on its card. So they are repeated
    if this job has moved up meanwhile.
    """
    states = store.cluster_state
    after = states.positions([job_id]).get(job_id)
    for _ in range(_MOST_READS):
        before = after
        cluster = states.current([before.ready_set] if before else [], **how)
        after = states.positions([job_id]).get(job_id)
        if after in (before, None):
            break
    return cluster, after and before


def explain(store: Store, job: JobRecord) -> WaitReport:
    cluster, position = _cluster_around(store, job.id, with_later=True)
    has_scheduler = bool(leader_version(store.connection))
    sets = {ready.id: ready for ready in cluster.ready_sets}
    deadlock = store.waits.deadlock()
    if deadlock and (job.ended or not deadlock.involves(job.id)):
        deadlock = None
    if position and job.is_ready and position.ready_set in sets:
        found = explanations.explain(cluster, job.id, sets[position.ready_set], position.ahead)
        return WaitReport(job, Forecast(cluster.now, found, has_scheduler), deadlock=deadlock)
    if position and has_scheduler and (arrival := cluster.arrival_positions().get(job.id)):
        outlook = forecast.outlook_for(cluster, [arrival])
        wait, is_too_late = _wait(cluster, outlook, arrival), outlook.is_too_late(arrival)
        return WaitReport(job, deadlock=deadlock, wait=wait, is_too_late=is_too_late)
    # The job may have started since it was read.
    job = store.jobs.get(job.id)
    return WaitReport(
        job,
        awaited=store.jobs.awaited(job) if job.gate else (),
        group_slots=store.jobs.group_cap(job) if job.throttled else None,
        deadlock=deadlock,
    )


def expected_start(store: Store, job_id: int) -> Wait | None:
    is_ready = any(job.is_ready for job in store.jobs.find([job_id]))
    if not (is_ready and leader_version(store.connection)):
        return None
    cluster, position = _cluster_around(store, job_id, is_hurried=True)
    return position and _wait(cluster, forecast.outlook_for(cluster, [position]), position)


def _wait(cluster: ClusterState, outlook: forecast.Outlook, position: QueuePosition) -> Wait | None:
    start = outlook.starts.get(position)
    return Wait(cluster.now, start.at) if start else None


def preview(store: Store, job: NewJob) -> Forecast:
    cluster = store.cluster_state.current()
    job_id = store.jobs.last_id() + 1
    ready = store.cluster_state.ready_set_for(job)._replace(
        heads=[Head(job_id, cluster.now)], size=1, deadline=job.deadline_at(cluster.now)
    )
    cluster = replace(cluster, ready_sets=[*cluster.ready_sets, ready])
    found = explanations.explain(cluster, job_id, ready, 0)
    return Forecast(cluster.now, found, bool(leader_version(store.connection)))
