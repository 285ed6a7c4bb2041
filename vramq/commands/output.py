"""Tables, fields and JSON. Every cell is shown as plain text, whatever it holds."""

import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import click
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
SIMULATED_NOTE = "* simulated card"


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], caption: str = "") -> Table:
    """For a terminal. The last column takes what width is left, and is cut to fit."""
    result = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0), expand=True)
    for header in headers[:-1]:
        result.add_column(header, no_wrap=True, max_width=24)
    result.add_column(headers[-1], no_wrap=True, ratio=1)
    for row in rows:
        cells = zip(headers, map(_cell, row), strict=True)
        result.add_row(
            *(Text(c, _COLOURS.get(c, "") if h in ("STATE", "STATUS") else "") for h, c in cells)
        )
    result.caption, result.caption_justify = Text(caption, "dim") if caption else None, "left"
    return result


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], caption: str = ""
) -> None:
    if sys.stdout.isatty():
        Console().print(table(headers, rows, caption))
        return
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
