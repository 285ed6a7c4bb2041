"""Makes, measures, serves and removes the folders of uploaded jobs.

In shared mode only a job's owner can read its folder, so `job/uploads.py` does the work. Beside
each folder lies a note, which names the owner, and has the folder's size once no job runs in it.
"""

import base64
import contextlib
import json
import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from vramq.broker.host import disk
from vramq.broker.model.jobs import Owner
from vramq.broker.model.specs import PAYLOAD_CHUNK_BYTES
from vramq.broker.store.members import Claim
from vramq.broker.store.relay import Message
from vramq.gpu_worker.job import uploads
from vramq.gpu_worker.worker.as_owner import OwnersProgram
from vramq.gpu_worker.worker.context import WorkerContext
from vramq.gpu_worker.workspace import Workspace, job_id_of

_BATCH = 500
# All of this host's logs and payloads wait meanwhile, so a slow fetch is asked to come again.
_PATIENCE_S = 0.5
_ABANDONED_S = 120
_MOST_FETCHES_PER_OWNER = 16


def make(workspace: Workspace, claim: Claim) -> str:
    """Returns the job's folder. In shared mode, a supervisor then gives it to the owner."""
    folder = workspace.upload_folder(claim.job)
    _write_note(workspace, claim.job, Owner(claim.owner, claim.uid), None)
    with contextlib.suppress(FileExistsError):
        os.mkdir(folder, 0o700)
    return folder


def _note(workspace: Workspace, job: int) -> Path:
    return Path(f"{workspace.upload_folder(job)}.json")


def _write_note(workspace: Workspace, job: int, owner: Owner, size: int | None) -> None:
    disk.write_if_different(_note(workspace, job), 0o600, json.dumps([*owner, size]).encode())


class _Fetch:
    def __init__(self, owner: Owner, program: OwnersProgram) -> None:
        self.owner, self.program = owner, program
        self.offset, self.chunk = 0, b""
        """The last chunk is kept, since its answer may be lost."""
        self.used_at = time.monotonic()


class UploadFolders:
    def __init__(self, context: WorkerContext) -> None:
        self._context, self._workspace = context, context.workspace
        self._lock = threading.Lock()
        self._fetches: dict[str, _Fetch] = {}

    def sizes(self) -> Iterator[tuple[str, int]]:
        """Yields each folder's owner and bytes."""
        running = set(map(job_id_of, self._workspace.spooled_tokens()))
        unknown = defaultdict(list)
        for job, owner, size in self._notes():
            if size is None or job in running:
                unknown[owner].append(job)
            else:
                yield owner.name, size
        for owner, jobs in unknown.items():
            for batch in (jobs[at : at + _BATCH] for at in range(0, len(jobs), _BATCH)):
                answer = self._run(owner, "sizes", *map(self._workspace.upload_folder, batch))
                for job, size in zip(batch, json.loads(answer or "[]"), strict=False):
                    _write_note(self._workspace, job, owner, None if job in running else size)
                    yield owner.name, size

    def remove(self, job: int) -> None:
        if not (note := self._read_note(job)):
            return
        folder = self._workspace.upload_folder(job)
        if os.path.lexists(folder):
            self._run(note[0], "empty", folder)
        # If that failed, the note stays, and so it is tried again.
        with contextlib.suppress(OSError):
            if os.path.lexists(folder):
                os.rmdir(folder)
            _note(self._workspace, job).unlink()

    def expire(self, keep_s: float) -> None:
        """Removes the folders of the jobs that the store no longer knows."""
        since = time.time() - keep_s
        jobs = [j for j, _, _ in self._notes() if _note(self._workspace, j).stat().st_mtime < since]
        for job, state in zip(jobs, self._context.store.jobs.states(jobs), strict=True):
            if state is None:
                self.remove(job)

    def answer(self, request: Message) -> Message:
        """Returns the next chunk of a fetch."""
        with self._lock:
            fetch, offset = self._fetches.get(request["name"]), request["offset"]
            if fetch is None and offset == 0:
                owner = Owner(*request["owner"])
                # The owner's oldest fetch, which has most likely ended, makes room.
                theirs = [name for name, each in self._fetches.items() if each.owner == owner]
                if len(theirs) >= _MOST_FETCHES_PER_OWNER:
                    oldest = min(theirs, key=lambda name: self._fetches[name].used_at)
                    self._fetches.pop(oldest).program.close()
                words = (
                    self._workspace.upload_folder(request["outputs"]),
                    json.dumps(request["paths"]),
                )
                program = OwnersProgram(self._context, owner, uploads.__name__, "outputs", *words)
                fetch = self._fetches[request["name"]] = _Fetch(owner, program)
            if fetch is None or offset not in (fetch.offset, fetch.offset + len(fetch.chunk)):
                return {"error": "it was interrupted. Run it again"}
            fetch.used_at = time.monotonic()
            if offset == fetch.offset + len(fetch.chunk) and not self._advance(fetch):
                self._fetches.pop(request["name"]).program.close()
                return {"error": "the job's files cannot be read there"}
            return {"data": base64.b64encode(fetch.chunk).decode()}

    def end_abandoned_fetches(self) -> None:
        with self._lock:
            for name, fetch in list(self._fetches.items()):
                if fetch.used_at < time.monotonic() - _ABANDONED_S:
                    self._fetches.pop(name).program.close()

    def _advance(self, fetch: _Fetch) -> bool:
        """Reads the next chunk. Returns False if the program has nothing more."""
        fetch.offset, fetch.chunk = fetch.offset + len(fetch.chunk), b""
        give_up, data = time.monotonic() + _PATIENCE_S, None
        while len(fetch.chunk) < PAYLOAD_CHUNK_BYTES and time.monotonic() < give_up:
            if not (data := fetch.program.read(give_up - time.monotonic())):
                break
            fetch.chunk += data
        return bool(fetch.chunk) or data is None

    def _notes(self) -> Iterator[tuple[int, Owner, int | None]]:
        for path in (self._workspace.path / "uploads").glob("[0-9]*.json"):
            if note := self._read_note(int(path.stem)):
                yield int(path.stem), *note

    def _read_note(self, job: int) -> tuple[Owner, int | None] | None:
        with contextlib.suppress(FileNotFoundError, ValueError):
            name, uid, size = json.loads(_note(self._workspace, job).read_text())
            return Owner(name, uid), size
        return None

    def _run(self, owner: Owner, action: str, *words: str) -> bytes:
        program = OwnersProgram(self._context, owner, uploads.__name__, action, *words)
        with contextlib.closing(program):
            return program.read_all()
