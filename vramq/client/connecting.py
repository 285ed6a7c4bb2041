"""Finds the broker, and starts the private one when a submission needs it."""

import subprocess
import sys

from broker import disk
from broker.errors import BrokerError
from broker.home import Home
from broker.settings import Settings
from broker.store import Store


def open_store(settings: Settings) -> Store:
    if settings.url:
        return Store(settings.url)
    home = Home(settings.home)
    home.check_is_ours()

    def fix() -> str:
        if disk.is_full(home.path):
            return f"The disk under {home.path} is full. Free some space; accepted jobs are kept."
        return home.earlier_queue() or "Start vramq on this host with `vramq up`, or set VRAMQ_URL."

    return Store(home.redis_url, fix=fix)


def ensure_started(settings: Settings) -> None:
    """Does nothing when a URL is set, or when the private stack is whole."""
    home = Home(settings.home)
    if settings.url:
        return
    if home.daemon_pid("up") and home.daemon_pid("redis") and home.redis_socket.exists():
        return
    # A process of its own, so that the daemons inherit nothing from the caller's threads.
    command = [sys.executable, "-P", "-m", "vramq", "revive", str(settings.home)]
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as starter:
        for line in starter.stdout or ():
            print(line, end="", file=sys.stderr)
        _, problem = starter.communicate()
    if starter.returncode:
        raise BrokerError(problem.strip().removeprefix("Error: ") or "`vramq up` failed. Run it.")
