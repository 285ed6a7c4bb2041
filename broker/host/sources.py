"""Copies the code in a project's folder, or takes digests that show whether it has changed."""

import base64
import hashlib
import io
import json
import math
import os
import subprocess
import zipfile
from collections.abc import Iterator
from pathlib import Path

from vramq.broker.errors import InputError
from vramq.broker.units import format_size

_LARGEST_SNAPSHOT_MB = 32
_CODE = (".py", ".sh", ".yaml", ".yml", ".toml", ".gin", ".cfg", ".ini", ".cu", ".jl", ".R")
# Each job of a sweep checks the watched files as it starts, so their number is limited.
_MOST_WATCHED = 1000


def snapshot(cwd: str) -> tuple[str, str]:
    """Returns the repository's root, and a base64 zip of the files that git does not ignore."""
    listing = _listed_by_git(cwd)
    if not listing:
        raise InputError(f"--snapshot needs git to say what to copy. Run `git init` in {cwd}.")
    root, names = listing
    sizes = {name: (root / name).stat().st_size for name in names}
    total_mb = math.ceil(sum(sizes.values()) / 2**20)
    if total_mb > _LARGEST_SNAPSHOT_MB:
        largest = ", ".join(sorted(sizes, key=sizes.__getitem__, reverse=True)[:3])
        raise InputError(
            f"The snapshot is {format_size(total_mb)}, over {_LARGEST_SNAPSHOT_MB} MiB. "
            f"Put data in .gitignore; the largest files are {largest}."
        )
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name in names:
            # The entries have no dates, so the same code gives the same zip and is stored once.
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (root / name).stat().st_mode << 16
            archive.writestr(entry, (root / name).read_bytes(), zipfile.ZIP_DEFLATED)
    return str(root), base64.b64encode(packed.getvalue()).decode()


def files_in(snapshot: str) -> Iterator[tuple[str, int, bytes]]:
    """Yields the name, read-only mode and content of each file in the snapshot."""
    with zipfile.ZipFile(io.BytesIO(base64.b64decode(snapshot))) as archive:
        for entry in archive.infolist():
            if Path(entry.filename).is_absolute() or ".." in Path(entry.filename).parts:
                raise ValueError(f"{entry.filename} lies outside the snapshot")
            yield entry.filename, (entry.external_attr >> 16) & 0o555 | 0o400, archive.read(entry)


def digests(cwd: str) -> tuple[str, str]:
    """Returns the project's root and JSON for `changed`. Outside git, subfolders are skipped."""
    root, names = _listed_by_git(cwd) or (Path(cwd), sorted(p.name for p in Path(cwd).glob("*")))
    code = sorted(
        (name for name in names if name.endswith(_CODE)), key=lambda name: name.count("/")
    )
    return str(root), json.dumps({name: _digest(root / name) for name in code[:_MOST_WATCHED]})


def changed(root: str, digests: str) -> list[str]:
    return [
        name for name, before in json.loads(digests).items() if _digest(Path(root, name)) != before
    ]


def _listed_by_git(cwd: str) -> tuple[Path, list[str]] | None:
    def git(folder: str | Path, *words: str) -> str:
        done = subprocess.run(["git", *words], cwd=folder, capture_output=True, check=True)
        return os.fsdecode(done.stdout)

    def files(folder: Path) -> list[Path]:
        listing = git(folder, "ls-files", "-zco", "--exclude-standard")
        paths = [folder / name for name in listing.split("\0") if name]
        nested = [path for path in paths if (path / ".git").exists() and not path.is_symlink()]
        return [p for p in paths if p.is_file()] + [p for each in nested for p in files(each)]

    try:
        root = Path(git(cwd, "rev-parse", "--show-toplevel").removesuffix("\n"))
        names = {str(path.relative_to(root)) for path in files(root)}
    except (OSError, subprocess.CalledProcessError):
        return None
    return root, sorted(name for name in names if name.isprintable())


def _digest(path: Path) -> str | None:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()[:16] if path.is_file() else None
    except OSError:
        return None
