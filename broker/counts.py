"""What the store has counted, for the metrics."""

from typing import NamedTuple

from vramq.broker.states import State


class Histogram(NamedTuple):
    counts: dict[float, int]
    """The count of each bucket, by its upper bound in seconds. The counts are not cumulative."""
    total_s: float


class Counts(NamedTuple):
    ended: dict[State, int]
    waits: dict[int, Histogram]
    """The waits from when a job could start until its first start, by priority."""
    passes: Histogram
