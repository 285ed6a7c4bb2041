"""Packs a project's folder for --snapshot or --upload, or takes digests of its code."""

import base64
import hashlib
import io
import json
import math
import os
import stat
import subprocess
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO

from vramq.broker.errors import InputError
from vramq.broker.text import printable
from vramq.broker.units import format_size

CHUNK_BYTES = 1 << 20
LARGEST_UPLOAD_MB = 2048

_LARGEST_SNAPSHOT_MB = 32
_LARGEST_COMPRESSED = 32 << 20
_REBUILT = (".git", "__pycache__", ".pixi")
_OF_ENVIRONMENTS = ("pyvenv.cfg", "conda-meta")
_CODE = (".py", ".sh", ".yaml", ".yml", ".toml", ".gin", ".cfg", ".ini", ".cu", ".jl", ".R")
# Each job of a sweep checks the watched files as it starts, so their number is limited.
_MOST_WATCHED = 1000


def snapshot(cwd: str) -> tuple[str, str]:
    """Returns the repository's root, and a base64 zip of the files that git does not ignore."""
    listing = _in_repository(cwd)
    if not listing:
        raise InputError(f"--snapshot needs git to say what to copy. Run `git init` in {cwd}.")
    root, names = listing
    check_size("snapshot", root, names, _LARGEST_SNAPSHOT_MB)
    packed = io.BytesIO()
    pack(root, names, packed)
    return str(root), base64.b64encode(packed.getvalue()).decode()


def check_size(what: str, root: Path, names: list[str], most_mb: int) -> int:
    """Returns the bytes that the files hold."""
    sizes = {name: (root / name).stat().st_size for name in names}
    total_mb = math.ceil(sum(sizes.values()) / 2**20)
    if total_mb > most_mb:
        largest = printable(", ".join(sorted(sizes, key=sizes.__getitem__, reverse=True)[:3]))
        raise InputError(
            f"The {what} is {total_mb:,} MiB, over {format_size(most_mb)}. "
            f"Put data in .gitignore; the largest files are {largest}."
        )
    return sum(sizes.values())


def pack(
    root: Path,
    names: list[str],
    file: IO[bytes],
    links: Mapping[str, str] | None = None,
    advance: Callable[[int], object] = lambda _: None,
) -> None:
    """Writes a zip of the files, and of the links with their targets."""
    with zipfile.ZipFile(file, "w") as archive:
        for name in names:
            # The entries have no dates, so the same code gives the same zip and is stored once.
            entry, about = zipfile.ZipInfo(name), (root / name).stat()
            entry.external_attr, entry.file_size = about.st_mode << 16, about.st_size
            # A large file is mostly weights or images, which would take long and shrink little.
            is_small = about.st_size < _LARGEST_COMPRESSED
            entry.compress_type = zipfile.ZIP_DEFLATED if is_small else zipfile.ZIP_STORED
            with (root / name).open("rb") as source, archive.open(entry, "w") as packed:
                while data := source.read(CHUNK_BYTES):
                    advance(packed.write(data))
        for name, target in (links or {}).items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (stat.S_IFLNK | 0o777) << 16
            archive.writestr(entry, os.fsencode(target))


def entries(archive: zipfile.ZipFile) -> Iterator[tuple[zipfile.ZipInfo, int]]:
    """Yields each entry with its mode. Raises ValueError for a name that leads outside."""
    for entry in archive.infolist():
        if not is_inside(entry.filename):
            raise ValueError(f"{entry.filename} lies outside the folder")
        yield entry, entry.external_attr >> 16


def is_inside(name: str) -> bool:
    return bool(Path(name).parts) and not Path(name).is_absolute() and ".." not in Path(name).parts


def stays_inside(root: Path, path: Path) -> bool:
    """Tells whether the path is within the folder once all links are followed."""
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(root))


def is_rebuilt(folder: Path) -> bool:
    """Tells whether the folder belongs to one machine, where a tool makes it again."""
    return folder.name in _REBUILT or any(os.path.lexists(folder / n) for n in _OF_ENVIRONMENTS)


def files_in(snapshot: str) -> Iterator[tuple[str, int, bytes]]:
    """Yields the name, read-only mode and content of each file in the snapshot."""
    with zipfile.ZipFile(io.BytesIO(base64.b64decode(snapshot))) as archive:
        for entry, mode in entries(archive):
            yield entry.filename, mode & 0o555 | 0o400, archive.read(entry)


def digests(cwd: str) -> tuple[str, str]:
    """Returns the project's root and JSON for `changed`. Outside git, subfolders are skipped."""
    root, names = _in_repository(cwd) or (Path(cwd), sorted(p.name for p in Path(cwd).glob("*")))
    code = sorted(
        (name for name in names if name.endswith(_CODE)), key=lambda name: name.count("/")
    )
    return str(root), json.dumps({name: _digest(root / name) for name in code[:_MOST_WATCHED]})


def changed(root: str, digests: str) -> list[str]:
    return [
        name for name, before in json.loads(digests).items() if _digest(Path(root, name)) != before
    ]


def listed_by_git(folder: Path) -> list[Path]:
    """Returns the files and links under the folder that git does not ignore, if git knows it."""
    listing = _git(folder, "ls-files", "-zco", "--exclude-standard")
    paths = [folder / name for name in listing.split("\0") if name]
    nested = [path for path in paths if (path / ".git").exists() and not path.is_symlink()]
    found = [path for path in paths if path.is_file() or path.is_symlink()]
    return found + [path for each in nested for path in listed_by_git(each)]


def _in_repository(cwd: str) -> tuple[Path, list[str]] | None:
    """Returns the root of the folder's repository, and the names of its files."""
    if not (top := _git(Path(cwd), "rev-parse", "--show-toplevel").removesuffix("\n")):
        return None
    names = {str(path.relative_to(top)) for path in listed_by_git(Path(top)) if path.is_file()}
    return Path(top), sorted(name for name in names if name.isprintable())


def _git(folder: Path, *words: str) -> str:
    """Returns nothing if there is no git, or no repository."""
    try:
        done = subprocess.run(["git", *words], cwd=folder, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return ""
    return os.fsdecode(done.stdout)


def _digest(path: Path) -> str | None:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()[:16] if path.is_file() else None
    except OSError:
        return None
