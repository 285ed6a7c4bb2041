"""Where a host keeps its members' files."""

import contextlib
import os
import re
from pathlib import Path

from broker import disk
from broker.home import Home

_TOKEN = re.compile(r"[0-9]+-[0-9]+-[0-9]+-[0-9a-f]+")
_SCRATCH_KINDS = ("progress", "report", "call", "result", "resident")


def is_token(text: object) -> bool:
    """Whether the text is safe to use as a file name."""
    return isinstance(text, str) and _TOKEN.fullmatch(text) is not None


def job_id_of(token: str) -> int:
    return int(token.partition("-")[0])


class Workspace:
    """One for each host name and store, so that no store's word can end another store's jobs."""

    def __init__(self, home: Home, host: str, store_uuid: str) -> None:
        self._home = home
        self._parts = ("hosts", host, store_uuid[:12])
        self.path = home.path.joinpath(*self._parts)
        self.spools = self.path / "spool"
        self._logs = self.path / "logs"
        self.create()

    def create(self) -> None:
        for name in ("spool", "scratch", "logs"):
            self._home.folder(*self._parts, name)

    def spool(self, token: str) -> Path:
        return self.spools / token

    def log(self, token: str) -> Path:
        return self._logs / f"{token}.log"

    def scratch(self, token: str, kind: str) -> str:
        """Not a Path, since every job names a dozen, and those are slow to make."""
        return f"{self.path}/scratch/{token}.{kind}"

    def disk_problem(self) -> str | None:
        return f"the disk under {self._home.path} is full" if disk.is_full(self.path) else None

    def spooled_tokens(self) -> set[str]:
        try:
            return {name for name in os.listdir(self.spools) if is_token(name)}
        except FileNotFoundError:
            return set()

    def clear(self, token: str) -> None:
        """Removes all but the log. The spool file goes last, since it is what gets us called."""
        for path in (
            *(self.scratch(token, kind) for kind in _SCRATCH_KINDS),
            str(self.spool(token)),
        ):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)


def read_end(path: str | Path, size: int, start: int = 0) -> bytes:
    """The last `size` bytes of a file that need not exist, but none before `start`."""
    try:
        with open(path, "rb", buffering=0) as file:
            file.seek(max(start, os.fstat(file.fileno()).st_size - size))
            return file.read(size)
    except OSError:
        return b""
