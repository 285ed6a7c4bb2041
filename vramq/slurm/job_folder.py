"""The folder of $SLURM_TMPDIR, which a job has to itself on each host until it ends."""

import contextlib
import fcntl
import hashlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from vramq.broker.host.folders import remove_tree

_PREFIX = "vramq-job-"


@contextlib.contextmanager
def temporary(job: str, secret: str) -> Iterator[str]:
    """Yields the folder, whose name comes from the secret and so is the same on every host.

    A locked file beside it says that it is in use. A job that is killed cannot remove its folder,
    so each job also removes those that its owner's earlier jobs have left.
    """
    name = f"{_PREFIX}{job}-{hashlib.sha256(secret.encode()).hexdigest()[:16]}"
    # A job may have inherited TMPDIR from one that had set it to its own folder.
    folder = Path(tempfile.gettempdir().partition(f"/{_PREFIX}")[0] or "/", name)
    try:
        with _lock(folder, os.O_CREAT, fcntl.LOCK_SH):
            folder.mkdir(0o700, exist_ok=True)
            if folder.lstat().st_uid != os.getuid():
                raise PermissionError(f"{folder} belongs to another account")
            _remove_unused(folder.parent)
            yield str(folder)
    finally:
        _remove_unused(folder.parent)


@contextlib.contextmanager
def _lock(folder: Path, flags: int, kind: int) -> Iterator[None]:
    path = f"{folder}.lock"
    while True:
        with open(os.open(path, os.O_RDWR | os.O_NOFOLLOW | flags, 0o600), "rb") as file:
            fcntl.flock(file, kind)
            # Another job may have removed the file before we had locked it.
            if os.fstat(file.fileno()).st_nlink:
                yield
                return


def _remove_unused(parent: Path) -> None:
    for lock in parent.glob(f"{_PREFIX}*.lock"):
        folder = lock.with_suffix("")
        with contextlib.suppress(OSError):
            if lock.lstat().st_uid == os.getuid():
                with _lock(folder, 0, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    with contextlib.suppress(FileNotFoundError):
                        remove_tree(folder)
                    lock.unlink()
