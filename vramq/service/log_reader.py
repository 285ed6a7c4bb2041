"""Reads a job's output from its file, or else from its host, or else from the tail in Redis."""

import hashlib
import io
import time
from collections.abc import Callable, Iterator, Mapping

from vramq.broker.errors import InputError
from vramq.broker.host.log_files import CHUNK_BYTES
from vramq.broker.model.attempts import Attempt, Member
from vramq.broker.model.jobs import JobRecord
from vramq.broker.store import Store
from vramq.service.models import LogPart, LogWindow

# A running job's log is looked at this often, since a file on another host announces no growth.
_LOOK_INTERVAL_S = 0.2
# The search for a log's last lines goes back this far, since a progress bar may be one huge line.
_LONGEST_TAIL = 64 << 20
_WINDOW_BYTES = 64 << 10


class LogReader:
    def __init__(
        self, store: Store, job: JobRecord, offsets: Mapping[str, int], note: Callable[[str], None]
    ) -> None:
        """Reads on from `offsets`, by member. `note` gets vramq's own remarks."""
        self._store = store
        self._job = job
        self._note = note
        tokens = (member.token for attempt in job.attempts for member in attempt.members)
        self._offsets = {t: offsets[_name_of(t)] for t in tokens if _name_of(t) in offsets}
        self._done: set[str] = set()
        self._announced = {
            attempt.number
            for attempt in job.attempts
            if any(member.token in self._offsets for member in attempt.members)
        }
        self._unfinished: dict[str, bytes] = {}
        self._stored_tails: dict[str, bytes] = {}

    def seek_tail(self, attempt: int | None, lines: int) -> list[LogPart]:
        """Skips all but each rank's last lines. Returns empty parts, which hold the new offsets."""
        left: dict[int, int] = {}
        for each in reversed(self._attempts(attempt)):
            if left and not any(left.values()):
                self._announced.add(each.number)
            for member in each.members:
                wanted = left.get(member.rank, lines)
                found = self._seek_member(member, wanted) if member.log else 0
                left[member.rank] = wanted - found
        return [LogPart("", _name_of(token), offset) for token, offset in self._offsets.items()]

    def read(self, attempt: int | None) -> Iterator[LogPart]:
        """Yields the output so far of one attempt, or of each in turn."""
        for each in self._attempts(attempt):
            yield from self._read_attempt(each, is_final=True)

    def follow(self, attempt: int | None, meanwhile: Callable[[], None]) -> Iterator[LogPart]:
        """Yields the output as it comes. The job is read again only when it has changed."""
        cursor = self._store.events.cursor()
        changes: Mapping[int, object] | None = None
        while True:
            if changes is None or self._job.id in changes or self._awaits_claim():
                self._job = self._store.jobs.get(self._job.id)
            # The record is read before the logs, so if it shows an end, all output is on disk.
            attempts = self._attempts(attempt)
            over = self._job.ended or bool(attempt and attempts and attempts[0].finished_at)
            for each in attempts:
                yield from self._read_attempt(each, is_final=over)
            if over:
                return
            meanwhile()
            look_at = time.monotonic() + _LOOK_INTERVAL_S
            changes = {}
            while changes is not None and self._job.id not in changes:
                if time.monotonic() >= look_at:
                    break
                changes = cursor.read(look_at - time.monotonic())

    def _seek_member(self, member: Member, lines: int) -> int:
        """Moves to the start of a log's last lines. Returns how many it has of them."""
        chunk = self._store.relay.read_log(member, -1)
        if chunk is None:
            kept = _last_lines(self._store.jobs.tail(self._job.id, member), lines)
            self._stored_tails[member.token] = b"".join(kept)
            return len(kept)
        data, end = b"", chunk.next_offset
        while data.count(b"\n") <= lines and len(data) < min(end, _LONGEST_TAIL):
            start = end - len(data)
            offset = max(0, start - CHUNK_BYTES)
            chunk = self._store.relay.read_log(member, offset)
            if chunk and chunk.next_offset != offset + len(chunk.data):
                # The log was cut here, and the search ends where its output goes on.
                offset = chunk.next_offset
                chunk = self._store.relay.read_log(member, offset)
            if not (chunk and chunk.data and offset < start):
                break
            data = chunk.data[: start - offset] + data
        kept = _last_lines(data, lines)
        self._offsets[member.token] = end - sum(map(len, kept))
        return len(kept)

    def _attempts(self, number: int | None) -> list[Attempt]:
        return [each for each in self._job.attempts if number in (None, each.number)]

    def _awaits_claim(self) -> bool:
        """Tells whether a gang's member may yet get a log, which changes no job's state."""
        attempt = self._job.current_attempt
        return bool(attempt and any(member.log is None for member in attempt.members))

    def _read_attempt(self, attempt: Attempt, *, is_final: bool) -> Iterator[LogPart]:
        for member in attempt.members:
            if member.log is None or member.token in self._done:
                continue
            if attempt.number not in self._announced and len(self._job.attempts) > 1:
                hosts = dict.fromkeys(each.host for each in attempt.members)
                self._note(f"Attempt {attempt.number}, on {', '.join(hosts)}:")
            self._announced.add(attempt.number)
            chunks = self._read_member(member, is_final=is_final or bool(attempt.finished_at))
            token = member.token
            for data in self._labelled(member, chunks) if len(attempt.members) > 1 else chunks:
                offset = self._offsets[token] - len(self._unfinished.get(token, b""))
                yield LogPart(data.decode(errors="surrogateescape"), _name_of(token), offset)

    def _read_member(self, member: Member, *, is_final: bool) -> Iterator[bytes]:
        self._offsets.setdefault(member.token, 0)
        while (
            chunk := self._store.relay.read_log(member, self._offsets[member.token])
        ) and chunk.data:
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
        stored = self._store.jobs.tail(self._job.id, member)
        if tail := self._stored_tails.get(member.token, stored):
            why = "does not serve the log now"
            if member.is_log_cut:
                why = "has removed the log, to keep to its log_budget"
            self._note(f"{member.host} {why}. This is its stored end:")
            yield tail


def window(
    store: Store, job: JobRecord, attempt: int, rank: int, start: int | None, end: int | None
) -> LogWindow:
    members = (m for each in job.attempts if each.number == attempt for m in each.members)
    member = next((each for each in members if each.rank == rank and each.log), None)
    if member is None:
        raise InputError(f"Job {job.id} has no log of attempt {attempt}, rank {rank}.")
    if min(start or 0, end or 0) < 0:
        raise InputError("An offset in a log cannot be negative. Give 0 for its start.")
    last = store.relay.read_log(member, -1)
    size = last.next_offset if last else 0
    found = None
    if last and start is not None:
        found = _window_from(store, member, start)
    elif last:
        found = _window_up_to(store, member, size if end is None else min(end, size))
    if found is None:
        text = store.jobs.tail(job.id, member).decode(errors="surrogateescape")
        return LogWindow(text, 0, 0, 0, is_stored_end=True)
    data, start, end = found
    return LogWindow(data.decode(errors="surrogateescape"), start, end, max(size, end))


def _window_from(store: Store, member: Member, start: int) -> tuple[bytes, int, int] | None:
    chunk = store.relay.read_log(member, start)
    if chunk is None:
        return None
    if chunk.next_offset != start + len(chunk.data):
        # The chunk ends with the notice of a cut, so only its end has a known offset.
        return chunk.data, start, chunk.next_offset
    data = chunk.data
    if len(data) > _WINDOW_BYTES:
        data = data[: data.rfind(b"\n", 0, _WINDOW_BYTES) + 1 or _WINDOW_BYTES]
    return data, start, start + len(data)


def _window_up_to(store: Store, member: Member, end: int) -> tuple[bytes, int, int] | None:
    start = max(0, end - _WINDOW_BYTES)
    chunk = store.relay.read_log(member, start)
    if chunk and chunk.next_offset != start + len(chunk.data):
        # The log was cut. The window begins after the cut, or else is all that came before it.
        start = chunk.next_offset if chunk.next_offset < end else 0
        chunk = store.relay.read_log(member, start)
    return (chunk.data[: end - start], start, end) if chunk else None


def _name_of(token: str) -> str:
    """Names a member to a reader, who may be a colleague and so must not learn its token."""
    return hashlib.sha256(token.encode()).hexdigest()[:16]


def _last_lines(data: bytes, number: int) -> list[bytes]:
    return io.BytesIO(data).readlines()[-number:] if number > 0 else []
