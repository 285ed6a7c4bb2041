"""Prints tables, fields and JSON. Every cell is shown as plain text, whatever it holds."""

import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import click

from vramq.broker.errors import Error, InputError
from vramq.broker.text import printable
from vramq.commands.flags import wants_json


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], caption: str = ""
) -> None:
    if sys.stdout.isatty():
        from vramq.commands.styled import console, table

        terminal = console()
        terminal.print(table(headers, rows, caption, terminal.width))
    else:
        print_plain_table(headers, rows, caption)


def print_wide_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a table. On a narrow terminal it is split, and each part repeats the first column."""
    if not sys.stdout.isatty():
        print_plain_table(headers, rows)
        return
    from vramq.commands.styled import console

    width = console().width
    key, *others = zip(map(printable, headers), *([*map(_cell, row)] for row in rows), strict=True)
    room = 0
    tables: list[list[Sequence[str]]] = []
    for cells in others:
        whole = max(10, width - max(map(len, key)) - 2)
        column = [printable(cell, whole) for cell in cells]
        size = max(map(_width, column)) + 2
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
    """Prints a table without colours, and with every cell in full.

    Rich is not used, since it would take over a minute for a listing of 100,000 jobs.
    """
    *columns, last = zip(headers, *rows, strict=True)
    lines = map("  ".join, zip(*map(_padded, columns), map(_cell, last), strict=True))
    print("\n".join(map(str.rstrip, lines)))
    if caption:
        print(caption)


def print_fields(fields: Mapping[str, object]) -> None:
    """Prints a line for each field that has a value."""
    shown = {name: value for name, value in fields.items() if value not in (None, "")}
    width = max(map(len, shown))
    for name, value in shown.items():
        print(f"{name:{width}}  {_cell(value)}")


def print_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints CSV. A file or a pipe gets each cell whole, and a terminal gets it as plain text."""
    from vramq.broker import tables

    if sys.stdout.isatty():
        header = [*map(printable, header)]
        rows = ([printable(c) if isinstance(c, str) else c for c in row] for row in rows)
    tables.write_to(sys.stdout, header, rows)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def answer(data: Any, *lines: str) -> None:
    """Prints what a command has done: under --json the data, and otherwise the lines."""
    if wants_json():
        print(json.dumps(data), flush=True)
    else:
        for line in lines:
            say(line)


def say(text: str) -> None:
    """Prints a line. Under --json it goes to stderr, since stdout is for the answer alone."""
    print(printable(text), file=sys.stderr if wants_json() else sys.stdout, flush=True)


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


def _padded(column: Sequence[object]) -> list[str]:
    cells = ["-" if value is None else str(value) for value in column]
    # One look at the whole column saves a second on a table of 100,000 rows.
    whole = "".join(cells)
    if whole.isascii() and whole.isprintable():
        width = max(map(len, cells))
        return [cell.ljust(width) for cell in cells]
    cells = [*map(printable, cells)]
    width = max(map(_width, cells))
    return [cell + " " * (width - _width(cell)) for cell in cells]


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def confirm(what_happens: str) -> None:
    """Says what a command is about to remove, and raises an error unless the user agrees."""
    if not sys.stdin.isatty():
        raise InputError(f"{what_happens} To go ahead, add --yes.")
    if not click.confirm(f"{what_happens} Go ahead?", err=True):
        raise Error("Nothing was changed.")
