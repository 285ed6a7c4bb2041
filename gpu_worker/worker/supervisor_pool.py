"""A worker's supervisors. They are reused, since a fresh interpreter costs more than a tiny job."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
import time

from vramq.gpu_worker.job import supervisor
from vramq.gpu_worker.worker.programs import Programs

# Longer holds memory after a burst of jobs; shorter makes a steady trickle start new ones.
_IDLE_S = 60
_PIPE_BYTES = 64 << 10


class SupervisorConnection:
    """The socket to one supervisor. It turns readable when the member has ended."""

    def __init__(self, programs: Programs) -> None:
        script = programs.path("supervisor.py")
        self.socket, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-X", "utf8", script, programs.root],
                stdin=theirs.fileno(),
                # It outlives the worker, and must not hold the worker's terminal or log.
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                cwd="/",
                # The interpreter may need this to start, and nothing else of ours.
                env={"LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")},
                start_new_session=True,
            )
        self.idle_since = time.monotonic()

    def last_error(self) -> str:
        """What a supervisor that has died wrote to stderr. One that was killed wrote nothing."""
        assert self.process.stderr
        # Its socket may close a moment before it has written the last line.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        os.set_blocking(self.process.stderr.fileno(), False)
        return (self.process.stderr.read(_PIPE_BYTES) or b"").decode(errors="replace").strip()

    def close(self) -> None:
        """Its supervisor exits once it has no member."""
        assert self.process.stderr
        self.socket.close()
        self.process.stderr.close()


class SupervisorError(Exception):
    """A supervisor died. The text is its traceback, if it left one."""


class SupervisorPool:
    def __init__(self, programs: Programs) -> None:
        self._programs = programs
        self._lock = threading.Lock()
        self._idle: list[SupervisorConnection] = []
        self._dismissed: list[SupervisorConnection] = []

    def hand_over(self, launch: supervisor.Launch, spool: int) -> SupervisorConnection:
        with self._lock:
            line = self._idle.pop() if self._idle else None
        line = line or SupervisorConnection(self._programs)
        try:
            supervisor.send_launch(line.socket, launch, spool)
        except ConnectionError:
            # The supervisor has died, and `take_back` will say why.
            pass
        except OSError:
            self.dismiss(line)
            raise
        return line

    def take_back(self, line: SupervisorConnection) -> None:
        """For a line that is readable. Raises SupervisorError if its supervisor died."""
        try:
            alive = bool(line.socket.recv(1))
        except OSError:
            alive = False
        if not alive:
            last_error = line.last_error()
            self.dismiss(line)
            raise SupervisorError(last_error)
        line.idle_since = time.monotonic()
        with self._lock:
            self._idle.append(line)

    def dismiss(self, line: SupervisorConnection) -> None:
        line.close()
        with self._lock:
            self._dismissed.append(line)

    def trim(self) -> None:
        """Dismisses those that were long idle, and reaps those that have exited."""
        with self._lock:
            stale = [line for line in self._idle if line.idle_since < time.monotonic() - _IDLE_S]
            del self._idle[: len(stale)]
            self._dismissed = [line for line in self._dismissed if line.process.poll() is None]
        for line in stale:
            self.dismiss(line)

    def close(self) -> None:
        # Without the lock, since a signal handler calls this.
        for line in list(self._idle):
            line.socket.close()
