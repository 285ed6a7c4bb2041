"""Reads what reports and metrics need: a few facts about very many jobs, and counts."""

import bisect
import json
import math
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_core import from_json

from vramq.broker.model.cluster_state import PRIORITIES
from vramq.broker.model.constants import WAIT_BOUNDS_S
from vramq.broker.model.curves import History
from vramq.broker.model.reports import Counts, Histogram, Trial
from vramq.broker.model.states import FINAL_STATES, STATES, counts_as_failed
from vramq.broker.store import keys
from vramq.broker.store.connection import Connection
from vramq.broker.store.internal_errors import UNREADABLE

# Redis does nothing else while it reads a batch, which takes a few milliseconds.
_BATCH = 2000
_WAIT_BOUNDS_S = (*WAIT_BOUNDS_S, math.inf)
_PASS_BOUNDS_S = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, math.inf)


class Reports:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def fields(self, ids: Sequence[int], *names: str) -> Iterator[tuple[Any, ...]]:
        """Yields each job's id and those fields as they are stored. A missing field is None."""
        for start in range(0, len(ids), _BATCH):
            batch = ids[start : start + _BATCH]
            values = self._connection.script("read_fields", json.dumps(batch), *names)
            yield from zip(
                batch, *(values[n :: len(names)] for n in range(len(names))), strict=True
            )

    def histories(self, ids: Sequence[int]) -> list[History]:
        texts = (
            self._connection.command("MGET", *(f"{keys.CURVES}{id}" for id in ids)) if ids else []
        )
        return [*map(History.loads, texts)]

    def commands(self, ids: Sequence[int]) -> Iterator[str]:
        """Yields each job's command or function. It is empty if the spec is gone or damaged."""
        # This reads the specs itself, since `Jobs.specs` validates them, which slows a large group.
        for start in range(0, len(ids), _BATCH):
            names = (f"{keys.SPEC}{id}" for id in ids[start : start + _BATCH])
            yield from map(_command, self._connection.command("MGET", *names))

    def trials(self, ids: Sequence[int]) -> list[Trial]:
        """Returns those of the jobs that exist. A damaged job has no parameters and no figures."""
        found = []
        names = ("state", "params", "figures", "reason", "finished_at", "changed_code", "pruned")
        rows = self.fields(ids, *names, "cancelled_by")
        for id, state, params, figures, reason, ended, changed, pruned, cancelled_by in rows:
            if state not in STATES:
                continue
            try:
                values = stored_object(params), stored_object(figures), reason, ended and int(ended)
            except UNREADABLE:
                values = {}, {}, "its record cannot be read", None
            marks = bool(pruned and state == "complete"), counts_as_failed(state, cancelled_by)
            found.append(Trial(id, state, *values, changed, *marks))
        return found


def _command(text: str | None) -> str:
    try:
        spec = stored_object(text)
        return str(spec["call"]["function"]) if "call" in spec else shlex.join(spec["command"])
    except UNREADABLE:
        return ""


def stored_object(text: str | None) -> dict[str, Any]:
    if not text:
        return {}
    try:
        found = from_json(text)
    except (ValueError, TypeError):
        # The standard parser takes twice as long, but accepts text that is not valid Unicode.
        found = json.loads(text)
    return found if isinstance(found, dict) else {}


class Counters:
    """Counts that only grow, for Prometheus. They outlast the jobs that they count.

    The hash has `ended:STATE`, and for each histogram `NAME:BOUND` and `NAME:sum`, in seconds.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def current(self) -> Counts:
        stored = self._connection.command("HGETALL", keys.TALLIES)

        def histogram(name: str, bounds: Sequence[float]) -> Histogram:
            counts = {float(bound): int(stored.get(f"{name}:{bound}", 0)) for bound in bounds}
            return Histogram(counts, float(stored.get(f"{name}:sum", 0)))

        return Counts(
            ended={state: int(stored.get(f"ended:{state}", 0)) for state in FINAL_STATES},
            waits={level: histogram(f"wait:{level}", _WAIT_BOUNDS_S) for level in PRIORITIES},
            passes=histogram("pass", _PASS_BOUNDS_S),
        )

    def add_passes(self, seconds: Sequence[float]) -> None:
        counts = Counter(_PASS_BOUNDS_S[bisect.bisect_left(_PASS_BOUNDS_S, s)] for s in seconds)
        amounts = {f"pass:{bound}": n for bound, n in counts.items()}
        self._connection.script_once("count", json.dumps(amounts | {"pass:sum": sum(seconds)}))
