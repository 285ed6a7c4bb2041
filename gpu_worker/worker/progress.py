"""Reads what a job reports: its progress, from a file or a tqdm bar, and its figures."""

import contextlib
import itertools
import json
import math
import mmap
import os
import re

from vramq.broker.host import disk
from vramq.broker.model.jobs import Progress
from vramq.broker.text import printable, quoted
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
_MOST_FIGURES = 200
_LONGEST_TEXT = 200
_LARGEST_INTEGER = 2**63
_REPORT_WINDOW = 1 << 20
"""This many bytes are read at a time. A longer line is skipped."""
# If more than this is new, its middle is skipped, so that no file can hold up a worker.
_LARGEST_BACKLOG = 16 << 20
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


class Figures:
    def __init__(self, path: str) -> None:
        self._path = path
        self._offset = 0
        self._values: dict[str, object] = {}
        self._dropped: str | None = None
        """What was dropped first."""

    def remark(self) -> str | None:
        """Returns words for the job's reason, if anything that it reported was dropped."""
        return self._dropped and f"its figures lack {self._dropped}"

    def current(self) -> str | None:
        """Reads what is new in the file. Returns all the figures as JSON, or None if empty."""
        size = size_of(self._path)
        if size < self._offset:
            self._offset = 0
        with contextlib.suppress(OSError):
            while self._offset < size and self._read_window():
                if self._offset < size - _LARGEST_BACKLOG:
                    self._offset = size - _LARGEST_BACKLOG
                    self._drop("the middle of a backlog of over 16 MiB. Report less often")
        figures = json.dumps(self._values)
        # A worker that restarts reads the file from its start, and finds the old figures there.
        trim_old_lines(self._path, self._offset, figures.encode())
        return figures if self._values else None

    def _read_window(self) -> bool:
        """Reads the next window of the file. Returns True if there may be more to read."""
        with disk.open_regular(self._path) as file:
            file.seek(self._offset)
            data = file.read(_REPORT_WINDOW)
        *lines, rest = data.split(b"\n")
        for line, _ in itertools.groupby(lines):
            if b":" in line and not self._take(line):
                self._drop('a line that is not a JSON object. Write it like {"loss": 0.31}')
        self._take(rest)
        if len(rest) == _REPORT_WINDOW:
            self._drop("a line of over 1 MiB. Report less at once")
        # The rest of the last line may still come, unless that line fills the whole window.
        whole_lines = data.rfind(b"\n") + 1
        self._offset += (
            _REPORT_WINDOW if len(data) == _REPORT_WINDOW and not whole_lines else whole_lines
        )
        return len(data) == _REPORT_WINDOW

    def _take(self, line: bytes) -> bool:
        """Returns False if the line is not a JSON object."""
        with contextlib.suppress(ValueError, AttributeError, RecursionError):
            for key, value in json.loads(line).items():
                name = printable(key, _LONGEST_TEXT)
                if name in self._values or len(self._values) < _MOST_FIGURES:
                    self._values[name] = _scalar(value)
                elif not self._dropped:
                    self._drop(f"{quoted(name)} and any later new name. Use up to {_MOST_FIGURES}")
            return True
        return False

    def _drop(self, what: str) -> None:
        self._dropped = self._dropped or what


def _scalar(value: object) -> object:
    if (
        value is None
        or (isinstance(value, int) and abs(value) < _LARGEST_INTEGER)
        or (isinstance(value, float) and math.isfinite(value))
    ):
        return value
    return printable(
        json.dumps(value) if isinstance(value, list | dict) else str(value), _LONGEST_TEXT
    )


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
