"""Ends the processes of a member whose supervisor is gone.

In shared mode the worker may not signal them, so it has this module run under the owner's account.
"""

import json
import os
import signal
import threading
import time
from collections.abc import Mapping
from typing import Any

from vramq.gpu_worker import spool
from vramq.gpu_worker.job import processes
from vramq.gpu_worker.job.termination import Termination, Tree
from vramq.gpu_worker.worker.variables import TOKEN_VARIABLE

_KILL_POLL_S = 0.1
MEMBER_VARIABLE = "VRAMQ_LOST_MEMBER"
"""When this module is run, this variable holds the token and the marks as JSON."""


def end(token: str, marks: Mapping[str, Any], closing: threading.Event) -> bool:
    """Sends SIGTERM, and SIGKILL after the grace time. Returns False if the worker closes first."""
    known: dict[int, int] = {}
    if "pid" in marks and marks.get("pid_space") == spool.pid_space():
        known = {marks["pid"]: marks["born"]} | dict(marks.get("left", []))

    def read_tree() -> Tree:
        nonlocal known
        tree = _find(token, known)
        known = {pid: process.born for pid, process in tree.items()}
        return tree

    grace_s = marks.get("grace_s", 0)
    kill_at = time.monotonic() + grace_s
    termination = Termination(read_tree, marks.get("pid"), grace_s)
    while time.monotonic() < kill_at:
        pause_s = termination.advance()
        if not known:
            return True
        if closing.wait(pause_s):
            return False
    while tree := read_tree():
        processes.send_signal(tree, signal.SIGKILL)
        if closing.wait(_KILL_POLL_S):
            return False
    return True


def _find(token: str, known: Mapping[int, int]) -> Tree:
    """Returns the member's processes. `known` holds start times by pid, since pids are reused."""
    table = processes.process_table()
    proven = {
        pid
        for pid, process in table.items()
        if known.get(pid) == process.born
        or processes.variable(pid, TOKEN_VARIABLE) == token.encode()
    }
    # A job starts in a session of its own, so every process in these sessions descends from it.
    sessions = {table[pid].session for pid in proven} - {os.getsid(0)}
    ours = proven | {pid for pid, process in table.items() if process.session in sessions}
    return {pid: table[pid] for pid in ours | processes.descendants(table, ours)}


if __name__ == "__main__":
    lost_token, lost_marks = json.loads(os.environ[MEMBER_VARIABLE])
    end(lost_token, lost_marks, threading.Event())
