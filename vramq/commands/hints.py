"""Hints for users who type the commands and flags of Slurm or other tools."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

_COMMANDS = {
    "--help": "help",
    "run": "srun salloc",
    "ls": "squeue sacct queue ps jobs list",
    "cancel": "scancel kill stop",
    "gpus": "sinfo",
    "show": "scontrol seff",
}
_FLAGS = {
    "Use --gpus, --gpu-type and --vram.": "--gres --gpus-per-node -G",
    "Use --after or --after-any.": "--dependency -d",
    "Use --cpus.": "--cpus-per-task -c",
    "Use --require or --host.": "--partition -p --constraint -C --nodelist -w",
    "Use --nodes and --tasks.": "-N --ntasks -n",
    "Use --name.": "--job-name -J",
    "Use --time.": "-t",
    "Use --array.": "-a",
    "Use --cwd.": "--chdir -D",
    "Use --shell.": "--wrap",
    "Use --priority.": "--qos --nice",
    "Use --output or --error.": "-o -e",
}
_SCRIPT_HEAD_BYTES = 64 << 10


def for_command(word: str) -> str | None:
    for ours, theirs in _COMMANDS.items():
        if word in theirs.split():
            return f"Use `vramq {ours}`."
    return None


def for_submit_flag(flag: str) -> str | None:
    return next((fix for fix, theirs in _FLAGS.items() if flag in theirs.split()), None)


def submit_warnings(command: Sequence[str], given: Mapping[str, Any]) -> Iterator[str]:
    flags = {word.partition("=")[0] for word in command}
    for name in ("vram", "notify"):
        if given[name] is None and f"--{name}" in flags:
            yield f"Warning: --{name} comes after the command, so it went to the job. Put it first."
    if any(map(_is_batch_script, command[:2])):
        yield "Warning: `submit` ignores #SBATCH lines. Use `vramq sbatch`, which follows them."


def _is_batch_script(path: str) -> bool:
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        return bool(re.search(rb"(?m)^#SBATCH", file.read(_SCRIPT_HEAD_BYTES)))
