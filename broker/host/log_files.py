"""A member's log file. Past a limit, its middle is replaced by a line that says so.

A reader's offset counts all that the job has printed, so that following a log survives a cut.
Supervisors import this module, so it uses only the standard library.
"""

import os
import re
from typing import BinaryIO, NamedTuple

from vramq.broker.host import disk

CHUNK_BYTES = 512 << 10

_LONGEST_HEAD = 256 << 10
_KEPT_AT_EACH_END = 16 << 10
_NOTICE = b"\n[vramq cut bytes %d to %d from this log, since %s]\n"
_NOTICE_PATTERN = re.compile(
    re.escape(_NOTICE).replace(b"%d", rb"([0-9]{1,19})").replace(b"%s", rb"[a-z_ ]{1,30}")
)


class Chunk(NamedTuple):
    data: bytes
    next_offset: int


class _Cut(NamedTuple):
    start: int = 0
    end: int = 0
    """The offsets between which the job's output is missing."""
    notice_end: int = 0
    """The position in the file at which the output continues."""


def read_chunk(path: str, offset: int) -> Chunk | None:
    """Reads from `offset`, or from the end if that is negative. Returns None without the log."""
    try:
        with disk.open_regular(path) as file:
            cut = _find_cut(file)
            if 0 <= offset < cut.end:
                position = min(offset, cut.start)
                file.seek(position)
                return Chunk(file.read(cut.notice_end - position), cut.end)
            shift = cut.end - cut.notice_end
            file.seek(offset - shift if offset >= 0 else max(0, file.seek(0, os.SEEK_END) + offset))
            return Chunk(file.read(CHUNK_BYTES), file.tell() + shift)
    except (OSError, ValueError, OverflowError):
        # The last two come from an offset that no file can have.
        return None


def cut_middle(path: str, limit: int) -> None:
    """Replaces the file by its start, a notice, and its last `limit / 2` bytes."""
    draft = f"{path}.draft"
    try:
        with disk.open_regular(path) as old, open(draft, "wb") as new:
            os.fchmod(new.fileno(), 0o600)
            cut = _find_cut(old)
            head = cut.start or min(_LONGEST_HEAD, limit // 4)
            tail_at = max(head, cut.notice_end, old.seek(0, os.SEEK_END) - limit // 2)
            old.seek(0)
            notice = _NOTICE % (head, tail_at + cut.end - cut.notice_end, b"it passed max_log_size")
            disk.write(new.fileno(), old.read(head) + notice)
            old.seek(tail_at)
            while data := old.read(CHUNK_BYTES):
                disk.write(new.fileno(), data)
        os.replace(draft, path)
    finally:
        if os.path.exists(draft):
            os.unlink(draft)


def cut_in_place(path: str) -> None:
    """Leaves only the ends of a log that its supervisor has open. That takes no free space."""
    with open(path, "r+b") as file:
        cut = _find_cut(file)
        head = cut.start or _KEPT_AT_EACH_END
        tail_at = file.seek(0, os.SEEK_END) - _KEPT_AT_EACH_END
        if tail_at < head + _KEPT_AT_EACH_END:
            return
        file.seek(tail_at)
        tail = file.read(_KEPT_AT_EACH_END)
        notice = _NOTICE % (head, tail_at + cut.end - cut.notice_end, b"its host passed log_budget")
        file.seek(head)
        file.write(notice + tail)
        file.truncate()


def _find_cut(file: BinaryIO) -> _Cut:
    for match in _NOTICE_PATTERN.finditer(file.read(_LONGEST_HEAD + 3 * len(_NOTICE))):
        # A job may print another job's log, and so a notice that is not its own.
        if int(match[1]) == match.start() <= int(match[2]):
            return _Cut(match.start(), int(match[2]), match.end())
    return _Cut()
