"""Builds tables for a terminal, with rich. That is slow to import, so a pipe does without it."""

import os
from collections.abc import Iterable, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from vramq.broker.text import printable

_COLOURS = {
    "running": "cyan",
    "complete": "green",
    "active": "green",
    "failed": "red",
    "timed_out": "red",
    "offline": "red",
    "stopping": "yellow",
    "degraded": "yellow",
    "cancelled": "dim",
}
_NAME_COLUMNS = ("NAME", "OWNER", "WHERE", "GPU", "HOST", "MODEL")
_NARROWEST_NAME = 6
_LAST_COLUMN = 14


def console(*, stderr: bool = False) -> Console:
    """Returns a console. Under NO_COLOR it has no styles, as rich would still use bold and dim."""
    plain = bool(os.environ.get("NO_COLOR"))
    return Console(stderr=stderr, highlight=False, color_system=None if plain else "auto")


def table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], caption: str, width: int
) -> Table:
    """Builds a table for a terminal. Names are cut to fit, and the last column takes the rest."""
    lines = [[v if isinstance(v, Text) else _cell(v) for v in row] for row in rows]
    columns = zip(headers, *lines, strict=True)
    widths = [max(cell_len(str(cell)) for cell in column) for column in columns]
    last = min(widths.pop(), _LAST_COLUMN)
    names = [position for position, header in enumerate(headers) if header in _NAME_COLUMNS]
    while names and sum(widths) + len(widths) + last > width:
        widest = max(names, key=widths.__getitem__)
        if widths[widest] <= _NARROWEST_NAME:
            break
        widths[widest] -= 1
    widths.append(max(1, width - sum(widths) - len(widths)))

    result = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0), caption_justify="left")
    for header, size in zip(headers, widths, strict=True):
        result.add_column(header, no_wrap=True, width=size)
    for line in lines:
        result.add_row(*map(_text, headers, line, widths))
    result.caption = Text(caption, "dim") if caption else None
    return result


def _text(header: str, cell: str | Text, width: int) -> Text:
    if isinstance(cell, Text):
        return cell
    # A location is cut at the front, because its end tells it apart from the others.
    if header in ("WHERE", "GPU", "HOST") and len(cell) > width:
        cell = "…" + cell[1 - width :]
    return Text(cell, _COLOURS.get(cell, "") if header in ("STATE", "STATUS") else "")


def _cell(value: object) -> str:
    return "-" if value is None else printable(str(value))
