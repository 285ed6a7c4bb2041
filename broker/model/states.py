"""The states of a job."""

from collections.abc import Mapping
from typing import Literal, get_args

ActiveState = Literal["starting", "running", "stopping"]
FinalState = Literal["complete", "failed", "timed_out", "cancelled"]
State = Literal["queued", ActiveState, FinalState]
ACTIVE_STATES: tuple[State, ...] = get_args(ActiveState)
FINAL_STATES: tuple[State, ...] = get_args(FinalState)
LIVE_STATES: tuple[State, ...] = ("queued", *ACTIVE_STATES)
STATES: tuple[State, ...] = get_args(State)


def counts_as_failed(state: State, cancelled_by: str | None) -> bool:
    """A job that was cancelled counts too if nobody asked for that, as when a dependency failed."""
    return state in ("failed", "timed_out") or (state == "cancelled" and cancelled_by is None)


def tally(counts: Mapping[State, int]) -> str:
    return ", ".join(f"{counts[state]:,} {state}" for state in STATES if counts.get(state))
