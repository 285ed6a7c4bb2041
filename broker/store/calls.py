"""The calls of warm functions. They bypass the planner, as lua/includes/pools.lua describes."""

import json
from collections.abc import Sequence
from typing import Literal

from vramq.broker.errors import patiently
from vramq.broker.model.specs import NewJob
from vramq.broker.store import keys
from vramq.broker.store.connection import Connection
from vramq.broker.store.submissions import digest_of, job_blobs, job_row

_BATCH = 250
_BATCH_BYTES = 2 << 20
_PATIENCE_S = 10

Step = Literal["join", "take", "leave"]


class Calls:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def has_pool(self, pool: str) -> bool:
        return bool(self._connection.command("EXISTS", keys.POOL + pool))

    def awaited_process(self, pool: str) -> int | None:
        """Returns the id of the job that the pool's calls wait for, if it has no process yet."""
        reads = [("HGET", keys.POOL + pool, "spare"), ("EXISTS", keys.WARM_PROCESSES + pool)]
        spare, has_process = self._connection.commands(reads)
        return int(spare) if spare and not has_process else None

    def queue(
        self, warm_job: NewJob, calls: Sequence[tuple[str, str]], timeout_s: float | None
    ) -> None:
        """Queues pairs of a call's id and arguments. `warm_job` starts a process for them."""
        pool = warm_job.shape.request.pool or ""
        patience_ms = 0 if timeout_s is None else max(1, round(timeout_s * 1000))
        batch: list[str] = []
        size = 0
        for position, call in enumerate(calls, 1):
            batch += call
            size += len(call[1])
            if len(batch) >= 2 * _BATCH or size >= _BATCH_BYTES or position == len(calls):
                if not self._send(pool, "", patience_ms, *batch):
                    self._send(pool, _template(warm_job), patience_ms, *batch)
                batch, size = [], 0

    def cancel(self, call: str) -> None:
        self._connection.script("cancel_call", call)

    def replies(self, client: str, after: str, block_s: float) -> tuple[str, dict[str, str]]:
        """Returns the next position in the client's stream, and the outcomes by call id."""
        key = keys.REPLIES + client
        found = self._connection.command(
            "XREAD", "COUNT", 1000, "BLOCK", round(block_s * 1000), "STREAMS", key, after
        )
        entries = found[0][1] if found else []
        outcomes = {entry["call"]: entry["outcome"] for _, entry in entries}
        return entries[-1][0] if entries else after, outcomes

    def drop_replies(self, client: str, before: str) -> None:
        """Drops what has been read, which includes the reply at that position."""
        key = keys.REPLIES + client
        self._connection.commands([("XTRIM", key, "MINID", before), ("XDEL", key, before)])

    def are_live(self, calls: Sequence[str]) -> list[bool]:
        return self._connection.commands([("HEXISTS", keys.CALL + id, "arguments") for id in calls])

    def take(self, pool: str, job: int, step: Step, call: str, outcome: str) -> list[str] | int:
        reply: list[str] | int = self._connection.script(
            "take_call", pool, job, step, call, outcome
        )
        return reply

    def await_one(self, pool: str, seconds: float) -> None:
        """Blocks until a call is waiting. The call is moved onto itself, so it cannot be lost."""
        key = keys.CALLS + pool
        self._connection.command("BLMOVE", key, key, "LEFT", "LEFT", f"{max(seconds, 0.01):.3f}")

    def _send(self, *arguments: str | int) -> bool:
        return bool(patiently(lambda: self._connection.script("call", *arguments), _PATIENCE_S))


def _template(job: NewJob) -> str:
    row = job_row(job)
    texts = {field: text for field, text in job_blobs(job).items() if text}
    row["fields"] |= {field: digest_of(text) for field, text in texts.items()}
    return json.dumps({"row": row, "blobs": {digest_of(text): text for text in texts.values()}})
