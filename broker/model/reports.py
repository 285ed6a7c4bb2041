"""What reports and metrics read: a few facts about each job, and counts. Times are in ms."""

from typing import Any, NamedTuple

from vramq.broker.model.states import State


class Trial(NamedTuple):
    """A job of a group, with what went in and what came out."""

    id: int
    state: State
    params: dict[str, str]
    figures: dict[str, Any]
    reason: str | None
    finished_at: int | None
    changed_code: str | None
    pruned: bool = False
    counts_as_failed: bool = False


class Histogram(NamedTuple):
    counts: dict[float, int]
    """The count of each bucket, by its upper bound in seconds. The counts are not cumulative."""
    total_s: float


class Counts(NamedTuple):
    ended: dict[State, int]
    waits: dict[int, Histogram]
    """The waits from when a job could start until its first start, by priority."""
    passes: Histogram
