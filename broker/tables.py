"""Reads CSV and TSV in the forms that spreadsheets save, and writes CSV. Errors name the line."""

import contextlib
import csv
import difflib
import io
import itertools
import math
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import TextIO

from vramq.broker.errors import InputError, suggestion
from vramq.broker.text import quoted

_DELIMITERS = ",;\t|"
_MOST_LINES_ABOVE_HEADER = 20
_HEADER_WITHIN = 100_000
_LARGEST_FILE_MB = 256
_STDIN = Path("-")


@dataclass(frozen=True)
class Row:
    where: str
    cells: dict[str, str]
    decimal_comma: bool

    def text(self, column: str) -> str | None:
        return self.cells.get(column) or None

    def number(self, column: str, lowest: float = 0, highest: float = 1e15) -> float | None:
        text = self.text(column)
        if text is None:
            return None
        self.refuse_grouping(column, highest)
        try:
            value = float(text.replace(",", "."))
        except ValueError:
            value = math.nan
        if not lowest <= value <= highest:
            limits = f"from {lowest:g}" + (f" to {highest:g}" if highest < 1e15 else " up")
            raise self.error(f"{column} is {quoted(text)}. Give a plain number {limits}.")
        return value

    def refuse_grouping(self, column: str, highest: float = math.inf) -> None:
        """Refuses 1,500 if the decimal mark is a point, and 1.500 if it is a comma."""
        text = self.cells[column]
        mark, decimal = (".", ",") if self.decimal_comma else (",", ".")
        grouped = re.match(rf"[1-9][0-9]{{0,2}}[{mark}][0-9]{{3}}(?![0-9eE])", text)
        if grouped and int(grouped[0].replace(mark, "")) <= highest:
            fix = f"Write {text.replace(mark, '')} or {text.replace(mark, decimal)}."
            raise self.error(f"{column} {quoted(text)} is ambiguous. {fix}")

    def whole(self, column: str, lowest: int = 0, highest: float = 1e15) -> int | None:
        value = self.number(column, lowest, highest)
        if value is not None and not value.is_integer():
            raise self.error(f"{column} is {quoted(self.cells[column])}. Give a whole number.")
        return None if value is None else int(value)

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.where}: {problem}")


def read(path: Path, required: Collection[str], optional: Collection[str]) -> Iterator[Row]:
    return rows(path, decode(path), required, optional)


def rows(
    path: Path,
    text: str,
    required: Collection[str],
    optional: Collection[str],
    *,
    strict: bool = True,
) -> Iterator[Row]:
    """Yields rows with their required cells filled. `strict` refuses misspelt column names."""
    known = {*required, *optional}
    delimiter, header_line = _find_header(text, known)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    columns: list[str] = []
    try:
        for raw_cells in reader:
            where = f"{name_of(path)} line {reader.line_num}"
            cells = [cell.strip() for cell in raw_cells]
            if reader.line_num < header_line or not any(cells):
                continue
            if not columns:
                columns = _check_header(
                    where, [*map(column_name, cells)], required, known if strict else set()
                )
                continue
            if len(cells) < len([*filter(None, columns)]) or any(cells[len(columns) :]):
                raise InputError(
                    f"{where}: it has {len(cells)} cells, and the header {len(columns)}. "
                    f"Give each column a cell, and quote any that holds {quoted(delimiter)}."
                )
            row = Row(where, dict(zip(columns, cells, strict=False)), delimiter == ";")
            for column in required:
                if row.text(column) is None:
                    raise row.error(f"{column} is empty. Fill it in.")
            yield row
    except csv.Error as error:
        raise InputError(
            f"{name_of(path)} line {reader.line_num}: {error}. Check its quotes."
        ) from None
    if not columns:
        raise InputError(f"{name_of(path)} is empty. Give it a header, and rows below that.")


def write(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
        write_to(file, header, rows)


def write_to(file: TextIO, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = ([_as_text(c) if isinstance(c, str) else c for c in row] for row in (header, *rows))
    # The csv module quotes a cell with a carriage return only if its own lines end in one.
    lines = SimpleNamespace(write=lambda line: file.write(line.removesuffix("\r\n") + "\n"))
    csv.writer(lines).writerows(cells)


def _as_text(cell: str) -> str:
    """Returns the cell in a form that no spreadsheet will take for a formula."""
    is_number = re.fullmatch(r"[-+][0-9.]+(e[-+]?[0-9]+)?", cell)
    if cell.startswith(("=", "+", "-", "@", "\t", "\r")) and not is_number:
        return "'" + cell
    return cell


def name_of(path: Path) -> str:
    return "stdin" if path == _STDIN else str(path)


def decode(path: Path) -> str:
    """Returns the text of a file, or of stdin if the path is `-`."""
    # This is imported late, since most commands read no such file.
    from bs4 import UnicodeDammit

    try:
        with (
            contextlib.nullcontext(sys.stdin.buffer) if path == _STDIN else path.open("rb") as file
        ):
            pieces = iter(lambda: file.read(1 << 20), b"")
            data = next(pieces, b"")
            # No text has three zero bytes in a row, so the rest of such a file need not be read.
            if not (is_binary := b"\0\0\0" in data):
                data = b"".join([data, *itertools.islice(pieces, _LARGEST_FILE_MB)])
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the name.") from None
    if len(data) > _LARGEST_FILE_MB << 20:
        raise InputError(f"{name_of(path)} is over {_LARGEST_FILE_MB} MiB. Split it.")
    text = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252", "latin-1"]).unicode_markup
    if is_binary or text is None or "\0" in text:
        raise InputError(f"{name_of(path)} is not text. Save it as CSV or plain text.")
    return text


def column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().strip('"').strip().lstrip("-").lower())


def has_column(text: str, name: str) -> bool:
    delimiter, number = _find_header(text, {name})
    return name in map(column_name, _first_lines(text)[number - 1].split(delimiter))


def _first_lines(text: str) -> list[str]:
    return re.split(r"\r\n|\r|\n", text[:_HEADER_WITHIN])[:_MOST_LINES_ABOVE_HEADER]


def _find_header(text: str, known: set[str]) -> tuple[str, int]:
    """Returns the delimiter and line with the most known names. A title may precede that line."""
    lines = _first_lines(text)

    def known_names(choice: tuple[str, int]) -> int:
        delimiter, number = choice
        return len(known.intersection(map(column_name, lines[number - 1].split(delimiter))))

    choices = [(d, number) for number in range(1, len(lines) + 1) for d in _DELIMITERS]
    return max(choices, key=known_names)


def _check_header(
    where: str, columns: list[str], required: Collection[str], known: set[str]
) -> list[str]:
    for column, times in Counter(filter(None, columns)).items():
        if (
            known
            and column not in known
            and difflib.get_close_matches(column, known - {*columns}, cutoff=0.7)
        ):
            raise InputError(
                f"{where}: no column is named {quoted(column)}. {suggestion(column, known)}"
            )
        if times > 1:
            raise InputError(f"{where}: {quoted(column)} is there twice. Remove one.")
    if missing := [column for column in required if column not in columns]:
        raise InputError(f"{where}: the header lacks {', '.join(missing)}. Add that.")
    return columns
