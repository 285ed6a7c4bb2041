"""Gives a job its code: it unpacks its snapshot, or notes which code has changed meanwhile.

That reads the owner's files. A worker that runs as the owner calls `with_code` itself. In shared
mode, `starter START_FILE command|prepare` does so as the owner, and then becomes the job's command.
"""

import contextlib
import errno
import json
import os
import re
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypedDict

from vramq.broker.host import disk, sources
from vramq.gpu_worker.job import processes
from vramq.gpu_worker.job.launch import Launch

LONGEST_CHANGES = 1000
# The daemons cannot remove an owner's snapshots, so each job removes unused ones of this age.
_SNAPSHOTS_KEPT_S = 90 * 86400
_USES = ".uses"
# The supervisor adds the ports when a gang starts, and the launcher adds the rest to each task.
LATE_VARIABLES = (
    *("MASTER_PORT", "PET_MASTER_PORT", "MASTER_ADDR", "VRAMQ_ROLE"),
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
)
_SHELL_SCRIPT = re.compile(rb"#! ?(?:/usr/bin/env +(?:-S +)?)?(\S*\b(?:ba|da|z)?sh)\b *(-\w+)?")
_OTHER_SHELL = re.compile(r"(?:\S*/)?(?:da|z)?sh")
_OTHER_SCRIPT = re.compile(r".+\.(?:jl|R|lua|pl|js)")
_OWN_PATH = re.compile(rb"\$(?:\{BASH_SOURCE(?:\[0\])?\}|BASH_SOURCE\b)")
_MOST_CHECKED = 16

_Stamps = dict[str, tuple[int, int] | None]
# This holds each file's size and change time, for the copies that were checked against the store.
_checked: dict[Path, _Stamps] = {}


class Start(TypedDict):
    launch: dict[str, Any]
    root: str
    snapshot: str | None
    copy: str | None
    """The folder into which the snapshot is unpacked."""
    shim: str
    digests: str | None
    changes_file: str


def main(path: str, step: str) -> int:
    start: Start = json.loads(Path(path).read_text())
    try:
        if start["copy"]:
            _note_use(Path(start["copy"]), Path(path))
            _remove_unused_snapshots(Path(start["copy"]).parent)
        launch = with_code(start, lambda: start["snapshot"])
        command = (step == "prepare" and launch.prepare) or launch.command
        late = {name: os.environ[name] for name in LATE_VARIABLES if name in os.environ}
        processes.replace_with([*launch.wrapper, *command], launch.env | late)
    except OSError as error:
        print(f"vramq cannot start {start['launch']['command'][0]}: {error}", file=sys.stderr)
        return 127 if error.errno == errno.ENOENT else 126


def with_code(start: Start, fetch_snapshot: Callable[[], str | None]) -> Launch:
    launch = Launch(**start["launch"])
    if start["copy"]:
        _unpack(Path(start["copy"]), fetch_snapshot, start["shim"])
        return _redirect(launch, start["root"], Path(start["copy"]), start["shim"])
    if changed := ", ".join(sources.changed(start["root"], start["digests"] or "{}")):
        Path(start["changes_file"]).write_bytes(os.fsencode(changed)[:LONGEST_CHANGES])
    return launch


def _note_use(copy: Path, start_file: Path) -> None:
    """Links to the member's start file, which exists for as long as the member needs the copy."""
    copy.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    (copy.parent / _USES).mkdir(exist_ok=True)
    with contextlib.suppress(FileExistsError):
        (copy.parent / _USES / f"{copy.name}.{start_file.name}").symlink_to(start_file)
    with contextlib.suppress(FileNotFoundError):
        os.utime(copy)


def _remove_unused_snapshots(parent: Path) -> None:
    """Age alone does not show that a copy is unused, since the clock may have stepped."""
    with contextlib.suppress(OSError):
        too_old = time.time() - _SNAPSHOTS_KEPT_S
        old = [folder for folder in parent.glob("[!.]*") if folder.stat().st_mtime < too_old]
        in_use = set()
        for link in (parent / _USES).iterdir():
            # Hosts may share the home folder, and only a member's own host can see that it ended.
            if os.path.exists(link.readlink().parent) and not link.exists():
                link.unlink()
            else:
                in_use.add(link.name.partition(".")[0])
        for folder in old:
            if folder.name not in in_use:
                shutil.rmtree(folder)


def _unpack(folder: Path, fetch: Callable[[], str | None], shim: str) -> None:
    """Writes each file of the snapshot that is missing from the folder, or damaged."""
    known = _checked.get(folder)
    if known and known == _stamps(folder, known):
        return
    snapshot = fetch()
    if snapshot is None:
        raise LookupError("the store no longer has its snapshot")
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    files = [*sources.files_in(snapshot)]
    # Half of a snapshot would be of no use, and would take all the room that is left.
    missing = (len(content) for name, _, content in files if not (folder / name).exists())
    disk.require_room(folder.parent, sum(missing))
    for name, mode, content in files:
        if name.endswith(".sh") or _SHELL_SCRIPT.match(content):
            content = _adapted(content, shim)
        disk.write_if_different(folder / name, mode, content, may_use_reserve=False)
    if len(_checked) >= _MOST_CHECKED:
        _checked.clear()
    _checked[folder] = _stamps(folder, (name for name, _, _ in files))


def _stamps(folder: Path, names: Iterable[str]) -> _Stamps:
    stamps: _Stamps = dict.fromkeys(names)
    for name in stamps:
        with contextlib.suppress(OSError):
            found = os.stat(f"{folder}/{name}")
            stamps[name] = found.st_size, found.st_ctime_ns
    return stamps


def _redirect(launch: Launch, root: str, copy: Path, shim: str) -> Launch:
    """Returns a launch that takes its code from the snapshot.

    The shims redirect Python and bash. Other scripts are replaced by their copies in the command.
    """

    def copied(word: str) -> str | None:
        path = Path(os.path.normpath(Path(os.path.realpath(launch.cwd), word)))
        with contextlib.suppress(ValueError, OSError):
            found = copy / path.relative_to(root)
            if found.is_file():
                return str(found)
        return None

    words = [_keeping_shim(word, shim) for word in launch.command]
    script = ""
    program = copied(words[0]) if "/" in words[0] else None
    if program:
        first = _first_line(Path(program))
        if shell := _SHELL_SCRIPT.match(first):
            words = [*map(os.fsdecode, filter(None, shell.groups())), *words]
        elif b"python" not in first:
            words[0] = program
    at = next((n for n, word in enumerate(words[1:], 1) if not word.startswith("-")), 0)
    found = copied(words[at]) if at else None
    if found:
        if _OTHER_SHELL.fullmatch(words[0]) and "-c" not in words[:at]:
            # The script is sourced, so that `dirname $0` still leads to the submitter's folder.
            script = found
            words[at:at] = ["-c", '. "$VRAMQ_SCRIPT"']
        elif _OTHER_SCRIPT.fullmatch(found):
            words[at] = found
    env = launch.env
    own_bash_env = env.get("BASH_ENV", "")
    ours = {
        "VRAMQ_ROOT": root,
        "VRAMQ_SNAPSHOT": str(copy),
        "VRAMQ_SCRIPT": script,
        "VRAMQ_BASH_ENV": "" if own_bash_env.endswith("/shim/bash_env.sh") else own_bash_env,
        "BASH_ENV": f"{shim}/bash_env.sh",
        "PYTHONPATH": with_shim(shim, env.get("PYTHONPATH", "")),
    }
    return launch._replace(command=words, env=env | ours)


def with_shim(shim: str, python_path: str) -> str:
    """Returns a PYTHONPATH that has the shim first, and only once."""
    others = [each for each in python_path.split(os.pathsep) if each != shim] if python_path else []
    return os.pathsep.join([shim, *others])


def _adapted(script: bytes, shim: str) -> bytes:
    """Adapts a script to being sourced from the snapshot, where only $0 has its usual path."""
    return os.fsencode(_keeping_shim(os.fsdecode(_OWN_PATH.sub(b"${0}", script)), shim))


def _keeping_shim(text: str, shim: str) -> str:
    """Adds the shim to each assignment to PYTHONPATH, which launch scripts often overwrite."""
    return re.sub(r"(?<![\w{])PYTHONPATH=", lambda match: f"{match[0]}{shlex.quote(shim)}:", text)


def _first_line(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.readline(200)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
