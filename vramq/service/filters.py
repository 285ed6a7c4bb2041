"""Parses the values by which people choose jobs, in commands and in Python alike."""

from collections.abc import Iterable

from vramq.broker.errors import InputError, suggestion
from vramq.broker.states import STATES, State
from vramq.broker.text import quoted
from vramq.broker.units import parse_moment
from vramq.service.models import PastTime


def states(given: str | Iterable[str] | None) -> list[State]:
    """Accepts one or more words like `failed,timed_out`. None of them means all states."""
    words = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    names = {name.strip() for word in words if word for name in str(word).lower().split(",")}
    unknown = min(names.difference(STATES), default=None)
    if unknown is not None:
        raise InputError(f"state: {quoted(unknown)} is unknown. {suggestion(unknown, STATES)}")
    return [state for state in STATES if state in names or not names]


def past_time(name: str, given: object) -> PastTime | None:
    try:
        return None if given is None else parse_moment(given)
    except InputError:
        raise InputError(
            f"{name}: {quoted(given)} is not a time. "
            "Give an age like 7d, or a date like 2030-01-31."
        ) from None
