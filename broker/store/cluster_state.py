"""Reads the cluster state for `vramq why` and the like, and parses its parts for the leader."""

import contextlib
import functools
import json
from collections.abc import Sequence
from typing import Any

from vramq.broker.model.cluster_state import (
    LONGEST_ORDER,
    PRIORITIES,
    ClusterState,
    Estimates,
    Head,
    QueuePosition,
    ReadySet,
    Reservation,
    Starts,
)
from vramq.broker.model.constants import HEADS
from vramq.broker.model.hosts import Inventory, Status
from vramq.broker.model.policy import Policy
from vramq.broker.model.specs import NewJob, Shape, load_shape
from vramq.broker.model.vram_sizes import Growth
from vramq.broker.store import keys
from vramq.broker.store.connection import Connection, as_dict
from vramq.broker.store.hosts import Hosts, parse_inventories
from vramq.broker.store.internal_errors import UNREADABLE

_BATCH = 100
_POLICY_FIELDS = tuple(Policy.model_fields)


class ClusterStates:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def current(self, *, with_later: bool = False, most_sets: int | None = None) -> ClusterState:
        """Reads the state in parts, so a job that starts meanwhile may be doubled or missing.

        If there are more than `most_sets` ready sets, it has none.
        """
        is_long = most_sets and self._connection.command("SCARD", keys.READY_SETS) > most_sets
        names = [] if is_long else self._connection.command("SMEMBERS", keys.READY_SETS)
        wanted = [[name] for name in names]
        ready_sets = []
        # The loop runs at least once, since each reply also holds the cluster's other fields.
        for start in range(0, len(wanted) + 1, _BATCH):
            cluster, rows = self._describe(wanted[start : start + _BATCH])
            for row in (row for row in rows if row[1]):
                # The scheduler reports a set that cannot be read, and sets its jobs aside.
                with contextlib.suppress(*UNREADABLE):
                    ready_sets.append(parse_ready_set(row))
        return ClusterState(
            hosts=Hosts(self._connection).all(),
            ready_sets=self._with_later(ready_sets) if with_later else ready_sets,
            policy=self.policy(),
            **parse_cluster(*cluster),
        )

    def policy(self) -> Policy:
        """Returns the policy that the leading scheduler stored."""
        return _policy(*self._connection.command("HMGET", keys.META, *_POLICY_FIELDS))

    def policy_and_inventories(self) -> tuple[Policy, list[tuple[Inventory, Status]]]:
        """Reads both in one round trip, which makes a loop of submissions a tenth quicker."""
        rows, values = self._connection.script("inventories", *_POLICY_FIELDS)
        return _policy(*values), parse_inventories(rows)

    def positions(self, ids: Sequence[int]) -> dict[int, QueuePosition]:
        """Returns the position of each of these jobs that is queued."""
        rows = []
        for start in range(0, len(ids), _BATCH):
            rows += self._connection.script("find_in_sets", json.dumps(ids[start : start + _BATCH]))
        return {id: QueuePosition(*row) for id, row in zip(ids, rows, strict=True) if row}

    def ready_set(self, position: QueuePosition, shape: Shape) -> ReadySet:
        """Returns the ready set at that position, which is empty if all its jobs are held."""
        return parse_ready_set(self._describe([[position.ready_set, shape.text]])[1][0])

    def ready_set_for(self, job: NewJob) -> ReadySet:
        """Returns an empty ready set that holds what is known about the job's kind."""
        return self.ready_set(QueuePosition(f"{job.options.priority}:::::", 0), job.shape)

    def _with_later(self, sets: list[ReadySet]) -> list[ReadySet]:
        long = [ready for ready in sets if ready.size > len(ready.heads)]
        limit = ("LIMIT", 0, LONGEST_ORDER)
        replies = self._connection.commands(
            [("ZRANGEBYSCORE", keys.READY + s.id, s.heads[-1].id + 1, "+inf", *limit) for s in long]
        )
        later = {s.id: [*map(int, ids)] for s, ids in zip(long, replies, strict=True)}
        return [ready._replace(later=later.get(ready.id, ())) for ready in sets]

    def _describe(self, wanted: Sequence[Sequence[str]]) -> Any:
        return self._connection.script("describe_sets", HEADS, json.dumps(wanted))


def parse_cluster(
    now: int,
    usual_ms: str | None,
    starts: list[str],
    reservations: str | None,
    limit_ratios: list[str],
) -> dict[str, Any]:
    """Returns the fields of a ClusterState other than its hosts, ready sets and policy."""
    counted = {owner: text.split() for owner, text in as_dict(starts).items()}
    return {
        "now": now / 1000,
        "usual_run_s": _seconds(usual_ms),
        "starts": {owner: Starts(float(n), int(at) / 1000) for owner, (n, at) in counted.items()},
        "reservations": [Reservation(**each) for each in json.loads(reservations or "[]")],
        "limit_ratios": {owner: float(times) for owner, times in as_dict(limit_ratios).items()},
    }


def parse_ready_set(row: Sequence[Any]) -> ReadySet:
    id, size, heads, shape, learned, (run_ms, busy_percent), parts = row
    priority, vram_mb, least_mb, deadline, avoid, unreachable_on, ran_ms = parts
    if int(priority) not in PRIORITIES:
        raise ValueError(f"{priority} is not a priority")
    return ReadySet(
        id=id,
        priority=int(priority),
        shape=load_shape(shape),
        heads=[Head(int(job), int(since) / 1000) for job, since in heads],
        size=size,
        learned_mb=learned,
        growth=Growth(int(vram_mb), int(least_mb)) if vram_mb else None,
        avoid=avoid or None,
        unreachable_on=tuple(filter(None, unreachable_on.split(","))),
        run_time_s=_seconds(run_ms),
        busy_percent=busy_percent and int(busy_percent),
        deadline=_seconds(deadline),
        ran_s=_seconds(ran_ms) or 0,
    )


def parse_estimates(
    usual: Sequence[Any], learned_mb: int | None, measured_mb: int | None
) -> Estimates:
    run_ms, busy_percent = usual
    return Estimates(_seconds(run_ms), learned_mb, measured_mb, busy_percent and int(busy_percent))


@functools.lru_cache(maxsize=1)
def _policy(*stored: str | None) -> Policy:
    given = zip(_POLICY_FIELDS, stored, strict=True)
    return Policy.model_validate({name: value for name, value in given if value})


def _seconds(ms: str | None) -> float | None:
    return int(ms) / 1000 if ms else None
