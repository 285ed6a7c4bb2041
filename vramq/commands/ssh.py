"""Reaches a job's host. That takes OpenSSH, unless it is this machine and this account."""

import base64
import contextlib
import functools
import json
import os
import select
import shlex
import shutil
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from vramq.broker.errors import Error, patiently
from vramq.broker.host import accounts
from vramq.broker.host.state_files import boot_id
from vramq.broker.model.hosts import Inventory
from vramq.commands import attach
from vramq.commands.output import note
from vramq.gpu_worker.job import processes
from vramq.service import Service
from vramq.service.models import Location

FAILED = 255
"""ssh exits with this when it has failed itself."""

_POLL_S = 0.2
_PATIENCE_S = 60
_NOTICEABLE_S = 1


def is_this_machine(host: Inventory) -> bool:
    return (host.hostname, host.boot_id) == (socket.gethostname(), boot_id())


def await_start(service: Service, job_id: int, owner: str | None, if_waiting: str) -> Location:
    tell_at: float | None = time.monotonic() + _NOTICEABLE_S
    while not (location := patiently(lambda: service.locate(job_id, owner), _PATIENCE_S)):
        if tell_at and time.monotonic() > tell_at:
            note(if_waiting)
            tell_at = None
        time.sleep(_POLL_S)
    return location


def enter(
    location: Location,
    address: str,
    command: Sequence[str],
    is_over: Callable[[], bool] = lambda: False,
) -> int:
    """Runs the command inside the job, through the socket at that address on its host.

    `is_over` tells that the job has ended in a way that leaves nothing to wait for.
    """
    attach.leave_terminal_if_in_background()
    account = accounts.find(location.account) if location.account else None
    is_ours = not account or account.pw_uid == os.getuid()
    if is_this_machine(location.host) and is_ours:
        return attach.run(address, command, is_over)
    line = shlex.join(["exec", *location.host.vramq_command, "attach", encode([address, *command])])
    with _ssh(location, ["-t" if attach.has_terminal() else "-T"], [line]) as child:
        was_over = False
        # Its last output gets one more round to arrive.
        while (status := _status_within(child, _NOTICEABLE_S)) is None:
            if was_over:
                return 1
            was_over = is_over()
    if status == FAILED:
        note(f"The command exited with {FAILED}, or else {failure(location)}")
    return processes.exit_code(status)


def _status_within(child: "subprocess.Popen[bytes]", seconds: float) -> int | None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        return child.wait(seconds)
    return None


def hang_up_with_client() -> None:
    """Has this process, which sshd started, get SIGHUP when its client goes or has gone.

    Without a terminal, sshd only closes our stdout. For a shared connection, it even lives on.
    """

    def watch() -> None:
        hangup = select.poll()
        hangup.register(1, select.POLLHUP | select.POLLERR)
        hangup.poll()
        signal.pthread_kill(main_thread, signal.SIGHUP)

    main_thread = threading.get_ident()
    threading.Thread(target=watch, daemon=True).start()


def encode(words: Sequence[str]) -> str:
    """Returns one word that no login shell changes. Each has its own rules for quotes."""
    return base64.urlsafe_b64encode(json.dumps(words).encode()).decode()


def decode(word: str) -> list[str]:
    words: list[str] = json.loads(base64.urlsafe_b64decode(word))
    return words


@contextlib.contextmanager
def tunnel(location: Location, local_port: int) -> Iterator[Callable[[], bool]]:
    """Forwards the port while the block runs. Yields a function that tells if it still does."""
    options = ["-N", "-L", f"127.0.0.1:{local_port}:localhost:{location.port}"]
    # A shared connection would keep the port after we end. LocalCommand runs once it is open.
    for setting in (
        "ControlPath=none",
        "ExitOnForwardFailure=yes",
        "ServerAliveInterval=15",
        "PermitLocalCommand=yes",
        "LocalCommand=echo",
    ):
        options += ["-o", setting]
    with _ssh(location, options, [], stdout=subprocess.PIPE) as child:
        if not (child.stdout and child.stdout.readline()):
            raise Error(failure(location))
        yield lambda: child.poll() is None


def failure(location: Location) -> str:
    return (
        f"ssh to {location.host.name} failed. Make `ssh {shlex.join(_destination(location))}` "
        "work, with an entry in ~/.ssh/config if it needs another address, port or jump host."
    )


def _destination(location: Location) -> list[str]:
    login = ["-l", location.account] if location.account else []
    return [*login, location.host.address or location.host.hostname]


@contextlib.contextmanager
def _ssh(
    location: Location, options: list[str], command: list[str], **streams: Any
) -> Iterator["subprocess.Popen[bytes]"]:
    if not shutil.which("ssh"):
        raise Error(f"Reaching {location.host.name} needs `ssh`. Install OpenSSH's client.")
    *login, host = _destination(location)
    with subprocess.Popen(
        ["ssh", "-o", "LogLevel=ERROR", *options, *login, "--", host, *command],
        preexec_fn=functools.partial(processes.end_with_parent, os.getpid(), signal.SIGTERM),
        **streams,
    ) as child:
        try:
            yield child
        finally:
            child.terminate()
