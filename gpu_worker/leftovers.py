"""Ends the processes of a member whose supervisor is gone."""

import os
import signal
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gpu_worker import spool
from gpu_worker.launch import TOKEN_VARIABLE
from gpu_worker.supervisor import Process, descendants, process_table, send_signal

_POLL_S = 0.1


def end(token: str, marks: Mapping[str, Any], closing: threading.Event) -> bool:
    """SIGTERM, then SIGKILL after the job's grace time. True once none is left."""
    known: dict[int, int] = {}
    if "pid" in marks and marks.get("pid_space") == spool.pid_space():
        known = {marks["pid"]: marks["born"]} | dict(marks.get("left", []))
    kill_at = time.monotonic() + marks.get("grace_s", 0)
    warned = False
    while known := _find(token, known):
        if time.monotonic() >= kill_at:
            send_signal(known, signal.SIGKILL)
        elif not warned:
            send_signal(known, signal.SIGTERM)
            warned = True
        if closing.wait(_POLL_S):
            return False
    return True


def _find(token: str, known: Mapping[int, int]) -> dict[int, int]:
    """Birth times by pid. Pids are reused, so a process counts only through proof."""
    table = process_table()
    proven = {pid for pid, process in table.items() if _is_proven(pid, process, token, known)}
    # A job starts in a session of its own, so all in its sessions descend from it.
    sessions = {table[pid].session for pid in proven} - {os.getsid(0)}
    ours = proven | {pid for pid, process in table.items() if process.session in sessions}
    return {pid: table[pid].born for pid in ours | descendants(table, ours)}


def _is_proven(pid: int, process: Process, token: str, known: Mapping[int, int]) -> bool:
    if known.get(pid) == process.born:
        return True
    try:
        variables = Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
    except OSError:
        return False
    return f"{TOKEN_VARIABLE}={token}".encode() in variables
