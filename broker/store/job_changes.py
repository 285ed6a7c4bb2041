"""Changes existing jobs. Each method returns, for each job, why it was refused or None.

An admin's hold or cancel binds: a caller who `is_bound` cannot undo it.
"""

import functools
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vramq.broker.host import accounts
from vramq.broker.model.jobs import JobRecord, Refusal
from vramq.broker.model.placements import Placement
from vramq.broker.model.specs import Model, Shape, Spec
from vramq.broker.store.connection import Connection
from vramq.broker.store.jobs import Jobs
from vramq.broker.store.reports import Reports
from vramq.broker.store.submissions import build_gate, digest_of

_BATCH = 250

Refusals = list[Refusal | None]


class Change(Model):
    """What `update` or `retry` changes in each of its jobs."""

    priority: int | None = None
    deadline: int | None = None
    time_s: float | None = None
    max_running: int | None = None
    resizes: bool = False
    """Whether it changes what the job books."""
    sets_vram: bool = False


class NewRequest(NamedTuple):
    """The shape and spec that replace a job's own."""

    shape: Shape
    spec: Spec
    revision: int
    """The revision of the job that they were made from. A job with a later one refuses them."""


Requests = Mapping[int, NewRequest]


class JobChanges:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def cancel(
        self,
        jobs: Sequence[JobRecord],
        by: str,
        *,
        spare_started: bool = False,
        binds: bool = False,
    ) -> Refusals:
        return self._apply("cancel", [job.id for job in jobs], by, int(spare_started), int(binds))

    def prune(self, jobs: Sequence[JobRecord], by: str, *, binds: bool = False) -> Refusals:
        return self._apply("prune", [job.id for job in jobs], by, int(binds))

    def requeue(self, jobs: Sequence[JobRecord], by: str) -> Refusals:
        return self._apply("requeue", [job.id for job in jobs], by)

    def signal(self, jobs: Sequence[JobRecord], number: int, to: str | None) -> Refusals:
        return self._apply("signal", [job.id for job in jobs], number, to or "")

    def hold(self, jobs: Sequence[JobRecord], admin: str = "") -> Refusals:
        return self._apply("hold", [job.id for job in jobs], admin)

    def release(
        self, jobs: Sequence[JobRecord], *, is_bound: bool = False, only_restore: bool = False
    ) -> Refusals:
        """With `only_restore`, a job that a person has held stays held."""
        return self._apply("release", [job.id for job in jobs], int(is_bound), int(only_restore))

    def remove(self, ids: Sequence[int]) -> Refusals:
        return self._apply("remove", ids)

    def doubt(self, ids: Sequence[int], backup_at: int) -> None:
        self._apply("restore/doubt", ids, backup_at)

    def update(
        self, jobs: Sequence[JobRecord], change: Change, requests: Requests | None = None
    ) -> Refusals:
        targets = [(job.id, _stored(requests, job)) for job in jobs]
        return self._apply("update", targets, change.dumps())

    def retry(
        self,
        jobs: Sequence[JobRecord],
        change: Change | None = None,
        requests: Requests | None = None,
        *,
        is_bound: bool = False,
    ) -> Refusals:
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
            targets = [
                (job.id, job.ended and job.reopened, gate or False, _stored(requests, job))
                for job in batch
            ]
            answers = self._apply("retry", targets, (change or Change()).dumps(), int(is_bound))
            refusals |= zip((job.id for job in batch), answers, strict=True)
        return [refusals[job.id] for job in jobs]

    def place(self, placement: Placement) -> str | None:
        """Starts a job on chosen cards. Returns None, the state that forbids it, or `full`."""
        refusal: str | None = self._connection.script_once("place", placement.dumps())
        return refusal

    def give_uids(self, uids: Mapping[int, int | None]) -> None:
        """Gives jobs their owners' uids, by id. None stands for the uid that the owner has now."""
        uid_of = functools.cache(_uid_of)
        owners = Reports(self._connection).fields([*uids], "owner")
        self._apply("give_uids", [(id, uids[id] or uid_of(owner or "")) for id, owner in owners])

    def _apply(self, script: str, targets: Sequence[object], *arguments: str | int) -> Refusals:
        refusals: Refusals = []
        for start in range(0, len(targets), _BATCH):
            batch = json.dumps(targets[start : start + _BATCH])
            refusals += self._connection.script_once(script, batch, *arguments)
        return refusals


def _uid_of(name: str) -> int:
    # The jobs of a name without an account must not pass to a later account of that name.
    return account.pw_uid if (account := accounts.find(name)) else -1


def _stored(requests: Requests | None, job: JobRecord) -> tuple[str, str, str, int] | bool:
    if not requests:
        return False
    shape, spec, revision = requests[job.id]
    text = shape.canonical()
    return digest_of(text), text, spec.dumps(), revision
