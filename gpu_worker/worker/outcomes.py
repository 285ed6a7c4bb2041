"""Turns a supervisor's exit mark into an outcome, with a reason that a person can act on."""

import errno
import os
import signal
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from vramq.broker import vram_sizes
from vramq.broker.hosts import Inventory
from vramq.broker.jobs import JobRecord, Member, Outcome
from vramq.broker.text import count, printable
from vramq.broker.units import format_duration, format_size

_LONGEST_REASON = 400
_FIXES = {
    errno.ENOENT: "Check its name, its #! line, and PATH",
    errno.EACCES: "Make it executable, or name its interpreter first",
    errno.ENOEXEC: "Give it a #! line, or name its interpreter first",
}


def from_exit_mark(mark: Mapping[str, Any], host: str, exception: str = "") -> Outcome:
    """`exception` is the last line of the Python exception of which it died, if any."""
    cause = mark["cause"]
    if cause == "unstartable":
        exit_code = 127 if mark["errno"] == errno.ENOENT else 126
        reason: str | None = _why_unstartable(mark, host)
        # The log is the host's business, so another host may do better.
        cause = "lost" if mark["about"] == "log" else cause
    else:
        status = mark["status"]
        exit_code = 128 - status if status < 0 else status
        reason = _why_ended(mark, host, exception)
        reason = f"--prepare: {reason}" if mark.get("preparing") else reason
    reason = "; ".join(filter(None, [reason, *_remarks(mark, host)])) or None
    return Outcome(
        cause=cause,
        exit_code=exit_code,
        cpu_s=mark.get("cpu_s"),
        reason=reason and printable(reason, _LONGEST_REASON),
        ended_ago_ms=max(0, round((time.time() - mark["at"]) * 1000)),
    )


def _remarks(mark: Mapping[str, Any], host: str) -> Iterator[str]:
    if leftovers := mark.get("leftovers"):
        yield (
            f"vramq ended {count(leftovers, 'background process', 'background processes')} "
            "that it left running. To let them finish, end the script with `wait`"
        )
    if dropped := mark.get("dropped"):
        yield f"its log lacks {dropped:,} bytes, since the disk on {host} was full"


def _why_unstartable(mark: Mapping[str, Any], host: str) -> str:
    path, problem = printable(mark["path"], 200), os.strerror(mark["errno"])
    if mark["about"] == "folder":
        return f"cannot enter {path} on {host}: {problem}. Every host needs the job's folder"
    if mark["about"] == "log":
        return f"cannot write its log on {host}: {problem}"
    fix = _FIXES.get(mark["errno"])
    return f"cannot start {path or 'it'} on {host}: {problem}" + (f". {fix}" if fix else "")


def _why_ended(mark: Mapping[str, Any], host: str, exception: str) -> str | None:
    status = mark["status"]
    match mark["cause"]:
        case "time_limit":
            return f"passed its time limit of {format_duration(mark['time_s'])}"
        case "stopped":
            return "stopped"
        case "lost":
            return f"its supervisor on {host} was told to end, as at a shutdown"
    if status < 0:
        known = -status in set(signal.Signals)
        return f"killed by {signal.Signals(-status).name if known else f'signal {-status}'}"
    return (exception or f"exited with code {status}") if status else None


# After so many, the crowd is more likely the job itself, on a card with no per-process figures.
_MOST_CROWDINGS = 3


def on_bad_gpu(outcome: Outcome, member: Member) -> Outcome:
    cards = ",".join(str(booking.index) for booking in member.bookings)
    reason = f"a GPU of {member.host}:{cards} was lost"
    return outcome.model_copy(update={"cause": "bad_gpu", "reason": reason})


def stalled(outcome: Outcome) -> Outcome:
    reason = "stalled: no output, progress, CPU time or GPU use for as long as --stall allows"
    return outcome.model_copy(update={"cause": "stalled", "reason": reason})


def out_of_vram(
    outcome: Outcome, job: JobRecord, member: Member, retry: bool, hosts: Sequence[Inventory]
) -> Outcome:
    """For a member that ran out of memory, or was stopped for passing its booking."""
    request = job.shape.request
    booked_mb, peak_mb = member.bookings[0].vram_mb, member.peak_vram_mb or 0
    booked = format_size(booked_mb)
    if member.crowded and peak_mb <= booked_mb and job.crowdings < _MOST_CROWDINGS:
        reason = f"out of VRAM within its {booked}, because others filled the card"
        update = {"cause": "crowded", "reason": reason}
        # An `auto` job may have been given a card that others were using. Next time it is not.
        whole = request.auto and booked_mb in (c.capacity_mb for h in hosts for c in h.cards)
        return outcome.model_copy(
            update=update | {"growth": (booked_mb, booked_mb) if whole else None}
        )

    reason = f"out of VRAM with {booked} booked"
    if outcome.cause == "stopped":
        reason = f"stopped at {format_size(peak_mb)} of VRAM, over the {booked} booked"
    growth = vram_sizes.grown(
        request, booked_mb, peak_mb, vram_sizes.largest_card_mb(request, hosts)
    )
    if member.layers:
        growth, reason = None, f"{reason}. Give a larger --model-size"
    elif growth is None:
        reason += ", and no card has more. Use a smaller batch or model, or more --gpus"
    elif not retry:
        reason += f". Ask for {vram_sizes.flag_for(growth.vram_mb)}, or add --retry-oom"
    return outcome.model_copy(
        update={
            "cause": "out_of_memory",
            "reason": reason,
            "growth": growth if retry else None,
            "needs_mb": max(peak_mb, 2 * booked_mb) if growth else None,
        }
    )
