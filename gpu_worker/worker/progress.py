"""Reads a job's progress, from a file or a tqdm bar."""

import contextlib
import mmap
import os
import re

from vramq.broker.host import disk
from vramq.broker.model.attempts import Progress
from vramq.broker.text import printable
from vramq.gpu_worker.workspace import read_end, size_of

_WINDOW = 64 << 10
_LONGEST_MESSAGE = 200
_LONGEST_LINE = 1000
_KEPT_BYTES = 4 << 10

_CLAIM = re.compile(r"((?:[0-9]*\.)?[0-9]+(?:[eE]-?[0-9]+)?)(\s*%)?(?:\s+(.*))?")
_BAR = re.compile(
    r"(?<![0-9.])([0-9]{1,3})%"
    # With ncols=0, tqdm draws no bar. The elapsed time then tells its line from other text.
    r"(?:\|[^|]*\| *| +(?=\S+ \[[0-9:]+<))"
    r"(?:([0-9]{1,18})/([0-9]{1,18}) |[^\s/]+/\S+)"
)
_ESCAPE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# tqdm moves the cursor back up after it draws a nested bar.
_CURSOR_UP = b"\x1b[A"
_LARGEST = 1 << 20


def current(progress_file: str, log: str, log_start: int = 0) -> Progress | None:
    """Returns the job's progress. Its progress file takes precedence over any bars in its log."""
    return from_claims(_read(progress_file)) or from_bars(_read(log, log_start))


def trim(progress_file: str) -> None:
    """Drops all but the last few lines, since only the last valid one counts."""
    start = size_of(progress_file) - _KEPT_BYTES
    if start > 0:
        with contextlib.suppress(OSError), disk.open_regular(progress_file) as file:
            file.seek(start)
            trim_old_lines(progress_file, start + len(file.readline(_LONGEST_LINE)))


def claims_to_be_done(progress_file: str) -> bool:
    claimed = from_claims(_read(progress_file))
    return claimed is not None and claimed.fraction == 1


def from_claims(data: bytes) -> Progress | None:
    """Parses the last valid line of a progress file, such as `0.4 epoch 2` or `40%`."""
    for line in reversed(data.splitlines()):
        if match := _CLAIM.fullmatch(line[:_LONGEST_LINE].decode("utf-8-sig", "replace").strip()):
            fraction = float(match[1]) / (100 if match[2] else 1)
            if fraction <= 1:
                return _progress(fraction, match[3] or "")
    return None


def from_bars(data: bytes) -> Progress | None:
    """Parses the last tqdm bar that is not nested in another."""
    for line in reversed(data.splitlines()):
        if b"%" not in line or _CURSOR_UP in line:
            continue
        text = _ESCAPE.sub("", line[:_LONGEST_LINE].decode(errors="replace"))
        if match := _BAR.search(text):
            percent, done, total = (int(group or 0) for group in match.groups())
            fraction = done / total if total else percent / 100
            return _progress(min(fraction, 1), text[: match.start()].strip().removesuffix(":"))
    return None


def _read(path: str, start: int = 0) -> bytes:
    data = read_end(path, _WINDOW, start)
    # The window may begin in the middle of a line.
    return re.sub(rb"\A[^\r\n]*", b"", data) if len(data) == _WINDOW else data


def _progress(fraction: float, message: str) -> Progress:
    return Progress(fraction=fraction, message=printable(message, _LONGEST_MESSAGE) or None)


def trim_old_lines(path: str, end: int, summary: bytes = b"") -> None:
    """Replaces the lines before `end` by the summary, if the file is large or the disk is full.

    The job may append at any moment, so the file keeps its length, and gets a hole.
    """
    if end <= disk.SMALL_BYTES // 2 or size_of(path) < end:
        return
    # The job may have put a link or a FIFO there, and a file system may be unable to make holes.
    flags = os.O_NOFOLLOW | os.O_NONBLOCK
    with (
        contextlib.suppress(OSError, ValueError),
        open(path, "r+b", buffering=0, opener=lambda name, own: os.open(name, own | flags)) as file,
    ):
        fd = file.fileno()
        if disk.used_by(fd) <= (disk.SMALL_BYTES // 2 if disk.is_full(fd) else _LARGEST):
            return
        # The hole consists of whole pages, and its edges must not be taken for parts of a line.
        head = summary + b"\n" * (mmap.PAGESIZE - len(summary) % mmap.PAGESIZE)
        hole_end = (end - 1) // mmap.PAGESIZE * mmap.PAGESIZE
        if hole_end <= len(head):
            return
        with mmap.mmap(fd, hole_end) as pages:
            pages.madvise(mmap.MADV_REMOVE, len(head))
        os.pwrite(fd, head, 0)
        os.pwrite(fd, b"\n" * (end - hole_end), hole_end)
