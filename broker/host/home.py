"""The state folder of one host, and the paths of the files in it."""

import contextlib
import fcntl
import hashlib
import os
import re
import secrets
import shlex
import socket
import stat
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from vramq.broker.errors import Error
from vramq.broker.host import disk
from vramq.broker.host.state_files import AgentRecord, Machine

# The kernel allows about 107 bytes, and Celery's URL parser allows only plain characters.
_USABLE_SOCKET_PATH = re.compile(r"[A-Za-z0-9_./-]{1,100}")

SHARED_HOME = Path("/var/lib/vramq")
"""The usual state folder of shared mode."""
RUN_FOLDER = Path("/run/vramq")
"""Root's own files in shared mode."""
SHARED_HOME_LINK = RUN_FOLDER / "home"
"""A link to the state folder of the shared queue that runs on this host."""
LAST_SHARED_HOME_LINK = Path("/etc/vramq.home")
"""The same link, but it stays while the queue is down."""
# From Python 3.11 on, -P keeps the modules in the current folder from hiding others.
_SAFE_PATH = ["-P"] if sys.version_info >= (3, 11) else []
VRAMQ_COMMAND = [sys.executable, *_SAFE_PATH, "-m", "vramq"]
"""The command that starts this installation of vramq."""


@dataclass(frozen=True)
class Home:
    path: Path

    def folder(self, *parts: str) -> Path:
        """Returns a subfolder that only this user can enter, and creates it if necessary."""
        folder = self.path.joinpath(*parts)
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            for depth in range(1, len(parts) + 1):
                self.path.joinpath(*parts[:depth]).mkdir(mode=0o700, exist_ok=True)
        except OSError as error:
            raise Error(
                f"Cannot create {folder}: {error.strerror}. Set VRAMQ_HOME to a writable folder."
            ) from None
        return folder

    def daemon_file(self, role: str, suffix: str) -> Path:
        return self.path / f"daemons/{role}.{suffix}"

    def daemon_pid(self, role: str) -> int | None:
        """Returns the daemon's pid, or None unless it is alive and so holds its pid file's lock."""
        return locked_pid(self.daemon_file(role, "pid"))

    def agent_lock(self, name: str) -> Path:
        """Returns the file that the host's agent locks, whether or not `vramq up` started it."""
        return self.path / "hosts" / name / "agent.lock"

    def has_agent(self, name: str) -> bool:
        return _read_if_locked(self.agent_lock(name)) is not None

    def save_agent_record(self, record: AgentRecord) -> None:
        write_atomically(self.agent_lock(record.name).with_suffix(".json"), record.dumps())

    def agent_records(self) -> dict[str, AgentRecord]:
        """Returns the records of this machine's running and past agents, by host name."""
        records = []
        for path in self.path.glob("hosts/*/agent.json"):
            # A record that a power cut has damaged is written again when its agent starts.
            with contextlib.suppress(ValueError):
                records.append(AgentRecord.loads(path.read_text()))
        hostnames = self._hostnames()
        return {record.name: record for record in records if record.hostname in hostnames}

    def check_is_ours(self) -> None:
        """Raises if another host uses the folder, or if it is new because the host was renamed."""
        owner = _read_text(self.path / "daemons" / "hostname")
        if owner and owner != socket.gethostname() and self._is_live():
            machine = self._machine()
            if not (machine and machine.is_running_now() and owner in machine.hostnames):
                raise Error(
                    f"{self.path} is in use by the host {owner}. Give each host its own "
                    "VRAMQ_HOME, and set VRAMQ_URL to reach another host's broker."
                )
        for home, machine in self._under_earlier_names():
            if machine.is_running_now():
                raise Error(
                    f"{_renamed(home, machine)} To start a second queue instead, run "
                    f"`mkdir -p {shlex.quote(str(self.path / 'daemons'))}`."
                )

    def earlier_queue(self) -> str | None:
        """Returns a hint about an earlier queue, if the hostname may have changed."""
        return next((_renamed(*found) for found in self._under_earlier_names()), None)

    def make_ours(self) -> None:
        self.check_is_ours()
        machine = replace(Machine.current(), hostnames=self._hostnames())
        # On a full disk, `down` must still work.
        with contextlib.suppress(Error):
            write_atomically(self.folder("daemons") / "machine.json", machine.dumps())
        write_atomically(self.folder("daemons") / "hostname", socket.gethostname())

    def secret(self, name: str) -> str:
        """Returns a random value that is made once and stored, with a copy in case of damage."""
        path = self.folder("secrets") / name
        copy_path = path.with_name(f".{name}.copy")
        value = _read_text(path)
        if value and value == _read_text(copy_path):
            return value
        with path.with_name(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            value, copy = _read_text(path), _read_text(copy_path)
            # Restore a file that was cut short. A removed or edited file is the user's choice.
            if path.exists() and copy.startswith(value):
                value = copy
            value = value or secrets.token_hex(16)
            write_atomically(path, value)
            # On a full disk, reading a secret must still work.
            with contextlib.suppress(Error):
                write_atomically(copy_path, value)
        return value

    def secret_if_made(self, name: str) -> str:
        return _read_text(self.path / "secrets" / name)

    def _is_live(self) -> bool:
        return any(self.daemon_pid(path.stem) for path in (self.path / "daemons").glob("*.pid"))

    def _machine(self) -> Machine | None:
        try:
            return Machine.loads(_read_text(self.path / "daemons" / "machine.json"))
        except ValueError:
            return None

    def _hostnames(self) -> list[str]:
        """Returns the hostnames under which this machine has used the folder, the current last."""
        machine = self._machine()
        current = socket.gethostname()
        earlier = machine.hostnames if machine and machine.may_be_this_one() else []
        return [*(name for name in earlier if name != current), current]

    def _under_earlier_names(self) -> Iterator[tuple["Home", Machine]]:
        """Yields this machine's earlier default folders, which a new hostname would hide."""
        if self.path.name != default_name() or (self.path / "daemons").exists():
            return
        for path in sorted(self.path.parent.glob("*/daemons/machine.json")):
            home = Home(path.parents[1])
            machine = home._machine()
            if machine and machine.may_be_this_one():
                yield home, machine

    @property
    def is_shared(self) -> bool:
        """Tells whether root has made this the folder of a queue in shared mode."""
        with contextlib.suppress(OSError):
            marker = self.shared_marker.lstat()
            return marker.st_uid == 0 and stat.S_ISREG(marker.st_mode)
        return False

    @property
    def belongs_to_caller(self) -> bool:
        return self.path.stat().st_uid == os.getuid()

    @property
    def shared_marker(self) -> Path:
        return self.path / "shared"

    @property
    def supervisor_socket(self) -> Path:
        """Returns where the root supervisor listens. That is not in the daemons' own folder."""
        return RUN_FOLDER / f"supervisor-{self._digest[:12]}.sock"

    @property
    def api_socket(self) -> Path:
        inside = self.path / "api.sock"
        return inside if can_be_socket(inside) else _private_folder("/tmp") / f"{self._digest}.api"

    @property
    def api_certificate(self) -> Path:
        """Returns the self-signed certificate of the API, if the admin has given no other."""
        return self.path / "api.crt"

    @property
    def redis_certificate(self) -> Path:
        return self.path / "secrets" / "redis.crt"

    @property
    def flower_address(self) -> Path:
        """Returns the file that tells a shared queue's users where its web pages are."""
        return self.path / "flower.url"

    @property
    def api_url(self) -> str:
        return f"http+unix://{self.api_socket}"

    @property
    def redis_socket(self) -> Path:
        inside = self.path / "redis" / "socket"
        return inside if can_be_socket(inside) else _private_folder("/tmp") / self._digest

    def outside(self, suffix: str) -> Path:
        """Returns a file about this folder that no copy of the folder, or of its parent, holds."""
        return _private_folder("/var/tmp") / f"{self._digest}.{suffix}"

    @property
    def _digest(self) -> str:
        return hashlib.sha256(bytes(self.path)).hexdigest()[:24]

    @property
    def redis_url(self) -> str:
        # The password is set from the start, so that a later --listen locks no client out.
        return f"unix://:{self.secret('redis')}@{self.redis_socket}"


def shared_home_of_host() -> Home | None:
    paths = SHARED_HOME_LINK, LAST_SHARED_HOME_LINK, SHARED_HOME
    homes = (Home(path.resolve()) for path in paths)
    return next((home for home in homes if home.is_shared), None)


def locked_pid(pid_file: Path) -> int | None:
    return int(_read_if_locked(pid_file) or 0) or None


def can_be_socket(path: Path) -> bool:
    return _USABLE_SOCKET_PATH.fullmatch(str(path)) is not None


def _renamed(home: Home, machine: Machine) -> str:
    return (
        f"A queue that this machine ran under the hostname {machine.hostnames[-1]} is in "
        f"{home.path}. To go on with it, set VRAMQ_HOME to that folder."
    )


def _read_text(path: Path) -> str:
    """Returns the file's text without the zeros that a power cut may leave, or "" if missing."""
    try:
        return path.read_text().partition("\0")[0]
    except (FileNotFoundError, NotADirectoryError):
        return ""


def _read_if_locked(path: Path) -> bytes | None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), open(path, "rb", 0) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return file.read()
    return None


def _private_folder(parent: str) -> Path:
    # TMPDIR and XDG_RUNTIME_DIR are not used, since they differ between logins or vanish at logout.
    folder = Path(parent, f"vramq-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise Error(f"{folder} is not private to you. Remove it, or use a shorter VRAMQ_HOME.")
    return folder


def write_atomically(path: Path, text: str) -> None:
    """Writes a private file, which holds either the old text or the new even after a power cut."""
    try:
        disk.write_if_different(path, 0o600, text.encode(), is_durable=True)
    except OSError as error:
        raise Error(
            f"Cannot write {path}: {error.strerror}. Free space or fix the folder."
        ) from None


def default_name() -> str:
    """Returns the hostname, with only the characters that a worker's or folder's name may have."""
    return re.sub(r"[^A-Za-z0-9._-]", "-", socket.gethostname()).lstrip("._-") or "host"
