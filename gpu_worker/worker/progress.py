"""Reads a job's progress from its progress file, or from a tqdm bar in its log."""

import re

from vramq.broker.jobs import Progress
from vramq.broker.text import printable
from vramq.gpu_worker.workspace import read_end

_WINDOW = 64 << 10
_LONGEST_MESSAGE = 200
_LONGEST_LINE = 1000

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


def current(progress_file: str, log: str, log_start: int = 0) -> Progress | None:
    """Returns the job's progress. Its progress file takes precedence over any bars in its log."""
    return from_claims(_read(progress_file)) or from_bars(_read(log, log_start))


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
