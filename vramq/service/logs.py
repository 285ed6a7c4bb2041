"""Reads a job's output from its file, or else from its host, or else from the tail in Redis."""

import time
from collections.abc import Callable, Iterator

from vramq.broker.errors import OutageError
from vramq.broker.jobs import Attempt, JobRecord, Member
from vramq.broker.log_files import CHUNK_BYTES
from vramq.broker.store import Store
from vramq.service.waits import DeadlockWatch

_POLL_S = 0.2


class LogReader:
    def __init__(
        self, store: Store, deadlocks: DeadlockWatch, job: JobRecord, note: Callable[[str], None]
    ) -> None:
        """`note` receives vramq's own remarks, which are not part of the job's output."""
        self._store = store
        self._deadlocks = deadlocks
        self._job = job
        self._note = note
        self._offsets: dict[str, int] = {}
        self._done: set[str] = set()
        self._announced: set[int] = set()
        self._unfinished: dict[str, bytes] = {}

    def read(self, *, follow: bool, attempt: int | None = None) -> Iterator[bytes]:
        """Yields the output of one attempt, or of each in turn."""
        while True:
            # The record is read before the logs, so if it shows an end, all output is on disk.
            attempts = [each for each in self._job.attempts if attempt in (None, each.number)]
            over = self._job.ended or bool(attempt and attempts and attempts[0].finished_at)
            try:
                for each in attempts:
                    yield from self._read_attempt(each, is_final=over or not follow)
                if over or not follow:
                    return
                time.sleep(_POLL_S)
                self._deadlocks.note_wait([self._job.id], self._note)
                self._job = self._store.jobs.get(self._job.id)
            except OutageError:
                if not follow:
                    raise
                time.sleep(_POLL_S)

    def _read_attempt(self, attempt: Attempt, *, is_final: bool) -> Iterator[bytes]:
        for member in attempt.members:
            if member.log is None or member.token in self._done:
                continue
            if attempt.number not in self._announced and len(self._job.attempts) > 1:
                hosts = dict.fromkeys(each.host for each in attempt.members)
                self._note(f"Attempt {attempt.number}, on {', '.join(hosts)}:")
            self._announced.add(attempt.number)
            chunks = self._read_member(member, is_final=is_final or bool(attempt.finished_at))
            yield from self._labelled(member, chunks) if len(attempt.members) > 1 else chunks

    def _read_member(self, member: Member, *, is_final: bool) -> Iterator[bytes]:
        self._offsets.setdefault(member.token, 0)
        while (chunk := self._store.logs.fetch(member, self._offsets[member.token])) and chunk.data:
            self._offsets[member.token] = chunk.next_offset
            yield chunk.data
        if is_final:
            self._done.add(member.token)
            if chunk is None:
                yield from self._tail(member)

    def _labelled(self, member: Member, chunks: Iterator[bytes]) -> Iterator[bytes]:
        """Yields whole lines, each labelled with the rank, so that ranks do not run together."""
        label = b"[rank %d] " % member.rank
        token = member.token
        for chunk in chunks:
            lines = (self._unfinished.pop(token, b"") + chunk).splitlines(keepends=True)
            if not lines[-1].endswith((b"\n", b"\r")) and len(lines[-1]) < CHUNK_BYTES:
                self._unfinished[token] = lines.pop()
            yield b"".join(label + line for line in lines)
        if token in self._done and token in self._unfinished:
            yield label + self._unfinished.pop(token) + b"\n"

    def _tail(self, member: Member) -> Iterator[bytes]:
        if tail := self._store.logs.tail(self._job.id, member):
            self._note(f"{member.host} does not serve the log now. This is its stored end:")
            yield tail
