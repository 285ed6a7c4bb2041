"""Puts a group's parameters and figures into rows, for `vramq results` and `Client.results`."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

from vramq.broker.errors import InputError, suggestion
from vramq.broker.jobs import JobRecord
from vramq.broker.text import quoted


def rows(jobs: Sequence[JobRecord], sort: str | None, desc: bool) -> list[dict[str, Any]]:
    """Returns a row for each job, sorted by that column, or else by the first figure."""
    params = _columns([job.params for job in jobs], ["id", "state"], "param")
    figures = _columns([job.figures for job in jobs], ["id", "state", *params], "figure")
    found: list[dict[str, Any]] = [
        {"id": job.id, "state": job.state}
        | {column: (job.params or {}).get(name) for column, name in params.items()}
        | {column: (job.figures or {}).get(name) for column, name in figures.items()}
        for job in jobs
    ]
    header = list(found[0])
    column = sort or next(iter(figures), "id")
    if column not in header:
        raise InputError(f"sort: no column is named {quoted(column)}. {suggestion(column, header)}")
    return sorted(found, key=lambda row: _sort_key(row[column], desc), reverse=desc)


def _columns(given: Sequence[dict[str, Any] | None], taken: list[str], kind: str) -> dict[str, str]:
    names = dict.fromkeys(name for each in given for name in each or {})
    return {f"{kind}.{name}" if name in taken else name: name for name in names}


def _sort_key(value: Any, desc: bool) -> tuple[int, float, str]:
    """Puts numbers first, then text, then missing values, in either direction of sorting."""
    sign = -1 if desc else 1
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        number = float(value)
        if not math.isnan(number):
            return 0, number, ""
    return sign * (2 if value is None else 1), 0, str(value)
