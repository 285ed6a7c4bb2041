"""Reads a file of jobs: a table, JSON Lines, or a command or its arguments on each line."""

import difflib
import io
import itertools
import json
import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vramq.broker import tables
from vramq.broker.config.options import OPTIONS, SWEEP_OPTIONS, Options
from vramq.broker.errors import InputError
from vramq.broker.text import quoted
from vramq.service.models import MOST_JOBS
from vramq.submission import placeholders, shell_lines
from vramq.submission.command_lines import as_words

_COLUMNS = {name: each for name, each in (OPTIONS | SWEEP_OPTIONS).items() if each.column}
_OPTIONS = set(_COLUMNS)
_LISTS = {name for name, each in _COLUMNS.items() if "=" in (each.metavar or "")}
_NUMERIC = {name for name, each in OPTIONS.items() if each.is_quantity}
_GROUP_MARK = r"[. \xa0\u202f]"
_DECIMAL_COMMA = re.compile(
    rf"-?(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{_GROUP_MARK}[0-9]{{3}})+),[0-9]+(?:[eE][-+]?[0-9]+)?"
    # A spreadsheet groups whole numbers too, with a space that nobody would type.
    r"|-?[1-9][0-9]{0,2}(?:[\xa0\u202f][0-9]{3})+(?![0-9])"
)
_GROUPED = re.compile(r"[1-9][0-9]{0,2}(\.[0-9]{3}){1,2}")
_TOTALS = ("Total", "TOTAL", "Totals", "Grand Total")
_NUMBER = re.compile(r"[-+0-9.,e]+")
_JSON_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|[\[\]{}]')
_MOST_CELLS_TRIED = 100
_NEAR_MISS = 0.75
_LONGEST_LINE = 2 << 20
_DEEPEST_JSON = 32

Cells = dict[str, Any]
Rows = Iterator[tuple[str, Cells]]
"""Pairs of a location (file and line) and the cells of the row there."""


class Entry(NamedTuple):
    where: str
    words: list[str]
    options: dict[str, Any]
    values: dict[str, str]
    """The values that fill the entry's placeholders."""


def read(
    path: Path, defaults: Entry, warn: Callable[[str], None], *, is_local: bool
) -> list[Entry]:
    """Returns the file's entries. An entry takes what it leaves out from `defaults`."""
    known = {"command", *_OPTIONS, *map(tables.column_name, _placeholders(defaults))}
    rows = list(itertools.islice(_rows(path, defaults, known, warn), MOST_JOBS + 1))
    if not rows:
        raise InputError(f"{tables.name_of(path)} has no jobs. Add a line for each.")
    if len(rows) > MOST_JOBS:
        raise InputError(f"{tables.name_of(path)} has over {MOST_JOBS:,} jobs. Split it.")
    option_columns = _OPTIONS - _only_parameters(rows, defaults, warn, is_local)

    entries = []
    unused: dict[str, str] = {}
    used: set[str] = set()
    for where, cells in rows:
        try:
            entry = _entry(where, cells, defaults, option_columns)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        entries.append(entry)
        unused = dict.fromkeys(cells.keys() - known, where) | unused
        used.update(map(tables.column_name, entry.values))
    for name in sorted(unused.keys() - used):
        if fix := _if_misnamed(name, [cells.get(name) for _, cells in rows], known - used):
            raise InputError(
                f"{unused[name]}: {quoted(name)} is not an option of a file, and no command has "
                f"{{{name}}}. {fix}"
            )
        warn(
            f"{unused[name]}: {quoted(name)} is no option, and no command has {{{name}}}. "
            "It is only a parameter."
        )
        for entry, (_, cells) in zip(entries, rows, strict=True):
            if name in cells:
                entry.values[name] = _as_text(cells[name])
    return entries


def _if_misnamed(name: str, cells: Sequence[object], known: set[str]) -> str | None:
    """Returns the fix if an unused column was probably meant to set something."""
    if name in OPTIONS:
        return f"Give --{name.replace('_', '-')} as a flag, or rename the column."
    if sized := _NUMERIC.intersection(name.split("_")) or ({"gpus"} if name == "gpu" else None):
        return f"Did you mean {min(sized)}?"
    filled = [cell for cell in cells[:_MOST_CELLS_TRIED] if _is_given(cell)]
    for other in difflib.get_close_matches(name, known):
        # The cells tell `notes` from `nodes`, but not from an option that takes any text.
        is_picky = other in OPTIONS and not Options.accepts(other, "text")
        if (
            all(Options.accepts(other, cell) for cell in filled)
            if is_picky
            else difflib.get_close_matches(name, [other], cutoff=_NEAR_MISS)
        ):
            return f"Did you mean {other}?"
    return None


def _rows(path: Path, defaults: Entry, known: set[str], warn: Callable[[str], None]) -> Rows:
    text, suffix = tables.decode(path), path.suffix.lower()
    is_json, is_table = suffix in (".jsonl", ".ndjson", ".json"), suffix in (".csv", ".tsv")
    if is_json or re.match(r'\s*\{\s*"', text):
        return _json_rows(path, text)
    if is_table or tables.has_column(text, "command"):
        return _table_rows(path, text, known, warn)
    if defaults.words and _asks_for_columns(defaults):
        return _with_known_column(_table_rows(path, text, known, warn), known)
    if defaults.words:
        return _argument_rows(path, text, defaults)
    commands = shell_lines.commands(_lines(path, text), warn)
    return ((where, {"command": command}) for where, command in commands)


def _with_known_column(rows: Rows, known: set[str]) -> Rows:
    """Refuses what may be lines of arguments, of which the first would be lost as a header."""
    for where, cells in rows:
        if known.isdisjoint(cells):
            raise InputError(
                f"{where}: a placeholder makes this file a table, but no column fills one. "
                "Add a header that names it. To append each line to the command, remove it."
            )
        yield where, cells


def _asks_for_columns(defaults: Entry) -> bool:
    """Tells whether the command or a flag has a placeholder that nothing else fills."""
    param = defaults.options.get("param") or ()
    params = [param] if isinstance(param, str) else param
    filled = {str(each).partition("=")[0].strip() for each in params}
    filled |= {"index"} if "array" in defaults.options else set()
    options = {k: v for k, v in defaults.options.items() if k not in ("output", "error")}
    in_files = _placeholders(defaults) - {"id", "rank"}
    return bool((_placeholders(defaults._replace(options=options)) | in_files) - filled)


def _argument_rows(path: Path, text: str, defaults: Entry) -> Rows:
    """Yields the command with each line's words after it."""
    is_shell = Options.parse({"shell": defaults.options.get("shell")}).shell
    for where, line in shell_lines.joined(_lines(path, text)):
        try:
            words = [" ".join([*defaults.words, line])] if is_shell else _command_words(line)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        yield where, {"command": words if is_shell else [*defaults.words, *words]}


def _only_parameters(
    rows: Sequence[tuple[str, Cells]], defaults: Entry, warn: Callable[[str], None], is_local: bool
) -> set[str]:
    """Returns the columns that are named like an option, but only hold a command's parameter.

    A column such as `env`, if a command has `{env}`, is also an option only if every cell is a
    valid value of that option.
    """
    commands = repr([defaults.words, [cells.get("command") for _, cells in rows]])
    found = set()
    for name in sorted(
        _OPTIONS.intersection(map(tables.column_name, placeholders.names_in(commands)))
    ):
        filled = [(where, cells[name]) for where, cells in rows if _is_given(cells.get(name))]
        unsuited = [
            (where, cell)
            for where, cell in filled
            if not (
                placeholders.names_in(str(cell)) or Options.accepts(name, cell, is_local=is_local)
            )
        ]
        if unsuited:
            found.add(name)
        # Warn if the column was probably meant as the option.
        if unsuited and (len(unsuited) < len(filled) or name in (*_NUMERIC, "gpus", "priority")):
            where, cell = unsuited[0]
            warn(
                f"{where}: {quoted(cell)} is not a valid {name}, so no row gets that option. "
                f"The column only fills {{{name}}}."
            )
    return found


def _entry(where: str, cells: Cells, defaults: Entry, option_columns: set[str]) -> Entry:
    given = {name: value for name, value in cells.items() if _is_given(value)}
    own = {name: given[name] for name in given.keys() & option_columns}
    for name in own.keys() & _LISTS:
        own[name] = _split(own[name]) if isinstance(own[name], str) else own[name]
        if isinstance(own[name], list) and isinstance(defaults.options.get(name), tuple | list):
            own[name] = [*defaults.options[name], *own[name]]
    options = defaults.options | own
    command = given.get("command", defaults.words)
    if not command:
        close = difflib.get_close_matches("command", cells.keys() - {"command"})
        if close:
            raise InputError(
                f"there is no command. Is the column {quoted(close[0])} meant to be `command`?"
            )
    if isinstance(command, str):
        command = shell_lines.in_foreground(command)
        if not Options.parse({"shell": options.get("shell")}).shell:
            command = _command_words(command)
    try:
        entry = Entry(where, as_words(command), options, {})
    except InputError as error:
        raise InputError(f"command: {error}" if command else str(error)) from None
    for name in sorted(_placeholders(entry)):
        column = tables.column_name(name)
        if column in cells:
            entry.values[name] = _as_text(cells[column])
    return entry


def _as_text(cell: object) -> str:
    return cell if isinstance(cell, str) else "" if cell is None else json.dumps(cell)


def _is_given(cell: object) -> bool:
    return cell not in (None, "")


def _command_words(line: str) -> list[str]:
    bare = shell_lines.masked(line)
    if operator := re.search(r"[|&;<>`]|\$\(", bare):
        raise InputError(
            f"{quoted(operator[0])} means something only to a shell. Add --shell, or quote it."
        )
    return _split(line[: len(bare)])


def _placeholders(entry: Entry) -> set[str]:
    return placeholders.names_in(repr([entry.words, entry.options]))


def _split(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise InputError(f"{quoted(text)} cannot be split: {error}. Check its quotes.") from None


def _table_rows(path: Path, text: str, known: set[str], warn: Callable[[str], None]) -> Rows:
    has_decimal_commas = re.search(r";\s*\"?-?[0-9.]+,[0-9]|(?m:^)\"?-?[0-9.]+,[0-9]", text)
    has_decimal_points = re.search(r"(?m)(^|;)\s*-?0\.[0-9]+\s*(;|$)", text)
    has_warned = False
    for row in tables.rows(path, text, [], known, strict=False):
        cells = {name: cell for name, cell in row.cells.items() if name}
        _refuse_if_no_job(row.where, [*filter(None, cells.values())])
        for name, cell in cells.items():
            if name in _NUMERIC:
                cells[name] = _quantity(row, name)
            elif name in _OPTIONS or name == "command":
                continue
            elif _DECIMAL_COMMA.fullmatch(cell):
                cells[name] = _with_decimal_point(cell) if row.decimal_comma else cell
                if (has_decimal_points or not row.decimal_comma) and not has_warned:
                    has_warned = True
                    warn(
                        f"{row.where}: {name} {quoted(cell)} could be a number or a list. Cells "
                        f"like it are passed as {quoted(cells[name])}. A decimal comma becomes a "
                        "point only in a file with semicolons."
                    )
            elif row.decimal_comma and has_decimal_commas and _GROUPED.fullmatch(cell):
                row.refuse_grouping(name)
        yield row.where, cells


def _refuse_if_no_job(where: str, filled: list[str]) -> None:
    is_total = filled and filled[0] in _TOTALS and all(map(_NUMBER.fullmatch, filled[1:]))
    if len(filled) > 1 and is_total:
        raise InputError(
            f"{where}: this row looks like the table's totals. Remove it, or write `total`."
        )
    if filled and all(cell == "-" for cell in filled):
        raise InputError(f"{where}: this row holds only dashes. Remove it, or fill it in.")


def _quantity(row: tables.Row, column: str) -> str:
    """Returns a cell such as `7,5G` with a decimal point for its comma."""
    cell = row.cells[column]
    number = _DECIMAL_COMMA.match(cell)
    if not (number and row.decimal_comma):
        row.refuse_grouping(column)
    return _with_decimal_point(number[0]) + cell[number.end() :] if number else cell


def _with_decimal_point(number: str) -> str:
    return re.sub(_GROUP_MARK, "", number).replace(",", ".")


def _json_rows(path: Path, text: str) -> Rows:
    for where, line in _lines(path, text):
        if line.strip():
            try:
                yield where, _json_object(line)
            except InputError as error:
                raise InputError(f"{where}: {error}") from None


def _json_object(line: str) -> Cells:
    _refuse_deep_json(line)
    fix = 'Give one per line, like {"command": "ls"}.'
    try:
        row = json.loads(line, object_pairs_hook=_without_repeats)
    except InputError:
        raise
    except ValueError as error:
        key = _last_key(line[: getattr(error, "pos", None)])
        place = f", after the key {key}" if key else ""
        problem = str(getattr(error, "msg", "A number is too long"))
        raise InputError(f"this is not a JSON object ({problem}{place}). {fix}") from None
    if not isinstance(row, dict):
        raise InputError(f"this is not a JSON object. {fix}")
    return _without_repeats([(tables.column_name(name), value) for name, value in row.items()])


def _without_repeats(pairs: list[tuple[str, Any]]) -> Cells:
    cells = dict(pairs)
    if len(cells) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise InputError(f"the key {quoted(name)} is there twice. Remove one.")
    return cells


def _refuse_deep_json(line: str) -> None:
    depth = 0
    for token in _JSON_TOKEN.finditer(line):
        depth += (token[0] in "[{") - (token[0] in "]}")
        if depth > _DEEPEST_JSON:
            what = _last_key(line[: token.start()]) or "the JSON"
            raise InputError(f"{what} is nested over {_DEEPEST_JSON} deep. Put the data in a file.")


def _last_key(start_of_line: str) -> str | None:
    """Returns the last top-level key in the first part of a JSON line, for an error message."""
    depth = 0
    key = None
    for token in _JSON_TOKEN.finditer(start_of_line):
        depth += (token[0] in "[{") - (token[0] in "]}")
        if depth == 1 and start_of_line[token.end() : token.end() + 9].lstrip().startswith(":"):
            key = quoted(token[0].strip('"'))
    return key


def _lines(path: Path, text: str) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        where = f"{tables.name_of(path)} line {number}"
        if len(line) > _LONGEST_LINE:
            raise InputError(f"{where}: it is over 2 MiB. Put the data in a file of its own.")
        yield where, line.removesuffix("\n")
