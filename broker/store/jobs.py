"""Reads jobs."""

import contextlib
import itertools
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from vramq.broker.errors import InputError, UnknownJobError
from vramq.broker.model.attempts import Member
from vramq.broker.model.jobs import JobRecord, Owner, Sweep
from vramq.broker.model.specs import Dependencies, Request, Shape, Spec, load_shape
from vramq.broker.model.states import ACTIVE_STATES, FINAL_STATES, STATES, State
from vramq.broker.store import keys
from vramq.broker.store.connection import Connection
from vramq.broker.store.internal_errors import UNREADABLE
from vramq.broker.text import printable

_BATCH = 1000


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
        """Returns the jobs that exist, in the order asked. A damaged job has `damage`."""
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
                shape = shapes[row.get("shape", "")] if row else None
                if row and shape is None and self._has_other_shape(job_id, row):
                    jobs += self.find([job_id])
                elif row and (job := self._record(job_id, row, shape)):
                    jobs.append(job)
        return jobs

    def states(self, ids: Sequence[int]) -> list[State | None]:
        reads = [("HGET", f"{keys.JOB}{id}", "state") for id in ids]
        replies = zip(ids, self._connection.commands(reads, may_fail=True), strict=True)
        return [s if s is None or s in STATES else self._indexed_state(id) for id, s in replies]

    def spec(self, job_id: int) -> Spec | None:
        """Returns the job's spec, or None if it is gone or cannot be read."""
        return self.specs([job_id]).get(job_id)

    def with_spec(self, job_id: int) -> tuple[JobRecord, Spec | None]:
        """Returns the job and the spec that it had at the same moment."""
        while True:
            job, spec = self.get(job_id), self.spec(job_id)
            if job.damage or self.get(job_id).revision == job.revision:
                return job, spec

    def specs(self, ids: Sequence[int]) -> dict[int, Spec]:
        """Returns the specs by id, without those that are gone or cannot be read."""
        found = {}
        for start in range(0, len(ids), _BATCH):
            batch = ids[start : start + _BATCH]
            texts = self._connection.command("MGET", *(f"{keys.SPEC}{id}" for id in batch))
            for id, text in zip(batch, texts, strict=True):
                with contextlib.suppress(*UNREADABLE):
                    found[id] = Spec.loads(text or "")
        return found

    def with_keys(self, owner: Owner, wanted: Sequence[str]) -> dict[str, int]:
        """Returns the id of the job that has each --key, if there is one."""
        found: dict[str, int] = {}
        for start in range(0, len(wanted), _BATCH):
            batch = wanted[start : start + _BATCH]
            ids = self._connection.command(
                "HMGET", keys.KEYED, *(f"{owner.key}\n{k}" for k in batch)
            )
            found |= {key: int(id) for key, id in zip(batch, ids, strict=True) if id}
        return found

    def keys_starting(self, owner: Owner, prefix: str) -> dict[str, int]:
        """Returns the ids of the owner's jobs whose --key has the prefix, by key."""
        pattern = re.sub(r"[*?\[\]\\]", r"\\\g<0>", f"{owner.key}\n{prefix}") + "*"
        found: dict[str, int] = {}
        cursor = None
        while cursor != 0:
            cursor, page = self._connection.command(
                "HSCAN", keys.KEYED, cursor or 0, "MATCH", pattern, "COUNT", _BATCH
            )
            found |= {field.partition("\n")[2]: int(id) for field, id in page.items()}
        return found

    def blob(self, digest: str) -> str | None:
        text: str | None = self._connection.command("GET", keys.BLOB + digest)
        return text

    def tail(self, job_id: int, member: Member) -> bytes:
        """Returns the stored end of a member's log."""
        text: str = self._connection.command("HGET", f"{keys.TAIL}{job_id}", member.token) or ""
        return text.encode(errors="surrogateescape")

    def has_blob(self, digest: str) -> bool:
        """Tells whether a job uses the blob. After a restore, its text may be missing."""
        return bool(self._connection.command("HEXISTS", keys.BLOB_USERS, digest))

    def dependencies(self, job: JobRecord) -> Dependencies:
        return Dependencies.loads((job.after and self.blob(job.after)) or "{}")

    def awaited(self, job: JobRecord) -> list[int]:
        """Returns the ids of the job's dependencies that have not ended."""
        fields = self._connection.command("HKEYS", f"{keys.GATE}{job.gate}")
        return sorted(int(field) for field in fields if field.isdigit())

    def slot_holders(self, job: JobRecord) -> set[int]:
        """Returns the ids of the jobs that hold the slots of this job's group."""
        ids = self._connection.command("SMEMBERS", keys.SLOTS + job.group_key)
        return set(map(int, ids))

    def group_cap(self, job: JobRecord) -> int | None:
        """Returns the latest --max-running of this job's group."""
        cap = self._connection.command("HGET", keys.CAPS, job.group_key)
        return int(cap) if cap else None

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
        return sorted(int(id) for ids in self._connection.together(batch) for id in ids)

    def ends_of_queue(self, size: int) -> list[int]:
        """Returns the ids of the `size` oldest and the `size` newest queued jobs."""
        ranges = [("ZRANGE", keys.STATE + "queued", *span) for span in ((0, size - 1), (-size, -1))]
        return sorted({int(id) for ids in self._connection.commands(ranges) for id in ids})

    def queued_except(self, ids: Collection[int], skip: int, most: int) -> list[int]:
        """Returns the ids of some queued jobs in ascending order, as if those were not there."""
        stop = skip + len(ids) + most - 1
        found = [*map(int, self._connection.command("ZRANGE", keys.STATE + "queued", skip, stop))]
        skipped = sum(id < found[0] for id in ids) if found else 0
        return [id for id in found if id not in ids][skipped : skipped + most]

    def requeued(self) -> list[int]:
        """Returns the ids of the queued jobs that have had an attempt."""
        return sorted(map(int, self._connection.command("SMEMBERS", keys.REQUEUED)))

    def needing(self, ids: Sequence[int]) -> list[int]:
        """Returns the ids of the waiting jobs that need one of these to complete."""
        watchers = self._connection.commands([("SMEMBERS", f"{keys.WATCHERS}{id}") for id in ids])
        pairs = [(gate, id) for id, gates in zip(ids, watchers, strict=True) for gate in gates]
        needs = self._connection.commands([("HGET", keys.GATE + gate, id) for gate, id in pairs])
        gates = {gate for (gate, _), need in zip(pairs, needs, strict=True) if need == "1"}
        found = self._connection.commands([("ZRANGE", keys.GATED + gate, 0, -1) for gate in gates])
        return sorted({int(id) for some in found for id in some})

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

    def latest_owner(self, name: str) -> Owner:
        """Returns the owner who last submitted under that name."""
        uid = self._connection.command("HGET", keys.UIDS, name)
        return Owner.from_stored(name, uid)

    def owner_names(self) -> set[str]:
        """Returns the names of all who have submitted a job."""
        return {key.partition("\t")[0] for key in self._connection.command("HKEYS", keys.LAST)}

    def forget_owner(self, name: str) -> None:
        """Drops what was noted and learned under a name that has no jobs left."""
        for key in (keys.LAST, keys.UIDS, keys.STARTS, keys.LIMIT_RATIOS):
            fields = self._connection.command("HKEYS", key)
            if theirs := [field for field in fields if field.partition("\t")[0] == name]:
                self._connection.command("HDEL", key, *theirs)

    def in_group(self, owner: Owner, group: str) -> list[int]:
        ids = self._connection.command("ZRANGE", keys.GROUP + owner.group_key(group), 0, -1)
        return [int(id) for id in ids]

    def sweeps(self, most_ended: int | None = None) -> list[Sweep]:
        """Returns the live sweeps, and up to `most_ended` of those that ended last."""
        live = self._connection.command("ZCOUNT", keys.SWEEPS, "+inf", "+inf")
        stop = -1 if most_ended is None else live + most_ended - 1
        names = self._connection.command("ZREVRANGE", keys.SWEEPS, 0, stop)
        sweeps = map(self._sweep, names)
        return [sweep for sweep in sweeps if sweep]

    def _sweep(self, name: str) -> Sweep | None:
        reads = [("HGETALL", keys.SWEEP + name), ("ZCARD", keys.GROUP + name)]
        stored, size = self._connection.together(reads)
        counts = {state: int(number) for state, number in stored.items()}
        # The group may hold other jobs too, and all of them may lie at one end.
        others = size - sum(counts.values())
        ends = [(order, keys.GROUP + name, 0, others) for order in ("ZRANGE", "ZREVRANGE")]
        ids = sorted({int(id) for some in self._connection.commands(ends) for id in some})
        if others:
            marks = self._connection.commands(
                [("HEXISTS", f"{keys.JOB}{id}", "params") for id in ids]
            )
            ids = list(itertools.compress(ids, marks))
        jobs = self.find(ids[:1]) if counts else []
        return Sweep(jobs[0], ids[-1], counts) if jobs else None

    def last_of(self, owner: Owner) -> int | None:
        return int(self._connection.command("HGET", keys.LAST, owner.key) or 0) or None

    def last_id(self) -> int:
        return int(self._connection.command("HGET", keys.META, "last_id") or 0)

    def kept_for(self) -> float | None:
        """Returns the seconds for which ended jobs are kept, once a scheduler has set them."""
        keep_ms = self._connection.command("HGET", keys.META, "keep_ms")
        return int(keep_ms) / 1000 if keep_ms else None

    def counts(self) -> dict[State, int]:
        batch = [("ZCARD", keys.STATE + state) for state in STATES]
        return dict(zip(STATES, self._connection.together(batch), strict=True))

    def with_deadline(self) -> list[int]:
        """Returns the ids of the jobs that have a deadline and have not ended."""
        return sorted(map(int, self._connection.command("SMEMBERS", keys.DATED + "live")))

    def deadline_hit_rate(self) -> float | None:
        batch = [("SCARD", keys.DATED + verdict) for verdict in ("met", "missed")]
        met, missed = self._connection.together(batch)
        return met / (met + missed) if met or missed else None

    def unknown(self, job_id: int) -> InputError:
        if 0 < job_id <= self.last_id():
            return UnknownJobError(
                f"Job {job_id} has expired, or was removed. `vramq ls --all` lists those kept."
            )
        return UnknownJobError(f"There is no job {job_id}. `vramq ls --all` lists the jobs.")

    def _has_other_shape(self, job_id: int, row: dict[str, str]) -> bool:
        """Tells whether an update has come between the reads of a job and of its shape."""
        read = "HMGET", f"{keys.JOB}{job_id}", "shape", "revision"
        [found] = self._connection.commands([read], may_fail=True)
        return isinstance(found, list) and found != [row.get("shape"), row.get("revision")]

    def _record(self, job_id: int, row: dict[str, str], shape: str | None) -> JobRecord | None:
        try:
            return _parse(job_id, row, load_shape(shape or ""))
        except UNREADABLE:
            # A job that expired between our two reads has no shape either, and is in no index.
            state = self._indexed_state(job_id)
            return _damaged(job_id, row, state) if state else None

    def _indexed_state(self, job_id: int) -> State | None:
        reads = [("ZSCORE", keys.STATE + state, job_id) for state in STATES]
        scores = zip(STATES, self._connection.together(reads), strict=True)
        return next((state for state, score in scores if score is not None), None)


def _parse(job_id: int, row: dict[str, str], shape: Shape) -> JobRecord:
    numbers = range(1, int(row["attempt"]) + 1)
    attempts = [json.loads(row[f"attempt:{number}"]) for number in numbers]
    if row["state"] in ACTIVE_STATES and not attempts:
        raise ValueError("a job that has started has no attempt")
    return JobRecord.model_validate(row | {"id": job_id, "shape": shape, "attempts": attempts})


def _damaged(job_id: int, row: dict[str, str], state: State) -> JobRecord:
    """Returns a stand-in record, with enough to list the job, wait for it and cancel it."""
    owner = printable(row.get("owner") or "?", 200)
    return JobRecord(
        id=job_id,
        name=printable(row.get("name") or "?", 200),
        owner=owner,
        uid=int(row["uid"]) if row.get("uid", "").isdecimal() else None,
        priority=1,
        shape=Shape(owner=owner, kind="", request=Request(gpus=0)),
        state=state,
        held="held" in row,
        submitted_at=0,
        damage="its record cannot be read",
    )
