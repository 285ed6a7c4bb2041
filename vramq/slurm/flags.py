"""Parses a command line by Slurm's rules, which are those of getopt_long."""

import functools
import getopt
import os
from collections.abc import Mapping, Sequence

from vramq.broker.errors import InputError
from vramq.broker.text import quoted
from vramq.slurm.flag_table import GROUPS

Flags = dict[str, str]
"""The value of each flag that was given, by its long name. A switch has an empty value."""

VERSION = "23.02.0"
"""Tools choose their flags by Slurm's version. This is the one whose rules are followed."""


class Answered(Exception):  # noqa: N818
    """--version or --help was given. Without a text, the command's docstring is the answer."""

    def __init__(self, text: str = "") -> None:
        self.text = text


class Table:
    """The flags of a command, written like `J:job-name= H:hold nice?`.

    A letter before a colon is the short form. A flag takes a value if it ends in `=`, and may take
    one if it ends in `?`. If it ends in `+`, it may be repeated, and commas join its values.
    """

    def __init__(self, *parts: str) -> None:
        self._long: list[str] = []
        self._short = ""
        self._names: dict[str, str] = {}
        self._optional, self._repeated = set(), set()
        self._fixes: dict[str, str] = {}
        for entry in " ".join([*parts, "help usage V:version v:verbose"]).split():
            letter, name, mark = parts_of(entry)
            self._long.append(f"{name}=" if mark else name)
            self._names[f"--{name}"] = name
            if letter:
                self._short += f"{letter}:" if mark in ("=", "+") else letter
                self._names[f"-{letter}"] = name
            if mark == "?":
                self._optional.add(f"--{name}")
            if mark == "+":
                self._repeated.add(name)

    @classmethod
    @functools.cache
    def of(cls, command: str) -> "Table":
        groups = [group for group in GROUPS if command in group.commands.split()]
        table = cls(*(group.flags for group in groups))
        refused = (group for group in groups if group.verdict == "refused")
        table._fixes = {parts_of(e)[1]: group.fix for group in refused for e in group.flags.split()}
        return table

    def check(self, flags: Flags) -> None:
        """Refuses the flags that would change the result, and that vramq cannot follow."""
        for name in flags:
            if name in self._fixes:
                raise unsupported(f"--{name}", self._fixes[name])

    def parse(self, words: Sequence[str], *, mixed: bool = False) -> tuple[Flags, list[str]]:
        """Returns the flags and the other words. Unless `mixed`, the first other word ends them."""
        completed = [*map(self._completed, words)]
        try:
            parse = getopt.gnu_getopt if mixed else getopt.getopt
            pairs, rest = parse(completed, self._short, self._long)
        except getopt.GetoptError as error:
            flag = quoted(f"-{error.opt}" if len(error.opt) == 1 else f"--{error.opt}")
            if "not recognized" in error.msg:
                raise InputError(f"unrecognized option {flag}. Correct it, or remove it.") from None
            raise InputError(f"{error.msg}. Correct {flag}.") from None
        found: Flags = {}
        for flag, value in pairs:
            name = self._names[flag]
            earlier = found.pop(name, "")
            found[name] = f"{earlier},{value}" if earlier and name in self._repeated else value
        if "version" in found:
            raise Answered(f"slurm {VERSION}")
        if "help" in found or "usage" in found:
            raise Answered
        self.check(found)
        return found, rest if mixed else [*words[len(words) - len(rest) :]]

    def parse_all(self, words: Sequence[str]) -> Flags:
        found, rest = self.parse(words, mixed=True)
        if rest:
            raise InputError(
                f"{quoted(rest[0])} is not an option. Remove it, or put quotes around a value."
            )
        return found

    def _completed(self, word: str) -> str:
        """Writes a flag whose value is optional as `--name=VALUE`, which getopt can read."""
        if f"--{self._names.get(word[:2])}" in self._optional:
            return f"--{self._names[word[:2]]}={word[2:]}"
        matches = [word] if word in self._names else [f for f in self._names if f.startswith(word)]
        lacks_value = word.startswith("--") and len(matches) == 1 and matches[0] in self._optional
        return f"{word}=" if lacks_value else word


def parts_of(entry: str) -> tuple[str, str, str]:
    """Returns the letter, the name and the mark of an entry of a `Table`."""
    letter, _, marked = entry.rpartition(":")
    return (letter, marked[:-1], marked[-1]) if marked[-1] in "=?+" else (letter, marked, "")


def from_variables(names: Mapping[str, str], env: Mapping[str, str] = os.environ) -> Flags:
    """Returns the flags that variables give. `names` has each flag by its variable."""
    return {name: env[variable] for variable, name in names.items() if env.get(variable)}


def listed(flags: Flags, name: str) -> list[str]:
    """Returns the items of a value that commas separate."""
    return [item.strip() for item in flags.get(name, "").split(",") if item.strip()]


def number(flags: Flags, name: str, lowest: int = 1) -> int | None:
    text = flags.get(name)
    if text is None:
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 10 and int(text) >= lowest):
        raise invalid(name, text, f"Give a whole number of at least {lowest}.")
    return int(text)


def invalid(name: str, text: str, fix: str) -> InputError:
    return InputError(f"Invalid --{name} specification {quoted(text)}. {fix}")


def unsupported(what: str, fix: str) -> InputError:
    return InputError(f"{what} is not supported by vramq. {fix}")
