"""The small JSON files of a state folder: whose machine it is on, its agents, and its mode."""

import contextlib
import json
import os
import socket
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import TypeAdapter
from typing_extensions import Self


@dataclass(frozen=True)
class StateFile:
    def dumps(self) -> str:
        return json.dumps(
            {name: value for name, value in asdict(self).items() if value is not None}
        )

    @classmethod
    def loads(cls, text: str) -> Self:
        """Raises ValueError if the text is damaged. Fields from a later release are ignored."""
        return TypeAdapter(cls).validate_python(json.loads(text))


@dataclass(frozen=True)
class Machine(StateFile):
    """Tells whether a state folder was last used on this machine, even under another hostname."""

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


@dataclass(frozen=True)
class AgentRecord(StateFile):
    """What `vramq down` needs to know about an agent, however the agent was started."""

    pid: int
    hostname: str
    url: str
    name: str
    identity: str
    spool: str

    def serves(self, store_uuid: str) -> bool:
        return store_uuid.startswith(Path(self.spool).parent.name)

    def jobs(self) -> int:
        """Counts the jobs that are running, or have ended and are not yet recorded."""
        return len(list(Path(self.spool).glob("*")))


@dataclass(frozen=True)
class SharedMarker(StateFile):
    """What root notes in a state folder when it gives the folder to the daemons' account."""

    daemon_uid: int
    earlier_account: str | None = None
    """The account that ran the queue in personal mode, if one did."""
