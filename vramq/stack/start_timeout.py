"""Decides how long `up` waits for a daemon. It waits longer while the daemon is seen to work."""

import contextlib
import time

import psutil

from vramq.broker.errors import Error
from vramq.broker.home import Home

QUIET_TIMEOUT_S = 120
LONGEST_WAIT_S = 1800

# A daemon that only waits and retries uses less of a core than this.
_WORKING_SHARE = 0.02
# A daemon on a slow disk uses little CPU, so reading this many bytes counts as a second of work.
_BYTES_PER_WORK_S = 1 << 20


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
