"""The folders in which a host keeps its members' spool files, logs and scratch files."""

import contextlib
import os
import re
import shutil

from vramq.broker.host import disk
from vramq.broker.host.home import Home
from vramq.gpu_worker.job.output import Output

_TOKEN = re.compile(r"[0-9]+-[0-9]+-[0-9]+-[0-9a-f]+")
_SCRATCH_KINDS = (
    "progress",
    "report",
    "call",
    "result",
    "arguments",
    "payloads",
    "pickle",
    "warm",
    "start",
    "script",
    "changes",
    "draft",
    "record",
    "exec",
)


def is_token(text: object) -> bool:
    """Returns whether the text is a member's token, and so is safe to use as a file name."""
    return isinstance(text, str) and _TOKEN.fullmatch(text) is not None


def job_id_of(token: str) -> int:
    return int(token.partition("-")[0])


class Workspace:
    """The files of one host name and one store, kept apart so that no other store ends its jobs."""

    def __init__(
        self,
        home: Home,
        host: str,
        store_uuid: str,
        max_log_bytes: int | None = None,
        log_budget: int | None = None,
    ) -> None:
        self.max_log_bytes, self.log_budget = max_log_bytes, log_budget
        self.is_shared = home.is_shared
        self.home = home
        self._parts = ("hosts", host, store_uuid[:12])
        self.path = home.path.joinpath(*self._parts)
        self._folder = str(self.path)
        self.create()

    def create(self) -> None:
        for name in ("spool", "scratch", "logs", "payloads", "owners", "uploads"):
            self.home.folder(*self._parts, name)
        if self.is_shared:
            # Owners pass through these folders to their own scratch files, but cannot list them.
            for depth in range(1, len(self._parts) + 2):
                self.home.path.joinpath(*(*self._parts, "scratch")[:depth]).chmod(0o711)
            (self.path / "uploads").chmod(0o711)

    # These return strings, since every job needs a dozen paths and a Path is slow to make.
    def spool(self, token: str) -> str:
        return f"{self._folder}/spool/{token}"

    def log(self, token: str) -> str:
        return f"{self._folder}/logs/{token}.log"

    def payload(self, name: str) -> str:
        return f"{self._folder}/payloads/{name}"

    def upload_folder(self, job: int) -> str:
        return f"{self._folder}/uploads/{job}"

    def scratch(self, token: str, kind: str) -> str:
        return f"{self._folder}/scratch/{token}.{kind}"

    def add_to_log(self, token: str, data: bytes) -> None:
        """Writes as the supervisor would, within the limits of the log and the disk."""
        with (
            contextlib.suppress(OSError),
            contextlib.closing(Output(self.log(token), self.max_log_bytes)) as output,
        ):
            os.write(output.sink, data)

    def note_owner(self, digest: str, owner: str) -> None:
        """Notes whose a payload or a snapshot is, which its name does not tell."""
        with contextlib.suppress(OSError):
            os.symlink(owner, f"{self._folder}/owners/{digest}")

    def noted_owner(self, digest: str) -> str | None:
        with contextlib.suppress(OSError):
            return os.readlink(f"{self._folder}/owners/{digest}")
        return None

    def disk_problem(self) -> str | None:
        return f"the disk under {self.home.path} is full" if disk.is_full(self._folder) else None

    def spooled_tokens(self) -> set[str]:
        try:
            return {name for name in os.listdir(self.spool("")) if is_token(name)}
        except FileNotFoundError:
            return set()

    def remove_stale_scratch(self) -> None:
        """Removes the scratch files of members that have no spool file, whatever their kind."""
        for name in os.listdir(f"{self._folder}/scratch"):
            if not exists(self.spool(name.partition(".")[0])):
                remove(f"{self._folder}/scratch/{name}")

    def clear(self, token: str) -> None:
        """Removes a member's files, except for its log."""
        for kind in _SCRATCH_KINDS:
            remove(self.scratch(token, kind))
        # The spool file goes last, so that a worker finds it and repeats an interrupted clean-up.
        remove(self.spool(token))


def exists(path: str) -> bool:
    """Checks for a file. Most of a member's files never exist, and an exception is far slower."""
    return os.access(path, os.F_OK)


def remove(path: str) -> None:
    """Removes whatever a job has put at this path."""
    if not os.access(path, os.F_OK, follow_symlinks=False):
        return
    try:
        os.unlink(path)
    except FileNotFoundError:
        pass
    except IsADirectoryError:
        shutil.rmtree(path, ignore_errors=True)


def size_of(path: str) -> int:
    try:
        return os.stat(path).st_size if exists(path) else 0
    except OSError:
        return 0


def read_end(path: str, size: int, start: int = 0) -> bytes:
    """Returns the last `size` bytes of a file, but none before `start`. A missing file is empty."""
    end = size_of(path)
    if end <= start:
        return b""
    try:
        with disk.open_regular(path) as file:
            return os.pread(file.fileno(), size, max(start, end - size))
    except OSError:
        return b""
