"""Serves a job's log: whole as text, or in windows as the lines that a terminal would show."""

import re
import secrets
import threading
from typing import Any

from tornado.iostream import StreamClosedError

from vramq.broker.model.jobs import JobRecord
from vramq.dashboard.handlers import Api
from vramq.dashboard.log_terminal import Line, Terminal
from vramq.service.models import LogWindow
from vramq.service.privacy import check_may_read_log

_MOST_TERMINALS = 100
# A window begins at the first of these that is found near its start: where tqdm has returned to its
# outer bar, or where rich erases its bars. Otherwise it begins where a line does or is drawn again.
_BAR_STARTS = [re.compile(rb"(\x1b\[A)+"), re.compile(rb"(?=\r\x1b\[2K)")]
_LINE_START = re.compile(rb"\n|(?=\r[^\n])")
# A window inside one long line leaves the rest of a character or of a colour to the one before it.
_CUT_OFF = re.compile(rb"\[?[0-9;]{0,60}m|[\x80-\xbf]{0,3}")
# These states of a bar have two more after them, which hide them.
_OVERDRAWN = re.compile(rb"\r[^\r\n\x1b]+(?=(?:\r[^\r\n\x1b]+){2})")
_CURSOR_UP = b"\x1b[A"
# rich erases its bars from the last one up, before it draws them again.
_ERASING = re.compile(rb"\r(\x1b\[2K|\x1b\[1A)*")
_NEAR_START = 4096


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
        skipped, is_mid_line = first_start(data) if window.start and start is None else (0, False)
        answer |= {"start": window.start + skipped, "end": window.end, "is_mid_line": is_mid_line}
        if end is not None:
            following = self.service.log_window(job_id, *logs[name], end).text
            lines = earlier_lines(data[skipped:], following.encode(errors="surrogateescape"))
            return answer | {"lines": lines}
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


def earlier_lines(data: bytes, following: bytes) -> list[Line]:
    """Returns the rows of a window, to go above those that the page has for the following bytes."""
    terminal = Terminal()
    # Drawing takes time, and a window may hold nothing but earlier states of one bar.
    drawn = _OVERDRAWN.sub(b"", data) if b"\n" in data else data[data.rfind(b"\r") + 1 :]
    lines = terminal.feed(drawn)
    erasing = None if following.startswith(b"\r\n") else _ERASING.match(following)
    lines += terminal.feed(erasing[0]) if erasing else []
    # The page already shows a later state of a bar that is drawn again after this window.
    if erasing or data.endswith(_CURSOR_UP):
        return lines + terminal.above_cursor()
    if not data.endswith(b"\n"):
        terminal.break_off()
    return lines + terminal.screen()


def first_start(data: bytes) -> tuple[int, bool]:
    """Returns where to begin in a window, and whether that is in the middle of a line."""
    bars = (pattern.search(data, 0, _NEAR_START) for pattern in _BAR_STARTS)
    for match in [*bars, _LINE_START.search(data)]:
        if match and match.end() < len(data):
            return match.end(), False
    rest = _CUT_OFF.match(data)
    return rest.end() if rest and rest.end() < len(data) else 0, True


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
