"""Warnings about commands that are valid, but would probably not do what their author meant."""

import os
import re
from collections.abc import Iterator, Sequence

from vramq.broker.text import count, printable, quoted
from vramq.client import launcher_options, placeholders, shell_lines
from vramq.service.models import JobRequest

_FORMATTED = re.compile(rf"(?<!\$)\{{({placeholders.NAME}):[^{{}}\s]{{1,12}}\}}")
_MOST_PER_KIND = 3


def warnings(jobs: Sequence[JobRequest]) -> list[str]:
    kinds = (_launchers(jobs), _shared_outputs(jobs), _unfilled(jobs), _formatted(jobs[:1]))
    return [printable(text) for kind in kinds for text in list(kind)[:_MOST_PER_KIND]]


def _launchers(jobs: Sequence[JobRequest]) -> Iterator[str]:
    for text, some in launcher_options.mistakes(jobs).items():
        others = f" The same goes for {count(len(some) - 1, 'more job')}." if some[1:] else ""
        yield f"{_origin(some[0])}{text}{others}"


def _shared_outputs(jobs: Sequence[JobRequest]) -> Iterator[str]:
    if len(jobs) < 2:
        return
    writers: dict[str, list[JobRequest]] = {}
    for job in jobs:
        words = job.spec.command
        for at, word in enumerate(words):
            if (">" in word or "tee" in word) and placeholders.is_script(words, at):
                for name in shell_lines.overwritten_files(word):
                    path = os.path.normpath(os.path.join(job.spec.cwd, name))
                    writers.setdefault(path, []).append(job)
    for path, some in writers.items():
        if len(some) > 1:
            yield (
                f"{_origin(some[1])}{len(some):,} jobs overwrite the same file, "
                f"{quoted(os.path.basename(path))}. Put $VRAMQ_JOB_ID or a parameter in its name."
            )


def _unfilled(jobs: Sequence[JobRequest]) -> Iterator[str]:
    first_use: dict[str, JobRequest] = {}
    for job in jobs:
        if job.params is None:
            continue
        text = " ".join(_outside_inline_code(job))
        if "{" in text:
            in_values = placeholders.names_in(" ".join(job.params.values()))
            for name in sorted(placeholders.names_in(text) - in_values):
                if not name[0].isdigit():
                    first_use.setdefault(name, job)
    for name, job in first_use.items():
        yield f"{_origin(job)}{{{name}}} is left as it is: no column or --param has that name."


def _formatted(jobs: Sequence[JobRequest]) -> Iterator[str]:
    for job in jobs:
        for match in _FORMATTED.finditer(" ".join(_outside_inline_code(job))):
            if match[1] in (job.params or {}):
                yield f"{_origin(job)}{match[0]} is left as it is. Write {{{match[1]}}} to fill it."


def _outside_inline_code(job: JobRequest) -> Iterator[str]:
    """Yields the command's words, except code after `python -c`, whose braces are Python's."""
    words = job.spec.command
    for at, word in enumerate(words):
        if words[at - 1] != "-c" or placeholders.is_script(words, at):
            yield word


def _origin(job: JobRequest) -> str:
    return f"{job.origin}: " if job.origin else ""
