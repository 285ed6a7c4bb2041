"""Checks for a full disk, and uses files without blocking. It needs only the standard library."""

import contextlib
import errno
import os
import stat
from typing import TYPE_CHECKING, BinaryIO

if TYPE_CHECKING:
    from pathlib import Path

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


def write_if_different(path: "Path", mode: int, content: bytes) -> None:
    # Supervisors import this module, and would start more slowly for importing tempfile.
    import tempfile

    with contextlib.suppress(OSError), open_regular(str(path)) as file:
        if file.read(len(content) + 1) == content:
            return
    path.parent.mkdir(parents=True, exist_ok=True)
    # The file is replaced atomically, since other jobs may be running from it or writing it too.
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".", delete=False) as draft:
        draft.write(content)
    os.chmod(draft.name, mode)
    os.replace(draft.name, path)
