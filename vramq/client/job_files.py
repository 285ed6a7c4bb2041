"""Reads a file of jobs: a table, JSON Lines, or one command a line."""

import difflib
import json
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from broker import tables
from broker.errors import InputError, suggestion
from broker.options import Options
from broker.text import quoted
from vramq.client import filling
from vramq.client.drafting import as_words

_OPTIONS = {*Options.model_fields, "array", "param"}
_LISTS = ("env", "require", "param")
_NUMERIC = ("vram", "mem", "model_size", "cpus", "time", "grace", "stall", "begin", "deadline")
_DECIMAL_COMMA = re.compile(r"-?[0-9]+,[0-9]+(?:[eE][-+]?[0-9]+)?")
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""")


class Entry(NamedTuple):
    where: str
    words: list[str]
    options: dict[str, Any]
    values: dict[str, str]
    """For its placeholders."""


def read(path: Path, defaults: Entry) -> list[Entry]:
    """What an entry leaves out, it takes from `defaults`."""
    text, suffix = tables.decode(path), path.suffix.lower()
    known = {"command", *_OPTIONS, *map(tables.column_name, _placeholders(defaults))}
    if suffix in (".jsonl", ".ndjson", ".json") or re.match(r'\s*\{\s*"', text):
        rows = _json_rows(path, text)
    elif suffix in (".csv", ".tsv") or defaults.words or tables.has_column(text, "command"):
        rows = _table_rows(path, text, known)
    else:
        rows = ((where, {"command": line}) for where, line in _lines(path, text) if line[0] != "#")

    entries, unused, used = [], dict[str, str](), set[str]()
    for where, cells in rows:
        try:
            entry = _entry(where, cells, defaults)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        entries.append(entry)
        unused = dict.fromkeys(cells.keys() - known, where) | unused
        used.update(map(tables.column_name, entry.values))
    for name in sorted(unused.keys() - used):
        raise InputError(
            f"{unused[name]}: {quoted(name)} is no option, and no command has {{{name}}}. "
            + suggestion(name, known)
        )
    if not entries:
        raise InputError(f"{path} has no jobs. Add a line for each.")
    return entries


def _entry(where: str, cells: dict[str, Any], defaults: Entry) -> Entry:
    given = {name: value for name, value in cells.items() if value not in (None, "")}
    options = defaults.options | {name: given[name] for name in given.keys() & _OPTIONS}
    for name in given.keys() & _LISTS:
        options[name] = _split(given[name]) if isinstance(given[name], str) else given[name]
        if isinstance(options[name], list) and isinstance(defaults.options.get(name), tuple | list):
            options[name] = [*defaults.options[name], *options[name]]
    command = given.get("command", defaults.words)
    for name in (
        difflib.get_close_matches("command", cells.keys() - {"command"}, 1) if not command else []
    ):
        raise InputError(
            f"there is no command. Is the column {quoted(name)} meant to be `command`?"
        )
    if isinstance(command, str) and not Options.parse({"shell": options.get("shell")}).shell:
        command = _command_words(command)
    entry = Entry(where, as_words(command), options, {})
    for name in sorted(_placeholders(entry)):
        if (column := tables.column_name(name)) in cells:
            if column not in given:
                raise InputError(f"{column} is empty, and the command needs it. Fill it in.")
            value = given[column]
            entry.values[name] = value if isinstance(value, str) else json.dumps(value)
    return entry


def _command_words(line: str) -> list[str]:
    bare = _QUOTED.sub(lambda match: "x" * len(match[0]), line)
    end = comment.start() if (comment := re.search(r"\s#", bare)) else len(line)
    if operator := re.search(r"[|&;<>`]|\$\(", bare[:end]):
        raise InputError(
            f"{quoted(operator[0])} means something only to a shell. Add --shell, or quote it."
        )
    return _split(line[:end])


def _placeholders(entry: Entry) -> set[str]:
    return filling.names_in(repr([entry.words, entry.options]))


def _split(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise InputError(f"{quoted(text)} cannot be split: {error}. Check its quotes.") from None


def _table_rows(path: Path, text: str, known: set[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    for row in tables.rows(path, text, [], known, strict=False):
        cells = {name: cell for name, cell in row.cells.items() if name}
        for name, cell in cells.items():
            is_value = row.decimal_comma and name not in _OPTIONS and name != "command"
            if (name in _NUMERIC and _DECIMAL_COMMA.match(cell)) or (
                is_value and _DECIMAL_COMMA.fullmatch(cell)
            ):
                row.refuse_grouping(name)
                cells[name] = cell.replace(",", ".")
            elif name in _NUMERIC:
                row.refuse_grouping(name)
        yield row.where, cells


def _json_rows(path: Path, text: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for where, line in _lines(path, text):
        try:
            row = json.loads(line)
        except ValueError:
            row = None
        if not isinstance(row, dict):
            raise InputError(
                f'{where}: this is no JSON object. Give one a line, like {{"command": "ls"}}.'
            )
        yield where, {tables.column_name(name): value for name, value in row.items()}


def _lines(path: Path, text: str) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        if line.strip():
            yield f"{path} line {number}", line.strip()
