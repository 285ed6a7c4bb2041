"""Follows a job's report file: lines of JSON objects, in which the last value of a name counts."""

import contextlib
import itertools
import json
import math

from vramq.broker import disk
from vramq.broker.text import printable
from vramq.gpu_worker.workspace import size_of

_MOST_FIGURES = 200
_LONGEST_TEXT = 200
_LARGEST_INTEGER = 2**63
_WINDOW = 1 << 20
"""This many bytes are read at a time. A longer line is skipped."""
# If more than this is new, its middle is skipped, so that no file can hold up a worker.
_LARGEST_BACKLOG = 16 << 20


class Figures:
    def __init__(self, path: str) -> None:
        self._path = path
        self._offset = 0
        self._values: dict[str, object] = {}

    def current(self) -> str | None:
        """Reads what is new in the file. Returns all the figures as JSON, or None if empty."""
        size = size_of(self._path)
        if size < self._offset:
            self._offset = 0
        with contextlib.suppress(OSError):
            while self._offset < size and self._read_window():
                self._offset = max(self._offset, size - _LARGEST_BACKLOG)
        return json.dumps(self._values) if self._values else None

    def _read_window(self) -> bool:
        """Reads the next window of the file. Returns True if there may be more to read."""
        with disk.open_regular(self._path) as file:
            file.seek(self._offset)
            data = file.read(_WINDOW)
        for line, _ in itertools.groupby(data.split(b"\n")):
            if b":" in line:
                self._take(line)
        # The rest of the last line may still come, unless that line fills the whole window.
        whole_lines = data.rfind(b"\n") + 1
        self._offset += _WINDOW if len(data) == _WINDOW and not whole_lines else whole_lines
        return len(data) == _WINDOW

    def _take(self, line: bytes) -> None:
        with contextlib.suppress(ValueError, AttributeError, RecursionError):
            for key, value in json.loads(line).items():
                name = printable(key, _LONGEST_TEXT)
                if name in self._values or len(self._values) < _MOST_FIGURES:
                    self._values[name] = _scalar(value)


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
