"""Puts jobs into the store, all or none."""

import contextlib
import functools
import hashlib
import json
import secrets
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from vramq.broker.errors import (
    IN_DOUBT,
    BrokerError,
    InputError,
    OutageError,
    RefusalError,
    patiently,
)
from vramq.broker.model.specs import Dependencies, NewJob
from vramq.broker.store import keys
from vramq.broker.store.connection import Connection
from vramq.broker.units import format_size

# These limits keep each script short, so that heartbeats and claims get their turn.
_CHUNK_JOBS = 250
_COPIES_PER_JOB = 4
"""So many copies count as one job towards the size of a chunk."""
_CHUNK_BYTES = 2 << 20
_LARGEST_INLINE_BLOB = 128 << 10
_GATE_BATCH = 1000
_PATIENCE_S = 10
_INCOMPLETE = "Redis lacks a part of the submission, as after an hour's pause. Submit it again."


class Receipt(NamedTuple):
    id: int
    known: bool
    """Whether its --key had been submitted before, in which case `id` is the earlier job's."""


class _Chunk(NamedTuple):
    text: str = '{"blobs": {}, "jobs": []}'
    large_blobs: Sequence[str] = ()
    """The digest and then the text of each blob that is too large to repeat in every chunk."""


class Submissions:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def submit(
        self, jobs: Sequence[NewJob], submission: str | None = None, staged_chunks: int = 0
    ) -> list[Receipt]:
        """Stages the jobs after so many chunks, commits them all, and returns the jobs' receipts.

        The first chunk of a submission rides on the commit, so a small one takes one script.
        For ten minutes, the same jobs under the same `submission` get the same receipts again.
        """
        if not (jobs or staged_chunks):
            return []
        submission = submission or secrets.token_hex(16)
        chunks = [*self._chunks(jobs)]
        first = _Chunk() if staged_chunks else chunks.pop(0)
        receipt = None
        try:
            self._stage(submission, jobs, chunks, staged_chunks)
            receipt = self._commit(submission, staged_chunks + len(chunks), first)
            return receipt + self.admit(submission, staged_chunks, len(chunks))
        except BrokerError as error:
            if receipt is None and isinstance(error, RefusalError):
                with contextlib.suppress(BrokerError):
                    self.discard(submission)
            elif isinstance(error, OutageError):
                raise OutageError(f"{error}{IN_DOUBT}") from error
            raise

    def stage(self, jobs: Sequence[NewJob], submission: str, staged_chunks: int) -> int:
        """Stages a part of a submission after so many chunks. Returns how many there are then."""
        chunks = [*self._chunks(jobs)]
        self._stage(submission, jobs, chunks, staged_chunks)
        return staged_chunks + len(chunks)

    def staged_by_owner(self, submission: str) -> Counter[str]:
        parts = self._connection.command("HVALS", keys.STAGED_PARTS + submission)
        return sum((Counter(json.loads(part)[1]) for part in parts), Counter())

    def committed_by_owner(self) -> Counter[str]:
        """Counts the jobs of the staged submissions that are committed, but not all created yet."""
        submissions = self._connection.command("SMEMBERS", keys.ADMITTING)
        return sum(map(self.staged_by_owner, submissions), Counter())

    def admit(self, submission: str, staged_chunks: int, chunks: int) -> list[Receipt]:
        numbers = range(staged_chunks + 2, staged_chunks + 2 + chunks)
        receipts = [self._script("admit", submission, number) for number in numbers]
        if None in receipts:
            raise BrokerError("Part of the submission failed. `vramq ls` shows what is queued.")
        return [Receipt(*pair) for receipt in receipts for pair in json.loads(receipt)]

    def discard(self, submission: str) -> None:
        self._connection.script("discard", submission)

    def is_committed(self, submission: str) -> bool:
        return bool(self._connection.command("EXISTS", keys.RECEIPT + submission))

    def admit_leftovers(self) -> bool:
        """Admits one chunk whose submitter may have died. Returns False if none is left."""
        submission = min(self._connection.command("SMEMBERS", keys.ADMITTING), default=None)
        if submission:
            self._connection.script("admit", submission, "")
        return bool(submission)

    def admit_all_of(self, owner: str) -> None:
        """Creates the owner's committed jobs, so that what is done to a whole group misses none."""
        for submission in self._connection.command("SMEMBERS", keys.ADMITTING):
            if owner in self.staged_by_owner(submission):
                while self._connection.command("SISMEMBER", keys.ADMITTING, submission):
                    self._connection.script("admit", submission, "")

    def _commit(self, submission: str, chunks: int, first: _Chunk) -> list[Receipt]:
        """Commits what was staged. From then on, the scheduler admits it if nobody does."""
        text, large_blobs = first
        receipt = self._script("submit", submission, chunks + 1, text, *large_blobs)
        if receipt is None:
            raise BrokerError(_INCOMPLETE)
        if isinstance(receipt, int):
            raise RefusalError(
                f"These jobs would pass Redis's maxmemory by {format_size((receipt >> 20) + 1)}, "
                "so none was queued. Submit fewer, or give Redis more memory."
            )
        return [Receipt(*pair) for pair in json.loads(receipt)]

    def _stage(
        self, submission: str, jobs: Sequence[NewJob], chunks: Sequence[_Chunk], staged_chunks: int
    ) -> None:
        if not chunks:
            return
        # A part that is sent again must replace all of its chunks, or its jobs would be miscounted.
        counts = json.dumps([len(chunks), Counter(job.shape.owner for job in jobs)])
        # Chunk 1 is not staged, since it comes with the commit.
        for number, (text, large_blobs) in enumerate(chunks, staged_chunks + 2):
            refusal = self._script(
                "stage", submission, number, text, staged_chunks, counts, *large_blobs
            )
            if refusal == "gap":
                raise BrokerError(_INCOMPLETE)
            if refusal:
                raise InputError(
                    "That part was sent before, with other jobs. Use a new request id."
                )

    def _script(self, name: str, *arguments: str | int) -> Any:
        return patiently(lambda: self._connection.script(name, *arguments), _PATIENCE_S)

    def _chunks(self, jobs: Sequence[NewJob]) -> Iterator[_Chunk]:
        """Yields the jobs as JSON chunks. A copy of the previous job sends only spec and params.

        A large blob goes with the first chunk that needs it.
        """
        digest = functools.cache(digest_of)
        gated: dict[int, tuple[str, str]] = {}
        rows: list[dict[str, Any]] = []
        blobs: dict[str, str] = {}
        large_blobs: list[str] = []
        sent = set()
        size = copies = 0
        original = None
        for position, job in enumerate(jobs, 1):
            if original and _is_copy(job, original):
                spec = job.spec.dumps()
                rows[-1]["copies"].append((spec, job.params is not None and json.dumps(job.params)))
                copies += 1
            else:
                row = job_row(job)
                spec = row["spec"]
                row["copies"] = []
                original = job if _is_ready_at_once(job) else None
                after = None
                if needs := job.dependencies:
                    if id(needs) not in gated:
                        gated[id(needs)] = needs.dumps(), build_gate(self._connection, needs)
                    after, row["fields"]["gate"] = gated[id(needs)]
                for field, text in (job_blobs(job) | {"after": after}).items():
                    if text is not None:
                        name = row["fields"][field] = digest(text)
                        if name in blobs or name in sent:
                            continue
                        size += len(text)
                        if len(text) > _LARGEST_INLINE_BLOB:
                            large_blobs += name, text
                            sent.add(name)
                        else:
                            blobs[name] = text
                rows.append(row)
            size += len(spec)
            is_full = len(rows) + copies // _COPIES_PER_JOB >= _CHUNK_JOBS or size >= _CHUNK_BYTES
            if is_full or position == len(jobs):
                yield _Chunk(json.dumps({"blobs": blobs, "jobs": rows}), large_blobs)
                rows, blobs, large_blobs = [], {}, []
                size = copies = 0
                original = None


def _is_ready_at_once(job: NewJob) -> bool:
    options = job.options
    waits = job.dependencies or options.begin is not None or options.max_running or options.hold
    return not (waits or options.key or options.deadline is not None)


def _is_copy(job: NewJob, original: NewJob) -> bool:
    """Tells whether the jobs would be stored alike, apart from their specs and params."""
    if _stored_parts(job) != _stored_parts(original):
        return False
    return job.options is original.options or (
        _is_ready_at_once(job)
        and job.options.values_for("record") == original.options.values_for("record")
        and job.options.label == original.options.label
    )


def _stored_parts(job: NewJob) -> tuple[object, ...]:
    return job.name, job_blobs(job), job.params is None, job.spec.prepare is None


def job_blobs(job: NewJob) -> dict[str, str | None]:
    texts = {"environment": job.environment, "sources": job.sources, "snapshot": job.snapshot}
    if job.upload:
        texts["upload"] = job.upload
    if job.payloads:
        texts["shared_payload"], texts["own_payload"] = job.payloads
    return {"shape": job.shape.text, "notify": job.options.notify, "script": job.script} | texts


def job_row(job: NewJob) -> dict[str, Any]:
    fields = job.options.values_for("record") | {
        "name": job.name,
        "owner": job.shape.owner,
        "uid": job.uid,
        "params": None if job.params is None else json.dumps(job.params),
        "labels": json.dumps(job.options.label) if job.options.label else None,
        "prepares": True if job.spec.prepare else None,
        "requeues": job.shape.request.requeues,
        "pool": job.shape.request.pool,
        "once": True if job.spec.caller or job.shape.request.pool else None,
    }
    row: dict[str, Any] = {"spec": job.spec.dumps()}
    for name, when in (("begin", job.options.begin), ("deadline", job.options.deadline)):
        if isinstance(when, datetime):
            row[f"{name}_at"] = max(1, round(when.timestamp() * 1000))
        elif when is not None:
            row[f"{name}_in"] = round(when.total_seconds() * 1000)
    # Redis stores no booleans, so a switch that is on becomes 1.
    row["fields"] = {k: 1 if v is True else v for k, v in fields.items() if v is not None}
    return row


def digest_of(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def build_gate(connection: Connection, dependencies: Dependencies) -> str:
    """Builds a gate and returns its id. An unused gate ends with its dependencies."""
    gate = secrets.token_hex(8)
    by_need = {0: dependencies.after_any, 1: dependencies.after, 3: dependencies.after_start}
    for need, ids in by_need.items():
        for start in range(0, len(ids), _GATE_BATCH):
            connection.script("watch", gate, need, json.dumps(ids[start : start + _GATE_BATCH]))
    if dependencies.after_failure:
        connection.script("watch", gate, 2, json.dumps(dependencies.after_failure))
    return gate
