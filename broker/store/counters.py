"""Counts that only grow, for Prometheus. They outlast the jobs that they count.

The hash has `ended:STATE`, and for each histogram `NAME:BOUND` and `NAME:sum`, in seconds.
"""

import bisect
import math
from collections import Counter
from collections.abc import Sequence

from vramq.broker.cluster_state import PRIORITIES
from vramq.broker.constants import WAIT_BOUNDS_S
from vramq.broker.counts import Counts, Histogram
from vramq.broker.states import FINAL_STATES
from vramq.broker.store import keys
from vramq.broker.store.connection import Connection

_WAIT_BOUNDS_S = (*WAIT_BOUNDS_S, math.inf)
_PASS_BOUNDS_S = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, math.inf)


class Counters:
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
        batch = [("HINCRBY", keys.TALLIES, f"pass:{bound}", n) for bound, n in counts.items()]
        total = ("HINCRBYFLOAT", keys.TALLIES, "pass:sum", f"{sum(seconds):.6f}")
        self._connection.commands([*batch, total], atomic=True)
