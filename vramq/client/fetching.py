"""Copies what an uploaded job wrote into a folder here. gpu_worker/job/uploads.py sends it."""

import base64
import filecmp
import functools
import io
import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vramq.broker.errors import Error, JobError, patiently
from vramq.broker.host import sources
from vramq.broker.text import count, printable
from vramq.broker.units import format_bytes
from vramq.service import Service

_PATIENCE_S = 10
_MOST_NAMED = 5


class Fetched(NamedTuple):
    """The names of the files, by what became of them."""

    written: list[str]
    unchanged: list[str]
    different: list[str]
    """Something else is there already, and has been kept."""
    outside: list[str]
    """A link would have led out of the folder."""
    changing: list[str]
    """The job wrote over it while it was read."""
    unreadable: list[str]

    def problem(self, options: str) -> str:
        reasons = {
            f"Something else is there already, so give {options}": self.different,
            "A link leads outside the folder": self.outside,
            "The job was writing it, so try again": self.changing,
            "Its owner cannot read it, or it has gone": self.unreadable,
        }
        return " ".join(
            f"{count(len(names), 'file')} not fetched: {printable(', '.join(names[:_MOST_NAMED]))}"
            f"{' and more' if names[_MOST_NAMED:] else ''}. {reason}."
            for reason, names in reasons.items()
            if names
        )


class _FileError(Exception):
    """What came for a file is not the file. Its text is a field of `Fetched`."""


def fetch(
    service: Service,
    job_id: int,
    paths: Sequence[str],
    to: Path,
    overwrite: bool,
    on_progress: Callable[[str, int, int], object] = lambda *_: None,
    attempt: int | None = None,
) -> Fetched:
    stream = _Stream(functools.partial(service.outputs, job_id, [*paths], attempt=attempt))
    listing = json.loads(stream.line())
    if "error" in listing:
        raise JobError(f"Cannot fetch from job {job_id}: {printable(listing['error'])}.")
    files, done = listing["files"], Fetched([], [], [], [], [], [])
    total, received = sum(each["size"] for each in files), 0
    to.mkdir(parents=True, exist_ok=True)
    if total > shutil.disk_usage(to).free:
        raise Error(f"{to} has no room for {format_bytes(total)}. Name fewer paths, or use --to.")

    def content() -> Iterator[bytes]:
        nonlocal received
        for data in stream.take(json.loads(stream.line())):
            received += len(data)
            on_progress("Fetching", received, max(total, received))
            yield data
        if fault := json.loads(stream.line()):
            raise _FileError(fault)

    # Links come last, so that no file is written through one.
    for each in sorted(files, key=lambda each: "link" in each):
        data = iter(()) if "link" in each else content()
        try:
            outcome = _save(each, data, to, overwrite)
            for _ in data:
                pass
        except _FileError as fault:
            outcome = str(fault)
        getattr(done, outcome).append(each["name"])
    return done


def _save(file: dict[str, Any], data: Iterator[bytes], to: Path, overwrite: bool) -> str:
    """Returns the field of `Fetched` under which the file belongs."""
    path, link = to / file["name"], file.get("link")
    if not (sources.is_inside(file["name"]) and sources.stays_inside(to, path.parent)):
        return "outside"
    # With .. in the middle of its target, a later link could change where this one leads.
    if link and not (
        link == os.path.normpath(link) and sources.stays_inside(to, path.parent / link)
    ):
        return "outside"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        return "different"
    draft = path.with_name(f".vramq-{secrets.token_hex(8)}")
    try:
        if link:
            draft.symlink_to(link)
        else:
            opener = functools.partial(os.open, mode=file["mode"] & 0o777 | 0o600)
            with open(draft, "xb", opener=opener) as out:
                out.writelines(data)
        if os.path.lexists(path):
            if _are_same(draft, path):
                return "unchanged"
            if not overwrite or (path.is_dir() and not path.is_symlink()):
                return "different"
        draft.replace(path)
        return "written"
    finally:
        draft.unlink(missing_ok=True)


def _are_same(one: Path, other: Path) -> bool:
    if one.is_symlink() or other.is_symlink():
        return one.is_symlink() and other.is_symlink() and one.readlink() == other.readlink()
    return filecmp.cmp(one, other, shallow=False)


class _Stream:
    """The bytes of one fetch. It asks for no more than is taken, since the host knows no end."""

    def __init__(self, ask: Callable[[str, int], str]) -> None:
        self._ask = functools.partial(ask, secrets.token_hex(16))
        self._offset = 0
        self._chunk = io.BytesIO()

    def line(self) -> bytes:
        parts = [self._chunk.readline()]
        while not parts[-1].endswith(b"\n"):
            self._advance()
            parts.append(self._chunk.readline())
        return b"".join(parts)

    def take(self, size: int) -> Iterator[bytes]:
        while size:
            if data := self._chunk.read(size):
                size -= len(data)
                yield data
            else:
                self._advance()

    def _advance(self) -> None:
        data = base64.b64decode(patiently(lambda: self._ask(self._offset), _PATIENCE_S))
        self._offset, self._chunk = self._offset + len(data), io.BytesIO(data)
