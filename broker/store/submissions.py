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
from vramq.broker.specs import Dependencies, NewJob
from vramq.broker.store import keys
from vramq.broker.store.connection import Connection

# These limits keep each script short, so that heartbeats and claims get their turn.
_CHUNK_JOBS = 250
_COPIES_PER_JOB = 4
"""So many copies count as one job towards the size of a chunk."""
_CHUNK_BYTES = 2 << 20
_LARGEST_INLINE_BLOB = 128 << 10
_GATE_BATCH = 1000
_UPLOAD_KEPT_S = 3600
_PATIENCE_S = 10
_NO_JOBS = '{"blobs": {}, "jobs": []}'


class Receipt(NamedTuple):
    id: int
    known: bool
    """Whether its --key had been submitted before, in which case `id` is the earlier job's."""


class Submissions:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def submit(self, jobs: Sequence[NewJob], token: str | None = None) -> list[Receipt]:
        """Stages all chunks but the first, and commits with that one.

        For ten minutes, the same jobs under the same `token` get the same receipts again.
        """
        if not jobs:
            return []
        token = token or secrets.token_hex(16)
        uploads: dict[str, str] = {}
        first, *rest = self._chunks(jobs, uploads)
        self._stage(token, rest, 0, uploads)
        receipts = []
        try:
            receipts.append(self._script("submit", token, len(rest) + 1, first))
            if receipts[0] is None:
                raise BrokerError("Redis dropped part of the submission. Submit it again.")
            receipts += [self._script("admit", token, n) for n in range(2, len(rest) + 2)]
            if None in receipts:
                raise BrokerError("Part of the submission failed. `vramq ls` shows what is queued.")
        except OutageError as error:
            if isinstance(error, RefusalError) and not receipts:
                raise
            raise OutageError(f"{error}{IN_DOUBT}") from error
        if uploads:
            with contextlib.suppress(BrokerError):
                self._connection.command("UNLINK", *(keys.UPLOAD + token + d for d in uploads))
        return [Receipt(*pair) for receipt in receipts for pair in json.loads(receipt)]

    def stage(self, jobs: Sequence[NewJob], token: str, before: int) -> int:
        """Stages a part of a submission after so many chunks. Returns how many there are then."""
        uploads: dict[str, str] = {}
        chunks = [*self._chunks(jobs, uploads)]
        # A part that is sent again must replace all of its chunks, or its jobs would be miscounted.
        part = json.dumps([len(chunks), Counter(job.shape.owner for job in jobs)])
        key = keys.STAGED_PARTS + token
        writes = [("HSETNX", key, before, part), ("EXPIRE", key, _UPLOAD_KEPT_S)]
        if self._connection.commands([*writes, ("HGET", key, before)], atomic=True)[-1] != part:
            raise InputError("That part was sent before, with other jobs. Use a new request id.")
        self._stage(token, chunks, before, uploads)
        return before + len(chunks)

    def staged_by_owner(self, token: str) -> Counter[str]:
        parts = self._connection.command("HVALS", keys.STAGED_PARTS + token)
        return sum((Counter(json.loads(part)[1]) for part in parts), Counter())

    def committed_by_owner(self) -> Counter[str]:
        """Counts the jobs of the staged submissions that are committed, but not all created yet."""
        tokens = self._connection.command("SMEMBERS", keys.ADMITTING)
        return sum(map(self.staged_by_owner, tokens), Counter())

    def commit(self, token: str, chunks: int) -> None:
        """Commits what `stage` has sent. From then on, the scheduler admits it if nobody does."""
        if self._connection.script("submit", token, chunks + 1, _NO_JOBS) is None:
            raise BrokerError("Redis dropped part of the submission. Submit it again.")

    def admit(self, token: str, before: int, chunks: int) -> list[Receipt]:
        numbers = range(before + 2, before + 2 + chunks)
        receipts = [self._connection.script("admit", token, number) for number in numbers]
        if None in receipts:
            raise BrokerError("Part of the submission failed. `vramq ls` shows what is queued.")
        return [Receipt(*pair) for receipt in receipts for pair in json.loads(receipt)]

    def discard(self, token: str) -> None:
        self._connection.script("discard", token)

    def is_committed(self, token: str) -> bool:
        return bool(self._connection.command("EXISTS", keys.RECEIPT + token))

    def admit_leftovers(self) -> bool:
        """Admits one chunk whose submitter died after committing. Returns False if none is left."""
        tokens = self._connection.raw("SUNION", keys.ADMITTING, keys.OLD_ADMITTING)
        if not tokens:
            return False
        token = tokens[0]
        numbers = self._connection.command("HKEYS", keys.STAGED + token)
        self._connection.script("admit", token, min(map(int, numbers), default=0))
        return True

    def _stage(
        self, token: str, chunks: Sequence[str], before: int, uploads: dict[str, str]
    ) -> None:
        for digest, text in uploads.items():
            self._connection.command(
                "SET", keys.UPLOAD + token + digest, text, "EX", _UPLOAD_KEPT_S
            )
        # Chunk 1 is not staged, since it comes with the commit.
        for number, chunk in enumerate(chunks, before + 2):
            self._script("stage", token, number, chunk)

    def _script(self, name: str, *arguments: str | int) -> Any:
        return patiently(lambda: self._connection.script(name, *arguments), _PATIENCE_S)

    def _chunks(self, jobs: Sequence[NewJob], uploads: dict[str, str]) -> Iterator[str]:
        """Yields the jobs as JSON chunks. A copy of the previous job sends only spec and params.

        Blobs that are too large to repeat in each chunk are put in `uploads`.
        """
        digest = functools.cache(digest_of)
        gated: dict[int, tuple[str, str]] = {}
        rows: list[dict[str, Any]] = []
        blobs: dict[str, str] = {}
        size = copies = 0
        original = None
        for position, job in enumerate(jobs, 1):
            if original and _is_copy(job, original):
                spec = job.spec.dumps()
                # "twins" is the stored name of a row's copies.
                rows[-1]["twins"].append((spec, job.params is not None and json.dumps(job.params)))
                copies += 1
            else:
                row = job_row(job)
                spec = row["spec"]
                row["twins"] = []
                original = job if _is_ready_at_once(job) else None
                after = None
                if needs := job.dependencies:
                    if id(needs) not in gated:
                        gated[id(needs)] = needs.dumps(), build_gate(self._connection, needs)
                    after, row["fields"]["gate"] = gated[id(needs)]
                for field, text in (job_blobs(job) | {"after": after}).items():
                    if text is not None:
                        name = row["fields"][field] = digest(text)
                        if len(text) > _LARGEST_INLINE_BLOB:
                            uploads[name] = text
                        elif name not in blobs:
                            blobs[name] = text
                            size += len(text)
                rows.append(row)
            size += len(spec)
            is_full = len(rows) + copies // _COPIES_PER_JOB >= _CHUNK_JOBS or size >= _CHUNK_BYTES
            if is_full or position == len(jobs):
                yield json.dumps({"blobs": blobs, "jobs": rows})
                rows, blobs = [], {}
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
    if job.payloads:
        texts["shared_payload"], texts["own_payload"] = job.payloads
    return {"shape": job.shape.text, "notify": job.options.notify, "script": job.script} | texts


def job_row(job: NewJob) -> dict[str, Any]:
    fields = job.options.values_for("record") | {
        "name": job.name,
        "owner": job.shape.owner,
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
    """Builds a gate and returns its token. An unused gate ends with its dependencies."""
    gate = secrets.token_hex(8)
    for need, ids in ((0, dependencies.after_any), (1, dependencies.after)):
        for start in range(0, len(ids), _GATE_BATCH):
            connection.script("watch", gate, need, json.dumps(ids[start : start + _GATE_BATCH]))
    if dependencies.after_failure:
        connection.script("watch", gate, 2, json.dumps(dependencies.after_failure))
    return gate
