"""Works on the folders of uploaded jobs, as their owner. Only the owner may be able to read them.

    uploads enter FOLDER FROM COMMAND  unpacks the upload if need be, and becomes the command
    uploads outputs FIFO FOLDER PATHS  writes a list of the files that the job wrote, and then those
    uploads sizes FIFO FOLDER...       writes the bytes that each takes
    uploads empty FIFO FOLDER          removes all that is in it

A job's folder holds `work`, in which it runs, and `unpacked.json`, which tells what was uploaded.
"""

import contextlib
import hashlib
import json
import os
import shutil
import stat
import sys
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NoReturn

from vramq.broker.host import disk, folders, sources
from vramq.broker.units import format_bytes
from vramq.gpu_worker.job import processes

ZIP_VARIABLE = "VRAMQ_UPLOAD"
"""The path of the zip file is no argument, since whoever knows it can read the file."""
WORK = "work"

_NOTE = "unpacked.json"
_LARGEST = sources.LARGEST_UPLOAD_MB << 20


def enter(folder: Path, origin: str, command: list[str]) -> NoReturn:
    source = os.environ.pop(ZIP_VARIABLE)
    try:
        if not (folder / WORK).is_dir():
            _unpack(source, folder)
        os.chdir(folder / WORK)
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        shutil.rmtree(folder / "draft", ignore_errors=True)
        print(f"vramq cannot unpack the upload: {error}", file=sys.stderr)
        sys.exit(126)

    def in_copy(path: str) -> str:
        """A full path into the folder that was sent must not lead to its live files."""
        if not Path(path).is_relative_to(origin):
            return path
        copy = folder / WORK / Path(path).relative_to(origin)
        return str(copy) if os.path.lexists(copy) else path

    for name in os.environ.keys() & {"PATH", "PYTHONPATH"}:
        os.environ[name] = os.pathsep.join(map(in_copy, os.environ[name].split(os.pathsep)))
    processes.replace_with([*map(in_copy, command)], os.environ)


def _unpack(source: str, folder: Path) -> None:
    draft = folder / "draft"
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    # Every file gets this time, so one that has another has been written since.
    stamp = int(time.time()) - 2
    with zipfile.ZipFile(source) as archive:
        entries = [*sources.entries(archive)]
        if (size := sum(entry.file_size for entry, _ in entries)) > _LARGEST:
            raise ValueError(f"it holds {format_bytes(size)}")
        disk.require_room(folder, size)
        # Links come last, so that no file is written through one.
        for entry, mode in sorted(entries, key=lambda pair: stat.S_ISLNK(pair[1])):
            path = draft / entry.filename
            if not sources.stays_inside(draft, path.parent):
                raise ValueError(f"{entry.filename} lies outside the folder")
            path.parent.mkdir(parents=True, exist_ok=True)
            with archive.open(entry) as packed:
                if stat.S_ISLNK(mode):
                    os.symlink(packed.read(4096), path)
                else:
                    _write(packed, path, mode & 0o777 | 0o600)
            os.utime(path, (stamp, stamp), follow_symlinks=False)
    for name in (entry.filename for entry, mode in entries if stat.S_ISLNK(mode)):
        if not sources.stays_inside(draft, draft / name):
            raise ValueError(f"{name} leads outside the folder")
    names = [entry.filename for entry, _ in entries]
    (folder / _NOTE).write_text(json.dumps({"stamp": stamp, "names": names}))
    draft.rename(folder / WORK)


def _write(source: IO[bytes], path: Path, mode: int) -> None:
    with open(path, "xb", buffering=0) as file:
        os.fchmod(file.fileno(), mode)
        while data := source.read(sources.CHUNK_BYTES):
            disk.write(file.fileno(), data)


def outputs(out: IO[bytes], folder: Path, paths: list[str]) -> None:
    """After the list, each file comes as a line with its size, its bytes, and a line of fault."""
    try:
        files = [*_written(folder, paths)]
    except (OSError, ValueError) as error:
        _write_line(out, {"error": str(error)})
        return
    _write_line(out, {"files": files})
    for each in (each for each in files if "link" not in each):
        try:
            file = disk.open_regular(str(folder / WORK / each["name"]))
        except OSError:
            _write_line(out, 0)
            _write_line(out, "unreadable")
            continue
        with file:
            _write_line(out, None if _send(file, out) else "changing")


def _write_line(out: IO[bytes], value: object) -> None:
    out.write(json.dumps(value).encode() + b"\n")


def _send(file: IO[bytes], out: IO[bytes]) -> bool:
    """Returns False if the job has written over the file meanwhile. It may append to it."""
    before, sent = os.fstat(file.fileno()), hashlib.sha256()
    _write_line(out, before.st_size)
    for data in _chunks(file, before.st_size):
        sent.update(data)
        out.write(data)
    after = os.fstat(file.fileno())
    if (after.st_ctime_ns, after.st_size) == (before.st_ctime_ns, before.st_size):
        return True
    again = hashlib.sha256()
    for data in _chunks(file, before.st_size):
        again.update(data)
    return after.st_size >= before.st_size and again.digest() == sent.digest()


def _chunks(file: IO[bytes], size: int) -> Iterator[bytes]:
    """Yields exactly so many bytes, with zeros for any that the file has lost."""
    for offset in range(0, size, sources.CHUNK_BYTES):
        wanted = min(size - offset, sources.CHUNK_BYTES)
        yield os.pread(file.fileno(), wanted, offset).ljust(wanted, b"\0")


def _written(folder: Path, paths: list[str]) -> Iterator[dict[str, Any]]:
    """Describes the files and links under those paths that are new, or have changed."""
    work = folder / WORK
    if not work.is_dir():
        raise ValueError("the job's folder is not there, or not unpacked yet")
    note = json.loads((folder / _NOTE).read_text())
    uploaded, found = set(note["names"]), set[Path]()
    for given in paths or ["."]:
        start = work / given
        is_plain = start == work or sources.is_inside(given)
        if not (is_plain and sources.stays_inside(work, start)):
            raise ValueError(f"{given} lies outside the job's folder")
        if not os.path.lexists(start):
            raise ValueError(f"the job's folder has no {given}")
        found.update(_under(start))
        # A link that is named, such as `latest`, is of no use without what it leads to.
        if start.is_symlink() and start.exists():
            found.update(_under(work / start.resolve().relative_to(work.resolve())))
    for path in sorted(found):
        name = str(path.relative_to(work))
        with contextlib.suppress(FileNotFoundError):
            about = path.lstat()
            if name in uploaded and about.st_mtime == note["stamp"]:
                continue
            if stat.S_ISREG(about.st_mode):
                yield {"name": name, "size": about.st_size, "mode": about.st_mode & 0o777}
            elif stat.S_ISDIR(about.st_mode):
                # Only a folder that cannot be listed comes here, and it then counts as unreadable.
                yield {"name": name, "size": 0, "mode": 0}
            elif stat.S_ISLNK(about.st_mode):
                target = os.path.relpath(os.path.realpath(path), os.path.realpath(path.parent))
                yield {"name": name, "size": 0, "link": target}


def _under(path: Path) -> Iterator[Path]:
    if path.is_symlink() or not (path.is_dir() and os.access(path, os.R_OK | os.X_OK)):
        yield path
        return
    for each in path.iterdir():
        if not (each.is_dir() and not each.is_symlink() and sources.is_rebuilt(each)):
            yield from _under(each)


def main(action: str, *words: str) -> None:
    if action == "enter":
        enter(Path(words[0]), words[1], [*words[2:]])
    # If the worker has died, a plain open would wait for a reader for ever. This one fails.
    fifo = os.open(words[0], os.O_WRONLY | os.O_NONBLOCK)
    os.set_blocking(fifo, True)
    with open(fifo, "wb") as out:
        if action == "outputs":
            outputs(out, Path(words[1]), json.loads(words[2]))
        elif action == "sizes":
            out.write(json.dumps([folders.size_of_tree(Path(each)) for each in words[1:]]).encode())
        else:
            # The folder itself stays, since it is the daemons' to remove.
            folders.remove_tree(Path(words[1]))


if __name__ == "__main__":
    main(*sys.argv[1:])
