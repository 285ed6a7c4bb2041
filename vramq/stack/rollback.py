"""Notices that an older copy of the state folder was put back, and finds what has run since.

The folder holds a count, which grows while the daemons run. /var/tmp holds the same count, and a
copy of each spool file. A folder whose count is the lower one has gone back in time.
Only the watchdog uses the counts while it runs, so they need no lock.
"""

import contextlib
import json
import os
import secrets
import time
from pathlib import Path
from typing import NamedTuple

from vramq.broker.errors import Error
from vramq.broker.host import disk
from vramq.broker.host.home import Home, write_atomically
from vramq.broker.host.state_files import boot_id

WHAT_FOLLOWS = (
    "Unfinished jobs may have run since, so they are held, unless a host still runs them. Once "
    "you have joined every host again, also any that is newer than the copy, `vramq release "
    "--restored` lets them start. All tokens are revoked."
)
# The counts are not synced, so after a power cut the folder's may be behind by this much.
_UNSYNCED = 1200
# Ids skip ahead by one submission of the largest size, and by so many for each second since.
_SKIPPED_IDS = 1_000_000
_SKIPPED_IDS_PER_S = 10
_UNREADABLE = (OSError, ValueError, TypeError, Error)


class _Count(NamedTuple):
    folder: str
    """Random text that a folder and its copies share."""
    number: int
    boot_id: str
    at: int

    @classmethod
    def read(cls, path: Path) -> "_Count":
        return cls(*json.loads(path.read_bytes()))

    def write(self, path: Path, *, is_durable: bool = False) -> None:
        fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            os.pwrite(fd, json.dumps(self).encode().ljust(128), 0)
            if is_durable:
                os.fsync(fd)
        finally:
            os.close(fd)


class Counter:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._spool: dict[str, str] = {}

    def advance(self, steps: int = 1) -> None:
        """Does nothing in a folder that has gone back, which the next `up` must still notice."""
        with contextlib.suppress(*_UNREADABLE):
            if not copied_at(self._home):
                count = _Count.read(_inside(self._home))
                _write_both(self._home, count.folder, count.number + steps, is_durable=steps > 1)
                self._copy_spool(self._home.outside(f"{count.folder}.spool"))

    def _copy_spool(self, copy: Path) -> None:
        found = {}
        for path in self._home.path.glob("hosts/*/*/spool/*"):
            name = str(path.relative_to(self._home.path))
            known = self._spool.get(name, "")
            with contextlib.suppress(FileNotFoundError):
                # With its pid, a file has all that is needed to end its processes.
                found[name] = known if '"pid"' in known else path.read_text(errors="replace")
        if found:
            disk.write_if_different(copy, 0o600, json.dumps(found).encode())
        else:
            copy.unlink(missing_ok=True)
        self._spool = found


def copied_at(home: Home) -> int | None:
    """If the folder is an older copy, returns the time in ms up to which it is current."""
    with contextlib.suppress(*_UNREADABLE):
        inside = _Count.read(_inside(home))
        outside = _Count.read(home.outside(inside.folder))
        doubt = 0 if outside.boot_id == boot_id() else _UNSYNCED
        return inside.at if inside.number + doubt < outside.number else None
    return None


def why_blind(home: Home) -> str | None:
    """Returns what keeps the count from being written outside the folder."""
    try:
        home.outside("")
    except (OSError, Error) as error:
        return str(error)
    return None


def start_counting(home: Home) -> None:
    """Declares the folder to be current, and newer than any copy of it."""
    folder, number = secrets.token_hex(8), 0
    with contextlib.suppress(*_UNREADABLE):
        folder, number, *_ = _Count.read(_inside(home))
        number = max(number, _Count.read(home.outside(folder)).number)
    with contextlib.suppress(*_UNREADABLE):
        _write_both(home, folder, number + 1, is_durable=True)


def count_a_stop(home: Home) -> None:
    Counter(home).advance(_UNSYNCED + 1)


def bring_back_spool(home: Home) -> None:
    """Has the workers end what is left of every member that ran when the folder was replaced."""
    with contextlib.suppress(*_UNREADABLE):
        copy = home.outside(f"{_Count.read(_inside(home)).folder}.spool")
        for name, text in json.loads(copy.read_text()).items():
            if not (path := home.path / name).exists():
                home.folder(*Path(name).parent.parts)
                write_atomically(path, text)
    for path in home.path.glob("hosts/*/*/spool/*"):
        # A member may have started after its file was copied.
        with path.open("a") as file:
            print(json.dumps({"started": True}), file=file)


def skip_ids(home: Home, last_id: int, backup_at: int) -> int:
    """Returns an id beyond all that may have been given out, also after an earlier restore."""
    with contextlib.suppress(*_UNREADABLE):
        last_id = max(last_id, int(home.outside("id").read_text()))
    last_id += _SKIPPED_IDS + _SKIPPED_IDS_PER_S * max(0, round(time.time() - backup_at / 1000))
    with contextlib.suppress(*_UNREADABLE):
        write_atomically(home.outside("id"), str(last_id))
    return last_id


def _inside(home: Home) -> Path:
    return home.path / "daemons" / "count"


def _write_both(home: Home, folder: str, number: int, *, is_durable: bool) -> None:
    count = _Count(folder, number, boot_id(), round(1000 * time.time()))
    # The folder's comes first, so that it is never seen behind.
    count.write(_inside(home), is_durable=is_durable)
    count.write(home.outside(folder))
