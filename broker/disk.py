"""Checks for a full disk, and opens files without blocking. It needs only the standard library."""

import errno
import os
import stat
from typing import BinaryIO

_LEAST_FREE = 64 << 20


def is_full(folder: os.PathLike[str] | str) -> bool:
    """Tells whether the disk is full or nearly so, so that work can stop before writes fail."""
    try:
        disk = os.statvfs(folder)
    except OSError:
        return False
    least = min(_LEAST_FREE, disk.f_blocks * disk.f_frsize // 50)
    return disk.f_bavail * disk.f_frsize < least or (disk.f_files > 0 and disk.f_favail < 16)


def open_regular(path: str) -> BinaryIO:
    """Opens a file for reading, unless a job has put a FIFO or a device in its place."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise OSError(errno.EINVAL, "Not a regular file", path)
    # It may be replaced between the check and the open, so the open must not block either.
    return open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))
