"""The socket through which `vramq exec` starts a command beside a running member.

The supervisor reads nothing from it. It checks who has connected, and starts this module as it
started the job, with the connection as its stdout: `exec_socket WRAPPER...`. The caller sends its
stdin, stdout and stderr and a `Request`, and later a byte for each signal. It gets the status.
"""

import contextlib
import fcntl
import json
import os
import signal
import socket
import subprocess
import sys
import termios
import threading
import time
from collections.abc import Iterator
from typing import TypedDict

from vramq.gpu_worker.job import processes

_SHELL = ["sh", "-c", 'exec "$(command -v "$SHELL" || command -v bash || echo sh)"']
_POLL_S = 0.1
_FOR_STARTING = ("VRAMQ_LAUNCHER", "VRAMQ_UPLOAD", "VRAMQ_RUN_SECRET")


class Request(TypedDict):
    command: list[str]
    """Without one, a shell is started."""
    terminal: str | None
    """The value of TERM, if stdin is a terminal that the command may control."""
    is_shell: bool
    """Whether it is an interactive shell. That ignores SIGTERM, so it gets SIGHUP too."""


@contextlib.contextmanager
def _short(path: str) -> Iterator[str]:
    """Yields another name for the path, which is short enough for a socket."""
    folder = os.open(os.path.dirname(path), os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{os.path.basename(path)}"
    finally:
        os.close(folder)


def listen(path: str) -> socket.socket | None:
    """Returns None if that fails, as on a full disk. The job then runs without `exec`."""
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        with _short(path) as name:
            listener.bind(name)
        os.chmod(path, 0o666)
        listener.listen()
    except OSError:
        listener.close()
        return None
    return listener


def connect(connection: socket.socket, path: str) -> None:
    with _short(path) as name:
        connection.connect(name)


def serve(connection: socket.socket, wrapper: list[str]) -> int:
    """Runs the caller's command, and returns its status."""
    _, (stdin, stdout, stderr), _, _ = socket.recv_fds(connection, 1, 3)
    reader = connection.makefile("rb")
    request: Request = json.loads(reader.readline())
    env = {name: value for name, value in os.environ.items() if name not in _FOR_STARTING}
    # The job's first process may still be unpacking its folder.
    while "VRAMQ_UPLOAD" in os.environ and not os.path.isdir(env["PWD"]):
        time.sleep(_POLL_S)
    command, terminal = request["command"] or _SHELL, request["terminal"]
    try:
        child = subprocess.Popen(
            [*wrapper, *command],
            env=env | {"TERM": terminal} if terminal else env,
            cwd=env["PWD"],
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
            preexec_fn=(lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)) if terminal else None,
        )
    except OSError as error:
        os.write(stderr, os.fsencode(f"Cannot start {error.filename}: {error.strerror}.\n"))
        connection.sendall(b"127\n")
        return 127

    def send(number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, number)
            os.killpg(child.pid, signal.SIGCONT)

    def pass_on_signals() -> None:
        with contextlib.suppress(OSError):
            while number := reader.read(1):
                send(number[0])
        send(signal.SIGHUP)

    # The supervisor's SIGTERM reaches the command too.
    signal.signal(signal.SIGTERM, lambda *_: send(signal.SIGHUP) if request["is_shell"] else None)
    threading.Thread(target=pass_on_signals, daemon=True).start()
    status = processes.exit_code(child.wait())
    with contextlib.suppress(OSError):
        connection.sendall(b"%d\n" % status)
    return status


if __name__ == "__main__":
    # A normal exit would wait for the reader, which the thread holds.
    os._exit(serve(socket.socket(fileno=os.dup(sys.stdout.fileno())), sys.argv[1:]))
