"""Describes one job in full, for `show` and the job's web page."""

import shlex
from typing import Any, NamedTuple

from vramq.broker.model import vram_sizes
from vramq.broker.model.attempts import Attempt, Member
from vramq.broker.model.jobs import JobRecord
from vramq.broker.model.specs import Request, Spec
from vramq.broker.text import count, id_ranges
from vramq.broker.units import format_duration, format_percent, format_size
from vramq.service.models import JobDetails
from vramq.views import job_views

# A smaller size is suggested when the booking is this many times what the peak calls for.
_FAR_APART = 1.5
_UNREADABLE_SPEC = Spec(command=["(unreadable)"], cwd="", umask=0, grace_s=0)


class Details(NamedTuple):
    json: dict[str, Any]
    fields: dict[str, Any]
    """The values that people read, by label. Empty values are left out."""
    attempts: dict[str, str]


def describe(found: JobDetails) -> Details:
    job, spec, now = found.job, found.spec or _UNREADABLE_SPEC, found.now
    member = job.attempts[-1].members[0] if job.attempts else None
    request, advice = job.shape.request, _better_size(job)
    details = {
        "command": None if spec.call else spec.command,
        "cwd": spec.cwd,
        "labels": job.labels,
        "image": spec.image,
        "port": request.port or (member.port if member and member.phase == "claimed" else None),
        "log_path": member.log if member else None,
        "log_cut": any(each.is_log_cut for attempt in job.attempts for each in attempt.members),
        "last_error": _last_error(job),
        "notification": found.delivery and found.delivery.model_dump(),
        **found.dependencies.model_dump(),
        "asked_vram_mb": request.vram_mb,
        "suggested_vram_mb": advice,
        "busy_percent": member and member.known_busy_percent,
        "slowed_s": member and member.slowed_s,
        "progress_per_s": job.pace(),
        "eta_s": job.eta_s(now),
        "at_risk": found.at_risk,
        "rationale": job.attempts[-1].rationale if job.attempts else None,
        "members": [_member(each) for each in job.attempts[-1].members] if job.attempts else [],
        "observed": _observed(found),
    }
    fields = _fields(job, spec, member, details, now)
    return Details(
        job.info().model_dump(mode="json") | details,
        {label: value for label, value in fields.items() if value not in (None, "")},
        {f"Attempt {attempt.number}": _attempt(attempt) for attempt in job.attempts},
    )


def _better_size(job: JobRecord) -> int | None:
    info = job.info()
    if (
        job.shape.request.auto
        or job.shape.request.shard_layers
        or not info.peak_vram_mb
        or not info.vram_mb
    ):
        return None
    better = vram_sizes.with_margin(info.peak_vram_mb)
    # Only a completed run that was measured throughout shows that less VRAM would do.
    known = job.state == "complete" and not job.attempts[-1].members[0].peak_is_partial
    far_apart = info.peak_vram_mb > info.vram_mb or (known and info.vram_mb > _FAR_APART * better)
    return better if far_apart else None


def _last_error(job: JobRecord) -> str | None:
    """Returns why the last attempt that went wrong did so, even if a later one has started."""
    planned = {"preempted", "stopped", "time_limit" if job.shape.request.requeues else None}
    for attempt in reversed(job.attempts):
        succeeded = attempt.cause == "exited" and attempt.exit_code == 0
        if attempt.cause and attempt.cause not in planned and not succeeded:
            return attempt.reason
    return None


def _why_that_much(job: JobRecord) -> str:
    if any(attempt.cause == "out_of_memory" for attempt in job.attempts[:-1]):
        return ", since it ran out with less"
    if job.shape.request.auto:
        return ", by the peaks of its kind, or a whole card until one is known"
    return ""


def _member(member: Member) -> dict[str, Any]:
    return member.model_dump(include={"rank", "host", "layers", "exit_code", "peak_vram_mb"}) | {
        "gpus": [booking.index for booking in member.bookings],
        "vram_mb": max((booking.vram_mb for booking in member.bookings), default=None),
    }


def _ranks(job: JobRecord) -> dict[str, str]:
    def describe(member: Member) -> str:
        sizes = [format_size(booking.vram_mb) for booking in member.bookings[:1]]
        layers = [f"layers {member.layers[0]} to {member.layers[1] - 1}"] if member.layers else []
        return ", ".join([job_views.where(member, mark=""), *sizes, *layers])

    members = job.attempts[-1].members if job.attempts and job.shape.request.is_gang else []
    return {f"Rank {member.rank}": describe(member) for member in members}


def _observed(found: JobDetails) -> dict[str, Any] | None:
    if found.observation is None:
        return None
    fields = found.observation.model_dump(exclude={"charted_mb"})
    return fields | {"busy_percent": found.busy_percent}


def _fields(
    job: JobRecord, spec: Spec, member: Member | None, details: dict[str, Any], now: int
) -> dict[str, Any]:
    info, seconds = job.info(), job_views.run_time(job, now)
    advice, error = details["suggested_vram_mb"], details["last_error"]
    over = info.peak_vram_mb and info.vram_mb and info.peak_vram_mb > info.vram_mb
    risk = ", at risk" if details["at_risk"] else ""
    runs = {"Function": spec.call.function} if spec.call else {"Command": shlex.join(spec.command)}
    return {
        "Job": job.id,
        "Name": job.name,
        "State": job.state,
        "Reason": info.reason,
        "Last error": None if (error or "") in (info.reason or "") else error,
        "Exit code": job.exit_code,
        "Claimed": _claimed(job, now),
        "Observed": details["observed"] and _observed_text(details["observed"]),
        "Owner": job.owner,
        "Group": job.group,
        "Priority": _priority(job),
        "Signal": job.signal,
        "Deadline": job.deadline and job_views.local_time(job.deadline) + risk,
        **runs,
        "Parameters": _pairs(info.params),
        "Labels": _pairs(job.labels),
        "Figures": _pairs(info.figures),
        "After": id_ranges(details["after"]),
        "After any": id_ranges(details["after_any"]),
        "After failure": id_ranges(details["after_failure"]),
        "After start": id_ranges(details["after_start"]),
        "Folder": f"a copy of {spec.cwd}" if job.upload else spec.cwd,
        "Image": spec.image,
        "Changed code": job.changed_code,
        "Tasks": spec.tasks,
        "Output": spec.output,
        "Error output": spec.error,
        "Asked": _asked(job.shape.request),
        "Booked": info.vram_mb and f"{format_size(info.vram_mb)} per GPU{_why_that_much(job)}",
        "Peak": info.peak_vram_mb
        and format_size(info.peak_vram_mb) + (", over its booking" if over else ""),
        "Advice": advice and f"{vram_sizes.flag_for(advice)} would suit it better.",
        "Busy": member and _busy(member),
        "Slowed": (member and member.slowed_s and _slowed(member)) or None,
        "Submitted": job_views.local_time(job.submitted_at) if job.submitted_at else None,
        "Run time": None if seconds is None else format_duration(seconds),
        "CPU time": (member and member.cpu_s and format_duration(member.cpu_s)) or None,
        "Finished": job.finished_at and job_views.local_time(job.finished_at),
        "Pid": member.pid if member and member.phase == "claimed" else None,
        "Port": details["port"],
        "Log": member and member.log,
        "Log cut": "by its host, to keep to log_budget" if details["log_cut"] else None,
        "Notification": details["notification"] and _notification(**details["notification"]),
        "Placement": details["rationale"],
        **_ranks(job),
    }


def _busy(member: Member) -> str | None:
    if (percent := member.known_busy_percent) is None:
        return None
    is_own = member.busy_basis in ("early", "settled")
    return f"{percent}% of a card's time, {'as measured' if is_own else 'like others of its kind'}"


def _slowed(member: Member) -> str:
    credit = ", which does not count towards its time limit" if member.time_s else ""
    about = "up to" if member.busy_basis == "assumed" else "about"
    return f"by {about} {format_duration(member.slowed_s)} beside other jobs{credit}"


def _notification(tries: int, is_sent: bool, error: str | None, has_given_up: bool) -> str:
    if not tries:
        return "not sent yet"
    failed = f"failed after {count(tries, 'try', 'tries')}: {error}"
    return "sent" if is_sent else failed if has_given_up else f"{failed}. It will be tried again"


def _priority(job: JobRecord) -> str:
    request = job.shape.request
    traits = {
        "preemptible": job.preemptible,
        "resumable": request.resumable,
        "queued again at its time limit": request.requeues,
    }
    return ", ".join([str(job.priority), *(text for text, is_so in traits.items() if is_so)])


def _pairs(values: dict[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items())


def _asked(request: Request) -> str:
    parts = [
        request.describe(),
        request.gpu_type and f"type {request.gpu_type}",
        request.millicores and f"{request.millicores / 1000:g} CPU",
        request.mem_mb and f"{format_size(request.mem_mb)} of RAM",
        request.host and f"host {request.host}",
        request.exclude and f"not {' or '.join(request.exclude)}",
        *(f"{key}={value}" for key, value in request.require.items()),
        request.time_s and f"at most {format_duration(request.time_s)}",
    ]
    return ", ".join(str(part) for part in parts if part)


def _claimed(job: JobRecord, now: int) -> str | None:
    if job.progress is None:
        return None
    text = f"{format_percent(job.progress)} {job.progress_message or ''}".strip()
    if eta := job_views.eta(job, now):
        percent = float(f"{(job.pace() or 0) * 6000:.3g}")
        text += f", at {percent:,g}% a minute, ETA {eta}"
    return text


def _observed_text(seen: dict[str, Any]) -> str:
    silent_s = seen["silent_s"]
    parts = [
        seen["vram_mb"] and f"{format_size(seen['vram_mb'])} of VRAM",
        seen["busy_percent"] is not None and f"GPU {seen['busy_percent']}% busy",
        f"CPU time {format_duration(seen['cpu_s'])}",
        "no output yet" if silent_s is None else f"last output {format_duration(silent_s)} ago",
    ]
    return ", ".join(part for part in parts if part)


def _attempt(attempt: Attempt) -> str:
    place = job_views.where(*attempt.members, mark=job_views.SIMULATED_WORD)
    start = f", started {job_views.local_time(attempt.started_at)}" if attempt.started_at else ""
    end = f", {attempt.reason or 'completed'}" if attempt.finished_at else ""
    return place + start + end
