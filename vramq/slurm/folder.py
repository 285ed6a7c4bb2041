"""Writes the folder that `vramq slurm path` prints. Only a user puts it on PATH."""

import hashlib
import os
import shlex
import sys
from pathlib import Path

from vramq.broker.host.disk import write_if_different

COMMANDS = (
    "sbatch",
    "srun",
    "squeue",
    "sacct",
    "scancel",
    "scontrol",
    "sinfo",
    "salloc",
    "sstat",
    "seff",
)
_LONGEST_FIRST_LINE = 127
# A job may set PYTHONPATH or PYTHONHOME for its own Python, which -E keeps from ours.
_START = (
    "import sys; sys.path[0:1] = []; sys.path.append({!r}); "
    "from vramq.__main__ import main; main('slurm', {!r})"
)


def create() -> Path:
    """Returns the folder. Each installation has its own, since hosts may share a home folder."""
    # The launcher of batch scripts calls this, and cannot import platformdirs.
    data = os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share"
    digest = hashlib.sha256(os.fsencode(sys.executable)).hexdigest()[:12]
    folder = Path(data, "vramq", "slurm", digest)
    for name in COMMANDS:
        start = _START.format(str(Path(__file__).parents[2]), name)
        write_if_different(folder / name, 0o755, os.fsencode(_script(start)))
    return folder


def _script(code: str) -> str:
    """/bin/sh is avoided, since dash drops exported functions such as `module`."""
    first_line = f"#!{sys.executable} -E"
    if len(os.fsencode(first_line)) < _LONGEST_FIRST_LINE and len(first_line.split()) == 2:
        return f"{first_line}\n{code}\n"
    return f'#!/usr/bin/env bash\nexec {shlex.join([sys.executable, "-E", "-c", code])} "$@"\n'
