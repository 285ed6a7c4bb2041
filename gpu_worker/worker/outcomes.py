"""Builds a member's outcome, with a reason that a person can act on.

`from_exit_mark` reads the supervisor's exit mark. The other public functions refine its outcome
when the monitor finds a deeper cause: a failed GPU, a stall, or too little VRAM.
"""

import errno
import os
import re
import signal
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from vramq.broker.errors import JobError
from vramq.broker.host import accounts
from vramq.broker.model import vram_sizes
from vramq.broker.model.attempts import Cause, Member, Outcome
from vramq.broker.model.hosts import Inventory
from vramq.broker.model.jobs import JobRecord
from vramq.broker.store.members import Claim
from vramq.broker.store.relay import OfflineError
from vramq.broker.text import count, printable, quoted
from vramq.broker.units import format_duration, format_size
from vramq.gpu_worker.job import processes

# This is CUDA's error 802, in the words of its runtime and of its driver.
_FABRIC_ERROR = re.compile(rb"system not yet initialized|CUDA_ERROR_SYSTEM_NOT_READY")
_ABOUT_CARDS = re.compile(r"(?i)cuda|gpu|nccl|system not yet initialized")

_LONGEST_REASON = 400
# A job that was crowded out this often more likely fills the card itself, which cannot be seen on a
# card with no per-process figures.
_MOST_CROWDINGS = 3
_OF_AN_OUTAGE = {
    *(errno.ESTALE, errno.EIO, errno.ETIMEDOUT, errno.ENOTCONN),
    *(errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENODEV),
}
_ACCOUNT_PROBLEMS = {
    errno.ENOENT: "there is no such account",
    errno.EKEYEXPIRED: "the account has expired",
}
_FIXES = {
    errno.ENOENT: "Check its name, its #! line, and PATH",
    errno.EACCES: "Make it executable, or name its interpreter first",
    errno.ENOEXEC: "Give it a #! line, or name its interpreter first",
}
# If more output than this follows an exception, the job is taken to have recovered from it.
_MOST_BYTES_AFTER = 8 << 10

# This matches colours, PyTorch's rank prefix on each line, and the margin of an exception group.
_DECORATION = re.compile(r"\x1b\[[0-9;]*m|^\[(?:rank|default)[0-9]+\]: ?|^ +\| ")
_FRAME = re.compile(r' +File ".*", line [0-9]+')
_EXCEPTION = re.compile(r"[^\W\d][\w.<>]*(:( .*)?)?")
_NOT_FATAL = ("Exception ignored", "Exception in thread")
# A launcher's error only says that a child failed. The child's own error comes before it.
_FROM_LAUNCHER = re.compile(r"[\w.]*ChildFailedError\b")


def from_exit_mark(mark: Mapping[str, Any], host: str, exception: str = "") -> Outcome:
    """Builds the outcome. `exception` describes the Python exception that ended the job."""
    cause = mark["cause"]
    if cause == "unstartable":
        exit_code = 127 if mark["errno"] == errno.ENOENT else 126
        reason: str | None = _why_unstartable(mark, host)
        # A log that cannot be written is the host's fault, so the job may run on another host.
        if mark["about"] == "log":
            cause = "lost"
        elif _may_pass(mark):
            cause = "unreachable"
    else:
        status = mark["status"]
        exit_code = processes.exit_code(status)
        reason = _why_ended(mark, host, exception)
        if mark.get("preparing"):
            reason = f"--prepare: {reason}"
    reason = "; ".join(filter(None, [reason, *_remarks(mark, host)])) or None
    return Outcome(
        cause=cause,
        exit_code=exit_code,
        killed_by=max(0, -mark.get("status", 0)) or None,
        cpu_s=mark.get("cpu_s"),
        ran_ms=mark.get("ran_ms"),
        reason=reason and printable(reason, _LONGEST_REASON),
        ended_ago_ms=max(0, round((time.time() - mark["at"]) * 1000)),
    )


def _may_pass(mark: Mapping[str, Any]) -> bool:
    """Tells whether a start failed as it does while NFS or LDAP is away."""
    # A folder that is not mounted, or an account that cannot be looked up, seems not to exist.
    is_missing = mark["errno"] == errno.ENOENT and mark["about"] != "program"
    return is_missing or mark["errno"] in _OF_AN_OUTAGE


def without_blob(field: str) -> Outcome:
    what = {"sources": "list of sources", "shared_payload": "function", "own_payload": "arguments"}
    reason = f"the store no longer has its {what.get(field, field)}. Submit it again"
    return Outcome(cause="unstartable", exit_code=126, reason=reason)


def without_payload(error: JobError) -> Outcome:
    cause: Cause = "unreachable" if isinstance(error, OfflineError) else "unstartable"
    return Outcome(cause=cause, exit_code=126, reason=str(error).rstrip("."))


def _remarks(mark: Mapping[str, Any], host: str) -> Iterator[str]:
    if leftovers := mark.get("leftovers"):
        yield (
            f"vramq ended {count(leftovers, 'background process', 'background processes')} "
            "that it left running. To let them finish, end the script with `wait`"
        )
    if dropped := mark.get("dropped"):
        yield f"its log lacks {dropped:,} bytes, since the disk on {host} was full"


def _why_unstartable(mark: Mapping[str, Any], host: str) -> str:
    path = printable(mark["path"], 200)
    problem = os.strerror(mark["errno"])
    if mark["about"] == "folder":
        return (
            f"cannot enter {path} on {host}: {problem}. "
            "Send it with --upload, or give --cwd with a folder that every host has"
        )
    if mark["about"] == "program_folder":
        return f"cannot reach {path} on {host}: {problem}. Use a program that every host has"
    if mark["about"] == "account":
        problem = _ACCOUNT_PROBLEMS.get(mark["errno"], problem)
        return f"{host} cannot run it as its owner: {problem}. Ask an admin"
    if mark["about"] == "log":
        return f"cannot write its log on {host}: {problem}"
    fix = _FIXES.get(mark["errno"])
    return f"cannot start {path or 'it'} on {host}: {problem}" + (f". {fix}" if fix else "")


def _why_ended(mark: Mapping[str, Any], host: str, exception: str) -> str | None:
    status = mark["status"]
    if "mem_mb" in mark:
        return f"passed its --mem of {format_size(mark['mem_mb'])}. Ask for more RAM"
    match mark["cause"]:
        case "time_limit" if mark.get("left_at_notice"):
            return f"left at its --signal, before its limit of {format_duration(mark['time_s'])}"
        case "time_limit":
            return f"passed its time limit of {format_duration(mark['time_s'])}"
        case "stopped":
            return "stopped"
        case "lost":
            return f"its supervisor on {host} was told to end, as at a shutdown"
    if status < 0:
        try:
            return f"killed by {signal.Signals(-status).name}"
        except ValueError:
            return f"killed by signal {-status}"
    return (exception or f"exited with code {status}") if status else None


def without_room(host: str, error: OSError) -> Outcome:
    reason = f"cannot write its files on {host}: {error}. Free space there, and retry it"
    return Outcome(cause="unstartable", exit_code=126, reason=reason)


def without_result(outcome: Outcome, host: str, error: OSError) -> Outcome:
    reason = f"cannot keep its result on {host}: {error}. Free space there, and retry it"
    return outcome.model_copy(update={"exit_code": 1, "reason": reason})


def on_bad_gpu(outcome: Outcome, member: Member) -> Outcome:
    cards = ",".join(str(booking.index) for booking in member.bookings)
    reason = f"a GPU of {member.host}:{cards} failed. See `vramq gpus`"
    return outcome.model_copy(update={"cause": "bad_gpu", "reason": reason})


def died_without_fabric(output: bytes) -> bool:
    """Tells whether error 802 killed the job. PyTorch only warns of it, and then finds no card."""
    if not _FABRIC_ERROR.search(output):
        return False
    last_line = output.rstrip().rpartition(b"\n")[2].decode(errors="replace")
    return bool(_ABOUT_CARDS.search(last_exception(output) or last_line))


def without_fabric(outcome: Outcome, member: Member) -> Outcome:
    reason = (
        f"the NVLink fabric of {member.host} was not ready (CUDA error 802). "
        "Check `systemctl status nvidia-fabricmanager` there"
    )
    return outcome.model_copy(update={"cause": "bad_gpu", "awaits_fabric": True, "reason": reason})


def on_wrong_card(outcome: Outcome) -> Outcome:
    reason = (
        "stopped for using a card that it did not book. "
        "Keep the job and its launcher from changing CUDA_VISIBLE_DEVICES"
    )
    return outcome.model_copy(update={"reason": reason})


def stalled(outcome: Outcome) -> Outcome:
    reason = "stalled: no output, progress, CPU time or GPU use for as long as --stall allows"
    return outcome.model_copy(update={"cause": "stalled", "reason": reason})


def out_of_vram(
    outcome: Outcome, job: JobRecord, member: Member, retry: bool, hosts: Sequence[Inventory]
) -> Outcome:
    """Refines the outcome of a member that ran out of VRAM, or was stopped for using too much."""
    request = job.shape.request
    booked_mb = member.bookings[0].vram_mb
    peak_mb = member.peak_vram_mb or 0
    booked = format_size(booked_mb)
    if member.crowded and peak_mb <= booked_mb and job.crowdings < _MOST_CROWDINGS:
        reason = f"out of VRAM within its {booked}, because others filled the card"
        # An `auto` job may have been given a whole card that others were using. Asking for that
        # size outright makes its next attempt wait for a free card.
        whole = request.auto and booked_mb in (c.capacity_mb for h in hosts for c in h.cards)
        pinned = (booked_mb, booked_mb) if whole else None
        return outcome.model_copy(update={"cause": "crowded", "reason": reason, "growth": pinned})

    reason = f"out of VRAM with {booked} booked"
    if peak_mb > booked_mb:
        reason = f"out of VRAM at {format_size(peak_mb)}, over the {booked} booked"
    if outcome.cause == "stopped":
        reason = f"stopped at {format_size(peak_mb)} of VRAM, over the {booked} booked"
    growth = vram_sizes.grown(
        request, booked_mb, peak_mb, vram_sizes.largest_card_mb(request, hosts)
    )
    if member.layers:
        growth = None
        reason += ". Give a larger --model-size"
    elif growth is None:
        reason += ", and no card has more. Use a smaller batch or model, or more --gpus"
    elif not (request.auto and retry):
        reason += f". Ask for {vram_sizes.flag_for(growth.vram_mb)}"
    return outcome.model_copy(
        update={
            "cause": "out_of_memory",
            "reason": reason,
            "growth": growth if retry else None,
            "needs_mb": max(peak_mb, 2 * booked_mb) if growth else None,
        }
    )


def last_exception(log_end: bytes) -> str | None:
    """Returns the exception's type and message, as in `ValueError: no such data set`."""
    found = None
    after_frame = False
    is_fatal = True
    bytes_after = 0
    for raw_line in log_end.decode(errors="replace").splitlines():
        line = _DECORATION.sub("", raw_line).rstrip()
        bytes_after += len(raw_line) + 1
        if line.startswith(_NOT_FATAL):
            is_fatal = False
        elif _FRAME.match(line):
            after_frame = True
        elif after_frame and _EXCEPTION.fullmatch(line):
            if is_fatal:
                bytes_after = 0
                if not (found and _FROM_LAUNCHER.match(line)):
                    found = line.removesuffix(":")
            after_frame = False
            is_fatal = True
    return found if bytes_after <= _MOST_BYTES_AFTER else None


def without_account(claim: Claim) -> Outcome | None:
    """Returns the member's outcome if this host, in shared mode, runs no job as its owner."""
    problem = accounts.why_not_owner(claim.owner, claim.uid, os.getuid())
    if problem is None:
        return None
    reason = (
        f"{claim.member.host} cannot run it as {quoted(claim.owner)}: {problem}. "
        "Its owner needs a personal account with the same uid on every host"
    )
    # An account that LDAP cannot look up just now seems not to exist.
    cause: Cause = "unreachable" if problem == accounts.NO_SUCH_ACCOUNT else "unstartable"
    return Outcome(cause=cause, exit_code=126, reason=reason)
