"""Starts the private broker when a submission needs it."""

import subprocess
import sys

from vramq.broker.config.settings import Settings
from vramq.broker.errors import BrokerError
from vramq.broker.host.home import VRAMQ_COMMAND, Home


def _is_started(settings: Settings) -> bool:
    """Tells whether another queue is to be used, or the private stack runs."""
    home = Home(settings.home)
    if settings.url or (
        home.daemon_pid("up") and home.daemon_pid("redis") and home.redis_socket.exists()
    ):
        return True
    return settings.shared_home() is not None


def ensure_started(settings: Settings) -> None:
    if _is_started(settings):
        return
    # A new process starts the daemons, so that they inherit nothing from the caller's threads.
    command = [*VRAMQ_COMMAND, "revive", str(settings.home)]
    with subprocess.Popen(
        command,
        cwd="/",
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as starter:
        for line in starter.stdout or ():
            print(line, end="", file=sys.stderr)
        _, problem = starter.communicate()
    if starter.returncode:
        fallback = "The private broker did not start. Run `vramq up` to see why."
        raise BrokerError(problem.strip().removeprefix("Error: ") or fallback)
