"""What a command runs, apart from the values passed to it. Sizes are learned per kind."""

import hashlib
import itertools
import os
import re
from collections.abc import Sequence

_SCRIPT = re.compile(r"[^-\s][^\s=]*\.(py|sh|ipynb|jl|R|lua|pl|js)")
_SUBCOMMAND = re.compile(r"[A-Za-z][A-Za-z_-]*")
_NUMBER = re.compile(r"[0-9.]*[0-9](?:e-?[0-9]+)?")
_SHELLS = ("sh", "bash", "dash", "zsh")


def script(words: Sequence[str]) -> str | None:
    """The script or module that the program is given."""
    for before, word in itertools.pairwise(words):
        launcher = re.search(r"python|torchrun|accelerate", words[0])
        if _SCRIPT.fullmatch(word) or (before == "-m" and launcher):
            return word
    return None


def of(words: Sequence[str]) -> str:
    program = os.path.basename(words[0])
    if len(words) > 2 and re.fullmatch(r"-[a-z]*c", words[1]):
        # A shell line is known by its scripts, and other inline code by its text without numbers.
        scripts = [word for word in re.split(r"[\s;&|()]+", words[2]) if _SCRIPT.fullmatch(word)]
        if program in _SHELLS and scripts:
            return " ".join([program, *scripts])
        code = _NUMBER.sub("0", words[2]).encode(errors="replace")
        return f"{program} -c {hashlib.sha256(code).hexdigest()[:12]}"
    if _SCRIPT.fullmatch(words[0]):
        return os.path.normpath(words[0])
    if found := script(words):
        return f"{program} {os.path.normpath(found)}"
    return " ".join([program, *itertools.takewhile(_SUBCOMMAND.fullmatch, words[1:3])])
