"""Answers questions about jobs: which there are, how one is doing, and why one waits."""

import fnmatch
import re
import shlex
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import datetime

from vramq.broker.cluster_state import Head
from vramq.broker.errors import InputError
from vramq.broker.jobs import JobRecord, Observation
from vramq.broker.reports import Trial
from vramq.broker.specs import NewJob
from vramq.broker.states import ACTIVE_STATES, FINAL_STATES, LIVE_STATES
from vramq.broker.store import Store
from vramq.broker.store.leader import leader_version
from vramq.scheduler import explanations, forecast
from vramq.service import privacy, selection
from vramq.service.models import (
    Forecast,
    JobDetails,
    JobFilter,
    Listing,
    PastTime,
    Principal,
    Wait,
    WaitReport,
)

_QUEUED_SHOWN = 100
_ENDED_SHOWN = 20
_LONGEST_PATTERN = 1000
_ENDED_SWEEPS_SHOWN = 5
# With more ready sets, a forecast would get no further than its first plan.
_MOST_SETS_FORECAST = 3000


def list_jobs(store: Store, principal: Principal, wanted: JobFilter) -> Listing:
    states, owner, group, name, recent_only, fold_sweeps, mine, since = wanted
    owner, now = principal.name if mine else owner, store.connection.now()
    since_ms = 0 if since is None else past_ms(since, now)
    is_named = name_matcher(name or "*")
    if group is not None:
        privacy.check_may_use_groups(principal, owner or principal.name)
        jobs = store.jobs.find(store.jobs.in_group(owner or principal.name, group))
    elif recent_only:
        jobs = _recent(store, singles=fold_sweeps)
    elif since is not None and not fold_sweeps:
        ids = {*store.jobs.in_states(LIVE_STATES)}
        ids.update(store.jobs.ended_since(since_ms) if set(states) & set(FINAL_STATES) else ())
        jobs = store.jobs.find(sorted(ids))
    else:
        jobs = store.jobs.find(store.jobs.in_states(states, singles=fold_sweeps))
    jobs = [job for job in jobs if job.state in states and owner in (None, job.owner)]
    jobs = [job for job in jobs if (job.finished_at or since_ms) >= since_ms]
    if name:
        jobs = [job for job in jobs if principal.may_use(job.owner) and is_named(*_names(job))]
    sweeps = store.jobs.sweeps(_ENDED_SWEEPS_SHOWN if recent_only else None) if fold_sweeps else []
    sweeps = [sweep for sweep in sweeps if owner in (None, sweep.first.owner)]
    shown = len(jobs) + sum(sum(sweep.counts.values()) for sweep in sweeps)
    return Listing(
        now=now,
        jobs=jobs,
        sweeps=sweeps,
        at_risk=at_risk(store, store.jobs.find(store.jobs.with_deadline()) if sweeps else jobs),
        not_shown=max(0, sum(store.jobs.counts().values()) - shown),
        faults=store.faults.recent(),
    )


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


def name_matcher(pattern: str) -> Callable[..., bool]:
    """Returns a test of whether any of some names holds the text, or fits its * and ?."""
    if len(pattern) > _LONGEST_PATTERN:
        raise InputError(f"name: give at most {_LONGEST_PATTERN:,} characters.")
    whole = pattern if "*" in pattern or "?" in pattern else f"*{pattern}*"
    match = re.compile(fnmatch.translate(whole.replace("[", "[[]")), re.IGNORECASE).match
    return lambda *names: any(map(match, names))


def _names(job: JobRecord) -> list[str]:
    # A sweep is listed under the name of its group.
    return [job.name, job.group or ""] if job.params is not None else [job.name]


def details(store: Store, job: JobRecord) -> JobDetails:
    observation, busy_percent = _observed(store, job)
    return JobDetails(
        now=store.connection.now(),
        job=job,
        spec=store.jobs.spec(job.id),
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
    privacy.check_may_use_groups(principal, owner)
    jobs = store.reports.trials(selection.group(store, group, owner))
    if any(job.params for job in jobs):
        return jobs
    return [job._replace(params={"command": _command(store, job.id)}) for job in jobs]


def _command(store: Store, job_id: int) -> str:
    spec = store.jobs.spec(job_id)
    if spec is None:
        return ""
    return spec.call.function if spec.call else shlex.join(spec.command)


def at_risk(store: Store, jobs: Iterable[JobRecord]) -> list[JobRecord]:
    dated = [job for job in jobs if job.deadline and not job.ended]
    if not dated:
        return []
    positions = store.cluster_state.positions([job.id for job in dated])
    cluster = store.cluster_state.current(most_sets=_MOST_SETS_FORECAST)
    risky = forecast.at_risk(cluster, dated, positions)
    return [job for job in dated if job.id in risky]


def explain(store: Store, job: JobRecord) -> WaitReport:
    cluster = store.cluster_state.current(with_later=True)
    position = store.cluster_state.positions([job.id]).get(job.id)
    sets = {ready.id: ready for ready in cluster.ready_sets}
    deadlock = store.waits.deadlock()
    if deadlock and (job.ended or not deadlock.involves(job.id)):
        deadlock = None
    if position and job.is_ready and position.ready_set in sets:
        found = explanations.explain(cluster, job.id, sets[position.ready_set], position.ahead)
        expected = Forecast(cluster.now, found, bool(leader_version(store.connection)))
        return WaitReport(job, expected, deadlock=deadlock)
    # The job may have started since it was read.
    job = store.jobs.get(job.id)
    return WaitReport(
        job,
        awaited=store.jobs.awaited(job) if job.gate else (),
        group_slots=store.jobs.group_cap(job) if job.throttled else None,
        deadlock=deadlock,
    )


def expected_start(store: Store, job_id: int) -> Wait | None:
    position = store.cluster_state.positions([job_id]).get(job_id)
    if not (position and store.jobs.get(job_id).is_ready and leader_version(store.connection)):
        return None
    cluster = store.cluster_state.current(most_sets=_MOST_SETS_FORECAST)
    start = forecast.starts(cluster, {job_id: position}).get(job_id)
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
