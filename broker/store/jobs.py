"""Reads jobs."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from vramq.broker.errors import InputError, UnknownJobError
from vramq.broker.jobs import JobRecord, Sweep
from vramq.broker.specs import Dependencies, Request, Shape, Spec, load_shape
from vramq.broker.states import ACTIVE_STATES, FINAL_STATES, STATES, State
from vramq.broker.store import keys
from vramq.broker.store.connection import Connection
from vramq.broker.store.faults import UNREADABLE
from vramq.broker.text import printable

_BATCH = 1000
_CANCELLED_BY = "cancelled by "


class Jobs:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def get(self, job_id: int) -> JobRecord:
        return self.get_all([job_id])[0]

    def get_all(self, ids: Sequence[int]) -> list[JobRecord]:
        jobs = self.find(ids)
        if missing := set(ids).difference(job.id for job in jobs):
            raise self.unknown(min(missing))
        return jobs

    def find(self, ids: Sequence[int]) -> list[JobRecord]:
        """Returns the jobs that exist, in the order asked. A damaged job has a `fault`."""
        jobs = []
        shapes: dict[str, str | None] = {}
        for start in range(0, len(ids), _BATCH):
            batch = ids[start : start + _BATCH]
            reads = [("HGETALL", f"{keys.JOB}{id}") for id in batch]
            replies = self._connection.commands(reads, may_fail=True)
            rows = [row if isinstance(row, dict) else {"state": ""} for row in replies]
            digests = list({row.get("shape", "") for row in rows if row}.difference(shapes))
            if digests:
                texts = self._connection.command("MGET", *(keys.BLOB + d for d in digests))
                shapes |= zip(digests, texts, strict=True)
            for job_id, row in zip(batch, rows, strict=True):
                job = self._record(job_id, row, shapes[row.get("shape", "")]) if row else None
                if job:
                    jobs.append(job)
        return jobs

    def states(self, ids: Sequence[int]) -> list[State | None]:
        reads = [("HGET", f"{keys.JOB}{id}", "state") for id in ids]
        replies = zip(ids, self._connection.commands(reads, may_fail=True), strict=True)
        return [s if s is None or s in STATES else self._indexed_state(id) for id, s in replies]

    def spec(self, job_id: int) -> Spec | None:
        """Returns the job's spec, or None if it is gone or cannot be read."""
        try:
            return Spec.loads(self._connection.command("GET", f"{keys.SPEC}{job_id}") or "")
        except UNREADABLE:
            return None

    def blob(self, digest: str) -> str | None:
        text: str | None = self._connection.command("GET", keys.BLOB + digest)
        return text

    def has_blob(self, digest: str) -> bool:
        return bool(self._connection.command("EXISTS", keys.BLOB + digest))

    def dependencies(self, job: JobRecord) -> Dependencies:
        return Dependencies.loads((job.after and self.blob(job.after)) or "{}")

    def awaited(self, job: JobRecord) -> list[int]:
        """Returns the ids of the job's dependencies that have not ended."""
        fields = self._connection.command("HKEYS", f"{keys.GATE}{job.gate}")
        return sorted(int(field) for field in fields if field.isdigit())

    def slot_holders(self, job: JobRecord) -> set[int]:
        """Returns the ids of the jobs that hold the slots of this job's group."""
        ids = self._connection.command("SMEMBERS", f"{keys.SLOTS}{job.owner}\n{job.group}")
        return set(map(int, ids))

    def group_cap(self, job: JobRecord) -> int | None:
        """Returns the latest --max-running of this job's group."""
        cap = self._connection.command("HGET", keys.CAPS, f"{job.owner}\n{job.group}")
        return int(cap) if cap else job.max_running

    def result(self, job_id: int) -> Any:
        """Returns the result of a completed call, or None for a command."""
        return json.loads(self._connection.command("GET", f"{keys.RESULT}{job_id}") or "null")

    def in_states(
        self, states: Iterable[State], limit: int | None = None, *, singles: bool = False
    ) -> list[int]:
        """Returns up to `limit` ids per state: the oldest live jobs, or the last to end."""
        index = keys.SINGLES if singles else keys.STATE
        stop = -1 if limit is None else limit - 1
        batch = [
            ("ZREVRANGE" if state in FINAL_STATES else "ZRANGE", index + state, 0, stop)
            for state in states
        ]
        return sorted(
            int(id) for ids in self._connection.commands(batch, atomic=True) for id in ids
        )

    def ends_of_queue(self, size: int) -> list[int]:
        """Returns the ids of the `size` oldest and the `size` newest queued jobs."""
        ranges = [("ZRANGE", keys.STATE + "queued", *span) for span in ((0, size - 1), (-size, -1))]
        return sorted({int(id) for ids in self._connection.commands(ranges) for id in ids})

    def queued_by_owner(self) -> Counter[str]:
        reads = [("HGET", f"{keys.JOB}{id}", "owner") for id in self.in_states(["queued"])]
        return Counter(self._connection.commands(reads, may_fail=True))

    def ended_since(self, since: int, states: Iterable[State] = FINAL_STATES) -> list[int]:
        batch = [("ZRANGEBYSCORE", keys.STATE + state, since, "+inf") for state in states]
        return sorted(int(id) for ids in self._connection.commands(batch) for id in ids)

    def vram_history(self, job_id: int) -> list[tuple[int, int]]:
        """Returns each time at which rank 0's measured VRAM changed, with the new MiB."""
        text = self._connection.command("GET", f"{keys.HISTORY}{job_id}") or ""
        return [(int(at), int(mb)) for at, mb in map(str.split, text.splitlines())]

    def in_group(self, owner: str, group: str) -> list[int]:
        ids = self._connection.command("ZRANGE", f"{keys.GROUP}{owner}\n{group}", 0, -1)
        return [int(id) for id in ids]

    def sweeps(self, most_ended: int | None = None) -> list[Sweep]:
        """Returns the live sweeps, and up to `most_ended` of those that ended last."""
        live = self._connection.command("ZCOUNT", keys.SWEEPS, "+inf", "+inf")
        stop = -1 if most_ended is None else live + most_ended - 1
        names = self._connection.command("ZREVRANGE", keys.SWEEPS, 0, stop)
        sweeps = (self.sweep(*name.split("\n")) for name in names)
        return [sweep for sweep in sweeps if sweep]

    def sweep(self, owner: str, group: str) -> Sweep | None:
        name = f"{owner}\n{group}"
        ends = [("ZRANGE", keys.GROUP + name, at, at) for at in (0, -1)]
        counts, first, last = self._connection.commands(
            [("HGETALL", keys.SWEEP + name), *ends], atomic=True
        )
        jobs = self.find([int(id) for id in first]) if counts else []
        if not jobs:
            return None
        return Sweep(jobs[0], int(last[0]), {state: int(n) for state, n in counts.items()})

    def last_of(self, owner: str) -> int | None:
        return int(self._connection.command("HGET", keys.LAST, owner) or 0) or None

    def last_id(self) -> int:
        return int(self._connection.command("HGET", keys.META, "last_id") or 0)

    def kept_for(self) -> float | None:
        """Returns the seconds for which ended jobs are kept, once a scheduler has set them."""
        keep_ms = self._connection.command("HGET", keys.META, "keep_ms")
        return int(keep_ms) / 1000 if keep_ms else None

    def counts(self) -> dict[State, int]:
        batch = [("ZCARD", keys.STATE + state) for state in STATES]
        return dict(zip(STATES, self._connection.commands(batch, atomic=True), strict=True))

    def with_deadline(self) -> list[int]:
        """Returns the ids of the jobs that have a deadline and have not ended."""
        return sorted(map(int, self._connection.command("SMEMBERS", keys.DATED + "live")))

    def deadline_hit_rate(self) -> float | None:
        batch = [("SCARD", keys.DATED + verdict) for verdict in ("met", "missed")]
        met, missed = self._connection.commands(batch, atomic=True)
        return met / (met + missed) if met or missed else None

    def unknown(self, job_id: int) -> InputError:
        if 0 < job_id <= self.last_id():
            return UnknownJobError(f"Job {job_id} has expired. `vramq ls --all` lists those kept.")
        return UnknownJobError(f"There is no job {job_id}. `vramq ls --all` lists the jobs.")

    def _record(self, job_id: int, row: dict[str, str], shape: str | None) -> JobRecord | None:
        try:
            return _parse(job_id, row, load_shape(shape or ""))
        except UNREADABLE:
            # A job that expired between our two reads has no shape either, and is in no index.
            state = self._indexed_state(job_id)
            return _damaged(job_id, row, state) if state else None

    def _indexed_state(self, job_id: int) -> State | None:
        reads = [("ZSCORE", keys.STATE + state, job_id) for state in STATES]
        scores = zip(STATES, self._connection.commands(reads, atomic=True), strict=True)
        return next((state for state, score in scores if score is not None), None)


def _parse(job_id: int, row: dict[str, str], shape: Shape) -> JobRecord:
    numbers = range(1, int(row["attempt"]) + 1)
    attempts = [json.loads(row[f"attempt:{number}"]) for number in numbers]
    if row["state"] in ACTIVE_STATES and not attempts:
        raise ValueError("a job that has started has no attempt")
    # Release 0.2.0 recorded who cancelled a job only in the words of the reason.
    if "cancelled_by" not in row and row.get("reason", "").startswith(_CANCELLED_BY):
        row["cancelled_by"] = row["reason"].removeprefix(_CANCELLED_BY)
    return JobRecord.model_validate(row | {"id": job_id, "shape": shape, "attempts": attempts})


def _damaged(job_id: int, row: dict[str, str], state: State) -> JobRecord:
    """Returns a stand-in record, with enough to list the job, wait for it and cancel it."""
    owner = printable(row.get("owner") or "?", 200)
    return JobRecord(
        id=job_id,
        name=printable(row.get("name") or "?", 200),
        owner=owner,
        priority=1,
        shape=Shape(owner=owner, kind="", request=Request(gpus=0)),
        state=state,
        held="held" in row,
        submitted_at=0,
        fault="its record cannot be read",
    )
