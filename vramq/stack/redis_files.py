"""Repairs the private Redis's files after a power cut, since Redis would refuse to load them."""

import os
import re
import shutil
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from vramq.broker.errors import Error
from vramq.broker.home import write_atomically
from vramq.broker.text import count

# A power cut tears only the last writes. More than this means that the disk has damaged the file.
_MOST_BYTES_CUT = 8 << 20
_RDB_END = 0xFF

Say = Callable[[str], None]


def repair(folder: Path, program: str, say: Say) -> None:
    """Repairs the files in Redis's folder. Call this only while that Redis is not running."""
    files = folder / "appendonlydir"
    bases = sorted(files.glob("appendonly.aof.*.base.*"), key=_sequence)
    logs = sorted(files.glob("appendonly.aof.*.incr.aof"), key=_sequence)
    if logs:
        _cut_torn_end(logs[-1], program, say)
        # The daemons write every second, so only damage leaves this file empty.
        if logs[-1].stat().st_size == 0:
            say(f"{logs[-1]} is empty. The jobs that Redis had recorded in it are lost.")
        _repair_manifest(files / "appendonly.aof.manifest", bases, logs, say)


def _cut_torn_end(log: Path, program: str, say: Say) -> None:
    # Under this name, Redis's program checks a file instead of serving.
    check = subprocess.run(["redis-check-aof", log], executable=program, capture_output=True)
    found = re.search(rb"ok_up_to=([0-9]+)", check.stdout)
    if check.returncode == 0 or not found:
        return
    whole, size = int(found[1]), log.stat().st_size
    copy = log.parents[1] / f"cut-{time.strftime('%Y%m%d-%H%M%S')}-{whole}.aof"
    with log.open("r+b") as file:
        file.seek(whole)
        pieces = iter(lambda: file.read(1 << 20), b"")
        if sum(len(piece) - piece.count(0) for piece in pieces) > _MOST_BYTES_CUT:
            raise Error(
                f"{log} is damaged at byte {whole:,} of {size:,}, and cutting it there would lose "
                "too much data. Restore it from a backup, or copy it and run "
                "`redis-check-aof --fix` on it."
            )
        file.seek(whole)
        with copy.open("wb") as kept:
            shutil.copyfileobj(file, kept)
            kept.flush()
            os.fsync(kept.fileno())
        file.truncate(whole)
    say(
        "The end of Redis's append-only file was damaged, as by a power cut. "
        f"Cut {count(size - whole, 'byte')}, and kept a copy in {copy}."
    )


def _repair_manifest(manifest: Path, bases: list[Path], logs: list[Path], say: Say) -> None:
    """Rewrites a damaged manifest, since Redis would overwrite a log that it does not name."""
    text = manifest.read_text(errors="replace") if manifest.exists() else ""
    is_whole = text.endswith("\n") and " type i" in text and "\0" not in text
    damaged = [base for base in bases if base.name in text and not _is_whole_base(base)]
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
    entries = [(base, "b") for base in bases if base not in damaged] + [(log, "i") for log in logs]
    lines = [f"file {path.name} seq {_sequence(path)} type {kind}\n" for path, kind in entries]
    write_atomically(manifest, "".join(lines))
    say(f"{damaged[0] if damaged else manifest} was damaged, and is repaired. No job is lost.")


def _is_whole_base(base: Path) -> bool:
    """Checks that an RDB file ends as it must, with a marker byte and an 8-byte checksum."""
    with base.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 9))
        return base.suffix != ".rdb" or file.read(1) == bytes([_RDB_END])


def _sequence(path: Path) -> int:
    return int(path.name.split(".")[2])
