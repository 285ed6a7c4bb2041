"""A member's spool file, and the decision of what a worker does next with the member.

The file is this host's record of the member: lines of JSON, whose keys are called marks. A
supervisor holds the file's lock while the member runs. `decide` chooses the next operation from the
state of the file and the store's record.
"""

import enum
import fcntl
import hashlib
import os
import time
from collections.abc import Sequence
from typing import Any

from typing_extensions import Self

from vramq.broker.errors import Error
from vramq.broker.model.attempts import Member
from vramq.gpu_worker.job.marks import append_marks, read_marks
from vramq.gpu_worker.job.processes import pid_space

FORMAT = 1
# A job that is over its booking gets little time to save, since its neighbours may run out of VRAM.
# So does a warm process that can no longer reach the store.
_HURRIED = ("over_booking", "wrong_card", "shut_out")
_HURRIED_GRACE_S = 5
# Only the first 64 KiB of marks are read, and the exit mark must be among them.
_ROOM_FOR_LIMITS = 32 << 10


class Found(enum.Enum):
    """The state in which a spool file was found."""

    HELD = "a supervisor holds the lock"
    FRESH = "no start mark"
    ORPHANED = "a start mark and no exit mark"
    EXITED = "an exit mark"


class Operation(enum.Enum):
    """What a worker does next with a member."""

    START = "hand it to a supervisor"
    WATCH = "pass on its progress"
    STOP = "tell its supervisor to end it"
    RECORD = "store its exit status"
    RECORD_UNSTARTED = "store that it was stopped before it started"
    RECORD_LOST = "end what is left of it, and store that it was lost"
    CLEAN_UP = "remove its spool file"


def is_from_another_boot(spool_id: str) -> bool:
    """Tells from the id alone, which the store still has if a power cut emptied the file."""
    return "-" in spool_id and not spool_id.endswith(_boot_tag())


def _new_id() -> str:
    return f"{os.urandom(8).hex()}-{_boot_tag()}"


def _boot_tag() -> str:
    return hashlib.sha256(pid_space().encode()).hexdigest()[:8]


def check_format(path: str, marks: dict[str, Any]) -> None:
    if marks.get("format", FORMAT) > FORMAT:
        raise Error(f"{path} was written by a newer vramq. Upgrade vramq on this host.")


class SpoolFile:
    """An open spool file. It is locked until it is closed, unless another holder has the lock."""

    def __init__(self, path: str) -> None:
        self.fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        try:
            locked = _try_lock(self.fd)
            self.marks = read_marks(self.fd)
            check_format(path, self.marks)
            if locked and "id" not in self.marks:
                # The claim stores this id, so a wiped file cannot pass for an unstarted member's.
                header = {"format": FORMAT, "id": _new_id(), "pid_space": pid_space()}
                if "started" in self.marks:
                    # A power cut may have left the last line without its newline.
                    os.write(self.fd, b"\n")
                append_marks(self.fd, **header)
                self.marks |= header
            self.found = self._classify() if locked else Found.HELD
        except BaseException:
            os.close(self.fd)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        # An explicit unlock would also take the lock from the supervisor that shares it.
        os.close(self.fd)

    def _classify(self) -> Found:
        if "exit" in self.marks:
            return Found.EXITED
        # Marks are not synced to disk, so a power cut may have lost the start mark.
        if "started" in self.marks or self.marks["pid_space"] != pid_space():
            return Found.ORPHANED
        return Found.FRESH

    def run_time_ms(self) -> int | None:
        """Returns the time that its live supervisor has counted, which leaves out a suspension."""
        since = self.marks.get("monotonic")
        return None if since is None else round(1000 * (time.monotonic() - since))

    def allow_start(self, variables: dict[str, str]) -> None:
        """Lets a waiting member of a gang start its command, with these variables added."""
        if "go" not in self.marks:
            append_marks(self.fd, go=variables)

    def set_time_limit(self, time_s: float) -> None:
        """Gives the supervisor a new time limit, which counts from the member's start."""
        if self.marks.get("time_s") != time_s and os.fstat(self.fd).st_size < _ROOM_FOR_LIMITS:
            append_marks(self.fd, time_s=time_s)

    def ask_to_signal(self, signals: Sequence[tuple[int, str]]) -> None:
        """Gives the supervisor those of the member's signals that it does not have yet."""
        for position, each in enumerate(signals):
            if f"signal:{position}" not in self.marks:
                append_marks(self.fd, **{f"signal:{position}": each})

    def signals(self) -> list[tuple[int, str]]:
        """Returns those that the supervisor has been given."""
        return [value for name, value in self.marks.items() if name.startswith("signal:")]

    def note_owner(self, owner: str) -> None:
        """Notes under which account the member runs, in case its supervisor is lost."""
        append_marks(self.fd, owner=owner)

    def ask_to_stop(self, why: str | None) -> None:
        # A later stop cuts short the notice that a preemption gives.
        if self.marks.get("stop", "preempted") == "preempted" and self.marks.get("stop", "") != why:
            hurry = {"hurry_s": _HURRIED_GRACE_S} if why in _HURRIED else {}
            append_marks(self.fd, stop=why, **hurry)


def _try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def peek(path: str) -> dict[str, Any]:
    """Returns the marks without taking the lock. A missing file has no marks."""
    try:
        with open(path, "rb", buffering=0) as file:
            return read_marks(file.fileno())
    except OSError:
        return {}


def decide(found: Found, spool_id: str | None, member: Member | None) -> Operation:
    """Chooses the next operation.

    `member` is the store's record, or None if the store has none. It matters only when the file was
    found HELD or FRESH.
    """
    match found:
        case Found.EXITED:
            return Operation.RECORD
        case Found.ORPHANED:
            return Operation.RECORD_LOST
        case Found.HELD:
            # A missing record never stops a job, since the store may have lost writes.
            return Operation.STOP if member and member.stop else Operation.WATCH
        case Found.FRESH:
            if member is None:
                return Operation.CLEAN_UP
            if member.spool_id != spool_id or member.abandoned:
                return Operation.RECORD_LOST
            return Operation.RECORD_UNSTARTED if member.stop else Operation.START
