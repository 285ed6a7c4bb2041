"""Becomes a command inside its container: `container SETTINGS COMMAND...`, as the job's owner.

Apptainer needs no daemon, so the command's processes descend from the job's like any others.
"""

import fcntl
import hashlib
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NoReturn, TypedDict

from vramq.broker.host.images import is_pulled
from vramq.gpu_worker.job import processes
from vramq.gpu_worker.job.starter import LATE_VARIABLES

# These lead to the Python of the machine that the job came from.
_OF_THE_HOST = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV", "CONDA_", "_CONDA_", "LD_PRELOAD")
_EXPORTS = "VRAMQ_EXPORTS"
_ENTER = f'eval "${_EXPORTS}"; unset {_EXPORTS}; exec "$@"'


class Container(TypedDict):
    apptainer: str
    image: str
    has_cards: bool
    folders: list[str]
    """The folders of vramq that the job needs."""
    variables: list[str]
    """The names of those that vramq or --env has set, which win over the image's own."""
    shim: str
    queue: str
    submission: int


def main(container: Container, command: list[str]) -> NoReturn:
    exports = _exports(container)
    # From conda-forge, Apptainer has the programs that it needs beside it.
    beside = os.path.dirname(os.path.realpath(container["apptainer"]))
    os.environ["PATH"] = os.pathsep.join([beside, os.environ.get("PATH", os.defpath)])
    folders = [os.getcwd(), *container["folders"], os.environ.get("VRAMQ_SNAPSHOT")]
    mounts = (word for each in folders if each for word in ("--mount", _bind(each)))
    options = ["--nv"] if container["has_cards"] else []
    options += ["--no-eval", *mounts, "--pwd", os.getcwd(), _local_image(container)]
    env = {name: value for name, value in os.environ.items() if not name.startswith(_OF_THE_HOST)}
    processes.replace_with(
        [*_exec(container), *options, "/bin/sh", "-c", _ENTER, "vramq", *command],
        env | {_EXPORTS: exports},
    )


def _exec(container: Container) -> list[str]:
    # Root may lack some capability, as it does in a container, and Apptainer would ask for all.
    return [container["apptainer"], "--quiet", "exec", *(["--userns"] if os.getuid() == 0 else [])]


def _bind(folder: str) -> str:
    quoted = folder.replace('"', '""')
    return f'type=bind,"source={quoted}","destination={quoted}"'


def _exports(container: Container) -> str:
    names = {*container["variables"], *LATE_VARIABLES} & os.environ.keys() - {"PYTHONPATH"}
    plain = (name for name in sorted(names) if name.isascii() and name.isidentifier())
    lines = [f"export {name}={shlex.quote(os.environ[name])}" for name in plain]
    # The image's own path stays, and that of the submitter's shell does not.
    path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if "PYTHONPATH" not in container["variables"]:
        path = [entry for entry in path if entry == container["shim"]]
    if any(path):
        ours = shlex.quote(os.pathsep.join(path))
        lines.append(f'export PYTHONPATH={ours}"${{PYTHONPATH:+:$PYTHONPATH}}"')
    return "\n".join(lines)


def _local_image(container: Container) -> str:
    """Returns the image's file. Of the jobs of one submission, only the first asks the registry."""
    image = container["image"]
    if not is_pulled(image):
        return os.path.abspath(os.path.expanduser(image))
    # An archive may be named by a relative path.
    source = container["queue"], image, "" if "://" in image else os.getcwd()
    name = hashlib.sha256(repr(source).encode()).hexdigest()[:32]
    notes = Path.home() / ".cache" / "vramq" / "images"
    notes.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(notes / name, "a+") as note:
        fcntl.flock(note, fcntl.LOCK_EX)
        note.seek(0)
        submission, _, path = note.read().partition(" ")
        if (
            submission.isdecimal()
            and int(submission) >= container["submission"]
            and os.path.exists(path)
        ):
            return path
        path = _pull(container)
        note.truncate(0)
        note.write(f"{container['submission']} {path}")
    # Without FUSE, Apptainer runs from a folder that it then removes. Its cache keeps the file.
    return path if os.path.exists(path) else image


def _pull(container: Container) -> str:
    """Brings the image into Apptainer's own cache, and returns its path there."""
    print(f"vramq is getting {container['image']}.", file=sys.stderr, flush=True)
    ask = [
        *_exec(container),
        container["image"],
        "/bin/sh",
        "-c",
        'printf %s "$APPTAINER_CONTAINER"',
    ]
    done = subprocess.run(ask, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(f"vramq cannot run {container['image']}. Check its name, and that it has /bin/sh.")
    return os.fsdecode(done.stdout.rpartition(b"\n")[2])


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2:])
