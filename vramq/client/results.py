"""Puts a group's parameters and figures into rows, for `vramq results` and `Client.results`."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from vramq.broker.errors import InputError, suggestion
from vramq.broker.model.curves import STEP, Curves
from vramq.broker.model.reports import Trial
from vramq.broker.text import quoted
from vramq.service import Service
from vramq.service.models import MOST_CURVES


def rows(jobs: Sequence[Trial], sort: str | None, desc: bool) -> list[dict[str, Any]]:
    """Returns a row for each job, sorted by that column, or else by the first figure.

    Complete jobs come first, unless `sort` names the id, the state or a parameter.
    """
    params, figures = columns(jobs)
    found: list[dict[str, Any]] = []
    own = own_columns(jobs)
    for job in jobs:
        row: dict[str, Any] = {"id": job.id, "state": job.state}
        if "pruned" in own:
            row["pruned"] = job.pruned
        for column, name in params.items():
            row[column] = job.params.get(name)
        for column, name in figures.items():
            row[column] = job.figures.get(name)
        found.append(row)
    header = [*own, *params, *figures]
    column = sort or first_figure(figures) or "id"
    if column not in header:
        raise InputError(f"sort: no column is named {quoted(column)}. {suggestion(column, header)}")
    found.sort(key=lambda row: _sort_key(row[column], desc), reverse=desc)
    return complete_first(found) if not sort or sort in figures else found


def complete_first(found: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Keeps a job that failed, was pruned or still runs from passing for the best."""
    return sorted(found, key=lambda row: (row["state"] != "complete", row.get("pruned") is True))


def own_columns(jobs: Sequence[Trial]) -> list[str]:
    return ["id", "state", *(["pruned"] if any(job.pruned for job in jobs) else [])]


def first_figure(names: Iterable[str]) -> str | None:
    """The step comes last, since it says nothing of how good a trial is."""
    return min(names, key=STEP.__eq__, default=None)


def steps(curves: Curves) -> list[dict[str, Any]]:
    """Returns a row for each step, with the figures that were reported at it."""
    rows: dict[float, dict[str, Any]] = {}
    for name, points in curves.items():
        for step, value in points:
            rows.setdefault(step, {STEP: step})[name] = value
    return [rows[step] for step in sorted(rows)]


def history(service: Service, jobs: Sequence[Trial]) -> list[dict[str, Any]]:
    """Returns a row for each step of each job. Every row has every column."""
    ids, found = [job.id for job in jobs], []
    for start in range(0, len(ids), MOST_CURVES):
        for id, curves in service.curves(ids[start : start + MOST_CURVES]).items():
            found += [(id, row) for row in steps(curves)]
    names = _columns([{STEP: 0}, *(row for _, row in found)], ["id"], "figure")
    return [{"id": id} | {column: row.get(n) for column, n in names.items()} for id, row in found]


def columns(jobs: Sequence[Trial]) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the names of the parameters and those of the figures, each by its column."""
    own = own_columns(jobs)
    params = _columns([job.params for job in jobs], own, "param")
    return params, _columns([job.figures for job in jobs], [*own, *params], "figure")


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
