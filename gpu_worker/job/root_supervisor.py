"""The supervisor of shared mode, which starts each job under its owner's account.

    root_supervisor.py unit      serves the connection on stdin, in a cgroup that systemd delegated
    root_supervisor.py listen    accepts connections on stdin, and forks a supervisor for each

Only the daemons' account can open the socket. The supervisor acts as that account, and takes root's
rights only to hand files to the owner, to manage the job's cgroup, to start the job and to signal
it, and to read an account's expiry date. Nothing that the owner supplied is opened, resolved or run
before the process is the owner's.
It runs from the installed package, since root must not run what the daemons' account can change.
"""

import contextlib
import errno
import os
import signal
import socket
import stat
import sys
import time
from typing import NamedTuple, NoReturn

if __name__ == "__main__":
    # The interpreter starts without site-packages, so it cannot yet find vramq.
    sys.path.append(__file__.rsplit("/", 4)[0])

from vramq.broker.host import accounts, limits
from vramq.gpu_worker.job import cgroups
from vramq.gpu_worker.job.launch import Launch
from vramq.gpu_worker.job.supervisor import ACCOUNT, Supervisor

COMMAND = [sys.executable, "-I", "-S", "-X", "utf8", __file__]
_CANNOT_START = 126


class _Start(NamedTuple):
    command: list[str]
    env: dict[bytes, bytes]
    owner: accounts.Account
    groups: list[int]
    changed_limits: limits.Changes
    places: list[str]


class RootSupervisor(Supervisor):
    def __init__(self, connection: socket.socket, subtree: cgroups.Subtree | None) -> None:
        super().__init__(connection)
        daemon = accounts.find(accounts.peer_uid(connection))
        if daemon is None or daemon.pw_uid == 0:
            sys.exit("Only the account of vramq's daemons may use the supervisor.")
        self._daemon = daemon
        self._subtree = subtree
        self._cgroup: cgroups.Cgroup | None = None
        self._start_errors = -1

    def serve(self) -> None:
        # The first line tells the worker what will be enforced.
        enforced = ["cgroup", *self._subtree.controllers] if self._subtree else []
        with contextlib.suppress(ConnectionError), self._as_daemon():
            self._connection.sendall(" ".join(enforced).encode() + b"\n")
            super().serve()

    def _answer(self, question: bytes) -> None:
        """Says whether the account of that name has expired."""
        with _as_root():
            has_expired = accounts.has_expired(os.fsdecode(question))
        self._connection.sendall(b"1" if has_expired else b"0")

    def _execute(self, command: list[str], launch: Launch, spool: int) -> dict[str, object]:
        try:
            ending = super()._execute(command, launch, spool)
            # Waiting for this pipe at the start would hang if the owner suspended the child.
            with contextlib.suppress(BlockingIOError):
                if report := os.read(self._start_errors, 1 << 16):
                    number, _, path = report.partition(b" ")
                    raise OSError(int(number), "", path)
            if self._cgroup and self._cgroup.passed_its_memory():
                ending["mem_mb"] = launch.mem_mb
            return ending
        finally:
            with contextlib.suppress(OSError):
                os.close(self._start_errors)
            if self._cgroup:
                with _as_root():
                    self._cgroup.remove()
            self._cgroup, self._start_errors = None, -1

    def _spawn(self, command: list[str], env: dict[str, str], launch: Launch, output: int) -> int:
        owner = self._owner(launch)
        for path in launch.files:
            self._hand_over(path, owner)
        # Each page that the child writes to must be copied, so the parent does what it can.
        start = _Start(
            command,
            {os.fsencode(name): os.fsencode(value) for name, value in env.items()},
            owner,
            accounts.groups_of(owner),
            limits.changes_for(launch.limits),
            _places_of(command[0], env),
        )
        with _as_root():
            # A job can open /dev/stdout only if the pipe is its own.
            os.fchown(output, owner.pw_uid, -1)
            # What `vramq exec` starts joins the cgroup of the job, and reports its own errors.
            is_leader = self._start_errors < 0
            if self._subtree and is_leader:
                amounts = launch.mem_mb, launch.millicores
                self._cgroup = self._subtree.new_cgroup(*amounts, launch.minors)
            reader, errors = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            self._start_errors = reader if is_leader else self._start_errors
            try:
                return os.fork() or self._start_job(start, launch, output, errors)
            finally:
                for fd in {reader, errors} - {self._start_errors}:
                    os.close(fd)

    def _uid_of(self, launch: Launch) -> int:
        return self._owner(launch).pw_uid

    def _owner(self, launch: Launch) -> accounts.Account:
        owner = accounts.find(launch.owner)
        is_gone = launch.uid and (owner is None or owner.pw_uid != launch.uid)
        # Only the uid of a person who has left can remove their files.
        if is_gone and launch.allows_expired and (former := accounts.former(launch.uid or 0)):
            return former
        if owner is None:
            raise OSError(errno.ENOENT, "", ACCOUNT)
        if accounts.why_not_owner(owner.pw_name, launch.uid, self._daemon.pw_uid):
            raise OSError(errno.EPERM, "", ACCOUNT)
        with _as_root():
            if accounts.has_expired(owner.pw_name) and not launch.allows_expired:
                raise OSError(errno.EKEYEXPIRED, "", ACCOUNT)
        return owner

    def _hand_over(self, path: str, owner: accounts.Account) -> None:
        """Gives a file of the daemons to the owner. The daemons can still use it, by its group.

        A folder becomes the owner's alone. Its path ends with a slash, and it must be empty.
        """
        is_folder = path.endswith("/")
        if is_folder and os.lstat(path[:-1]).st_uid != self._daemon.pw_uid:
            return
        flags = os.O_DIRECTORY if is_folder else os.O_RDWR | os.O_CREAT | os.O_NONBLOCK
        fd = os.open(path.removesuffix("/"), flags | os.O_NOFOLLOW, 0o600)
        try:
            found = os.fstat(fd)
            is_file = stat.S_ISREG(found.st_mode) or stat.S_ISFIFO(found.st_mode)
            if found.st_uid == self._daemon.pw_uid and (
                not os.listdir(fd) if is_folder else is_file
            ):
                os.fchmod(fd, 0o700 if is_folder else 0o660 | (found.st_mode & stat.S_IXUSR))
                with _as_root():
                    os.fchown(fd, owner.pw_uid, self._daemon.pw_gid)
        finally:
            os.close(fd)

    def _start_job(self, start: _Start, launch: Launch, output: int, errors: int) -> NoReturn:
        """Runs in the child. `subprocess` would enter the job's folder while it is still root."""
        culprit = ACCOUNT
        try:
            signal.set_wakeup_fd(-1)
            for number in (signal.SIGTERM, signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(number, signal.SIG_DFL)
            os.setsid()
            if self._cgroup:
                self._cgroup.enter()
            for fd, source in enumerate([os.open(os.devnull, os.O_RDONLY), output, output]):
                os.dup2(source, fd)
            os.closerange(3, errors)
            os.closerange(errors + 1, os.sysconf("SC_OPEN_MAX"))
            accounts.become(start.owner, start.groups)

            os.umask(launch.umask)
            culprit = launch.cwd
            os.chdir(culprit)
            culprit = launch.program_folder or "/"
            os.stat(culprit)
            culprit = start.command[0]
            limits.apply(start.changed_limits)
            for place in start.places:
                if os.access(place, os.X_OK):
                    with contextlib.suppress(OSError):
                        os.execve(place, start.command, start.env)
            # This search is slower, but it raises the error that tells the most.
            os.execvpe(culprit, start.command, start.env)
        except Exception as error:
            code = getattr(error, "errno", None) or errno.EINVAL
            os.write(errors, b"%d %s" % (code, os.fsencode(culprit[:4096])))
        finally:
            os._exit(_CANNOT_START)

    def _notify(self, number: int, to: str | None) -> bool:
        with _as_root():
            return super()._notify(number, to)

    def _end_tree(self, grace_s: float) -> None:
        with _as_root():
            super()._end_tree(grace_s)

    def _kill_tree(self) -> None:
        if self._cgroup:
            self._cgroup.kill()
        super()._kill_tree()

    def _sleep(self, seconds: float) -> None:
        # This writes the log, which root must not do even while it ends a job.
        with self._as_daemon():
            super()._sleep(seconds)

    def _as_daemon(self) -> contextlib.AbstractContextManager[None]:
        return accounts.acting_as(self._daemon.pw_uid, self._daemon.pw_gid)


def _places_of(program: str, env: dict[str, str]) -> list[str]:
    """Returns the paths at which the program may be. It looks at no file."""
    folders = [""] if "/" in program else os.get_exec_path(env)
    return [os.path.join(folder, program) for folder in folders]


def _as_root() -> contextlib.AbstractContextManager[None]:
    return accounts.acting_as(0, 0)


def _fork_for_each_connection(listener: socket.socket) -> None:
    """Returns only in a child, in which the connection has taken the listener's place."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        try:
            with listener.accept()[0] as connection:
                if os.fork() == 0:
                    os.dup2(connection.fileno(), listener.fileno())
                    break
        except OSError as error:
            # A job may have used up the machine's processes or memory for a while.
            print(error, file=sys.stderr)
            time.sleep(1)
    # This lets go of the lock on the listener's pid file.
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    os.setsid()


def main(mode: str) -> None:
    # The supervisor reads a job's cgroup with the rights of the daemons' account.
    os.umask(0o022)
    subtree = cgroups.Subtree.find(is_delegated=mode == "unit")
    connection = socket.socket(fileno=sys.stdin.fileno())
    if mode == "listen":
        _fork_for_each_connection(connection)
    RootSupervisor(connection, subtree).serve()


if __name__ == "__main__":
    main(sys.argv[1])
