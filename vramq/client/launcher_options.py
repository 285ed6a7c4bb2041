"""Finds the settings of commands and their launchers that would undo what vramq arranges."""

import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

from vramq.broker.options import Options
from vramq.broker.text import quoted

if TYPE_CHECKING:
    from vramq.service.models import JobRequest

_PINNING = re.compile(r"(?<![\w{])CUDA_VISIBLE_DEVICES=(?![\"']?\$\{?CUDA_VISIBLE_DEVICES)")
_PRINTING = re.compile(r"\b(echo|printf) [^;&|\n]*")
_SCRIPT = re.compile(
    r"(?<![^\s\"';&|])(?:[^\s\"';&|]+\.(?:sh|bash|slurm|sbatch)\b|\./[\w/-]+(?![\w./-]))"
)
_WORTH_A_LOOK = re.compile(rf"CUDA_VISIBLE_DEVICES=|deepspeed|accelerate|\bds |{_SCRIPT.pattern}")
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
_CONFIG_FILE = re.compile(r"--config[-_]file[= ]([^\s\"']+)")
_WRONG_CARDS = "so the job will not use the cards that are booked for it"
_LARGEST_FILE = 1 << 16

Reader = Callable[[str], str]


def mistakes(jobs: "Sequence[JobRequest]") -> "dict[str, list[JobRequest]]":
    """Returns each warning, with the jobs that it applies to."""
    found: dict[str, list[JobRequest]] = {}
    read = functools.cache(_read)
    for job in jobs:
        for text in in_command(job.spec.command, job.spec.cwd, job.options, read):
            found.setdefault(text, []).append(job)
    return found


def in_command(
    words: Sequence[str], cwd: str, asked: Options, read: Reader | None = None
) -> list[str]:
    if not (asked.gpus and _WORTH_A_LOOK.search(" ".join(words))):
        return []
    return [*dict.fromkeys(_in_command(words, cwd, asked, read or _read))]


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
