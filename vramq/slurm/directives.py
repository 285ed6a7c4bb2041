"""Reads a batch script, and the #SBATCH and #VRAMQ lines at its top."""

import codecs
import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

from vramq.broker.config.options import OPTIONS, Options
from vramq.broker.errors import InputError
from vramq.broker.text import quoted
from vramq.service.models import LARGEST_SCRIPT
from vramq.slurm import job_flags
from vramq.slurm.flags import Answered, Flags, Table, unsupported

# Slurm has no word for these options, and takes a #VRAMQ line for a comment.
_OWN_OPTIONS = (
    "vram",
    "priority",
    "preemptible",
    "retries",
    "retry_oom",
    "enforce",
    "stall",
    "notify",
    "force",
)
_OWN_FLAGS = Table(*(n.replace("_", "-") + "=" * bool(OPTIONS[n].metavar) for n in _OWN_OPTIONS))
_PIECE = re.compile(r"""(\s+)|"([^"]*)"|'([^']*)'|\\(.)|(#.*)|([^"'])""")


class Script(NamedTuple):
    text: str
    flags: Flags
    own_options: dict[str, object]
    """The vramq options of its #VRAMQ lines."""


def read(path: str | None) -> Script:
    """Reads the file, or else stdin."""
    try:
        with open(sys.stdin.fileno() if path is None else path, "rb") as file:
            data = file.read(LARGEST_SCRIPT + 1)
    except OSError as error:
        raise InputError(f"Unable to open file {quoted(path)}: {error.strerror}.") from None
    if len(data) > LARGEST_SCRIPT:
        raise InputError("The script is over 4 MiB. Put its data in a file.")
    return parse(data.removeprefix(codecs.BOM_UTF8).decode(errors="surrogateescape"))


def parse(text: str) -> Script:
    if not text.strip():
        raise InputError("Batch script is empty! Give a file, or use --wrap.")
    if "\0" in text:
        raise InputError("The script holds NUL characters. Save it as UTF-8 text.")
    if not text.startswith("#!"):
        raise InputError(
            "This does not look like a batch script. Make its first line #! and the path of an "
            "interpreter, like #!/bin/bash."
        )
    # No shell can run a script that was saved with the line ends of Windows or of old Macs.
    if line_end := re.match(r"[^\r\n]*(\r\n?)", text):
        text = text.replace(line_end[1], "\n")
    flags: Flags = {}
    own: dict[str, object] = {}
    for number, marker, rest in _directives(text):
        try:
            if marker == "#SBATCH":
                flags = job_flags.merged(flags, _sbatch_flags(_words(rest)))
            else:
                own |= _own_options(_words(rest))
        except InputError as error:
            raise InputError(f"line {number} of the script: {error}") from None
        except Answered:
            raise InputError(f"line {number} of the script is no directive. Remove it.") from None
    return Script(text, flags, own)


def _directives(text: str) -> Iterator[tuple[int, str, str]]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            return
        if match := re.match(r"(#SBATCH|#VRAMQ)(?![\w:])(.*)", line):
            yield number, match[1], match[2]


def _sbatch_flags(words: list[str]) -> Flags:
    if words[:1] in (["hetjob"], ["packjob"]):
        raise unsupported("A heterogeneous job", "Submit each part as a job of its own.")
    return job_flags.SBATCH.parse_all(words)


def _own_options(words: list[str]) -> dict[str, object]:
    given = {name.replace("-", "_"): value for name, value in _OWN_FLAGS.parse_all(words).items()}
    options = {n: given[n] if OPTIONS[n].metavar else True for n in _OWN_OPTIONS if n in given}
    Options.parse(options)
    return {**options}


def _words(line: str) -> list[str]:
    """Splits a directive. Unlike in a shell, a # starts a comment even inside a word."""
    words: list[str | None] = [None]
    position = 0
    while position < len(line):
        piece = _PIECE.match(line, position)
        if not piece:
            raise InputError("a quote is not closed. Close it.")
        position = piece.end()
        if piece[1]:
            words.append(None)
        elif not piece[5]:
            words[-1] = (words[-1] or "") + piece[piece.lastindex or 0]
    return [word for word in words if word is not None]
