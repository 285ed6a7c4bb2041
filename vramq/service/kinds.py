"""Derives a command's kind: what it runs, without its arguments. Sizes are learned per kind."""

import hashlib
import itertools
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

_SCRIPT = re.compile(r"[^-\s][^\s=]*\.(py|sh|ipynb|jl|R|lua|pl|js)")
_LAUNCHER = re.compile(r"(.*/)?(python[0-9.]*|torchrun|accelerate|deepspeed)")
_INTERPRETER = re.compile(rf"{_LAUNCHER.pattern}|(.*/)?(ba|da|z)?sh")
_SUBCOMMAND = re.compile(r"[A-Za-z][A-Za-z_-]*")
_NUMBER = re.compile(r"(?<!\.)[0-9.]*[0-9](?:e-?[0-9]+)?")
SHELLS = ("sh", "bash", "dash", "zsh")
_WRAPPERS = ("env", "nice", "nohup", "time", "timeout", "stdbuf", "uv", "poetry", "pixi")
_WRAPPERS_ARGUMENT = re.compile(r"-.*|[^=]*=.*|[0-9.]+\w?|run", re.DOTALL)
# The API server derives kinds too, so no command may take it long.
_MOST_WORDS = 200


class Kind(NamedTuple):
    text: str
    name: str
    """The script or module that the program is given, or else the program."""


def of(command: Sequence[str]) -> Kind:
    words = _unwrapped(command[:_MOST_WORDS])
    script = _script(words)
    return Kind(_text(words, script), (script or command[0]).rpartition("/")[2])


def _script(words: Sequence[str]) -> str | None:
    for before, word in itertools.pairwise(words):
        takes_module = before[:1] == "-" and re.fullmatch(r"-[a-zA-Z]*m|--module", before)
        if _SCRIPT.fullmatch(word) or (takes_module and _LAUNCHER.fullmatch(words[0])):
            return word
    return None


def _text(words: Sequence[str], script: str | None) -> str:
    program = words[0].rpartition("/")[2]
    if code := _inline_code(words):
        # A shell line's kind is its scripts. Other inline code's kind is its text without numbers.
        scripts = [word for word in re.split(r"[\s;&|()]+", code) if _SCRIPT.fullmatch(word)]
        if program in SHELLS and scripts:
            return " ".join([program, *scripts])
        digest = hashlib.sha256(_NUMBER.sub("0", code).encode(errors="replace"))
        return f"{program} -c {digest.hexdigest()[:12]}"
    if _SCRIPT.fullmatch(words[0]):
        return os.path.normpath(words[0])
    if script:
        return f"{program} {os.path.normpath(script)}"
    return " ".join([program, *itertools.takewhile(_SUBCOMMAND.fullmatch, words[1:3])])


def _unwrapped(words: Sequence[str]) -> Sequence[str]:
    """Returns the command without leading wrappers such as `uv run`, `env` and `nice`."""
    for position, word in enumerate(words):
        if _INTERPRETER.fullmatch(word):
            return words[position:]
        if _SCRIPT.fullmatch(word):
            break
    if len(words) > 1 and words[0].rpartition("/")[2] in _WRAPPERS:
        rest = [*itertools.dropwhile(_WRAPPERS_ARGUMENT.fullmatch, words[1:])]
        return _unwrapped(rest) if rest else words
    return words


def _inline_code(words: Sequence[str]) -> str | None:
    for flag, code in itertools.pairwise(words[1:]):
        if re.fullmatch(r"-[a-zA-Z]*c", flag):
            return code
        if not flag.startswith("-"):
            break
    return None
