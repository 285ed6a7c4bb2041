"""The code in a project's folder: a copy of it, or digests by which to tell that it changed."""

import base64
import hashlib
import io
import json
import os
import subprocess
import zipfile
from collections.abc import Iterator
from pathlib import Path

from vramq.broker.errors import InputError
from vramq.broker.units import format_size

_LARGEST_SNAPSHOT_MB = 32
_CODE = (".py", ".sh", ".yaml", ".yml", ".toml", ".gin", ".cfg", ".ini", ".cu", ".jl", ".R")
# Each job of a sweep checks these as it starts.
_MOST_WATCHED = 1000


def snapshot(cwd: str) -> tuple[str, str]:
    """The repository's root, and a zip in base64 of the files there that git does not ignore."""
    if not (listing := _listed_by_git(cwd)):
        raise InputError(f"--snapshot needs git to say what to copy. Run `git init` in {cwd}.")
    root, names = listing
    sizes = {name: (root / name).stat().st_size for name in names}
    if (total := sum(sizes.values())) > _LARGEST_SNAPSHOT_MB << 20:
        largest = ", ".join(sorted(sizes, key=sizes.__getitem__, reverse=True)[:3])
        raise InputError(
            f"The snapshot is {format_size(-(-total >> 20))}, over {_LARGEST_SNAPSHOT_MB} MiB. "
            f"Put data in .gitignore; the largest files are {largest}."
        )
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name in names:
            # With no dates, the same code is stored once.
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (root / name).stat().st_mode << 16
            archive.writestr(entry, (root / name).read_bytes(), zipfile.ZIP_DEFLATED)
    return str(root), base64.b64encode(packed.getvalue()).decode()


def files_in(snapshot: str) -> Iterator[tuple[str, int, bytes]]:
    """The name, the read-only mode and the content of each."""
    with zipfile.ZipFile(io.BytesIO(base64.b64decode(snapshot))) as archive:
        for entry in archive.infolist():
            if Path(entry.filename).is_absolute() or ".." in Path(entry.filename).parts:
                raise ValueError(f"{entry.filename} lies outside the snapshot")
            yield entry.filename, (entry.external_attr >> 16) & 0o555 | 0o400, archive.read(entry)


def digests(cwd: str) -> tuple[str, str]:
    """The project's root, and JSON for `changed`. Outside git, only the folder itself counts."""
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
        paths = [
            folder / n
            for n in git(folder, "ls-files", "-zco", "--exclude-standard").split("\0")
            if n
        ]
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
