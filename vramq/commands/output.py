"""Tables, fields and JSON. Every cell is shown as plain text, whatever it holds."""

import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import click
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from broker.text import printable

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
SIMULATED_NOTE = "* simulated card"


def table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], caption: str, width: int
) -> Table:
    """For a terminal. Names are cut to fit, and the last column takes what width is left."""
    lines = [[_cell(value) for value in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(headers, *lines, strict=True)]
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


def _text(header: str, cell: str, width: int) -> Text:
    # The end of a place is what tells it from its neighbours.
    if header in ("WHERE", "GPU", "HOST") and len(cell) > width:
        cell = "…" + cell[1 - width :]
    return Text(cell, _COLOURS.get(cell, "") if header in ("STATE", "STATUS") else "")


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], caption: str = ""
) -> None:
    if sys.stdout.isatty():
        console = Console()
        console.print(table(headers, rows, caption, console.width))
    else:
        print_plain_table(headers, rows, caption)


def print_plain_table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], caption: str = ""
) -> None:
    """Nothing is cut."""
    lines = [list(headers), *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
    if caption:
        print(caption)


def print_fields(fields: Mapping[str, object]) -> None:
    """Those that have a value."""
    shown = {name: value for name, value in fields.items() if value not in (None, "")}
    width = max(map(len, shown))
    for name, value in shown.items():
        print(f"{name:{width}}  {_cell(value)}")


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def note(text: str) -> None:
    """For the person, not for a pipe."""
    click.echo(printable(text), err=True)


def url_to_show(url: str | None) -> str | None:
    """Flower's password is shown on a terminal, and kept out of whatever may be a log."""
    if url is None or sys.stdout.isatty():
        return url
    return f"{re.sub('//.*@', '//', url)} (`vramq status --json` has the login)"


def _cell(value: object) -> str:
    return "-" if value is None else printable(str(value))
