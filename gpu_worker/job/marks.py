"""Writes and reads the marks of a spool file, which has a JSON object on each line."""

import json
import os
from typing import Any

_DECODER = json.JSONDecoder()
_READ_BYTES = 64 << 10


def append_marks(spool: int, **marks: object) -> None:
    line = json.dumps(marks).encode() + b"\n"
    if os.write(spool, line) != len(line):
        raise OSError("the spool file took only part of a mark")


def read_marks(spool: int) -> dict[str, Any]:
    marks: dict[str, Any] = {}
    for line in os.pread(spool, _READ_BYTES, 0).decode(errors="replace").splitlines():
        try:
            found, end = _DECODER.raw_decode(line)
            marks.update(found)
        except (ValueError, TypeError):
            end = -1
        if end != len(line):
            # A damaged line may have been the start mark, so it must count as one.
            marks["started"] = True
    return marks
