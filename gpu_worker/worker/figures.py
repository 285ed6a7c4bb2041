"""Reads the figures that a job reports, and keeps the last of each and their history."""

import contextlib
import itertools
import json
import math

from vramq.broker.host import disk
from vramq.broker.model.curves import STEP, History
from vramq.broker.text import printable, quoted
from vramq.gpu_worker.worker.progress import trim_old_lines
from vramq.gpu_worker.workspace import size_of

_MOST_FIGURES = 200
_LONGEST_TEXT = 200
_LARGEST_INTEGER = 2**63
_REPORT_WINDOW = 1 << 20
"""This many bytes are read at a time. A longer line is skipped."""
# If more than this is new, its middle is skipped, so that no file can hold up a worker.
_LARGEST_BACKLOG = 16 << 20


class Figures:
    def __init__(self, path: str) -> None:
        self._path = path
        self._offset = 0
        self._values: dict[str, object] = {}
        self._dropped: str | None = None
        """What was dropped first."""
        self._history: History | None = None
        self._has_new_history = False

    @property
    def needs_history(self) -> bool:
        return self._history is None and size_of(self._path) > 0

    def continue_from(self, history: History, token: str) -> None:
        """Takes the history of earlier attempts, or of this one before the worker restarted."""
        if history.token != token:
            history.token, history.offset = token, 0
        # Lines may have come and been read since it was found to be needed.
        self._history, self._offset = history, 0

    def new_history(self) -> str | None:
        """Returns the whole history as text, if it has changed since the last call."""
        is_new, self._has_new_history = self._has_new_history, False
        return self._history.dumps() if is_new and self._history else None

    def remark(self) -> str | None:
        """Returns words for the job's reason, if anything that it reported was dropped."""
        return self._dropped and f"its figures lack {self._dropped}"

    def current(self) -> str | None:
        """Reads what is new in the file. Returns all the figures as JSON, or None if empty."""
        size = size_of(self._path)
        if size < self._offset:
            self._offset = 0
        if self._history and size < self._history.offset:
            self._history.offset = 0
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
        # After a restart, the lines that the history already has give only the last values.
        known = self._history.offset - self._offset if self._history else 0
        size = min(known, _REPORT_WINDOW) if known > 0 else _REPORT_WINDOW
        with disk.open_regular(self._path) as file:
            file.seek(self._offset)
            data = file.read(size)
        *lines, rest = data.split(b"\n")
        for line, repeats in itertools.groupby(lines):
            if b":" not in line:
                continue
            if (report := self._take(line)) is None:
                self._drop('a line that is not a JSON object. Write it like {"loss": 0.31}')
            elif self._history and known <= 0:
                for _ in [line] if STEP in report else repeats:
                    self._history.add(report)
                self._has_new_history = True
        self._take(rest)
        if len(rest) == _REPORT_WINDOW:
            self._drop("a line of over 1 MiB. Report less at once")
        # The rest of the last line may still come, unless that line fills the whole window.
        whole_lines = data.rfind(b"\n") + 1
        self._offset += size if len(data) == size and not whole_lines else whole_lines
        if self._history:
            self._history.offset = max(self._history.offset, self._offset)
        return len(data) == size

    def _take(self, line: bytes) -> dict[str, object] | None:
        """Returns the figures that were taken, or None if the line is not a JSON object."""
        with contextlib.suppress(ValueError, AttributeError, RecursionError):
            taken = {}
            for key, value in json.loads(line).items():
                name = printable(key, _LONGEST_TEXT)
                if name in self._values or len(self._values) < _MOST_FIGURES:
                    taken[name] = self._values[name] = _scalar(value)
                elif not self._dropped:
                    self._drop(f"{quoted(name)} and any later new name. Use up to {_MOST_FIGURES}")
            return taken
        return None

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
