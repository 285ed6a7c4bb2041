"""What a worker hands to a supervisor, and how that goes over their socket."""

import json
import socket
import struct
from collections.abc import Sequence
from typing import NamedTuple

_LENGTH = struct.Struct("!I")


class Launch(NamedTuple):
    """Everything that a supervisor needs to run one member."""

    command: list[str]
    env: dict[str, str]
    log: str
    cwd: str = "/"
    program_folder: str | None = None
    """A folder without which the command cannot start, and which may be away for a while."""
    umask: int = 0o077
    time_s: float | None = None
    grace_s: float = 0
    prepare: list[str] | None = None
    gang: bool = False
    """Whether the command waits for a `go` mark, which holds the variables for rank 0's port."""
    port_is_given: bool = False
    """Whether the job set MASTER_PORT itself, in which case the `go` mark adds no variables."""
    caller: int | None = None
    """The pid of `vramq run` for an interactive job. Its descendants count as the member's."""
    limits: dict[str, int] | None = None
    """The submitter's soft resource limits."""
    max_log_bytes: int | None = None
    notice: tuple[int, float] | None = None
    """The number of its --signal, and the seconds by which that comes before a planned stop."""
    notice_to: str | None = None
    has_launcher: bool = False
    """Whether the command is a launcher of ours, which learns of the time limit by SIGXCPU."""
    keeps_work: bool = False
    """Whether an exit after the signal counts as reaching the time limit, whatever its status."""
    wrapper: Sequence[str] = ()
    """The words that have yet to go before the command and --prepare, for a container."""
    exec_socket: str | None = None
    exec_command: Sequence[str] = ()
    """Where its owner can connect, and what is started for each connection."""

    # Only a root supervisor reads the fields below.
    owner: str = ""
    uid: int | None = None
    """The owner's uid on the host where the job was submitted."""
    allows_expired: bool = False
    """Whether it starts even if the account is past its expiry date, or is gone."""
    files: Sequence[str] = ()
    """The scratch files that the owner gets. The job cannot replace them, only write to them."""
    mem_mb: int = 0
    millicores: int = 0
    minors: list[int] | None = None
    """The minor numbers of the cards that the job may open, or None for all cards."""


def send_launch(connection: socket.socket, launch: Launch, spool: int) -> None:
    body = json.dumps(launch._asdict()).encode()
    message = _LENGTH.pack(len(body)) + body
    sent = socket.send_fds(connection, [message], [spool])
    if sent < len(message):
        connection.sendall(message[sent:])


def receive_launch(connection: socket.socket, message: bytes) -> Launch | None:
    """Reads the rest of a launch that `message` begins. Returns None if the worker has gone."""
    length = _LENGTH.size + _LENGTH.unpack_from(message)[0]
    while len(message) < length:
        more = connection.recv(length - len(message))
        if not more:
            return None
        message += more
    return Launch(**json.loads(message[_LENGTH.size :]))
