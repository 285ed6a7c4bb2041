"""Describes a job as a table row, or in a sentence."""

import math
from collections.abc import Sequence

from vramq.broker.model.attempts import Member
from vramq.broker.model.jobs import JobRecord, Sweep, local_moment, moment
from vramq.broker.model.states import FINAL_STATES, State, tally
from vramq.broker.units import GIB, format_duration, format_percent

SIMULATED_WORD = " (simulated)"
SIMULATED_NOTE = "* simulated card"
HEADERS = ("ID", "NAME", "OWNER", "PRI", "STATE", "WHERE", "VRAM", "TIME", "DONE", "NOTE")


def row(job: JobRecord, now: int, *, at_risk: bool = False) -> list[object]:
    info = job.info()
    attempt = job.current_attempt
    seconds = run_time(job, now)
    notes = ["deadline at risk" if at_risk else None, info.reason or info.progress_message]
    return [
        job.id,
        job.name,
        job.owner,
        job.priority,
        job.state,
        where(*attempt.members) if attempt else None,
        vram(job, info.vram_mb if attempt else None),
        None if seconds is None else format_duration(round(seconds)),
        format_percent(info.progress) if attempt and info.progress is not None else None,
        "; ".join(filter(None, notes)),
    ]


def sweep_row(sweep: Sweep, *, at_risk: bool = False) -> list[object]:
    job, counts = sweep.first, sweep.counts
    order: list[State] = [
        "running",
        "starting",
        "stopping",
        "queued",
        "failed",
        "timed_out",
        "cancelled",
        "complete",
    ]
    ended = sum(counts.get(state, 0) for state in FINAL_STATES)
    return [
        f"{job.id}-{sweep.last_id}",
        job.group,
        job.owner,
        job.priority,
        next(state for state in order if state in counts),
        None,
        vram(job),
        None,
        f"{ended}/{sum(counts.values())}",
        f"deadline at risk; {tally(counts)}" if at_risk else tally(counts),
    ]


def caption(jobs: Sequence[JobRecord]) -> str:
    placed = filter(None, (job.current_attempt for job in jobs))
    return SIMULATED_NOTE if any(attempt.members[0].simulated for attempt in placed) else ""


def where(*members: Member, mark: str = "*") -> str:
    """Returns the hosts and cards as in "lab:0,1", followed by `mark` if they are simulated."""
    cards: dict[str, list[str]] = {member.host: [] for member in members}
    for member in members:
        cards[member.host] += [str(booking.index) for booking in member.bookings]
    places = "+".join(f"{host}:{','.join(indices) or 'cpu'}" for host, indices in cards.items())
    return places + mark if any(member.simulated for member in members) else places


def run_time(job: JobRecord, now: int) -> float | None:
    """Returns how many seconds the current attempt and any earlier turns have run, or None."""
    attempt = job.current_attempt
    if not attempt or not attempt.started_at:
        return None
    turns = job.attempts[:-1] if job.shape.request.keeps_work else []
    earlier_s = sum(each.run_time_s for each in turns)
    return earlier_s + attempt.run_time_at(now)


def local_time(ms: int) -> str:
    return f"{local_moment(ms):%Y-%m-%d %H:%M:%S %Z}"


def iso_time(ms: int) -> str:
    return moment(ms).isoformat()


def eta(job: JobRecord, now: int) -> str | None:
    """Returns the time left, or None if that is unknown or the job is past its estimate."""
    seconds = job.eta_s(now)
    return format_duration(math.ceil(seconds)) if seconds else None


def vram(job: JobRecord, booked_mb: int | None = None) -> str | None:
    request = job.shape.request
    if request.gpus == 0:
        return None
    size = request.model_size_mb or booked_mb or request.vram_mb
    if request.auto and not size:
        return "auto"
    if not size:
        each = "all"
    elif size < GIB:
        each = f"{size}M"
    else:
        each = f"{round(size / GIB, 1):g}G"
    cards = request.gpus * (request.nodes or 1)
    return each if cards == 1 else f"{cards}x{each}"
