"""Finds at submission what would make a script fail, or go wrong, once it has waited its turn."""

import re
import shlex
from collections.abc import Iterator

from vramq.broker.errors import InputError
from vramq.service.kinds import SHELLS
from vramq.slurm import job_flags, steps
from vramq.slurm.directives import Script
from vramq.slurm.flags import Answered, Flags, unsupported
from vramq.submission.shell_lines import masked

_SETS_CARDS = re.compile(r"(?m)^\s*(export\s+)?CUDA_VISIBLE_DEVICES=[\"']?[0-9]")
_OF_OTHER_SCHEDULERS = re.compile(r"(?m)^#(PBS|BSUB)\s+-")
_SRUN = re.compile(r"(\s*)(?:(?:time|exec|\w+=\S*)\s+)*srun\s(.*)", re.DOTALL)
_HERE_DOCUMENT = re.compile(r"""(?<!<)<<-?\s*["'\\]?(\w+)""")
_OPENS = re.compile(r"\s*(if|case)\s|.*\{\s*$")
_CLOSES = re.compile(r"(^|.*;)\s*(fi|esac|\})(\s|;|$)")
_NOT_IN_CONTAINERS = "There is none in a container. Start the command without it."
_FORCE = "To queue the script as it is, give --force."
_LONGEST_LINE = 4096


def check(script: Script, flags: Flags) -> list[str]:
    """Returns warnings, and raises InputError for what is sure to go wrong."""
    warnings = []
    if _SETS_CARDS.search(script.text):
        warnings.append(
            "the script sets CUDA_VISIBLE_DEVICES. A job that uses a card which it was not given "
            "is stopped, so remove that line."
        )
    top = re.split(r"(?m)^[ \t]*[^#\s]", script.text, maxsplit=1)[0]
    if (other := _OF_OTHER_SCHEDULERS.search(top)) and "ignore-pbs" not in flags:
        error = unsupported(f"A #{other[1]} line", "Write it as #SBATCH, or give --ignore-pbs.")
        if not script.flags:
            raise error
        warnings.append(f"{error} Only the #SBATCH lines count.")
    for number, line, is_sure in _srun_lines(script.text):
        if problem := _NOT_IN_CONTAINERS if "container" in flags else _why_refused(line):
            if is_sure and "force" not in flags:
                raise InputError(f"line {number} of the script: srun: {problem} {_FORCE}")
            warnings.append(f"line {number} of the script fails if it is reached: {problem}")
    return warnings


def _srun_lines(text: str) -> Iterator[tuple[int, str, bool]]:
    """Yields each srun's line number and words, and whether no condition seems to guard it."""
    if not set(re.findall(r"\w+", text.partition("\n")[0])).intersection(SHELLS):
        return
    depth, end_of_document, line, start = 0, None, "", 0
    for number, part in enumerate(text.split("\n"), 1):
        if end_of_document:
            end_of_document = None if part.strip() == end_of_document else end_of_document
            continue
        line, start = (line + part)[:_LONGEST_LINE], start if line else number
        if line.endswith("\\"):
            line = line[:-1]
            continue
        if re.search("['\"]", masked(line)):
            # The quote goes on in the next line.
            line += " "
            continue
        if found := _SRUN.match(line):
            yield start, found[2], not (depth or found[1] or "||" in line)
        if not line.lstrip().startswith("#"):
            depth = max(0, depth + bool(_OPENS.match(line)) - bool(_CLOSES.match(line)))
            depth += bool(re.match(r"exit\b", line))
            end_of_document = (document := _HERE_DOCUMENT.search(line)) and document[1]
        line = ""


def _why_refused(line: str) -> str | None:
    """Judges only the flags that come before the first variable, and values that hold none."""
    words: list[str] = []
    try:
        for word in shlex.split(line, comments=True):
            is_value = words and words[-1].startswith("-") and "=" not in words[-1]
            if re.search(r"\$\(|`", word):
                words += ["$"] if is_value else []
                break
            if re.match(r"[^=]*\$", word) and not is_value:
                break
            words.append(word)
        given, _ = job_flags.SRUN.parse([*words, "command"])
        literal = {name: value for name, value in given.items() if not re.search("[$`]", value)}
        job_flags.check(literal)
        steps.check(given)
    except InputError as error:
        return str(error)
    except (ValueError, Answered):
        # It cannot be split, or it only asks for help.
        pass
    return None
