"""Reads a job's output: from its file if that is in reach, else from its host, else the tail."""

import time
from collections.abc import Callable, Iterator

from broker.errors import OutageError
from broker.jobs import Attempt, JobRecord, Member
from broker.store import Store
from broker.store.logs import CHUNK_BYTES

_POLL_S = 0.2


class LogReader:
    def __init__(self, store: Store, job: JobRecord, note: Callable[[str], None]) -> None:
        """`note` hears of what is not the job's own output."""
        self._store = store
        self._job = job
        self._note = note
        self._offsets: dict[str, int] = {}
        self._done: set[str] = set()

    def read(self, *, follow: bool, attempt: int | None = None) -> Iterator[bytes]:
        """The output of one attempt, or of each in turn."""
        while True:
            # The job was read first, so an end that it shows has all its output on disk.
            attempts = [each for each in self._job.attempts if attempt in (None, each.number)]
            over = self._job.ended or bool(attempt and attempts and attempts[0].finished_at)
            try:
                for each in attempts:
                    yield from self._read_attempt(each, last_call=over or not follow)
                if over or not follow:
                    return
                time.sleep(_POLL_S)
                self._job = self._store.jobs.get(self._job.id)
            except OutageError:
                if not follow:
                    raise
                time.sleep(_POLL_S)

    def _read_attempt(self, attempt: Attempt, *, last_call: bool) -> Iterator[bytes]:
        for member in attempt.members:
            if member.log is None or member.token in self._done:
                continue
            if member.token not in self._offsets and len(self._job.attempts) > 1:
                self._note(f"Attempt {attempt.number}, on {member.host}:")
            self._offsets.setdefault(member.token, 0)
            while chunk := self._chunk(member):
                self._offsets[member.token] += len(chunk)
                yield chunk
            if last_call or attempt.finished_at:
                self._done.add(member.token)
                if chunk is None:
                    yield from self._tail(member)

    def _chunk(self, member: Member) -> bytes | None:
        offset = self._offsets[member.token]
        try:
            # The name holds the member's random token, so a file at this path is the log.
            with open(member.log or "", "rb") as file:
                file.seek(offset)
                return file.read(CHUNK_BYTES)
        except OSError:
            return self._store.logs.fetch(member, offset)

    def _tail(self, member: Member) -> Iterator[bytes]:
        if tail := self._store.logs.tail(self._job.id, member):
            self._note(f"{member.host} does not serve the log now. This is its stored end:")
            yield tail
