"""Connects this terminal to a command that starts inside a job on this host.

gpu_worker/job/exec_socket.py is the other end.
"""

import contextlib
import fcntl
import json
import os
import signal
import socket
import termios
import time
import tty
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import wait

from vramq.broker.errors import Error
from vramq.broker.host import accounts
from vramq.commands.terminal import is_bare_shell
from vramq.gpu_worker.job import exec_socket

ABSTRACT = "@"
"""An address that starts with this is an abstract socket, and any other is a path."""

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_CHUNK_BYTES = 1 << 16
_POLL_S = 0.05
# A job counts as running a moment before it listens. An upload may have to be unpacked first.
_PATIENCE_S = {"path": 10, "abstract": 120}


class GoneError(Error):
    def __init__(self) -> None:
        super().__init__("The job has ended, or runs under another account. See `vramq ls`.")


def has_terminal() -> bool:
    return os.isatty(0) and os.isatty(1)


def leave_terminal_if_in_background() -> None:
    """After `&`, a command that touches the terminal is stopped, so it gets no input."""
    with contextlib.suppress(OSError):
        if os.tcgetpgrp(0) != os.getpgrp():
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)


def run(address: str, command: Sequence[str], is_over: Callable[[], bool] = lambda: False) -> int:
    """Returns the command's exit status. Without a command, it starts a shell."""
    request = exec_socket.Request(
        command=[*command],
        terminal=os.environ.get("TERM", "dumb") if has_terminal() else None,
        is_shell=not command or is_bare_shell(command),
    )
    with _connect(address, is_over) as connection:
        try:
            if request["terminal"]:
                _in_new_terminal(connection, request)
            else:
                _send(connection, request, [0, 1, 2])
            status = connection.makefile().readline()
        except ConnectionError:
            status = ""
    if not status:
        raise GoneError
    return int(status)


def _connect(address: str, is_over: Callable[[], bool]) -> socket.socket:
    is_abstract = address.startswith(ABSTRACT)
    give_up_at = time.monotonic() + _PATIENCE_S["abstract" if is_abstract else "path"]
    connection = socket.socket(socket.AF_UNIX)
    while time.monotonic() < give_up_at and not is_over():
        with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
            if not is_abstract:
                exec_socket.connect(connection, address)
                return connection
            connection.connect(f"\0{address.removeprefix(ABSTRACT)}")
            # Anyone can take an abstract name, and must not get this terminal by it.
            if accounts.peer_uid(connection) == os.getuid():
                return connection
            break
        time.sleep(_POLL_S)
    connection.close()
    raise GoneError


def _send(connection: socket.socket, request: exec_socket.Request, streams: list[int]) -> None:
    socket.send_fds(connection, [b"\0"], streams)
    connection.sendall(json.dumps(request).encode() + b"\n")

    def pass_on(number: int, _: object) -> None:
        with contextlib.suppress(OSError):
            connection.send(bytes([number]))

    for number in _SIGNALS:
        signal.signal(number, pass_on)


def _in_new_terminal(connection: socket.socket, request: exec_socket.Request) -> None:
    """Gives the command a terminal of its own, since only one session can control ours."""
    ours, theirs = os.openpty()

    def resize(*_: object) -> None:
        fcntl.ioctl(ours, termios.TIOCSWINSZ, fcntl.ioctl(1, termios.TIOCGWINSZ, bytes(8)))

    termios.tcsetattr(theirs, termios.TCSANOW, termios.tcgetattr(0))
    resize()
    signal.signal(signal.SIGWINCH, resize)
    _send(connection, request, [theirs, theirs, theirs if os.isatty(2) else 2])
    os.set_blocking(ours, False)
    with _raw(0):
        _copy(connection, ours)


def _copy(connection: socket.socket, terminal: int) -> None:
    """Copies keys and output until the command has ended. A long paste waits for the command."""
    keys = b""
    while True:
        ready = wait([terminal, connection, *([] if keys else [0])], _POLL_S if keys else None)
        if 0 in ready and not (keys := _read(0)):
            raise ConnectionError
        with contextlib.suppress(BlockingIOError):
            keys = keys[os.write(terminal, keys) :]
        # What the command printed last may still be on its way when its status is there.
        for _ in range(64 if connection in ready else 1):
            if not (output := _read(terminal)):
                break
            while output:
                output = output[os.write(1, output) :]
        if connection in ready:
            return


def _read(fd: int) -> bytes:
    try:
        return os.read(fd, _CHUNK_BYTES)
    except OSError:
        return b""


@contextlib.contextmanager
def _raw(fd: int) -> Iterator[None]:
    before = termios.tcgetattr(fd)
    tty.setraw(fd, termios.TCSANOW)
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):
            termios.tcsetattr(fd, termios.TCSADRAIN, before)
