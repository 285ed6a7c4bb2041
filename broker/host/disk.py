"""Writes files so that Redis keeps its reserve of the disk, and uses files without blocking.

Redis exits when it cannot write, so whatever grows in the state folder is written through this
module. It needs only the standard library, and the runners load it by its path.
"""

import contextlib
import errno
import mmap
import os
import stat
import time
from typing import TYPE_CHECKING, BinaryIO

if TYPE_CHECKING:
    from pathlib import Path

Place = os.PathLike[str] | str | int
"""A path on the disk, or a descriptor of a file there."""

SMALL_BYTES = 16 << 10
"""Each of a running member's few files may take this much of the reserve, as spool files do."""

_LARGEST_RESERVE = 128 << 20
_RESERVED_FILES = 64
_MOST_TRIES = 5
_NO_LIMIT = 1 << 62


class NoRoomError(OSError):
    """A write was refused, since it would have taken from the reserve."""

    def __init__(self, size: int) -> None:
        super().__init__(errno.ENOSPC, f"the disk is too full for {size:,} more bytes")

    def __str__(self) -> str:
        return str(self.strerror)


def _measure(place: Place) -> tuple[int, int]:
    """Returns the bytes that are free, and how many of them are the reserve."""
    disk = os.statvfs(place)
    # Some file systems give no size, and some no count of files.
    if not disk.f_blocks:
        return _NO_LIMIT, _LARGEST_RESERVE
    free = disk.f_bavail * disk.f_frsize
    reserve = min(_LARGEST_RESERVE, disk.f_blocks * disk.f_frsize // 10)
    if disk.f_files and disk.f_favail < _RESERVED_FILES:
        free = min(free, reserve * disk.f_favail // _RESERVED_FILES)
    return free, reserve


def room(place: Place) -> int:
    """Returns how many bytes may still be written."""
    free, reserve = _measure(place)
    return max(0, free - reserve)


def size_of(place: Place) -> int:
    disk = os.statvfs(place)
    return disk.f_blocks * disk.f_frsize or _NO_LIMIT


def reserve_of(place: Place) -> int:
    return _measure(place)[1]


def _room_to_start_jobs(reserve: int) -> int:
    return reserve // 8


def is_full(folder: Place) -> bool:
    """Tells whether there is too little room to start a job."""
    try:
        free, reserve = _measure(folder)
    except OSError:
        return False
    return free - reserve < _room_to_start_jobs(reserve)


def is_exhausted(folder: Place) -> bool:
    """Tells whether even the reserve is nearly gone, so that Redis cannot run."""
    try:
        free, reserve = _measure(folder)
    except OSError:
        return False
    return free < reserve // 16


def require_room(place: Place, size: int) -> None:
    """Raises NoRoomError unless so many bytes fit. One large file must not stop the host's jobs."""
    free, reserve = _measure(place)
    if size and size + min(size, _room_to_start_jobs(reserve)) > free - reserve:
        raise NoRoomError(size)


def write_what_fits(fd: int, data: bytes) -> int:
    """Returns how many bytes were written.

    Writers share no lock, which a job could hold for ever. So each looks at the disk again after a
    small piece, and it would take hundreds at the same instant to use up the reserve.
    """
    view, written = memoryview(data), 0
    while written < len(view):
        free, reserve = _measure(fd)
        if free <= reserve:
            break
        piece = min(free - reserve, max(mmap.PAGESIZE, reserve // 256))
        written += os.write(fd, view[written : written + piece])
    return written


def write(fd: int, data: bytes) -> None:
    """Writes all of the data, or raises NoRoomError. The caller then removes what was written."""
    if write_what_fits(fd, data) < len(data):
        raise NoRoomError(len(data))


def write_scratch(path: str, *parts: bytes) -> None:
    """Writes one of a member's scratch files. It is left empty if the parts do not fit."""
    size = sum(map(len, parts))
    with open(path, "wb") as file:
        if size <= SMALL_BYTES:
            file.writelines(parts)
            return
        for _ in range(_MOST_TRIES):
            require_room(file.fileno(), size)
            if all(write_what_fits(file.fileno(), part) == len(part) for part in parts):
                return
            # Others took the room meanwhile, and may all have given up too. After a random pause,
            # as many succeed as fit.
            os.lseek(file.fileno(), 0, os.SEEK_SET)
            os.ftruncate(file.fileno(), 0)
            time.sleep(os.urandom(1)[0] / 256)
    raise NoRoomError(size)


def used_by(fd: int) -> int:
    """Returns the bytes that a file takes on the disk, which leaves out its holes."""
    return os.fstat(fd).st_blocks * 512


def open_regular(path: str) -> BinaryIO:
    """Opens a file for reading, unless a job has put a FIFO or a device in its place."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise OSError(errno.EINVAL, "Not a regular file", path)
    # It may be replaced between the check and the open, so the open must not block either.
    return open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))


def write_if_different(
    path: "Path",
    mode: int,
    content: bytes,
    *,
    may_use_reserve: bool = True,
    is_durable: bool = False,
) -> None:
    """Replaces a file atomically. An unchanged one is left alone, which needs no free space."""
    # Supervisors import this module, and would start more slowly for importing tempfile.
    import tempfile

    with contextlib.suppress(OSError), open_regular(str(path)) as file:
        if file.read(len(content) + 1) == content:
            return
    path.parent.mkdir(parents=True, exist_ok=True)
    fd, draft = tempfile.mkstemp(dir=path.parent, prefix=".")
    try:
        with open(fd, "wb") as new:
            if may_use_reserve:
                new.write(content)
            else:
                write(fd, content)
            if is_durable:
                new.flush()
                os.fsync(fd)
        os.chmod(draft, mode)
        os.replace(draft, path)
    except OSError:
        os.unlink(draft)
        raise
    if is_durable:
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
