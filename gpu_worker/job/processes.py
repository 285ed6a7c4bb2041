"""Reads the process table from /proc, and sends signals. It uses only the standard library."""

import contextlib
import ctypes
import functools
import os
import resource
import signal
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, NoReturn

TOKEN_VARIABLE = "VRAMQ_TOKEN"

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_RLIMIT_LOCKS = 10
_LIBC = ctypes.CDLL(None)
# The kernel's flags for a process, from linux/sched.h.
_PF_EXITING = 0x04
_PF_FORKNOEXEC = 0x40


class Process(NamedTuple):
    parent: int
    session: int
    born: int
    """The start time, in clock ticks since boot. Pids are reused, but pid and `born` are unique."""
    cpu_ticks: int
    """The CPU time of the process and of the children that it has reaped."""
    is_fork: bool
    """Whether the process was forked and has not started another program since."""
    is_exiting: bool
    handled_signals: int
    """A mask, whose lowest bit is for signal 1."""
    is_suspended: bool = False

    def handles(self, number: int) -> bool:
        return bool(self.handled_signals & (1 << (number - 1)))

    @property
    def handles_sigterm(self) -> bool:
        return self.handles(signal.SIGTERM)


def describe_process(pid: int) -> Process | None:
    """Returns None if the process is gone, or is a zombie with no threads left."""
    fields = _read(pid, "stat").rpartition(b")")[2].split()
    # A zombie leader may have threads that still run.
    if not fields or (fields[0] == b"Z" and fields[17] == b"1"):
        return None
    flags, handled_signals = int(fields[6]), int(fields[31])
    return Process(
        parent=int(fields[1]),
        session=int(fields[3]),
        born=int(fields[19]),
        cpu_ticks=sum(map(int, fields[11:15])),
        is_fork=bool(flags & _PF_FORKNOEXEC),
        is_exiting=bool(flags & _PF_EXITING),
        handled_signals=handled_signals,
        is_suspended=fields[0] == b"T",
    )


def process_table() -> dict[int, Process]:
    table = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        if process := describe_process(pid):
            table[pid] = process
    return table


def descendants(table: Mapping[int, Process], roots: Iterable[int]) -> set[int]:
    found: set[int] = set()
    parents = set(roots)
    while parents:
        parents = {pid for pid, process in table.items() if process.parent in parents} - found
        found |= parents
    return found


def own_descendants() -> dict[int, Process]:
    table = process_table()
    return {pid: table[pid] for pid in descendants(table, [os.getpid()])}


def arguments(pid: int) -> list[bytes]:
    return _read(pid, "cmdline").split(b"\0")


def variable(pid: int, name: str) -> bytes | None:
    """Returns a variable of the environment with which the process was started."""
    entries = (entry.partition(b"=") for entry in _read(pid, "environ").split(b"\0"))
    return next((value for key, _, value in entries if key == name.encode()), None)


@contextlib.contextmanager
def tagging_children(token: str | None) -> Iterator[None]:
    """Tags the processes that are started meanwhile, and all their descendants, as a member's.

    The tag is the limit on file locks, which Linux no longer enforces. A daemon keeps it when it
    leaves its session, empties its environment, sets its title and closes its files.
    """
    set_tag(token)
    try:
        yield
    finally:
        set_tag(None)


def set_tag(token: str | None) -> None:
    hard = resource.getrlimit(_RLIMIT_LOCKS)[1]
    if hard == resource.RLIM_INFINITY:
        resource.setrlimit(_RLIMIT_LOCKS, (_tag(token) if token else hard, hard))


def has_tag(pid: int, token: str) -> bool:
    """Tells whether a process has the member's tag. Another account's process never counts."""
    with contextlib.suppress(OSError):
        return resource.prlimit(pid, _RLIMIT_LOCKS)[0] == _tag(token)
    return False


def _tag(token: str) -> int:
    return int.from_bytes(token.encode(), "big") % (2**61 - 1)


def program(pid: int) -> str:
    """Returns the file name of the process's executable. For a script, that is the interpreter."""
    return os.path.basename(_link(pid, "exe"))


def pipe_at(pid: int, fd: int) -> str | None:
    """Returns a name that both ends of a pipe share, or None if the descriptor is not a pipe."""
    target = _link(pid, f"fd/{fd}")
    return target if target.startswith("pipe:") else None


def send_signal(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)
            # A suspended process would sleep through its grace time.
            if number != signal.SIGSTOP and not _would_notice_sigcont(pid):
                os.kill(pid, signal.SIGCONT)


def _would_notice_sigcont(pid: int) -> bool:
    """If two signals come at once, another thread may take both, while Python's own sleeps on."""
    process = describe_process(pid)
    return bool(process and process.handles(signal.SIGCONT) and not process.is_suspended)


def exit_code(status: int) -> int:
    """Returns what a shell gives for a status, which is negative if a signal ended the process."""
    return 128 - status if status < 0 else status


def replace_with(command: Sequence[str], env: Mapping[str, str]) -> NoReturn:
    """Becomes the command, or exits as a shell would."""
    # Python ignores these signals, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), env)
    except OSError as error:
        print(f"vramq cannot start {command[0]}: {error.strerror}.", file=sys.stderr)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)


def end_with_parent(parent: int, number: int) -> None:
    """Has this process get the signal when its parent ends, or exit if it has ended already."""
    _LIBC.prctl(_PR_SET_PDEATHSIG, int(number), 0, 0, 0)
    if os.getppid() != parent:
        os._exit(128 + number)


def adopt_orphans() -> None:
    """Makes orphaned descendants children of this process, so that it can find them all."""
    _LIBC.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _read(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def _link(pid: int, name: str) -> str:
    try:
        return os.readlink(f"/proc/{pid}/{name}")
    except OSError:
        return ""


@functools.cache
def pid_space() -> str:
    """Returns a name for this boot and pid namespace. A recorded pid is valid only within them."""
    with open("/proc/sys/kernel/random/boot_id") as boot_id:
        return f"{boot_id.read().strip()} {os.readlink('/proc/self/ns/pid')}"
