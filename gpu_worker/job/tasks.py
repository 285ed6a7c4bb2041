"""Starts the tasks of a job, and connects their output. It runs as the job's owner.

A process that starts tasks must outlive them, so it blocks the signals that are meant for them.
"""

import contextlib
import errno
import os
import resource
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import NamedTuple, NoReturn, Protocol

from vramq.broker.host import limits
from vramq.gpu_worker.job import processes

BLOCKED = {
    signal.Signals[f"SIG{name}"]
    for name in ("TERM", "INT", "HUP", "QUIT", "USR1", "USR2", "ALRM", "XCPU")
}
_ENDING = (signal.SIGTERM, signal.SIGKILL, signal.SIGINT, signal.SIGHUP)
_LONGEST_LINE = 64 << 10
# A task's own children may keep its output open after it has ended.
DRAIN_S = 5
_GRACE_S = 30

is_stopping = threading.Event()
"""A process that takes the job's SIGTERM from its pending signals sets this."""


class Task(NamedTuple):
    command: Sequence[str]
    env: Mapping[str, str]
    cwd: str | None = None
    umask: int = -1
    limits: Mapping[str, int] | None = None
    """By default, a task inherits the umask and the limits."""


class Streams(NamedTuple):
    """The descriptors of a task's stdin, stdout and stderr."""

    input: int = subprocess.DEVNULL
    output: int = 1
    error: int = 2


class Process(Protocol):
    def send_signal(self, number: int, /) -> None: ...

    def wait(self) -> int:
        """Returns the exit code, or minus the number of the signal that ended the process."""


class Unstarted(NamedTuple):
    code: int

    def send_signal(self, number: int, /) -> None:
        pass

    def wait(self) -> int:
        return self.code


def block_signals() -> None:
    """Call this before any thread starts, since each thread has a mask of its own."""
    signal.pthread_sigmask(signal.SIG_BLOCK, BLOCKED | {signal.SIGCHLD})


class LocalProcess(subprocess.Popen[bytes]):
    def send_signal(self, number: int) -> None:
        """A signal that is meant to end the task goes to its descendants too."""
        is_ending = number in _ENDING and self.returncode is None
        others = processes.descendants(processes.process_table(), [self.pid]) if is_ending else ()
        super().send_signal(number)
        processes.send_signal(others, number)


def start(task: Task, streams: Streams) -> LocalProcess | Unstarted:
    """Starts a task, which is killed if the calling thread ends before it."""
    changes, parent = limits.changes_for(task.limits), os.getpid()

    def prepare_child() -> None:
        processes.end_with_parent(parent, signal.SIGKILL)
        limits.apply(changes)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    try:
        return LocalProcess(
            task.command,
            env=task.env,
            cwd=task.cwd,
            umask=task.umask,
            stdin=streams.input,
            stdout=streams.output,
            stderr=streams.error,
            preexec_fn=prepare_child,
        )
    except OSError as error:
        hint = " Check its name, its #! line, and PATH." if error.errno == errno.ENOENT else ""
        message = f"vramq cannot start {error.filename or task.command[0]}: {error.strerror}.{hint}"
        write(streams.error, os.fsencode(f"{message}\n"))
        return Unstarted(127 if error.errno == errno.ENOENT else 126)


def wait_all(
    started: Sequence[Process], *, stop_on_failure: bool, stop_after_s: float | None = None
) -> dict[int, int]:
    """Returns each one's status by its position, in the order in which they ended.

    `stop_after_s` is how long the others may go on after the first has ended.
    """
    statuses: dict[int, int] = {}
    with ThreadPoolExecutor(len(started)) as pool:
        positions = {pool.submit(each.wait): position for position, each in enumerate(started)}
        for ended in as_completed(positions):
            if stop_on_failure and ended.result() and not any(statuses.values()):
                in_background(stop, started)
            if stop_after_s and not statuses:
                in_background(stop, started, stop_after_s)
            statuses[positions[ended]] = ended.result()
    return statuses


def stop(started: Sequence[Process], delay_s: float = 0) -> None:
    time.sleep(delay_s)
    # If the whole job is being stopped, the others may be saving, and have their own grace time.
    if is_stopping.is_set() or signal.SIGTERM in signal.sigpending():
        return
    for number in (signal.SIGTERM, signal.SIGKILL):
        for process in started:
            process.send_signal(number)
        time.sleep(_GRACE_S)


def exit_like(status: int) -> NoReturn:
    """Ends this process in the way that a child with that status ended."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        signal.raise_signal(-status)
    os._exit(processes.exit_code(status))


def write(fd: int, data: bytes) -> bool:
    """Writes all of the data. Returns False if nobody reads it any more."""
    with contextlib.suppress(OSError):
        while data:
            data = data[os.write(fd, data) :]
    return not data


class Outputs:
    """Makes the descriptors to which tasks write. Each leads to a file, or labels its lines."""

    def __init__(self, log: int, *, append: bool) -> None:
        """What goes to a file goes to `log` too, where vramq looks for progress and errors."""
        self._log, self._append = log, append
        self._files: dict[str, tuple[int, subprocess.Popen[bytes]]] = {}
        self._labellers: list[tuple[int, threading.Thread]] = []

    def to_file(self, path: str) -> int:
        """Returns the descriptor for that file, and creates its folder. Raises OSError."""
        path = os.path.abspath(path)
        if path not in self._files:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "ab" if self._append else "wb"):
                pass
            source, sink = os.pipe()
            # A process of its own can go on copying while the job's last processes are ended.
            tee = [shutil.which("tee", path=os.defpath) or "tee", "-a", path]
            self._files[path] = sink, subprocess.Popen(tee, stdin=source, stdout=self._log)
            os.close(source)
        return self._files[path][0]

    def labelled(self, fd: int, label: str) -> int:
        source, sink = os.pipe()

        def copy() -> None:
            with open(source, "rb") as pipe:
                while line := pipe.readline(_LONGEST_LINE):
                    if not write(fd, label.encode() + line.removesuffix(b"\n") + b"\n"):
                        return

        self._labellers.append((sink, in_background(copy)))
        return sink

    def close(self) -> None:
        """Returns when all that the tasks wrote has been passed on."""
        _close_all(sink for sink, _ in self._labellers)
        for _, thread in self._labellers:
            thread.join(DRAIN_S)
        _close_all(sink for sink, _ in self._files.values())
        for _, tee in self._files.values():
            with contextlib.suppress(subprocess.TimeoutExpired):
                tee.wait(DRAIN_S)


def in_background(work: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


def _close_all(fds: Iterable[int]) -> None:
    for fd in fds:
        os.close(fd)
