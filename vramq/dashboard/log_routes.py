"""Serves a job's log: whole as text, or in windows as the lines that a terminal would show."""

import codecs
import itertools
import re
import secrets
import threading
from collections.abc import Mapping
from typing import Any

import pyte
from pyte.screens import Char
from tornado.iostream import StreamClosedError

from vramq.broker.model.jobs import JobRecord
from vramq.dashboard.handlers import Api
from vramq.service.models import LogWindow
from vramq.service.privacy import check_may_read_log

Line = list[tuple[str, str]]
"""Pieces of text, each with its CSS."""

# A program can redraw the last rows. The page wraps long lines itself, so the screen is wide.
_ROWS, _COLUMNS = 40, 1000
# pyte raises errors on some escape codes, and hides all text after others. It gets only these:
# colours, moves of the cursor, and erasing.
_KEPT = r"\x1b\[(?:[0-9;]{0,60}m|[0-9]{0,4}[A-G]|[0-2]?[JK]|[0-9]{0,4}(?:;[0-9]{0,4})?H)"
_DROPPED = re.compile(
    rf"(?!{_KEPT})\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)?|[ -/]*[0-~])?"
    r"|[\x00-\x07\x0e-\x1a\x1c-\x1f\x7f-\x9f]"
)
_UNFINISHED = re.compile(r"\x1b(?:\[[0-?]{0,60}|\][^\x07\x1b\n]{0,500})?\Z")
_COLOURS = {
    "black": "6e7681",
    "red": "ff7b72",
    "green": "3fb950",
    "brown": "e3b341",
    "blue": "58a6ff",
    "magenta": "d2a8ff",
    "cyan": "56d4dd",
    "white": "e6edf3",
}
_BACKGROUND = "0d1117"
_MOST_TERMINALS = 100
# A window begins at the first of these that is found near its start: where tqdm has returned to its
# outer bar, where rich erases its bars, or where a line begins or is drawn again.
_STARTS = [
    re.compile(pattern) for pattern in (rb"(\x1b\[A)+", rb"(?=\r\x1b\[2K)", rb"\n|(?=\r[^\n])")
]
_CURSOR_UP = b"\x1b[A"
# rich erases its bars from the last one up, before it draws them again.
_ERASING = re.compile(rb"\r(\x1b\[2K|\x1b\[1A)*")
_NEAR_START = 4096


class _Screen(pyte.Screen):
    def __init__(self) -> None:
        super().__init__(_COLUMNS, _ROWS)
        self.set_mode(pyte.modes.LNM)
        self.scrolled_off: list[Line] = []

    def index(self) -> None:
        if self.cursor.y == self.lines - 1:
            self.scrolled_off.append(_line(self.buffer[0]))
        super().index()

    def draw(self, data: str) -> None:
        # pyte drops the rest of its text at a character that has no width, as many emoji have.
        for piece in [data] if data.isascii() else data:
            super().draw(piece)

    def erase_in_display(self, how: int = 0, *_: object, **__: object) -> None:
        # What a program clears off the screen stays in the log, as in a terminal's scrollback.
        if how == 2:
            last = max((y for y in range(_ROWS) if _line(self.buffer[y])), default=-1)
            self.scrolled_off += [_line(self.buffer[y]) for y in range(last + 1)]
        for y in range(_ROWS):
            if how == 2 or (y > self.cursor.y if how == 0 else y < self.cursor.y):
                self.buffer[y].clear()
        self.erase_in_line(how)

    def erase_in_line(self, how: int = 0, private: bool = False) -> None:
        # pyte would write a space into each of the many columns.
        row, x = self.buffer[self.cursor.y], self.cursor.x
        for column in [*row]:
            if how == 2 or (column >= x if how == 0 else column <= x):
                del row[column]


class Terminal:
    def __init__(self) -> None:
        self._screen = _Screen()
        self._stream = pyte.Stream(self._screen)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._unfinished = ""

    def feed(self, data: bytes) -> list[Line]:
        """Returns the lines that scroll off the screen, which nothing can change any more."""
        text = self._unfinished + self._decoder.decode(data)
        match = _UNFINISHED.search(text)
        end = match.start() if match else len(text)
        self._unfinished = text[end:]
        self._stream.feed(_DROPPED.sub("", text[:end]))
        lines, self._screen.scrolled_off = self._screen.scrolled_off, []
        return lines

    def screen(self) -> list[Line]:
        """Returns the rows of the screen, down to the cursor or the last that has text."""
        rows = [_line(self._screen.buffer[y]) for y in range(_ROWS)]
        while len(rows) > self._screen.cursor.y and not rows[-1]:
            rows.pop()
        return rows

    def above_cursor(self) -> list[Line]:
        return [_line(self._screen.buffer[y]) for y in range(self._screen.cursor.y)]


def _line(row: Mapping[int, Char]) -> Line:
    cells = [row[x] for x in range(max(row, default=-1) + 1)]
    while cells and cells[-1].data == " " and not _css(cells[-1]):
        cells.pop()
    runs = ([*run] for _, run in itertools.groupby(cells, key=lambda cell: cell[1:]))
    return [("".join(cell.data for cell in run), _css(run[0])) for run in runs]


def _css(cell: Char) -> str:
    text, behind = _colour(cell.fg), _colour(cell.bg)
    if cell.reverse:
        text, behind = behind or _BACKGROUND, text or _COLOURS["white"]
    elif behind and cell.fg in ("default", "black") and cell.bg != "black":
        text = _BACKGROUND
    parts = [
        text and f"color:#{text}",
        behind and f"background:#{behind}",
        cell.bold and "font-weight:700",
        cell.italics and "font-style:italic",
        cell.underscore and "text-decoration:underline",
    ]
    return ";".join(part for part in parts if part)


def _colour(name: str) -> str | None:
    return name if re.fullmatch("[0-9a-f]{6}", name) else _COLOURS.get(name.removeprefix("bright"))


def logs_of(job: JobRecord) -> dict[str, tuple[int, int]]:
    """Returns the attempt and the rank of each of a job's logs, by the log's name."""
    members = ((each.number, m.rank) for each in job.attempts for m in each.members if m.log)
    return {f"{attempt}-{rank}": (attempt, rank) for attempt, rank in members}


class _Terminals:
    """Keeps each reader's terminal from one request to the next, since a bar may span many."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: dict[str, Terminal] = {}

    def take(self, key: str) -> Terminal | None:
        with self._lock:
            return self._kept.pop(key, None)

    def keep(self, terminal: Terminal) -> str:
        key = secrets.token_hex(16)
        with self._lock:
            self._kept[key] = terminal
            if len(self._kept) > _MOST_TERMINALS:
                del self._kept[next(iter(self._kept))]
        return key


_terminals = _Terminals()


class WholeLog(Api):
    async def get(self, job_id: str) -> None:
        chunks = self.service.logs(int(job_id), note=lambda _: None)
        self.set_header("Content-Type", "text/plain; charset=UTF-8")
        while (chunk := await self.ask(lambda: next(chunks, None))) is not None:
            self.write(chunk)
            try:
                await self.flush()
            except StreamClosedError:
                return


class Lines(Api):
    """Answers static/log.js with the lines from the offset `start`, up to `end`, or at the end."""

    async def get(self, job_id: str) -> None:
        start, end = self.number("start"), self.number("end")
        self.write(await self.ask(lambda: self._read(int(job_id), start, end)))

    def _read(self, job_id: int, start: int | None, end: int | None) -> dict[str, Any]:
        job = self.service.get(job_id)
        check_may_read_log(self.service.principal, job)
        logs = logs_of(job)
        latest = next((name for name in reversed(logs) if name.endswith("-0")), None)
        name = self.text("log") if self.text("log") in logs else latest
        if name is None:
            return {"log": None, "note": _why_no_log(job)}
        window = self.service.log_window(job_id, *logs[name], start, end)
        answer = {"log": name, "latest": latest, "note": _note(job, window), "size": window.size}
        if window.is_stored_end and (start, end) != (None, None):
            return answer | {"lines": None}
        data = window.text.encode(errors="surrogateescape")
        skipped = _first_start(data) if window.start and start is None else 0
        answer |= {"start": window.start + skipped, "end": window.end}
        if end is not None:
            return answer | {"lines": self._earlier(job_id, logs[name], data[skipped:], end)}
        kept = _terminals.take(self.text("terminal"))
        terminal = kept or Terminal()
        settled = terminal.feed(data[skipped:])
        return answer | {
            "lines": settled + terminal.screen(),
            "settled": len(settled),
            "continues": kept is not None,
            "is_stored_end": window.is_stored_end,
            "terminal": _terminals.keep(terminal),
        }

    def _earlier(self, job_id: int, log: tuple[int, int], data: bytes, end: int) -> list[Any]:
        terminal = Terminal()
        # Drawing takes time, and a window may hold nothing but earlier states of one bar.
        lines = terminal.feed(data if b"\n" in data else data[data.rfind(b"\r") + 1 :])
        following = self.service.log_window(job_id, *log, end).text.encode(errors="surrogateescape")
        erasing = None if following.startswith(b"\r\n") else _ERASING.match(following)
        lines += terminal.feed(erasing[0]) if erasing else []
        # The page already shows a later state of a bar that is drawn again after this window.
        is_redrawn = erasing or data.endswith(_CURSOR_UP)
        return lines + (terminal.above_cursor() if is_redrawn else terminal.screen())


def _first_start(data: bytes) -> int:
    matches = (pattern.search(data, 0, _NEAR_START) for pattern in _STARTS)
    return next((match.end() for match in matches if match and match.end() < len(data)), 0)


def _why_no_log(job: JobRecord) -> str:
    if job.ended:
        return "The job ended before it started, so it has no log."
    return "The job has not started. Its log will appear here when it does."


def _note(job: JobRecord, window: LogWindow) -> str:
    if window.is_stored_end and any(m.is_log_cut for a in job.attempts for m in a.members):
        return "The job's host has removed the log, to keep to its log_budget. This is its end."
    if window.is_stored_end:
        return "The job's host does not serve the log now. Only its stored end can be shown."
    if job.state == "queued":
        return "The job waits to start again. This is the log of an earlier attempt."
    if not window.size:
        return "The job printed nothing." if job.ended else "The job has printed nothing yet."
    return ""
