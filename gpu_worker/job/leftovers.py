"""Ends the processes of a member whose supervisor is gone.

In shared mode the worker may not signal them, so it has this module run under the owner's account.
"""

import contextlib
import json
import os
import re
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from vramq.gpu_worker.job import processes
from vramq.gpu_worker.job.termination import Termination, Tree

_KILL_POLL_S = 0.1
_READ_BYTES = 32 << 10
MEMBER_VARIABLE = "VRAMQ_LOST_MEMBER"
"""When this module is run, this variable holds the token and the marks as JSON."""


class _Pipe:
    """The pipe of the member's output. With no reader, a job that prints as it saves would hang."""

    def __init__(self, write_to_log: Callable[[bytes], object]) -> None:
        self._write_to_log = write_to_log
        self._fd: int | None = None
        self._events = select.poll()

    def open_through(self, tree: Tree) -> None:
        for pid, fd in ((pid, fd) for pid in tree for fd in (1, 2) if self._fd is None):
            with contextlib.suppress(OSError):
                if processes.pipe_at(pid, fd) and _is_read_and_write(pid, fd):
                    self._fd = os.open(f"/proc/{pid}/fd/{fd}", os.O_RDWR | os.O_NONBLOCK)
                    self._events.register(self._fd, select.POLLIN)

    def copy_for(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while self._events.poll(max(0, until - time.monotonic()) * 1000):
            assert self._fd is not None
            with contextlib.suppress(BlockingIOError):
                self._write_to_log(os.read(self._fd, _READ_BYTES))
            if time.monotonic() > until + _KILL_POLL_S:
                return

    def close(self) -> None:
        self.copy_for(0)
        if self._fd is not None:
            os.close(self._fd)


def end(
    token: str,
    marks: Mapping[str, Any],
    closing: threading.Event,
    write_to_log: Callable[[bytes], object],
) -> bool:
    """Sends SIGTERM, and SIGKILL after the grace time. Returns False if the worker closes first."""
    known = noted_in(marks)
    pipe = _Pipe(write_to_log)

    def read_tree() -> Tree:
        nonlocal known
        tree = _find(token, known)
        known = {pid: process.born for pid, process in tree.items()}
        pipe.open_through(tree)
        return tree

    grace_s = marks.get("grace_s", 0)
    kill_at = time.monotonic() + grace_s
    termination = Termination(read_tree, marks.get("pid"), grace_s)
    with contextlib.closing(pipe):
        while time.monotonic() < kill_at and not closing.is_set():
            pause_s = termination.advance()
            if not known:
                return True
            pipe.copy_for(pause_s)
        while not closing.is_set():
            if not (tree := read_tree()):
                return True
            processes.send_signal(tree, signal.SIGKILL)
            pipe.copy_for(_KILL_POLL_S)
    return False


def noted_in(marks: Mapping[str, Any]) -> dict[int, int]:
    """Returns the start time, by pid, of each process that the supervisor noted and that lives."""
    if "pid" not in marks or marks.get("pid_space") != processes.pid_space():
        return {}
    noted = {marks["pid"]: marks["born"]} | dict(marks.get("left", []))
    found = {pid: processes.describe_process(pid) for pid in noted}
    return {pid: noted[pid] for pid, each in found.items() if each and each.born == noted[pid]}


def _is_read_and_write(pid: int, fd: int) -> bool:
    """Tells the supervisor's pipe from those of the job's own pipelines. See job/output.py."""
    flags = re.search(r"flags:\s*([0-7]+)", Path(f"/proc/{pid}/fdinfo/{fd}").read_text())
    return bool(flags and int(flags[1], 8) & os.O_ACCMODE == os.O_RDWR)


def _find(token: str, known: Mapping[int, int]) -> Tree:
    """Returns the member's processes. `known` holds start times by pid, since pids are reused."""
    table = processes.process_table()
    proven = {
        pid
        for pid, process in table.items()
        if known.get(pid) == process.born
        or processes.has_tag(pid, token)
        or processes.variable(pid, processes.TOKEN_VARIABLE) == token.encode()
    }
    # A job starts in a session of its own, so every process in these sessions descends from it.
    sessions = {table[pid].session for pid in proven} - {os.getsid(0)}
    ours = proven | {pid for pid, process in table.items() if process.session in sessions}
    return {pid: table[pid] for pid in ours | processes.descendants(table, ours)}


if __name__ == "__main__":
    lost_token, lost_marks = json.loads(os.environ[MEMBER_VARIABLE])
    end(lost_token, lost_marks, threading.Event(), sys.stdout.buffer.write)
