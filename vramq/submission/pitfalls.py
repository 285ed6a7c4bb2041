"""Warnings about commands that are valid, but would probably not do what their author meant."""

import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path

from vramq.broker.config.options import Options
from vramq.broker.text import count, printable, quoted
from vramq.service.models import JobRequest
from vramq.submission import placeholders, shell_lines

_FORMATTED = re.compile(rf"(?<!\$)\{{({placeholders.NAME}):[^{{}}\s]{{1,12}}\}}")
_MOST_PER_KIND = 3
_PINNING = re.compile(r"(?<![\w{])CUDA_VISIBLE_DEVICES=(?![\"']?\$\{?CUDA_VISIBLE_DEVICES)")
_PRINTING = re.compile(r"\b(echo|printf) [^;&|\n]*")
_SCRIPT = re.compile(
    r"(?<![^\s\"';&|])(?:[^\s\"';&|]+\.(?:sh|bash|slurm|sbatch)\b|\./[\w/-]+(?![\w./-]))"
)
_WORTH_A_LOOK = re.compile(
    rf"CUDA_VISIBLE_DEVICES=|deepspeed|accelerate|docker|\bds |{_SCRIPT.pattern}"
)
# Each of these ends where a launcher's options begin. An option or a script must follow.
_BEGINNING = r"""(?<![\w.-])(?<!-n )(?<!--name )(?:{})\s+(?=[-$"']|\S+\.py\b)"""
_DEEPSPEED = re.compile(_BEGINNING.format(r"(?<!install )deepspeed(?:\.launcher\.runner)?|ds"))
_ACCELERATE = re.compile(_BEGINNING.format(r"accelerate(?:\s+|-|\.commands\.)launch"))
_DEEPSPEED_PINNING = re.compile(
    r"(?<!\S)(--(num_gpus|num_accelerators|include|exclude)|-[ie]|--num_nodes(?![= ]1\b))(?=[= ])"
)
_GPU_IDS = re.compile(
    r"(?m)(--gpu[-_]ids[= ]|^\s*\"?gpu_ids\"?:) *(?![\"']?(all|null|\$\{?CUDA_VISIBLE))\S"
)
_DOCKER_RUN = re.compile(r"\bdocker +(container +)?run\b")
_CONFIG_FILE = re.compile(r"--config[-_]file[= ]([^\s\"']+)")
_WRONG_CARDS = "so the job will not use the cards that are booked for it"
_LARGEST_FILE = 1 << 16

Reader = Callable[[str], str]


def warnings(jobs: Sequence[JobRequest]) -> list[str]:
    kinds = (_launchers(jobs), _shared_outputs(jobs), _unfilled(jobs), _formatted(jobs[:1]))
    return [printable(text) for kind in kinds for text in list(kind)[:_MOST_PER_KIND]]


def _launchers(jobs: Sequence[JobRequest]) -> Iterator[str]:
    for text, some in launcher_mistakes(jobs).items():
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
                    # Each uploaded job has a folder of its own.
                    if os.path.isabs(name) or not job.options.upload:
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


def launcher_mistakes(jobs: Sequence[JobRequest]) -> dict[str, list[JobRequest]]:
    """Returns each warning, with the jobs that it applies to."""
    found: dict[str, list[JobRequest]] = {}
    read = functools.cache(_read)
    for job in jobs:
        words, options = job.spec.command, job.options
        worth_a_look = _WORTH_A_LOOK if options.gpus else _DOCKER_RUN
        if not worth_a_look.search(" ".join(words)):
            continue
        for text in dict.fromkeys(_in_command(words, job.spec.cwd, options, read)):
            found.setdefault(text, []).append(job)
    return found


def _in_command(words: Sequence[str], cwd: str, asked: Options, read: Reader) -> Iterator[str]:
    command = " ".join(words)
    texts = {"the command": command}
    folder = re.search(r"\bcd ([^\s\"';&|]+)", command)
    for script in _SCRIPT.findall(command):
        texts[quoted(script)] = read(os.path.join(cwd, folder[1] if folder else "", script))
    is_gang = (asked.nodes or 1) > 1
    # vramq adds options only to a launcher that is the job's own program.
    program = os.path.basename(words[0])
    for where, text in texts.items():
        if _PINNING.search(_PRINTING.sub("", text)):
            yield (
                f"{where} sets CUDA_VISIBLE_DEVICES, {_WRONG_CARDS}. "
                "Remove that, since vramq sets it."
            )
        if _DOCKER_RUN.search(_PRINTING.sub("", text)):
            yield (
                f"{where} uses `docker run`, whose container vramq can neither pin to a card, "
                "measure nor stop. Give --image docker://NAME instead."
            )
        for options in _options_of(_DEEPSPEED, text):
            if option := _DEEPSPEED_PINNING.search(options):
                yield (
                    f"{where} gives deepspeed {option[0]}, {_WRONG_CARDS}. "
                    "Remove that, and ask vramq for --gpus."
                )
            if is_gang:
                yield f"{where} runs deepspeed, which would train on each host alone. Use torchrun."
            elif program != "deepspeed" and "--master_port" not in options:
                yield (
                    f"{where} runs deepspeed on port 29500, which another job may hold. "
                    "Give it --master_port $MASTER_PORT."
                )
        for options in _options_of(_ACCELERATE, text):
            config = _accelerate_config(options, cwd, asked)
            if _GPU_IDS.search(options):
                yield f"{where} gives accelerate --gpu_ids, {_WRONG_CARDS}. Remove that."
            elif "--gpu_ids" not in options and _GPU_IDS.search(read(config)):
                yield f"{config} lists gpu_ids, {_WRONG_CARDS}. Give accelerate --gpu_ids all."
            if is_gang and program != "accelerate" and "--main_process_port" not in options:
                yield (
                    f"{where} runs accelerate, which does not read MASTER_PORT or the host's rank. "
                    "Submit `accelerate launch` itself, and vramq adds them."
                )


def _options_of(launcher: re.Pattern[str], text: str) -> Iterator[str]:
    """Yields what stands between the launcher and the Python script or module, for each use."""
    for command in re.split(r"[;&|\n]", text):
        if found := launcher.search(command):
            yield " ".join(takewhile(_is_before_the_script, command[found.end() :].split())) + " "


def _is_before_the_script(word: str) -> bool:
    return not word.rstrip("\"'").endswith(".py") and word not in ("--module", "-m")


def _accelerate_config(options: str, cwd: str, asked: Options) -> str:
    if named := _CONFIG_FILE.search(options):
        return os.path.join(cwd, named[1])
    variables = os.environ | asked.env
    caches = variables.get("XDG_CACHE_HOME", "~/.cache")
    home = variables.get("HF_HOME", f"{caches}/huggingface")
    return os.path.expanduser(f"{home}/accelerate/default_config.yaml")


def _read(path: str) -> str:
    """Returns a small file without comments and line continuations, or nothing if there is none."""
    if (
        not (os.path.isfile(path) and os.access(path, os.R_OK))
        or os.path.getsize(path) > _LARGEST_FILE
    ):
        return ""
    text = Path(path).read_text("utf-8-sig", errors="replace")
    return re.sub(r"(?m)(?<!\S)#.*|\\\n", " ", text)
