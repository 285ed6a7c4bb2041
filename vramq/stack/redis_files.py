"""Repairs the private Redis's files after a power cut, since Redis would refuse to load them."""

import os
import re
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO

from vramq.broker.errors import Error
from vramq.broker.host import disk
from vramq.broker.host.home import write_atomically
from vramq.broker.text import count

# A power cut tears only the last writes. More than this means that the disk has damaged the file.
_MOST_BYTES_CUT = 8 << 20
_RDB_END = 0xFF
# Redis 6 keeps everything in one file of this name, which later ones take as their base file.
_SINGLE_FILE = "appendonly.aof"

Say = Callable[[str], None]


def repair(folder: Path, program: str, say: Say) -> None:
    """Repairs the files in Redis's folder. Call this only while that Redis is not running."""
    files = folder / "appendonlydir"
    manifest = files / "appendonly.aof.manifest"
    if (folder / _SINGLE_FILE).exists() and not files.exists():
        # Redis would take these steps itself, but the file can be checked only after them.
        files.mkdir()
        _write_manifest(manifest, {files / _SINGLE_FILE: "b"})
        (folder / _SINGLE_FILE).rename(files / _SINGLE_FILE)
    bases = [*files.glob(_SINGLE_FILE), *files.glob("appendonly.aof.*.base.*")]
    logs = sorted(files.glob("appendonly.aof.*.incr.aof"), key=_sequence)
    if logs:
        _repair_manifest(manifest, bases, logs, say)
        listed = re.findall(r"file (\S+) seq [0-9]+ type i", manifest.read_text(errors="replace"))
        _cut_torn_end([log for log in logs if log.name in listed], program, say)
        # The daemons write every second, so only damage leaves these files empty.
        if not any(log.stat().st_size for log in logs):
            say(f"{logs[-1]} is empty. The jobs that Redis had recorded in it are lost.")
    elif files / _SINGLE_FILE in bases:
        _cut_torn_end([files / _SINGLE_FILE], program, say)


def start_from_dump(folder: Path, dump: IO[bytes]) -> None:
    """Makes the files from which a Redis in this empty folder loads the dump."""
    files = folder / "appendonlydir"
    files.mkdir(mode=0o700)
    # With the number 1, a repair would take the base file for that of an empty store.
    base, log = files / "appendonly.aof.2.base.rdb", files / "appendonly.aof.2.incr.aof"
    base.touch(0o600)
    with base.open("wb") as file:
        while data := dump.read(1 << 20):
            disk.write(file.fileno(), data)
        os.fsync(file.fileno())
    write_atomically(log, "*2\r\n$6\r\nSELECT\r\n$1\r\n0\r\n")
    _write_manifest(files / "appendonly.aof.manifest", {base: "b", log: "i"})


def _first_damage(logs: list[Path], program: str) -> tuple[Path, int] | None:
    """Returns the first log that is damaged, and the number of its bytes that are whole."""
    # Up to 7.2.4, the checker takes any file with a line that begins with "file" for a manifest, so
    # it is given one. That omits the RDB base file, which Valkey 9's checker calls damaged.
    manifest = logs[0].with_name("check.manifest")
    kinds = {log: "b" if log.name == _SINGLE_FILE else "i" for log in logs}
    _write_manifest(manifest, kinds)
    # Under this name, Redis's program checks files instead of serving.
    check = subprocess.run(["redis-check-aof", manifest], executable=program, capture_output=True)
    manifest.unlink()
    found = re.search(rb"filename=(\S+), .* ok_up_to=([0-9]+),.* diff=[1-9]", check.stdout)
    return (manifest.with_name(os.fsdecode(found[1])), int(found[2])) if found else None


def _cut_torn_end(logs: list[Path], program: str, say: Say) -> None:
    if not (logs and (damage := _first_damage(logs, program))):
        return
    torn, whole = damage
    # Redis begins a new log when it rewrites its files. What follows a gap cannot be replayed.
    cuts = {torn: whole} | dict.fromkeys(logs[logs.index(torn) + 1 :], 0)
    if sum(len(piece) - piece.count(0) for piece in _ends(cuts)) > _MOST_BYTES_CUT:
        raise Error(
            f"{torn} is damaged at byte {whole:,} of {torn.stat().st_size:,}, and cutting it there "
            "would lose too much data. Restore it from a backup, or copy it and run "
            f"`truncate --size {whole}` on it."
        )
    copy = torn.parents[1] / f"cut-{time.strftime('%Y%m%d-%H%M%S')}-{whole}.aof"
    with copy.open("wb") as kept:
        kept.writelines(_ends(cuts))
        kept.flush()
        os.fsync(kept.fileno())
    # The torn file comes last, so that a repair which is interrupted is done again.
    for path, size in reversed(cuts.items()):
        os.truncate(path, size)
    say(
        "The end of Redis's append-only file was damaged, as by a power cut. "
        f"Cut {count(copy.stat().st_size, 'byte')}, and kept a copy in {copy}."
    )


def _ends(offsets: Mapping[Path, int]) -> Iterator[bytes]:
    """Yields each file from its offset on, in pieces."""
    for path, offset in offsets.items():
        with path.open("rb") as file:
            file.seek(offset)
            while piece := file.read(1 << 20):
                yield piece


def _repair_manifest(manifest: Path, bases: list[Path], logs: list[Path], say: Say) -> None:
    """Rewrites a damaged manifest, since Redis would overwrite a log that it does not name."""
    text = manifest.read_text(errors="replace") if manifest.exists() else ""
    is_whole = text.endswith("\n") and " type i" in text and "\0" not in text
    damaged = [base for base in bases if base.name in text.split() and not _is_whole_base(base)]
    if is_whole and not damaged:
        return
    # Until Redis first rewrites its files, the base file is that of an empty store.
    if damaged and _sequence(logs[0]) > 1:
        raise Error(
            f"{damaged[0]} holds the queue, and is damaged. Restore it from a backup, or move "
            f"{manifest.parent} away to start with an empty queue."
        )
    if len(bases) > 1:
        raise Error(
            f"{manifest} is damaged, and Redis has several base files. Restore the folder from a "
            "backup, or move it away to start with an empty queue."
        )
    kinds = {base: "b" for base in bases if base not in damaged} | dict.fromkeys(logs, "i")
    _write_manifest(manifest, kinds)
    say(f"{damaged[0] if damaged else manifest} was damaged, and is repaired. No job is lost.")


def _write_manifest(manifest: Path, kinds: Mapping[Path, str]) -> None:
    lines = [
        f"file {path.name} seq {_sequence(path)} type {kind}\n" for path, kind in kinds.items()
    ]
    write_atomically(manifest, "".join(lines))


def _is_whole_base(base: Path) -> bool:
    """Checks that an RDB file ends as it must, with a marker byte and an 8-byte checksum."""
    with base.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 9))
        return base.suffix != ".rdb" or file.read(1) == bytes([_RDB_END])


def _sequence(path: Path) -> int:
    return 1 if path.name == _SINGLE_FILE else int(path.name.split(".")[2])
