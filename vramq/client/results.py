"""Puts a group's parameters and figures into rows, for `vramq results` and `Client.results`."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from vramq.broker.errors import InputError, suggestion
from vramq.broker.model.reports import Trial
from vramq.broker.text import quoted


def rows(jobs: Sequence[Trial], sort: str | None, desc: bool) -> list[dict[str, Any]]:
    """Returns a row for each job, sorted by that column, or else by the first figure.

    Complete jobs come first, unless `sort` names the id, the state or a parameter.
    """
    params, figures = columns(jobs)
    found: list[dict[str, Any]] = []
    for job in jobs:
        row: dict[str, Any] = {"id": job.id, "state": job.state}
        for column, name in params.items():
            row[column] = job.params.get(name)
        for column, name in figures.items():
            row[column] = job.figures.get(name)
        found.append(row)
    header = ["id", "state", *params, *figures]
    column = sort or next(iter(figures), "id")
    if column not in header:
        raise InputError(f"sort: no column is named {quoted(column)}. {suggestion(column, header)}")
    found.sort(key=lambda row: _sort_key(row[column], desc), reverse=desc)
    return complete_first(found) if not sort or sort in figures else found


def complete_first(found: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Keeps a job that failed or still runs from passing for the best, whatever it reported."""
    return sorted(found, key=lambda row: row["state"] != "complete")


def columns(jobs: Sequence[Trial]) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the names of the parameters and those of the figures, each by its column."""
    params = _columns([job.params for job in jobs], ["id", "state"], "param")
    return params, _columns([job.figures for job in jobs], ["id", "state", *params], "figure")


def as_number(value: Any) -> float | None:
    """Returns the number that a parameter or a figure stands for, if it is one."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return None if math.isnan(number) else number


def _columns(given: Sequence[dict[str, Any]], taken: list[str], kind: str) -> dict[str, str]:
    names = dict.fromkeys(itertools.chain.from_iterable(given))
    return {f"{kind}.{name}" if name in taken else name: name for name in names}


def _sort_key(value: Any, desc: bool) -> tuple[int, float, str]:
    """Puts numbers first, then text, then missing values, in either direction of sorting."""
    sign = -1 if desc else 1
    number = as_number(value)
    if number is not None:
        return 0, number, ""
    return sign * (2 if value is None else 1), 0, str(value)
