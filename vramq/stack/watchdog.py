"""The watchdog, or `up` daemon, restarts any other daemon that dies. They can outlive it."""

import logging
import subprocess
import time

from vramq.broker.errors import Error
from vramq.broker.home import Home
from vramq.stack import daemons
from vramq.stack.options import StackOptions

log = logging.getLogger(__name__)

_POLL_S = 0.5
# A daemon that dies this young is started again at growing intervals, up to the longest.
_YOUNG_S = 5
_LONGEST_PAUSE_S = 4


def keep(home: Home, options: StackOptions) -> None:
    """Keeps the daemons running until SIGTERM, or until the state folder is removed."""
    children: list[subprocess.Popen[bytes]] = []
    started = dict.fromkeys(options.roles(), -float("inf"))
    pauses = dict.fromkeys(options.roles(), 0.0)
    while home.daemon_file("up", "pid").exists():
        children = [child for child in children if child.poll() is None]
        daemons.stop_unreachable_redis(home, log.warning)
        for role in daemons.ROLES:
            daemons.rotate_log(home.daemon_file(role, "log"))
        for role in options.roles():
            age = time.monotonic() - started[role]
            if age < pauses[role] or home.daemon_pid(role):
                continue
            pauses[role] = min(pauses[role] + _POLL_S, _LONGEST_PAUSE_S) if age < _YOUNG_S else 0
            started[role] = time.monotonic()
            try:
                if child := daemons.start(home, options, role, log.info):
                    log.warning("The %s was gone. Started it again as pid %d.", role, child.pid)
                    children.append(child)
            except (Error, OSError, subprocess.SubprocessError) as error:
                log.error("Cannot start the %s: %s", role, error)
        time.sleep(_POLL_S)
