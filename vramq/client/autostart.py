"""Starts the private broker when a submission needs it."""

import subprocess
import sys

from vramq.broker.errors import BrokerError
from vramq.broker.home import Home
from vramq.broker.machine import VRAMQ_COMMAND
from vramq.broker.settings import Settings


def ensure_started(settings: Settings) -> None:
    """Does nothing when a URL is set, or when the private stack is whole."""
    home = Home(settings.home)
    if settings.url:
        return
    if home.daemon_pid("up") and home.daemon_pid("redis") and home.redis_socket.exists():
        return
    # A process of its own, so that the daemons inherit nothing from the caller's threads.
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
        raise BrokerError(problem.strip().removeprefix("Error: ") or "`vramq up` failed. Run it.")
