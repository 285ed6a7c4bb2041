"""Assembles the Lua scripts: `--#include name` is inlined once.

`keys.NAME`, `constants.NAME` and `states.NAME` are filled in from those Python modules.
"""

import functools
import re
from pathlib import Path

from vramq.broker.model import constants, states
from vramq.broker.store import keys

_FOLDER = Path(__file__).with_name("lua")
_FOR_ANY_FORMAT = {"migration/hold", "open", "together"}
# Only these are refused when Redis is over its maxmemory.
_BRING_NEW_WORK = {"call", "probe_write", "stage", "submit", "watch"}


@functools.cache
def _files() -> dict[str, str]:
    """Reads all files at once, so that an upgrade cannot change them under a running process."""
    paths = _FOLDER.rglob("*.lua")
    return {str(path.relative_to(_FOLDER)): path.read_text(encoding="utf-8") for path in paths}


def commands() -> set[str]:
    """Returns the names of the Redis commands that the scripts use."""
    return set(re.findall(r"redis\.p?call\(\s*'(\w+)'", "\n".join(_files().values())))


@functools.cache
def load(name: str) -> str:
    included: set[str] = set()

    def expand(file: str) -> str:
        return re.sub(r"(?m)^--#include (\w+)$", include, _files()[file])

    def include(match: re.Match[str]) -> str:
        if match[1] in included:
            return ""
        included.add(match[1])
        return expand(f"includes/{match[1]}.lua")

    source = "" if name in _FOR_ANY_FORMAT else expand("includes/format.lua")
    source += "" if name in _BRING_NEW_WORK else expand("includes/past_maxmemory.lua")
    source += expand(f"{name}.lua")
    source = re.sub(r"\bkeys\.([A-Z_]+)", lambda match: repr(getattr(keys, match[1])), source)
    source = re.sub(r"\bstates\.([A-Z_]+)", _set_of_states, source)
    return re.sub(r"\bconstants\.([A-Z_]+)", _constant, source)


def _constant(match: re.Match[str]) -> str:
    value = getattr(constants, match[1])
    return f"{{{', '.join(map(str, value))}}}" if isinstance(value, tuple) else str(value)


def _set_of_states(match: re.Match[str]) -> str:
    return f"{{{', '.join(f'{state} = true' for state in getattr(states, match[1]))}}}"
