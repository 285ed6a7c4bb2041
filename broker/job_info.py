"""A job as users see it: in Python, as JSON, and in a notebook."""

import dataclasses
import html
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from vramq.broker.model.specs import Model
from vramq.broker.model.states import State
from vramq.broker.text import printable
from vramq.broker.units import format_percent, format_size

_COLUMNS = ("ID", "Name", "State", "Host", "VRAM", "Done", "Parameters", "Figures", "Note")
_MOST_ROWS = 60


class JobInfo(Model):
    """A job as users see it, in Python and as JSON."""

    id: int
    name: str
    owner: str
    group: str | None
    priority: int
    state: State
    reason: str | None
    exit_code: int | None
    host: str | None
    gpus: list[int]
    simulated: bool
    vram_mb: int | None
    peak_vram_mb: int | None
    progress: float | None
    progress_message: str | None
    stalled: bool
    attempts: int
    submitted_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    deadline: datetime | None
    params: dict[str, str] = {}
    figures: dict[str, Any] = {}
    pruned: bool = False

    def _repr_html_(self) -> str:
        return JobList([self])._repr_html_()


# pandas makes a column of each field only for a dataclass that it does not take for a list.
JobInfo.ndim = 0  # type: ignore[attr-defined]
_AS_DATACLASS: Any = dataclasses.make_dataclass("JobInfo", JobInfo.model_fields)
JobInfo.__dataclass_fields__ = _AS_DATACLASS.__dataclass_fields__


class JobList(list[JobInfo]):
    """A list that a notebook shows as a table."""

    def _repr_html_(self) -> str:
        rows = [_row("th", _COLUMNS), *(_row("td", _cells(job)) for job in self[:_MOST_ROWS])]
        more = f"<p>… and {len(self) - _MOST_ROWS:,} more</p>" if len(self) > _MOST_ROWS else ""
        # The classes keep a notebook from reading the text between two dollar signs as a formula.
        return f'<table class="tex2jax_ignore mathjax_ignore">{"".join(rows)}</table>{more}'


def _cells(job: JobInfo) -> list[object]:
    return [
        job.id,
        job.name,
        job.state,
        job.host,
        job.vram_mb and format_size(job.vram_mb),
        None if job.progress is None else format_percent(job.progress),
        *(" ".join(f"{k}={v}" for k, v in named.items()) for named in (job.params, job.figures)),
        job.reason or job.progress_message,
    ]


def _row(tag: str, cells: Iterable[object]) -> str:
    texts = (html.escape(printable("" if cell is None else str(cell), 300)) for cell in cells)
    return f"<tr>{''.join(f'<{tag}>{text}</{tag}>' for text in texts)}</tr>"
