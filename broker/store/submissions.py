"""Puts jobs into the store, all or none."""

import contextlib
import functools
import hashlib
import json
import secrets
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from vramq.broker.errors import BrokerError, OutageError, RefusalError
from vramq.broker.specs import Dependencies, NewJob
from vramq.broker.store import keys
from vramq.broker.store.connection import Connection, patiently

# These keep each script short, so that heartbeats and claims get their turn.
_CHUNK_JOBS = 250
_COPIES_PER_JOB = 4
_CHUNK_BYTES = 2 << 20
_LARGEST_INLINE_BLOB = 128 << 10
_UPLOAD_KEPT_S = 3600
_PATIENCE_S = 10


class Receipt(NamedTuple):
    id: int
    known: bool
    """Its --key had been submitted before, and this is the first job's id."""


class Submissions:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def submit(self, jobs: Sequence[NewJob]) -> list[Receipt]:
        """Stages all chunks but the first, and commits with that one."""
        if not jobs:
            return []
        token = secrets.token_hex(16)
        uploads: dict[str, str] = {}
        first, *rest = self._chunks(jobs, uploads)
        for digest, text in uploads.items():
            self._connection.command(
                "SET", keys.UPLOAD + token + digest, text, "EX", _UPLOAD_KEPT_S
            )
        for number, chunk in enumerate(rest, 2):
            self._script("stage", token, number, chunk)
        receipts = []
        try:
            receipts.append(self._script("submit", token, len(rest) + 1, first))
            if receipts[0] is None:
                raise BrokerError("Redis dropped part of the submission. Submit it again.")
            receipts += [self._script("admit", token, n) for n in range(2, len(rest) + 2)]
        except OutageError as error:
            if isinstance(error, RefusalError) and not receipts:
                raise
            raise OutageError(
                f"{error} The submission may have been accepted: check `vramq ls`."
            ) from error
        if uploads:
            with contextlib.suppress(BrokerError):
                self._connection.command("UNLINK", *(keys.UPLOAD + token + d for d in uploads))
        return [Receipt(*pair) for receipt in receipts for pair in json.loads(receipt)]

    def admit_leftovers(self) -> bool:
        """Does one chunk for a submitter that died after committing. True if there was one."""
        if not (tokens := self._connection.raw("SUNION", keys.ADMITTING, keys.OLD_ADMITTING)):
            return False
        token = tokens[0]
        numbers = self._connection.command("HKEYS", keys.STAGED + token)
        self._connection.script("admit", token, min(map(int, numbers), default=0))
        return True

    def _script(self, name: str, *arguments: str | int) -> Any:
        return patiently(lambda: self._connection.script(name, *arguments), _PATIENCE_S)

    def _chunks(self, jobs: Sequence[NewJob], uploads: dict[str, str]) -> Iterator[str]:
        """A job like the one before it is sent as its twin: only a spec and parameters.

        Blobs that are too large to repeat in each chunk are put in `uploads`.
        """
        digest = functools.cache(digest_of)
        gated: dict[int, tuple[str, str]] = {}
        rows: list[dict[str, Any]] = []
        blobs: dict[str, str] = {}
        size, copies, model = 0, 0, None
        for position, job in enumerate(jobs, 1):
            if model and _is_copy(job, model):
                spec = job.spec.dumps()
                rows[-1]["twins"].append((spec, job.params is not None and json.dumps(job.params)))
                copies += 1
            else:
                row, after = job_row(job), None
                spec = row["spec"]
                row["twins"], model = [], job if _is_ready_at_once(job) else None
                if needs := job.dependencies:
                    if id(needs) not in gated:
                        gated[id(needs)] = needs.dumps(), build_gate(self._connection, needs)
                    after, row["fields"]["gate"] = gated[id(needs)]
                for field, text in (job_blobs(job) | {"after": after}).items():
                    if text is not None:
                        name = row["fields"][field] = digest(text)
                        home = blobs if len(text) <= _LARGEST_INLINE_BLOB else uploads
                        size += len(text) if home is blobs and name not in blobs else 0
                        home[name] = text
                rows.append(row)
            size += len(spec)
            is_full = len(rows) + copies // _COPIES_PER_JOB >= _CHUNK_JOBS or size >= _CHUNK_BYTES
            if is_full or position == len(jobs):
                yield json.dumps({"blobs": blobs, "jobs": rows})
                rows, blobs, size, copies, model = [], {}, 0, 0, None


def _is_ready_at_once(job: NewJob) -> bool:
    options = job.options
    waits = job.dependencies or options.begin is not None or options.max_running
    return not (waits or options.key or options.deadline is not None)


def _is_copy(job: NewJob, model: NewJob) -> bool:
    return job.terms == model.terms and (job.params is None) == (model.params is None)


def job_blobs(job: NewJob) -> dict[str, str | None]:
    texts = {"environment": job.environment, "sources": job.sources, "snapshot": job.snapshot}
    return {"shape": job.shape.text} | texts


def job_row(job: NewJob) -> dict[str, Any]:
    fields = job.options.values_for("record") | {
        "name": job.name,
        "owner": job.shape.owner,
        "params": None if job.params is None else json.dumps(job.params),
        "prepares": True if job.spec.prepare else None,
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


_GATE_BATCH = 1000


def build_gate(connection: Connection, dependencies: Dependencies) -> str:
    """Returns its token. A gate that no job comes to goes when its dependencies have ended."""
    gate = secrets.token_hex(8)
    for strict, ids in enumerate([dependencies.after_any, dependencies.after]):
        for start in range(0, len(ids), _GATE_BATCH):
            connection.script("watch", gate, strict, json.dumps(ids[start : start + _GATE_BATCH]))
    return gate
