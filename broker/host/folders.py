"""Measures and removes a folder that a job has filled."""

import contextlib
import os
import shutil
from pathlib import Path


def size_of_tree(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                total += 512 * os.lstat(f"{parent}/{name}").st_blocks
    return total


def remove_tree(folder: Path) -> None:
    """Removes what it can, also in folders that a tool has made read-only, as Go does."""
    if folder.is_symlink():
        return
    folder.chmod(0o700)
    for parent, folders, _ in os.walk(folder):
        for path in (Path(parent, name) for name in folders):
            if not path.is_symlink():
                path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)
