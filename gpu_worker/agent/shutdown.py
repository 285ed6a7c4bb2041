"""Stops this host's jobs when its machine or container shuts down, while they can still save.

vramq's systemd units leave jobs running when they stop, so systemd would signal the jobs only at
the very end, after the file systems have been unmounted. Docker signals only a container's main
process, and kills all others when that one exits.
"""

import contextlib
import os
import subprocess
import time
from pathlib import Path

import psutil

from vramq.gpu_worker import spool
from vramq.gpu_worker.worker.variables import CONTAINER_VARIABLE

_POLL_S = 0.1
_SYSTEMCTL_TIMEOUT_S = 10
# This is added to the grace time, for SIGKILL to work and the exit status to be written.
_MARGIN_S = 10


def is_under_way() -> bool:
    """Returns whether vramq stops because its container, the system or a service manager does."""
    if CONTAINER_VARIABLE in os.environ:
        return True
    if "INVOCATION_ID" not in os.environ:
        return False
    for manager in ("--system", "--user"):
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            command = ["systemctl", manager, "is-system-running"]
            answer = subprocess.run(command, capture_output=True, timeout=_SYSTEMCTL_TIMEOUT_S)
            if answer.stdout.strip() == b"stopping":
                return True
    return False


def stop_jobs(spool_folder: Path) -> None:
    """Stops the jobs and waits for them. Each gets its grace time, and then counts as lost."""
    files = []
    grace_s = 0.0
    for path in map(str, spool_folder.glob("*")):
        marks = spool.peek(path)
        with contextlib.suppress(KeyError, psutil.Error):
            supervisor = psutil.Process(marks["supervisor"])
            # Pids are reused, so only the open spool file proves that this is the supervisor.
            if any(file.path == path for file in supervisor.open_files()):
                supervisor.terminate()
                files.append(path)
                grace_s = max(grace_s, marks["grace_s"])
    give_up = time.monotonic() + grace_s + _MARGIN_S
    while files and time.monotonic() < give_up:
        time.sleep(_POLL_S)
        files = [path for path in files if _is_running(path)]


def _is_running(spool_path: str) -> bool:
    marks = spool.peek(spool_path)
    return bool(marks) and "exit" not in marks
