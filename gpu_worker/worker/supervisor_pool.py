"""A worker's supervisors. They are reused, since a fresh interpreter costs more than a tiny job."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from vramq.broker.errors import Error, OutageError
from vramq.broker.host import limits
from vramq.broker.host.home import Home
from vramq.gpu_worker import spool
from vramq.gpu_worker.job.launch import Launch, send_launch
from vramq.gpu_worker.worker import outcomes
from vramq.gpu_worker.worker.programs import Programs

# An idle supervisor is kept this long. A longer time holds memory after a burst of jobs, and a
# shorter one makes a steady trickle of jobs start new supervisors.
_IDLE_S = 60
_PIPE_BYTES = 64 << 10
_GREETING_TIMEOUT_S = 60
NO_ROOT_SUPERVISOR = (
    "its root supervisor does not answer. As root, run `vramq up --shared` there, or "
    "`systemctl restart vramq-supervisor.socket`"
)
_ANSWER_TIMEOUT_S = 10
_SELF_TEST_LIMIT_S = 60


class SupervisorConnection:
    """The socket to one supervisor. It becomes readable when the member has ended."""

    def __init__(self, programs: Programs) -> None:
        script = programs.path("supervisor.py")
        self.socket, theirs = socket.socketpair()
        # While kombu reconnects, it gives every new socket of the process a timeout.
        self.socket.setblocking(True)
        theirs.setblocking(True)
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

    def has_exited(self) -> bool:
        return self.process.poll() is not None

    def close(self) -> None:
        """Closes the connection, so that the supervisor exits once it has no member."""
        assert self.process.stderr
        self.socket.close()
        self.process.stderr.close()


class RootConnection(SupervisorConnection):
    """The socket to a root supervisor, which is no child of the worker's."""

    def __init__(self, path: Path) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        greeting = b""
        with contextlib.suppress(OSError):
            self.socket.settimeout(_GREETING_TIMEOUT_S)
            self.socket.connect(str(path))
            greeting = self.socket.recv(_PIPE_BYTES)
            self.socket.settimeout(None)
        if not greeting:
            self.socket.close()
            raise Error(f"This host can start no job, since {NO_ROOT_SUPERVISOR}.")
        self.enforced = greeting.decode().strip()
        """The word `cgroup` if jobs get one, followed by the controllers that limit it."""
        self.idle_since = time.monotonic()

    def last_error(self) -> str:
        return ""

    def has_exited(self) -> bool:
        return True

    def close(self) -> None:
        self.socket.close()


class SupervisorError(Exception):
    """A supervisor died. The text is its traceback, if it left one."""


class SupervisorPool:
    def __init__(self, programs: Programs, root_socket: Path | None = None) -> None:
        """In shared mode, the supervisors come from `root_socket`."""
        self._programs = programs
        self._root_socket = root_socket
        self._lock = threading.Lock()
        self._idle: list[SupervisorConnection] = []
        self._dismissed: list[SupervisorConnection] = []

    def hand_over(self, launch: Launch, spool: int) -> SupervisorConnection:
        with self._lock:
            connection = self._idle.pop() if self._idle else None
        if connection is None and self._root_socket:
            connection = RootConnection(self._root_socket)
        connection = connection or SupervisorConnection(self._programs)
        try:
            send_launch(connection.socket, launch, spool)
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
            self._dismissed = [each for each in self._dismissed if not each.has_exited()]
        for connection in stale:
            self.dismiss(connection)

    def close(self) -> None:
        # The lock is not taken, since a signal handler calls this.
        for connection in list(self._idle):
            connection.socket.close()


_lock = threading.Lock()
# One supervisor is kept for these questions, since starting one takes far longer than an answer.
_connections: dict[Home, RootConnection] = {}


def account_has_expired(home: Home | None, name: str) -> bool:
    """Asks a root supervisor, since the daemons cannot read an account's expiry date."""
    if home is None:
        raise Error("Only a host of the shared queue can check a token. Log in on one of those.")
    with _lock:
        # The second try replaces a supervisor that has ended.
        for _ in range(2):
            with contextlib.suppress(OSError, Error):
                if home not in _connections:
                    _connections[home] = RootConnection(home.supervisor_socket)
                    _connections[home].socket.settimeout(_ANSWER_TIMEOUT_S)
                _connections[home].socket.sendall(os.fsencode(name))
                if answer := _connections[home].socket.recv(1):
                    return answer == b"1"
            if home in _connections:
                _connections.pop(home).close()
    raise OutageError(f"This host cannot check a token, since {NO_ROOT_SUPERVISOR}.")


def self_test() -> str | None:
    """Runs one process as a job, for `doctor`. Returns what went wrong, if anything."""
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(SupervisorPool(Programs(Path(folder)))) as supervisors,
        spool.SpoolFile(f"{folder}/spool") as file,
    ):
        launch = Launch(
            command=["sh", "-c", "exit 0"],
            env={"PATH": os.defpath},
            log=f"{folder}/log",
            time_s=_SELF_TEST_LIMIT_S,
            limits=limits.current(),
        )
        try:
            supervisors.take_back(supervisors.hand_over(launch, file.fd))
        except SupervisorError as error:
            return str(error).rpartition("\n")[2] or "its supervisor was killed"
        return outcomes.from_exit_mark(spool.peek(f"{folder}/spool")["exit"], "this host").reason
