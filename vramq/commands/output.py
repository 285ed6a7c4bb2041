"""Prints tables, fields and JSON. Every cell is shown as plain text, whatever it holds."""

import json
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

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


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], caption: str = ""
) -> None:
    if sys.stdout.isatty():
        terminal = console()
        terminal.print(table(headers, rows, caption, terminal.width))
    else:
        print_plain_table(headers, rows, caption)


def print_wide_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a table. On a narrow terminal it is split, and each part repeats the first column."""
    if not sys.stdout.isatty():
        print_plain_table(headers, rows)
        return
    width = console().width
    key, *others = zip(map(printable, headers), *([*map(_cell, row)] for row in rows), strict=True)
    room = 0
    tables: list[list[Sequence[str]]] = []
    for cells in others:
        whole = max(10, width - max(map(len, key)) - 2)
        column = [printable(cell, whole) for cell in cells]
        size = max(map(cell_len, column)) + 2
        if size > room:
            tables.append([key])
            room = whole + 2
        tables[-1].append(column)
        room -= size
    for position, columns in enumerate(tables):
        if position:
            print()
        header, *lines = zip(*columns, strict=True)
        print_plain_table(header, lines)


def print_plain_table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], caption: str = ""
) -> None:
    """Prints a table without colours, and with every cell in full."""
    lines = [list(headers), *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (c + " " * (width - cell_len(c)) for c, width in zip(line, widths, strict=True))
        print("  ".join(cells).rstrip())
    if caption:
        print(caption)


def print_fields(fields: Mapping[str, object]) -> None:
    """Prints a line for each field that has a value."""
    shown = {name: value for name, value in fields.items() if value not in (None, "")}
    width = max(map(len, shown))
    for name, value in shown.items():
        print(f"{name:{width}}  {_cell(value)}")


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def note(text: str) -> None:
    """Prints a remark to stderr, so that it stays out of a pipe."""
    print(printable(text), file=sys.stderr, flush=True)


def url_to_show(url: str | None) -> str | None:
    """Returns Flower's URL, with its password only on a terminal, as other output may be logged."""
    if url is None or sys.stdout.isatty():
        return url
    return f"{re.sub('//.*@', '//', url)} (`vramq status --json` has the login)"


def _cell(value: object) -> str:
    return "-" if value is None else printable(str(value))
