"""Why a job waits, and the same account for a job that is only being considered."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from broker.jobs import JobRecord, local_moment, moment
from broker.ready import Head
from broker.specs import NewJob
from broker.store import Store
from broker.store.leader import leader_version
from broker.text import count, id_ranges
from broker.units import format_duration
from scheduler import explaining
from scheduler.explaining import Explanation
from vramq.views import job_views

_MOST_OBSTACLES = 10
_MOST_CARDS = 12
_MOST_COMMANDS = 20


def why(store: Store, job: JobRecord) -> dict[str, Any]:
    """As JSON, in which `reasons` holds the sentences."""
    situation = store.situations.current()
    standing = store.situations.standings([job.id]).get(job.id)
    sets = {ready.id: ready for ready in situation.ready_sets}
    if not standing or not job.is_ready or standing.ready_set not in sets:
        sentences, found = [_not_waiting(store, store.jobs.get(job.id))], None
    else:
        found = explaining.explain(situation, job.id, sets[standing.ready_set], standing.ahead)
        sentences = [f"Job {job.id} needs {found.request.describe()}."]
        if found.request.avoid and not found.request.pool:
            place = job_views.where(job.attempts[-1].members[0]).rstrip("*")
            sentences.append(f"It keeps off {place}, where it failed, for 15s to 15m.")
        sentences += _sentences(store, found, situation.now)
    if not job.ended and (deadlock := store.waits.deadlock()) and deadlock.involves(job.id):
        sentences.insert(1, deadlock.describe())
    return {"id": job.id, "reasons": sentences} | _details(found)


def preview(store: Store, jobs: Sequence[NewJob]) -> list[str]:
    """What would become of the first job, were it submitted now, and what the others would be."""
    if jobs[0].params is None:
        return _preview(store, jobs[0])
    commands = [f"  {shlex.join(job.spec.command)}" for job in jobs[:_MOST_COMMANDS]]
    rest = ["  …"] * (len(jobs) > _MOST_COMMANDS)
    return [
        f"{count(len(jobs), 'job')}:",
        *commands,
        *rest,
        "Of the first:",
        *_preview(store, jobs[0]),
    ]


def _preview(store: Store, job: NewJob) -> list[str]:
    situation, job_id = store.situations.current(), store.jobs.last_id() + 1
    deadline = job.deadline_at(situation.now)
    ready = store.situations.ready_set_for(job)
    ready = ready._replace(heads=[Head(job_id, situation.now)], size=1, deadline=deadline)
    situation = replace(situation, ready_sets=[*situation.ready_sets, ready])
    found = explaining.explain(situation, job_id, ready, 0)
    needs, delayed = found.request.describe(), job.begin or job.after or job.after_any
    if found.start and found.start.at == situation.now and not delayed:
        placement = found.start.placement
        place = job_views.where(*placement.members).replace("*", " (simulated)")
        if any(reason.startswith("It displaces") for reason in found.reasons):
            return [f"It would start on {place} ({needs}), after a grace time.", *found.reasons]
        return [
            f"It would start now on {place} ({needs}), by {placement.rationale}.",
            *found.reasons,
        ]
    later = ["Were it free to start now:"] if delayed else []
    return [f"It would wait ({needs}).", *later, *_sentences(store, found, situation.now)]


def _not_waiting(store: Store, job: JobRecord) -> str:
    if job.ended:
        return job_views.ending(job)
    if job.fault:
        return f"Job {job.id} is {job.state}, but {job.fault}. Cancel it, and submit it again."
    if job.held:
        return f"Job {job.id} is held. To let it start: vramq release {job.id}"
    if job.gate and (awaited := store.jobs.awaited(job)):
        return f"Job {job.id} waits for {count(len(awaited), 'job')} to end: {id_ranges(awaited)}."
    if job.throttled:
        slots = count(store.jobs.group_cap(job) or 0, "slot")
        return f"Job {job.id} waits for one of its group's {slots}."
    if job.begin_at:
        return f"Job {job.id} {job.info().reason}."
    placed = f" Placed by {job.attempts[-1].rationale}." if job.state != "queued" else ""
    return f"Job {job.id} is {job.state}{f': {job.reason}' if job.reason else ''}.{placed}"


def _sentences(store: Store, found: Explanation, now: float) -> list[str]:
    sentences = found.reasons + found.obstacles[:_MOST_OBSTACLES]
    if (more := len(found.obstacles) - _MOST_OBSTACLES) > 0:
        sentences.append(f"And {count(more, 'more reason')}: see `vramq gpus`.")
    if found.feasible:
        rest = len(found.feasible) - _MOST_CARDS
        cards = ", ".join(found.feasible[:_MOST_CARDS]) + (
            f" and {rest:,} more" if rest > 0 else ""
        )
        suggested = f" Suggested: {', '.join(found.suggested)}." if found.suggested else ""
        sentences.append(f"Feasible cards: {cards}.{suggested}")
    if not leader_version(store.connection):
        sentences.append("No scheduler is running. Start one with `vramq up`.")
    elif found.start:
        clock = local_moment(found.start.at * 1000)
        wait = format_duration(round(found.start.at - now))
        sentences.append(
            f"Estimated start: in {wait}, at {clock:%Y-%m-%d %H:%M}, if no more jobs come."
        )
    elif found.suggested:
        sentences.append("No start can be estimated: jobs ahead have no --time, or are too many.")
    return sentences


def _details(found: Explanation | None) -> dict[str, Any]:
    start = found and found.start
    return {
        "feasible": found.feasible if found else [],
        "suggested": found.suggested if found else [],
        "estimated_start": moment(round(start.at * 1000)).isoformat() if start else None,
    }
