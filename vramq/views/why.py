"""Explains a job for `why`, and a job that is not queued yet for `submit --dry-run`."""

import shlex
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from vramq.broker.model.jobs import local_moment, moment
from vramq.broker.text import count, id_ranges
from vramq.broker.units import format_duration
from vramq.scheduler.reasons import DeadlineComesFirst, Preempts
from vramq.service.models import Forecast, JobRequest, WaitReport
from vramq.views import job_views, reasons

_MOST_OBSTACLES = 10
_MOST_CARDS = 12
_MOST_COMMANDS = 20


def describe_wait(report: WaitReport) -> dict[str, Any]:
    """Returns the JSON of `why`, in which `reasons` holds the sentences."""
    job = report.job
    found = report.forecast.explanation if report.forecast else None
    if report.forecast and found:
        sentences = [f"Job {job.id} needs {found.request.describe()}."]
        if job.unreachable_on and job.reason:
            sentences.append(f"{job.reason[0].upper()}{job.reason[1:]}.")
        if found.request.avoid and not found.request.one_per_card:
            place = job_views.where(job.attempts[-1].members[0], mark="")
            sentences.append(f"It keeps off {place}, where it failed, for 15s to 15m.")
        sentences += _sentences(report.forecast)
    else:
        sentences = [_not_waiting_for_room(report)]
        if report.wait:
            sentences.append(estimated_start(report.wait.until, report.wait.now))
        if report.is_too_late:
            sentences += reasons.sentences([DeadlineComesFirst()])
    if report.deadlock:
        sentences.insert(1, report.deadlock.describe())
    start_at = report.estimated_start
    return {
        "id": job.id,
        "reasons": sentences,
        "feasible": found.feasible if found else [],
        "suggested": found.suggested if found else [],
        "estimated_start": moment(round(start_at * 1000)).isoformat() if start_at else None,
    }


def preview(jobs: Sequence[JobRequest], size: int, forecast: Forecast) -> list[str]:
    """Returns the lines that `--dry-run` prints, given the first jobs of so many."""
    lines = []
    if jobs[0].params is not None:
        lines = [f"{count(size, 'job')}:"]
        lines += [f"  {shlex.join(job.spec.command)}" for job in jobs[:_MOST_COMMANDS]]
        if len(jobs) > _MOST_COMMANDS:
            lines.append("  …")
        lines.append("For the first job:")
    found, options = forecast.explanation, jobs[0].options
    needs = found.request.describe()
    has_begun = isinstance(options.begin, datetime) and options.begin.timestamp() <= forecast.now
    is_delayed = (options.begin and not has_begun) or options.has_dependencies or options.hold
    if is_delayed or not found.start or found.start.at != forecast.now:
        lines.append(f"It would wait ({needs}).")
        if is_delayed:
            lines.append("If it were free to start now:")
        return lines + _sentences(forecast)
    placement = found.start.placement
    place = job_views.where(*placement.members, mark=job_views.SIMULATED_WORD)
    if any(isinstance(reason, Preempts) for reason in found.reasons):
        lines.append(f"It would start on {place} ({needs}), after a grace time.")
    else:
        lines.append(f"It would start now on {place} ({needs}), by {placement.rationale}.")
    return lines + reasons.sentences(found.reasons)


def estimated_start(at: float, now: float) -> str:
    wait, clock = format_duration(round(at - now)), local_moment(at * 1000)
    return f"Estimated start: in {wait}, at {clock:%Y-%m-%d %H:%M}, if no more jobs come."


def _not_waiting_for_room(report: WaitReport) -> str:
    job, awaited = report.job, report.awaited
    if job.ended:
        return job.ending()
    if job.damage:
        return f"Job {job.id} is {job.state}, but {job.damage}. Cancel it, and submit it again."
    if job.unmet:
        return f"Job {job.id} is {job.info().reason}. Cancel it, or run it: vramq release {job.id}"
    if job.held and job.restored:
        return (
            f"Job {job.id} is {job.info().reason}. If it has not: vramq release {job.id}. "
            "For all such jobs: vramq release --restored"
        )
    if job.held:
        return f"Job {job.id} is held. To let it start: vramq release {job.id}"
    if awaited:
        return f"Job {job.id} waits for {count(len(awaited), 'job')}: {id_ranges(awaited)}."
    if job.throttled:
        slots = count(report.group_slots or 0, "slot")
        return f"Job {job.id} waits for one of its group's {slots}."
    if job.begin_at:
        return f"Job {job.id} {job.info().reason}."
    if job.awaited_host:
        return f"Job {job.id} {job.info().reason}"
    reason = f": {job.reason}" if job.reason else ""
    placed = f" It was placed by {job.attempts[-1].rationale}." if job.state != "queued" else ""
    return f"Job {job.id} is {job.state}{reason}.{placed}"


def _sentences(forecast: Forecast) -> list[str]:
    found = forecast.explanation
    sentences = reasons.sentences(found.reasons + found.obstacles[:_MOST_OBSTACLES])
    if len(found.obstacles) > _MOST_OBSTACLES:
        more = count(len(found.obstacles) - _MOST_OBSTACLES, "more reason")
        sentences.append(f"This list leaves out {more}. See `vramq gpus`.")
    if found.feasible:
        cards = ", ".join(found.feasible[:_MOST_CARDS])
        if len(found.feasible) > _MOST_CARDS:
            cards += f" and {len(found.feasible) - _MOST_CARDS:,} more"
        suggested = f" Suggested: {', '.join(found.suggested)}." if found.suggested else ""
        sentences.append(f"Feasible cards: {cards}.{suggested}")
    if not forecast.has_scheduler:
        sentences.append("No scheduler is running. Start one with `vramq up`.")
    elif found.start:
        sentences.append(estimated_start(found.start.at, forecast.now))
    elif found.suggested:
        sentences.append("No start can be estimated: jobs ahead have no --time, or are too many.")
    return sentences
