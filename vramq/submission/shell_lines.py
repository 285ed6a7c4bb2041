"""Reads lines that were written for a shell, as far as a file of commands needs it."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise

from vramq.broker.errors import InputError
from vramq.broker.text import quoted

_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
_BACKGROUND = re.compile(r"(?<![&<>|])&(?![&>])")
_NO_EFFECT = re.compile(r"set( +([-+][a-zA-Z]+|pipefail|errexit|nounset|xtrace))+")
_WAIT = re.compile(r"wait( +[^;&|]*)?;?")
_MESSAGE = re.compile(r"echo( [^;&|<>`(]*)?;?")
# These change the shell for the lines that follow, but each line runs in a shell of its own.
_CHANGES_THE_SHELL = re.compile(
    r"(cd|export|module|(conda|mamba) activate)( [^;&|]*)?;?|\w+=[^\s;&|]*;?"
)
_OPENS_A_BLOCK = re.compile(
    r"(for|while|until|if) ([^;]*|.*; *(do|then))|case .* in|(.*\s|.*\))?[{(]|\w+ *\(\)"
)
_HERE_DOCUMENT = re.compile(r"(?<!<)<<(?!<)")
# People write these after `&` to keep track of a background command, or to delay the next.
_BOOKKEEPING = re.compile(r"|disown\b.*|sleep [0-9.]+s?|\w+(\[\S*\])?\+?=\(?\$!\)?|echo \$!.*")
_OVERWRITTEN = re.compile(r"(?:(?<![<>])>\|?(?![>&(])|\btee +(?!-)) *([^\s;&|<>()]+)")
_CHANGE_OF_FOLDER = re.compile(r"\bcd +([^\s;&|]+)")
_SOURCES = re.compile(r"(source|\.) [^;&|]*;?")
_WAIT_FOR_EACH = " _code=0; for _pid in $_pids; do wait $_pid || _code=$?; done; exit $_code"
_LONGEST_COMMAND = 1 << 20


def masked(line: str) -> str:
    """Returns the line without its comment, and with each quoted character replaced by `x`."""
    bare = _QUOTED.sub(lambda match: "x" * len(match[0]), line)
    comment = re.search(r"(?<!\S)#", bare)
    return bare[: comment.start() if comment else None].rstrip()


def commands(
    lines: Iterable[tuple[str, str]], warn: Callable[[str], None]
) -> Iterator[tuple[str, str]]:
    """Yields (location, command) for each command. `lines` holds (location, line) pairs."""
    barrier, has_jobs = None, False
    for where, command in joined(lines):
        bare = masked(command)
        if _WAIT.fullmatch(bare):
            barrier = where if has_jobs else None
        elif _OPENS_A_BLOCK.fullmatch(bare) or (_HERE_DOCUMENT.search(bare) and "((" not in bare):
            raise InputError(
                f"{where}: {quoted(command)} starts a block of several lines, but each line is a "
                "job of its own. Put the block in a script, and submit that script."
            )
        elif re.search("['\"]", bare) and not re.search(r"\$['(]", command):
            raise InputError(f"{where}: a quote is not closed on this line. Check its quotes.")
        elif _CHANGES_THE_SHELL.fullmatch(bare):
            raise InputError(
                f"{where}: {quoted(command)} would not reach the other lines, since each is a job "
                "of its own. Use --cwd, --env or --param, or run the file as one job with bash."
            )
        elif not _NO_EFFECT.fullmatch(bare):
            if barrier and not _MESSAGE.fullmatch(bare):
                raise InputError(
                    f"{barrier}: `wait` cannot hold back the jobs below it. If they may run at "
                    "once, delete it. If not, submit them in a second file, with --after-any GROUP."
                )
            if _SOURCES.fullmatch(bare):
                warn(f"{where}: `source` does not affect the other lines, which are other jobs.")
            has_jobs = True
            yield where, command


def in_foreground(command: str) -> str:
    """Rewrites a command that ends in `&`, which would otherwise die when its shell exits."""
    bare = masked(command)
    marks = [match.start() for match in _BACKGROUND.finditer(bare)]
    if "\n" in command.strip() or not marks or not _is_bookkeeping(bare[marks[-1] + 1 :]):
        return command
    # An `&` inside parentheses belongs to a subshell, or to arithmetic.
    if len(marks) == 1 or "(" in bare:
        return command[: marks[-1]].rstrip()
    # A bare `wait` would exit with 0, whatever became of the commands.
    parts = (command[start + 1 : end] for start, end in pairwise([-1, *marks]))
    return "".join(f'{part}& _pids="$_pids $!";' for part in parts) + _WAIT_FOR_EACH


def _is_bookkeeping(rest: str) -> bool:
    return all(_BOOKKEEPING.fullmatch(command.strip()) for command in rest.split(";"))


def overwritten_files(script: str) -> set[str]:
    """Returns the files that `>` and `tee` replace, except names that the shell must expand."""
    bare = masked(script)
    folders = [script[slice(*match.span(1))] for match in _CHANGE_OF_FOLDER.finditer(bare)]
    names = (script[slice(*match.span(1))].strip("'\"") for match in _OVERWRITTEN.finditer(bare))
    paths = (name if name.startswith("/") else "/".join([*folders, name]) for name in names)
    return {path for path in paths if not re.search(r"\$(?!\{?HOME\b)|`|^/dev/", path)}


def joined(lines: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    """Joins a line that ends in a backslash, a pipe or `&&` to the next, and drops comments."""
    start, command = "", ""
    for where, line in lines:
        if line.lstrip().startswith("#") or not (line.strip() or command):
            continue
        if not command:
            start = where
        line = line.rstrip()
        bare = masked(line)
        if len(command) > _LONGEST_COMMAND:
            raise InputError(f"{start}: the command is over 1 MiB. Put the data in a file.")
        if bare.endswith("\\") and len(bare) == len(line):
            command += line[:-1]
        elif bare.endswith(("&&", "|")):
            command += f"{line[: len(bare)]} "
        else:
            yield start, (command + line).strip()
            command = ""
    if command.strip():
        yield start, command.strip()
