"""Reads the cluster state for `vramq why` and the like, and parses its parts for the leader."""

import contextlib
import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

from vramq.broker.model.cluster_state import (
    LONGEST_ORDER,
    MOST_SETS_READ,
    PRIORITIES,
    ClusterState,
    Estimates,
    Head,
    Level,
    QueuePosition,
    QueueSummary,
    ReadySet,
    Reservation,
    Starts,
    Unread,
    levels,
)
from vramq.broker.model.constants import HEADS, LEASE_MS
from vramq.broker.model.hosts import Inventory, Status
from vramq.broker.model.policy import Policy
from vramq.broker.model.specs import NewJob, Shape, load_shape
from vramq.broker.model.vram_sizes import Growth
from vramq.broker.store import keys
from vramq.broker.store.connection import Connection, as_dict
from vramq.broker.store.hosts import Hosts, parse_inventories
from vramq.broker.store.internal_errors import UNREADABLE

_BATCH = 100
# With more ready sets, a forecast would get no further than its first plan.
_MOST_SETS_HURRIED = 3000
_TIMERS_SEARCHED = 2000
_MOST_ARRIVALS = 200
_POLICY_FIELDS = tuple(Policy.model_fields)


class ClusterStates:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def current(
        self, including: Iterable[str] = (), *, with_later: bool = False, is_hurried: bool = False
    ) -> ClusterState:
        """Reads the state in parts, so a job that starts meanwhile may be doubled or missing.

        Of a long queue, it has the sets that the leader's summary names, and those in `including`.
        While there is no summary, it has all sets, or if the caller is hurried, none.
        """
        size, summary = self._size_and_summary()
        if summary:
            names = [
                *dict.fromkeys(chain(*summary.first, summary.others, summary.smaller, including))
            ]
        elif is_hurried and size > _MOST_SETS_HURRIED:
            names = []
        else:
            names = self._connection.command("SMEMBERS", keys.READY_SETS)
        fields, sets = self._read_sets({*names, *(summary.samples if summary else ())})
        ready_sets = [sets[name] for name in names if name in sets]
        arrivals, has_more = self._arrivals()
        unread = _unread(summary, sets) if summary else Unread()
        return ClusterState(
            hosts=Hosts(self._connection).all(),
            ready_sets=self._with_later(ready_sets) if with_later else ready_sets,
            policy=self.policy(),
            arrivals=arrivals,
            totals=summary.totals() if summary else None,
            unread=unread._replace(has_arrivals=has_more),
            **fields,
        )

    def levels(self) -> dict[int, Level]:
        if summary := self._size_and_summary()[1]:
            return summary.levels
        names = self._connection.command("SMEMBERS", keys.READY_SETS)
        return levels(self._read_sets(names)[1].values())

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

    def _size_and_summary(self) -> tuple[int, QueueSummary | None]:
        reads = [("SCARD", keys.READY_SETS), ("PTTL", keys.LEASE), ("GET", keys.SUMMARY)]
        size, lease_ms, text = self._connection.commands(reads)
        is_valid = text and size > MOST_SETS_READ and is_lease_held(lease_ms)
        return size, QueueSummary.loads(text) if is_valid else None

    def _read_sets(self, names: Iterable[str]) -> tuple[dict[str, Any], dict[str, ReadySet]]:
        """Returns the cluster's other fields, and those of the sets that hold a job."""
        wanted, sets = [[name] for name in names], {}
        # The loop runs at least once, since each reply also holds the cluster's other fields.
        for start in range(0, len(wanted) + 1, _BATCH):
            cluster, rows = self._describe(wanted[start : start + _BATCH])
            for row in (row for row in rows if row[1]):
                # The scheduler reports a set that cannot be read, and sets its jobs aside.
                with contextlib.suppress(*UNREADABLE):
                    sets[row[0]] = parse_ready_set(row)
        return parse_cluster(*cluster), sets

    def _arrivals(self) -> tuple[list[ReadySet], bool]:
        """Also tells whether there are more."""
        found = []
        rows, has_more = self._connection.script("arrivals", _TIMERS_SEARCHED, _MOST_ARRIVALS)
        for at, ids, row in rows:
            with contextlib.suppress(*UNREADABLE):
                heads = [Head(id, int(at) / 1000) for id in sorted(map(int, ids))]
                ready = parse_ready_set(row)
                found.append(ready._replace(id=f"{ready.id} at {at}", heads=heads, size=len(heads)))
        return found, bool(has_more)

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


def _unread(summary: QueueSummary, sets: Mapping[str, ReadySet]) -> Unread:
    # Some of the sets that the summary names have started since.
    left = ([name for name in names if name in sets] for names in summary.first)
    samples = [sets[id]._replace(size=size) for id, size in summary.samples.items() if id in sets]
    return Unread(frozenset([*(names[-1] for names in left if names), *summary.smaller]), samples)


def is_lease_held(left_ms: int) -> bool:
    """A lease with more than its length left is from before the clock was set back."""
    return 0 <= left_ms <= LEASE_MS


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
