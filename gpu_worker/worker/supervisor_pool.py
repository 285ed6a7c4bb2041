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

# An idle supervisor is kept this long. A longer time holds memory after a burst of jobs, and a
# shorter one makes a steady trickle of jobs start new supervisors.
_IDLE_S = 60
_PIPE_BYTES = 64 << 10


class SupervisorConnection:
    """The socket to one supervisor. It becomes readable when the member has ended."""

    def __init__(self, programs: Programs) -> None:
        script = programs.path("supervisor.py")
        self.socket, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-X", "utf8", script, programs.root],
                stdin=theirs.fileno(),
                # The supervisor outlives the worker, and must not hold its terminal or log open.
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                cwd="/",
                # The interpreter may need this variable to start. It needs no others.
                env={"LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")},
                start_new_session=True,
            )
        self.idle_since = time.monotonic()

    def last_error(self) -> str:
        """Returns what a dead supervisor wrote to stderr, which is nothing if it was killed."""
        assert self.process.stderr
        # Its socket may close a moment before it has written the last line.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        os.set_blocking(self.process.stderr.fileno(), False)
        return (self.process.stderr.read(_PIPE_BYTES) or b"").decode(errors="replace").strip()

    def close(self) -> None:
        """Closes the connection, so that the supervisor exits once it has no member."""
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
            connection = self._idle.pop() if self._idle else None
        connection = connection or SupervisorConnection(self._programs)
        try:
            supervisor.send_launch(connection.socket, launch, spool)
        except ConnectionError:
            # The supervisor has died, and `take_back` will say why.
            pass
        except OSError:
            self.dismiss(connection)
            raise
        return connection

    def take_back(self, connection: SupervisorConnection) -> None:
        """Takes back a supervisor whose socket is readable. Raises SupervisorError if it died."""
        try:
            alive = bool(connection.socket.recv(1))
        except OSError:
            alive = False
        if not alive:
            last_error = connection.last_error()
            self.dismiss(connection)
            raise SupervisorError(last_error)
        connection.idle_since = time.monotonic()
        with self._lock:
            self._idle.append(connection)

    def dismiss(self, connection: SupervisorConnection) -> None:
        connection.close()
        with self._lock:
            self._dismissed.append(connection)

    def trim(self) -> None:
        """Dismisses the supervisors that have long been idle, and reaps those that have exited."""
        with self._lock:
            stale = [each for each in self._idle if each.idle_since < time.monotonic() - _IDLE_S]
            del self._idle[: len(stale)]
            self._dismissed = [each for each in self._dismissed if each.process.poll() is None]
        for connection in stale:
            self.dismiss(connection)

    def close(self) -> None:
        # The lock is not taken, since a signal handler calls this.
        for connection in list(self._idle):
            connection.socket.close()
