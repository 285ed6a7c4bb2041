"""Tells whether a state folder was last used on this machine, even if its hostname has changed."""

import contextlib
import os
import re
import socket
import sys
from dataclasses import dataclass
from pathlib import Path

from vramq.broker.state_files import StateFile

# From Python 3.11 on, -P keeps the modules in the current folder from hiding others.
_SAFE_PATH = ["-P"] if sys.version_info >= (3, 11) else []
VRAMQ_COMMAND = [sys.executable, *_SAFE_PATH, "-m", "vramq"]
"""The command that starts this installation of vramq."""


@dataclass(frozen=True)
class Machine(StateFile):
    machine_id: str
    """This id survives reboots, but machines that were cloned from one image may share it."""
    boot_id: str
    uts_namespace: str
    """The namespace tells apart containers that share a kernel."""
    hostnames: list[str]
    """The hostnames that the machine has had, with the latest last."""

    @classmethod
    def current(cls) -> "Machine":
        machine_id = ""
        with contextlib.suppress(OSError):
            machine_id = Path("/etc/machine-id").read_text().strip()
        return cls(
            machine_id=machine_id,
            boot_id=boot_id(),
            uts_namespace=os.readlink("/proc/self/ns/uts"),
            hostnames=[socket.gethostname()],
        )

    def is_running_now(self) -> bool:
        here = self.current()
        return (self.boot_id, self.uts_namespace) == (here.boot_id, here.uts_namespace)

    def may_be_this_one(self) -> bool:
        here = self.current()
        same_id = bool(self.machine_id) and self.machine_id == here.machine_id
        return same_id or self.boot_id == here.boot_id


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def default_name() -> str:
    """Returns the hostname, with only the characters that a worker's or folder's name may have."""
    return re.sub(r"[^A-Za-z0-9._-]", "-", socket.gethostname()).lstrip("._-") or "host"
