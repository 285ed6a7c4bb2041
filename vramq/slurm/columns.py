"""Reads the formats of squeue and sinfo, and prints their lines."""

import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from vramq.broker.errors import InputError, suggestion
from vramq.broker.text import printable, quoted
from vramq.slurm.flags import Flags

_USUAL_WIDTH = 20


class Field(NamedTuple):
    letter: str
    """What stands for it in --format. It may have none."""
    title: str
    value: Callable[[Any], object]
    is_measured: bool = True


def fixed(text: str, entries: str) -> dict[str, Field]:
    """Returns fields that vramq knows nothing of, and that always show the text.

    An entry is written `Name`, `Name=TITLE` or `x:Name=TITLE`, where x is its letter.
    """
    found = {}
    for entry in entries.split():
        letter, rest = (entry[0], entry[2:]) if entry[1] == ":" else ("", entry)
        name, _, title = rest.partition("=")
        found[name.lower()] = Field(letter, title or name.upper(), lambda _: text, False)
    return found


class Column(NamedTuple):
    field: Field
    width: int = 0
    is_right: bool = False
    suffix: str = ""

    def cell(self, value: object) -> str:
        text = printable(str(value))[: self.width or None]
        return (text.rjust if self.is_right else text.ljust)(self.width) + self.suffix


def chosen(flags: Flags, fields: Mapping[str, Field], usual: str) -> list[Column]:
    """Returns the columns of --Format or --format. `fields` has each field by its long name."""
    if "Format" in flags:
        return [_by_name(entry, fields) for entry in flags["Format"].split(",") if entry]
    by_letter = _by_letter(fields)
    if flags.get("format") == "%all":
        *first, last = (by_letter[each] for each in sorted(by_letter, key=str.swapcase))
        return [*(Column(field, suffix="|") for field in first), Column(last)]
    prefix, *parts = re.split(r"%(\.?)([0-9]{0,4})(.?)", flags.get("format", usual))
    columns = [Column(Field("", "", lambda _: ""), suffix=prefix)]
    for dot, width, letter, suffix in zip(*[iter(parts)] * 4, strict=True):
        if letter not in by_letter:
            known = " ".join(f"%{each}" for each in sorted(by_letter))
            raise InputError(f"The format has {quoted('%' + letter)}. Use one of: {known}.")
        columns.append(Column(by_letter[letter], int(width or 0), bool(dot), suffix))
    return columns


def _by_letter(fields: Mapping[str, Field]) -> dict[str, Field]:
    return {field.letter: field for field in fields.values() if field.letter}


def _by_name(entry: str, fields: Mapping[str, Field]) -> Column:
    name, has_size, _ = entry.strip().lower().partition(":")
    if name not in fields:
        raise InputError(f"{quoted(name)} is not a field. {suggestion(name, fields)}")
    dot, width, suffix = re.split(r"^(\.?)([0-9]{0,4})", entry.partition(":")[2])[1:]
    return Column(fields[name], int(width or 0) if has_size else _USUAL_WIDTH, bool(dot), suffix)


def print_rows(flags: Flags, columns: Sequence[Column], rows: Iterable[object]) -> None:
    if "noheader" not in flags:
        if "long" in flags:
            print(time.strftime("%a %b %d %H:%M:%S %Y"))
        print("".join(column.cell(column.field.title) for column in columns))
    for row in rows:
        print("".join(column.cell(column.field.value(row)) for column in columns))


def sort(
    rows: list[Any],
    keys: Sequence[str],
    fields: Mapping[str, Field],
    compared: Mapping[str, Callable[[Any], Any]] | None = None,
) -> None:
    """Sorts by keys like `-t`. `compared` has, by letter, what to compare in place of the text."""
    values: dict[str, Callable[[Any], Any]] = {
        letter: field.value for letter, field in _by_letter(fields).items()
    }
    values.update(compared or {})
    for key in reversed(keys):
        if (letter := key.lstrip("+-")) not in values:
            raise InputError(f"{quoted(key)} is no field to sort by. Use a letter of --format.")
        rows.sort(key=values[letter], reverse=key.startswith("-"))
