"""The watchdog, or `up` daemon, restarts any other daemon that dies. They can outlive it."""

import functools
import logging
import os
import subprocess
import time
from collections.abc import Mapping

from vramq.broker.errors import Error
from vramq.broker.host.home import Home
from vramq.gpu_worker.job import processes
from vramq.stack import daemons, rollback
from vramq.stack.saved_options import StackOptions

log = logging.getLogger(__name__)

_POLL_S = 0.5
# A daemon that dies this young is started again at growing intervals, up to the longest.
_YOUNG_S = 5
_LONGEST_PAUSE_S = 4


class _KnownDaemons:
    """The daemons that have held a pid file. Each is known by its pid and its start time."""

    def __init__(self, home: Home, pids: Mapping[str, int]) -> None:
        self._home = home
        self._seen: dict[str, tuple[int, int]] = {}
        for role, pid in pids.items():
            self.note(role, pid)

    def note(self, role: str, pid: int) -> None:
        if process := processes.describe_process(pid):
            self._seen[role] = pid, process.born

    def end_the_unlisted(self) -> None:
        """Ends any daemon whose pid file has been removed, since another will take its place."""
        for role in (role for role in daemons.ROLES if role != "up"):
            pid = self._home.daemon_pid(role)
            if self._live_pid(role) not in (None, pid):
                self._end(role)
            if pid:
                self.note(role, pid)

    def end_all(self) -> None:
        self._end(*self._seen)

    def _end(self, *roles: str) -> None:
        if "redis" in roles:
            # On SIGTERM, Redis removes its socket, which may be its successor's by then.
            daemons.end(functools.partial(self._live_pid, "redis"), at_once=True)
        daemons.end(*(functools.partial(self._live_pid, role) for role in roles))

    def _live_pid(self, role: str) -> int | None:
        pid, born = self._seen.get(role, (0, 0))
        process = processes.describe_process(pid)
        return pid if process and process.born == born else None


def keep(home: Home, options: StackOptions | None, pids: Mapping[str, int]) -> None:
    """Keeps the daemons running until SIGTERM. If the state folder is removed, it ends them."""
    known = _KnownDaemons(home, pids)
    if options:
        _keep_while_listed(home, options, known)
    # With their pid files gone, no `down` could find the daemons any more.
    known.end_all()


def _keep_while_listed(home: Home, options: StackOptions, known: _KnownDaemons) -> None:
    children: list[subprocess.Popen[bytes]] = []
    started = dict.fromkeys(options.roles(), -float("inf"))
    pauses = dict.fromkeys(options.roles(), 0.0)
    counter = rollback.Counter(home)
    while home.daemon_pid("up") == os.getpid():
        counter.advance()
        known.end_the_unlisted()
        children = [child for child in children if child.poll() is None]
        daemons.stop_unreachable_redis(home, log.warning)
        for role in daemons.ROLES:
            daemons.rotate_log(home.daemon_file(role, "log"))
        for role in options.roles():
            age = time.monotonic() - started[role]
            if age < pauses[role] or home.daemon_pid(role) or not home.daemon_pid("up"):
                continue
            pauses[role] = min(pauses[role] + _POLL_S, _LONGEST_PAUSE_S) if age < _YOUNG_S else 0
            started[role] = time.monotonic()
            try:
                if child := daemons.start(home, options, role, log.info):
                    log.warning("The %s was gone. Started it again as pid %d.", role, child.pid)
                    children.append(child)
                    known.note(role, child.pid)
            except (Error, OSError, subprocess.SubprocessError) as error:
                log.error("Cannot start the %s: %s", role, error)
        time.sleep(_POLL_S)
