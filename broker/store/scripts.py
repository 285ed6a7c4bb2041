"""Assembles the Lua scripts: `--#include name` is inlined once, and `keys.NAME` filled in."""

import functools
import hashlib
import re
from pathlib import Path
from typing import NamedTuple

from vramq.broker import constants
from vramq.broker.store import keys

_FOLDER = Path(__file__).with_name("lua")


class Script(NamedTuple):
    source: str
    sha: str


@functools.cache
def _files() -> dict[str, str]:
    """Reads all files at once, so that an upgrade cannot change them under a running process."""
    paths = _FOLDER.rglob("*.lua")
    return {str(path.relative_to(_FOLDER)): path.read_text(encoding="utf-8") for path in paths}


def commands() -> set[str]:
    """Returns the names of the Redis commands that the scripts use."""
    return set(re.findall(r"redis\.p?call\(\s*'(\w+)'", "\n".join(_files().values())))


@functools.cache
def load(name: str) -> Script:
    included: set[str] = set()

    def expand(file: str) -> str:
        return re.sub(r"(?m)^--#include (\w+)$", include, _files()[file])

    def include(match: re.Match[str]) -> str:
        if match[1] in included:
            return ""
        included.add(match[1])
        return expand(f"includes/{match[1]}.lua")

    guard = "" if name == "open" else expand("includes/format.lua")
    source = guard + expand(f"{name}.lua")
    source = re.sub(r"\bkeys\.([A-Z_]+)", lambda match: repr(getattr(keys, match[1])), source)
    source = re.sub(r"\bconstants\.([A-Z_]+)", _constant, source)
    return Script(source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest())


def _constant(match: re.Match[str]) -> str:
    value = getattr(constants, match[1])
    return f"{{{', '.join(map(str, value))}}}" if isinstance(value, tuple) else str(value)
