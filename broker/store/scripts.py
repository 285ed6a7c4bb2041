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


def commands() -> set[str]:
    """Returns the names of the Redis commands that the scripts use."""
    sources = (path.read_text(encoding="utf-8") for path in _FOLDER.rglob("*.lua"))
    return {name for text in sources for name in re.findall(r"redis\.p?call\(\s*'(\w+)'", text)}


@functools.cache
def load(name: str) -> Script:
    included: set[str] = set()

    def expand(path: Path) -> str:
        return re.sub(r"(?m)^--#include (\w+)$", include, path.read_text(encoding="utf-8"))

    def include(match: re.Match[str]) -> str:
        if match[1] in included:
            return ""
        included.add(match[1])
        return expand(_FOLDER / "includes" / f"{match[1]}.lua")

    guard = "" if name == "open" else expand(_FOLDER / "includes" / "format.lua")
    source = guard + expand(_FOLDER / f"{name}.lua")
    source = re.sub(r"\bkeys\.([A-Z_]+)", lambda match: repr(getattr(keys, match[1])), source)
    source = re.sub(r"\bconstants\.([A-Z_]+)", _constant, source)
    return Script(source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest())


def _constant(match: re.Match[str]) -> str:
    value = getattr(constants, match[1])
    return f"{{{', '.join(map(str, value))}}}" if isinstance(value, tuple) else str(value)
