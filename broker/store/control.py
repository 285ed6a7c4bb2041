"""Changes existing jobs. Each method returns, for each job, why it was refused or None."""

import itertools
import json
import secrets
from collections.abc import Sequence

from vramq.broker.jobs import JobRecord, Placement, Refusal
from vramq.broker.store.connection import Connection
from vramq.broker.store.jobs import Jobs
from vramq.broker.store.submissions import build_gate

_BATCH = 250

Refusals = list[Refusal | None]


class Control:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def cancel(self, jobs: Sequence[JobRecord], by: str) -> Refusals:
        return self._apply("cancel", [job.id for job in jobs], by)

    def hold(self, jobs: Sequence[JobRecord]) -> Refusals:
        return self._apply("hold", [job.id for job in jobs])

    def release(self, jobs: Sequence[JobRecord]) -> Refusals:
        return self._apply("release", [job.id for job in jobs])

    def set_priority(self, jobs: Sequence[JobRecord], priority: int) -> Refusals:
        return self._apply("set_priority", [job.id for job in jobs], priority)

    def retry(self, jobs: Sequence[JobRecord]) -> Refusals:
        """Retries jobs in order of id, so that dependencies are queued before a gate needs them."""
        refusals: dict[int, Refusal | None] = {}
        in_order = sorted(jobs, key=lambda job: job.id)
        for after, like in itertools.groupby(in_order, key=lambda job: job.after):
            batch = list(like)
            gate = None
            if after:
                needs = Jobs(self._connection).dependencies(batch[0])
                # Whether an expired dependency completed is known only if the job then ran.
                if None in Jobs(self._connection).states(needs.after):
                    unknown = [job.id for job in batch if job.ended and not job.attempts]
                    refusals |= dict.fromkeys(unknown, "dependency_expired")
                    batch = [job for job in batch if job.id not in refusals]
                if batch:
                    gate = build_gate(self._connection, needs)
            targets = [(job.id, job.ended and job.reopened + 1, gate or False) for job in batch]
            refusals |= zip((job.id for job in batch), self._apply("retry", targets), strict=True)
        return [refusals[job.id] for job in jobs]

    def place(self, placement: Placement) -> str | None:
        """Starts a job on chosen cards. Returns None, the state that forbids it, or `full`."""
        refusal: str | None = self._connection.script(
            "place", placement.dumps(), secrets.token_hex(8)
        )
        return refusal

    def _apply(self, script: str, targets: Sequence[object], *arguments: str | int) -> Refusals:
        refusals: Refusals = []
        for start in range(0, len(targets), _BATCH):
            batch = json.dumps(targets[start : start + _BATCH])
            refusals += self._connection.script(script, batch, *arguments)
        return refusals
