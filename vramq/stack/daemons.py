"""Starts and stops daemons. Each holds the lock on its pid file for as long as it lives."""

import contextlib
import fcntl
import functools
import os
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from vramq.broker.errors import Error
from vramq.broker.host import disk
from vramq.broker.host.home import VRAMQ_COMMAND, Home
from vramq.gpu_worker.job import processes
from vramq.stack import redis_server
from vramq.stack.saved_options import DAEMON_VARIABLES, StackOptions

ROLES = ("up", "redis", "scheduler", "agent", "api", "flower")

_COMMANDS = {
    "up": "keep",
    "scheduler": "scheduler",
    "agent": "worker",
    "api": "api",
    "flower": "flower",
}
_LARGEST_LOG = 10 << 20
_STOP_TIMEOUT_S = 15
_POLL_S = 0.02
QUIET_TIMEOUT_S = 120
LONGEST_WAIT_S = 1800

# A daemon that only waits and retries uses less of a core than this.
_WORKING_SHARE = 0.02
# A daemon on a slow disk uses little CPU, so reading this many bytes counts as a second of work.
_BYTES_PER_WORK_S = 1 << 20


def start(
    home: Home, options: StackOptions, role: str, say: Callable[[str], None]
) -> subprocess.Popen[bytes] | None:
    """Starts a daemon. Returns None if it runs already, or another process is checking on it."""
    home.folder("daemons")
    if disk.is_exhausted(home.path) and not home.daemon_pid(role):
        raise Error(f"The disk under {home.path} is full. Free some space; accepted jobs are kept.")
    with open(home.daemon_file(role, "pid"), "ab", buffering=0, opener=private) as pid_file:
        try:
            fcntl.flock(pid_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return None
        pid_file.truncate(0)
        if role == "redis":
            command, cwd = redis_server.command(home, options, say), home.folder("redis")
        else:
            command, cwd = [*VRAMQ_COMMAND, _COMMANDS[role]], home.path
        if role == "up":
            # The state folder may be removed before the watchdog has read a pid file.
            command += [f"{each}={pid}" for each in ROLES if (pid := home.daemon_pid(each))]
        rotate_log(home.daemon_file(role, "log"))
        with open(home.daemon_file(role, "log"), "ab", opener=private) as log:
            return subprocess.Popen(
                command,
                cwd=cwd,
                env=_environment(home, options),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[pid_file.fileno()],
                start_new_session=True,
                umask=0o077,
                preexec_fn=functools.partial(_become_daemon, pid_file.fileno()),
            )


def _become_daemon(pid_file: int) -> None:
    # The child writes its own pid, so that it is known even if its parent dies now.
    os.write(pid_file, b"%d" % os.getpid())
    # A stack that a job started must not pass for that job's processes.
    processes.set_tag(None)


def rotate_log(path: Path) -> None:
    """Moves the end of a long log to PATH.1. The file stays, since its daemon has it open."""
    with contextlib.suppress(OSError):
        has_room = disk.room(path) > 0
        if path.stat().st_size <= (_LARGEST_LOG if has_room else disk.SMALL_BYTES):
            return
        with open(path, "r+b") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - _LARGEST_LOG))
            end = log.read()
            # Emptying the log comes first, so that it works on a full disk too.
            log.truncate(0)
        with open(f"{path}.1", "wb", opener=private) as earlier:
            kept = min(len(end), disk.room(path))
            disk.write_what_fits(earlier.fileno(), end[len(end) - kept :])


def stop(home: Home, *roles: str) -> None:
    end(*(functools.partial(home.daemon_pid, role) for role in roles))


def stop_unreachable_redis(home: Home, say: Callable[[str], None]) -> None:
    """Stops Redis if a cleaner of /tmp removed its socket, which only a restart brings back."""
    pid = home.daemon_pid("redis")
    if not pid or home.redis_socket.exists():
        return
    with contextlib.suppress(OSError):
        # The kernel still lists a removed socket. A Redis that is only starting has none yet.
        bound = Path(f"/proc/{pid}/net/unix").read_text(errors="replace").split()
        if str(home.redis_socket) in bound and not home.redis_socket.exists():
            say(f"Redis's socket {home.redis_socket} was removed. Restarting Redis.")
            end(lambda: pid if home.daemon_pid("redis") == pid else None)


def end(*lookups: Callable[[], int | None], at_once: bool = False) -> None:
    """Ends processes and waits for them. Each lookup returns a pid while its process lives."""
    for number in [signal.SIGKILL] if at_once else [signal.SIGTERM, signal.SIGKILL]:
        for pid in filter(None, (lookup() for lookup in lookups)):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
                os.kill(pid, signal.SIGCONT)
        give_up = time.monotonic() + _STOP_TIMEOUT_S
        while any(lookup() for lookup in lookups) and time.monotonic() < give_up:
            time.sleep(_POLL_S)


def last_error(home: Home, role: str) -> str:
    with home.daemon_file(role, "log").open("rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - 2000))
        lines = log.read().decode(errors="replace").strip().splitlines()
    return lines[-1].removeprefix("Error: ") if lines else "It wrote nothing."


def _environment(home: Home, options: StackOptions) -> dict[str, str]:
    # Without the token, a stack that a job started cannot pass for that job's processes.
    dropped = DAEMON_VARIABLES | {"VRAMQ_TOKEN", "VRAMQ_API_TOKEN"}
    inherited = {name: value for name, value in os.environ.items() if name not in dropped}
    return inherited | options.environment() | {"VRAMQ_HOME": str(home.path)}


def private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


class StartTimeout:
    def __init__(self, home: Home, role: str) -> None:
        self._home, self._role = home, role
        self._started = self._looked = time.monotonic()
        self._work_s = 0.0

    def check(self) -> str | None:
        """Returns a progress message if one is due. Raises an error if the daemon seems stuck."""
        now = time.monotonic()
        if now - self._looked < QUIET_TIMEOUT_S:
            return None
        work_s, waited_s = self._measure_work(), now - self._started
        if work_s - self._work_s < _WORKING_SHARE * QUIET_TIMEOUT_S or waited_s > LONGEST_WAIT_S:
            log = self._home.daemon_file(self._role, "log")
            raise Error(f"The {self._role} is not ready after {waited_s:.0f} s. See {log}.")
        self._looked, self._work_s = now, work_s
        return f"The {self._role} is still starting after {waited_s:.0f} s. Waiting for it."

    def _measure_work(self) -> float:
        total = 0.0
        pid = self._home.daemon_pid(self._role)
        if not pid:
            return total
        with contextlib.suppress(psutil.Error):
            daemon = psutil.Process(pid)
            for process in [daemon, *daemon.children(recursive=True)]:
                total += sum(process.cpu_times()[:4])
                # Some kernels keep no count of I/O.
                with contextlib.suppress(AttributeError):
                    total += process.io_counters().read_bytes / _BYTES_PER_WORK_S
        return total
